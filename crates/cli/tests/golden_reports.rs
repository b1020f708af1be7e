//! Replays the recordings in `tests/recordings`, and compares each report with its golden file.
//!
//! `STRIDESCOPE_UPDATE_GOLDEN=1` rewrites the golden files, after it has recorded what is missing or has an old version.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;

use regex_lite::Regex;
use stridescope_analysis::recording::{MAGIC, PREFIX_BYTES, Prefix, Record, encode_file_header};
use stridescope_golden::{assert_golden, is_updating};
use stridescope_symbols::FileRecord;

const STRIDESCOPE: &str = env!("CARGO_BIN_EXE_stridescope");

/// The recordings contain this path.
const RECORDING_DIRECTORY: &str = "/tmp/stridescope-recording";

struct Case {
    name: &'static str,
    arguments: &'static [&'static str],
    /// Guards against golden files that are refreshed from a recording of nothing.
    expected_rule: &'static str,
}

const CASES: [Case; 4] = [
    Case { name: "columns", arguments: &["columns", "40"], expected_rule: "strided-access" },
    Case { name: "crash", arguments: &["crash", "20"], expected_rule: "strided-access" },
    Case { name: "threads", arguments: &["threads", "200"], expected_rule: "false-sharing" },
    Case { name: "offload", arguments: &["offload", "20"], expected_rule: "round-trip-transfer" },
];

#[test]
fn replayed_recordings_give_their_golden_reports() {
    let directory = tempfile::tempdir().unwrap();
    let run_stridescope =
        |arguments: &[&str]| run_command(Command::new(STRIDESCOPE).args(arguments).current_dir(&directory));
    // The last digits of a result depend on the C library's `log` and `exp`.
    let long_fraction = Regex::new(r"(\.\d{6})\d+").unwrap();
    for case in CASES {
        let path = resolve_path(&format!("tests/recordings/{}.raw", case.name));
        if is_updating() && !has_current_version(&path) {
            std::fs::write(&path, record_case(&case)).unwrap();
        }
        run_stridescope(&["import", "-o", case.name, path.to_str().unwrap()]);
        let findings = run_stridescope(&["report", "--format", "csv", "--table", "findings", case.name]);
        assert!(findings.contains(case.expected_rule), "{}: {findings}", case.name);
        for (format, extension) in [("text", "txt"), ("source", "source.txt"), ("json", "json"), ("csv", "csv")] {
            let report = run_stridescope(&["report", "--format", format, case.name]);
            let golden_path = format!("tests/golden/{}.{extension}", case.name);
            assert_golden(golden_path, &long_fraction.replace_all(&report, "$1"));
        }
    }
    assert_golden("tests/golden/diff.txt", &run_stridescope(&["diff", "columns", "threads"]));
    let sarif = run_stridescope(&["report", "--format", "sarif", "columns", "threads", "offload"]);
    let sarif = sarif.replace(&format!("\"{}\"", env!("CARGO_PKG_VERSION")), "\"VERSION\"");
    assert_golden("tests/golden/merged.sarif", &long_fraction.replace_all(&sarif, "$1"));
    assert_golden("tests/golden/merged.txt", &run_stridescope(&["report", "columns", "threads", "offload"]));
}

fn resolve_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

#[track_caller]
fn run_command(command: &mut Command) -> String {
    let output = command.env_remove("COLUMNS").output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn has_current_version(path: &Path) -> bool {
    let mut expected = Vec::new();
    encode_file_header(&mut expected);
    let mut header = vec![0; expected.len()];
    let result = std::fs::File::open(path).and_then(|file| zstd::Decoder::new(file)?.read_exact(&mut header));
    result.is_ok() && header == expected
}

fn record_case(case: &Case) -> Vec<u8> {
    let directory = Path::new(RECORDING_DIRECTORY);
    std::fs::create_dir(directory).unwrap();
    std::fs::copy(resolve_path("tests/programs/replay/mixed.c"), directory.join("app.c")).unwrap();
    let flags = ["-g", "-O1", "-fopenmp", "-foffload=disable", "app.c", "-o", "app"];
    run_command(Command::new("gcc").args(flags).current_dir(directory));
    // One case crashes, so the exit status is not checked.
    let mut command = Command::new(STRIDESCOPE);
    command.args(["run", "--save-raw", "raw", "--", "./app"]).args(case.arguments).current_dir(directory);
    command.env_clear().env("HOME", directory).output().unwrap();
    let recording = std::fs::read(directory.join("raw"));
    std::fs::remove_dir_all(directory).unwrap();
    let records = zstd::decode_all(&recording.unwrap()[..]).unwrap();
    zstd::encode_all(&remove_foreign_content(&records)[..], 19).unwrap()
}

/// Removes the host's name, and the content of every file but the test program and its source.
fn remove_foreign_content(recording: &[u8]) -> Vec<u8> {
    assert!(recording.starts_with(MAGIC));
    let mut output = Vec::new();
    encode_file_header(&mut output);
    let mut remaining = &recording[output.len()..];
    while let Some(prefix) = remaining.first_chunk().map(Prefix::parse) {
        let bytes = remaining.split_off(..PREFIX_BYTES + prefix.get_body_bytes()).unwrap();
        match prefix.decode(&bytes[PREFIX_BYTES..]).unwrap() {
            (Record::Settings(mut settings), _) => {
                settings.run.host = "node".to_owned();
                Record::Settings(settings).encode(&[], &mut output).unwrap();
            }
            (Record::File(FileRecord::Content(path, ..)), _)
                if Path::new(&path).parent() != Some(Path::new(RECORDING_DIRECTORY)) => {}
            _ => output.extend(bytes),
        }
    }
    output
}
