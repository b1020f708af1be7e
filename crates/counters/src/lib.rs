//! Access to perf, PAPI and time stamp counters. The collector probes an event with the code that the agent counts it
//! with.
#![no_std]

pub mod page;
pub mod papi;
pub mod perf;

#[inline]
pub fn read_time_stamp() -> u64 {
    // SAFETY: every x86-64 processor has the instruction.
    unsafe { core::arch::x86_64::_rdtsc() }
}
