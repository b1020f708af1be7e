//! Diagnostics about imported offload logs.

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, IntoStaticStr, VariantNames)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum LogDiagnostic {
    /// Some lines could not be parsed.
    MalformedLogLines { path: String, count: u64, examples: Vec<MalformedLine> },
    /// The log went through `uniq -c`.
    CountedLogLines { path: String },
    /// Numbers at the start of lines were not taken as counts.
    IgnoredLeadingNumbers { path: String },
    /// The logged run failed.
    LoggedRuntimeError { line: u64, message: String },
    /// LLVM's host plugin reports no real grid.
    HostPluginGeometry,
    /// Several writers share the log without labels.
    InterleavedLog,
    /// The log has no kernel launches.
    LogWithoutLaunches,
    /// The log omits page migrations.
    UnifiedMemory,
    /// The log has no transfers.
    LogWithoutTransfers,
    /// Duplicate transfers cannot be detected.
    LogWithoutContents,
    /// Some transfers have no size.
    LogWithoutSizes,
    /// Some transfers have no variable or count.
    BatchedTransfers,
    /// Transfers have no source line.
    LogWithoutLines,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct MalformedLine {
    pub number: u64,
    pub excerpt: String,
    pub is_truncated: bool,
}
