//! The kernel launches of `LIBOMPTARGET_INFO`.

use std::collections::BTreeSet;

use stridescope_analysis::offload::{Shape, Subject};
use stridescope_profile::Kernel;
use stridescope_profile::diagnostic::LogDiagnostic;

use super::State;
use crate::offload::event::LogEvent;
use crate::offload::launch_shape::parse_extent_product;
use crate::offload::process::{LogState, Process};
use crate::offload::sites::parse_kernel_location;
use crate::text::{split_leading_decimal, split_once};

impl State {
    /// `with 400 blocks and 256 threads in SPMD mode`, where either number can be `[8,1,1]`.
    pub(super) fn parse_launch(
        &mut self,
        process: &mut Process,
        log_state: &mut LogState,
        device: u32,
        name: &[u8],
        shape: &[u8],
        prefix: &[u8],
    ) -> Option<()> {
        let (blocks, rest) = split_once(shape.strip_prefix(b"with ")?, " blocks and ")?;
        let (threads, mode) = split_once(rest, " threads")?;
        let trip_count = split_once(mode, "tripcount ").and_then(|(_, count)| Some(split_leading_decimal(count)?.0));
        let shape = Shape {
            grid: Some(parse_extent_product(blocks)?),
            block: Some(parse_extent_product(threads)?),
            trip_count,
        };
        let is_host_shape = (blocks, threads) == (b"1", b"1") || (blocks, threads) == (b"[1,1,1]", b"[1,1,1]");
        let has_vendor_prefix =
            ["CUDA", "AMDGPU"].iter().any(|vendor| is_host_shape && split_once(prefix, vendor).is_some());
        let is_host_shape = is_host_shape && mode.starts_with(b" in Generic mode") && !has_vendor_prefix;
        *if is_host_shape { &mut self.has_host_shape } else { &mut self.has_gpu_shape } = true;
        self.logs_launch_lines = true;
        let subject = self.resolve_kernel(log_state, device, name)?;
        if is_host_shape && !self.has_gpu_shape {
            process.model.add_launch(subject, shape, 1, None);
            process.ends_with_upload = false;
            log_state.emit_event(|| LogEvent::Launch { kernel: subject.label, shape: Shape::default() });
        } else {
            process.add_launch(log_state, subject, shape);
        }
        Some(())
    }

    /// A launching kernel, at its header's line if that is the one in its name.
    pub fn resolve_kernel(&mut self, log_state: &mut LogState, device: u32, name: &[u8]) -> Option<Subject> {
        let mut site = log_state.sites.intern_text(name, || Some(parse_kernel_location(name).unwrap_or_default()))?;
        if let Some(header) = self.header.as_mut().filter(|header| header.awaits_launch) {
            let labels = &mut log_state.sites.labels;
            let named_location = labels.get_location(site);
            header.awaits_launch = false;
            if named_location.line.is_none() || named_location.line == labels.get_location(header.site).line {
                let function = named_location.function.clone();
                labels.set_missing_function(header.site, || function);
                site = header.site;
            }
        }
        Some(Subject { device, site, label: log_state.intern_label(name) })
    }

    pub fn finish(&mut self, process: &mut Process) {
        if !process.has_any_launches() {
            for (&subject, &launches) in &self.headers {
                process.model.add_launches(subject, launches);
            }
        }
    }

    pub fn correct_launch_shapes(&self, kernels: &mut [Kernel], diagnostics: &mut BTreeSet<LogDiagnostic>) {
        if self.has_host_shape && !self.has_gpu_shape {
            for kernel in kernels {
                kernel.grid = None;
                kernel.block = None;
            }
            diagnostics.insert(LogDiagnostic::HostPluginGeometry);
        }
        if self.is_interleaved {
            diagnostics.insert(LogDiagnostic::InterleavedLog);
        }
    }
}
