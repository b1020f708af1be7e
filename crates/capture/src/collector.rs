//! Discovers the processes and threads of the run, and polls their rings and the perf events.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;
use stridescope_analysis::RunStatus;
use stridescope_analysis::event::{Cause, Event, PerfSample};
use stridescope_protocol::ring::CorruptData;
use stridescope_protocol::session::Slot;

use crate::clock::Clock;
use crate::fault_sampler::FaultSampler;
use crate::overflow_sampler::OverflowSampler;
use crate::pipeline::Pipeline;
use crate::process::ProcessReader;
use crate::session::{MappedSlot, SharedFile};
use crate::thread::ThreadReader;
use crate::{Options, procfs};

/// How long a process may take page faults before it joins the session.
const JOIN_TIMEOUT_NANOSECONDS: u64 = 100_000_000;

/// Each check reads a file in `/proc`, and each active timer has a descriptor and locked memory.
const MAX_TIMER_CHECKS_PER_POLL: usize = 8;
const MAX_USER_TIMERS: usize = 64;

const LIVENESS_INTERVAL: Duration = Duration::from_millis(100);

pub struct Collector<'a> {
    file: &'a SharedFile,
    pub pipeline: Pipeline,
    clock: Clock,
    /// By number, so that a parent comes before its children.
    processes: BTreeMap<u32, ProcessReader>,
    known_slots: FxHashSet<usize>,
    /// The part that accumulates while polling.
    status: RunStatus,
    last_liveness_check: Instant,
    /// Whether a process that has ended was tracked to a normal end.
    observes_exits: bool,
    allows_user_timers: bool,
    pub fault_sampler: Option<FaultSampler>,
    overflow_sampler: Option<OverflowSampler>,
    /// The samples of processes that have not joined the session.
    early_samples: Vec<PerfSample>,
}

impl<'a> Collector<'a> {
    pub fn new(
        file: &'a SharedFile,
        options: &Options,
        pipeline: Pipeline,
        fault_sampler: Option<FaultSampler>,
        overflow_sampler: Option<OverflowSampler>,
    ) -> Self {
        Self {
            file,
            pipeline,
            clock: Clock::start(),
            processes: BTreeMap::new(),
            known_slots: FxHashSet::default(),
            status: RunStatus::default(),
            last_liveness_check: Instant::now(),
            observes_exits: options.duration.is_none(),
            allows_user_timers: !options.is_exact && options.only_region.is_none(),
            fault_sampler,
            overflow_sampler,
            early_samples: Vec::new(),
        }
    }

    /// Reads the available messages. Returns whether they included any sample or burst.
    pub fn poll_rings(&mut self) -> bool {
        if self.last_liveness_check.elapsed() >= LIVENESS_INTERVAL {
            self.last_liveness_check = Instant::now();
            self.processes.values_mut().for_each(|process| process.has_ended |= !procfs::is_running(process.pid));
        }
        self.discover_threads();
        let has_read = self.read_processes();
        self.update_user_timers();
        has_read
    }

    /// Reads the remaining messages, after the program has exited.
    pub fn finish(&mut self, was_killed: bool) {
        self.observes_exits &= !was_killed;
        self.discover_threads();
        for process in self.processes.values_mut().filter(|process| !process.has_ended) {
            self.status.surviving_process_count += u32::from(procfs::is_running(process.pid));
            process.has_ended = true;
        }
        self.read_processes();
    }

    /// Also emits the counter tables, as a profile is about to be built.
    pub fn collect_status(&mut self) -> RunStatus {
        self.processes.values().for_each(|process| process.emit_counter_table(&self.clock, &mut self.pipeline));
        let session = self.file.session;
        let mut status = RunStatus {
            error_flags: session.error_flags.load(Relaxed),
            dropped_events: session.dropped_events.load(Relaxed),
            agent_seconds: session.agent_nanoseconds.load(Relaxed) as f64 / 1e9,
            panic_message: session.panic_message.read_text(),
            unsampled_events: self.overflow_sampler.as_ref().map_or_default(OverflowSampler::count_unsampled_events),
            ..self.status.clone()
        };
        self.early_samples.iter().for_each(|sample| count_fault(&mut status.unattributed_faults, sample));
        status
    }

    /// Whether a process has refilled its device ring during the last read.
    pub fn has_backlog(&self) -> bool {
        self.processes.values().any(|process| process.slot.samples.is_filling_up())
    }

    fn update_user_timers(&mut self) {
        let is_sampling = self.allows_user_timers && self.file.is_capturing();
        let threads = self.processes.values().flat_map(|process| &process.threads);
        let has_capacity = threads.filter(|thread| thread.user_timer.is_active()).count() < MAX_USER_TIMERS;
        let mut check_count = 0;
        for thread in self.processes.values_mut().flat_map(|process| &mut process.threads) {
            if !is_sampling || thread.is_in_parallel_regions {
                thread.user_timer.stop_sampling();
            } else if check_count < MAX_TIMER_CHECKS_PER_POLL && thread.user_timer.is_check_due() {
                check_count += 1;
                self.status.may_be_aliased |= thread.user_timer.check_thread(has_capacity);
            }
        }
    }

    /// Finds the new threads and perf samples of all generations that have been emitted.
    fn discover_threads(&mut self) {
        self.add_new_slots();
        for process in self.processes.values_mut() {
            // Corruption is handled when the rings are read.
            let _ = process.read_metadata(&mut self.pipeline);
            process.scanned_generation = process.latest_generation;
        }
        self.add_new_slots();
        // A thread's slot stays until its last samples have been taken, as it has their regions.
        for thread in self.processes.values_mut().flat_map(|process| &mut process.threads) {
            thread.is_finished = self.file.is_finished(&thread.slot);
        }
        let mut samples = self.fault_sampler.as_ref().map_or_default(FaultSampler::take_samples);
        samples.extend(self.overflow_sampler.iter().flat_map(OverflowSampler::take_samples));
        samples.retain(|_| self.file.is_capturing());
        samples.sort_by_key(|sample| sample.nanoseconds);
        self.add_new_slots();
        self.clock.update_reading();
        self.route_perf_samples(samples);
    }

    fn route_perf_samples(&mut self, samples: Vec<PerfSample>) {
        let mut unrouted_samples = Vec::new();
        for mut sample in std::mem::take(&mut self.early_samples).into_iter().chain(samples) {
            // After `exec` a pid has several images.
            let mut images = self.processes.values().filter(|process| process.pid == sample.pid);
            let is_earlier = |process: &&ProcessReader| {
                process.started_nanoseconds.is_some_and(|started| started <= sample.nanoseconds)
            };
            let Some(process) = images.next().map(|first| images.rfind(is_earlier).unwrap_or(first)) else {
                unrouted_samples.push(sample);
                continue;
            };
            if let Some(thread) = process.threads.iter().find(|thread| thread.tid == sample.tid) {
                self.status.has_lost_regions |= !thread.assign_region(&mut sample, &self.clock);
            }
            self.pipeline.emit_event(process.number, Event::PerfSample(sample));
        }
        // The samples of a process that never joins the session cannot be symbolized.
        let newest = unrouted_samples.last().map_or(0, |sample| sample.nanoseconds);
        let expired_count =
            unrouted_samples.partition_point(|sample| sample.nanoseconds + JOIN_TIMEOUT_NANOSECONDS < newest);
        unrouted_samples
            .drain(..expired_count)
            .for_each(|sample| count_fault(&mut self.status.unattributed_faults, &sample));
        self.early_samples = unrouted_samples;
    }

    fn add_new_slots(&mut self) {
        let new_indices = self.file.list_owned_slots().filter(|index| !self.known_slots.contains(index));
        let mut slots: Vec<_> = new_indices.filter_map(|index| self.file.map_slot(index).ok()).collect();
        slots.sort_by_key(|slot| (slot.process.load(Relaxed), slot.thread.load(Relaxed).wrapping_add(1)));
        slots.into_iter().for_each(|slot| self.add_slot(slot));
    }

    fn add_slot(&mut self, slot: MappedSlot) {
        let number = slot.process.load(Relaxed);
        let owner = slot.thread.load(Relaxed);
        if owner != Slot::PROCESS && !self.processes.contains_key(&number) {
            return;
        }
        self.known_slots.insert(slot.index);
        let mapped_event = Event::SlotMapped { address: slot.address.load(Relaxed) };
        match self.processes.get_mut(&number) {
            Some(process) if owner == Slot::COUNTER_TABLE => process.counter_slots.push(slot),
            Some(process) if owner != Slot::PROCESS => {
                process.threads.push(ThreadReader::start(slot, number, &mut self.pipeline))
            }
            _ => {
                let pid = slot.pid.load(Relaxed);
                // A second image with the same pid means that the first has called `exec`.
                for process in self.processes.values_mut() {
                    process.has_ended |= process.pid == pid && process.number < number;
                }
                self.pipeline.emit_event(number, Event::ProcessStarted { pid });
                self.processes.insert(number, ProcessReader::new(slot, number, pid));
            }
        }
        self.pipeline.emit_event(number, mapped_event);
    }

    /// Returns whether there was any sample or burst.
    fn read_processes(&mut self) -> bool {
        let mut count = 0;
        for number in self.processes.keys().copied().collect::<Vec<_>>() {
            let Some(mut process) = self.processes.remove(&number) else { continue };
            let is_heap_pending = |parent, generation| {
                self.processes.get(&parent).is_some_and(|parent| !parent.is_corrupt && parent.generation < generation)
            };
            match process.read_rings(is_heap_pending, &self.clock, &mut self.pipeline) {
                Ok(read_count) => count += read_count,
                Err(CorruptData) => {
                    self.status.corrupt_process_count += u32::from(!std::mem::replace(&mut process.is_corrupt, true));
                    process.discard_unread();
                }
            }
            if process.awaited_heap.is_none() || process.is_corrupt {
                let is_drained = |thread: &mut ThreadReader| {
                    process.has_ended || thread.is_finished && thread.slot.messages.count_unread_words() == 0
                };
                for thread in process.threads.extract_if(.., is_drained) {
                    let slot = thread.finish(process.is_corrupt, &mut self.pipeline);
                    self.free_slot(slot);
                }
            }
            if process.has_ended && process.threads.is_empty() {
                process.emit_counter_table(&self.clock, &mut self.pipeline);
                let is_complete = self.observes_exits && !process.is_corrupt;
                self.pipeline.emit_event(number, Event::ProcessEnded { is_complete });
                process.counter_slots.into_iter().chain([process.slot]).for_each(|slot| self.free_slot(slot));
            } else {
                self.processes.insert(number, process);
            }
        }
        count > 0
    }

    fn free_slot(&mut self, slot: MappedSlot) {
        // A process that outlives the run may still be writing to it.
        if self.file.session.closed.load(Relaxed) == 0 {
            self.known_slots.remove(&slot.index);
            self.file.free_slot(slot);
        }
    }
}

fn count_fault(counts: &mut [u64; 2], sample: &PerfSample) {
    match sample.cause {
        Cause::MinorFault => counts[0] += sample.weight,
        Cause::MajorFault => counts[1] += sample.weight,
        Cause::Overflow(_) | Cause::Timer => {}
    }
}
