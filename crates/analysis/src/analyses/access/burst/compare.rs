//! Passes a burst to the analyses that compare threads.

use crate::sharing::Sample;
use crate::{ObjectId, ObjectResolver};
use stridescope_protocol::message::{BARRIER_BITS, Burst};
use stridescope_protocol::ring::CorruptData;
use stridescope_symbols::{SiteId, Symbolizer};
use stridescope_x86::plan::{Extent, Origin};

use super::block::{BlockOperand, Blocks};
use super::sort::Bucket;
use super::{Instance, ThreadAccesses, operand};
use crate::analyses::access::team::{CoherenceKey, Team};
use crate::state::heap::{ANONYMOUS_DATA, HeapView};

/// A cache line with significant sharing appears in a stream's first few hundred addresses.
const MAX_SAMPLED_EXECUTIONS: usize = 384;

/// An exact run compares the start of one epoch in this many, and of each of the first few.
const EPOCHS_PER_SAMPLE: u64 = 8;
const MAX_SYNCHRONIZED_WORDS: usize = 8 << 10;

/// A longer `rep` range that no object contains has a corrupt count. The model would need memory for each granule.
const MAX_UNTRACKED_GRANULES: u64 = 1 << 22;

/// A burst's records in the ring, and its thread.
#[derive(Clone, Copy)]
pub struct RecordedBurst<'a> {
    pub burst: &'a Burst,
    pub records: &'a [u64],
    pub buckets: &'a [Bucket<'a>],
    pub thread: u32,
    pub thread_pointer: u64,
}

/// Whether an exact run treats a burst that follows `words` of `epoch` as synchronized. All threads select the same
/// epochs.
pub fn is_synchronized_sample(epoch: u64, words: usize) -> bool {
    // System calls of an OpenMP runtime can split an epoch's start into several bursts.
    if words > MAX_SYNCHRONIZED_WORDS {
        return false;
    }
    epoch >> BARRIER_BITS < 8 && epoch % (1 << BARRIER_BITS) < 4
        || (epoch ^ epoch >> BARRIER_BITS).wrapping_mul(0x9e37_79b9_7f4a_7c15) < u64::MAX / EPOCHS_PER_SAMPLE
}

/// The site that `operand` is attributed to. `None` in an OpenMP runtime, whose locks and counters the user cannot
/// change.
fn find_attributed_site(operand: &BlockOperand, instance: &Instance, symbolizer: &Symbolizer) -> Option<SiteId> {
    let is_runtime =
        symbolizer.get_site(operand.site).module.is_some_and(|module| symbolizer.get_module(module).runtime.is_some());
    (!is_runtime && operand.plan.address.origin == Origin::Zero)
        .then(|| symbolizer.get_attributed_site(operand.site, instance.caller))
}

impl ThreadAccesses {
    /// `weight` is how many executions each recorded one represents.
    pub(super) fn compare_threads(
        &self,
        recorded: RecordedBurst,
        (is_synchronized, weight): (bool, f64),
        blocks: &Blocks,
        objects: &mut HeapView,
        team: &mut Team,
    ) {
        let RecordedBurst { burst, records, buckets, thread, thread_pointer } = recorded;
        let sample = Sample { epoch: burst.epoch, is_synchronized, thread };
        let symbolizer = objects.symbolizer;
        let mut addresses = Vec::new();
        for bucket in buckets {
            let instance = &self.instances[bucket.instance as usize];
            let block = blocks.get(instance.block);
            let executions = bucket.offsets.len();
            let offsets = &bucket.offsets[..executions.min(MAX_SAMPLED_EXECUTIONS)];
            for operand in block.list_fixed_operands() {
                let Some(site) = find_attributed_site(operand, instance, symbolizer) else { continue };
                let address = operand.plan.address.displacement;
                let counts = (offsets.len() as u32, weight * executions as f64 / offsets.len() as f64);
                let allocation = objects.find_allocation(address);
                for op in operand.list_ops().filter(|_| allocation.object != ANONYMOUS_DATA) {
                    let accessor = team.intern_accessor(site, self.region);
                    team.sharing.add_fixed_address(
                        sample,
                        (accessor, op, operand.plan.bytes),
                        address,
                        counts,
                        allocation.clone(),
                    );
                }
            }
            for group in &block.groups {
                let first = &block.operands[group.get_first_operand()];
                let Some(first_site) = find_attributed_site(first, instance, symbolizer) else { continue };
                addresses.clear();
                for &offset in offsets {
                    operand::for_each_range(&first.plan, &records[offset.into()..], thread_pointer, |address, _| {
                        addresses.push(address)
                    });
                }
                let Some(allocation) = addresses.first().map(|&address| objects.find_allocation(address)) else {
                    continue;
                };
                if first.plan.is_frame_relative && allocation.object == ObjectId::STACK {
                    continue;
                }
                team.partitions.add_sample(first_site.0, burst.thread_index as u32, &allocation, &addresses);
                let accesses = weight * (addresses.len() * executions) as f64 / offsets.len() as f64;
                // A mask may exclude any of a vector's bytes, so only the first element counts as used.
                let is_masked = matches!(first.plan.extent, Extent::Masked { .. } | Extent::Packed { .. });
                for (index, op, member_offset) in group.list_members(block) {
                    let operand = &block.operands[index];
                    let access = (
                        team.intern_accessor(
                            symbolizer.get_attributed_site(operand.site, instance.caller),
                            self.region,
                        ),
                        op,
                        if is_masked { operand.get_nominal_element_bytes() } else { operand.plan.bytes },
                    );
                    let addresses = addresses.iter().map(|address| address.wrapping_add_signed(member_offset.into()));
                    let find_allocation = |address| {
                        if allocation.range.contains(&address) {
                            allocation.clone()
                        } else {
                            objects.find_allocation(address)
                        }
                    };
                    team.sharing.add_addresses(sample, access, addresses, accesses, find_allocation);
                }
            }
        }
        team.sharing.close_old_epochs();
    }

    /// Runs every access through the coherence model, in program order.
    pub(super) fn model_coherence(
        &self,
        RecordedBurst { burst, records, buckets, thread, thread_pointer }: RecordedBurst,
        order: &[u16],
        blocks: &Blocks,
        objects: &mut HeapView,
        team: &mut Team,
    ) -> Result<(), CorruptData> {
        let Some(coherence) = &mut team.coherence else { return Ok(()) };
        let symbolizer = objects.symbolizer;
        for (offset, bucket) in super::sort::list_in_program_order(order) {
            let instance = &self.instances[buckets[bucket].instance as usize];
            let record = &records[offset..];
            for operand in &blocks.get(instance.block).operands {
                let Some(site) = find_attributed_site(operand, instance, symbolizer) else { continue };
                let plan = &operand.plan;
                let repeated_range = matches!(plan.extent, Extent::Repeated { .. }).then(|| {
                    let bytes = operand::get_repeat_count(plan, record) * u64::from(plan.bytes);
                    (operand::compute_address(&plan.address, record, thread_pointer), bytes)
                });
                if let Some((address, bytes)) = repeated_range
                    && coherence.count_granules(bytes) > MAX_UNTRACKED_GRANULES
                    && !is_inside_object(address, bytes, objects)
                {
                    return Err(CorruptData);
                }
                for op in operand.list_ops() {
                    let mut add_access = |address: u64, bytes: u64| {
                        let addresses = address..address.saturating_add(bytes);
                        coherence.add_access(thread, burst.epoch, op, addresses, |event, address| {
                            let object = objects.find_object(address).0;
                            let key = CoherenceKey { site, event, object, thread, region: self.region };
                            *team.coherence_counts.entry(key).or_default() += 1;
                        });
                    };
                    match repeated_range {
                        Some((address, bytes)) => add_access(address, bytes),
                        None => operand::for_each_range(plan, record, thread_pointer, |address, bytes| {
                            add_access(address, bytes.into())
                        }),
                    }
                }
            }
        }
        Ok(())
    }
}

fn is_inside_object(address: u64, bytes: u64, objects: &mut HeapView) -> bool {
    let (object, range) = objects.find_object(address);
    object != ObjectId::UNKNOWN && bytes <= range.end.saturating_sub(address)
}
