//! Sanitizers, confinement, kills and full disks change neither the program nor an earlier profile.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::time::Duration;

use crate::hazards::assert_sweep_is_recorded;
use crate::support::{MODES, Mode, PROFILE, STRIDESCOPE, Sandbox, Source, skip_test};

fn build_confined_program() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.compile_program("gcc -O2 -g -pthread -ldl", &Source::new("hazards/confined.c"));
    sandbox
}

#[test]
fn sanitizers_find_the_programs_bugs_and_no_others() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    // Older sanitizers crash at random under a new kernel's address randomisation, and the leak check needs ptrace.
    let arguments = ["env", "ASAN_OPTIONS=detect_leaks=0", "setarch", "-R", "./program"];
    for sanitizer in ["address", "thread"] {
        sandbox.compile_program(
            &format!("gcc -O1 -g -pthread -fsanitize={sanitizer}"),
            &Source::new("hazards/sanitized.c"),
        );
        if !sandbox.run_command(&arguments).status.success() {
            return skip_test("sanitizers do not run on this machine");
        }
        sandbox.assert_matches_native_run(&arguments, |_, _| ());
        let command_output = sandbox.record_profile(Mode::Sampled, &[&arguments[..], &["bug"]].concat());
        assert!(
            !command_output.status.success() && command_output.stderr.contains("heap-use-after-free"),
            "{}",
            command_output.stderr
        );
    }
}

#[test]
fn a_handler_can_run_on_the_agents_signal_stack() {
    require_tools!("gcc");
    build_confined_program()
        .assert_matches_native_run(&["./program", "stack"], |_, report| assert_sweep_is_recorded(&report));
}

#[test]
fn a_program_that_has_exhausted_its_address_space_continues() {
    require_tools!("gcc");
    build_confined_program().assert_matches_native_run(&["./program", "memory"], |_, _| ());
}

#[test]
fn a_child_in_a_pid_namespace_is_tracked() {
    require_tools!("gcc");
    let sandbox = build_confined_program();
    let arguments = ["./program", "namespace"];
    if sandbox.run_command(&arguments).status.code() == Some(77) {
        return skip_test("this machine denies PID namespaces");
    }
    sandbox.assert_matches_native_run(&arguments, |_, report| assert_sweep_is_recorded(&report));
}

#[test]
fn threads_are_measured_after_the_first_has_ended() {
    require_tools!("gcc");
    build_confined_program()
        .assert_matches_native_run(&["./program", "leader"], |_, report| assert_sweep_is_recorded(&report));
}

#[test]
fn a_child_that_cannot_read_the_agent_is_not_preloaded() {
    let sandbox = Sandbox::new();
    let cache = format!("XDG_CACHE_HOME={}", sandbox.resolve_path("cache").display());
    for (preload, expected) in [("", ""), ("libm.so.6", "LD_PRELOAD=libm.so.6\n")] {
        let preload = format!("LD_PRELOAD={preload}");
        let script = "rm -r cache; env | grep -e ^LD_PRELOAD= -e ^STRIDESCOPE_SESSION=";
        let command_output =
            sandbox.run_command(&["env", &cache, &preload, STRIDESCOPE, "run", "-o", PROFILE, "sh", "-c", script]);
        assert_eq!(command_output.stdout, expected);
        assert!(command_output.stderr.starts_with("\nstridescope: "), "{}", command_output.stderr);
    }
}

#[test]
fn a_child_for_another_c_library_is_not_preloaded() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    let source =
        sandbox.write_file("main.c", "#include <stdlib.h>\nint main() { return getenv(\"LD_PRELOAD\") != 0; }");
    // Only the loader's name is musl's.
    sandbox.run_shell("ln -s /lib64/ld-linux-x86-64.so.2 ld-musl-x86_64.so.1");
    sandbox.compile_program("gcc -Wl,--dynamic-linker=./ld-musl-x86_64.so.1", &source);
    sandbox.record_profile(Mode::Sampled, &["env", "./program"]).assert_success();
}

#[test]
fn a_closed_standard_stream_stays_closed() {
    let script = format!("'{STRIDESCOPE}' run sh -c '[ ! -e /proc/$$/fd/0 ] && [ ! -e /proc/$$/fd/1 ]' <&- >&-");
    Sandbox::new().run_shell(&script);
}

#[test]
fn a_file_size_limit_corrupts_no_profile_and_leaves_no_file() {
    let sandbox = Sandbox::new();
    sandbox.profile_program(Mode::Sampled, &["true"]);
    let original_bytes = std::fs::read(sandbox.resolve_path(PROFILE)).unwrap();
    let run_limited = |arguments: &str| {
        let script =
            format!("ulimit -f 8; XDG_CACHE_HOME=$PWD/cache TMPDIR=$PWD/cache exec '{STRIDESCOPE}' {arguments}");
        sandbox.run_command(&["sh", "-c", &format!("ulimit -c 0; {script}")])
    };
    run_limited(&format!("run -o {PROFILE} touch ran")).assert_error(2, &["ulimit -f"]);
    // The signal kills it in the middle of its write.
    assert!(!run_limited(&format!("merge -o {PROFILE} {PROFILE}")).status.success());
    assert!(std::fs::read(sandbox.resolve_path(PROFILE)).unwrap() == original_bytes);
    if has_unnamed_files(&sandbox) {
        assert_eq!(sandbox.run_shell("find . -type f"), format!("./{PROFILE}\n"));
    }
}

fn has_unnamed_files(sandbox: &Sandbox) -> bool {
    use std::os::unix::fs::OpenOptionsExt;
    std::fs::File::options().write(true).custom_flags(libc::O_TMPFILE).open(sandbox.resolve_path(".")).is_ok()
}

#[test]
fn a_kill_at_any_moment_leaves_a_valid_profile() {
    let sandbox = Sandbox::new();
    sandbox.profile_program(Mode::Sampled, &["true"]);
    let mut seed = 1u64;
    for round in 0..96 {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        let exact = if MODES[round % 2] == Mode::Exact { &["--exact"][..] } else { &[] };
        let mut command = sandbox.create_command(&[&[STRIDESCOPE, "run", "-o", PROFILE], exact, &["true"]].concat());
        let job = command.process_group(0).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        // Most kills come early, while the program is being started.
        std::thread::sleep(Duration::from_micros((seed >> 33) % [4_000, 10_000, 40_000][round % 3]));
        let pid = job.id() as i32;
        // SAFETY: `kill` takes no pointers, and the child has not been reaped, so the pid is its own.
        unsafe { libc::kill(if round % 8 < 6 { pid } else { -pid }, libc::SIGKILL) };
        // The pipes close only when the program has ended too.
        let (sender, receiver) = std::sync::mpsc::channel();
        std::thread::spawn(move || sender.send(job.wait_with_output().unwrap().stderr));
        let summary = receiver.recv_timeout(Duration::from_secs(200)).expect("a process hangs");
        assert!(!String::from_utf8_lossy(&summary).contains("abort"), "round {round}");
        sandbox.read_report(&[]);
    }
}

#[test]
fn concurrent_runs_can_share_an_empty_cache() {
    let sandbox = Sandbox::new();
    let start_job = |_| {
        let mut command = sandbox.create_command(&[STRIDESCOPE, "run", "true"]);
        command.env("XDG_CACHE_HOME", sandbox.resolve_path("cache")).stderr(Stdio::piped()).spawn().unwrap()
    };
    for job in (0..32).map(start_job).collect::<Vec<_>>() {
        let summary = String::from_utf8(job.wait_with_output().unwrap().stderr).unwrap();
        assert!(summary.starts_with("\nstridescope: ") && summary.contains("1 process"), "{summary}");
    }
    assert_eq!(sandbox.run_shell("ls -A cache/stridescope | wc -l; ls -A | wc -l"), "1\n33\n");
}

#[test]
fn the_umask_sets_a_profiles_mode() {
    let sandbox = Sandbox::new();
    for (umask, mode) in [("077", 0o600), ("022", 0o644)] {
        sandbox.run_shell(&format!("rm -f {PROFILE}; umask {umask}; '{STRIDESCOPE}' run -o {PROFILE} true"));
        assert_eq!(sandbox.resolve_path(PROFILE).metadata().unwrap().permissions().mode() & 0o777, mode);
    }
}
