//! The commands in the manual of release 0.1.0 must give that release's output, for any mix of format versions.
//!
//! `profiles/release-0.1.0/create-outputs` saved the commands and their outputs.

use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::rows::{compare_rows, get_json_rows};
use crate::{Fixtures, assert_no_differences};

const OUTPUT_ARCHIVE: &[u8] = include_bytes!("../profiles/release-0.1.0/outputs.tar.zst");
const COMMAND_COUNT: usize = 128;

#[test]
fn released_commands_give_the_released_output() {
    let fixtures = Fixtures::unpack_archive();
    fixtures.profiles.iter().for_each(|profile| _ = fixtures.migrate_profile(profile));
    let cases = read_cases(&fixtures);
    assert_eq!(cases.len(), COMMAND_COUNT);
    let mut differences = Vec::new();
    for (command, expected) in &cases {
        for variant in list_version_variants(command) {
            let result = compare_output(expected, &run_shell(&fixtures, &variant));
            differences.extend(result.err().map(|error| format!("{variant}: {error}")));
        }
    }
    assert_no_differences(&differences);
}

#[test]
fn the_released_sql_example_gives_the_same_rows() {
    const QUERY: &str = "SELECT file, line, bytes FROM access WHERE pattern = 'irregular' LIMIT 5";
    let fixtures = Fixtures::unpack_archive();
    let query_rows = |profile: &str| -> Vec<(Option<String>, Option<u32>, i64)> {
        let database = fixtures.open_database(profile);
        let mut statement = database.prepare(QUERY).unwrap();
        statement.query_map([], |row| row.try_into()).unwrap().map(Result::unwrap).collect()
    };
    let expected = query_rows("patterns.stridescope");
    assert_eq!(expected.len(), 5);
    assert_eq!(query_rows(&fixtures.migrate_profile("patterns.stridescope")), expected);
}

#[test]
fn the_two_gpu_runs_of_one_program_merge_without_a_warning() {
    let fixtures = Fixtures::unpack_archive();
    let output =
        fixtures.try_run_stridescope(&["merge", "-o", "merged", "gpu-timeline.stridescope", "gpu-access.stridescope"]);
    assert!(output.status.success());
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
}

/// Each command with its expected output.
fn read_cases(fixtures: &Fixtures) -> Vec<(String, String)> {
    tar::Archive::new(zstd::Decoder::new(OUTPUT_ARCHIVE).unwrap()).unpack(&fixtures.directory).unwrap();
    let cases = fixtures.resolve_path("outputs").read_dir().unwrap().map(|entry| {
        let text = std::fs::read_to_string(entry.unwrap().path()).unwrap();
        let (command, output) = text.split_once('\n').unwrap();
        (command.to_owned(), output.to_owned())
    });
    cases.collect()
}

/// `command` itself, then with its first profile in the current format version, then with the first two.
fn list_version_variants(command: &str) -> Vec<String> {
    let mut words: Vec<_> = command.split(' ').map(str::to_owned).collect();
    let mut variants = vec![command.to_owned()];
    for index in 0..words.len() {
        if words[index].ends_with(".stridescope") {
            words[index].insert_str(0, Fixtures::MIGRATED_PREFIX);
            variants.push(words.join(" "));
        }
    }
    variants
}

fn run_shell(fixtures: &Fixtures, command: &str) -> String {
    let binary_directory = Path::new(env!("CARGO_BIN_EXE_stridescope")).parent().unwrap();
    let output = Command::new("sh")
        .args(["-c", command])
        .env("PATH", format!("{}:{}", binary_directory.display(), std::env::var("PATH").unwrap()))
        .env("LC_ALL", "C")
        .current_dir(&fixtures.directory)
        .output()
        .unwrap();
    assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// `actual` may have additional JSON keys, and additional CSV columns at the end.
fn compare_output(expected: &str, actual: &str) -> Result<(), String> {
    if let Ok(expected @ Value::Object(_)) = serde_json::from_str(expected) {
        return compare_json_tables(&expected, &serde_json::from_str(actual).map_err(|error| error.to_string())?);
    }
    for (expected_line, actual_line) in expected.lines().zip(actual.lines()) {
        if !actual_line.strip_prefix(expected_line).is_some_and(|rest| rest.is_empty() || rest.starts_with(',')) {
            return Err(format!("expected {expected_line:?}, found {actual_line:?}"));
        }
    }
    match [expected, actual].map(|text| text.lines().count()) {
        [expected_count, actual_count] if expected_count == actual_count => Ok(()),
        [expected_count, actual_count] => Err(format!("expected {expected_count} lines, found {actual_count}")),
    }
}

/// Merging evaluates the rules again and adds diagnostics, so prose is not compared.
fn compare_json_tables(expected: &Value, actual: &Value) -> Result<(), String> {
    for table in expected.as_object().unwrap().keys().filter(|&table| table != "notes") {
        let mut expected_rows = get_json_rows(expected, table);
        for row in &mut expected_rows {
            row.retain(|column, _| !["message", "advice"].contains(&column.as_str()));
        }
        compare_rows(&expected_rows, &get_json_rows(actual, table), None)
            .map_err(|error| format!("{table}: {error}"))?;
    }
    Ok(())
}
