//! Samples that carry enough of the user's stack to be unwound.

use std::io;
use std::os::fd::RawFd;
use std::sync::LazyLock;

use stridescope_analysis::event::{Cause, PerfSample};
use stridescope_symbols::measure_limited_memory;

use super::bindings;

/// Enough to get from the C++ library's unoptimised templates to their caller.
pub const STACK_BYTES: u32 = 768;

const USER_ADDRESSES: std::ops::Range<u64> = 1 << 16..1 << 47;

const WAKEUP_BYTES: u32 = 96 << 10;

/// `rbp`, `rsp` and `rip`, in perf's numbering. A sample in the kernel has those with which it was entered.
const REGISTERS: u64 = 1 << 6 | 1 << 7 | 1 << 8;

/// Reached only if the collector stalls. Under a memory limit the samples take at most an eighth of the available bytes.
pub static MAX_PENDING_SAMPLES: LazyLock<usize> = LazyLock::new(|| {
    let available_bytes = measure_limited_memory().map_or(usize::MAX, |usage| usage.available_bytes as usize);
    (available_bytes / 8 / (size_of::<PerfSample>() + STACK_BYTES as usize)).min(100_000)
});

pub fn build_sample_attributes(period: u64, ring_bytes: usize) -> bindings::perf_event_attr {
    use bindings::*;
    let fields = PERF_SAMPLE_IDENTIFIER
        | PERF_SAMPLE_TID
        | PERF_SAMPLE_TIME
        | PERF_SAMPLE_ADDR
        | PERF_SAMPLE_REGS_USER
        | PERF_SAMPLE_STACK_USER;

    let mut attributes = perf_event_attr {
        sample_type: fields.into(),
        sample_regs_user: REGISTERS,
        sample_stack_user: STACK_BYTES,
        ..perf_event_attr::default()
    };
    attributes.sample_period = period;
    attributes.wakeup_watermark = WAKEUP_BYTES.min(ring_bytes as u32 / 4);
    attributes.set_watermark(1);
    attributes.set_exclude_kernel(1);
    attributes.set_exclude_hv(1);
    attributes
}

/// `resolve_id` returns the cause and the weight for an event's id.
pub fn parse_sample(kind: u32, body: &[u64], resolve_id: impl FnOnce(u64) -> (Cause, u64)) -> Option<PerfSample> {
    let (
        bindings::PERF_RECORD_SAMPLE,
        &[id, pid_and_tid, nanoseconds, address, _abi, rbp, rsp, ip, _size, ref stack @ .., copied_bytes],
    ) = (kind, body)
    else {
        return None;
    };
    let (cause, weight) = resolve_id(id);
    // Unwinding needs only addresses. The rest is the program's data, which must not reach a raw recording.
    let keep_address = |&word: &u64| if USER_ADDRESSES.contains(&word) { word } else { 0 };
    let stack = stack.iter().take(copied_bytes as usize / 8).map(keep_address).collect();
    Some(PerfSample {
        pid: pid_and_tid as u32,
        tid: (pid_and_tid >> 32) as u32,
        nanoseconds,
        ip,
        address,
        cause,
        weight,
        region: 0,
        rbp,
        rsp,
        stack,
    })
}

/// The kernel drops records when a ring is full, so a dedicated thread drains the rings. `drain` keeps `events` open.
pub fn spawn_drain_thread(events: Vec<RawFd>, drain: impl Fn() + Send + 'static) -> io::Result<()> {
    let mut descriptors: Vec<_> =
        events.into_iter().map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 }).collect();
    let poll_events = move || {
        // SAFETY: the kernel writes only into the array.
        while unsafe { libc::poll(descriptors.as_mut_ptr(), descriptors.len() as u64, -1) } < 0
            || descriptors.iter().all(|descriptor| descriptor.revents & !libc::POLLIN == 0)
        {
            drain();
        }
    };
    std::thread::Builder::new().spawn(poll_events).map(drop)
}
