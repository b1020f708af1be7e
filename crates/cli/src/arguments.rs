//! The command line, and its help.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};

use crate::acc_trace::AccTraceArguments;
use crate::import::ImportArguments;
#[cfg(feature = "capture")]
use crate::live::arguments::{CaptureArguments, FlagsArguments, RunArguments};
use crate::merge::MergeArguments;
use crate::report::{DiffArguments, ExplainArguments, ReportArguments};

#[cfg(feature = "capture")]
const EXAMPLES: &str = "\
Examples:
  stridescope demo                          Profile a built-in workload
  stridescope run -- ./app input.dat        Profile a program; build it with -g for source lines
  stridescope import -e ./app trace.gz      Read a memory trace
  stridescope report app.stridescope        Show a profile again
  stridescope doctor                        Check what works on this machine";

#[cfg(not(feature = "capture"))]
const EXAMPLES: &str = "\
This build has no live capture, so it has no run, demo, doctor or flags command.

Examples:
  stridescope import -e ./app trace.gz      Read a memory trace
  stridescope report app.stridescope        Show a profile";

/// Shows, by source line, how a parallel program moves data and what to change.
#[derive(Parser)]
#[command(name = "stridescope", version, after_help = EXAMPLES)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Profile a program, its threads and its child processes
    #[command(after_help = "\
The program's streams and exit status pass through. The summary goes to standard error.

Examples:
  stridescope run -- ./app input.dat
  stridescope run -o tuned.stridescope -- ./app input.dat
  mpirun -n 64 stridescope run -o job -- ./app input.dat
  stridescope run --exact -- ./app small.dat
  stridescope run --coherence page -- ./app small.dat
  stridescope run --counters cycles,instructions --sample cache-misses -- ./app input.dat
  stridescope run --exact --only-region solve -- ./app input.dat
  stridescope run --gpu timeline -o times.stridescope -- ./app input.dat
  stridescope run --gpu access --kernel spmv -o warps.stridescope -- ./app input.dat
  stridescope run --delay 10m --duration 30s -- ./app large.dat")]
    #[cfg(feature = "capture")]
    Run(RunArguments),
    /// Read memory traces, offload logs, fault profiles and TAU's profiles into a profile
    #[command(after_help = "\
Formats are detected from their content, and may be compressed with gzip, zip, zstd, lz4 or xz.

Examples:
  stridescope import -e ./app roitrace.bin.gz          A CPU trace from gs_patterns' Pin client
  stridescope import drmemtrace.app.1234.5678.dir      A DynamoRIO directory
  stridescope import app.nvbit.bin.gz                  A GPU trace from gs_patterns' NVBit tool
  stridescope import traces/kernelslist.g              An Accel-Sim trace
  stridescope import -e ./app app_*.gmon               Cluster OpenMP fault profiles
  stridescope import slurm-1234.out                    Output with an OpenMP or OpenACC runtime's log
  valgrind --tool=lackey --trace-mem=yes ./app 2>&1 >/dev/null | stridescope import -e ./app -")]
    Import(ImportArguments),
    /// Show a profile as text, annotated source or a web page, or export it
    #[command(after_help = "\
Examples:
  stridescope report app.stridescope
  stridescope report --format html -o app.html app.stridescope
  stridescope report --format source --function solve app.stridescope
  stridescope report --table access --by thread app.stridescope
  stridescope report --format csv --table time -o time.csv app.stridescope
  stridescope report --format spatter -o patterns.json app.stridescope
  stridescope report --format tau -o tau-profile app.stridescope
  stridescope report --fail-on gather,scatter app.stridescope")]
    Report(ReportArguments),
    /// Show the improvements and regressions between two profiles
    #[command(after_help = "\
Lines are matched even if they have moved, and differences within the sampling noise are ignored.

Examples:
  stridescope diff before.stridescope after.stridescope
  stridescope diff --format html -o changes.html before.stridescope after.stridescope
  stridescope diff --fail-on all --accept known.txt main.stridescope branch.stridescope")]
    Diff(DiffArguments),
    /// Explain a rule, with an example and its fix; without a rule, list all rules
    Explain(ExplainArguments),
    /// Merge ranks, shards or separate runs of one program into one profile
    #[command(after_help = "\
Examples:
  stridescope merge -o app.stridescope times.stridescope warps.stridescope
  stridescope merge -o job.stridescope job-1234")]
    Merge(MergeArguments),
    /// Check what can be measured on this machine, and how to enable the rest
    #[cfg(feature = "capture")]
    Doctor,
    /// Profile a built-in workload that has known performance problems
    #[cfg(feature = "capture")]
    Demo(CaptureArguments),
    /// Print the compiler flags for named regions and ISPC's callback
    #[command(after_help = "\
They go after the sources. A program that is built with them also runs without stridescope.

Examples:
  cc -g app.c $(stridescope flags)
  gfortran -g $(stridescope flags --fortran) app.f90 $(stridescope flags)
  ispc -g --instrument kernel.ispc -o kernel.o && c++ main.cpp kernel.o $(stridescope flags --link)")]
    #[cfg(feature = "capture")]
    Flags(FlagsArguments),
    /// Write Spatter patterns from a trace, with the arguments and files of gs_patterns
    #[command(
        override_usage = "stridescope gs-patterns TRACE BINARY\n       stridescope gs-patterns TRACE -nv [-ow] [-v]",
        after_help = "\
-nv reads a GPU trace, and the settings in the file that GSNV_CONFIG_FILE names.
-ow keeps only warp 0, and -v prints the trace's maps.

Examples:
  stridescope gs-patterns roitrace.bin.gz ./app
  stridescope gs-patterns app.nvbit.bin.gz -nv"
    )]
    GsPatterns(DropInArguments),
    /// Report Cluster OpenMP fault profiles, with the options and text of segvprof.pl
    #[command(disable_help_flag = true)]
    Segvprof(DropInArguments),
    /// List each variable's mappings and transfers in an offload log, as acc-debug-filter.pl does
    #[command(after_help = "\
It reads every log that `import` does. Each line starts with the number of the log's line.

Examples:
  stridescope acc-trace debug.log
  LIBOMPTARGET_INFO=-1 ./app 2>&1 | stridescope acc-trace --variable rho")]
    AccTrace(AccTraceArguments),
    /// Print the script that completes commands in a shell
    #[command(after_help = "Example:\n  source <(stridescope completions bash)")]
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a directory
    #[command(after_help = "Example:\n  stridescope manual ~/.local/share/man/man1")]
    Manual { directory: PathBuf },
    /// The program that `demo` and `doctor` profile
    #[command(hide = true)]
    #[cfg(feature = "capture")]
    Workload { rounds: usize },
    /// Accepts the commands that need live capture, to report why they are missing
    #[cfg(not(feature = "capture"))]
    #[command(hide = true, disable_help_flag = true, aliases = ["demo", "doctor", "flags"])]
    Run(DropInArguments),
}

impl Command {
    pub fn starts_program(&self) -> bool {
        cfg_select! {
            feature = "capture" => matches!(self, Self::Run(_) | Self::Demo(_) | Self::Doctor | Self::Workload { .. }),
            _ => false,
        }
    }
}

/// The command line of a tool for which stridescope is a drop-in replacement.
#[derive(Args)]
pub struct DropInArguments {
    #[arg(hide = true, trailing_var_arg = true, allow_hyphen_values = true)]
    pub words: Vec<OsString>,
}
