//! Samples the events of `--sample` at each counter overflow.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use stridescope_profile::Name;
use stridescope_protocol::counters::{Counter, domain};

use stridescope_analysis::event::{Cause, PerfSample};

use crate::perf::{
    Event, MAX_PENDING_SAMPLES, Processors, Ring, bindings, build_sample_attributes, count_spare_descriptors,
    parse_sample, spawn_drain_thread,
};

/// The maximum size of the ring of one event on one processor, and of all rings together.
const RING_BYTES: usize = 2 << 20;
const ALL_RINGS_BYTES: usize = 8 << 20;

pub struct OverflowSampler(Arc<Mutex<State>>);

struct State {
    streams: Vec<Stream>,
    pending_samples: Vec<PerfSample>,
}

struct Stream {
    index: usize,
    period: u64,
    /// The sum of the weights of its samples.
    sampled: u64,
    event: Event,
    ring: Ring,
}

impl OverflowSampler {
    /// Starts at the process's next `exec`.
    pub fn attach(pid: u32, sampled: &[(Name, Counter)], processors: &Processors) -> io::Result<Self> {
        let processor_count = processors.monitored.len().min(count_spare_descriptors() / sampled.len());
        if processor_count < processors.inherited_count {
            return Err(io::Error::from_raw_os_error(libc::EMFILE));
        }
        let total_bytes = ALL_RINGS_BYTES / sampled.len().next_power_of_two();
        let mut streams = Vec::new();
        for (index, (_, counter)) in sampled.iter().enumerate() {
            let open_stream = |(position, &cpu)| {
                let bytes = processors.compute_ring_bytes(position, RING_BYTES, total_bytes);
                let event = Event::open(build_attributes(counter, bytes), pid, Some(cpu))?;
                Ok(Stream { index, period: counter.period, sampled: 0, ring: Ring::new(&event, bytes)?, event })
            };
            // On a hybrid processor an event opens only on its own core type.
            let (opened, failed): (Vec<io::Result<_>>, Vec<_>) =
                processors.monitored[..processor_count].iter().enumerate().map(open_stream).partition(Result::is_ok);
            let is_out_of_memory =
                |stream: &io::Result<_>| stream.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::OutOfMemory);
            let is_failure =
                opened.is_empty() || opened.len() < processors.inherited_count && failed.iter().any(is_out_of_memory);
            for stream in if is_failure { failed } else { opened } {
                streams.push(stream?);
            }
        }
        let descriptors = streams.iter().map(|stream| stream.event.as_raw_fd()).collect();
        let state = Arc::new(Mutex::new(State { streams, pending_samples: Vec::new() }));
        let reader = Self(state.clone());
        spawn_drain_thread(descriptors, move || drop(reader.drain_and_lock()))?;
        Ok(Self(state))
    }

    fn drain_and_lock(&self) -> MutexGuard<'_, State> {
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let State { streams, pending_samples } = &mut *state;
        for Stream { index, period, sampled, ring, .. } in streams {
            let previous_length = pending_samples.len();
            ring.drain_records(|kind, body| {
                pending_samples.extend(
                    parse_sample(kind, body, |_| (Cause::Overflow(*index), *period))
                        .filter(|_| pending_samples.len() < *MAX_PENDING_SAMPLES),
                )
            });
            *sampled += (pending_samples.len() - previous_length) as u64 * *period;
        }
        state
    }

    pub fn take_samples(&self) -> Vec<PerfSample> {
        std::mem::take(&mut self.drain_and_lock().pending_samples)
    }

    /// For each event, the count that no sample represents: lost, throttled, or less than a period.
    pub fn count_unsampled_events(&self) -> Vec<u64> {
        let state = self.drain_and_lock();
        let count_stream = |stream: &Stream| stream.event.read_count().saturating_sub(stream.sampled);
        state
            .streams
            .chunk_by(|a, b| a.index == b.index)
            .map(|streams| streams.iter().map(count_stream).sum())
            .collect()
    }
}

fn build_attributes(counter: &Counter, ring_bytes: usize) -> bindings::perf_event_attr {
    let mut attributes =
        bindings::perf_event_attr { type_: counter.perf.kind, ..build_sample_attributes(counter.period, ring_bytes) };
    [attributes.config, attributes.config1, attributes.config2] = counter.perf.config;
    attributes.set_exclude_user((counter.domain & domain::USER == 0).into());
    attributes.set_exclude_kernel((counter.domain & domain::KERNEL == 0).into());
    attributes.set_exclude_hv((counter.domain & domain::HYPERVISOR == 0).into());
    attributes.set_enable_on_exec(1);
    attributes
}
