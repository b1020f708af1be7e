//! Replays a burst in program order, as a trace segment for the cache model and for dataflow analysis.

use crate::{ObjectId, ObjectResolver, OrderedAccess, StreamId};

use crate::dataflow::{DataflowTracker, OperandUse};
use stridescope_x86::plan::{Extent, Origin};

use super::compare::RecordedBurst;
use super::sort::{Bucket, list_in_program_order};
use super::{Blocks, ThreadAccesses, operand};
use crate::analyses::access::budget::DATAFLOW_EXECUTIONS;
use crate::state::heap::HeapView;

#[derive(Default)]
pub struct SegmentReplay {
    flow: DataflowTracker,

    ordered_accesses: Vec<OrderedAccess>,
}

impl SegmentReplay {
    pub(super) fn replay_burst(
        &mut self,
        accesses: &mut ThreadAccesses,
        RecordedBurst { buckets, records, thread_pointer, .. }: RecordedBurst,
        order: &[u16],
        blocks: &mut Blocks,
        objects: &mut HeapView,
    ) {
        self.ordered_accesses.clear();
        // Dataflow runs from the first record that needs it to the last.
        let mut flow_start = usize::MAX;
        let mut flow_end = 0;
        for bucket in buckets {
            let instance = &mut accesses.instances[bucket.instance as usize];
            let block = blocks.get(instance.block);
            instance.segment_executions += bucket.offsets.len() as u64;

            let needed_executions =
                DATAFLOW_EXECUTIONS.saturating_sub(block.flow.as_ref().map_or(0, |flow| flow.executions)) as usize;
            if needed_executions > 0 && !block.groups.is_empty() && bucket.offsets.len() > 1 {
                flow_start = flow_start.min(bucket.offsets[0].into());
                flow_end = flow_end
                    .max(usize::from(bucket.offsets[needed_executions.max(64).min(bucket.offsets.len()) - 1]) + 64);
            }
        }
        let stack = find_stack_range(accesses, buckets, records, blocks, objects);
        self.flow.start_segment();
        for (offset, bucket) in list_in_program_order(order) {
            let instance = &accesses.instances[buckets[bucket].instance as usize];
            let record = &records[offset..];
            if (flow_start.saturating_sub(64)..flow_end).contains(&offset) {
                let (operands, flow) = blocks.get_flow_mut(instance.block);
                self.flow.execute_block(instance.block, flow, |index| {
                    let plan = &operands[index].plan;
                    let address = operand::compute_address(&plan.address, record, 0);
                    Some(OperandUse {
                        address,
                        bytes: plan.bytes,
                        loads: plan.loads,
                        stores: plan.stores,
                        is_indexed: matches!(plan.extent, Extent::Indexed { .. }),
                        is_variable: plan.address.origin == Origin::Stack
                            || plan.address.index.is_none() && stack.contains(&address),
                    })
                });
            }
            let block = blocks.get(instance.block);
            for (stream, group) in (instance.first_stream..).map(StreamId).zip(&block.groups) {
                let first = &block.operands[group.get_first_operand()].plan;
                if first.is_frame_relative
                    && stack.contains(&operand::compute_address(&first.address, record, thread_pointer))
                {
                    continue;
                }
                for (member, (index, ..)) in (0..).zip(group.list_members(block)) {
                    let push_access =
                        |address, bytes| self.ordered_accesses.push(OrderedAccess { stream, member, bytes, address });
                    operand::for_each_range(&block.operands[index].plan, record, thread_pointer, push_access);
                }
            }
        }
        self.flow
            .finish_segment()
            .for_each(|(block, operand, bytes)| blocks.get_flow_mut(block).1.set_element_bytes(operand, bytes));
        accesses.detector.observe_segment(&self.ordered_accesses, objects);
    }
}

/// The address range of the burst's stack, if any local variable is accessed through a general register.
fn find_stack_range(
    accesses: &ThreadAccesses,
    buckets: &[Bucket],
    records: &[u64],
    blocks: &Blocks,
    objects: &mut HeapView,
) -> std::ops::Range<u64> {
    let first_addresses = buckets.iter().flat_map(|bucket| {
        let block = blocks.get(accesses.instances[bucket.instance as usize].block);
        let record = &records[usize::from(bucket.offsets[0])..];
        block.groups.iter().map(move |group| {
            operand::compute_address(&block.operands[group.get_first_operand()].plan.address, record, 0)
        })
    });
    first_addresses
        .map(|address| objects.find_object(address))
        .find(|(object, _)| *object == ObjectId::STACK)
        .map_or(0..0, |(_, range)| range)
}
