//! Feeds the transfer model in the order of the program's calls, and adds the durations that CUPTI reports later.

use crate::offload::{self, CopyEvent, Label, Offload, RecentMap, Shape, Span, Subject, TransferRow};
use rustc_hash::FxHashMap;
use stridescope_profile::diagnostic::GpuDiagnostic;
use stridescope_profile::{Direction, OffloadApi, Profile};
use stridescope_protocol::gpu::{Activity, ActivityKind, Call, Called, Content, Hashed};
use zerocopy::{IntoBytes, TryFromBytes};

use super::activity::{get_direction, get_seconds};
use super::callers::Callers;
use super::managed::Managed;
use super::{Context, KernelNames};

/// The most calls that wait for their activity, and the most activities that wait for their call.
const MAX_OPEN_CALLS: usize = 1 << 20;
const MAX_EARLY_ACTIVITIES: usize = 1 << 14;

#[derive(Default)]
pub struct Timeline {
    model: Offload,
    managed: Managed,
    /// Downloads whose hashes may follow.
    pending_downloads: Vec<Called>,
    /// By correlation id: the calls that have one activity each, and those that have any number.
    open_calls: FxHashMap<u64, OpenCall>,
    uses: RecentMap<u64, Option<u64>>,
    early_activities: FxHashMap<u64, Vec<(ActivityKind, Activity)>>,
    /// The device of each allocation, by its start.
    devices: FxHashMap<u64, u32>,
    dropped_count: u64,
    untimed_count: u64,
    has_unhashed: bool,
}

enum OpenCall {
    Copy(TransferRow),
    Launch { stack: u64, device: u32 },
}

impl Timeline {
    pub fn add_hash(&mut self, hashed: &Hashed) {
        if let Some(called) = self.pending_downloads.iter_mut().find(|called| called.correlation == hashed.correlation)
        {
            called.content = Content::Hashed as u64;
            called.hash = hashed.hash;
        }
    }

    pub fn add_call(&mut self, call: Call, called: &Called, callers: &mut Callers, kernels: &KernelNames) {
        let is_awaited = called.content == Content::Awaited as u64;
        if !is_awaited
            || self.pending_downloads.first().is_some_and(|first| first.content != called.content)
            || self.pending_downloads.len() == MAX_EARLY_ACTIVITIES
        {
            self.flush_downloads(callers, kernels);
        }
        if is_awaited { self.pending_downloads.push(*called) } else { self.apply_call(call, called, callers, kernels) }
    }

    fn flush_downloads(&mut self, callers: &mut Callers, kernels: &KernelNames) {
        for called in std::mem::take(&mut self.pending_downloads) {
            self.apply_call(Call::ToHost, &called, callers, kernels);
        }
    }

    fn apply_call(&mut self, call: Call, called: &Called, callers: &mut Callers, kernels: &KernelNames) {
        let device = called.device as u32;
        let span = Span { start: called.address, bytes: called.bytes };
        let seconds = Some(called.nanoseconds as f64 * 1e-9);
        if self.open_calls.len() == MAX_OPEN_CALLS {
            self.flush_open_calls(callers);
        }
        match call {
            Call::Allocate | Call::AllocateManaged => {
                let label = callers.add_allocation(called).variable;
                let site = callers.intern_site(called.stack, Label::default());
                self.devices.insert(span.start, device);
                // The model knows a range by its address on the device, as one host buffer often fills several.
                self.model.map_range(Subject { device, site, label }, span, None, seconds);
            }
            Call::Free => {
                self.devices.remove(&span.start).and_then(|device| self.model.unmap_range(device, span.start, seconds));
            }
            Call::ToDevice | Call::ToHost => {
                let subject = Subject {
                    device,
                    site: callers.intern_site(called.stack, Label::default()),
                    label: callers.find_variable(span.start),
                };
                let direction = if call == Call::ToDevice { Direction::ToDevice } else { Direction::ToHost };
                let hash = (called.content == Content::Hashed as u64).then_some(called.hash);
                self.has_unhashed |= hash.is_none();
                let copy = CopyEvent {
                    start: Some(span.start),
                    bytes: Some(span.bytes),
                    hash,
                    ..CopyEvent::new(subject, direction)
                };
                self.open_calls.insert(called.correlation, OpenCall::Copy(self.model.add_copy(&copy)));
            }
            Call::Launch => {
                self.model.mark_all_devices_used();
                self.open_calls.insert(called.correlation, OpenCall::Launch { stack: called.stack, device });
            }
            Call::Prefetch => self
                .managed
                .add_prefetch(callers.find_variable(span.start), callers.intern_site(called.stack, Label::default())),
            Call::Use | Call::Ignored => {
                self.model.mark_all_devices_used();
                self.uses.replace(called.correlation, (call == Call::Use).then_some(called.stack));
            }
        }
        for (kind, activity) in self.early_activities.remove(&called.correlation).unwrap_or_default() {
            self.match_activity(kind, &activity, callers, kernels);
        }
    }

    pub fn add_activities(
        &mut self,
        dropped: u64,
        activities: &[Activity],
        callers: &mut Callers,
        kernels: &KernelNames,
        context: &mut Context,
    ) {
        self.dropped_count = self.dropped_count.saturating_add(dropped);
        for activity in activities {
            let Ok(kind) = ActivityKind::try_read_from_bytes(activity.kind.as_bytes()) else { continue };
            if activity.address != 0 {
                self.managed.add_activity(kind, activity, callers, context);
            } else if self.open_calls.contains_key(&activity.correlation)
                || self.uses.get(&activity.correlation).is_some()
            {
                self.match_activity(kind, activity, callers, kernels);
            } else {
                self.early_activities.entry(activity.correlation).or_default().push((kind, *activity));
            }
        }
        if self.early_activities.len() > MAX_EARLY_ACTIVITIES {
            self.flush_early_activities(callers, kernels);
        }
    }

    fn match_activity(
        &mut self,
        kind: ActivityKind,
        activity: &Activity,
        callers: &mut Callers,
        kernels: &KernelNames,
    ) {
        let stack = match (self.open_calls.remove(&activity.correlation), self.uses.get(&activity.correlation)) {
            (Some(OpenCall::Copy(row)), _) => {
                self.untimed_count += u64::from(get_seconds(activity).is_none());
                return self.model.add_copy_time(row, get_seconds(activity));
            }
            (Some(OpenCall::Launch { stack, .. }), _) | (None, Some(Some(stack))) => stack,
            (None, Some(None)) => return,
            (None, None) => 0,
        };
        self.untimed_count += u64::from(get_seconds(activity).is_none());
        let name = kernels.get(&activity.value).filter(|_| kind == ActivityKind::Kernel);
        let label = name.map(|name| callers.labels.intern_name(name.demangled.as_bytes())).unwrap_or_default();
        let subject = Subject { device: activity.device as u32, site: callers.intern_site(stack, label), label };
        if let Some(direction) = get_direction(kind) {
            self.has_unhashed |= direction != Direction::DeviceToDevice;
            self.model.add_copy(&CopyEvent {
                bytes: Some(activity.value),
                seconds: get_seconds(activity),
                ..CopyEvent::new(subject, direction)
            });
        } else {
            let shape = Shape { grid: Some(activity.blocks), block: Some(activity.block_threads), trip_count: None };
            self.model.add_timed_launch(subject, shape, get_seconds(activity));
            self.managed.add_kernel(activity, subject.site);
        }
    }

    fn flush_early_activities(&mut self, callers: &mut Callers, kernels: &KernelNames) {
        for (kind, activity) in std::mem::take(&mut self.early_activities).into_values().flatten() {
            self.match_activity(kind, &activity, callers, kernels);
        }
    }

    fn flush_open_calls(&mut self, callers: &mut Callers) {
        for (_, call) in self.open_calls.drain() {
            self.untimed_count += 1;
            if let OpenCall::Launch { stack, device } = call {
                self.model.add_launches(
                    Subject { device, site: callers.intern_site(stack, Label::default()), label: Label::default() },
                    1,
                );
            }
        }
    }

    /// `is_complete` is true if the process exited normally.
    pub fn flush_pending(&mut self, is_complete: bool, callers: &mut Callers, kernels: &KernelNames) {
        self.flush_downloads(callers, kernels);
        self.flush_early_activities(callers, kernels);
        self.flush_open_calls(callers);
        self.managed.attribute_pending();
        if is_complete {
            self.model.end_run();
        }
    }

    pub fn add_rows(&self, pid: u32, callers: &Callers, profile: &mut Profile) {
        let context = offload::SourceInfo {
            process: Some(pid),
            api: Some(OffloadApi::Cuda),
            is_predicted: false,
            observes_launches: true,
        };
        self.model.add_rows(&callers.labels, context, profile);
        self.managed.add_rows(pid, &callers.labels, profile);
        let diagnostics = [
            self.has_unhashed.then_some(GpuDiagnostic::CopiesNotHashed),
            (self.dropped_count > 0).then_some(GpuDiagnostic::DroppedCuptiRecords { count: self.dropped_count }),
            (self.untimed_count > 0).then_some(GpuDiagnostic::UntimedGpuCalls { count: self.untimed_count }),
        ];
        profile.add_diagnostics(diagnostics.into_iter().flatten());
    }
}
