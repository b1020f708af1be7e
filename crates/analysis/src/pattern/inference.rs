//! Infers the object of a stream whose heap blocks are only sampled.
//!
//! Only an access inside a live sampled block is evidence for that block's object. Proximity is none, as the blocks
//! of different allocation sites interleave.

use crate::{Anchor, ObjectId, Position};

const MAX_POSITIONS: usize = 16;

const MIN_HITS: u64 = 4;

/// The lead that an object needs, as a fraction of all hits. It corresponds to 99% of them, as the blocks of
/// a site that allocates late are sampled far less often.
const MIN_LEAD_FRACTION: f64 = 0.98;

/// With more probes far from all sampled blocks, the stream also accesses memory that is not on the heap.
const MAX_FAR_FRACTION: f64 = 0.2;

/// A Boyer-Moore vote: if one value has a majority, it is the candidate.
#[derive(Clone, Copy, Default)]
pub struct MajorityVote<T> {
    candidate: T,
    lead: u64,
}

impl<T: Copy + PartialEq> MajorityVote<T> {
    #[inline]
    pub fn add_vote(&mut self, value: T) {
        if self.lead == 0 {
            self.candidate = value;
        }
        self.lead = if self.candidate == value { self.lead + 1 } else { self.lead - 1 };
    }

    pub fn get_candidate(&self) -> Option<T> {
        (self.lead > 0).then_some(self.candidate)
    }
}

#[derive(Clone, Default)]
pub struct ObjectEvidence {
    vote: MajorityVote<ObjectId>,
    /// On the allocating line, for a stream that visits the blocks of several variables.
    line_vote: MajorityVote<ObjectId>,
    /// Those of some of the first accesses.
    pub positions: Vec<Position>,
    position_attempts: u8,
    hit_count: u64,
    batch_count: u64,
    probe_count: u64,
    far_count: u64,
}

impl ObjectEvidence {
    /// Counts an access at `offset` of a live sampled block of `object`.
    pub fn add_hit(&mut self, object: ObjectId, line_object: ObjectId, offset: u64) {
        self.vote.add_vote(object);
        self.line_vote.add_vote(line_object);
        self.hit_count += 1;
        if self.needs_positions() {
            self.add_position(Some(Position { anchor: Anchor::Block, offset: offset as i64 }));
        }
    }

    #[inline]
    pub fn needs_positions(&self) -> bool {
        usize::from(self.position_attempts) < MAX_POSITIONS
    }

    pub fn add_position(&mut self, position: Option<Position>) {
        self.position_attempts += 1;
        self.positions.extend(position.filter(|position| self.positions.last() != Some(position)));
    }

    /// Counts a batch of addresses. For some batches it calls `is_near_sample` to probe one of them.
    pub fn add_batch(&mut self, is_near_sample: impl FnOnce() -> bool) {
        self.batch_count += 1;
        if self.batch_count <= 64 || self.batch_count.is_multiple_of(16) {
            self.probe_count += 1;
            self.far_count += u64::from(!is_near_sample());
        }
    }

    pub fn infer_object(&self) -> Option<ObjectId> {
        let has_lead = |vote: &MajorityVote<_>| vote.lead as f64 >= MIN_LEAD_FRACTION * self.hit_count as f64;
        [self.vote, self.line_vote].into_iter().find(has_lead)?.get_candidate().filter(|_| {
            self.hit_count >= MIN_HITS && self.far_count as f64 <= MAX_FAR_FRACTION * self.probe_count as f64
        })
    }
}
