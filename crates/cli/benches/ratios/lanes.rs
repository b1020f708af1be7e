//! The cost of one ISPC callback, compared with that of ISPC's example.

use anyhow::Result;

use crate::measure::{STRIDESCOPE, find_program, measure_printed_value, run_shell};

/// Prints the nanoseconds of one call. Each site has strings of its own, as ISPC's do.
const CALLS: &str = r#"#include <stdio.h>
    #include <stdlib.h>
    #include <string.h>
    #include <time.h>
    extern "C" void ISPCInstrument(const char *, const char *, int, unsigned long);
    int main(int, char **argv) {
        long sites = atol(argv[1]), calls = atol(argv[2]);
        char (*texts)[64] = (char (*)[64])calloc(sites, 64);
        for (long site = 0; site < sites; site++) strcpy(texts[site], "kernels.ispc"), strcpy(texts[site] + 16, "for loop body");
        double nanoseconds = 0;
        #pragma omp parallel num_threads(atoi(argv[3])) reduction(max: nanoseconds)
        for (int pass = 0; pass < 2; pass++) {
            timespec start, end;
            clock_gettime(CLOCK_THREAD_CPUTIME_ID, &start);
            for (long round = 0; round < (pass ? calls / sites : 1); round++)
                for (long site = 0; site < sites; site++) ISPCInstrument(texts[site], texts[site] + 16, site, round & 255);
            clock_gettime(CLOCK_THREAD_CPUTIME_ID, &end);
            nanoseconds = ((end.tv_sec - start.tv_sec) * 1e9 + end.tv_nsec - start.tv_nsec) / calls;
        }
        printf("%f", nanoseconds);
    }"#;

pub fn measure_callback() -> Result<()> {
    std::fs::write("calls.cpp", CALLS)?;
    run_shell(r#"g++ -O2 -fopenmp calls.cpp -o measured $("$1" flags)"#, &[STRIDESCOPE])?;
    let reference_source = find_program("ispc-instrument.cpp");
    if let Some(source) = &reference_source {
        std::fs::write(
            "instrument.h",
            "#include <stdint.h>\nextern \"C\" void ISPCInstrument(const char *, const char *, int, uint64_t);",
        )?;
        run_shell(r#"g++ -O2 -fopenmp -I. calls.cpp "$1" -o reference"#, &[source])?;
    }
    for (sites, threads) in [("20", "1"), ("20", "2"), ("20", "16"), ("10000", "1")] {
        let arguments = ["./measured", sites, "50000000", threads];
        let native = measure_printed_value(&arguments)?;
        let profiled = measure_printed_value(&[&[STRIDESCOPE, "run", "-o", "profile", "--"], &arguments[..]].concat())?;
        print!("  {sites:>5} sites, {threads:>2} threads: {native:.2} ns native, {profiled:.2} ns profiled");
        if reference_source.is_some() && threads == "1" {
            let reference = measure_printed_value(&["./reference", sites, "1000000", "1"])?;
            print!("; the example {reference:.0} ns, or {:.0}x (target: 100x)", reference / native.max(profiled));
        }
        println!();
    }
    Ok(())
}
