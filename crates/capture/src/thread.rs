//! The rings of one live thread.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use stridescope_analysis::event::{Event, Message, PerfSample, ThreadId};
use stridescope_protocol::message::{Burst, Sample};
use stridescope_protocol::ring::CorruptData;
use stridescope_protocol::session::NO_OPEN_BURST;

use crate::clock::Clock;
use crate::pipeline::Pipeline;
use crate::session::MappedSlot;
use crate::user_timer::UserTimer;

/// A burst that stays open this long no longer delays heap changes: its thread is stopped or blocked.
const OPEN_BURST_TIMEOUT: Duration = Duration::from_millis(500);

pub struct ThreadReader {
    pub slot: MappedSlot,
    process: u32,
    id: ThreadId,
    pub tid: u32,
    pub is_finished: bool,
    is_incomplete: bool,
    pub user_timer: UserTimer,
    /// Only the agent's samples say which parallel region they are in, so such a thread keeps those.
    pub is_in_parallel_regions: bool,
    /// The write position of the burst ring at the start of this poll.
    pub poll_end: u64,
    /// The generation of the open burst, and when it was first observed.
    open_burst: (u64, Instant),
}

/// The sort key of a burst among those of other threads.
pub struct BurstOrder {
    pub generation: u64,
    pub epoch: u64,
}

impl ThreadReader {
    pub fn start(slot: MappedSlot, process: u32, pipeline: &mut Pipeline) -> Self {
        let id = ThreadId(slot.index as u32);
        let tid = slot.tid.load(Relaxed);
        pipeline.emit_event(process, Event::ThreadStarted { thread: id, number: slot.thread.load(Relaxed), tid });
        Self {
            process,
            id,
            tid,
            is_finished: false,
            is_incomplete: false,
            user_timer: UserTimer::new(slot.pid.load(Relaxed), tid),
            is_in_parallel_regions: false,
            slot,
            poll_end: 0,
            open_burst: (NO_OPEN_BURST, Instant::now()),
        }
    }

    /// Returns the slot, which can then be freed.
    pub fn finish(mut self, is_corrupt: bool, pipeline: &mut Pipeline) -> MappedSlot {
        // A thread that was killed has lost its open burst.
        if is_corrupt
            || self.slot.open_generation.load(SeqCst) != NO_OPEN_BURST
            || self.slot.messages.count_unread_words() > 0
        {
            self.mark_incomplete(pipeline);
        }
        pipeline.emit_event(self.process, Event::ThreadEnded { thread: self.id });
        self.slot
    }

    fn mark_incomplete(&mut self, pipeline: &mut Pipeline) {
        if !std::mem::replace(&mut self.is_incomplete, true) {
            pipeline.emit_event(self.process, Event::ThreadIncomplete { thread: self.id });
        }
    }

    /// Updates `poll_end`. Returns the generation that the heap must not pass yet.
    pub fn poll_ring(&mut self, pipeline: &mut Pipeline) -> u64 {
        // In this order, a burst is seen as open or as written, and never as neither.
        let generation = self.slot.open_generation.load(SeqCst);
        let end = self.slot.messages.get_write_position();
        if (generation, end) != (self.open_burst.0, self.poll_end) {
            self.open_burst = (generation, Instant::now());
        }
        self.poll_end = end;
        if self.slot.has_gaps.load(Relaxed) != 0 {
            self.mark_incomplete(pipeline);
        }
        let is_stalled = generation != NO_OPEN_BURST && self.open_burst.1.elapsed() > OPEN_BURST_TIMEOUT;
        if is_stalled { NO_OPEN_BURST } else { generation }
    }

    /// The next burst that was written before `end`. It stays in the ring.
    pub fn peek_burst(&self, end: u64) -> Result<Option<BurstOrder>, CorruptData> {
        let mut next = None;
        let skip_other = |kind, body: &[u64]| {
            let burst = Message { kind, body }.parse::<Burst>();
            next = burst.map(|(burst, _)| BurstOrder { generation: burst.generation, epoch: burst.epoch });
            next.is_none()
        };
        // SAFETY: only this `ThreadReader` reads the ring.
        unsafe { self.slot.messages.read_until(end, skip_other) }.map(|()| next)
    }

    /// Reads the bursts before `end`, up to `generation` and `epoch`, and returns how many.
    pub fn read_bursts(
        &mut self,
        end: u64,
        generation: u64,
        epoch: u64,
        pipeline: &mut Pipeline,
    ) -> Result<usize, CorruptData> {
        let mut count = 0;
        let mut result = Ok(());
        let thread_pointer = self.slot.thread_pointer.load(Relaxed);
        let read_burst = |kind, body: &[u64]| {
            let message = Message { kind, body };
            let Some((burst, _)) = message.parse::<Burst>() else { return true };
            if burst.generation > generation || burst.epoch > epoch {
                return false;
            }
            count += 1;
            result = pipeline.try_emit_event(self.process, Event::Burst { thread: self.id, thread_pointer, message });
            result.is_ok()
        };
        // SAFETY: only this `ThreadReader` reads the ring.
        unsafe { self.slot.messages.read_until(end, read_burst) }?;
        result.map(|()| count)
    }

    /// Reads the samples before `end`, and returns how many.
    pub fn read_samples(&mut self, end: u64, clock: &Clock, pipeline: &mut Pipeline) -> Result<usize, CorruptData> {
        let mut count = 0;
        for mut sample in self.user_timer.take_samples() {
            self.assign_region(&mut sample, clock);
            pipeline.emit_event(self.process, Event::UserTimerSample { thread: self.id, sample });
            count += 1;
        }
        let read_sample = |kind, body: &[u64]| {
            let message = Message { kind, body };
            let mut has_user_timer = false;
            if let Some((sample, _)) = message.parse::<Sample>() {
                has_user_timer = self.user_timer.was_active_at(sample.nanoseconds);
                self.is_in_parallel_regions |= sample.parallel_region != 0;
                count += 1;
            }
            pipeline.emit_event(self.process, Event::Sample { thread: self.id, has_user_timer, message });
            true
        };
        // SAFETY: only this `ThreadReader` reads the ring.
        unsafe { self.slot.samples.read_until(end, read_sample) }.map(|()| count)
    }

    /// Returns false if the thread's log no longer has the region at the time of `sample`.
    pub fn assign_region(&self, sample: &mut PerfSample, clock: &Clock) -> bool {
        let tag = self.slot.regions.find_tag_at(clock.convert_to_cycles(sample.nanoseconds));
        sample.region = tag.unwrap_or_default().0;
        tag.is_some()
    }
}
