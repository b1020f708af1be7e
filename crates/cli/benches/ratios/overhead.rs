//! The overhead of `stridescope run` on real programs, including its startup, analysis and saving.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::measure::{
    STRIDESCOPE, compute_median, create_command, find_program, measure_peak_megabytes, time_command, time_interleaved,
};

const SAMPLED: &[&str] = &[STRIDESCOPE, "run", "-o", "profile", "--"];
const EXACT: &[&str] = &[STRIDESCOPE, "run", "-o", "profile", "--exact", "--"];
const CACHEGRIND: &[&str] = &["valgrind", "--tool=cachegrind", "--cachegrind-out-file=counts", "--trace-children=yes"];

struct Workload {
    program: &'static str,
    threads: &'static str,
    /// Separated by `|`. `#` stands for a size.
    arguments: &'static str,
    /// The sizes for a run of a few seconds, and for one that the slow tools finish.
    sizes: [u32; 2],
}

const WORKLOADS: [Workload; 8] = [
    Workload { program: "lulesh", threads: "1", arguments: "-s|30|-i|#", sizes: [200, 30] },
    Workload { program: "lulesh", threads: "2", arguments: "-s|45|-i|#", sizes: [80, 10] },
    Workload { program: "minife", threads: "1", arguments: "-nx|#|-ny|#|-nz|#", sizes: [80, 50] },
    Workload { program: "xsbench", threads: "1", arguments: "-t|1|-s|small|-p|#", sizes: [100_000, 20_000] },
    Workload { program: "hpcg", threads: "1", arguments: "--nx=#|--ny=#|--nz=#|--rt=0", sizes: [56, 32] },
    Workload { program: "xz", threads: "1", arguments: "-#|-c|numbers", sizes: [5, 3] },
    Workload {
        program: "sqlite3",
        threads: "1",
        arguments: ":memory:|with recursive c(x) as (select 1 union all select x + 1 from c where x < #) \
                    select count(distinct x * 7919 % 1000003) from c",
        sizes: [2_500_000, 400_000],
    },
    Workload {
        program: "perl",
        threads: "1",
        arguments: "-e|$h{$_ * 7919 % 1000003} += $_ for 1..#; print scalar keys %h",
        sizes: [6_000_000, 1_000_000],
    },
];

impl Workload {
    fn create_command(&self, tool: &[&str], path: &str, size: u32) -> Command {
        let arguments = self.arguments.replace('#', &size.to_string());
        let mut command = create_command(&[tool, &[path], &arguments.split('|').collect::<Vec<_>>()].concat());
        command.env("OMP_NUM_THREADS", self.threads);
        command
    }

    fn format_name(&self) -> String {
        if self.threads == "1" {
            self.program.to_owned()
        } else {
            format!("{}, {} threads", self.program, self.threads)
        }
    }
}

fn find_workloads() -> Result<impl Iterator<Item = (&'static Workload, String)>> {
    let numbers: String = (0..400_000u64).map(|number| format!("{}\n", number * number % 10_000_019)).collect();
    std::fs::write("numbers", numbers)?;
    Ok(WORKLOADS.iter().filter_map(|workload| Some((workload, find_program(workload.program)?))))
}

fn print_summary(ratios: Vec<f64>, targets: &str) {
    let worst = ratios.iter().copied().fold(f64::NAN, f64::max);
    println!("  median {:.3}x, worst {worst:.3}x (target: {targets})", compute_median(ratios));
}

pub fn measure_sampled() -> Result<()> {
    let mut ratios = Vec::new();
    for (workload, path) in find_workloads()? {
        let [native, profiled] =
            time_interleaved(7, [&[], SAMPLED].map(|tool| workload.create_command(tool, &path, workload.sizes[0])))?;
        println!("  {:18} native {native:5.2} s  stridescope {:.3}x", workload.format_name(), profiled / native);
        ratios.push(profiled / native);
    }
    print_summary(ratios, "1.05x, 1.10x");
    Ok(())
}

pub fn measure_exact() -> Result<()> {
    let mut ratios = Vec::new();
    let has_peer = find_program("valgrind").is_some();
    for (workload, path) in find_workloads()? {
        let create_tool_command = |tool| workload.create_command(tool, &path, workload.sizes[1]);
        let [native, exact] = time_interleaved(3, [create_tool_command(&[]), create_tool_command(EXACT)])?;
        let peer = match has_peer.then(|| time_command(&mut create_tool_command(CACHEGRIND))).transpose()? {
            Some((seconds, Some(_))) => format!("{:.1}x", seconds / native),
            Some((_, None)) => "crashed".to_owned(),
            None => "-".to_owned(),
        };
        println!(
            "  {:18} native {native:5.2} s  --exact {:4.1}x  cachegrind {peer}",
            workload.format_name(),
            exact / native
        );
        ratios.push(exact / native);
    }
    print_summary(ratios, "7x median");
    Ok(())
}

/// How sampled rows compare with exact ones, on the lines that take 1% of the time or more.
pub fn measure_accuracy() -> Result<()> {
    const QUERY: &str = "
        ATTACH 'sampled' AS sampled; ATTACH 'profile' AS exact;
        CREATE TABLE rows AS WITH
        hot AS (SELECT file, line FROM sampled.time WHERE cpu_seconds >= (SELECT sum(cpu_seconds) / 100 FROM sampled.time)),
        estimated AS (SELECT file, line, op, object, pattern, max(bytes), sum(bytes) AS bytes FROM sampled.access JOIN hot USING (file, line) GROUP BY 1, 2, 3, 4),
        reference AS (SELECT file, line, op, object, pattern, max(bytes), sum(bytes) AS bytes FROM exact.access GROUP BY 1, 2, 3, 4)
        SELECT reference.bytes, estimated.pattern = reference.pattern AS is_same_pattern, estimated.bytes * 1.0 / reference.bytes AS ratio
        FROM estimated JOIN reference USING (file, line, op, object) WHERE reference.pattern <> 'uniform'";
    // The others have no source lines.
    for (workload, path) in find_workloads()?.filter(|(workload, _)| workload.threads == "1").take(4) {
        time_command(&mut workload.create_command(SAMPLED, &path, workload.sizes[1]))?;
        std::fs::rename("profile", "sampled")?;
        time_command(&mut workload.create_command(EXACT, &path, workload.sizes[1]))?;
        let database = rusqlite::Connection::open_in_memory()?;
        database.execute_batch(QUERY)?;
        let matching_percentage: f64 =
            database.query_row("SELECT 100.0 * total(bytes * is_same_pattern) / sum(bytes) FROM rows", [], |row| {
                row.get(0)
            })?;
        let mut errors = database.prepare("SELECT max(ratio, 1 / ratio) FROM rows")?;
        let error = compute_median(errors.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?);
        println!(
            "  {:18} same pattern for {matching_percentage:.1}% of bytes; median row's bytes off by {error:.2}x",
            workload.format_name()
        );
    }
    Ok(())
}

pub fn measure_startup() -> Result<()> {
    let [native, sampled, exact] =
        time_interleaved(51, [&[], SAMPLED, EXACT].map(|tool| create_command(&[tool, &["true"]].concat())))?;
    let compute_overhead = |seconds: f64| (seconds - native) * 1e3;
    println!(
        "  added to `true`: {:.1} ms, and {:.1} ms with --exact (target: 50 ms)",
        compute_overhead(sampled),
        compute_overhead(exact)
    );
    Ok(())
}

pub fn measure_memory() -> Result<()> {
    let mut count = 0;
    // For these, the size changes only the length of the run.
    for (workload, path) in find_workloads()?.filter(|(workload, _)| ["lulesh", "sqlite3"].contains(&workload.program))
    {
        let size = workload.sizes[0] * 2 / 5;
        for (mode, tool, size) in [("sampled", SAMPLED, size), ("--exact", EXACT, size / 8)] {
            let measure_peak = |tool, size| measure_peak_megabytes(&mut workload.create_command(tool, &path, size));
            let compute_overhead = |size| anyhow::Ok(measure_peak(tool, size)? - measure_peak(&[], size)?);
            let short = compute_overhead(size)?;
            let long = compute_overhead(10 * size)?;
            println!(
                "  {:18} {mode}  adds {short:3.0} MB, and {long:3.0} MB at 10 times the length",
                workload.format_name()
            );
            count += 1;
        }
    }
    ensure!(count > 0, "no program to measure");
    println!("  (target: under 200 MB, and flat)");
    Ok(())
}
