//! Samples the program's page faults: every fault at a low rate, and about one in 37 at a high rate.
//!
//! A period cannot be changed in the copies that threads inherit. So there are two events, and one
//! of them is enabled at a time. Together they count every fault.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Instant, SystemTime};

use stridescope_profile::diagnostic::CounterDiagnostic;

use stridescope_analysis::FaultTotals;
use stridescope_analysis::event::{Cause, PerfSample};

use crate::perf::{
    Event, MAX_PENDING_SAMPLES, Processors, Ring, STACK_BYTES, bindings, build_sample_attributes,
    count_spare_descriptors, parse_sample, spawn_drain_thread,
};

/// Primes, so that a loop over a few arrays does not alias with the period. Each run picks one at random.
const COARSE_PERIODS: [u64; 5] = [31, 37, 41, 43, 47];

/// The capacity and the refill rate of the token bucket for samples with a period of 1.
const MAX_FINE_SAMPLES: f64 = 2000.0;
const FINE_SAMPLES_PER_SECOND: f64 = 300.0;

/// The maximum size of one ring and of all rings together: by default, and under `--exact`.
const RING_BYTES: [usize; 2] = [512 << 10, 4 << 20];
const ALL_RINGS_BYTES: [usize; 2] = [4 << 20, 32 << 20];

const FINE: usize = 0;
const COARSE: usize = 1;
const MAJOR: usize = 2;

/// While the two events are switched, neither counts. Unmonitored faults below this fraction are attributed to that.
const MAX_SWITCHING_LOSS: f64 = 0.05;

/// Minor faults, then major ones.
#[derive(Clone, Copy)]
pub struct Totals {
    pub counted: [u64; 2],
    /// The weights of the samples that were collected.
    pub sampled: [u64; 2],
    pub lost_samples: u64,
    pub is_exact: bool,
    /// How many of `counted` no sampling event was open for, and why.
    unmonitored: Option<(u64, UnmonitoredReason)>,
}

#[derive(Clone, Copy)]
enum UnmonitoredReason {
    ResourceLimits,
    Affinity,
}

pub fn diagnose_faults(totals: Option<&Totals>, denial_reason: Option<&str>) -> Option<CounterDiagnostic> {
    match denial_reason {
        Some(reason) => Some(CounterDiagnostic::FaultSamplingDenied { reason: reason.to_owned() }),
        None => Some(totals?.lost_samples)
            .filter(|&count| count > 0)
            .map(|count| CounterDiagnostic::LostFaultSamples { count }),
    }
}

impl Totals {
    pub fn describe_for_analysis(self) -> FaultTotals {
        FaultTotals { counted: self.counted, sampled: self.sampled, is_exact: self.is_exact }
    }

    pub fn diagnose_unmonitored_faults(&self) -> Option<CounterDiagnostic> {
        let tolerance = if self.is_exact { 0.0 } else { MAX_SWITCHING_LOSS * self.counted[0] as f64 };
        let (count, reason) = self.unmonitored.filter(|&(count, _)| count as f64 > tolerance)?;
        Some(match reason {
            UnmonitoredReason::ResourceLimits => CounterDiagnostic::FaultsBeyondLimits { count },
            UnmonitoredReason::Affinity => CounterDiagnostic::FaultsOutsideAffinity { count },
        })
    }
}

pub struct FaultSampler(Arc<Mutex<State>>);

struct State {
    processors: Vec<Processor>,
    /// If some faults cannot be sampled: counters of minor and major faults on any processor, and the reason.
    fallback: Option<([Event; 2], UnmonitoredReason)>,
    periods: [u64; 3],
    pending_samples: Vec<PerfSample>,
    totals: Totals,
    /// The remaining tokens, and the time of the last refill. `None` if every fault is sampled.
    token_bucket: Option<(f64, Instant)>,
    is_coarse: bool,
}

struct Processor {
    /// The fine event is always open.
    events: [Option<Event>; 3],
    ids: [Option<u64>; 3],
    ring: Ring,
    /// The sum of the weights of its minor fault samples.
    sampled: u64,
}

impl FaultSampler {
    /// Starts at the process's next `exec`.
    pub fn attach(pid: u32, is_exact: bool, selection: &Processors) -> io::Result<Self> {
        let seed = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros() as usize;
        let periods = [1, COARSE_PERIODS[seed % COARSE_PERIODS.len()], 1];
        // Two descriptors are for the fallback. Major faults are rare, so their events are the first to be omitted.
        let spare_descriptors = count_spare_descriptors().saturating_sub(2);
        let minor_event_count = if is_exact { 1 } else { 2 };
        let has_major = selection.inherited_count * (minor_event_count + 1) <= spare_descriptors;
        let max_processors = spare_descriptors / (minor_event_count + usize::from(has_major));
        let mut processors = Vec::new();
        for (index, &cpu) in selection.monitored.iter().enumerate().take(max_processors.max(1)) {
            let mode = usize::from(is_exact);
            let bytes = selection.compute_ring_bytes(index, RING_BYTES[mode], ALL_RINGS_BYTES[mode]);
            match Processor::new(pid, cpu, periods, [true, !is_exact, has_major], bytes) {
                Ok(processor) => processors.push(processor),
                Err(error) if processors.is_empty() => return Err(error),
                Err(_) => break,
            }
        }
        let reason = if !has_major || processors.len() < selection.monitored.len() {
            Some(UnmonitoredReason::ResourceLimits)
        } else {
            (!selection.is_complete).then_some(UnmonitoredReason::Affinity)
        };
        let open_counter = |event| Event::open(build_attributes(event, 0, 0), pid, None);
        let fallback = match reason {
            Some(reason) => Some(([open_counter(FINE)?, open_counter(MAJOR)?], reason)),
            None => None,
        };
        let descriptors =
            processors.iter().flat_map(|processor| &processor.events[FINE]).map(Event::as_raw_fd).collect();
        let totals = Totals { counted: [0; 2], sampled: [0; 2], lost_samples: 0, is_exact: true, unmonitored: None };
        let token_bucket = (!is_exact).then(|| (MAX_FINE_SAMPLES, Instant::now()));
        let state = Arc::new(Mutex::new(State {
            processors,
            fallback,
            periods,
            pending_samples: Vec::new(),
            totals,
            token_bucket,
            is_coarse: false,
        }));
        let reader = Self(state.clone());
        spawn_drain_thread(descriptors, move || reader.lock_state().drain_rings())?;
        Ok(Self(state))
    }

    fn lock_state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The samples of every fault up to now.
    pub fn take_samples(&self) -> Vec<PerfSample> {
        let mut state = self.lock_state();
        state.drain_rings();
        std::mem::take(&mut state.pending_samples)
    }

    pub fn read_totals(&self) -> Totals {
        let state = self.lock_state();
        // Read first, so that the faults between the reads do not count as unmonitored.
        let fallback_counts =
            state.fallback.as_ref().map(|(counters, reason)| (counters.each_ref().map(Event::read_count), *reason));
        let sum_counts = |event: usize| {
            state.processors.iter().map(|processor| count_events(&processor.events[event..=event])).sum::<u64>()
        };
        let monitored = [sum_counts(FINE) + sum_counts(COARSE), sum_counts(MAJOR)];
        let Some((fallback_counts, reason)) = fallback_counts else {
            return Totals { counted: monitored, ..state.totals };
        };
        let counted = [0, 1].map(|index| monitored[index].max(fallback_counts[index]));
        let unmonitored_count = counted.iter().sum::<u64>() - monitored.iter().sum::<u64>();
        Totals { counted, unmonitored: Some((unmonitored_count, reason)), ..state.totals }
    }
}

impl Processor {
    fn new(pid: u32, cpu: usize, periods: [u64; 3], is_used: [bool; 3], ring_bytes: usize) -> io::Result<Self> {
        let open_event =
            |event: usize| Event::open(build_attributes(event, periods[event], ring_bytes), pid, Some(cpu));
        let fine = open_event(FINE)?;
        let ring = Ring::new(&fine, ring_bytes)?;
        let mut events = [None, None, None];
        for event in [COARSE, MAJOR].into_iter().filter(|&event| is_used[event]) {
            events[event].insert(open_event(event)?).redirect_output(&fine)?;
        }
        events[FINE] = Some(fine);
        Ok(Self { ids: events.each_ref().map(|event| event.as_ref().map(Event::get_id)), events, ring, sampled: 0 })
    }
}

/// With a `period` of 0 the event only counts.
fn build_attributes(event: usize, period: u64, ring_bytes: usize) -> bindings::perf_event_attr {
    use bindings::*;
    let mut attributes = perf_event_attr {
        type_: PERF_TYPE_SOFTWARE,
        config: if event == MAJOR { PERF_COUNT_SW_PAGE_FAULTS_MAJ } else { PERF_COUNT_SW_PAGE_FAULTS_MIN }.into(),
        ..build_sample_attributes(period, ring_bytes)
    };
    attributes.set_enable_on_exec((event != COARSE).into());
    attributes
}

fn count_events(events: &[Option<Event>]) -> u64 {
    events.iter().flatten().map(Event::read_count).sum()
}

impl State {
    fn drain_rings(&mut self) {
        let mut fine_samples = 0;
        for Processor { events, ids, ring, sampled } in &mut self.processors {
            let first_index = self.pending_samples.len();
            let mut add_record = |kind, body: &[u64]| {
                let find_event = |id| ids.iter().position(|&other| other == Some(id)).unwrap_or(FINE);
                let resolve_id = |id| {
                    (
                        if find_event(id) == MAJOR { Cause::MajorFault } else { Cause::MinorFault },
                        self.periods[find_event(id)],
                    )
                };
                if let Some(sample) = parse_sample(kind, body, resolve_id)
                    .filter(|_| self.pending_samples.len() < (*MAX_PENDING_SAMPLES).max(first_index + 1))
                {
                    let is_major = sample.cause == Cause::MajorFault;
                    self.totals.sampled[usize::from(is_major)] += sample.weight;
                    *sampled += if is_major { 0 } else { sample.weight };
                    fine_samples += u32::from(!is_major && sample.weight == 1);
                    self.pending_samples.push(sample);
                }
            };
            // The kernel reports a loss only with the next record, which may never come. The counts show it immediately.
            let is_overrun =
                ring.drain_records(&mut add_record) < 2 * STACK_BYTES as usize || first_index >= *MAX_PENDING_SAMPLES;
            let counted = is_overrun.then(|| count_events(&events[FINE..=COARSE]));
            if is_overrun {
                ring.drain_records(&mut add_record);
            }
            // The last sample before a loss is the best estimate of the lost ones.
            if let Some((counted, last)) = counted
                .zip(self.pending_samples[first_index..].iter_mut().rfind(|sample| sample.cause == Cause::MinorFault))
            {
                let lost = counted.saturating_sub(*sampled);
                for total in
                    [&mut last.weight, &mut *sampled, &mut self.totals.sampled[0], &mut self.totals.lost_samples]
                {
                    *total += lost;
                }
            }
        }
        self.totals.is_exact &= self.totals.lost_samples == 0;
        let Some((tokens, last_refill)) = &mut self.token_bucket else { return };
        let new_tokens =
            std::mem::replace(last_refill, Instant::now()).elapsed().as_secs_f64() * FINE_SAMPLES_PER_SECOND;
        *tokens = (*tokens + new_tokens - f64::from(fine_samples)).clamp(0.0, MAX_FINE_SAMPLES);
        let should_switch = if self.is_coarse { *tokens >= MAX_FINE_SAMPLES / 2.0 } else { *tokens == 0.0 };
        if should_switch {
            self.is_coarse = !self.is_coarse;
            self.totals.is_exact = false;
            for Processor { events, .. } in &self.processors {
                let [old, new] = if self.is_coarse { [FINE, COARSE] } else { [COARSE, FINE] };
                events[old].iter().for_each(|event| event.set_enabled(false));
                events[new].iter().for_each(|event| event.set_enabled(true));
            }
        }
    }
}
