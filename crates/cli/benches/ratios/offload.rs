//! Log throughput compared with acc-debug-filter.pl, and the overhead of live capture.

use std::fs::File;
use std::io::BufWriter;

use anyhow::{Result, ensure};

use crate::log_writer::{DIALECTS, write_log};
use crate::measure::{
    STRIDESCOPE, create_command, find_program, measure_peak_megabytes, time_command, time_interleaved,
};

const IMPORT: [&str; 5] = [STRIDESCOPE, "import", "-o", "profile", "log"];

const COPYING_SOURCE: &str = "#include <stdlib.h>
    #include <string.h>
    int main(int argc, char **argv) {
        long bytes = atol(argv[1]), rounds = (1L << 33) / (bytes + 8192), sum = 0, *a = memset(malloc(bytes), 1, bytes);
        #pragma omp target data map(alloc: a[0:bytes / 8])
        for (long round = 0; round < rounds; round++) {
            a[0] = round;
            #pragma omp target update to(a[0:bytes / 8])
            if (argc > 2) for (long i = 0; i < bytes / 8; i++) sum += a[i];
        }
        return sum == 1;
    }";

/// Writes a log of about `megabytes`, and returns its actual size.
fn write_sized_log(dialect: &str, variables: u64, megabytes: u64) -> Result<f64> {
    let mut sample = Vec::new();
    write_log(&mut sample, dialect, 1, 100)?;
    write_log(
        &mut BufWriter::new(File::create("log")?),
        dialect,
        variables,
        megabytes * 100_000_000 / sample.len() as u64,
    )?;
    Ok(std::fs::metadata("log")?.len() as f64 / 1e6)
}

pub fn measure_logs() -> Result<()> {
    println!("  MB/s of import by the number of variables, then of acc-trace at 1,000 (target: 300)");
    for dialect in DIALECTS {
        print!("  {dialect:7}");
        for variables in [10, 100_000, 1000] {
            let megabytes = write_sized_log(dialect, variables, 400)?;
            print!(" {variables:>7}: {:4.0}", megabytes / time_interleaved(3, [create_command(&IMPORT)])?[0]);
        }
        let event_log = std::fs::metadata("log")?.len() as f64
            / 1e6
            / time_interleaved(3, [create_command(&[STRIDESCOPE, "acc-trace", "log"])])?[0];
        let long = measure_peak_megabytes(&mut create_command(&IMPORT))?;
        write_sized_log(dialect, 1000, 40)?;
        println!(
            "  acc-trace{event_log:4.0}; memory {:.0} MB, {long:.0} MB at 10 times the length",
            measure_peak_megabytes(&mut create_command(&IMPORT))?
        );
    }
    if let Some(script) = find_program("acc-debug-filter.pl") {
        write_sized_log("pgi", 1000, 50)?;
        let [reference, event_log, import] = time_interleaved(
            1,
            [
                create_command(&["perl", &script, "log"]),
                create_command(&[STRIDESCOPE, "acc-trace", "log"]),
                create_command(&IMPORT),
            ],
        )?;
        println!(
            "  the filter {reference:.1} s: acc-trace {:.0}x, import {:.0}x (target: 150x)",
            reference / event_log,
            reference / import
        );
    }
    Ok(())
}

pub fn measure_live_capture() -> Result<()> {
    let Some(clang) = find_program("clang-19") else { return Ok(()) };
    std::fs::write("copying.c", COPYING_SOURCE)?;
    let flags = [
        "-g",
        "-O3",
        "-march=native",
        "-fopenmp",
        "-fopenmp-targets=x86_64-pc-linux-gnu",
        "-Wl,-rpath,/usr/lib/llvm-19/lib",
    ];
    ensure!(
        time_command(&mut create_command(&[&[&clang, "copying.c", "-o", "copying"], &flags[..]].concat()))?.1
            == Some(0),
        "clang failed"
    );
    let create_profiled_command =
        |arguments: &[&str]| create_command(&[&[STRIDESCOPE, "run", "-o", "profile", "--"], arguments].concat());
    for bytes in ["8", "4096", "262144", "4194304", "268435456"] {
        let [native, reading, run] = time_interleaved(
            5,
            [
                create_command(&["./copying", bytes]),
                create_command(&["./copying", bytes, "read"]),
                create_profiled_command(&["./copying", bytes]),
            ],
        )?;
        println!(
            "  only copies of {bytes:>9} B: {:.2}x, where one more read costs {:.2}x",
            run / native,
            reading / native
        );
    }
    for arguments in [
        &["xsbench-offload", "-m", "event", "-s", "small", "-l", "3000000"][..],
        &["babelstream-offload", "-s", "8388608", "-n", "60"],
    ] {
        let Some(program) = find_program(arguments[0]) else { continue };
        let arguments = [&[&*program], &arguments[1..]].concat();
        let mut without_capture = create_profiled_command(&arguments);
        // Without the tool interface nothing is hashed or sent.
        without_capture.env("OMP_TOOL", "disabled");
        let [native, without_capture, with_capture] =
            time_interleaved(7, [create_command(&arguments), without_capture, create_profiled_command(&arguments)])?;
        println!(
            "  {}: {:.2}x native, {:.2}x a run without capture (target: 1.03x)",
            arguments[0],
            with_capture / native,
            with_capture / without_capture
        );
    }
    Ok(())
}
