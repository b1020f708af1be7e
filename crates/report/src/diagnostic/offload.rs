//! The messages of diagnostics about OpenMP and OpenACC in a live run.

use stridescope_profile::diagnostic::OffloadDiagnostic;

pub fn render_message(diagnostic: &OffloadDiagnostic) -> String {
    use OffloadDiagnostic::*;
    match diagnostic {
        HostFallback => {
            "No device ran, as GCC fell back to the host. The transfers are predicted from the clauses, and \
             have no times."
                .into()
        }
        TransfersFromClauses => "libgomp does not report its copies, so they were derived from the clauses.".into(),
        OffloadNotTimed => "Transfers and kernels were not timed, as the GPU runs them asynchronously.".into(),
        NoLaunchGeometry => {
            "Grid and block sizes are not known in a live run. The offload runtime's log has them; `import` \
             reads it."
                .into()
        }
        TransfersNotHashed => {
            "Some transfers were not hashed, as they were asynchronous or their range could not be read. Their \
             waste is a lower bound."
                .into()
        }
        UnreportedTargetRegions => {
            "Some OpenMP target regions were not measured: they fell back to the host, another OpenMP tool was \
             loaded, or the runtime is older than LLVM 17. Import the log of LIBOMPTARGET_INFO=-1 instead."
                .into()
        }
        UnsupportedMapClause { directive, map_kind } => format!(
            "A clause at {directive} was not measured: its GCC map kind {map_kind:#04x} is unknown, or its \
             size is invalid. Its transfers are missing, and later transfers of the same data may be wrong."
        ),
        UnsupportedOffloadRuntime { library, log_setting } => format!(
            "Offload transfers and kernels were not measured: {library} is not intercepted. Run the program \
             with {log_setting}, and read its log with `stridescope import`."
        ),
        UnsupportedOpenmpRuntime { library } => format!(
            "OpenMP parallel regions and barriers were not measured: {library} did not report them. Thread \
             imbalance is missing, and accesses on different sides of a barrier may be reported as sharing."
        ),
    }
}
