//! A process's transfers and launches, from its agent's events.

mod naming;

use std::collections::{BTreeSet, VecDeque};

use crate::offload::{CopyEvent, Offload, Shape, SourceInfo, Span, Subject};
use rustc_hash::FxHashMap;
use stridescope_profile::diagnostic::OffloadDiagnostic;
use stridescope_profile::{Direction, OffloadApi, Profile};
use stridescope_protocol::message::offload_flags::{FROM_CLAUSES, HASHED, ON_GPU, OPENACC, TIMED};
use stridescope_protocol::message::{Frame, Message, OffloadOperation, OffloadText, Offloaded};
use stridescope_protocol::region::RegionTag;
use stridescope_protocol::ring::CorruptData;
use stridescope_symbols::Symbolizer;
use zerocopy::{IntoBytes, TryFromBytes};

use self::naming::{NameResolver, find_caller};
use super::Analysis;
use crate::event::Event;
use crate::state::heap::HeapView;
use crate::state::layout::{Layout, ResolveAddress};
use crate::state::regions::Regions;
use crate::state::{Process, SharedState};

const MAX_MAP_DIAGNOSTICS: usize = 10;

/// By process number.
#[derive(Default)]
pub struct OffloadAnalysis(FxHashMap<u32, Offloads>);

#[derive(Default)]
struct Offloads {
    model: Offload,
    resolver: NameResolver,
    /// Events that are applied when the heap reaches their generation, as it names their arrays.
    pending: VecDeque<(Offloaded, OffloadOperation, Subject)>,
    /// The host address of each allocation, by device and address there.
    host_addresses: FxHashMap<(u32, u64), u64>,
    /// All the flags that its events have had.
    flags: u64,
    gaps: CoverageGaps,
}

#[derive(Default)]
struct CoverageGaps {
    has_unreported_regions: bool,
    has_unhashed_copies: bool,
    /// The directive and the map kind of each of GCC's clauses that could not be decoded.
    unsupported_maps: BTreeSet<(String, u64)>,
}

impl Analysis for OffloadAnalysis {
    fn add_event(&mut self, event: &Event, process: &Process, shared: &mut SharedState) -> Result<(), CorruptData> {
        match *event {
            Event::Device(message) => {
                let offloads = self.0.entry(process.number).or_default();
                offloads.add_message(
                    message.kind,
                    message.body,
                    &process.layout,
                    &process.regions,
                    &mut shared.symbolizer,
                );
            }
            Event::ProcessEnded { is_complete: true } if let Some(offloads) = self.0.get_mut(&process.number) => {
                offloads.model.end_run()
            }
            _ => {}
        }
        Ok(())
    }

    fn resolve_addresses(&mut self, process: &Process, shared: &mut SharedState) {
        if let Some(offloads) = self.0.get_mut(&process.number) {
            offloads.apply_pending(process.generation, &mut process.view_heap(shared));
        }
    }

    fn add_process_rows(&mut self, process: &Process, _: &mut SharedState, profile: &mut Profile) {
        self.0.get(&process.number).inspect(|offloads| offloads.add_rows(process.pid, profile));
    }

    fn remove_process(&mut self, process: &Process) {
        self.0.remove(&process.number);
    }
}

impl Offloads {
    /// Processes a message of the process's offload ring.
    fn add_message(
        &mut self,
        kind: u32,
        body: &[u64],
        layout: &Layout,
        regions: &Regions,
        symbolizer: &mut Symbolizer,
    ) {
        if let Some((text, tail)) = OffloadText::parse(kind, body) {
            self.resolver.add_text(text.address, tail.as_bytes().get(..text.bytes as usize).unwrap_or_default());
        } else if let Some((event, frames)) = Offloaded::parse(kind, body)
            && let Ok(operation) = OffloadOperation::try_read_from_bytes(event.operation.as_bytes())
        {
            let frames = Frame::from_words(frames);
            if operation == OffloadOperation::Unreported && event.flags & FROM_CLAUSES != 0 {
                let site = find_caller(frames, layout, symbolizer);
                let site = symbolizer.resolve_address(&layout.modules, site);
                self.gaps
                    .unsupported_maps
                    .insert((symbolizer.get_site(site).location.format_short_name(), event.start));
                return;
            }
            let label = match operation {
                OffloadOperation::Launch => self.resolver.resolve_kernel(event.start, layout, symbolizer),
                _ => self.resolver.resolve_variable(event, frames, layout, symbolizer),
            };
            let site = self.resolver.resolve_site(event.location, frames, layout, symbolizer);
            let site = regions
                .resolve_tag(RegionTag(event.region as u32))
                .map_or(site, |region| self.resolver.labels.intern_region_site(site, region));
            self.pending.push_back((*event, operation, Subject { device: event.device as u32, site, label }));
        }
    }

    fn apply_pending(&mut self, generation: u64, heap: &mut HeapView) {
        while let Some((event, operation, subject)) =
            self.pending.pop_front_if(|(event, ..)| event.generation <= generation)
        {
            self.apply_event(&event, operation, subject, heap);
        }
    }

    fn apply_event(
        &mut self,
        event: &Offloaded,
        operation: OffloadOperation,
        mut subject: Subject,
        heap: &mut HeapView,
    ) {
        let seconds = (event.flags & TIMED != 0).then_some(event.nanoseconds as f64 * 1e-9);
        let device = subject.device;
        let device_address = Some(event.device_address).filter(|&address| address != 0);
        self.flags |= event.flags;
        let direction = match operation {
            OffloadOperation::ToDevice => Direction::ToDevice,
            OffloadOperation::ToHost => Direction::ToHost,
            OffloadOperation::BetweenDevices => Direction::DeviceToDevice,
            OffloadOperation::Launch => return self.model.add_launch(subject, Shape::default(), 1, seconds),
            OffloadOperation::Expose => return self.model.mark_device_used(device),
            OffloadOperation::Unreported => return self.gaps.has_unreported_regions = true,
            OffloadOperation::Allocate => {
                // Device memory without a host range is identified by its device address.
                let start = if event.start == 0 { event.device_address } else { event.start };
                self.host_addresses.extend(device_address.map(|address| ((device, address), start)));
                if event.start != 0 {
                    subject.label = self.resolver.resolve_object_name(subject.label, start, heap);
                }
                return self.model.map_range(subject, Span { start, bytes: event.bytes }, device_address, seconds);
            }
            OffloadOperation::Free => {
                let start = device_address
                    .and_then(|address| self.host_addresses.remove(&(device, address)))
                    .unwrap_or(event.start);
                self.model.unmap_range(device, start, seconds);
                return;
            }
        };
        let mut copy =
            CopyEvent { bytes: Some(event.bytes), device_address, seconds, ..CopyEvent::new(subject, direction) };
        if direction == Direction::DeviceToDevice {
            self.model.mark_device_used(device);
            self.model.add_copy(&copy);
            return;
        }
        let mapped = self.model.find_mapping(device, event.start).map(|entry| entry.variable);
        // The runtime attaches a pointer from a buffer of its own.
        copy.is_metadata = mapped.is_none()
            && event.location != 0
            && event.name == 0
            && event.bytes == 8
            && direction == Direction::ToDevice;
        copy.subject.label = match mapped {
            _ if copy.is_metadata => self.resolver.labels.intern_name(b".attach."),
            Some(variable) => variable,
            None => self.resolver.resolve_object_name(subject.label, event.start, heap),
        };
        copy.start = Some(event.start);
        copy.hash = (event.flags & HASHED != 0).then_some(event.hash);
        self.gaps.has_unhashed_copies |= copy.hash.is_none();
        self.model.add_copy(&copy);
    }

    fn add_rows(&self, pid: u32, profile: &mut Profile) {
        let has_flag = |flag| self.flags & flag != 0;
        let api = if has_flag(OPENACC) { OffloadApi::OpenAcc } else { OffloadApi::OpenMp };
        let is_predicted = has_flag(FROM_CLAUSES) && !has_flag(ON_GPU);
        self.model.add_rows(
            &self.resolver.labels,
            SourceInfo { process: Some(pid), api: Some(api), is_predicted, observes_launches: true },
            profile,
        );
        let diagnostics = [
            is_predicted.then_some(OffloadDiagnostic::HostFallback),
            (has_flag(FROM_CLAUSES) && has_flag(ON_GPU)).then_some(OffloadDiagnostic::TransfersFromClauses),
            has_flag(ON_GPU).then_some(OffloadDiagnostic::OffloadNotTimed),
            self.model.has_launches().then_some(OffloadDiagnostic::NoLaunchGeometry),
            self.gaps.has_unhashed_copies.then_some(OffloadDiagnostic::TransfersNotHashed),
            self.gaps.has_unreported_regions.then_some(OffloadDiagnostic::UnreportedTargetRegions),
        ];
        profile.add_diagnostics(diagnostics.into_iter().flatten());
        for (directive, map_kind) in self.gaps.unsupported_maps.iter().take(MAX_MAP_DIAGNOSTICS).cloned() {
            profile.add_diagnostic(OffloadDiagnostic::UnsupportedMapClause { directive, map_kind });
        }
    }
}
