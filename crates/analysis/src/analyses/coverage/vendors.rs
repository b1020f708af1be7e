//! Diagnostics for NVIDIA's and Cray's OpenMP and OpenACC runtimes, whose entry points are not intercepted.

use stridescope_profile::diagnostic::OffloadDiagnostic;
use stridescope_profile::{Diagnostic, Profile, RegionKind, get_file_name};

use crate::state::SharedState;

/// The prefixes of an offload runtime's libraries, and the setting that makes it log its transfers.
const OFFLOAD_RUNTIMES: [(&[&str], &str); 2] =
    [(&["libaccdevice", "libacchost"], "NV_ACC_NOTIFY=31"), (&["libcrayacc"], "CRAY_ACC_DEBUG=2")];

const THREAD_RUNTIMES: [&str; 2] = ["libnvomp", "libcraymp"];

pub fn diagnose_vendor_runtimes(
    profile: &Profile,
    SharedState { settings, totals, symbolizer, .. }: &SharedState,
) -> Vec<Diagnostic> {
    let find_library = |prefixes: &[&str]| {
        let mut names = symbolizer.modules.iter().map(|module| get_file_name(&module.path));
        names.find(|name| prefixes.iter().any(|prefix| name.starts_with(prefix)))
    };
    let mut diagnostics = Vec::new();
    // The CUDA plug-in sees the driver calls of any runtime.
    let has_driver_transfers = settings.gpu.is_some() && !profile.transfers.is_empty();
    for (prefixes, log_setting) in OFFLOAD_RUNTIMES.into_iter().filter(|_| !has_driver_transfers) {
        diagnostics.extend(find_library(prefixes).map(|library| {
            OffloadDiagnostic::UnsupportedOffloadRuntime {
                library: library.to_owned(),
                log_setting: log_setting.to_owned(),
            }
            .into()
        }));
    }
    // These compilers link their OpenMP runtime into serial programs too.
    if totals.created_threads > 0 && !profile.counters.iter().any(|row| row.get_region_kind() == RegionKind::Parallel) {
        diagnostics.extend(
            find_library(&THREAD_RUNTIMES)
                .map(|library| OffloadDiagnostic::UnsupportedOpenmpRuntime { library: library.to_owned() }.into()),
        );
    }
    diagnostics
}
