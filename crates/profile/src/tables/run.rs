//! The command, machine and exit status of each recording.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use stridescope_macros::{Record, Row, view};

use crate::Profile;
use crate::view::Dimension;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, Record, Row)]
#[row(merge = Concatenated, views = [RUNS, MODULES])]
pub struct Run {
    /// Quoted for a shell.
    pub command: String,
    pub directory: String,
    pub host: String,
    pub processor: Option<String>,
    /// The largest cache that is private to one core.
    pub private_cache_bytes: Option<u64>,
    /// The number of processors that the program could use.
    pub cores: Option<u32>,
    pub numa_nodes: Option<u32>,
    /// The mode of transparent huge pages, with which one fault can map 2 MiB.
    pub huge_pages: Option<String>,
    /// Seconds since the Unix epoch.
    pub started_at: u64,
    pub wall_seconds: f64,
    pub is_exact: bool,
    /// Whether it was read from files, so that the command, host and times are the import's.
    pub is_imported: bool,
    /// Whether it is a checkpoint, or an input was corrupt.
    pub is_partial: bool,
    /// This and `signal` are both `None` in a checkpoint of a program that was still running.
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    pub processes: u32,
    pub threads: u32,
    pub version: String,
    pub rank: Rank,
}

/// All `None` for a run that no launcher started.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, Record)]
pub struct Rank {
    pub number: Option<u32>,
    /// The ranks of its job that were selected for profiling, in the syntax of `--ranks`.
    pub profiled: Option<String>,
    /// CPU time outside MPI and the OpenMP runtime.
    pub work_seconds: Option<f64>,
    pub mpi_seconds: Option<f64>,
}

view! {
    pub static RUNS = "runs"
    from run: Run in runs
    select {
        run.command, run.directory, run.host, run.processor, run.private_cache_bytes, run.cores, run.numa_nodes,
        run.huge_pages, run.started_at, run.wall_seconds,
        exact = run.is_exact,
        imported = run.is_imported,
        partial = run.is_partial,
        run.exit_code, run.signal, run.processes, run.threads, run.version,
        rank = run.rank.number,
        profiled_ranks = run.rank.profiled,
        run.rank.work_seconds, run.rank.mpi_seconds,
    }
}

view! {
    static MODULES = "modules"
    from build: ModuleBuild<'a> in list_module_builds(profile, by)
    select { module = build.path, build.build_id }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct ModuleBuild<'a> {
    path: &'a str,
    build_id: Option<&'a str>,
}

fn list_module_builds<'a>(profile: &'a Profile, _by: &[Dimension]) -> BTreeSet<ModuleBuild<'a>> {
    let mut visited = rustc_hash::FxHashSet::default();
    let modules = profile.iter_locations().filter_map(|location| location.module.as_ref());
    let distinct_modules = modules.filter(|module| visited.insert(module.as_ptr()));
    distinct_modules.map(|module| ModuleBuild { path: &module.path, build_id: module.build_id.as_deref() }).collect()
}

impl Profile {
    /// Each run that a launcher started, with its rank.
    pub fn iter_ranks(&self) -> impl Iterator<Item = (u32, &Run)> {
        self.runs.iter().filter_map(|run| Some((run.rank.number?, run)))
    }

    pub fn count_ranks(&self) -> usize {
        self.iter_ranks().map(|(rank, _)| rank).collect::<BTreeSet<_>>().len()
    }
}
