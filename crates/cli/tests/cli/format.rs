//! Profiles of each released format version, which must always open completely, and the generated manual and completions.

use std::path::Path;

use serde_json::Value;
use stridescope_profile::tables::View;

use crate::support::{PROFILE, STRIDESCOPE, Sandbox};

/// The least significant byte of the user version in SQLite's header.
const VERSION_OFFSET: usize = 63;

fn get_fixture_path(name: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/profiles").join(name)
}

#[test]
fn version_1_opens_completely() {
    assert_fixture_opens_completely(1);
}

#[test]
fn version_2_opens_completely() {
    assert_fixture_opens_completely(2);
}

fn assert_fixture_opens_completely(version: u32) {
    let sandbox = Sandbox::new();
    let read_fixture = |extension| std::fs::read(get_fixture_path(&format!("version-{version}.{extension}"))).unwrap();
    sandbox.write_file(PROFILE, read_fixture("profile"));
    let expected: Value = serde_json::from_slice(&read_fixture("json")).unwrap();
    let report = sandbox.read_report(&["--by", "process,thread,region,pc"]);
    // Later versions may add tables and columns.
    for (table, rows) in expected.as_object().unwrap() {
        let rows = rows.as_array().unwrap();
        assert!(!rows.is_empty() && rows.len() == report.get_table(table).len(), "{table}");
        for (row, actual) in rows.iter().zip(report.get_table(table)) {
            assert!(
                row.as_object().unwrap().iter().all(|(column, value)| actual[column] == *value),
                "{table}: {actual}, not {row}"
            );
        }
    }
    // The data that no report shows must round-trip too.
    sandbox.run_stridescope(&["merge", "-o", "migrated", PROFILE]).assert_success();
    let [old, new] =
        [PROFILE, "migrated"].map(|name| stridescope_store::read_profile(&sandbox.resolve_path(name)).unwrap());
    assert!(
        old == new
            && !old.mappings.is_empty()
            && !old.mirror_clauses.is_empty()
            && !old.objects.is_empty()
            && !old.sources.is_empty()
    );
    assert!(old.streams.iter().any(|stream| stream.indices.len() == 200 && !stream.strides.is_empty()));
    // Opening leaves the file as it is, and `merge` writes the current version.
    assert!(std::fs::read(sandbox.resolve_path(PROFILE)).unwrap() == read_fixture("profile"));
    assert_eq!(std::fs::read(sandbox.resolve_path("migrated")).unwrap()[VERSION_OFFSET], 2);
    let database = rusqlite::Connection::open(sandbox.resolve_path(PROFILE)).unwrap();
    for table in View::list_reported().filter(|table| expected.get(table.name).is_some()) {
        assert!(
            database
                .query_row(&format!("SELECT count(*) > 0 FROM {}", table.name), [], |row| row.get::<_, bool>(0))
                .unwrap()
        );
    }
}

#[test]
fn a_bit_flip_gives_an_error_or_the_same_profile() {
    let sandbox = Sandbox::new();
    let mut bytes = std::fs::read(get_fixture_path("version-2.profile")).unwrap();
    let expected = stridescope_store::read_profile(&get_fixture_path("version-2.profile")).unwrap();
    let offsets: Vec<_> = (0..bytes.len()).filter(|&offset| offset < 100 || bytes[offset] != 0).collect();
    let mut checksum_error_count = 0;
    for offset in offsets.into_iter().filter(|offset| *offset < 100 || offset % 17 == 0) {
        bytes[offset] ^= 1 << (offset % 8);
        sandbox.write_file(PROFILE, &bytes);
        bytes[offset] ^= 1 << (offset % 8);
        match stridescope_store::read_profile(&sandbox.resolve_path(PROFILE)) {
            Ok(actual) => assert!(actual == expected, "at byte {offset}"),
            Err(error) => checksum_error_count += usize::from(error.to_string().contains("checksum does not match")),
        }
    }
    assert!(checksum_error_count > 50, "{checksum_error_count}");
}

#[test]
fn users_may_add_indices_views_and_tables_but_not_edit_rows() {
    let sandbox = Sandbox::new();
    std::fs::copy(get_fixture_path("version-2.profile"), sandbox.resolve_path(PROFILE)).unwrap();
    let expected = sandbox.read_report(&[]).0;
    let execute_sql =
        |sql| rusqlite::Connection::open(sandbox.resolve_path(PROFILE)).unwrap().execute_batch(sql).unwrap();
    execute_sql(
        "CREATE INDEX by_time ON time_rows (cpu_seconds); CREATE VIEW hot AS SELECT * FROM time;
         CREATE TABLE remarks AS SELECT * FROM findings; ANALYZE; VACUUM",
    );
    assert_eq!(sandbox.read_report(&[]).0, expected);
    execute_sql("UPDATE time_rows SET cpu_seconds = 2 * cpu_seconds");
    sandbox.run_stridescope(&["report", PROFILE]).assert_error(2, &[PROFILE, "table time_rows", "checksum"]);
}

#[test]
fn a_newer_version_is_rejected_and_not_modified() {
    let sandbox = Sandbox::new();
    let mut bytes = std::fs::read(get_fixture_path("version-1.profile")).unwrap();
    bytes[VERSION_OFFSET] = 99;
    sandbox.write_file("newer", &bytes);
    for command in [&["report", "newer"][..], &["diff", "newer", "newer"], &["merge", "-o", "newer", "newer"]] {
        sandbox.run_stridescope(command).assert_error(2, &["newer has format version 99", "upgrade"]);
    }
    assert_eq!(std::fs::read(sandbox.resolve_path("newer")).unwrap(), bytes);
}

#[test]
fn the_manual_and_the_completions_work() {
    require_tools!("man", "bash");
    let sandbox = Sandbox::new();
    sandbox.run_stridescope(&["manual", "man/man1"]).assert_success();
    assert!(
        sandbox.run_shell("man -M man stridescope-run").contains("--only-region")
            && sandbox.run_shell("man -M man stridescope").contains("stridescope-diff")
    );
    let complete =
        "COMP_WORDS=(stridescope run --co); COMP_CWORD=2; _stridescope stridescope --co run; echo ${COMPREPLY[*]}";
    let command_output = sandbox
        .run_command(&["bash", "-c", &format!("source <({STRIDESCOPE} completions bash); {complete}")])
        .assert_success();
    assert_eq!(command_output.stdout, "--coherence --counters\n");
}

/// Run `cargo test -p stridescope --test cli write_fixture -- --ignored` for a new version. It never overwrites a
/// fixture, so after a change to an unreleased version, delete that version's two files first.
#[test]
#[ignore = "it writes a fixture"]
fn write_fixture() {
    let sandbox = Sandbox::new();
    let mut merger = stridescope_profile::Merger::default();
    for rank in 0..2 {
        let mut profile = build_profile_with_every_table();
        profile.assign_rank(rank, Some("0-1".to_owned()));
        merger.add_profile(profile);
    }
    crate::synthetic::save_profile(merger.finish(), &sandbox.resolve_path(PROFILE));
    let bytes = std::fs::read(sandbox.resolve_path(PROFILE)).unwrap();
    let json = sandbox
        .run_stridescope(&["report", "--format", "json", "--by", "process,thread,region,pc", PROFILE])
        .assert_success()
        .stdout;
    for (extension, content) in [("profile", &bytes[..]), ("json", json.as_bytes())] {
        let file =
            std::fs::File::create_new(get_fixture_path(&format!("version-{}.{extension}", bytes[VERSION_OFFSET])));
        std::io::Write::write_all(&mut file.unwrap(), content).unwrap();
    }
}

fn build_profile_with_every_table() -> stridescope_profile::Profile {
    use stridescope_profile::*;
    let mut profile = crate::synthetic::build_profile(2, "");
    let location = profile.transfers[0].location.clone();
    let variable = DataObject::new_named("table");
    let convert_to_cpu_time = |row: &Counter| Counter {
        event: "cpu-time".into(),
        standard_event: "cpu-time".into(),
        inclusive: Some(0.5),
        ..row.clone()
    };
    profile.counters.extend(profile.counters.clone().iter().map(convert_to_cpu_time));
    profile.mappings.push(Mapping {
        location: location.clone(),
        variable: Some(variable.clone()),
        all: CountAndBytes::new_single(1 << 20),
        ..Mapping::default()
    });
    profile.mirror_clauses.push(MirrorClause {
        location: location.clone(),
        variable,
        clause: "copyin".into(),
        count: 2,
        context: ExecutionContext::default(),
    });
    profile.objects.push(Object { allocations: 1, peak_bytes: 1 << 28, ..Object::new(DataObject::new_global("x")) });
    profile.traces.push(TraceCounts {
        path: "trace.gz".into(),
        format: "nvbit".into(),
        records: 9,
        loads: 288,
        ..TraceCounts::default()
    });
    let context = ExecutionContext::default();
    let path = CallPath::new(location.clone(), Some(CallPath::new(profile.time[0].location.clone(), None)));
    profile.call_times.push(CallTime {
        path,
        context: context.clone(),
        has_callers: true,
        cpu_seconds: 0.5,
        samples: 125,
    });
    let [outer, inner] = [0, 1].map(|depth_on_line| {
        Loop::new(LoopAttributes { location: location.clone(), depth_on_line, ..Default::default() })
    });
    let totals = LoopTotals {
        self_seconds: 0.5,
        total_seconds: 0.5,
        iterations: Some(1000),
        instructions: Some(8000),
        instruction_variance: 1e4,
        ..LoopTotals::default()
    };
    profile.streams[0].source_loop = Some(inner.clone());
    profile.loops.push(LoopActivity::new(inner, Some(outer), context, totals));
    let warps = WarpCounts { requests: 9, passes: 288, needed_passes: 9, ..WarpCounts::default() };
    profile.streams.push(AccessStream {
        location,
        warps,
        object: Some(DataObject::new_anonymous(ObjectKind::Shared)),
        ..profile.streams[1].clone()
    });
    profile.time[1].runtime = Some(Runtime::Mpi);
    profile
}
