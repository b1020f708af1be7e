//! Time samples for a thread that sleeps periodically, as in a timer-driven loop.
//!
//! The agent's CPU timer fires only at the scheduler tick, and such a loop can be in phase with the tick. The
//! collector therefore samples it with a perf event, whose high-resolution timer is independent of the tick. That
//! sends the program no signal. The event sees only user code, so time in the kernel still comes from the agent.

use std::io;
use std::time::{Duration, Instant};

use stridescope_analysis::event::{Cause, PerfSample};

use crate::clock::read_monotonic_nanoseconds;
use crate::perf::{Event, Ring, bindings, build_sample_attributes, parse_sample};

const PERIOD_NANOSECONDS: u64 = 2_718_281;
const RING_BYTES: usize = 256 << 10;

/// The ring holds the samples of two polls.
const STACK_BYTES: u32 = 8000;

/// The interval between checks of a thread starts at the first value, and doubles up to the second.
const FIRST_CHECK_INTERVAL: Duration = Duration::from_millis(80);
const MAX_CHECK_INTERVAL: Duration = Duration::from_millis(1280);

/// The minimum fractions of the wall time for which a periodic thread runs and sleeps.
const MIN_RUNNING_FRACTION: f64 = 0.02;
const MIN_SLEEPING_FRACTION: f64 = 0.1;

/// Each context switch starts and stops the event's timer, which would slow a thread that switches more often.
const SWITCHES_PER_SECOND: std::ops::Range<f64> = 20.0..2500.0;

/// Two rates of wake-ups that differ by less than this fraction come from a timer.
const STEADY_RATE_TOLERANCE: f64 = 0.02;

pub struct UserTimer {
    pid: u32,
    tid: u32,
    last_check: (Instant, Option<SchedulerTotals>),
    check_interval: Duration,
    switch_rate: f64,
    /// When the thread's voluntary context switches were last counted, and their number.
    last_sleep_count: (Instant, u64),
    source: Option<(Event, Ring)>,
    /// When `source` was opened, by `CLOCK_MONOTONIC`.
    started_nanoseconds: u64,
}

/// `/proc/PID/task/TID/schedstat`.
#[derive(Clone, Copy)]
struct SchedulerTotals {
    running_nanoseconds: f64,
    runnable_nanoseconds: f64,
    switch_count: f64,
}

impl UserTimer {
    pub fn new(pid: u32, tid: u32) -> Self {
        Self {
            pid,
            tid,
            last_check: (Instant::now(), None),
            check_interval: Duration::ZERO,
            switch_rate: 0.0,
            last_sleep_count: (Instant::now(), 0),
            source: None,
            started_nanoseconds: 0,
        }
    }

    pub fn is_active(&self) -> bool {
        self.source.is_some()
    }

    /// Whether the event was sampling at this time. The agent's ring can hold samples from long before it started.
    pub fn was_active_at(&self, nanoseconds: u64) -> bool {
        self.is_active() && nanoseconds >= self.started_nanoseconds
    }

    pub fn is_check_due(&self) -> bool {
        self.last_check.0.elapsed() >= self.check_interval
    }

    /// Starts or stops the event, by how the thread has run since the last check. Returns true if it wakes at a steady
    /// rate and has no event, so that its samples may be aliased.
    pub fn check_thread(&mut self, may_start: bool) -> bool {
        let current = self.read_totals();
        let (checked_at, previous) = std::mem::replace(&mut self.last_check, (Instant::now(), current));
        self.check_interval = (2 * self.check_interval).clamp(FIRST_CHECK_INTERVAL, MAX_CHECK_INTERVAL);
        let Some((current, previous)) = current.zip(previous) else { return false };
        let seconds = checked_at.elapsed().as_secs_f64();
        let running_fraction = (current.running_nanoseconds - previous.running_nanoseconds) / 1e9 / seconds;
        let runnable_fraction = (current.runnable_nanoseconds - previous.runnable_nanoseconds) / 1e9 / seconds;
        let switch_rate = (current.switch_count - previous.switch_count) / seconds;
        let previous_rate = std::mem::replace(&mut self.switch_rate, switch_rate);
        let is_periodic = running_fraction >= MIN_RUNNING_FRACTION
            && 1.0 - running_fraction - runnable_fraction >= MIN_SLEEPING_FRACTION
            && SWITCHES_PER_SECOND.contains(&switch_rate)
            && self.measure_sleep_rate() >= SWITCHES_PER_SECOND.start;
        if switch_rate >= SWITCHES_PER_SECOND.end {
            self.stop_sampling();
        } else if is_periodic && may_start && !self.is_active() {
            self.source = self.open_source().ok();
            self.started_nanoseconds = read_monotonic_nanoseconds();
        }
        is_periodic && !self.is_active() && (switch_rate / previous_rate - 1.0).abs() < STEADY_RATE_TOLERANCE
    }

    pub fn stop_sampling(&mut self) {
        self.source = None;
    }

    pub fn take_samples(&mut self) -> Vec<PerfSample> {
        let mut samples = Vec::new();
        if let Some((_, ring)) = &mut self.source {
            ring.drain_records(|kind, body| {
                samples.extend(parse_sample(kind, body, |_| (Cause::Timer, PERIOD_NANOSECONDS)))
            });
        }
        samples
    }

    /// Voluntary context switches a second. `schedstat` counts preemptions too, and does not count stolen time.
    fn measure_sleep_rate(&mut self) -> f64 {
        let status = std::fs::read(format!("/proc/{}/task/{}/status", self.pid, self.tid)).unwrap_or_default();
        // It includes the thread's name, which can contain any bytes.
        let status = String::from_utf8_lossy(&status);
        let field = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
        let Some(count) = field.and_then(|field| field.trim().parse().ok()) else { return 0.0 };
        let (counted_at, previous) = std::mem::replace(&mut self.last_sleep_count, (Instant::now(), count));
        count.saturating_sub(previous) as f64 / counted_at.elapsed().as_secs_f64()
    }

    fn read_totals(&self) -> Option<SchedulerTotals> {
        let text = std::fs::read_to_string(format!("/proc/{}/task/{}/schedstat", self.pid, self.tid)).ok()?;
        let mut values = text.split_whitespace().map_while(|value| value.parse().ok());
        Some(SchedulerTotals {
            running_nanoseconds: values.next()?,
            runnable_nanoseconds: values.next()?,
            switch_count: values.next()?,
        })
    }

    fn open_source(&self) -> io::Result<(Event, Ring)> {
        let attributes = bindings::perf_event_attr {
            type_: bindings::PERF_TYPE_SOFTWARE,
            config: bindings::PERF_COUNT_SW_TASK_CLOCK.into(),
            sample_stack_user: STACK_BYTES,
            ..build_sample_attributes(PERIOD_NANOSECONDS, RING_BYTES)
        };
        let event = Event::open_for_thread(attributes, self.tid)?;
        let ring = Ring::new(&event, RING_BYTES)?;
        Ok((event, ring))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spin_for(duration: Duration) {
        let start = Instant::now();
        while start.elapsed() < duration {}
    }

    fn create_own_timer() -> UserTimer {
        // SAFETY: it has no preconditions.
        UserTimer::new(std::process::id(), unsafe { libc::gettid() } as u32)
    }

    #[test]
    fn a_preempted_thread_that_sleeps_once_is_not_periodic() {
        let mut timer = create_own_timer();
        std::thread::scope(|scope| {
            for _ in 0..2 * std::thread::available_parallelism().unwrap().get() {
                scope.spawn(|| spin_for(Duration::from_millis(400)));
            }
            timer.measure_sleep_rate();
            timer.check_thread(true);
            spin_for(Duration::from_millis(400));
            std::thread::sleep(Duration::from_millis(200));
            timer.check_thread(true);
        });
        assert!(!timer.is_active());
    }
}
