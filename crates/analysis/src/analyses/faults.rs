//! Attributes each sampled page fault or overflow to a line, object and thread, and adds the unsampled remainder.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use stridescope_profile::{EventSample, Fault, Location, Profile};
use stridescope_protocol::region::RegionTag;
use stridescope_protocol::ring::CorruptData;
use stridescope_symbols::{ContextMap, SiteId, StackBuilder};

use super::Analysis;
use crate::event::{Cause, Event, PerfSample};
use crate::run::{FaultTotals, RunStatus};
use crate::state::unwind::unwind_sample;
use crate::state::{Process, SharedState};
use crate::{ObjectId, ObjectResolver};

/// By process number.
#[derive(Default)]
pub struct FaultAnalysis(FxHashMap<u32, Faults>);

/// One process's faults.
#[derive(Default)]
struct Faults {
    /// They are resolved when the heap reaches their timestamp.
    pending: VecDeque<PerfSample>,
    counts: ContextMap<Key, u64>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    site: SiteId,
    object: ObjectId,
    tid: u32,
    cause: Cause,
    region: RegionTag,
}

impl Analysis for FaultAnalysis {
    fn add_event(&mut self, event: &Event, process: &Process, _: &mut SharedState) -> Result<(), CorruptData> {
        if let Event::PerfSample(sample) = event {
            self.0.entry(process.number).or_default().pending.push_back(sample.clone());
        }
        Ok(())
    }

    fn resolve_addresses(&mut self, process: &Process, shared: &mut SharedState) {
        if let Some(faults) = self.0.get_mut(&process.number) {
            faults.resolve_samples(process, shared);
        }
    }

    fn add_process_rows(&mut self, process: &Process, shared: &mut SharedState, profile: &mut Profile) {
        self.0.get(&process.number).inspect(|faults| faults.add_rows(process, shared, profile));
    }

    fn remove_process(&mut self, process: &Process) {
        self.0.remove(&process.number);
    }

    fn complete_profile(&self, status: &RunStatus, shared: &SharedState, profile: &mut Profile) {
        let exit = status.exit.filter(|_| shared.settings.covers_whole_run());
        add_remainders(profile, status.fault_totals.as_ref(), status.unattributed_faults, exit.map(|exit| exit.faults));
        let unsampled = shared.settings.counters.sampled.iter().zip(&status.unsampled_events);
        for (event, &count) in unsampled.filter(|&(_, &count)| count > 0 && exit.is_some()) {
            profile.samples.push(EventSample { event: event.clone(), count, ..EventSample::default() });
        }
    }
}

impl Faults {
    /// Counts the pending samples from before the next heap change.
    fn resolve_samples(&mut self, process: &Process, shared: &mut SharedState) {
        let nanoseconds = process.get_next_change_time();
        while self.pending.front().is_some_and(|sample| sample.nanoseconds < nanoseconds)
            && let Some(sample) = self.pending.pop_front()
        {
            let stack = (!process.layout.is_agent_memory(sample.address))
                .then(|| unwind_sample(&sample, process, shared))
                .flatten();
            let Some(&[site, ref calls @ ..]) = stack.as_deref() else { continue };
            let object = match sample.cause {
                Cause::Overflow(_) => ObjectId::UNKNOWN,
                _ => process.view_heap(shared).find_object(sample.address).0,
            };
            let key = Key { site, object, tid: sample.tid, cause: sample.cause, region: RegionTag(sample.region) };
            // The `samples` table has no callers.
            let call_count = if matches!(sample.cause, Cause::Overflow(_)) { calls.len().min(1) } else { calls.len() };
            *self.counts.get_or_default(key, &calls[..call_count], &mut shared.symbolizer.call_tree) += sample.weight;
        }
    }

    fn add_rows(&self, process: &Process, shared: &SharedState, profile: &mut Profile) {
        let symbolizer = &shared.symbolizer;
        let mut stacks = StackBuilder::default();
        for (key, path, &count) in self.counts.iter() {
            let leaf = key.site;
            let calls = symbolizer.call_tree.list_calls(path);
            let attributed = symbolizer.get_attributed_site(leaf, calls.clone().next().unwrap_or(SiteId::UNKNOWN));
            let row = Fault {
                location: symbolizer.get_site(attributed).location.clone(),
                context: process.build_context(process.thread_numbers.get(&key.tid).copied(), key.region),
                pc: symbolizer.get_site(attributed).pc,
                via: (attributed != leaf).then(|| symbolizer.get_library_function(leaf)),
                callers: stacks.build_callers(std::iter::once(leaf).chain(calls), attributed, symbolizer),
                kind: if key.cause == Cause::MajorFault { Fault::MAJOR } else { Fault::MINOR }.into(),
                object: shared.object_table.get_object(key.object),
                count,
                is_exact: false,
            };
            match key.cause {
                Cause::Overflow(index) => {
                    let Some(event) = shared.settings.counters.sampled.get(index) else { continue };
                    let Fault { location, context, pc, via, .. } = row;
                    profile.samples.push(EventSample { location, context, pc, via, event: event.clone(), count });
                }
                _ => profile.faults.push(row),
            }
        }
    }
}

/// Adds the faults that have no line. `unattributed` were sampled, and `all` is what `getrusage` counted.
fn add_remainders(profile: &mut Profile, totals: Option<&FaultTotals>, unattributed: [u64; 2], all: Option<[u64; 2]>) {
    let is_exact = totals.is_some_and(|totals| totals.is_exact && totals.counted == totals.sampled);
    let measured = profile.faults.iter_mut().filter(|row| [Fault::MINOR, Fault::MAJOR].contains(&&*row.kind));
    measured.for_each(|row| row.is_exact = is_exact);
    let kernel = Arc::new(Location { module: Some("[kernel]".into()), ..Location::default() });
    for (index, kind) in [Fault::MINOR, Fault::MAJOR].into_iter().enumerate() {
        let remainders = match (totals, all) {
            (Some(totals), Some(all)) => [
                unattributed[index] + totals.counted[index].saturating_sub(totals.sampled[index]),
                all[index].saturating_sub(totals.counted[index]),
            ],
            (None, Some(all)) => [all[index], 0],
            (_, None) => [unattributed[index], 0],
        };
        for (location, count) in
            [Arc::default(), kernel.clone()].into_iter().zip(remainders).filter(|&(_, count)| count > 0)
        {
            profile.faults.push(Fault {
                location,
                kind: kind.into(),
                count,
                is_exact: is_exact || totals.is_none(),
                ..Fault::default()
            });
        }
    }
}
