//! The overhead for a million page faults compared with perf, and `segvprof` compared with the script.

use std::fmt::Write;

use anyhow::{Result, ensure};

use crate::measure::{
    STRIDESCOPE, create_command, find_program, measure_peak_megabytes, time_command, time_interleaved,
};
use crate::trace_writer::hash_index;

const FAULTING_SOURCE: &str = "#include <sys/mman.h>
    #include <sys/prctl.h>
    int main(void) {
        prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
        for (int round = 0; round < 100; round++) {
            volatile char *pages = mmap(0, 10000 * 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            for (int page = 0; page < 10000; page++) pages[page * 4096] = 1;
            munmap((void *)pages, 10000 * 4096);
        }
    }";

fn build_program(source: &str) -> Result<()> {
    std::fs::write("program.c", source)?;
    ensure!(
        time_command(&mut create_command(&["gcc", "-g", "-no-pie", "program.c", "-o", "program"]))?.1 == Some(0),
        "gcc failed"
    );
    Ok(())
}

pub fn measure_live_faults() -> Result<()> {
    build_program(FAULTING_SOURCE)?;
    let [native, profiled] = time_interleaved(
        5,
        [create_command(&["./program"]), create_command(&[STRIDESCOPE, "run", "-o", "profile", "./program"])],
    )?;
    let [report] = time_interleaved(3, [create_command(&[STRIDESCOPE, "report", "--table", "faults", "profile"])])?;
    println!(
        "  a million faults: native {native:.2} s, run {:.2}x (target: 1.15x), report {report:.3} s (target: 0.5 s)",
        profiled / native
    );
    if let Some(perf) = find_program("perf") {
        let (recorded, _) =
            time_command(&mut create_command(&[&perf, "record", "-e", "page-faults", "-c", "1", "-d", "./program"]))?;
        let (report, _) = time_command(&mut create_command(&[&perf, "report", "--stdio", "--sort", "srcline"]))?;
        println!("  perf record {:.2}x, perf report {report:.1} s", recorded / native);
    }
    Ok(())
}

/// 64 processes, 20 regions and 5,000 instructions.
pub fn measure_segvprof() -> Result<()> {
    let mut source = "int main(void) {}\n".to_owned();
    (0..1000).try_for_each(|number| writeln!(source, "int f{number}(int *p) {{\n  return p[{number}];\n}}"))?;
    build_program(&source)?;
    let listing = String::from_utf8(
        std::process::Command::new("objdump").args(["-d", "--no-show-raw-insn", "program"]).output()?.stdout,
    )?;
    let pcs: Vec<_> = listing
        .lines()
        .rev()
        .filter_map(|line| u64::from_str_radix(line.split_once(":\t")?.0.trim(), 16).ok())
        .take(5000)
        .collect();
    let files: Vec<_> = (0..64).map(|process| format!("program_{process}.gmon")).collect();
    let mut random_values = (0..).map(hash_index);
    for file in &files {
        let mut bytes = [&b"gmon\x01"[..], &[0; 15]].concat();
        for name in
            (1..=20).flat_map(|region| ["Fetch", "Write", "Wait"].map(|kind| format!("Region #{region}:{kind} SEGVs")))
        {
            let counts: Vec<_> =
                pcs.iter().zip(&mut random_values).filter(|(_, random_value)| random_value % 100 < 54).collect();
            bytes.extend(
                [3].into_iter().chain((counts.len() as u32).to_le_bytes()).chain(format!("{name:\0<64}").bytes()),
            );
            bytes.extend(counts.into_iter().flat_map(|(pc, random_value)| {
                pc.to_le_bytes().into_iter().chain((random_value as u32 / 2000).to_le_bytes())
            }));
        }
        std::fs::write(file, bytes)?;
    }
    let create_profile_command = |start: &[&str]| {
        create_command(&[start, &["-e", "program"], &files.iter().map(String::as_str).collect::<Vec<_>>()].concat())
    };
    let [by_line, by_process] = time_interleaved(
        3,
        [
            create_profile_command(&[STRIDESCOPE, "segvprof"]),
            create_profile_command(&[STRIDESCOPE, "segvprof", "--procs"]),
        ],
    )?;
    let memory = measure_peak_megabytes(&mut create_profile_command(&[STRIDESCOPE, "segvprof", "--procs"]))?;
    println!("  segvprof {by_line:.2} s; --procs {by_process:.2} s and {memory:.0} MB (target: seconds, 500 MB)");
    if let Some(script) = find_program("segvprof.pl") {
        let (seconds, _) = time_command(&mut create_profile_command(&["perl", &script]))?;
        println!("  the script {seconds:.1} s: {:.0}x (target: 50x)", seconds / by_line);
    }
    Ok(())
}
