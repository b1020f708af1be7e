//! `run --save-raw`, and `import` of its recording.

use crate::support::{Mode, PROFILE, STRIDESCOPE, Sandbox, Source};

const COMPILER: &str = "gcc -g -O1 -fopenmp -foffload=disable";

/// Builds `./program` from a copy of the source, so that both can be deleted.
fn create_sandbox() -> (Sandbox, Source) {
    let sandbox = Sandbox::new();
    let source = sandbox.write_file("mixed.c", std::fs::read(Source::new("replay/mixed.c").0).unwrap());
    sandbox.compile_program(COMPILER, &source);
    (sandbox, source)
}

fn read_bytes(sandbox: &Sandbox, name: &str) -> Vec<u8> {
    std::fs::read(sandbox.resolve_path(name)).unwrap()
}

fn read_json(sandbox: &Sandbox, profile: &str) -> String {
    sandbox.run_stridescope(&["report", "--format", "json", "--by", "process,thread,region,pc", profile]).stdout
}

#[test]
fn a_recording_replays_to_the_same_profile_after_the_binary_and_source_are_deleted() {
    let cases: [(Mode, &[&str], &str); 8] = [
        (Mode::Sampled, &["./program", "columns", "30"], "access"),
        (Mode::Exact, &["./program", "columns", "1"], "faults"),
        (Mode::Sampled, &["--counters", "cpu-time", "./program", "threads", "100"], "counters"),
        (Mode::Exact, &["--coherence", "line", "./program", "threads", "1"], "faults"),
        (Mode::Sampled, &["./program", "offload", "10"], "transfers"),
        (Mode::Sampled, &["./program", "fork", "20"], "access"),
        (Mode::Sampled, &["./program", "crash", "20"], "access"),
        // Long enough for a checkpoint.
        (Mode::Sampled, &["sh", "-c", "./program columns 20; sleep 1.2; ./program threads 20"], "time"),
    ];
    let (sandbox, source) = create_sandbox();
    for (index, (mode, arguments, _)) in cases.iter().enumerate() {
        sandbox.record_profile(*mode, &[&["--save-raw", &format!("{index}.raw")], *arguments].concat());
        std::fs::rename(sandbox.resolve_path(PROFILE), sandbox.resolve_path(&format!("{index}.live"))).unwrap();
    }
    sandbox.run_shell("rm program mixed.c");
    for (index, (_, arguments, table)) in cases.iter().enumerate() {
        let report = sandbox.import_file(&[&format!("{index}.raw")]);
        assert!(report.get_table(table).iter().any(|row| row["file"] == source.path()), "{arguments:?}");
        let live = format!("{index}.live");
        assert_eq!(read_json(&sandbox, PROFILE), read_json(&sandbox, &live), "{arguments:?}");
        assert!(read_bytes(&sandbox, PROFILE) == read_bytes(&sandbox, &live), "{arguments:?}");
    }
}

#[test]
fn the_recordings_of_ranks_replay_to_the_job_profile() {
    let (sandbox, _) = create_sandbox();
    sandbox.run_shell(&format!(
        "for rank in 0 1; do OMPI_COMM_WORLD_RANK=$rank OMPI_COMM_WORLD_SIZE=2 \
         {STRIDESCOPE} run -o job --save-raw raw ./program columns 20; done; rm program"
    ));
    let report = sandbox.import_file(&["raw.0", "raw.1"]);
    assert_eq!(report.get_table("runs").iter().map(|run| run["rank"].as_u64().unwrap()).collect::<Vec<_>>(), [0, 1]);
    assert_eq!(read_json(&sandbox, PROFILE), read_json(&sandbox, "job"));
}

#[test]
fn a_truncated_or_corrupt_recording_keeps_what_came_before_and_exits_2() {
    require_tools!("zstd");
    let (sandbox, source) = create_sandbox();
    let count_accesses = |report: &crate::support::Report| {
        let rows = report.find_rows_at("access", &source, "strided");
        rows.iter().map(|row| row["accesses"].as_u64().unwrap()).sum::<u64>()
    };
    let total =
        count_accesses(&sandbox.profile_program(Mode::Exact, &["--save-raw", "raw", "./program", "columns", "4"]));
    assert_eq!(total, 4 << 20);
    sandbox.run_shell("zstd -qd raw -o plain");
    let compressed = read_bytes(&sandbox, "raw");
    let plain = read_bytes(&sandbox, "plain");
    let mut flipped = plain.clone();
    flipped[plain.len() * 3 / 4] ^= 4;
    let inputs = [
        (&compressed[..compressed.len() * 3 / 4], "zstd stream is truncated"),
        (&plain[..plain.len() * 3 / 4], "recording is truncated"),
        (&flipped[..], "checksum does not match"),
    ];
    for (bytes, cause) in inputs {
        sandbox.write_file("bad", bytes);
        sandbox.try_import_file(&["bad"]).assert_error(2, &["bad", "at byte", cause]);
        let report = sandbox.read_report(&[]);
        assert!((1..total).contains(&count_accesses(&report)), "{cause}");
        assert!(report.get_table("access").iter().all(|row| row["exact"] == false));
        assert_eq!(report.get_table("runs")[0]["partial"], true);
        assert!(report.get_table("runs")[0]["wall_seconds"].as_f64().unwrap() > 0.0);
        report.assert_note(cause);
    }
    for length in [17, 30, 200] {
        sandbox.write_file("bad", &plain[..length]);
        sandbox.try_import_file(&["bad"]).assert_error(2, &["bad", "truncated"]);
    }
    sandbox.write_file("bad", [&plain[..16], &[0xff; 4], &plain[20..]].concat());
    sandbox.try_import_file(&["bad"]).assert_error(2, &["recording format 4294967295"]);
}

#[test]
fn save_raw_replaces_only_a_recording_and_only_once_the_program_has_started() {
    let sandbox = Sandbox::new();
    sandbox.write_file("input.txt", "data");
    let record = |path, program| sandbox.record_profile(Mode::Sampled, &["--save-raw", path, program]);
    record("input.txt", "true").assert_error(2, &["will not replace input.txt"]);
    assert_eq!(sandbox.read_file("input.txt"), "data");
    record(PROFILE, "true").assert_error(2, &["both name"]);
    record("missing/raw", "true").assert_error(2, &["cannot write missing/raw"]);
    record("raw", "./missing").assert_error(127, &["missing"]);
    assert_eq!(sandbox.run_shell("ls"), "input.txt\n");

    record("raw", "true").assert_success();
    let first = read_bytes(&sandbox, "raw");
    record("raw", "./missing").assert_error(127, &["missing"]);
    assert!(read_bytes(&sandbox, "raw") == first);
    record("raw", "false");
    assert_eq!(sandbox.import_file(&["raw"]).get_table("runs")[0]["exit_code"], 1);
    sandbox.try_import_file(&["--exclude", "lib", "raw"]).assert_error(2, &["raw recording", "--exclude"]);
}

#[test]
fn a_recording_that_cannot_be_written_loses_neither_the_profile_nor_the_exit_status() {
    let (sandbox, source) = create_sandbox();
    let output = sandbox.record_profile(Mode::Exact, &["--save-raw", "/dev/full", "./program", "columns", "1"]);
    assert!(output.assert_success().stderr.contains("the raw recording /dev/full is truncated: No space left"));
    assert_eq!(sandbox.read_report(&[]).find_rows_at("access", &source, "strided")[0]["accesses"], 1 << 20);
}

#[test]
fn a_recording_has_neither_credentials_nor_the_data_on_the_stack() {
    require_tools!("zstd");
    let sandbox = Sandbox::new();
    let program = "#include <stdlib.h>\n#include <string.h>\n\
        int main(int argc, char **argv) { char copy[64]; strcpy(copy, getenv(\"KEY\")); \
        volatile char *pages = malloc(1 << 20); for (int i = 0; i < 1 << 20; i += 4096) pages[i] = copy[0]; }";
    sandbox.compile_program("gcc -g", &sandbox.write_file("stack.c", program));
    let key = "hunter2-hunter2-hunter2-";
    sandbox.run_shell(&format!(
        "KEY={key} {STRIDESCOPE} run --save-raw raw ./program --password={key}; zstd -qd raw -o plain"
    ));
    let text = String::from_utf8_lossy(&read_bytes(&sandbox, "plain")).into_owned();
    assert!(text.contains("--password=REDACTED"));
    assert!(!text.contains("hunter2") && !text.contains(&u64::from_le_bytes(*b"hunter2-").to_string()));
}
