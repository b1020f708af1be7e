//! The cost of a region's begin and end calls, compared with Caliper's.

use anyhow::Result;

use crate::measure::{
    STRIDESCOPE, create_command, find_program, measure_peak_megabytes, measure_printed_value, run_shell,
};

/// Prints the nanoseconds of one pair.
const PAIRS: &str = r#"#include <stdio.h>
    #include <stdlib.h>
    #include <time.h>
    void BEGIN(const char *), END(const char *);
    int main(int argc, char **argv) {
        struct timespec start, end;
        long pairs = atol(argv[1]);
        BEGIN("main");
        clock_gettime(CLOCK_MONOTONIC, &start);
        for (long pair = 0; pair < pairs; pair += 2) BEGIN("assemble"), END("assemble"), BEGIN("solve"), END("solve");
        clock_gettime(CLOCK_MONOTONIC, &end);
        END("main");
        printf("%f", ((end.tv_sec - start.tv_sec) * 1e9 + end.tv_nsec - start.tv_nsec) / pairs);
    }"#;

pub fn measure_pairs() -> Result<()> {
    std::fs::write("pairs.c", PAIRS)?;
    run_shell(
        r#"gcc -O2 -DBEGIN=stridescope_region_begin -DEND=stridescope_region_end pairs.c -o measured $("$1" flags)"#,
        &[STRIDESCOPE],
    )?;
    let caliper = find_program("libcaliper.so");
    if let Some(library) = &caliper {
        run_shell(
            r#"gcc -O2 -DBEGIN=cali_begin_region -DEND=cali_end_region pairs.c "$1" -Wl,-rpath,"$(dirname "$(realpath "$1")")" -o reference"#,
            &[library],
        )?;
    }
    println!("  native:{:.1} ns (target: 5 ns)", measure_printed_value(&["./measured", "200000000"])?);
    let build_arguments = |options: &[&'static str], pairs| {
        [&[STRIDESCOPE, "run", "-o", "profile"], options, &["./measured", pairs]].concat()
    };
    for (label, options, services, pairs, target) in [
        ("timed", &[][..], "CALI_SERVICES_ENABLE=event,aggregate,timer", "5000000", 4),
        ("one counter", &["--counters", "page-faults"], "CALI_SERVICES_ENABLE=event,aggregate,timer,papi", "300000", 2),
    ] {
        let nanoseconds = measure_printed_value(&build_arguments(options, pairs))?;
        print!("  {label}: {nanoseconds:.0} ns");
        if caliper.is_some() {
            let reference = measure_printed_value(&[
                "env",
                services,
                "CALI_PAPI_COUNTERS=perf::PAGE-FAULTS",
                "./reference",
                pairs,
            ])?;
            print!("; Caliper {reference:.0} ns, or {:.1}x (target: {target}x)", reference / nanoseconds);
        }
        println!();
    }
    let [short, long] = ["10000000", "100000000"]
        .map(|pairs| measure_peak_megabytes(&mut create_command(&build_arguments(&[], pairs))));
    println!("  memory: {:.0} MB, {:.0} MB at 10 times the calls", short?, long?);
    Ok(())
}
