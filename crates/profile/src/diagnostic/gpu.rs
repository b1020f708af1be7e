//! Diagnostics about CUDA in a live run.

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, IntoStaticStr, VariantNames)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum GpuDiagnostic {
    /// The program never used CUDA.
    CudaNotInitialized,
    /// The CUDA plug-in could not start.
    GpuNotMeasured { reason: String },
    /// Some kernels could not be instrumented.
    GpuAccessesIncomplete { reason: String },
    /// The system has no counters for managed memory.
    ManagedMemoryNotMeasured { reason: String },
    /// The program submitted no measurable work.
    NoGpuWork,
    /// `--kernel` matched no kernel with accesses.
    NoMatchingKernel { pattern: String },
    /// `--gpu access` does not measure times.
    NoKernelTimes,
    /// `--gpu timeline` does not measure accesses.
    NoKernelAccesses,
    /// The contents of some copies are unknown.
    CopiesNotHashed,
    /// CUPTI's buffers overflowed.
    DroppedCuptiRecords { count: u64 },
    /// Some launches or copies have no time.
    UntimedGpuCalls { count: u64 },
    /// GPU counts are estimates.
    GpuCountsSampled,
    /// Some kernels have no accesses recorded.
    KernelsNotMeasured { count: u64 },
    /// A kernel's counter table was full.
    DroppedGpuRequests { count: u64 },
    /// Some kernels were built without `-lineinfo`.
    NoKernelLineInfo,
    /// Constant, texture and bulk tensor accesses are not instrumented.
    UnobservedGpuLoads,
}
