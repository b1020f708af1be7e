//! Events whose order is lost, as in a log that went through `sort | uniq -c`. They give totals, and prove no waste.

use stridescope_profile::{CountAndBytes, TINY_TRANSFER_BYTES};

use super::{CopyEvent, Offload, Span, Subject, TransferRow, rows};

impl Offload {
    /// Each later event represents `count` equal ones, in no known order.
    pub fn set_unordered_count(&mut self, count: u64) {
        self.unordered_count = Some(count);
    }

    pub(super) fn add_unordered_copies(&mut self, copy: &CopyEvent, count: u64) -> TransferRow {
        let scale = |count: u64| CountAndBytes { count, bytes: copy.bytes.unwrap_or(0).saturating_mul(count) };
        let (row, counts) = self.rows.add_transfer(&CopyEvent {
            count: copy.count.map(|_| count),
            bytes: copy.bytes.map(|_| scale(count).bytes),
            seconds: copy.seconds.map(|seconds| seconds * count as f64),
            ..*copy
        });
        if copy.count.is_some() && copy.bytes.is_some_and(|bytes| bytes <= TINY_TRANSFER_BYTES) {
            counts.kinds.tiny += scale(count);
        }
        if copy.start.is_some() && !copy.is_metadata {
            counts.kinds.repeated += scale(count.saturating_sub(1));
        }
        TransferRow(row)
    }

    pub(super) fn add_unordered_mappings(&mut self, subject: Subject, span: Span, seconds: Option<f64>, count: u64) {
        let (_, counts) = self.rows.get_mapping_mut(subject);
        counts.all += CountAndBytes { count, bytes: span.bytes.saturating_mul(count) };
        rows::add_seconds(&mut counts.seconds, seconds.map(|seconds| seconds * count as f64));
    }
}
