//! Passes the addresses of one stream in one burst to the detector.

use crate::{Detector, StreamId};
use stridescope_x86::plan::Extent;

use super::block::{Block, Group};
use super::operand;
use super::word_bounds::WordBounds;
use crate::state::heap::HeapView;

/// One stream's executions in a burst.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    pub stream: StreamId,
    pub records: &'a [u64],
    pub offsets: &'a [u16],
    pub thread_pointer: u64,
    pub weight: f64,
    pub is_count_only: bool,
    pub word_bounds: &'a WordBounds,
}

impl Batch<'_> {
    #[inline]
    pub fn add_to_detector(
        &self,
        block: &Block,
        group: &Group,
        addresses: &mut Vec<u64>,
        detector: &mut Detector,
        objects: &mut HeapView,
    ) {
        let Self { stream, weight, thread_pointer, .. } = *self;
        let plan = &block.operands[group.get_first_operand()].plan;
        let records = self.offsets.iter().map(|&offset| &self.records[usize::from(offset)..]);
        addresses.clear();
        match plan.extent {
            Extent::Whole => {
                if let Some((range, last)) =
                    self.word_bounds.get_address_range(&plan.address).zip(records.clone().next_back())
                {
                    let last = operand::compute_address(&plan.address, last, thread_pointer);
                    if detector.count_in_range(stream, range, (self.offsets.len() as u64, last), objects) {
                        return;
                    }
                }
                operand::extend_with_addresses(addresses, &plan.address, self.records, self.offsets, thread_pointer)
            }
            Extent::Indexed { .. } => records.for_each(|record| {
                operand::for_each_range(plan, record, thread_pointer, |address, _| addresses.push(address))
            }),
            Extent::Repeated { .. } => {
                for record in records {
                    let first = operand::compute_address(&plan.address, record, thread_pointer);
                    detector.add_range(stream, first, operand::get_repeat_count(plan, record), weight, objects);
                }
            }
            Extent::Masked { .. } | Extent::Packed { .. } => {
                for record in records {
                    let mut active_range = None;
                    operand::for_each_range(plan, record, thread_pointer, |address, bytes| {
                        active_range.get_or_insert((address, 0)).1 += bytes
                    });
                    if let Some(active_range) = active_range {
                        detector.add_masked(
                            stream,
                            operand::compute_address(&plan.address, record, thread_pointer),
                            active_range,
                            weight,
                            objects,
                        );
                    }
                }
            }
        }
        if self.is_count_only {
            detector.count_addresses(stream, addresses, objects)
        } else {
            detector.add_addresses(stream, addresses, weight, objects)
        }
    }
}
