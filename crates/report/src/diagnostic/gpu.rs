//! The messages of diagnostics about CUDA in a live run.

use stridescope_profile::diagnostic::GpuDiagnostic;
use stridescope_profile::units::format_plural;

pub fn render_message(diagnostic: &GpuDiagnostic) -> String {
    use GpuDiagnostic::*;
    match diagnostic {
        CudaNotInitialized => "The GPU was not measured: the program never initialized the CUDA driver.".into(),
        GpuNotMeasured { reason } => format!("The GPU was not measured: {reason}."),
        GpuAccessesIncomplete { reason } => format!("Some GPU accesses were not measured: {reason}."),
        ManagedMemoryNotMeasured { reason } => format!(
            "The faults and migrations of managed memory were not measured, as this system does not report \
             them ({reason})."
        ),
        NoGpuWork => "The program initialized the CUDA driver, but submitted no measurable work to the GPU.".into(),
        NoMatchingKernel { pattern } => {
            format!("No GPU accesses were measured: no kernel whose name matches {pattern} made any.")
        }
        NoKernelTimes => {
            "Times were not measured, as instrumented kernels are slow. Run again with --gpu timeline, and \
             combine the two with `stridescope merge` to rank these lines by time."
                .into()
        }
        NoKernelAccesses => {
            "The accesses inside kernels were not measured. Run again with --gpu access, and combine the two \
             with `stridescope merge`."
                .into()
        }
        CopiesNotHashed => {
            "Some GPU copies were not hashed: those in a graph, of arrays, pitched or managed memory, queued \
             downloads that the next call did not wait for, and uploads of what those write. Their waste is a \
             lower bound."
                .into()
        }
        DroppedCuptiRecords { count } => {
            format!(
                "CUPTI dropped {}, so GPU times and counts are lower bounds.",
                format_plural(*count, "record", "records")
            )
        }
        UntimedGpuCalls { count } => format!(
            "{} no time from CUPTI: its records were dropped, or the process exited before the GPU finished.",
            format_plural(*count, "launch or copy has", "launches or copies have")
        ),
        GpuCountsSampled => {
            "Only some launches and blocks were measured, so GPU counts are estimates. --exact counts all.".into()
        }
        KernelsNotMeasured { count } => format!(
            "{} not measured: the process exited without synchronizing with the GPU, the launches were outside \
             --delay and --duration, or they followed the creation of a graph (--exact measures those).",
            format_plural(*count, "kernel was", "kernels were")
        ),
        DroppedGpuRequests { count } => format!(
            "{} dropped, as a kernel had too many memory instructions.",
            format_plural(*count, "GPU request was", "GPU requests were")
        ),
        NoKernelLineInfo => "Some kernels have no source lines. Build your own with -lineinfo.".into(),
        UnobservedGpuLoads => {
            "Loads from constant memory and textures, and bulk tensor copies, are not instrumented.".into()
        }
    }
}
