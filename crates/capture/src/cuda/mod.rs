//! Converts the GPU options into the CUDA plug-in's setup.

mod requirements;

use std::path::Path;

pub use stridescope_analysis::warps::TracedWarp;
pub use stridescope_analysis::{GpuMode as Mode, GpuSettings, Tracer};
use stridescope_protocol::gpu::Setup;
use stridescope_protocol::text::FixedCString;

pub use self::requirements::find_library;
use crate::launch::INJECTION_VARIABLE;

#[derive(Clone)]
pub struct Request {
    pub settings: GpuSettings,
    pub tracer: Option<Tracer>,
}

impl Request {
    /// The error names the missing requirement and the remedy.
    pub(crate) fn build_setup(&self, program: &Path) -> Result<Setup, String> {
        let pattern = self.settings.kernels.as_deref().unwrap_or_default();
        regex_lite::Regex::new(pattern)
            .map_err(|error| format!("--kernel {pattern} is not a valid regular expression: {error}"))?;
        if let Some(other) = std::env::var_os(INJECTION_VARIABLE).filter(|other| !other.is_empty()) {
            return Err(format!("{INJECTION_VARIABLE} names another tool, {}; unset it", other.display()));
        }
        Ok(Setup {
            is_timeline: self.settings.mode == Mode::Timeline,
            is_exact: self.settings.is_exact,
            sends_all_warps: self.tracer.is_some(),
            kernels: FixedCString::new(pattern.as_bytes())
                .ok_or("the kernel pattern exceeds the limit of 8,191 bytes")?,
            library: FixedCString::new(find_library(self.settings.mode, Some(program))?.as_os_str().as_encoded_bytes())
                .ok_or("the library's path is too long")?,
        })
    }
}
