//! Diagnoses what a run did not measure on the GPU, and drops the rows that its mode distorts.

use stridescope_profile::diagnostic::GpuDiagnostic;
use stridescope_profile::{LaneSource, OffloadApi, Profile};

use super::CudaUsage;
use crate::run::{GpuMode, GpuSettings};

pub fn complete_profile(gpu: &GpuSettings, usage: CudaUsage, profile: &mut Profile) {
    let is_cuda = |api| matches!(api, Some(OffloadApi::Cuda | OffloadApi::Managed));
    let has_kernels = profile.kernels.iter().any(|row| is_cuda(row.api));
    let has_rows = has_kernels
        || profile.mappings.iter().any(|row| is_cuda(row.api))
        || profile.iter_warp_streams().next().is_some();
    if gpu.mode == GpuMode::Access {
        retain_warp_rows(profile);
        profile.runs.iter_mut().for_each(|run| run.is_exact = gpu.is_exact);
    }
    let diagnostic = match (gpu.mode, &gpu.kernels) {
        _ if !usage.has_started_driver => GpuDiagnostic::CudaNotInitialized,
        _ if !has_rows && usage.has_failed => return,
        (GpuMode::Access, Some(pattern)) if !has_rows => GpuDiagnostic::NoMatchingKernel { pattern: pattern.clone() },
        _ if !has_rows => GpuDiagnostic::NoGpuWork,
        (GpuMode::Access, _) => GpuDiagnostic::NoKernelTimes,
        (GpuMode::Timeline, _) if has_kernels => GpuDiagnostic::NoKernelAccesses,
        (GpuMode::Timeline, _) => return,
    };
    profile.add_diagnostic(diagnostic);
}

/// The other rows come from the timeline run, and must not count twice when the two profiles are merged.
fn retain_warp_rows(profile: &mut Profile) {
    let Profile { runs, mut streams, mut lanes, diagnostics, .. } = std::mem::take(profile);
    streams.retain(|stream| stream.warps.requests > 0);
    lanes.retain(|row| row.source == LaneSource::Warp);
    *profile = Profile { runs, streams, lanes, diagnostics, ..Profile::default() };
}
