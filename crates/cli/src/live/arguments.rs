//! The options of the commands that need live capture.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::TypedValueParser;
use clap::{Args, ValueEnum};
use stridescope_profile::RankList;

use crate::user_code::CodeArguments;

#[derive(Args)]
pub struct CaptureArguments {
    /// Where to write the profile; under a launcher, a directory [default: PROGRAM.stridescope, numbered if that exists]
    #[arg(short, long, value_name = "PROFILE")]
    pub output: Option<PathBuf>,
    /// Count every access instead of sampling; several times slower
    #[arg(long)]
    pub exact: bool,
}

#[derive(Args)]
pub struct RunArguments {
    #[command(flatten)]
    pub capture: CaptureArguments,
    /// Count the fetch, write and wait faults that threads would cause as a cluster; implies --exact
    #[arg(long, value_enum, value_name = "GRANULE")]
    pub coherence: Option<Granule>,
    /// For --coherence, how many consecutive threads share their copies, as in one process or NUMA node
    #[arg(long, value_name = "N", requires = "coherence", default_value = "1", value_parser = clap::value_parser!(u32).range(1..=64).try_map(std::num::NonZero::<u32>::try_from))]
    pub threads_per_agent: std::num::NonZero<u32>,
    /// Count these events in each region and thread: perf's names, raw codes, or PAPI's [default: $TAU_METRICS]
    #[arg(long, value_name = "E1,E2")]
    pub counters: Vec<String>,
    /// Sample this event by source line, once in each period; can be repeated [default: $TAU_EBS_SOURCE]
    #[arg(long, value_name = "EVENT[:PERIOD]")]
    pub sample: Vec<String>,
    /// Where events count: user, kernel, hypervisor or all [default: $TAU_PAPI_DOMAIN, or user]
    #[arg(long, value_name = "LIST")]
    pub domain: Option<String>,
    /// Under a launcher, profile only these ranks: 0,4-7, or with a step 0-4095:64
    #[arg(long, value_name = "LIST")]
    pub ranks: Option<RankList>,
    /// Also measure NVIDIA GPUs
    #[arg(long, value_enum, value_name = "WHAT", conflicts_with = "coherence")]
    pub gpu: Option<Gpu>,
    /// For --gpu access, measure only the kernels whose names match
    #[arg(long, value_name = "REGEX", requires = "gpu")]
    pub kernel: Option<String>,
    /// For --gpu access, also write the measured warps as a .nvbit trace
    #[arg(long, value_name = "FILE", requires = "gpu")]
    pub save_trace: Option<PathBuf>,
    /// Also write the events, with the code and source files that symbolize them; `import` replays it
    #[arg(long, value_name = "FILE")]
    pub save_raw: Option<PathBuf>,
    /// Measure only inside the region of this name
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub only_region: Option<String>,
    /// Start measuring after this long: seconds, or a number with ms, s, m or h
    #[arg(long, value_name = "TIME", value_parser = parse_duration, allow_hyphen_values = true)]
    pub delay: Option<Duration>,
    /// Stop measuring after this long; the program continues
    #[arg(long, value_name = "TIME", value_parser = parse_positive_duration, allow_hyphen_values = true)]
    pub duration: Option<Duration>,
    #[command(flatten)]
    pub code: CodeArguments,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Gpu {
    /// Copies, allocations, launches and managed memory, by the host's lines
    Timeline,
    /// Coalescing, active lanes and bank conflicts, by the kernels' lines
    Access,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Granule {
    Page,
    Line,
}

#[derive(Args)]
pub struct FlagsArguments {
    /// Only the flags for compiling
    #[arg(long)]
    pub compile: bool,
    /// Only the flags for linking
    #[arg(long)]
    pub link: bool,
    /// Print the path of the Fortran module's source, which goes before your own
    #[arg(long, conflicts_with_all = ["compile", "link"])]
    pub fortran: bool,
}

fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let units = [("ms", 0.001), ("s", 1.0), ("min", 60.0), ("m", 60.0), ("h", 3600.0), ("", 1.0)];
    let seconds =
        units.iter().find_map(|(unit, seconds)| Some(text.strip_suffix(unit)?.trim().parse::<f64>().ok()? * seconds));
    seconds
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .ok_or("expected a time such as 30, 0.5s, 200ms, 10m or 2h")
}

fn parse_positive_duration(text: &str) -> Result<Duration, &'static str> {
    Some(parse_duration(text)?).filter(|duration| !duration.is_zero()).ok_or("expected a time above 0")
}
