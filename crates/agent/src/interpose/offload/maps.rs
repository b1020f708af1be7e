//! Decodes the map arrays that GCC passes to libgomp.

use alloc::vec::Vec;

use stridescope_protocol::message::OffloadOperation;

use super::present::{Clause, Listener};
use crate::interpose::hook::Call;
use crate::sys;

/// The low bytes of map kinds, from `gomp-constants.h`.
pub mod kind {
    pub const IMPLICIT: u8 = 0x60;
    pub const FORCE: u8 = 0x80;
    pub const FROM: u8 = 0x02;
    pub const DELETE: u8 = 0x07;
    pub const DEVICE_RESIDENT: u8 = 0x09;
    pub const FIRSTPRIVATE: u8 = 0x0c;
    pub const USE_DEVICE: [u8; 2] = [0x0e, 0x10];
    pub const RELEASE: u8 = 0x17;
    pub const FORCE_FROM: u8 = 0x82;

    /// Pointers, descriptors, structure headers, attachments, presence checks, empty sections and scalar arguments.
    pub const WITHOUT_DATA: [u8; 18] =
        [0x04, 0x05, 0x06, 0x08, 0x0a, 0x0b, 0x0d, 0x0e, 0x0f, 0x10, 0x1c, 0x1d, 0x1e, 0x1f, 0x50, 0x51, 0x52, 0x5c];
    pub const FORCE_DETACH: u8 = 0xd1;
}

/// A larger `firstprivate` variable is an array, and no mere argument.
const MAX_ARGUMENT_BYTES: u64 = 16;

/// No range in user space is larger. The size is then negative, or encodes something else.
const MAX_RANGE_BYTES: u64 = 1 << 47;

/// From GCC 16 on, this size marks an `iterator` clause. Its address is that of a count, which is followed by an
/// address and a size for each iteration.
const ITERATOR_SIZE: u64 = u64::MAX;

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Open,
    Enter,
    Exit,
    Update,
}

/// A count, and arrays of addresses, sizes and kinds.
#[derive(Clone, Copy)]
pub struct Maps([u64; 4]);

/// An entry whose kind is unknown, or whose size is invalid.
#[derive(Clone, Copy)]
pub struct UnsupportedMap {
    kind: u8,
}

impl UnsupportedMap {
    pub fn report_unsupported(self, listener: Listener) {
        listener(OffloadOperation::Unreported, self.kind.into(), 0);
    }
}

fn has_data(kind: u8) -> bool {
    !kind::WITHOUT_DATA.contains(&kind) && kind != kind::FORCE_DETACH
}

/// Returns `None` for an entry that maps no data.
pub fn decode_clause(start: u64, bytes: u64, kind: u8, action: Action) -> Result<Option<Clause>, UnsupportedMap> {
    let kind = if kind & !3 == kind::IMPLICIT { kind & 3 } else { kind };
    let to = kind & 1 != 0;
    let from = kind & 2 != 0;
    let clause = Clause { start, bytes, ..Clause::default() };
    let clause = match kind {
        _ if !has_data(kind) => return Ok(None),
        _ if bytes > MAX_RANGE_BYTES => return Err(UnsupportedMap { kind }),
        kind::DELETE | kind::RELEASE => Clause { finalizes: kind == kind::DELETE, ..clause },
        kind::DEVICE_RESIDENT => clause,
        kind::FIRSTPRIVATE if bytes <= MAX_ARGUMENT_BYTES => return Ok(None),
        kind::FIRSTPRIVATE => Clause { to: true, always: true, ..clause },
        0x11..=0x13 | 0x95..=0x97 => Clause { to, from, always: true, ..clause },
        // What is updated but was never mapped is a global that a `declare` directive put on the device.
        0x00..=0x03 | 0x80..=0x83 if action == Action::Update => {
            Clause { to, from, always: kind & kind::FORCE != 0, ..clause }
        }
        0x00..=0x03 | 0x80..=0x83 => {
            Clause { to, from, finalizes: action == Action::Exit && kind == kind::FORCE_FROM, ..clause }
        }
        _ => return Err(UnsupportedMap { kind }),
    };
    Ok((start != 0 && bytes != 0).then_some(clause))
}

/// The address and size of each iteration, or `None` if `table` is not readable as such a list.
fn read_iterations(table: u64) -> Option<impl Iterator<Item = [u64; 2]>> {
    // SAFETY: the kernel has just read the word.
    let count = sys::is_range_readable(table, 8).then(|| unsafe { (table as *const u64).read_unaligned() })?;
    let is_readable = count < MAX_RANGE_BYTES / 16 && sys::is_range_readable(table, 8 + 16 * count);
    // SAFETY: the kernel has just read every page of the list.
    let read_pair = move |index| unsafe { ((table + 8 + 16 * index) as *const [u64; 2]).read_unaligned() };
    is_readable.then(|| (0..count).map(read_pair))
}

impl Maps {
    /// # Safety
    /// They are the call's four arguments from `first` on.
    pub unsafe fn new(call: &Call, first: usize) -> Self {
        // SAFETY: the caller meets the documented precondition.
        Self(core::array::from_fn(|index| unsafe { call.get_argument(first + index) }))
    }

    /// The address, size and kind of each entry, with iterators expanded.
    pub fn get_entries(self) -> impl Iterator<Item = (u64, u64, u8)> {
        let [count, starts, sizes, kinds] = self.0;
        (0..count as usize).flat_map(move |index| {
            // SAFETY: the compiler's arrays have `count` elements each, and last as long as the call.
            let (start, bytes, kind) = unsafe {
                (
                    (starts as *const u64).add(index).read(),
                    (sizes as *const u64).add(index).read(),
                    (kinds as *const u16).add(index).read() as u8,
                )
            };
            let iterations = (bytes == ITERATOR_SIZE && has_data(kind)).then(|| read_iterations(start)).flatten();
            let single_range = iterations.is_none().then_some([start, bytes]);
            iterations.into_iter().flatten().chain(single_range).map(move |[start, bytes]| (start, bytes, kind))
        })
    }

    /// Whether an OpenACC call that can do both makes data exit.
    pub fn has_exit_kind(self) -> bool {
        self.get_entries().any(|(.., kind)| [kind::FROM, kind::FORCE_FROM, kind::DELETE, kind::RELEASE].contains(&kind))
    }

    /// Reports the unsupported entries to `listener`. It allocates, so signals must be blocked.
    pub fn decode_clauses(self, action: Action, listener: Listener) -> Vec<Clause> {
        let results = self.get_entries().map(|(start, bytes, kind)| decode_clause(start, bytes, kind, action));
        results
            .filter_map(|result| result.inspect_err(|unsupported| unsupported.report_unsupported(listener)).ok()?)
            .collect()
    }
}
