//! How the sampled counts and names of hot loops compare with those of `--exact`.

use std::path::Path;

use anyhow::{Result, ensure};
use rusqlite::Connection;

use crate::measure::{STRIDESCOPE, compute_median, create_command, find_program, time_command};

/// A program, its arguments, and the input file that lies beside it.
type Workload = (&'static str, &'static str, Option<&'static str>);

/// The constants of the estimator were chosen with the results of these.
const FITTED: [Workload; 6] = [
    ("lulesh", "-s 24 -i 500 -q", None),
    ("xsbench", "-s small -t 1 -l 34 -p 200000", None),
    ("minife", "-nx 80", None),
    ("cloverleaf", "", Some("clover.in")),
    ("comd", "-x 16 -y 16 -z 16 -N 60", None),
    ("hpccg", "100 100 100", None),
];
const UNSEEN: [Workload; 3] = [
    ("rsbench", "-s small -t 1 -p 20000", None),
    ("pennant", "pennant.pnt", Some("pennant.pnt")),
    ("snap", "snap.in snap.out", Some("snap.in")),
];

const HOT_LOOPS: &str = "
    ATTACH 'sampled' AS sampled; ATTACH 'exact' AS exact;
    CREATE TABLE hot AS SELECT * FROM sampled.loops WHERE self_seconds >= (SELECT total(cpu_seconds) / 50 FROM sampled.time)";

/// The accesses of hot loops to the heap: all, those with a variable, and those for which `--exact` has it too.
const NAMES: &str = "
    SELECT total(accesses), total(accesses * (variable IS NOT NULL)), total(accesses * EXISTS (
        SELECT 1 FROM exact.access AS other WHERE (other.loop, other.object, other.variable) = (own.loop, own.object, own.variable)))
    FROM sampled.access AS own
    WHERE loop IN (SELECT loop FROM hot) AND (object IS NULL OR object GLOB '*:[0-9]*' OR object GLOB '[[]allocated *')";

#[derive(Default)]
struct Comparison {
    /// Each sampled count over the exact one. A count that was not sampled is 0.
    ratios: Vec<f64>,
    covered_count: usize,
    heap_accesses: [f64; 3],
}

impl Comparison {
    fn add_profiles(&mut self) -> Result<()> {
        let database = Connection::open_in_memory()?;
        database.execute_batch(HOT_LOOPS)?;
        for count in ["iterations", "flops", "l1_bytes"] {
            let mut statement = database.prepare(&format!(
                "SELECT coalesce(1.0 * hot.{count} / truth.{count}, 0), truth.{count} BETWEEN hot.{count}_low AND hot.{count}_high IS 1
                 FROM hot JOIN exact.loops AS truth USING (loop) WHERE truth.{count} > 0"
            ))?;
            for row in statement.query_map([], |row| <(f64, bool)>::try_from(row))? {
                let (ratio, is_covered) = row?;
                self.ratios.push(ratio);
                self.covered_count += usize::from(is_covered);
            }
        }
        let (all, named, equal) = database.query_row(NAMES, [], |row| <(f64, f64, f64)>::try_from(row))?;
        self.heap_accesses.iter_mut().zip([all, named, equal]).for_each(|(total, count)| *total += count);
        Ok(())
    }

    fn print_row(&self, name: &str) {
        let errors: Vec<_> = self.ratios.iter().map(|ratio| 100.0 * (ratio - 1.0).abs()).collect();
        let [all, named, equal] = self.heap_accesses;
        println!(
            "  {name:11} {:3} counts  error: median {:3.0}%, worst {:3.0}%  median ratio {:.2}  in the interval {:3.0}%  named {:3.0}%, as in --exact {:3.0}%",
            errors.len(),
            compute_median(errors.clone()),
            errors.iter().copied().fold(0.0, f64::max),
            compute_median(self.ratios.clone()),
            100.0 * self.covered_count as f64 / errors.len() as f64,
            100.0 * named / all,
            100.0 * equal / all,
        );
    }
}

pub fn measure_counts() -> Result<()> {
    for (group, workloads) in [("all fitted", &FITTED[..]), ("all unseen", &UNSEEN)] {
        let mut total = Comparison::default();
        for &(name, arguments, input) in workloads {
            let Some(path) = find_program(name) else { continue };
            input.map(|input| std::fs::copy(Path::new(&path).with_file_name(input), input)).transpose()?;
            for options in [&["-o", "sampled"][..], &["-o", "exact", "--exact"]] {
                let mut command = create_command(&[&[STRIDESCOPE, "run"], options, &["--", &path]].concat());
                let (_, code) = time_command(command.args(arguments.split_whitespace()).env("OMP_NUM_THREADS", "1"))?;
                // XSBench and RSBench fail their checksums with other than the default sizes.
                ensure!(matches!(code, Some(0 | 1)), "{name} ended with {code:?}");
            }
            let mut own = Comparison::default();
            own.add_profiles()?;
            own.print_row(name);
            total.add_profiles()?;
        }
        total.print_row(group);
    }
    println!("  (target: 10% at the median, 25% at worst, 90% in the interval, 95% named)");
    Ok(())
}
