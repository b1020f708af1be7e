//! Opens perf events with a raw system call.

use stridescope_protocol::counters::{Counter, domain};

/// Opens the perf event of `counter` on the calling thread. A leader starts disabled. Returns the descriptor, or else
/// sets `errno`.
pub fn open_event(counter: &Counter, leader: Option<i32>) -> Option<i32> {
    const ATTRIBUTES_BYTES: u64 = 72;
    const READ_TIMES_AND_GROUP: u64 = 1 | 2 | 8;
    const CLOSE_ON_EXEC: u64 = 8;
    let excludes = |part| u64::from(counter.domain & part == 0);
    let flags = u64::from(leader.is_none())
        | excludes(domain::USER) << 4
        | excludes(domain::KERNEL) << 5
        | excludes(domain::HYPERVISOR) << 6;
    let [config, config1, config2] = counter.perf.config;
    let attributes = [
        ATTRIBUTES_BYTES << 32 | u64::from(counter.perf.kind),
        config,
        0,
        0,
        READ_TIMES_AND_GROUP,
        flags,
        0,
        config1,
        config2,
    ];
    // SAFETY: these are the first 72 bytes of a `perf_event_attr`, which is a size that the kernel accepts.
    let descriptor = unsafe {
        libc::syscall(
            libc::SYS_perf_event_open,
            &raw const attributes,
            0i64,
            -1i64,
            i64::from(leader.unwrap_or(-1)),
            CLOSE_ON_EXEC,
        )
    };
    (descriptor >= 0).then_some(descriptor as i32)
}
