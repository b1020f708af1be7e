//! Classifies the driver's functions by name. Their numbers grow with each release.

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FunctionKind {
    /// Its parameters begin with the address's address and the bytes.
    Allocate {
        is_managed: bool,
    },
    AllocatePitched,
    Map,
    Free,
    /// Its parameters are the destination, the source, the bytes and, if it is queued, the stream.
    Copy {
        is_queued: bool,
    },
    Launch,
    Prefetch,
    Use,
    WaitForStream,
    WaitForContext,
    /// After it the program may know that a copy has ended.
    Query,
    BeginCapture,
    EndCapture,
    EndContext,
}

impl FunctionKind {
    pub fn from_name(name: &str) -> Option<Self> {
        let name = name.trim_end_matches("_ptds").trim_end_matches("_ptsz");
        Some(match name {
            "cuMemAlloc_v2" | "cuMemAllocAsync" | "cuMemAllocFromPoolAsync" => Self::Allocate { is_managed: false },
            "cuMemAllocManaged" => Self::Allocate { is_managed: true },
            "cuMemAllocPitch_v2" => Self::AllocatePitched,
            "cuMemMap" => Self::Map,
            "cuMemFree_v2" | "cuMemFreeAsync" | "cuMemUnmap" => Self::Free,
            "cuMemcpy" | "cuMemcpyHtoD_v2" | "cuMemcpyDtoH_v2" => Self::Copy { is_queued: false },
            "cuMemcpyAsync" | "cuMemcpyHtoDAsync_v2" | "cuMemcpyDtoHAsync_v2" => Self::Copy { is_queued: true },
            "cuLaunchKernel" | "cuLaunchKernelEx" | "cuLaunchCooperativeKernel" => Self::Launch,
            "cuStreamSynchronize" => Self::WaitForStream,
            "cuCtxSynchronize" | "cuCtxSynchronize_v2" => Self::WaitForContext,
            "cuEventSynchronize" | "cuEventQuery" | "cuStreamQuery" => Self::Query,
            "cuStreamEndCapture" => Self::EndCapture,
            _ if name.starts_with("cuCtxDestroy") || name.starts_with("cuDevicePrimaryCtxReset") => Self::EndContext,
            _ if name.starts_with("cuStreamBeginCapture") => Self::BeginCapture,
            _ if name.starts_with("cuMemPrefetch") => Self::Prefetch,
            _ if ["cuMemcpy", "cuMemset", "cuLaunch", "cuGraphLaunch"].iter().any(|start| name.starts_with(start)) => {
                Self::Use
            }
            _ => return None,
        })
    }
}
