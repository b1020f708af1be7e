//! Resource limits apply to the program as they do natively, and the profile is still saved.

use crate::hazards::assert_sweep_is_recorded;
use crate::support::{CommandOutput, PROFILE, STRIDESCOPE, Sandbox, Source};

fn run_with_limits(sandbox: &Sandbox, limits: &str, command: &str) -> CommandOutput {
    sandbox
        .run_command(&["sh", "-ec", &format!("{limits}; exec {STRIDESCOPE} run -o {PROFILE} {command}")])
        .assert_success()
}

#[test]
fn a_small_stack_limit_is_enough() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    sandbox.compile_program("gcc -O2 -g", &Source::new("hazards/termination.c"));
    run_with_limits(&sandbox, "ulimit -s 64", "./program exit");
    assert_sweep_is_recorded(&sandbox.read_report(&[]));
    sandbox.run_shell(&format!("ulimit -s 64; {STRIDESCOPE} report --format html -o page.html {PROFILE}"));
}

#[test]
fn the_program_inherits_the_original_soft_limits() {
    let sandbox = Sandbox::new();
    let limits = "ulimit -Sv 300000; ulimit -Sd 200000; ulimit -Sn 12; ulimit -St 500; ulimit -Sl 32; ulimit -Ss 256";
    let native = sandbox.run_shell(&format!("{limits}; cat /proc/self/limits"));
    assert_eq!(run_with_limits(&sandbox, limits, "cat /proc/self/limits").stdout, native);
}

#[test]
fn under_a_hard_memory_limit_the_profile_degrades_with_a_diagnostic() {
    require_perf!();
    let sandbox = Sandbox::new();
    // The program is small, and has tens of megabytes of DWARF.
    for (limit, is_too_low) in [("-v 250000", false), ("-v 100000", false), ("-d 50000", true), ("-d 20000", true)] {
        run_with_limits(&sandbox, &format!("ulimit {limit}"), &format!("{STRIDESCOPE} explain"));
        let report = sandbox.read_report(&[]);
        let has_lines = report.get_table("faults").iter().any(|row| !row["line"].is_null());
        assert!(has_lines && !is_too_low || report.has_note("`ulimit -d`"), "{limit}: {:#}", report.0["notes"]);
    }
}

#[test]
fn recording_stops_before_the_collector_runs_out_of_memory() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    // The collector keeps about 100 bytes for each cache line: 400 MB for this array.
    let source = sandbox.write_file(
        "large.c",
        "#include <stdio.h>
         #include <sys/mman.h>
         int main(void) {
           volatile char *bytes = mmap(0, 1 << 28, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
           long sum = 0;
           for (long i = 0; i < 1 << 28; i += 64) sum += bytes[i];
           printf(\"%ld\\n\", sum);
         }",
    );
    sandbox.compile_program("gcc -O2 -g", &source);
    assert_eq!(run_with_limits(&sandbox, "ulimit -d 200000", "--coherence line ./program").stdout, "0\n");
    let report = sandbox.read_report(&[]);
    report.assert_note("reached its memory limit");
    assert!(
        !report.get_table("access").is_empty() && report.get_table("access").iter().all(|row| row["exact"] == false)
    );
}

#[test]
fn more_libraries_than_descriptors_all_have_lines() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    let library = sandbox.write_file("library.c", "volatile long sink;\nvoid update_sink(void) { sink++; } // @store");
    let source = sandbox.write_file(
        "main.c",
        "#include <dlfcn.h>
         int main(int argc, char **argv) { while (*++argv) ((void (*)(void))dlsym(dlopen(*argv, RTLD_NOW), \"update_sink\"))(); }",
    );
    sandbox.run_shell(&format!(
        "gcc -O2 -g -shared -fPIC {} -o library; for i in $(seq 100); do cp library $i.so; done",
        library.path()
    ));
    sandbox.run_shell(&format!("gcc -O2 -g {} -o program -Wl,--no-as-needed ./*.so", source.path()));
    run_with_limits(&sandbox, "ulimit -n 64", "--exact ./program ./*.so");
    let report = sandbox.read_report(&[]);
    let rows = report.find_rows_at("access", &library, "store");
    assert_eq!(rows.iter().filter(|row| row["op"] == "store").count(), 100, "{:#}", report.0["notes"]);
}
