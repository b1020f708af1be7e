//! The addresses of a memory operand, from the registers in a record.

use stridescope_x86::plan::{Address, Extent, Operand, Origin, RecordHeader};
use zerocopy::IntoBytes;

/// How much of a `rep` instruction's range a trace segment includes.
const MAX_REPEATED_RANGE_BYTES: u64 = 1024;

/// For a stack slot, only the low 32 bits are valid.
#[inline]
pub fn compute_address(address: &Address, record: &[u64], thread_pointer: u64) -> u64 {
    let word = |word: Option<u8>| word.map_or(0, |word| record[usize::from(word)]);
    let sum = word(address.base)
        .wrapping_add(word(address.index).wrapping_mul(address.scale.into()))
        .wrapping_add(address.displacement);
    let origin = match address.origin {
        Origin::Zero => 0,
        Origin::Stack => RecordHeader(record[0]).get_stack_pointer().into(),
        Origin::ThreadPointer => thread_pointer,
    };
    origin.wrapping_add(if address.is_narrow { u64::from(sum as u32) } else { sum })
}

/// Appends [`compute_address`] of the record at each of `offsets`, with specialized loops for the common forms.
pub fn extend_with_addresses(
    addresses: &mut Vec<u64>,
    form: &Address,
    records: &[u64],
    offsets: &[u16],
    thread_pointer: u64,
) {
    let offsets = offsets.iter().map(|&offset| usize::from(offset));
    let displacement = form.displacement;
    let scale = u64::from(form.scale);
    match (form.origin, form.is_narrow, form.base.map(usize::from), form.index.map(usize::from)) {
        (Origin::Zero, false, Some(base), None) => {
            addresses.extend(offsets.map(move |offset| records[offset + base].wrapping_add(displacement)))
        }
        (Origin::Zero, false, Some(base), Some(index)) => addresses.extend(offsets.map(move |offset| {
            records[offset + base].wrapping_add(records[offset + index].wrapping_mul(scale)).wrapping_add(displacement)
        })),
        _ => addresses.extend(offsets.map(|offset| compute_address(form, &records[offset..], thread_pointer))),
    }
}

pub fn get_repeat_count(operand: &Operand, record: &[u64]) -> u64 {
    let Extent::Repeated { count_before, count_after } = operand.extent else { return 1 };
    record[usize::from(count_before)].wrapping_sub(record[usize::from(count_after)]) & ((1 << 47) - 1)
}

/// Calls `on_range` with the address and size of each contiguous range that `operand` accesses.
#[inline]
pub fn for_each_range(operand: &Operand, record: &[u64], thread_pointer: u64, mut on_range: impl FnMut(u64, u16)) {
    let start = compute_address(&operand.address, record, thread_pointer);
    match operand.extent {
        Extent::Whole => on_range(start, operand.bytes),
        Extent::Repeated { .. } => {
            let bytes = (get_repeat_count(operand, record) * u64::from(operand.bytes)).min(MAX_REPEATED_RANGE_BYTES);
            (bytes > 0).then(|| on_range(start, bytes as u16));
        }
        Extent::Packed { lanes } => {
            let bytes = lanes.get_active_mask(record).count_ones() as u16 * (operand.bytes / u16::from(lanes.count));
            (bytes > 0).then(|| on_range(start, bytes));
        }
        Extent::Masked { lanes } => {
            let mut active = lanes.get_active_mask(record);
            let element_bytes = operand.bytes / u16::from(lanes.count);
            while active != 0 {
                let first = active.trailing_zeros();
                let length = (active >> active.trailing_zeros()).trailing_ones();
                on_range(
                    start.wrapping_add(u64::from(first) * u64::from(element_bytes)),
                    length as u16 * element_bytes,
                );
                active &= u64::MAX.checked_shl(first + length).unwrap_or(0);
            }
        }
        Extent::Indexed { lanes, indices, index_bytes } => {
            let active = lanes.get_active_mask(record);
            let indices = record[usize::from(indices)..].as_bytes();
            for (lane, index) in indices.chunks_exact(index_bytes.into()).take(lanes.count.into()).enumerate() {
                let index = match *index {
                    [a, b, c, d] => i32::from_le_bytes([a, b, c, d]).into(),
                    _ => index.try_into().map_or(0, i64::from_le_bytes),
                };
                if active >> lane & 1 != 0 {
                    on_range(
                        start.wrapping_add_signed(index.wrapping_mul(operand.address.scale.into())),
                        operand.bytes,
                    );
                }
            }
        }
    }
}
