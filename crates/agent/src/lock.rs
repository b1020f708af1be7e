//! A spin lock for short critical sections. A signal handler must never wait for the code that it interrupted,
//! so the lock is taken with signals blocked unless its user says otherwise.

use core::cell::UnsafeCell;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::{collector, recovery, sys};

const SPINS_BEFORE_PAUSING: u32 = 200;

/// About 100 ms.
const PAUSES_PER_LONG_WAIT: u32 = 1500;

pub struct Lock<T> {
    is_held: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: `with_locked` lends the value to one thread at a time, and no agent state is tied to a thread.
unsafe impl<T> Sync for Lock<T> {}

impl<T> Lock<T> {
    pub const fn new(value: T) -> Self {
        Self { is_held: AtomicBool::new(false), value: UnsafeCell::new(value) }
    }

    /// After a panic the holder may never release the lock, so a waiter then abandons its own work.
    pub fn with_locked<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        let on_pause = |is_long_wait| {
            if recovery::has_failed() {
                recovery::abandon_work();
            }
            if is_long_wait {
                collector::forward_interruption();
            }
        };
        self.run_locked(on_pause, |value| {
            recovery::inject_panic_if_due();
            work(value)
        })
    }

    /// For `work` that neither panics nor waits, and a value that is valid even if half updated. A child of a raw
    /// `fork` system call takes over a lock whose holder is in the parent, if `is_foreign_process` says so.
    pub fn with_infallible<R>(&self, is_foreign_process: fn() -> bool, work: impl FnOnce(&mut T) -> R) -> R {
        let on_pause = |is_long_wait| {
            if is_long_wait && is_foreign_process() {
                self.is_held.store(false, Release);
            }
        };
        self.run_locked(on_pause, work)
    }

    #[inline]
    fn run_locked<R>(&self, on_pause: impl Fn(bool), work: impl FnOnce(&mut T) -> R) -> R {
        let mut spin_count = 0u32;
        while self.is_held.load(Relaxed) || self.is_held.swap(true, Acquire) {
            spin_count = spin_count.wrapping_add(1);
            if spin_count < SPINS_BEFORE_PAUSING {
                core::hint::spin_loop();
            } else {
                sys::sleep_briefly();
                on_pause(spin_count.is_multiple_of(PAUSES_PER_LONG_WAIT));
            }
        }
        // SAFETY: the swap above made this thread the only holder.
        let result = work(unsafe { &mut *self.value.get() });
        self.is_held.store(false, Release);
        result
    }

    /// Frees a lock whose holder does not exist in a forked child.
    ///
    /// # Safety
    /// This is the only thread, and the value is valid even if half updated, or is replaced next.
    pub unsafe fn release_after_fork(&self) {
        self.is_held.store(false, Release);
    }
}
