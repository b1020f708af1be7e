//! The rows of the JSON reports that are not in a table of the profile. The doc comments are the schema's descriptions.

use serde::Serialize;
use stridescope_profile::{Coverage, Gap, Run, Savings};

/// One recording or import.
#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct RunRow<'a> {
    command: &'a str,
    directory: &'a str,
    host: &'a str,
    processor: Option<&'a str>,
    private_cache_bytes: Option<u64>,
    cores: Option<u32>,
    numa_nodes: Option<u32>,
    huge_pages: Option<&'a str>,
    /// Seconds since the Unix epoch.
    started_at: u64,
    wall_seconds: f64,
    exact: bool,
    imported: bool,
    partial: bool,
    exit_code: Option<i32>,
    signal: Option<i32>,
    processes: u32,
    threads: u32,
    version: &'a str,
    rank: Option<u32>,
    profiled_ranks: Option<&'a str>,
    work_seconds: Option<f64>,
    mpi_seconds: Option<f64>,
}

/// How much of the CPU time was analysed. The numbers are null for a profile without CPU time.
#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct CoverageRow {
    /// `sufficient`, or why findings can be missing.
    status: &'static str,
    analysed_fraction: Option<f64>,
    cpu_seconds: Option<f64>,
    unsampled_seconds: Option<f64>,
    generated_code_seconds: Option<f64>,
    timed_only_seconds: Option<f64>,
}

/// The estimated savings of all findings.
#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct SavingsRow {
    /// Summed over threads, ranks and devices.
    seconds: f64,
    wall_seconds: Option<f64>,
}

impl<'a> From<&'a Run> for RunRow<'a> {
    fn from(run: &'a Run) -> Self {
        Self {
            command: &run.command,
            directory: &run.directory,
            host: &run.host,
            processor: run.processor.as_deref(),
            private_cache_bytes: run.private_cache_bytes,
            cores: run.cores,
            numa_nodes: run.numa_nodes,
            huge_pages: run.huge_pages.as_deref(),
            started_at: run.started_at,
            wall_seconds: run.wall_seconds,
            exact: run.is_exact,
            imported: run.is_imported,
            partial: run.is_partial,
            exit_code: run.exit_code,
            signal: run.signal,
            processes: run.processes,
            threads: run.threads,
            version: &run.version,
            rank: run.rank.number,
            profiled_ranks: run.rank.profiled.as_deref(),
            work_seconds: run.rank.work_seconds,
            mpi_seconds: run.rank.mpi_seconds,
        }
    }
}

impl From<&Coverage> for CoverageRow {
    fn from(coverage: &Coverage) -> Self {
        let analysed_fraction = coverage.get_analysed_fraction();
        Self {
            status: coverage.find_gap().map_or("sufficient", Gap::get_name),
            analysed_fraction,
            cpu_seconds: analysed_fraction.and(Some(coverage.cpu_seconds)),
            unsampled_seconds: analysed_fraction.and(Some(coverage.unsampled_seconds)),
            generated_code_seconds: analysed_fraction.and(Some(coverage.generated_code_seconds)),
            timed_only_seconds: analysed_fraction.and(Some(coverage.timed_only_seconds)),
        }
    }
}

impl From<Savings> for SavingsRow {
    fn from(savings: Savings) -> Self {
        Self { seconds: savings.summed_seconds, wall_seconds: savings.wall_seconds }
    }
}
