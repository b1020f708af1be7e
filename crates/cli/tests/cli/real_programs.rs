//! Third-party programs give the same output and status in native, sampled and exact runs.

use crate::support::{Mode, Sandbox, Source, skip_missing_tool, sum_column};

fn check_program(sandbox: &Sandbox, arguments: &[&str]) {
    sandbox.assert_matches_native_run(arguments, |mode, report| {
        let accesses = sum_column(report.get_table("access"), "accesses");
        assert!(accesses > if mode == Mode::Exact { 1e6 } else { 0.0 }, "{mode:?}: {accesses}");
    });
}

#[test]
fn gcc_matches_its_native_run() {
    require_tools!("gcc");
    check_program(&Sandbox::new(), &["gcc", "-O2", "-S", "-o", "-", Source::new("blas.c").path()]);
}

#[test]
fn python_matches_its_native_run() {
    require_tools!("python3");
    let script = "
import hashlib, json, signal, subprocess, threading, zlib
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.005, 0.005)
table = {str(i): [i * i % 1009] for i in range(30000)}
thread = threading.Thread(target=lambda: print(hashlib.sha256(zlib.compress(json.dumps(table).encode())).hexdigest()))
thread.start(); thread.join()
signal.setitimer(signal.ITIMER_REAL, 0)
print(subprocess.run(['sh', '-c', 'exit 3']).returncode)";
    let sandbox = Sandbox::new();
    // `python3` can be a version manager's script, whose many processes would take most of the time.
    let interpreter = sandbox.run_shell("python3 -c 'import sys; print(sys.executable)'");
    check_program(&sandbox, &[interpreter.trim_end(), "-c", script]);
}

#[test]
fn perl_matches_its_native_run() {
    require_tools!("perl");
    let script = r#"$h{$_ * 7919 % 10007} .= "x$_" for 1..400000; print scalar(grep /1(\d)\1x/, sort values %h), "\n";
        exit 5 unless fork; wait; eval { die "caught\n" }; print $@, $? >> 8"#;
    check_program(&Sandbox::new(), &["perl", "-e", script]);
}

#[test]
fn sqlite_matches_its_native_run() {
    require_tools!("sqlite3");
    let query = "with recursive c(x) as (select 1 union all select x + 1 from c where x < 150000) \
                 select count(distinct x * 7919 % 100003), max(printf('%x', x)) from c";
    check_program(&Sandbox::new(), &["sqlite3", ":memory:", query]);
}

#[test]
fn xz_matches_its_native_run() {
    require_tools!("xz");
    check_program(
        &Sandbox::new(),
        &["sh", "-c", "seq 300000 | xz -2 -T2 --block-size=500KiB | tee packed | xz -d | cksum; cksum packed"],
    );
}

#[test]
fn a_blas_call_is_attributed_to_the_callers_line() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    let source = Source::new("blas.c");
    if !sandbox.run_shell("gcc -print-file-name=libopenblas.so").starts_with('/') {
        return skip_missing_tool("OpenBLAS");
    }
    sandbox.compile_program("gcc -O2 -g -lopenblas", &source);
    sandbox.assert_matches_native_run(&["env", "OPENBLAS_NUM_THREADS=1", "./program"], |mode, report| {
        let at_call = sum_column(report.find_rows_at("time", &source, "multiply"), "cpu_seconds");
        assert!(
            at_call > 0.5 * sum_column(report.get_table("time"), "cpu_seconds"),
            "{mode:?}: {:#}",
            report.0["time"]
        );
        let rows = report.find_rows_at("access", &source, "multiply");
        assert!(mode == Mode::Sampled || rows.iter().any(|row| row["object"] == source.get_object_name("a")));
    });
    // Its threads start in a constructor that runs before the agent's.
    check_program(&sandbox, &["env", "OPENBLAS_NUM_THREADS=2", "./program"]);
}

#[test]
fn an_openmp_program_matches_its_native_run() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    sandbox.compile_program("gcc -O3 -march=native -g -fopenmp", &Source::new("patterns/threads.c"));
    check_program(&sandbox, &["./program", "20"]);
}
