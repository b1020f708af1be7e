//! The public test files: what gs_patterns wrote, the correct results where it has bugs, and DynamoRIO's samples.

use std::path::Path;

use serde_json::{Value, json};

use crate::support::{CommandOutput, STRIDESCOPE, Sandbox, select_columns, sum_column};

fn read_patterns(path: &Path) -> Vec<(Value, Vec<u64>)> {
    let entries: Vec<Value> = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    entries
        .into_iter()
        .map(|entry| (entry["kernel"].clone(), serde_json::from_value(entry["pattern"].clone()).unwrap()))
        .collect()
}

/// Runs a case in a copy of its directory. Returns the output and the prefix of its files.
fn run_case(sandbox: &Sandbox, root: &Path, row: &[&str]) -> (CommandOutput, String) {
    let [case, environment, arguments, _] = row else { panic!("{row:?}") };
    sandbox.run_shell(&format!(
        "mkdir -p {case}; cp -r '{0}/{case}'/* {case}; ln -sfn '{0}/program' program",
        root.display()
    ));
    let environment = environment.trim_start_matches('-');
    let command_output = sandbox.run_command(&[
        "sh",
        "-c",
        &format!("cd {case}; {environment} '{STRIDESCOPE}' gs-patterns {arguments}"),
    ]);
    let prefix =
        if environment.is_empty() { arguments.split(' ').next().unwrap().trim_end_matches(".gz") } else { "renamed" };
    (command_output, format!("{case}/{prefix}"))
}

fn for_each_case(root: &Path, group: &str, check: impl Fn(&Sandbox, &str, CommandOutput, &str)) {
    let sandbox = Sandbox::new();
    let cases = std::fs::read_to_string(root.join("cases.tsv")).unwrap();
    let rows: Vec<Vec<_>> =
        cases.lines().filter(|row| row.starts_with(group)).map(|row| row.split('\t').collect()).collect();
    assert!(rows.len() >= 5);
    for row in rows {
        println!("{}", row[0]);
        let (command_output, prefix) = run_case(&sandbox, root, &row);
        check(&sandbox, row[0], command_output, &prefix);
    }
}

#[test]
fn every_pattern_of_gs_patterns_is_reproduced() {
    let root = require_corpus!("gs-patterns");
    for group in ["cpu/", "gpu/"] {
        for_each_case(&root, group, |sandbox, case, command_output, prefix| {
            assert_eq!(command_output.assert_success().stderr, "");
            let get_observed_path = |suffix: &str| {
                sandbox.resolve_path(&format!("{}{suffix}", prefix.replace(case, &format!("{case}/observed"))))
            };
            if !get_observed_path(".json").exists() {
                return assert!(!sandbox.resolve_path(&format!("{prefix}.json")).exists());
            }
            let actual = read_patterns(&sandbox.resolve_path(&format!("{prefix}.json")));
            let actual_rows = sandbox.read_file(&format!("{prefix}.txt"));
            let rows = std::fs::read_to_string(get_observed_path(".txt")).unwrap().replace(" (discriminator 3)", "");
            for ((kernel, indices), row) in
                read_patterns(&get_observed_path(".json")).into_iter().zip(rows.lines().skip(1))
            {
                let unit = if group == "gpu/" { row.split(',').nth(2).unwrap().parse().unwrap() } else { 1 };
                assert!(actual.contains(&(kernel, indices.iter().map(|index| index / unit).collect())), "{row}");
                assert!(actual_rows.contains(row.rsplit_once(',').unwrap().0), "{row} in {actual_rows}");
            }
            if !case.ends_with("mixed") && !case.ends_with("thresholds") {
                assert_eq!(actual_rows, rows);
            }
            if group == "cpu/" {
                sandbox.run_shell(&format!(
                    "cd {case}/observed; for file in $(ls | grep sbin); do cmp $file ../$file; done"
                ));
            }
            if ["cpu/gather", "cpu/scatter", "cpu/contiguous"].contains(&case) {
                assert_eq!(
                    sandbox.read_file(&format!("{prefix}.json")),
                    std::fs::read_to_string(get_observed_path(".json")).unwrap()
                );
            }
        });
    }
}

#[test]
fn the_bugs_of_gs_patterns_are_not_reproduced() {
    for_each_case(&require_corpus!("gs-patterns"), "faults/", |sandbox, case, command_output, prefix| {
        let actual = read_patterns(&sandbox.resolve_path(&format!("{prefix}.json")));
        let rows = sandbox.read_file(&format!("{prefix}.txt"));
        if case.ends_with("truncated") {
            command_output.assert_error(
                2,
                &[
                    "WARNING",
                    "partial",
                    if case.contains("gpu") { "10 of 16 warps" } else { "gzip stream is truncated" },
                ],
            );
            return assert!(rows.contains("#partial") && actual.len() == 1);
        }
        assert_eq!(command_output.assert_success().stderr, "");
        let expected = read_patterns(&sandbox.resolve_path(&format!("{case}/right.json")));
        assert!(expected.iter().all(|pattern| actual.contains(pattern)));
        assert_eq!(actual.len(), expected.len() + if case == "faults/top-ten" { 10 } else { 0 });
        let line = match &case["faults/".len()..] {
            "threads" => return,
            "inner-loop" => "kernels.c:26,",
            "top-ten" => "kernels.c:50,",
            "small-stride" => "kernels.c:41,",
            "bundle" => "0x4011e8,/example/kernels.c:40,",
            name if name.starts_with("gpu") => "kernel.cu:11,",
            _ => "kernels.c:5,",
        };
        assert!(rows.contains(line), "{rows}");
    });
}

#[test]
fn import_finds_a_pie_without_its_module_table() {
    let root = require_corpus!("gs-patterns");
    let sandbox = Sandbox::new();
    sandbox.run_shell(&format!("cp '{0}'/faults/pie/trace.bin.gz '{0}'/program/kernels* .", root.display()));
    let corpus_path = root.join("faults/pie/trace.bin.gz");
    for arguments in [
        &["-e", "kernels-pie", "trace.bin.gz"][..],
        &["-e", "kernels-pie", "--load-address", "0x555555554000", "trace.bin.gz"],
        &[corpus_path.to_str().unwrap()],
    ] {
        let report = sandbox.import_file(arguments);
        let gathers = report.get_table("access").iter().filter(|row| row["pattern"] == "irregular");
        assert_eq!(
            select_columns(gathers, &["line", "accesses", "indirect"]),
            json!([[5, 400, true]]),
            "{arguments:?}"
        );
    }
    sandbox.try_import_file(&["-e", "kernels", "trace.bin.gz"]).assert_error(2, &["kernels", "does not match"]);
}

#[test]
fn counts_of_dynamorio_samples_equal_an_independent_readers() {
    let root = require_corpus!("traces");
    let sandbox = Sandbox::new();
    let (sources, threads) =
        ["SOURCES.md", "drmemtrace/counts.tsv"].map(|name| std::fs::read_to_string(root.join(name)).unwrap()).into();
    let rows =
        sources.lines().map(|line| line.split('|').map(|cell| cell.trim().replace(['`', ','], "")).collect::<Vec<_>>());
    let rows: Vec<_> = rows.filter(|cells| cells.len() == 10 && cells[1].starts_with('v')).collect();
    assert_eq!(rows.len(), 8);
    for cells in rows {
        let report = sandbox.import_file(&[root.join("drmemtrace").join(&cells[1]).to_str().unwrap()]);
        let traces = report.get_table("traces");
        let actual = ["records", "instructions", "repeats", "loads", "stores"]
            .map(|column| (sum_column(traces, column) as u64).to_string());
        assert_eq!((traces.len().to_string(), &actual[..]), (cells[2].clone(), &cells[3..8]), "{}", cells[1]);
        assert_eq!(
            sum_column(report.get_table("access"), "accesses"),
            sum_column(traces, "loads") + sum_column(traces, "stores")
        );
        for row in traces {
            let counts = ["thread", "instructions", "loads", "stores"].map(|column| row[column].to_string());
            assert!(threads.contains(&counts.join("\t")), "{row}");
        }
    }
}
