//! The rings of one program image, read in the order that the analyses need.

use std::sync::atomic::Ordering::Release;

use stridescope_analysis::event::{Event, Message};
use stridescope_protocol::message::{Forked, HeapChanged, RegionNamed};
use stridescope_protocol::ring::CorruptData;
use stridescope_protocol::session::NO_OPEN_BURST;

use crate::clock::Clock;
use crate::pipeline::Pipeline;
use crate::session::MappedSlot;
use crate::thread::ThreadReader;

pub struct ProcessReader {
    pub slot: MappedSlot,
    pub counter_slots: Vec<MappedSlot>,
    pub threads: Vec<ThreadReader>,
    pub number: u32,
    pub pid: u32,
    /// When it joined the session, by `CLOCK_MONOTONIC`, once that is known.
    pub started_nanoseconds: Option<u64>,
    /// The generation that the analysis's heap has reached.
    pub generation: u64,
    /// The generation that the heap changes read so far lead to.
    pub latest_generation: u64,
    /// `latest_generation` before the slots and faults were last scanned. Every event that the scan did not find,
    /// including bursts that were not yet open, belongs to this generation or a later one.
    pub scanned_generation: u64,
    /// For a forked child, the parent's number and generation, until that heap is available.
    pub awaited_heap: Option<(u32, u64)>,
    pub has_ended: bool,
    pub is_corrupt: bool,
}

impl ProcessReader {
    pub fn new(slot: MappedSlot, number: u32, pid: u32) -> Self {
        Self {
            slot,
            counter_slots: Vec::new(),
            threads: Vec::new(),
            number,
            pid,
            started_nanoseconds: None,
            generation: 0,
            latest_generation: 0,
            scanned_generation: 0,
            awaited_heap: None,
            has_ended: false,
            is_corrupt: false,
        }
    }

    /// Reads the metadata ring and the device ring.
    pub fn read_metadata(&mut self, pipeline: &mut Pipeline) -> Result<(), CorruptData> {
        // Device messages refer to modules that were emitted before them.
        let device_end = self.slot.samples.get_write_position();
        let read_message = |kind, body: &[u64]| {
            let message = Message { kind, body };
            pipeline.emit_event(self.number, Event::Metadata(message));
            if let Some((change, _)) = message.parse::<HeapChanged>() {
                self.started_nanoseconds.get_or_insert(change.nanoseconds);
                self.latest_generation += 1;
            } else if let Some((fork, _)) = message.parse::<Forked>() {
                self.awaited_heap = Some((fork.parent_process as u32, fork.parent_generation));
            } else if message.parse::<RegionNamed>().is_some() {
                self.slot.last_matched_region.store(pipeline.get_last_region_tag(self.number).0, Release);
            }
            true
        };
        // SAFETY: only this `ProcessReader` reads the ring.
        unsafe { self.slot.messages.read_until(self.slot.messages.get_write_position(), read_message) }?;
        let read_message = |kind, body: &[u64]| {
            pipeline.emit_event(self.number, Event::Device(Message { kind, body }));
            true
        };
        // SAFETY: only this `ProcessReader` reads the ring.
        unsafe { self.slot.samples.read_until(device_end, read_message) }
    }

    /// Reads all rings, and returns how many samples and bursts there were. `is_heap_pending` tells whether a process
    /// has yet to reach a generation.
    pub fn read_rings(
        &mut self,
        is_heap_pending: impl Fn(u32, u64) -> bool,
        clock: &Clock,
        pipeline: &mut Pipeline,
    ) -> Result<usize, CorruptData> {
        let oldest_open = self.threads.iter_mut().map(|thread| thread.poll_ring(pipeline)).min();
        // A second scan finds every burst that happened before any burst of the first scan.
        let burst_ends: Vec<_> = self.threads.iter().map(|thread| thread.slot.messages.get_write_position()).collect();
        let sample_ends: Vec<_> = self.threads.iter().map(|thread| thread.slot.samples.get_write_position()).collect();
        // Those bursts and samples can use blocks and modules that were emitted meanwhile.
        self.read_metadata(pipeline)?;

        let mut count = 0;
        for (thread, end) in self.threads.iter_mut().zip(sample_ends) {
            count += thread.read_samples(end, clock, pipeline)?;
        }
        if let Some((parent, generation)) = self.awaited_heap {
            if is_heap_pending(parent, generation) {
                return Ok(count);
            }
            pipeline.emit_event(self.number, Event::HeapInherited { parent, generation });
            self.awaited_heap = None;
        }
        let max_generation = match self.has_ended {
            true => self.latest_generation,
            false => self.scanned_generation.min(oldest_open.unwrap_or(NO_OPEN_BURST)),
        };
        Ok(count + self.read_bursts(&burst_ends, max_generation, pipeline)?)
    }

    /// Merges the threads' bursts and the heap changes, by generation and then by epoch.
    fn read_bursts(
        &mut self,
        ends: &[u64],
        max_generation: u64,
        pipeline: &mut Pipeline,
    ) -> Result<usize, CorruptData> {
        let mut count = 0;
        loop {
            let heads = self.threads.iter().zip(ends).map(|(thread, &end)| thread.peek_burst(end));
            let heads: Vec<_> = heads.filter_map(Result::transpose).collect::<Result<_, _>>()?;
            let is_due = self.threads.iter().any(|thread| thread.slot.messages.has_unread_before(thread.poll_end));
            let oldest = heads.iter().map(|head| head.generation).min();
            // The heap must not advance past the generation of any unread burst.
            let target = max_generation.min(oldest.unwrap_or(u64::MAX)).min(self.latest_generation);
            self.generation = self.generation.max(target);
            pipeline.emit_event(self.number, Event::HeapAdvanced { generation: self.generation });
            if !is_due || oldest.is_none_or(|oldest| oldest > self.generation) {
                return Ok(count);
            }
            // A burst that happens before an epoch has a lower number, and was published before the epoch began.
            let epochs = heads.iter().filter(|head| head.generation <= self.generation).map(|head| head.epoch);
            let epoch = epochs.min().unwrap_or_default();
            for (thread, &end) in self.threads.iter_mut().zip(ends) {
                count += thread.read_bursts(end, self.generation, epoch, pipeline)?;
            }
        }
    }

    pub fn emit_counter_table(&self, clock: &Clock, pipeline: &mut Pipeline) {
        let mut words = Vec::new();
        for slot in &self.counter_slots {
            slot.messages.for_each_record(|kind, body| {
                words.push(u64::from(kind) | (body.len() as u64) << 32);
                words.extend(body);
            });
        }
        let cycles_per_nanosecond = clock.compute_mean_rate();
        pipeline.emit_event(self.number, Event::CounterTable { cycles_per_nanosecond, words: &words });
    }

    /// Empties the rings, so that the agent does not wait for a reader that cannot parse them.
    pub fn discard_unread(&self) {
        for slot in self.threads.iter().map(|thread| &thread.slot).chain([&self.slot]) {
            slot.samples.discard_unread();
            slot.messages.discard_unread();
        }
    }
}
