//! Separates a source line's arrays by their addresses, where no object is known.

use super::classify::Access;

/// A loop's peeled and remainder iterations lie within this distance of the main loop, and of each other.
const REMAINDER_BYTES: u64 = 512;

/// Accesses whose ranges overlap are assumed to be to one array.
pub fn split_into_arrays(mut accesses: Vec<Access>) -> Vec<Vec<Access>> {
    let get_range = |access: &Access| {
        let add_offset = |address: u64| address.saturating_add_signed(access.member.offset.into());
        add_offset(access.history.lowest)..add_offset(access.history.highest).saturating_add(access.member.bytes.into())
    };
    accesses.sort_by_key(|access| get_range(access).start);
    let mut arrays = Vec::<Vec<_>>::new();
    let mut extent = 0..0;
    for access in accesses {
        let access_range = get_range(&access);
        let is_small = (access_range.end - access_range.start).min(extent.end - extent.start) <= REMAINDER_BYTES;
        let is_same = access_range.start < extent.end.saturating_add(if is_small { REMAINDER_BYTES } else { 0 });
        match arrays.last_mut().filter(|_| is_same) {
            Some(array) => {
                extent.end = extent.end.max(access_range.end);
                array.push(access);
            }
            None => {
                extent = access_range;
                arrays.push(vec![access]);
            }
        }
    }
    arrays
}
