//! A temporary directory in which tests build programs, run them and read their profiles.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};

use serde_json::Value;
use tempfile::TempDir;

pub const STRIDESCOPE: &str = env!("CARGO_BIN_EXE_stridescope");
pub const PROFILE: &str = "profile.stridescope";

/// Skips the test unless these programs are installed.
macro_rules! require_tools {
    ($($tool:expr),+) => {
        $(if !$crate::support::is_installed($tool) {
            return $crate::support::skip_missing_tool($tool);
        })+
    };
}

macro_rules! require_cpu_feature {
    ($feature:tt) => {
        if !is_x86_feature_detected!($feature) {
            return $crate::support::skip_test(concat!("this processor lacks ", $feature));
        }
    };
}

macro_rules! require_perf {
    () => {
        if stridescope_capture::counters::list_countable_events()[0].iter().all(|event| event != "page-faults") {
            return $crate::support::skip_test("this machine denies perf events");
        }
    };
}

/// A subdirectory of the public test corpus. Skips the test if `STRIDESCOPE_CORPUS` is not set.
macro_rules! require_corpus {
    ($directory:expr) => {
        match std::env::var_os("STRIDESCOPE_CORPUS") {
            Some(root) => std::path::Path::new(&root).join($directory).canonicalize().unwrap(),
            None => return $crate::support::skip_test("STRIDESCOPE_CORPUS is not set"),
        }
    };
}

pub fn is_installed(tool: &str) -> bool {
    std::env::split_paths(&std::env::var_os("PATH").unwrap()).any(|directory| directory.join(tool).is_file())
}

pub fn skip_missing_tool(tool: &str) {
    assert!(std::env::var("CI").as_deref() != Ok("true"), "{tool} is not installed");
    skip_test(&format!("{tool} is not installed"));
}

pub fn skip_test(reason: &str) {
    // Not `eprintln!`, which the harness hides for a test that passes.
    let line = format!("skipped {}: {reason}\n", std::thread::current().name().unwrap());
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Sampled,
    Exact,
}

pub const MODES: [Mode; 2] = [Mode::Sampled, Mode::Exact];

/// A test program, in which `@name` marks a line.
pub struct Source(pub PathBuf);

impl Source {
    pub fn new(name: &str) -> Self {
        Self(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/programs").join(name))
    }

    pub fn path(&self) -> &str {
        self.0.to_str().unwrap()
    }

    pub fn find_marker_line(&self, marker: &str) -> usize {
        let text = std::fs::read_to_string(&self.0).unwrap();
        let is_marked = |line: &str| line.split_whitespace().any(|word| word.strip_prefix('@') == Some(marker));
        1 + text.lines().position(is_marked).unwrap_or_else(|| panic!("no @{marker} in {}", self.path()))
    }

    /// The name of the data object that the marked line allocates.
    pub fn get_object_name(&self, marker: &str) -> String {
        format!("{}:{}", self.path(), self.find_marker_line(marker))
    }
}

#[derive(Debug)]
pub struct CommandOutput {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl CommandOutput {
    pub fn from_command(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let decode_text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
        Self { status: output.status, stdout: decode_text(output.stdout), stderr: decode_text(output.stderr) }
    }

    #[track_caller]
    pub fn assert_success(self) -> Self {
        assert!(self.status.success(), "{}\n{}", self.status, self.stderr);
        self
    }

    /// Asserts the exit code, and that standard error is one line that contains all of `parts`.
    #[track_caller]
    pub fn assert_error(&self, code: i32, parts: &[&str]) {
        assert_eq!((self.status.code(), self.stderr.lines().count()), (Some(code), 1), "{}", self.stderr);
        assert!(parts.iter().all(|part| self.stderr.contains(part)), "{parts:?} in {}", self.stderr);
    }
}

pub struct Sandbox(TempDir);

impl Sandbox {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn resolve_path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write_file(&self, name: &str, content: impl AsRef<[u8]>) -> Source {
        std::fs::write(self.resolve_path(name), content).unwrap();
        Source(self.resolve_path(name))
    }

    pub fn read_file(&self, name: &str) -> String {
        std::fs::read_to_string(self.resolve_path(name)).unwrap()
    }

    pub fn create_command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(arguments[0]);
        command.args(&arguments[1..]).current_dir(&self.0).stdin(Stdio::null());
        command.env("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR"));
        command
    }

    /// Runs a command to completion, or kills it after a timeout.
    pub fn run_command(&self, arguments: &[&str]) -> CommandOutput {
        CommandOutput::from_command(
            &mut self.create_command(&[&["timeout", "--signal=KILL", "200"], arguments].concat()),
        )
    }

    #[track_caller]
    pub fn run_shell(&self, script: &str) -> String {
        self.run_command(&["sh", "-ec", script]).assert_success().stdout
    }

    /// Builds `./program`. `compiler` holds the flags too.
    #[track_caller]
    pub fn compile_program(&self, compiler: &str, source: &Source) {
        let arguments: Vec<_> = compiler.split(' ').collect();
        self.run_command(&[&[arguments[0], source.path(), "-o", "program"], &arguments[1..]].concat()).assert_success();
    }

    pub fn run_stridescope(&self, arguments: &[&str]) -> CommandOutput {
        self.run_command(&[&[STRIDESCOPE], arguments].concat())
    }

    pub fn record_profile(&self, mode: Mode, arguments: &[&str]) -> CommandOutput {
        let exact = if mode == Mode::Exact { &["--exact"][..] } else { &[] };
        self.run_stridescope(&[&["run", "-o", PROFILE], exact, arguments].concat())
    }

    #[track_caller]
    pub fn profile_program(&self, mode: Mode, arguments: &[&str]) -> Report {
        self.record_profile(mode, arguments).assert_success();
        self.read_report(&[])
    }

    pub fn try_import_file(&self, arguments: &[&str]) -> CommandOutput {
        self.run_stridescope(&[&["import", "-o", PROFILE], arguments].concat())
    }

    #[track_caller]
    pub fn import_file(&self, arguments: &[&str]) -> Report {
        self.try_import_file(arguments).assert_success();
        self.read_report(&[])
    }

    #[track_caller]
    pub fn read_report(&self, options: &[&str]) -> Report {
        let json =
            self.run_stridescope(&[&["report", "--format", "json", PROFILE], options].concat()).assert_success().stdout;
        let report = Report(serde_json::from_str(&json).unwrap());
        crate::coverage::check_invariants(&report);
        stridescope_store::read_profile(&self.resolve_path(PROFILE)).iter().for_each(crate::coverage::check_footprints);
        report
    }

    /// Asserts that a program succeeds, with the same output in a native, a sampled and an exact run.
    #[track_caller]
    pub fn assert_matches_native_run(&self, arguments: &[&str], mut check: impl FnMut(Mode, Report)) {
        let native = self.run_command(arguments).assert_success();
        for mode in MODES {
            let profiled = self.record_profile(mode, arguments);
            assert_eq!(profiled.status, native.status, "{mode:?}: {}", profiled.stderr);
            assert_eq!(profiled.stdout, native.stdout, "{mode:?}");
            assert_eq!(profiled.stderr.split("\nstridescope: ").next(), Some(&*native.stderr), "{mode:?}");
            check(mode, self.read_report(&[]));
        }
    }
}

/// The JSON report.
pub struct Report(pub Value);

impl Report {
    pub fn get_table(&self, name: &str) -> &[Value] {
        self.0[name].as_array().unwrap()
    }

    pub fn find_rows_at(&self, table: &str, source: &Source, marker: &str) -> Vec<&Value> {
        let line = source.find_marker_line(marker);
        self.get_table(table).iter().filter(|row| row["file"] == source.path() && row["line"] == line).collect()
    }

    #[track_caller]
    pub fn assert_note(&self, part: &str) {
        assert!(self.has_note(part), "no {part:?} in {:#}", self.0["notes"]);
    }

    /// `code` is one of those in docs/notes.md.
    pub fn has_diagnostic(&self, code: &str) -> bool {
        assert!(stridescope_profile::Diagnostic::list_codes().any(|known| known == code), "unknown code {code}");
        self.get_table("notes").iter().any(|note| note["code"] == code)
    }

    pub fn has_note(&self, part: &str) -> bool {
        self.get_table("notes").iter().any(|note| note["message"].as_str().unwrap().contains(part))
    }
}

/// These columns of each row, as an array of arrays.
pub fn select_columns<'a>(rows: impl IntoIterator<Item = &'a Value>, columns: &[&str]) -> Value {
    rows.into_iter().map(|row| columns.iter().map(|&column| row[column].clone()).collect::<Value>()).collect()
}

pub fn sum_column<'a>(rows: impl IntoIterator<Item = &'a Value>, column: &str) -> f64 {
    rows.into_iter().map(|row| row[column].as_f64().unwrap()).sum()
}
