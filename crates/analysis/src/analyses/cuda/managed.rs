//! The faults and migrations of managed memory.
//!
//! Their records identify no call. A migration to a device is attributed to the kernel that was running, and one to the
//! host to the last host fault in that array. A prefetch is attributed to the array's last prefetch call.

use crate::offload::{self, CopyEvent, Label, Labels, Offload, Site, Subject};
use rustc_hash::FxHashMap;
use stridescope_profile::{DataObject, ExecutionContext, Fault, Location, OffloadApi, Profile};
use stridescope_protocol::gpu::{Activity, ActivityKind};

use super::Context;
use super::activity::{get_direction, get_seconds};
use super::callers::Callers;

/// Records arrive unordered, so they are sorted in batches of this length.
const BATCH_LENGTH: usize = 1 << 18;

#[derive(Default)]
pub struct Managed {
    model: Offload,
    pending: Vec<PendingActivity>,
    /// The start, end and line of recent kernels.
    kernels: Vec<(u64, u64, Site)>,
    /// By variable.
    host_lines: FxHashMap<Label, Site>,
    prefetches: FxHashMap<Label, Site>,
    /// By site, object and whether they are host faults.
    faults: FxHashMap<(Site, Option<DataObject>, bool), u64>,
}

struct PendingActivity {
    kind: ActivityKind,
    activity: Activity,
    variable: Label,
    object: Option<DataObject>,
    /// `None` if it must be inferred from the surrounding activities.
    site: Option<Site>,
}

impl Managed {
    pub fn add_prefetch(&mut self, variable: Label, site: Site) {
        self.prefetches.insert(variable, site);
    }

    pub fn add_kernel(&mut self, activity: &Activity, site: Site) {
        if self.kernels.len() == 2 * BATCH_LENGTH {
            self.attribute_pending();
            self.kernels.drain(..BATCH_LENGTH);
        }
        self.kernels.push((activity.start, activity.end, site));
    }

    pub fn add_activity(
        &mut self,
        kind: ActivityKind,
        activity: &Activity,
        callers: &mut Callers,
        context: &mut Context,
    ) {
        let (variable, object) = callers
            .find_allocation(activity.address)
            .map(|found| (found.variable, found.object.clone()))
            .unwrap_or_default();
        let site = match kind {
            ActivityKind::HostFault => {
                let address = context.layout.get_original_address(activity.value);
                let module = context.layout.find_module(context.symbolizer, address);
                let site = module
                    .map(|module| context.symbolizer.resolve_site(module.id, address.wrapping_sub(module.bias)))
                    .unwrap_or_default();
                Some(callers.labels.intern_location(Location::clone(&context.symbolizer.get_site(site).location)))
            }
            _ if activity.is_prefetch != 0 => Some(self.prefetches.get(&variable).copied().unwrap_or_default()),
            _ => None,
        };
        self.pending.push(PendingActivity { kind, activity: *activity, variable, object, site });
        if self.pending.len() == BATCH_LENGTH {
            self.attribute_pending();
        }
    }

    pub fn attribute_pending(&mut self) {
        self.kernels.sort_by_key(|&(start, ..)| start);
        self.pending.sort_by_key(|event| event.activity.start);
        for PendingActivity { kind, activity, variable, object, site } in self.pending.drain(..) {
            let site = site.or_else(|| match kind {
                ActivityKind::ToHost => self.host_lines.get(&variable).copied(),
                _ => {
                    let started_kernels =
                        &self.kernels[..self.kernels.partition_point(|&(start, ..)| start <= activity.start)];
                    started_kernels
                        .iter()
                        .rev()
                        .take(64)
                        .find(|&&(_, end, _)| activity.start <= end)
                        .map(|&(.., site)| site)
                }
            });
            let site = site.unwrap_or_default();
            if let Some(direction) = get_direction(kind) {
                let copy = CopyEvent::new(Subject { device: activity.device as u32, site, label: variable }, direction);
                self.model.add_copy(&CopyEvent {
                    start: Some(activity.address),
                    bytes: Some(activity.value),
                    seconds: get_seconds(&activity),
                    ..copy
                });
            } else {
                let is_host_fault = kind == ActivityKind::HostFault;
                self.host_lines.extend(is_host_fault.then_some((variable, site)));
                let count = self.faults.entry((site, object, is_host_fault)).or_default();
                *count = count.saturating_add(if is_host_fault { 1 } else { activity.value });
            }
        }
    }

    pub fn add_rows(&self, pid: u32, labels: &Labels, profile: &mut Profile) {
        let context = offload::SourceInfo {
            process: Some(pid),
            api: Some(OffloadApi::Managed),
            is_predicted: false,
            observes_launches: false,
        };
        self.model.add_rows(labels, context, profile);
        profile.faults.extend(self.faults.iter().map(|(&(site, ref object, is_host_fault), &count)| Fault {
            location: labels.get_location(site).clone(),
            context: ExecutionContext { process: Some(pid), thread: None, region: labels.get_region(site).cloned() },
            kind: if is_host_fault { Fault::MANAGED_HOST } else { Fault::MANAGED_DEVICE }.into(),
            object: object.clone(),
            count,
            is_exact: true,
            ..Fault::default()
        }));
    }
}
