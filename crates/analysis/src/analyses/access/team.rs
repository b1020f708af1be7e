//! The analyses that compare a process's threads: sharing, array partitions and coherence.

use crate::ObjectId;
use crate::coherence::{Coherence, Event, Model};
use crate::partitions::Partitions;
use crate::sharing::SharingDetector;
use rustc_hash::FxHashMap;
use stridescope_profile::{Fault, Object, Profile, Sharing};
use stridescope_protocol::region::RegionTag;
use stridescope_symbols::SiteId;

use crate::state::Process;
use crate::state::SharedState;
use crate::state::heap::{ObjectSize, THREAD_LOCAL};

#[derive(Default)]
pub struct Team {
    pub sharing: SharingDetector,
    pub partitions: Partitions,
    pub coherence: Option<Coherence>,
    pub coherence_counts: FxHashMap<CoherenceKey, u64>,
    /// By the sharing detector's site number.
    accessor_sites: Vec<(SiteId, RegionTag)>,
    accessor_numbers: FxHashMap<(SiteId, RegionTag), u32>,
}

#[derive(PartialEq, Eq, Hash)]
pub struct CoherenceKey {
    pub site: SiteId,
    pub event: Event,
    pub object: ObjectId,
    pub thread: u32,
    pub region: RegionTag,
}

/// Such an object has no single size or base address.
fn is_per_thread(object: ObjectId) -> bool {
    object == ObjectId::STACK || object == THREAD_LOCAL
}

impl Team {
    pub fn new(model: Option<Model>) -> Self {
        Self { coherence: model.map(Coherence::new), ..Self::default() }
    }

    pub fn intern_accessor(&mut self, site: SiteId, region: RegionTag) -> u32 {
        *self.accessor_numbers.entry((site, region)).or_insert_with(|| {
            self.accessor_sites.push((site, region));
            self.accessor_sites.len() as u32 - 1
        })
    }

    pub fn add_rows(&self, process: &Process, shared: &mut SharedState, profile: &mut Profile) {
        let SharedState { symbolizer, object_table, .. } = shared;
        for result in self.sharing.clone().into_results() {
            let (site, region) = self.accessor_sites[result.site as usize];
            let wrapper_call = symbolizer.find_atomic_wrapper_call(site);
            let accessor = result.accessor;
            let bytes = accessor.first_offset..accessor.last_offset.saturating_add(1);
            let field = object_table.name_bytes(symbolizer, site, result.object, bytes);
            let site = symbolizer.get_site(site);
            let object = object_table.get_object(result.object);
            let offset = |offset| (object.is_some() && !is_per_thread(result.object)).then_some(offset);
            profile.sharing.push(Sharing {
                location: site.location.clone(),
                context: process.build_context(Some(result.thread), region),
                pc: site.pc,
                kind: result.kind,
                threads: accessor.threads,
                group: object_table.get_object(accessor.group),
                score: result.score.round() as u64,
                fraction: result.fraction.min(1.0),
                is_writer: accessor.is_writer,
                first_offset: offset(accessor.first_offset),
                last_offset: offset(accessor.last_offset),
                object,
                field,
                wrapper_call,
            });
        }
        let partitions = self.partitions.find_partitions();
        let globals = partitions.iter().filter(|(object, _)| !process.object_sizes.contains_key(object));
        let globals = globals
            .map(|(&object, partition)| (object, ObjectSize { allocations: 1, bytes: 0, peak_bytes: partition.bytes }));
        for (object, size) in process.object_sizes.iter().map(|(&object, &size)| (object, size)).chain(globals) {
            let Some(data_object) = object_table.get_object(object).filter(|_| !is_per_thread(object)) else {
                continue;
            };
            let partition = partitions.get(&object);
            profile.objects.push(Object {
                process: Some(process.pid),
                allocations: size.allocations,
                peak_bytes: size.peak_bytes,
                partitioned_at: partition.map(|partition| symbolizer.get_site(SiteId(partition.site)).location.clone()),
                partitions: partition.map(|partition| partition.threads),
                ..Object::new(data_object)
            });
        }
        for (key, &count) in &self.coherence_counts {
            let site = symbolizer.get_site(key.site);
            profile.faults.push(Fault {
                location: site.location.clone(),
                context: process.build_context(Some(key.thread), key.region),
                pc: site.pc,
                kind: key.event.get_name().into(),
                object: object_table.get_object(key.object),
                count,
                is_exact: true,
                ..Fault::default()
            });
        }
    }
}
