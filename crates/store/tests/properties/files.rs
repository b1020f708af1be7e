//! A profile round-trips through a file, and a corrupt file is never misread.

use std::path::Path;

use proptest::prelude::*;
use rusqlite::Connection;
use stridescope_profile::{Profile, Time};
use stridescope_store::{read_profile, read_runs};

use crate::random_profile::generate_profile;
use crate::{build_config, write_profile};

proptest! {
    #![proptest_config(build_config(100))]

    #[test]
    fn a_profile_round_trips(profile in generate_profile()) {
        let path = write_profile(&profile);
        prop_assert_eq!(&read_runs(&path).unwrap(), &profile.runs);
        prop_assert_eq!(read_profile(&path).unwrap(), profile);
    }

    #[test]
    fn corruption_is_an_error_that_names_the_file(
        profile in generate_profile(),
        changes in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..9),
    ) {
        let path = write_profile(&profile);
        let mut bytes = std::fs::read(&path).unwrap();
        let used_offsets: Vec<_> = (0..bytes.len()).filter(|&offset| bytes[offset] != 0).collect();
        for (index, value) in changes {
            bytes[*index.get(&used_offsets)] = value;
        }
        std::fs::write(&path, bytes).unwrap();
        match read_profile(&path) {
            Ok(actual) => prop_assert_eq!(actual, profile),
            Err(error) => prop_assert!(error.to_string().contains(path.to_str().unwrap())),
        }
    }
}

fn build_time_profile() -> Profile {
    let row = Time { pc: Some(u64::MAX - 1), cpu_seconds: -0.0, ..Time::default() };
    Profile { time: vec![row; 2], ..Profile::default() }
}

/// The error of reading `path` after running `sql` on it.
fn read_after_edit(path: &Path, sql: &str) -> String {
    Connection::open(path).unwrap().execute_batch(sql).unwrap();
    read_profile(path).unwrap_err().to_string()
}

#[test]
fn a_kernel_address_and_a_negative_zero_round_trip() {
    let profile = build_time_profile();
    assert_eq!(read_profile(&write_profile(&profile)).unwrap(), profile);
}

#[test]
fn a_table_that_a_file_predates_is_empty() {
    let profile = build_time_profile();
    let path = write_profile(&profile);
    let sql = "DROP TABLE fault_rows; DELETE FROM checksums WHERE table_name = 'fault_rows'";
    Connection::open(&path).unwrap().execute_batch(sql).unwrap();
    assert_eq!(read_profile(&path).unwrap(), profile);
}

#[test]
fn an_error_names_the_table_row_and_column() {
    for (sql, expected) in [
        ("UPDATE time_rows SET via = 7 WHERE rowid = 2", "table time_rows, row 2, column via: it refers to id 7"),
        ("UPDATE time_rows SET runtime = 'x'", "table time_rows, row 1, column runtime: \"x\" is not one of"),
        ("UPDATE time_rows SET context_thread = -1", "column context_thread: -1 is out of range"),
        ("UPDATE locations SET id = 3", "table locations, row 1, column id: expected id 0, found 3"),
        ("DELETE FROM time_rows WHERE rowid = 2", "table time_rows: its checksum does not match"),
        ("DELETE FROM checksums WHERE table_name = 'time_rows'", "table time_rows: its checksum does not match"),
        ("INSERT INTO checksums VALUES ('later_rows', 0)", "table \"later_rows\" is unknown"),
        ("DROP TABLE fault_rows; CREATE VIEW fault_rows AS SELECT 1", "table fault_rows is missing or altered"),
    ] {
        let error = read_after_edit(&write_profile(&build_time_profile()), sql);
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_version_1_error_names_the_table_row_and_column() {
    const EMPTY_FILE: &str = concat!(
        "PRAGMA application_id = 1398035012; PRAGMA user_version = 1;",
        include_str!("../../src/migrate/v1/tables.sql")
    );
    for (sql, expected) in [
        ("INSERT INTO places (id, file) VALUES (0, 4)", "table places, row 1, column file: it refers to id 4"),
        ("INSERT INTO names VALUES (1, 'a')", "table names, row 1, column id: the row before it is missing"),
        ("INSERT INTO walk_strides VALUES (0, 1, 1, 1)", "table walk_strides, row 1, column walk: it refers to id 0"),
        ("DROP TABLE note_texts; CREATE VIEW note_texts AS SELECT 1", "table note_texts is missing or altered"),
    ] {
        let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        let error = read_after_edit(&path, &format!("{EMPTY_FILE}{sql}"));
        assert!(error.contains(expected), "{error}");
    }
}
