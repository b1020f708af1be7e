//! Sets of signals, as the kernel's 64-bit masks.

/// glibc's `SIGCANCEL`. glibc lets no program block, wait for or handle it, so timer samples reach every thread
/// and no signal set needs rewriting. Cancellations are passed on.
pub const SAMPLE_SIGNAL: i32 = 32;

/// An instruction that raises one of these has had no effect, and raises it again when it is retried.
pub const FAULT_SIGNALS: u64 = get_mask(&[libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL]);

pub const TIMER_SIGNALS: u64 = get_mask(&[libc::SIGALRM, libc::SIGVTALRM, libc::SIGPROF]);

pub const fn get_bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

pub const fn get_mask(signals: &[i32]) -> u64 {
    match signals {
        [] => 0,
        [first, rest @ ..] => get_bit(*first) | get_mask(rest),
    }
}
