//! Diagnostics about imported traces and other tools' profiles.

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, IntoStaticStr, VariantNames)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum ImportDiagnostic {
    /// An input was read only up to an error.
    CorruptInput { error: String },
    /// An input or the executable could not be used.
    InputError { error: String },
    /// A directory has files of no known format.
    UnknownFormats { count: u64, first_path: String },
    /// `segvprof` skipped a file that is not a fault profile.
    SkippedInput { error: String },
    /// A trace has no times.
    TraceWithoutTime,
    /// The trace holds only cache misses.
    CacheFilteredTrace,
    /// Some accesses have no size.
    UnknownAccessSizes,
    /// Some instructions have no source line.
    TraceWithoutLines,
    /// Some GPU instructions have no source line.
    GpuTraceWithoutLines,
    /// A module is not the one that was traced.
    TraceModuleMismatch { path: String },
    /// A traced module, or the table of them, could not be read.
    TraceModuleUnreadable { path: String, reason: String },
    /// A lackey log contains other output.
    ForeignLackeyLines { count: u64 },
    /// A lackey log disagrees with its own total.
    InstructionCountMismatch { expected: u64, actual: u64 },
    /// Some instructions have no per-lane addresses.
    SkippedGpuInstructions { count: u64 },
    /// Some warp records are not accesses.
    SkippedWarpRecords { count: u64 },
    /// An NVBit trace has a map of unknown kind.
    UnknownNvbitMap { name: String },
    /// TAU's user events were skipped.
    TauUserEvents,
    /// A fault profile has addresses outside every module.
    UnmappedAddresses { path: String, count: u64, modules: Vec<UnusableModule> },
    /// A fault profile's module was built without `-g`.
    FaultModuleWithoutLines { path: String },
    /// A gmon file's name has no process number.
    UnknownProcessNumber { path: String },
    /// A fault profile has incomplete records.
    MalformedFaultRecords { path: String, count: u64, first_line: u64, excerpt: String },
    /// A fault profile's page trace was skipped.
    PageTraceSkipped,
    /// A fault profile was imported without `-e`.
    NoExecutable,
    /// `segvprof`'s page is aggregated over processes.
    PageWithoutProcesses,
}

/// A module in which no address can be looked up.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum UnusableModule {
    Unreadable { path: String, reason: String },
    NoLoadAddress { path: String },
}
