//! Diagnostics about OpenMP and OpenACC in a live run.

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, IntoStaticStr, VariantNames)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum OffloadDiagnostic {
    /// No device ran, so transfers are predicted.
    HostFallback,
    /// Transfers were derived from the clauses.
    TransfersFromClauses,
    /// Transfers and kernels have no times.
    OffloadNotTimed,
    /// Grid and block sizes are unknown.
    NoLaunchGeometry,
    /// The contents of some transfers are unknown.
    TransfersNotHashed,
    /// The runtime did not report some target regions.
    UnreportedTargetRegions,
    /// A GCC map clause could not be decoded.
    UnsupportedMapClause { directive: String, map_kind: u64 },
    /// NVIDIA's or Cray's offload runtime is not intercepted.
    UnsupportedOffloadRuntime { library: String, log_setting: String },
    /// NVIDIA's or Cray's parallel regions are not intercepted.
    UnsupportedOpenmpRuntime { library: String },
}
