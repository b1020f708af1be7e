//! Each invalid input gets a one-line error, before anything runs or is lost.

use crate::support::{Mode, PROFILE, STRIDESCOPE, Sandbox};

#[test]
fn a_program_that_cannot_start_gives_the_shells_exit_code() {
    let sandbox = Sandbox::new();
    sandbox.run_shell(
        "mkdir directory; echo true >plain; printf '#!/no/such/shell\\n' >invalid-shebang; chmod +x invalid-shebang",
    );
    for (program, code, cause) in [
        ("./missing", 127, "no such file"),
        ("no-such-program", 127, "not found in PATH"),
        ("invalid-shebang", 127, "prefix it with ./"),
        ("./invalid-shebang", 127, "interpreter"),
        ("./plain", 126, "not executable"),
        ("./directory", 126, "it is a directory"),
    ] {
        sandbox.run_stridescope(&["run", "--", program]).assert_error(code, &[program, cause]);
    }
    assert_eq!(sandbox.run_shell("ls -A"), "directory\ninvalid-shebang\nplain\n");
}

#[test]
fn a_script_with_crlf_line_endings_is_explained() {
    let sandbox = Sandbox::new();
    sandbox.run_shell("printf '#!/bin/sh\\r\\ntrue\\r\\n' >script; chmod +x script");
    sandbox.run_stridescope(&["run", "./script"]).assert_error(127, &["./script", "CRLF"]);
}

#[test]
fn the_output_is_checked_before_the_program_runs() {
    let sandbox = Sandbox::new();
    sandbox.run_shell("mkdir directory; echo existing >results.txt");
    for (output, cause) in [
        ("missing/profile", "directory does not exist"),
        ("directory", "it is a directory"),
        ("results.txt", "not a stridescope profile"),
        ("/proc/profile", "cannot write"),
        ("/dev/null", "not a stridescope profile"),
    ] {
        sandbox.run_stridescope(&["run", "-o", output, "--", "touch", "ran"]).assert_error(2, &[output, cause]);
    }
    assert!(!sandbox.resolve_path("ran").exists());
    assert_eq!(sandbox.read_file("results.txt"), "existing\n");
}

#[test]
fn a_default_name_never_replaces_a_profile() {
    let sandbox = Sandbox::new();
    (0..3).for_each(|_| drop(sandbox.run_stridescope(&["run", "true"]).assert_success()));
    assert_eq!(sandbox.run_shell("ls -A"), "true.2.stridescope\ntrue.3.stridescope\ntrue.stridescope\n");
}

#[test]
fn a_profile_whose_directory_is_removed_is_saved_to_tmpdir() {
    let sandbox = Sandbox::new();
    let script = format!("mkdir out fallback; TMPDIR=$PWD/fallback '{STRIDESCOPE}' run -o out/profile rmdir out");
    assert!(sandbox.run_command(&["sh", "-c", &script]).assert_success().stderr.contains("fallback/rescued-"));
    sandbox.run_stridescope(&["report", "fallback"]).assert_success();
}

#[test]
fn an_invalid_profile_is_rejected() {
    let sandbox = Sandbox::new();
    sandbox.profile_program(Mode::Sampled, &["true"]);
    let profile = std::fs::read(sandbox.resolve_path(PROFILE)).unwrap();
    sandbox.write_file("empty", "");
    sandbox.write_file("text", "not a profile\n".repeat(20));
    sandbox.write_file("truncated", &profile[..5000]);
    sandbox.write_file("newer", [&profile[..63], &[99], &profile[64..]].concat());
    rusqlite::Connection::open(sandbox.resolve_path("other")).unwrap().execute_batch("CREATE TABLE t (x)").unwrap();
    sandbox.run_shell("mkdir directory");
    for (file, cause) in [
        ("missing", "No such file"),
        ("empty", "too short"),
        ("text", "not an SQLite file"),
        ("truncated", "at byte 5000"),
        ("newer", "version 99"),
        ("other", "another program's"),
        ("directory", "no .stridescope files"),
    ] {
        sandbox.run_stridescope(&["report", file]).assert_error(2, &[file, cause]);
    }
    sandbox.run_stridescope(&["report", "-o", PROFILE, PROFILE]).assert_error(2, &[PROFILE, "will not replace"]);
}

#[test]
fn bad_options_exit_with_2() {
    let sandbox = Sandbox::new();
    for (arguments, cause) in [
        (&["run"][..], "<PROGRAM>"),
        (&["run", "--delay", "-1", "true"], "'-1' for '--delay"),
        (&["run", "--duration", "0", "true"], "'0' for '--duration"),
        (&["report", "--by", "line", "x"], "'line' for '--by"),
    ] {
        let output = sandbox.run_stridescope(arguments);
        assert!(output.status.code() == Some(2) && output.stderr.contains(cause), "{arguments:?}: {output:?}");
    }
    sandbox.run_stridescope(&["run", "--source-root", "nowhere", "true"]).assert_error(2, &["nowhere"]);
}
