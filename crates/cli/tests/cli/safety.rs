//! The agent never changes what a correct program does, whatever that does to its code, signals or resources.

use std::os::unix::process::ExitStatusExt;

use crate::hazards::assert_sweep_is_recorded;
use crate::support::{CommandOutput, Mode, PROFILE, Report, STRIDESCOPE, Sandbox, Source, skip_test, sum_column};

const UNSUPPORTED_EXIT_CODE: i32 = 77;

fn build_program(name: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    let compiler = if name.ends_with(".cpp") { "g++" } else { "gcc" };
    sandbox.compile_program(&format!("{compiler} -O2 -g -pthread -ldl -lrt"), &Source::new(&format!("safety/{name}")));
    sandbox
}

fn record_stressed(sandbox: &Sandbox, stress: &str, arguments: &[&str]) -> CommandOutput {
    let variable = format!("STRIDESCOPE_STRESS={stress}");
    sandbox.run_command(&[&["env", &variable, STRIDESCOPE, "run", "-o", PROFILE], arguments].concat())
}

/// Asserts the native result in a sampled run, an exact one and the stress mode. Returns the exact run's report.
#[track_caller]
fn check_scenario(sandbox: &Sandbox, arguments: &[&str]) -> Option<Report> {
    let command = [&["./program"], arguments].concat();
    let native = sandbox.run_command(&command);
    if native.status.code() == Some(UNSUPPORTED_EXIT_CODE) {
        skip_test(&format!("this machine or user cannot run {arguments:?}"));
        return None;
    }
    let mut exact_report = None;
    sandbox.assert_matches_native_run(&command, |_, report| exact_report = Some(report));
    assert_eq!(record_stressed(sandbox, "bursts", &command).assert_success().stdout, native.stdout);
    exact_report
}

fn has_exact_accesses(report: &Report) -> bool {
    report.get_table("access").iter().any(|row| row["exact"] == true)
}

#[test]
fn patched_code_is_translated_again() {
    require_tools!("gcc");
    let sandbox = build_program("replaced_code.c");
    assert!(has_exact_accesses(&check_scenario(&sandbox, &["patch"]).unwrap()));
    check_scenario(&sandbox, &["thread"]);
    check_scenario(&sandbox, &["protection"]);
}

#[test]
fn libraries_can_be_unloaded_without_the_interposers() {
    require_tools!("gcc");
    let sandbox = build_program("replaced_code.c");
    let plugin = Source::new("hazards/plugin.c");
    check_scenario(&sandbox, &["iconv"]);
    for (scenario, build_id) in [("reload", "sha1"), ("reload", "none"), ("namespace", "sha1"), ("concurrent", "none")]
    {
        for factor in [2, 3] {
            let flags = format!("-O2 -g -shared -fPIC -Wl,--build-id={build_id} -DFACTOR={factor}");
            sandbox.run_shell(&format!("gcc {flags} '{}' -o plugin{factor}.so", plugin.path()));
        }
        let report = check_scenario(&sandbox, &[scenario, "./plugin2.so", "./plugin3.so"]).unwrap();
        if scenario == "reload" {
            let rows = report.find_rows_at("access", &plugin, "plugin");
            let count_accesses = |name| {
                let is_in_module = |row: &&&serde_json::Value| row["module"].as_str().unwrap().ends_with(name);
                sum_column(rows.iter().filter(is_in_module).copied(), "accesses")
            };
            assert!(count_accesses("plugin2.so") > 0.0);
            assert_eq!(count_accesses("plugin2.so"), count_accesses("plugin3.so"), "{build_id}");
        }
    }
}

#[test]
fn every_library_is_found_as_soon_as_it_is_loaded() {
    require_tools!("gcc");
    let sandbox = build_program("replaced_code.c");
    let plugin = Source::new("hazards/plugin.c");
    sandbox.run_shell(&format!("gcc -O2 -g -shared -fPIC -DFACTOR=2 '{}' -o plugin.so", plugin.path()));
    sandbox.run_shell("for index in $(seq 100); do cp plugin.so $index.so; done");
    let report = sandbox.profile_program(Mode::Exact, &["sh", "-c", "exec ./program many $(seq -f ./%g.so 100)"]);
    assert_eq!(sum_column(report.find_rows_at("access", &plugin, "plugin"), "accesses"), 100.0 * 4096.0);
}

#[test]
fn handlers_get_the_mask_of_the_call_that_they_interrupt() {
    require_tools!("gcc");
    check_scenario(&build_program("signals.c"), &["masks"]);
}

#[test]
fn a_handler_can_switch_fibers_with_no_alternate_stack() {
    require_tools!("gcc");
    assert_sweep_is_recorded(&check_scenario(&build_program("signals.c"), &["fibers"]).unwrap());
}

#[test]
fn the_trap_flag_steps_through_the_programs_own_instructions() {
    require_tools!("gcc");
    let report = check_scenario(&build_program("signals.c"), &["step"]).unwrap();
    report.assert_note("trap flag");
    assert!(!has_exact_accesses(&report));
}

#[test]
fn timer_samples_interrupt_no_system_call() {
    require_tools!("gcc");
    let sandbox = build_program("signals.c");
    check_scenario(&sandbox, &["sleep"]);
    check_scenario(&sandbox, &["suspend"]);
    check_scenario(&sandbox, &["io_uring"]);
}

#[test]
fn a_handler_from_a_raw_system_call_gets_a_native_context() {
    require_tools!("gcc");
    let sandbox = build_program("signals.c");
    check_scenario(&sandbox, &["raw"]);
    assert_sweep_is_recorded(&sandbox.profile_program(Mode::Sampled, &["./program", "raw"]));
}

#[test]
fn cancellation_runs_every_destructor() {
    require_tools!("g++");
    check_scenario(&build_program("cancellation.cpp"), &[]);
}

#[test]
fn restartable_sequences_lose_no_update() {
    require_tools!("gcc");
    check_scenario(&build_program("restartable.c"), &[]).inspect(|report| report.assert_note("rseq"));
}

#[test]
fn the_agent_uses_no_descriptor_and_little_memory() {
    require_tools!("gcc");
    let sandbox = build_program("resources.c");
    check_scenario(&sandbox, &["descriptor"]);
    assert_sweep_is_recorded(&check_scenario(&sandbox, &["address_space"]).unwrap());
    check_scenario(&sandbox, &["mlockall"]).inspect(assert_sweep_is_recorded);
}

#[test]
fn recording_stops_when_a_seccomp_policy_is_installed() {
    require_tools!("gcc");
    let sandbox = build_program("resources.c");
    for report in ["strict", "filter"].into_iter().filter_map(|scenario| check_scenario(&sandbox, &[scenario])) {
        report.assert_note("seccomp");
        assert_sweep_is_recorded(&report);
        assert!(!has_exact_accesses(&report));
    }
}

#[test]
fn a_shell_after_setuid_gets_no_loader_error() {
    require_tools!("gcc");
    let sandbox = build_program("resources.c");
    if sandbox.run_command(&["./program", "setuid"]).status.code() == Some(UNSUPPORTED_EXIT_CODE) {
        return skip_test("only root can change its user");
    }
    sandbox.run_shell("mkdir -m 700 cache");
    let cache = format!("XDG_CACHE_HOME={}", sandbox.resolve_path("cache").display());
    let command_output =
        sandbox.run_command(&["env", &cache, STRIDESCOPE, "run", "./program", "setuid"]).assert_success();
    assert_eq!(command_output.stdout, "first\nsecond\n");
    assert!(command_output.stderr.starts_with("\nstridescope: "), "{}", command_output.stderr);
}

#[test]
fn dlsym_returns_the_functions_that_mpi_libraries_patch() {
    require_tools!("gcc");
    check_scenario(&build_program("resources.c"), &["symbols"]);
}

#[test]
fn a_core_dump_shows_the_crash_site() {
    require_tools!("gcc", "gdb");
    let sandbox = build_program("crash.c");
    let source = Source::new("safety/crash.c");
    let find_crash_site = |command: &str| {
        let command_output =
            sandbox.run_command(&["sh", "-c", &format!("rm -f core*; ulimit -c 400000; exec {command}")]);
        assert_eq!(command_output.status.signal(), Some(libc::SIGSEGV), "{}", command_output.stderr);
        let backtrace = sandbox.run_command(&["sh", "-c", "gdb -q -batch -ex bt ./program core*"]).stdout;
        backtrace.lines().find(|line| line.starts_with("#0")).map(str::to_owned)
    };
    if find_crash_site("./program").is_none() {
        return skip_test("this machine writes no core file to the working directory");
    }
    for command in ["{} run --exact ./program", "env STRIDESCOPE_STRESS=bursts {} run ./program"] {
        for arguments in ["", " blocked"] {
            let frame = find_crash_site(&(command.replace("{}", STRIDESCOPE) + arguments)).unwrap();
            assert!(frame.ends_with(&source.get_object_name("crash")), "{command}{arguments}: {frame}");
        }
    }
}

#[test]
fn a_sampled_run_does_not_wait_for_a_stopped_collector() {
    require_tools!("gcc");
    let sandbox = build_program("stalled.c");
    let source = Source::new("safety/stalled.c");
    for scenario in ["finish", "resume"] {
        assert_eq!(
            sandbox.record_profile(Mode::Sampled, &["./program", scenario]).assert_success().stdout,
            "finished\n"
        );
        let report = sandbox.read_report(&[]);
        report.assert_note("events were dropped");
        assert_sweep_is_recorded(&report);
        let rows = report.find_rows_at("access", &source, "new");
        assert!(!rows.is_empty() && rows.iter().all(|row| row["object"] != source.get_object_name("old")), "{rows:#?}");
    }
}

#[test]
fn an_exact_run_receives_signals_while_it_waits_for_the_collector() {
    require_tools!("gcc");
    let sandbox = build_program("stalled.c");
    assert_eq!(
        sandbox.record_profile(Mode::Exact, &["./program", "terminate"]).assert_success().stdout,
        "terminated\n"
    );
    let report = sandbox.read_report(&[]);
    report.assert_note("dropped");
    assert!(!has_exact_accesses(&report));
}

#[test]
fn a_panic_in_the_agent_only_stops_the_recording() {
    require_tools!("gcc", "g++");
    let threads = build_program("cancellation.cpp");
    let signals = build_program("signals.c");
    for (sandbox, arguments) in [(&threads, &["./program"][..]), (&signals, &["./program", "masks"])] {
        let expected = sandbox.run_command(arguments).assert_success().stdout;
        for (index, acquisition) in [1, 2, 3, 5, 8, 13, 21, 34, 55, 89, 144, 233, 377, 610, 987].into_iter().enumerate()
        {
            let mode = if index % 2 == 0 { &["--exact"][..] } else { &[] };
            let command_output =
                record_stressed(sandbox, &format!("bursts,panic={acquisition}"), &[mode, arguments].concat());
            assert_eq!(command_output.assert_success().stdout, expected, "{acquisition}");
            let report = sandbox.read_report(&[]);
            report.assert_note("injected by STRIDESCOPE_STRESS");
            assert!(!has_exact_accesses(&report));
        }
    }
}

#[test]
fn a_thread_control_block_that_is_in_use_is_not_modified() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    let text = "static void store_word(void) { __asm__(\"movq $7, %fs:0x88\"); }\n\
        __attribute__((section(\".preinit_array\"), used)) static void (*hook)(void) = store_word;\n\
        void *malloc(unsigned long);\n\
        int main(void) { long word; void *volatile block = malloc(1 << 20);\n\
        __asm__ volatile(\"mov %%fs:0x88, %0\" : \"=r\"(word)); return word != 7 || !block; }\n";
    sandbox.compile_program("gcc -O2", &sandbox.write_file("main.c", text));
    sandbox.assert_matches_native_run(&["./program"], |_, report| report.assert_note("thread control block"));
}

#[test]
fn sampling_continues_after_glibc_starts_a_thread() {
    require_tools!("gcc");
    let sandbox = build_program("thread_starts.c");
    for scenario in ["c11", "aio", "timer"] {
        sandbox.assert_matches_native_run(&["./program", scenario], |mode, report| {
            assert_sweep_is_recorded(&report);
            assert!(
                sum_column(report.find_rows_at("time", &Source::new("hazards/work.h"), "sweep"), "cpu_seconds") > 0.05
            );
            assert_eq!(has_exact_accesses(&report), mode == Mode::Exact && scenario == "c11", "{scenario}");
        });
    }
}

#[test]
fn short_threads_keep_their_time() {
    require_tools!("gcc");
    let source = Source::new("safety/thread_starts.c");
    let report = build_program("thread_starts.c").profile_program(Mode::Sampled, &["./program", "short"]);
    let [task, serial] =
        ["task", "serial"].map(|marker| sum_column(report.find_rows_at("time", &source, marker), "cpu_seconds"));
    assert!((0.6..0.9).contains(&(task / (task + serial))), "{task} s and {serial} s");
}

#[test]
fn a_timer_driven_loop_is_not_aliased() {
    require_tools!("gcc");
    require_perf!();
    let sandbox = build_program("thread_starts.c");
    let source = Source::new("safety/thread_starts.c");
    let output = sandbox.record_profile(Mode::Sampled, &["./program", "periodic"]).assert_success().stdout;
    let report = sandbox.read_report(&[]);
    for (marker, expected) in ["task", "serial"].into_iter().zip(output.split_whitespace()) {
        let ratio =
            sum_column(report.find_rows_at("time", &source, marker), "cpu_seconds") / expected.parse::<f64>().unwrap();
        assert!((0.6..1.4).contains(&ratio), "{marker} has {ratio} of its CPU time");
    }
}

#[test]
fn apx_instructions_are_named_in_a_diagnostic() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    // `mov r16, r16` with a REX2 prefix. Without APX it raises SIGILL.
    let text = "#include <signal.h>\n#include <unistd.h>\nstatic void exit_on_signal(int signal) { _exit(0); }\n\
        int main(void) { signal(SIGILL, exit_on_signal); __asm__(\".byte 0xd5, 0x58, 0x89, 0xc0\"); }\n";
    sandbox.compile_program("gcc -O2", &sandbox.write_file("main.c", text));
    sandbox.profile_program(Mode::Exact, &["./program"]).assert_note("APX");
}
