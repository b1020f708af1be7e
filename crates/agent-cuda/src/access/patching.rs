//! Patches and restores modules on entry to a launch function, where the driver holds no lock.
//!
//! The driver reports a launch on any but the default stream with a read lock held, and patching needs the write lock.
//! So patching from that report deadlocks.

use alloc::string::String;
use alloc::vec::Vec;
use core::cell::Cell;
use core::time::Duration;
use std::sync::{Condvar, Mutex, PoisonError};

use super::api::EntryPoint;
use super::launches::{Launches, PatchChange};
use super::{lock_launches, module};
use crate::bridge::lock_mutex;

/// Another thread's launch can block on a full queue, for as long as a kernel runs. A change is skipped after this.
const EXCLUSION_TIMEOUT: Duration = Duration::from_secs(1);

/// A reader-writer lock with a timeout: launch functions are its readers, so no code changes during a launch.
static EXCLUSION: (Mutex<Exclusion>, Condvar) =
    (Mutex::new(Exclusion { launch_count: 0, is_patching: false }), Condvar::new());

struct Exclusion {
    launch_count: usize,
    is_patching: bool,
}

/// A launch function that has not returned.
#[derive(Clone, Copy, Default)]
pub struct ActiveCall {
    /// `None` for a graph.
    pub entry_point: Option<EntryPoint>,
    /// Whether a module that the driver loads lazily during the call must be patched.
    pub needs_patches: bool,
}

std::thread_local! {
    static ACTIVE_CALL: Cell<Option<ActiveCall>> = const { Cell::new(None) };
}

pub fn get_active_call() -> ActiveCall {
    ACTIVE_CALL.get().unwrap_or_default()
}

/// Applies the changes that `plan_changes` returns. No other thread changes a module until `exit_call`.
pub fn enter_call(plan_changes: impl Fn(&Launches) -> (ActiveCall, Vec<PatchChange>)) -> Result<(), String> {
    exit_call();
    let (state, changed) = &EXCLUSION;
    let wait_for_patching =
        || changed.wait_while(lock_mutex(state), |state| state.is_patching).unwrap_or_else(PoisonError::into_inner);
    wait_for_patching().launch_count += 1;
    let (call, changes) = plan_changes(&lock_launches());
    ACTIVE_CALL.set(Some(call));
    if changes.is_empty() {
        return Ok(());
    }
    exit_call();
    let mut guard = wait_for_patching();
    guard.is_patching = true;
    let waited = changed.wait_timeout_while(guard, EXCLUSION_TIMEOUT, |state| state.launch_count > 0);
    let is_exclusive = waited.unwrap_or_else(PoisonError::into_inner).0.launch_count == 0;
    // Another thread may have changed modules meanwhile.
    let (call, changes) = plan_changes(&lock_launches());
    let outcome = if is_exclusive { apply_changes(changes) } else { Ok(()) };
    let mut guard = lock_mutex(state);
    guard.is_patching = false;
    guard.launch_count += 1;
    changed.notify_all();
    ACTIVE_CALL.set(Some(call));
    outcome
}

pub fn exit_call() {
    if ACTIVE_CALL.take().is_some() {
        let mut state = lock_mutex(&EXCLUSION.0);
        state.launch_count -= 1;
        if state.is_patching {
            EXCLUSION.1.notify_all();
        }
    }
}

/// A change that fails does not stop the others.
pub fn apply_changes(changes: Vec<PatchChange>) -> Result<(), String> {
    let apply_change = |change: PatchChange| {
        if change.is_patched { module::patch_module(change.module) } else { module::unpatch_module(change.module) }
            .map(|()| lock_launches().record_change(change))
    };
    changes.into_iter().map(apply_change).fold(Ok(()), Result::and)
}
