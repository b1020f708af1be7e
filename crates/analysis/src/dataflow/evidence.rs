//! The dataflow statistics of one memory operand, over all trace segments.

use stridescope_profile::AddressSource;

use super::{ValueTag, Width};
use crate::CodeFacts;

/// Counts over pairs of successive executions of one operand.
#[derive(Clone, Copy, Default)]
pub struct OperandEvidence {
    pair_count: u32,
    /// The address broke its stride.
    jump_count: u32,
    /// The address came from a different load than last time. The next three counts are subsets of this.
    reloaded_count: u32,
    hashed_count: u32,
    chasing_count: u32,
    chased_count: u32,
    wrapped_count: u32,
    pub(super) element_bytes: Option<u8>,
    pub(super) segment: u32,
    last_tag: (u32, u32),
    pub(super) last_address: u32,
    last_stride: u32,
}

impl OperandEvidence {
    /// `address` is only the base of a gather, whose every execution counts as a jump.
    pub(super) fn add_execution(
        &mut self,
        segment: u32,
        address: u32,
        tag: ValueTag,
        is_indexed: bool,
        [is_chasing, is_chased]: [bool; 2],
    ) {
        let stride = address.wrapping_sub(self.last_address);
        if self.segment == segment {
            let is_reloaded = tag.load != self.last_tag.0;
            self.pair_count += 1;
            self.jump_count += u32::from(stride != self.last_stride || is_indexed);
            self.reloaded_count += u32::from(is_reloaded);
            self.hashed_count += u32::from(is_reloaded && tag.is_hashed);
            self.chasing_count += u32::from(is_reloaded && is_chasing);
            self.chased_count += u32::from(is_reloaded && is_chased);
            self.wrapped_count += u32::from(tag.wrap != self.last_tag.1);
        }
        self.segment = segment;
        self.last_tag = (tag.load, tag.wrap);
        self.last_address = address;
        self.last_stride = stride;
    }

    /// The facts for an access of `bytes`. The caller sets the location fields.
    pub fn to_code_facts(&self, width: Width, bytes: u16) -> CodeFacts {
        let (element_bytes, nominal_element_bytes) = match width {
            Width::Known(size) => (Some(size), None),
            Width::Nominal(size) => (self.element_bytes.map(u16::from).filter(|&size| size <= bytes), Some(size)),
        };
        CodeFacts {
            element_bytes,
            nominal_element_bytes,
            stride_source: self.infer_stride_source(),
            jump_source: self.infer_jump_source(),
            is_wrapped: self.is_wrapped(),
            ..CodeFacts::default()
        }
    }

    fn infer_stride_source(&self) -> Option<AddressSource> {
        self.classify_source(self.reloaded_count > self.pair_count - self.pair_count.div_ceil(4))
    }

    /// A run of a short loop breaks its stride twice for each new index: to leave, and to start again.
    fn infer_jump_source(&self) -> Option<AddressSource> {
        self.classify_source(self.reloaded_count > self.jump_count / 3)
    }

    fn is_wrapped(&self) -> bool {
        self.pair_count > 0 && self.wrapped_count >= self.pair_count - self.pair_count / 10
    }

    fn classify_source(&self, is_indirect: bool) -> Option<AddressSource> {
        let is_common = |count: u32| count > self.reloaded_count / 3;
        (self.pair_count > 0).then_some(match () {
            () if !is_indirect => AddressSource::Computed,
            () if is_common(self.chasing_count) && !is_common(self.hashed_count) => AddressSource::Chase,
            () if is_common(self.hashed_count) => AddressSource::Hashed,
            () if is_common(self.chased_count) => AddressSource::Chased,
            () => AddressSource::Index,
        })
    }
}
