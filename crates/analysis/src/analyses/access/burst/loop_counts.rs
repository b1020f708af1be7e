//! One thread's iterations, entries and flops, for each loop and region.

use rustc_hash::FxHashMap;
use stridescope_profile::{LoopActivity, LoopTotals};
use stridescope_protocol::message::{Burst, Snapshot};
use stridescope_protocol::region::RegionTag;
use stridescope_symbols::SiteId;
use stridescope_x86::flops::Flops;
use stridescope_x86::plan::RecordHeader;

use super::block::Blocks;
use super::loop_work::LoopPart;
use super::sort::Bucket;
use super::{Instance, ThreadAccesses};
use crate::loops::{LoopId, LoopTable, TripCount};
use crate::state::SharedState;

/// The relative variance of a loop's trip counts that is assumed while there are few samples.
const PRIOR_TRIP_VARIANCE: f64 = 0.1;

#[derive(Default)]
pub struct LoopCounts {
    trips: FxHashMap<(LoopId, RegionTag), TripSamples>,

    counters: Vec<Counter>,
    indices: FxHashMap<(LoopId, RegionTag), u32>,
    /// The counters that the current burst has instructions of.
    active: Vec<u32>,
    /// The instance that ended the last burst with a choice, which the next burst's first record resolves.
    unresolved: Option<u32>,
}

#[derive(Default)]
struct Counter {
    id: LoopId,
    /// The first loop that its function was seen to be called from.
    enclosing: LoopId,
    region: RegionTag,
    is_worksharing: bool,
    /// Whether the thread has run it alone, or as the first of a team.
    has_led_team: bool,
    instructions: f64,
    flops: f64,
    iterations: f64,
    entries: f64,
    entry_variance: f64,
    iteration_variance: f64,
    /// The work at each vector width.
    widths: Vec<(u32, f64)>,
    /// Of the current burst. Only the instructions are not scaled.
    burst_instructions: u64,
    burst_entries: f64,
    burst_iterations: f64,
}

/// The trip counts that snapshots showed. They are sampled in proportion to iterations.
#[derive(Default)]
struct TripSamples {
    whole_count: f64,
    /// Of the reciprocals of whole trip counts.
    sum: f64,
    squares: f64,
    remaining_count: f64,
    remaining_sum: f64,
    max_remaining: f64,
}

impl TripSamples {
    /// The entries for each iteration, and the relative variance of that.
    fn estimate_entry_rate(&self) -> Option<(f64, f64)> {
        if self.whole_count > 0.0 && self.whole_count >= self.remaining_count {
            let mean = self.sum / self.whole_count;
            let variance = (self.squares / self.whole_count / (mean * mean) - 1.0).max(0.0);
            return Some((mean, (variance + PRIOR_TRIP_VARIANCE / self.whole_count) / self.whole_count));
        }
        // The remaining iterations are uniform up to the trip count. Their maximum is precise if that is constant.
        let count = Some(self.remaining_count).filter(|&count| count > 0.0)?;
        let trip_count = (2.0 * self.remaining_sum / count).min(self.max_remaining * (count + 1.0) / count) + 1.0;
        Some((trip_count.recip(), 1.0 / (3.0 * count)))
    }
}

impl LoopCounts {
    pub fn intern_counter(&mut self, id: LoopId, enclosing: LoopId, region: RegionTag, loops: &LoopTable) -> u32 {
        *self.indices.entry((id, region)).or_insert_with(|| {
            let node = loops.get_node(id);
            let enclosing = node.map(|node| node.parent).unwrap_or_default().or(enclosing);
            let is_worksharing = node.is_some_and(|node| node.is_worksharing);
            self.counters.push(Counter { id, enclosing, region, is_worksharing, ..Counter::default() });
            self.counters.len() as u32 - 1
        })
    }

    pub fn get_loop(&self, counter: u32) -> LoopId {
        self.counters[counter as usize].id
    }

    /// The thread was at `site`.
    pub fn add_snapshot(&mut self, site: SiteId, snapshot: &Snapshot, region: RegionTag, shared: &mut SharedState) {
        let site = shared.symbolizer.get_site(site);
        let Some((module, pc)) = site.module.zip(site.pc) else { return };
        for (id, count) in shared.loops.find_function(module, pc, &mut shared.symbolizer).read_trip_counts(pc, snapshot)
        {
            let samples = self.trips.entry((id, region)).or_default();
            match count {
                TripCount::Whole(count) => {
                    samples.whole_count += 1.0;
                    samples.sum += count.recip();
                    samples.squares += count.powi(-2);
                }
                TripCount::Remaining(count) => {
                    samples.remaining_count += 1.0;
                    samples.remaining_sum += count;
                    samples.max_remaining = samples.max_remaining.max(count);
                }
            }
        }
    }

    /// The entries and their variance: from those that bursts saw, or from trip counts if that is more precise.
    fn estimate_entries(&self, counter: &Counter) -> Option<(f64, f64)> {
        if counter.is_worksharing && !counter.has_led_team {
            return Some((0.0, 0.0));
        }
        let observed =
            (counter.entries > 0.0).then(|| (counter.entries, counter.entry_variance / counter.entries.powi(2)));
        let rate = self.trips.get(&(counter.id, counter.region)).and_then(TripSamples::estimate_entry_rate);
        let derived = rate.map(|(rate, variance)| ((rate * counter.iterations).max(1.0), variance));
        let (entries, variance) =
            observed.into_iter().chain(derived).min_by(|left, right| left.1.total_cmp(&right.1))?;
        Some((entries, variance * entries * entries))
    }

    fn add_part(&mut self, index: u32, part: &LoopPart, executions: usize, weight: f64, is_team_leader: bool) {
        let counter = &mut self.counters[index as usize];
        if counter.burst_instructions == 0 {
            self.active.push(index);
        }
        counter.burst_instructions += executions as u64 * u64::from(part.instructions);
        let executions = executions as f64 * weight;
        counter.flops += executions * f64::from(part.flops);
        counter.burst_iterations += executions * f64::from(part.iterations);
        counter.has_led_team |= is_team_leader;
        if is_team_leader || !counter.is_worksharing {
            counter.burst_entries += executions * f64::from(part.entries);
        }
        if let Some(width) = part.vector_width {
            let work = executions * f64::from(if part.flops > 0 { part.flops } else { width });
            match counter.widths.iter_mut().find(|(known, _)| *known == width) {
                Some((_, total)) => *total += work,
                None => counter.widths.push((width, work)),
            }
        }
    }
}

impl ThreadAccesses {
    /// Returns the scaled instructions of each loop.
    pub(super) fn count_loops(
        &mut self,
        burst: &Burst,
        records: &[u64],
        buckets: &[Bucket],
        weight: f64,
        blocks: &Blocks,
    ) -> Vec<(LoopId, f64)> {
        let counts = &mut self.loop_counts;
        let is_team_leader = burst.thread_index <= 1;
        let list_parts = |instance: u32| {
            let Instance { block, loop_counters, .. } = &self.instances[instance as usize];
            blocks.get(*block).loop_parts.iter().zip(loop_counters)
        };
        let get_start =
            |offset: usize| records.get(offset).and_then(|&word| blocks.get_start(RecordHeader(word).get_block()));
        for (part, &counter) in
            counts.unresolved.take().filter(|_| burst.is_continuation != 0).into_iter().flat_map(list_parts)
        {
            if part.successor.is_some() && part.successor == get_start(0) {
                counts.add_part(counter, part, 1, weight, is_team_leader);
            }
        }
        for bucket in buckets {
            let word_count = usize::from(blocks.get(self.instances[bucket.instance as usize].block).word_count);
            for (part, &counter) in list_parts(bucket.instance) {
                let mut executions = bucket.offsets.len();
                if part.successor.is_some() {
                    let next_offsets = bucket.offsets.iter().map(|&offset| usize::from(offset) + word_count);
                    if next_offsets.clone().next_back() == Some(records.len()) {
                        counts.unresolved = Some(bucket.instance);
                    }
                    executions = next_offsets.filter(|&offset| get_start(offset) == part.successor).count();
                }
                counts.add_part(counter, part, executions, weight, is_team_leader);
            }
        }
        let mut by_loop = Vec::new();
        for index in counts.active.drain(..) {
            let counter = &mut counts.counters[index as usize];
            let instructions = std::mem::take(&mut counter.burst_instructions) as f64 * weight;
            let entries = std::mem::take(&mut counter.burst_entries);
            counter.instructions += instructions;
            counter.entries += entries;
            let iterations = std::mem::take(&mut counter.burst_iterations);
            counter.iterations += iterations;
            // The number of entries or iterations that a burst sees is uncertain by about one.
            counter.iteration_variance += iterations.abs().min(weight) * weight;
            counter.entry_variance += entries.min(weight) * weight;
            by_loop.extend((instructions > 0.0).then_some((counter.id, instructions)));
        }
        by_loop
    }

    /// `accessed` has the accesses and bytes of each counter.
    pub fn build_loop_rows(
        &self,
        accessed: &FxHashMap<u32, (u64, u64)>,
        blocks: &Blocks,
        loops: &LoopTable,
        is_sampled: bool,
    ) -> Vec<(LoopActivity, RegionTag)> {
        let mut inactive_flops = FxHashMap::<u32, f64>::default();
        for instance in self.instances.iter().filter(|instance| !instance.masks.is_empty()) {
            let block = blocks.get(instance.block);
            let instructions: Vec<_> = blocks.decode_instructions(instance.block).1.collect();
            let hottest = block.loop_parts.iter().zip(&instance.loop_counters).max_by_key(|(part, _)| part.flops);
            for (&(index, _), mask) in block.masked.iter().zip(&instance.masks) {
                let Some((flops, (_, &counter))) = Flops::from_instruction(&instructions[index]).zip(hottest) else {
                    continue;
                };
                let inactive_lanes = instance.weighted_executions * f64::from(flops.lane_count) - mask.active;
                *inactive_flops.entry(counter).or_default() += inactive_lanes * f64::from(flops.count_per_lane());
            }
        }
        let build_row = |(index, counter): (u32, &Counter)| {
            let node = loops.get_node(counter.id)?;
            let (accesses, l1_bytes) = accessed.get(&index).copied().unwrap_or_default();
            let round = |count: f64| count.round() as u64;
            let entries =
                if is_sampled { self.loop_counts.estimate_entries(counter) } else { Some((counter.entries, 0.0)) };
            let totals = LoopTotals {
                entries: entries.map(|(count, _)| round(count)).filter(|_| node.has_known_entries),
                // A burst may see no start of a long iteration.
                iterations: Some(round(counter.iterations))
                    .filter(|&count| node.has_known_iterations && (count > 0 || !is_sampled)),
                iteration_variance: if is_sampled { counter.iteration_variance } else { 0.0 },
                flops: Some(round(counter.flops - inactive_flops.get(&index).unwrap_or(&0.0))),
                accesses: Some(accesses),
                l1_bytes: Some(l1_bytes),
                instructions: Some(round(counter.instructions)),
                vector_width: counter
                    .widths
                    .iter()
                    .max_by(|left, right| left.1.total_cmp(&right.1))
                    .map(|&(width, _)| width),
                entry_variance: entries.map_or(0.0, |(_, variance)| variance),
                ..LoopTotals::default()
            };
            let row = LoopActivity::new(
                node.source_loop.clone(),
                loops.get_loop(counter.enclosing),
                Default::default(),
                totals,
            );
            (counter.instructions > 0.0 || counter.entries > 0.0).then_some((row, counter.region))
        };
        (0..).zip(&self.loop_counts.counters).filter_map(build_row).collect()
    }
}
