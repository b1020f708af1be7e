//! Traces of GPU warps.

pub mod accel_sim;
pub mod nvbit;
pub mod nvbit_writer;
mod opcode;

use std::sync::Arc;

use stridescope_analysis::warps::{MAX_LANE_BYTES, Space, WarpDetector};
use stridescope_profile::diagnostic::ImportDiagnostic;
use stridescope_profile::{Location, Name, Op, Profile, TraceCounts};

use crate::observer::{AccessKey, Observer};

const MAX_SITES: usize = 1 << 20;

pub struct GpuTrace<'a, T> {
    pub counts: TraceCounts,
    pub diagnostics: Vec<ImportDiagnostic>,
    pub observer: &'a mut T,
    detector: WarpDetector,
    sites: Vec<Site>,
}

/// A memory operand of an instruction.
pub struct Site {
    pub key: AccessKey,
    pub space: Space,
    pub opcode: Option<Name>,
    pub location: Arc<Location>,
}

impl<'a, T: Observer> GpuTrace<'a, T> {
    pub fn new(observer: &'a mut T) -> Self {
        Self {
            counts: TraceCounts::default(),
            diagnostics: Vec::new(),
            observer,
            detector: WarpDetector::default(),
            sites: Vec::new(),
        }
    }

    pub fn add_site(&mut self, site: Site) -> Result<u32, String> {
        if self.sites.len() == MAX_SITES {
            return Err(format!("it has more than the limit of {MAX_SITES} memory instructions"));
        }
        let number = self.detector.add_site(site.key.op, site.key.bytes, site.space);
        self.sites.push(site);
        Ok(number)
    }

    /// `addresses` are those of the request's active lanes.
    #[inline]
    pub fn add_request(&mut self, site: u32, warp: u32, addresses: &[u64]) {
        let key = self.sites[site as usize].key;
        if self.observer.on_request(key, warp, addresses) {
            *if key.op == Op::Load { &mut self.counts.loads } else { &mut self.counts.stores } +=
                addresses.len() as u64;
            self.detector.add_request(site, addresses);
        }
    }

    pub fn finish(mut self, profile: &mut Profile) {
        for (site, (mut lanes, stream)) in self.sites.iter().zip(self.detector.build_rows()) {
            lanes.location = site.location.clone();
            lanes.pc = Some(site.key.pc);
            lanes.note = site.opcode.clone();
            profile.lanes.extend((lanes.calls > 0).then_some(lanes));
            if let Some(mut stream) = stream {
                self.observer.on_classified(site.key, &site.location, Some(stream.pattern));
                stream.location = site.location.clone();
                stream.instructions.iter_mut().for_each(|count| count.pc = Some(site.key.pc));
                profile.streams.push(stream);
            }
        }
        profile.traces.push(self.counts);
        profile.add_diagnostic(ImportDiagnostic::TraceWithoutTime);
        if profile.streams.iter().any(|stream| stream.location.line.is_none()) {
            profile.add_diagnostic(ImportDiagnostic::GpuTraceWithoutLines);
        }
        profile.add_diagnostics(self.diagnostics);
    }
}

fn validate_lane_bytes(bytes: i64) -> Result<u16, String> {
    let bytes_if_valid = u16::try_from(bytes).ok().filter(|&bytes| bytes <= MAX_LANE_BYTES);
    bytes_if_valid
        .ok_or_else(|| format!("an access of {bytes} bytes for each lane is past the limit of {MAX_LANE_BYTES}"))
}
