//! Whether the agent has detached from the process, as it does before a seccomp policy is installed.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

static IS_DETACHED: AtomicBool = AtomicBool::new(false);

/// Once this is true, interposers only pass calls on, and make no system call of their own.
#[inline]
pub fn is_detached() -> bool {
    IS_DETACHED.load(Relaxed)
}

pub fn set_detached() {
    IS_DETACHED.store(true, SeqCst);
}
