//! Timestamps for samples and bursts.
//!
//! libc's `clock_gettime` may be interposed, and an exact run can open a burst every few microseconds. So the agent
//! makes the system call itself, and reuses the result until the time stamp counter has advanced.

use stridescope_counters::read_time_stamp;
use stridescope_protocol::message::TIMESTAMP_RESOLUTION_CYCLES;

use crate::sys;

/// A thread's last reading of `CLOCK_MONOTONIC`.
#[derive(Default)]
pub struct WallClock {
    cycles: u64,
    nanoseconds: u64,
}

impl WallClock {
    pub fn read_nanoseconds(&mut self) -> u64 {
        let cycles = read_time_stamp();
        // The difference wraps to a large one if the thread has moved to a core whose counter is behind.
        if cycles.wrapping_sub(self.cycles) >= TIMESTAMP_RESOLUTION_CYCLES {
            *self = Self { cycles, nanoseconds: sys::read_wall_nanoseconds() };
        }
        self.nanoseconds
    }
}
