//! Diagnostics about the recording as a whole.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};

use super::Fraction;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, IntoStaticStr, VariantNames)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum RecordingDiagnostic {
    /// The program was still running.
    Checkpoint,
    /// The agent could not be preloaded.
    AgentNotLoaded { program: String, reason: LoadFailure },
    /// `--delay` excluded the start of the run.
    DelayedStart { delay: Duration },
    /// `--duration` limited the measurement.
    TimeWindow { delay: Duration, duration: Duration },
    /// `--only-region` limited the measurement.
    OnlyRegion { region: String },
    /// The region of `--only-region` never ran.
    RegionNotEntered { region: String, nearest_name: Option<String> },
    /// The profiled command was an MPI launcher.
    LauncherProfiled { launcher: String },
    /// The run had few timer samples.
    ShortRun { sample_count: u64, is_exact: bool },
    /// Some CPU time had no timer sample.
    UnsampledTime { cpu_fraction: Fraction },
    /// Times include the overhead of `--exact`.
    InstrumentedTimes,
    /// Timer samples may be synchronized with a periodic loop.
    SampleAliasing,
    /// A ring buffer overflowed.
    DroppedEvents { count: u64 },
    /// Under `--exact`, some threads ran code natively.
    InexactThreads { count: u64 },
    /// The program overwrote the profiler's shared memory.
    CorruptSharedMemory { count: u64 },
    /// Child processes outlived the program.
    SurvivingProcesses { count: u64 },
    /// A process created more threads than are numbered.
    UnnumberedThreads { max_thread_count: u64 },
    /// stridescope reached its memory limit.
    CollectorOutOfMemory { elapsed: Duration },
}

/// Why a program ran without the agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LoadFailure {
    StaticallyLinked,
    SetUserId,
    ForeignExecutable,
    Unknown,
}
