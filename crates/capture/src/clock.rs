//! Relates the time stamp counter, which regions use, to `CLOCK_MONOTONIC`, which perf events use.

use stridescope_counters::read_time_stamp;

/// The system slews its clock, so the rate is measured over a recent interval of at least this length.
const MIN_RATE_INTERVAL_NANOSECONDS: u64 = 10_000_000;

pub struct Clock {
    first: ClockReading,
    earlier: ClockReading,
    recent: ClockReading,
    latest: ClockReading,
}

#[derive(Clone, Copy)]
struct ClockReading {
    cycles: u64,
    nanoseconds: u64,
}

pub fn read_monotonic_nanoseconds() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes one `timespec`.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

impl ClockReading {
    /// Keeps the fastest of several attempts, as an interrupt can occur between the reads of the two clocks.
    fn read_clocks() -> Self {
        let read_once = |_| {
            let before = read_time_stamp();
            let nanoseconds = read_monotonic_nanoseconds();
            let span = read_time_stamp().wrapping_sub(before);
            (span, before.wrapping_add(span / 2), nanoseconds)
        };
        let (_, cycles, nanoseconds) = (0..4).map(read_once).min().unwrap_or_default();
        Self { cycles, nanoseconds }
    }

    fn compute_rate_since(self, earlier: Self) -> f64 {
        self.cycles.saturating_sub(earlier.cycles).max(1) as f64
            / (self.nanoseconds - earlier.nanoseconds).max(1) as f64
    }
}

impl Clock {
    pub fn start() -> Self {
        let latest = ClockReading::read_clocks();
        Self { first: latest, earlier: latest, recent: latest, latest }
    }

    pub fn update_reading(&mut self) {
        self.latest = ClockReading::read_clocks();
        if self.latest.nanoseconds - self.recent.nanoseconds > MIN_RATE_INTERVAL_NANOSECONDS {
            self.earlier = std::mem::replace(&mut self.recent, self.latest);
        }
    }

    /// In cycles per nanosecond, over the whole run.
    pub fn compute_mean_rate(&self) -> f64 {
        self.latest.compute_rate_since(self.first)
    }

    /// The time stamp counter at `nanoseconds`, which must be a recent time of `CLOCK_MONOTONIC`.
    pub fn convert_to_cycles(&self, nanoseconds: u64) -> u64 {
        let offset_nanoseconds = nanoseconds.wrapping_sub(self.latest.nanoseconds) as i64 as f64;
        self.latest
            .cycles
            .wrapping_add_signed((offset_nanoseconds * self.latest.compute_rate_since(self.earlier)) as i64)
    }
}
