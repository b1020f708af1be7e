//! Profiles that release 0.1.0 recorded must give the same keys, columns and values for ever.
//!
//! `profiles/release-0.1.0/create` made them. These tests need no live capture.

mod commands;
mod rows;
mod schema;

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

use self::rows::{Row, compare_rows, get_json_rows, query_view};

const ARCHIVE: &[u8] = include_bytes!("../profiles/release-0.1.0/profiles.tar.zst");
const PROFILE_COUNT: usize = 18;

/// The tables of the JSON report of 0.1.0, each with the column that orders it, if one does.
const TABLES: [(&str, Option<&str>); 15] = [
    ("runs", None),
    ("time", Some("cpu_seconds")),
    ("access", Some("bytes")),
    ("faults", Some("count")),
    ("sharing", Some("score")),
    ("transfers", Some("bytes")),
    ("kernels", Some("seconds")),
    ("lanes", Some("calls")),
    ("counters", Some("event")),
    ("ratios", None),
    ("samples", Some("count")),
    ("spread", None),
    ("traces", None),
    ("findings", Some("message")),
    ("notes", Some("message")),
];

/// The other views that the documentation of 0.1.0 names.
const DETAIL_VIEWS: [&str; 14] = [
    "time_detail",
    "walk_detail",
    "access_detail",
    "strides",
    "faults_detail",
    "sharing_detail",
    "objects",
    "transfers_detail",
    "mappings",
    "kernels_detail",
    "lanes_detail",
    "counters_detail",
    "samples_detail",
    "sources",
];

/// A temporary directory with each `NAME.stridescope`, and its reports `NAME.json` and `NAME.detail.json`.
struct Fixtures {
    directory: TempDir,
    profiles: Vec<String>,
}

impl Fixtures {
    const MIGRATED_PREFIX: &str = "migrated-";

    fn unpack_archive() -> Self {
        let directory = TempDir::new().unwrap();
        tar::Archive::new(zstd::Decoder::new(ARCHIVE).unwrap()).unpack(&directory).unwrap();
        let names = directory.path().read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let mut profiles: Vec<_> = names.filter(|name| name.ends_with(".stridescope")).collect();
        profiles.sort();
        assert_eq!(profiles.len(), PROFILE_COUNT);
        Self { directory, profiles }
    }

    fn resolve_path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.directory.path().join(name)
    }

    fn read_file(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.resolve_path(name)).unwrap()
    }

    fn read_released_report(&self, profile: &str, extension: &str) -> Value {
        serde_json::from_slice(&self.read_file(&profile.replace("stridescope", extension))).unwrap()
    }

    fn try_run_stridescope(&self, arguments: &[&str]) -> Output {
        Command::new(env!("CARGO_BIN_EXE_stridescope")).args(arguments).current_dir(&self.directory).output().unwrap()
    }

    /// Returns the standard output.
    #[track_caller]
    fn run_stridescope(&self, arguments: &[&str]) -> Vec<u8> {
        let output = self.try_run_stridescope(arguments);
        assert!(output.status.success(), "{arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    }

    #[track_caller]
    fn read_json(&self, command: &str, arguments: &[&str]) -> Value {
        serde_json::from_slice(&self.run_stridescope(&[&[command, "--format", "json"], arguments].concat())).unwrap()
    }

    /// Writes a copy of `profile` in the current format version, and returns its name.
    fn migrate_profile(&self, profile: &str) -> String {
        let migrated = format!("{}{profile}", Self::MIGRATED_PREFIX);
        self.run_stridescope(&["merge", "-o", &migrated, profile]);
        assert_eq!([self.read_format_version(profile), self.read_format_version(&migrated)], [1, 2]);
        migrated
    }

    fn open_database(&self, profile: &str) -> rusqlite::Connection {
        rusqlite::Connection::open(self.resolve_path(profile)).unwrap()
    }

    fn read_format_version(&self, profile: &str) -> u32 {
        self.open_database(profile).query_row("PRAGMA user_version", [], |row| row.get(0)).unwrap()
    }

    /// Compares the reports of `profile` with those that 0.1.0 wrote for `released_profile`.
    fn compare_reports(&self, released_profile: &str, profile: &str) -> Vec<String> {
        let mut differences = Vec::new();
        for (extension, options) in [("json", &[][..]), ("detail.json", &["--by", "process,thread,region,pc"])] {
            let expected = self.read_released_report(released_profile, extension);
            let actual = self.read_json("report", &[options, &[profile]].concat());
            assert_eq!(expected.as_object().unwrap().len(), TABLES.len());
            for (table, sort_column) in TABLES {
                let result =
                    compare_rows(&get_json_rows(&expected, table), &get_json_rows(&actual, table), sort_column);
                differences.extend(result.err().map(|error| format!("{profile} {options:?}: {table}: {error}")));
            }
        }
        differences
    }
}

#[track_caller]
fn assert_no_differences(differences: &[String]) {
    assert!(differences.is_empty(), "{} differences:\n{}", differences.len(), differences.join("\n"));
}

#[test]
fn released_profiles_give_the_released_reports() {
    let fixtures = Fixtures::unpack_archive();
    let differences = fixtures.profiles.iter().flat_map(|profile| fixtures.compare_reports(profile, profile));
    assert_no_differences(&differences.collect::<Vec<_>>());
}

#[test]
fn migrated_profiles_give_the_released_reports() {
    let fixtures = Fixtures::unpack_archive();
    let compare_migrated = |profile: &String| fixtures.compare_reports(profile, &fixtures.migrate_profile(profile));
    assert_no_differences(&fixtures.profiles.iter().flat_map(compare_migrated).collect::<Vec<_>>());
}

#[test]
fn migrated_profiles_have_the_released_sql_views() {
    let fixtures = Fixtures::unpack_archive();
    let views: Vec<_> = TABLES.into_iter().chain(DETAIL_VIEWS.map(|view| (view, None))).collect();
    let mut empty_views: Vec<_> = views.iter().map(|(view, _)| *view).collect();
    let mut differences = Vec::new();
    for profile in &fixtures.profiles {
        let released = fixtures.open_database(profile);
        let migrated = fixtures.open_database(&fixtures.migrate_profile(profile));
        for &(view, sort_column) in &views {
            let (expected_columns, expected) = query_view(&released, view);
            let (actual_columns, actual) = query_view(&migrated, view);
            // Scripts that use `SELECT *` address columns by position.
            if !actual_columns.starts_with(&expected_columns) {
                differences.push(format!("{view}: expected columns {expected_columns:?}, found {actual_columns:?}"));
            } else if let Err(error) = compare_rows(&expected, &actual, sort_column) {
                differences.push(format!("{profile}: {view}: {error}"));
            }
            empty_views.retain(|name| *name != view || expected.is_empty());
        }
    }
    differences.sort();
    differences.dedup();
    assert_no_differences(&differences);
    assert!(empty_views.is_empty(), "no fixture has rows in {empty_views:?}");
}

#[test]
fn every_report_format_reads_a_released_profile_without_modifying_it() {
    let fixtures = Fixtures::unpack_archive();
    for profile in &fixtures.profiles {
        let get_state =
            || (fixtures.read_file(profile), fixtures.resolve_path(profile).metadata().unwrap().modified().unwrap());
        let original_state = get_state();
        for format in ["text", "source", "html", "json", "csv", "spatter", "pprof", "sarif"] {
            let report = fixtures.run_stridescope(&["report", "--format", format, profile]);
            assert!(!report.is_empty(), "{profile} as {format}");
        }
        fixtures.run_stridescope(&["diff", profile, &fixtures.migrate_profile(profile)]);
        assert!(get_state() == original_state, "{profile} was modified");
    }
}

#[test]
fn merging_both_versions_adds_their_measures() {
    let fixtures = Fixtures::unpack_archive();
    let measures = [
        ("time", "cpu_seconds"),
        ("access", "accesses"),
        ("faults", "count"),
        ("sharing", "score"),
        ("transfers", "bytes"),
        ("kernels", "launches"),
        ("lanes", "calls"),
        ("counters", "calls"),
        ("samples", "count"),
        ("traces", "records"),
    ];
    for profile in &fixtures.profiles {
        fixtures.run_stridescope(&["merge", "-o", "merged", profile, &fixtures.migrate_profile(profile)]);
        let released = fixtures.read_released_report(profile, "json");
        let merged = fixtures.read_json("report", &["merged"]);
        for (table, column) in measures {
            let sum_column =
                |report| get_json_rows(report, table).iter().filter_map(|row| row[column].as_f64()).sum::<f64>();
            let expected = 2.0 * sum_column(&released);
            let actual = sum_column(&merged);
            assert!(
                (actual - expected).abs() <= 1e-9 * expected,
                "{profile}: {table}.{column}: {actual} != {expected}"
            );
        }
        // The ranks of two jobs are not checked for imbalance.
        if profile == "ranks.stridescope" {
            continue;
        }
        // Rules are evaluated again, so their text may differ.
        let merged_findings = get_json_rows(&merged, "findings");
        for finding in get_json_rows(&released, "findings") {
            let is_same = |other: &Row| ["rule", "file", "line"].iter().all(|&column| other[column] == finding[column]);
            assert!(merged_findings.iter().any(is_same), "{profile}: {finding:?} is not in {merged_findings:#?}");
        }
    }
}

#[test]
fn a_saved_merge_reports_each_note_once() {
    let fixtures = Fixtures::unpack_archive();
    fixtures.run_stridescope(&["merge", "-o", "merged", "patterns.stridescope", "patterns.stridescope"]);
    let notes = get_json_rows(&fixtures.read_json("report", &["merged"]), "notes");
    assert_eq!(Vec::from_iter(notes.iter().map(|note| &note["code"])), ["duplicate-runs"]);
}

#[test]
fn a_diff_of_both_versions_has_no_changes() {
    let fixtures = Fixtures::unpack_archive();
    for profile in &fixtures.profiles {
        let migrated = fixtures.migrate_profile(profile);
        let finding_count = get_json_rows(&fixtures.read_released_report(profile, "json"), "findings").len();
        for pair in [[profile.as_str(), &migrated], [&migrated, profile]] {
            let diff = fixtures.read_json("diff", &pair);
            let statuses: Vec<_> = get_json_rows(&diff, "findings").iter().map(|row| row["status"].clone()).collect();
            assert_eq!(statuses, vec!["unchanged"; finding_count], "{pair:?}");
            assert_eq!(get_json_rows(&diff, "lines"), [], "{pair:?}");
            let totals = get_json_rows(&diff, "totals");
            assert!(!totals.is_empty() && totals.iter().all(|row| row["old"] == row["new"]), "{pair:?}: {totals:#?}");
        }
    }
}

#[cfg(not(feature = "capture"))]
#[test]
fn commands_that_need_live_capture_name_the_feature() {
    let fixtures = Fixtures::unpack_archive();
    for arguments in [&["run", "--exact", "--", "true"][..], &["demo"], &["doctor"], &["flags", "--link"]] {
        let output = fixtures.try_run_stridescope(arguments);
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(2) && message.contains("`capture` feature"), "{arguments:?}: {message}");
    }
}
