//! The program's signal actions, and the wrappers that the kernel has in their place.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use super::SIGNAL_COUNT;
use super::entry::{get_wrapper_address, return_to_kernel};
use crate::lock::Lock;
use crate::signal_set::{SAMPLE_SIGNAL, TIMER_SIGNALS, get_bit, get_mask};
use crate::{Process, sys};

pub const SA_RESTORER: i32 = 0x0400_0000;

/// glibc's `SIGSETXID`, whose handler does not use its context.
const SET_ID_SIGNAL: i32 = 33;

/// The default action of these dumps core, which must show the program's own registers.
const CORE_SIGNALS: u64 = {
    use libc::*;
    get_mask(&[SIGQUIT, SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGSEGV, SIGXCPU, SIGXFSZ, SIGSYS])
};

/// The program's action for each signal whose handler is the wrapper.
static ACTIONS: Lock<[Action; SIGNAL_COUNT as usize + 1]> = Lock::new([Action::DEFAULT; _]);

/// The signals that may have an unwrapped handler, which must not interrupt the wrapper of a timer sample. Those of the
/// program's own timers, as for gprof, would do so immediately, so they are in the set until they are wrapped.
static UNWRAPPED: AtomicU64 = AtomicU64::new(TIMER_SIGNALS);

/// The kernel's `struct sigaction`.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Action {
    pub handler: usize,
    pub flags: u64,
    pub restorer: usize,
    pub mask: u64,
}

impl Action {
    pub const DEFAULT: Self = Self { handler: libc::SIG_DFL, flags: 0, restorer: 0, mask: 0 };

    pub fn has_flag(&self, flag: i32) -> bool {
        self.flags & widen_flags(flag) != 0
    }

    pub fn is_handled(&self) -> bool {
        self.handler > libc::SIG_IGN
    }

    /// The action that the kernel gets. It keeps the mask, as only the kernel knows the one that `sigsuspend`
    /// or `ppoll` had set, to which the handler's is added.
    fn create_wrapper(self, signal: i32) -> Self {
        let dumps_core = self.handler == libc::SIG_DFL && CORE_SIGNALS & get_bit(signal) != 0;
        if !(self.is_handled() || dumps_core || signal == SAMPLE_SIGNAL) {
            return self;
        }
        let restart = if signal == SAMPLE_SIGNAL { libc::SA_RESTART } else { 0 };
        Self {
            handler: get_wrapper_address(),
            flags: self.flags & !widen_flags(libc::SA_RESETHAND)
                | widen_flags(libc::SA_SIGINFO | libc::SA_ONSTACK | SA_RESTORER | restart),
            // glibc's restorer could take a page fault that the program would not have had.
            restorer: return_to_kernel as *const () as usize,
            mask: self.mask | if signal == SAMPLE_SIGNAL { get_sample_mask() } else { get_bit(SAMPLE_SIGNAL) },
        }
    }
}

/// What the kernel blocks as it delivers a timer sample.
pub fn get_sample_mask() -> u64 {
    get_bit(SAMPLE_SIGNAL) | UNWRAPPED.load(Relaxed)
}

pub fn is_sample_signal_wrapped() -> bool {
    swap_in_kernel(SAMPLE_SIGNAL, None).is_ok_and(|action| is_wrapper(action.handler))
}

fn update_unwrapped(update: impl FnOnce(u64) -> u64) {
    with_entry(SAMPLE_SIGNAL, |entry| {
        let signals = update(UNWRAPPED.load(Relaxed));
        (UNWRAPPED.swap(signals, Relaxed) != signals && is_sample_signal_wrapped()).then_some(())?;
        swap_in_kernel(SAMPLE_SIGNAL, Some(entry.create_wrapper(SAMPLE_SIGNAL))).ok()
    });
}

/// For after a change of the action for `signal`.
fn check_if_wrapped(signal: i32) {
    let is_listed = (1..=SIGNAL_COUNT).contains(&signal) && UNWRAPPED.load(Relaxed) & get_bit(signal) != 0;
    if is_listed && swap_in_kernel(signal, None).is_ok_and(|action| is_wrapper(action.handler)) {
        update_unwrapped(|signals| signals & !get_bit(signal));
    }
}

fn widen_flags(flags: i32) -> u64 {
    u64::from(flags as u32)
}

pub fn is_wrapper(handler: usize) -> bool {
    handler == get_wrapper_address()
}

pub fn swap_in_kernel(signal: i32, new: Option<Action>) -> Result<Action, i64> {
    let mut old = Action::DEFAULT;
    let new = new.as_ref().map_or(0, |new| core::ptr::from_ref(new) as u64);
    // SAFETY: both have the kernel's layout.
    let result = unsafe { sys::make_syscall(libc::SYS_rt_sigaction, [signal as u64, new, &raw mut old as u64, 8]) };
    if result < 0 { Err(result) } else { Ok(old) }
}

/// Signals must be blocked.
fn with_entry<R>(signal: i32, work: impl FnOnce(&mut Action) -> Option<R>) -> Option<R> {
    let is_valid = (1..=SIGNAL_COUNT).contains(&signal);
    ACTIONS.with_infallible(
        || Process::get_current().is_none(),
        |actions| actions.get_mut(signal as usize).filter(|_| is_valid).and_then(work),
    )
}

/// The action for one delivery of `signal`, which `SA_RESETHAND` uses up.
pub fn take_action(signal: i32) -> Action {
    let take = |entry: &mut Action| {
        let action = *entry;
        if action.is_handled() && action.has_flag(libc::SA_RESETHAND) {
            let default = Action { handler: libc::SIG_DFL, ..action };
            let is_own_table = Process::get_current().is_some();
            swap_in_kernel(signal, Some(if is_own_table { default.create_wrapper(signal) } else { default })).ok()?;
            *entry = if is_own_table { default } else { action };
        }
        Some(action)
    };
    with_entry(signal, take).unwrap_or(Action::DEFAULT)
}

/// Wraps whatever action the kernel now has for `signal`. Returns the one that the wrapper represented until now.
pub fn wrap_action(signal: i32) -> Option<Action> {
    // A child of `vfork` shares the table with its parent, but has handlers of its own.
    let is_own_table = Process::get_current().is_some();
    with_entry(signal, |entry| {
        let previous = *entry;
        let mut action = swap_in_kernel(signal, None).ok()?;
        let mut installed = action;
        while is_own_table && !is_wrapper(action.handler) && action.create_wrapper(signal) != installed {
            *entry = action;
            let replaced = swap_in_kernel(signal, Some(action.create_wrapper(signal))).ok()?;
            // Another thread may have set a newer action since the query.
            (installed, action) =
                (action.create_wrapper(signal), if replaced == installed { action } else { replaced });
        }
        Some(previous)
    })
    .inspect(|_| check_if_wrapped(signal))
}

pub fn wrap_all_actions() {
    (1..=SIGNAL_COUNT).filter(|&signal| signal != SET_ID_SIGNAL).for_each(|signal| _ = wrap_action(signal));
}

/// Restores the program's own actions in the kernel.
pub fn unwrap_all_actions() {
    for signal in 1..=SIGNAL_COUNT {
        with_entry(signal, |entry| {
            // A timer sample may still be pending.
            let handler = if signal == SAMPLE_SIGNAL && !entry.is_handled() { libc::SIG_IGN } else { entry.handler };
            swap_in_kernel(signal, None).ok().filter(|action| is_wrapper(action.handler))?;
            swap_in_kernel(signal, Some(Action { handler, ..*entry })).ok()
        });
    }
}

/// The signals whose handlers were installed past the interposers: by a raw system call, by glibc itself, or from
/// a library that binds to libc directly. Their owner would read the wrapper back, so they are not adopted.
pub fn find_unwrapped_handlers() -> u64 {
    let is_unwrapped = |&signal: &i32| {
        signal != SET_ID_SIGNAL
            && swap_in_kernel(signal, None).is_ok_and(|action| action.is_handled() && !is_wrapper(action.handler))
    };
    let found = (1..=SIGNAL_COUNT).filter(is_unwrapped).fold(0, |mask, signal| mask | get_bit(signal));
    update_unwrapped(|signals| signals | found);
    found
}

/// # Safety
/// This is the only thread.
pub unsafe fn reset_after_fork() {
    // SAFETY: there is one thread, and any bytes are valid actions.
    unsafe { ACTIONS.release_after_fork() };
}

/// Makes an `rt_sigaction` call for the program, so that the kernel never holds a bare handler. Returns `None` for bad
/// arguments, which are for the kernel to reject.
pub fn emulate_sigaction(signal: i32, new: u64, old: u64) -> Option<i64> {
    if [new, old].iter().any(|&address| address != 0 && !(sys::is_readable(address) && sys::is_readable(address + 24)))
    {
        return None;
    }
    // SAFETY: the memory is readable, and any bytes are a valid action.
    let new = (new != 0).then(|| unsafe { (new as *const Action).read_unaligned() });
    with_entry(signal, |entry| {
        // `siginterrupt` and `system` put back what a native query gave them, which is the wrapper.
        let new = new.map(|new| if is_wrapper(new.handler) { *entry } else { new });
        let previous = match swap_in_kernel(signal, new.map(|new| new.create_wrapper(signal))) {
            Ok(previous) if is_wrapper(previous.handler) => *entry,
            Ok(previous) => previous,
            Err(error) => return Some(error),
        };
        if let Some(new) = new.filter(|new| is_wrapper(new.create_wrapper(signal).handler)) {
            *entry = Action { mask: new.mask & !get_mask(&[libc::SIGKILL, libc::SIGSTOP]), ..new };
        }
        if old != 0 {
            // SAFETY: the program gave this address for the result.
            unsafe { (old as *mut Action).write_unaligned(previous) };
        }
        Some(0)
    })
    .inspect(|_| check_if_wrapped(signal))
}
