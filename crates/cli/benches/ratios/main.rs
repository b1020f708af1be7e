//! Prints stridescope's cost as ratios to native runs and to peers. `docs/benchmarks.md` has the method.
//!
//! `cargo bench -- NAME...` runs only the benchmarks whose names are given.

mod advice;
mod counts;
mod faults;
mod import;
mod lanes;
#[path = "../../tests/cli/log_writer.rs"]
mod log_writer;
mod measure;
mod offload;
mod overhead;
mod ranks;
mod regions;
mod reports;
#[path = "../../tests/cli/synthetic.rs"]
mod synthetic;
#[path = "../../tests/cli/trace_writer.rs"]
mod trace_writer;

use anyhow::{Result, ensure};

type Benchmark = (&'static str, fn() -> Result<()>);

const BENCHMARKS: &[Benchmark] = &[
    ("sampled", overhead::measure_sampled),
    ("exact", overhead::measure_exact),
    ("accuracy", overhead::measure_accuracy),
    ("counts", counts::measure_counts),
    ("startup", overhead::measure_startup),
    ("memory", overhead::measure_memory),
    ("traces", import::measure_traces),
    ("faults", faults::measure_live_faults),
    ("segvprof", faults::measure_segvprof),
    ("logs", offload::measure_logs),
    ("offload", offload::measure_live_capture),
    ("lanes", lanes::measure_callback),
    ("regions", regions::measure_pairs),
    ("merge", ranks::measure_merge),
    ("node", ranks::measure_node),
    ("reports", reports::measure_formats),
    ("advice", advice::measure_examples),
];

fn main() -> Result<()> {
    let selected: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let names: Vec<_> = BENCHMARKS.iter().map(|&(name, _)| name).collect();
    ensure!(selected.iter().all(|name| names.contains(&name.as_str())), "the benchmarks are {}", names.join(", "));
    let directory = tempfile::tempdir()?;
    std::env::set_current_dir(&directory)?;
    for (name, run) in BENCHMARKS
        .iter()
        .filter(|(name, _)| selected.is_empty() || selected.iter().any(|selected_name| selected_name == name))
    {
        println!("\n{name}");
        run()?;
    }
    Ok(())
}
