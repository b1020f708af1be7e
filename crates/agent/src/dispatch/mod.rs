//! Decides where a thread goes next each time it leaves translated code or makes a clean call.

pub mod sampling;
pub mod seccomp;
pub mod signals;
pub mod switch;
mod system_call;

use stridescope_protocol::session::ErrorFlag;

use self::system_call::{is_forking, prepare_system_call};
use crate::clean_call::{CleanCallBody, get_clean_call_address};
use crate::registers::ProgramState;
use crate::signal_set::{self, FAULT_SIGNALS};
use crate::translate::{CURSOR, Exit, Link, Position, Variant};
use crate::{Thread, detach, recovery, sys, tcb};

/// Called by the switch, on the thread's dispatch stack, with signals blocked.
pub extern "C" fn dispatch_thread() {
    // SAFETY: only tracked threads reach the switch, and with signals blocked nothing else uses these.
    let (thread, mut state) = unsafe {
        let tcb = tcb::get_current();
        (&mut *Thread::get_current(), ProgramState { registers: (*tcb).registers, signal_mask: (*tcb).signal_mask })
    };
    let was_in_burst = thread.burst.variant.is_some();
    thread.locals.run_uncounted(|| choose_next_state(thread, &mut state));
    if was_in_burst && thread.burst.variant.is_none() && thread.deferred_signals != 0 && !detach::is_detached() {
        signals::unblock_after_switch(thread, &mut state);
    }
    // SAFETY: as above.
    unsafe {
        ((*tcb::get_current()).registers, (*tcb::get_current()).signal_mask) = (state.registers, state.signal_mask)
    };
}

fn choose_next_state(thread: &mut Thread, state: &mut ProgramState) {
    let cache = thread.process.translation.get_cache();
    state.registers.rip = switch::get_entry_point(cache);
    let exit = cache.and_then(|cache| cache.read_exit(state.registers.rip));
    // A handler that was installed past the interposers runs natively, on top of an open burst.
    let is_nested = leave_translation(thread, state).is_none() && thread.burst.variant.is_some();

    let mut link = None;
    match exit {
        None | Some(Exit::AfterSystemCall) => {}
        Some(Exit::Branch(branch)) => link = Some(branch),
        Some(Exit::Limit) => {
            thread.postponed_timers = 0;
            run_protected(thread, state, |thread, _| thread.on_limit());
        }
        Some(Exit::StaleCode) => {
            run_protected(thread, state, |thread, state| thread.process.invalidate_code_at(state.registers.rip))
        }
        Some(Exit::TrapFlag) => {
            return run_protected(thread, state, |thread, _| end_burst(thread, ErrorFlag::TrapFlag));
        }
        Some(Exit::SystemCall { plain, forking }) => {
            run_protected(thread, state, |thread, _| thread.publish_burst(true));
            if !(thread.process.collector.is_exact() || thread.is_stress_action_due()) {
                return;
            }
            if state.registers.get_system_call().0 == libc::SYS_rt_sigreturn {
                return_from_handler(thread, state);
            }
            let call_address = state.registers.rip;
            run_protected(thread, state, prepare_system_call);
            if state.registers.rip == call_address {
                if thread.process.collector.is_reading() {
                    state.registers.rip = if is_forking(&state.registers) { forking } else { plain };
                }
                return;
            }
        }
    }
    if state.registers.rip == get_clean_call_address() {
        link = None;
        run_protected(thread, state, |thread, state| {
            if !is_nested {
                thread.publish_burst(true);
            }
            // SAFETY: the clean call's argument is a live `CleanCallBody`.
            unsafe { (*(state.registers.rdi as *mut CleanCallBody))(Some((thread, &state.registers))) };
        });
        // SAFETY: the clean call's return address is on the stack.
        state.registers.rip = unsafe { (state.registers.rsp as *const u64).read() };
        state.registers.rsp += 8;
        if is_nested || Thread::get_current().is_null() {
            return;
        }
    }
    run_protected(thread, state, |thread, state| match thread.burst.variant {
        Some(variant) => run_translated(thread, state, variant, link),
        None if thread.is_entering_immediately() || thread.synchronized_burst > 0 => enter_translation(thread, state),
        None => {}
    });
    thread.synchronized_burst = 0;
}

/// If `work` fails, the burst is discarded and the thread continues natively from `state`.
fn run_protected(thread: &mut Thread, state: &mut ProgramState, work: impl FnOnce(&mut Thread, &mut ProgramState)) {
    // SAFETY: 0 keeps the current stack.
    unsafe { run_protected_on_stack(0, thread, state, work) }
}

/// Like [`run_protected`], for a signal handler, whose stack may be a small one of the program's.
pub fn run_from_signal(thread: &mut Thread, state: &mut ProgramState, work: fn(&mut Thread, &mut ProgramState)) {
    // SAFETY: the dispatch stack is only in use while signals are blocked, and the TCB is this thread's own.
    let run = || unsafe { run_protected_on_stack((*tcb::get_current()).stack_top, thread, state, work) };
    // SAFETY: the thread is tracked.
    unsafe { &*(*tcb::get_current()).own_locals }.run_uncounted(run);
}

/// # Safety
/// As for [`recovery::catch_failure_on_stack`].
unsafe fn run_protected_on_stack(
    stack_top: u64,
    thread: &mut Thread,
    state: &mut ProgramState,
    work: impl FnOnce(&mut Thread, &mut ProgramState),
) {
    let mut next = *state;
    // SAFETY: the caller guarantees the validity of the stack.
    if unsafe { recovery::catch_failure_on_stack(stack_top, || work(thread, &mut next)) }.is_some() {
        *state = next;
    } else {
        *state = get_native_state(thread, state);
        thread.discard_burst();
    }
}

/// Turns any state into the one that the program would have had. If it was inside a burst,
/// returns how far that had got.
fn convert_to_native(thread: &Thread, state: &mut ProgramState) -> Option<Position> {
    let cache = thread.process.translation.get_cache();
    switch::rewind_context(&mut state.registers, cache);
    let position = cache?.recover_state(&mut state.registers)?;
    state.signal_mask = thread.program_signal_mask;
    Some(position)
}

pub fn get_native_state(thread: &Thread, state: &ProgramState) -> ProgramState {
    let mut native = *state;
    convert_to_native(thread, &mut native);
    native
}

/// Makes a state native, leaving its burst open. Returns its position if it was inside one.
pub fn leave_translation(thread: &mut Thread, state: &mut ProgramState) -> Option<Position> {
    convert_to_native(thread, state).inspect(|&position| thread.stop_at(position, &state.registers))
}

/// Starts a burst at a native state, if it can.
pub fn enter_translation(thread: &mut Thread, state: &mut ProgramState) {
    if thread.burst.variant.is_some() || state.registers.rip == get_clean_call_address() {
        return;
    }
    if !thread.is_capturing() {
        thread.burst.is_contiguous = false;
    } else if state.registers.is_single_stepping() {
        end_burst(thread, ErrorFlag::TrapFlag);
    } else if !thread.process.collector.is_exact() && !defer_unwrapped_handlers(thread) {
        end_burst(thread, ErrorFlag::UnwrappedHandler);
    } else if thread.process.allows_bursts() && thread.open_burst(&state.registers) {
        // A thread that suspends bursts waits only for those that it finds open.
        if !thread.process.allows_bursts() {
            thread.record_gap();
            return thread.publish_burst(false);
        }
        run_translated(thread, state, Variant::Record, None);
    } else {
        thread.record_gap();
        thread.burst.is_contiguous = false;
    }
}

/// A sampled burst is short and makes no system call, so such a handler can wait for its end. A fault's cannot.
fn defer_unwrapped_handlers(thread: &mut Thread) -> bool {
    thread.deferred_signals = signals::find_unwrapped_handlers();
    thread.deferred_signals & (FAULT_SIGNALS | signal_set::get_bit(libc::SIGTRAP)) == 0
}

fn end_burst(thread: &mut Thread, reason: ErrorFlag) {
    thread.process.collector.report_error(reason);
    thread.record_gap();
    thread.publish_burst(false);
}

/// Points a native state at its translation. If there is none, the burst ends.
fn run_translated(thread: &mut Thread, state: &mut ProgramState, variant: Variant, link: Option<Link>) {
    let process = thread.process;
    let registers = &mut state.registers;
    let started = sys::read_thread_cpu_nanoseconds();
    let code = process.translation.get_translation(process, registers.rip, variant, link);
    let may_continue = thread.add_translation_time(sys::read_thread_cpu_nanoseconds() - started);
    match code {
        Ok(code) if may_continue => {
            // SAFETY: the TCB is this thread's own.
            unsafe { (*tcb::get_current()).spills[CURSOR.number()] = registers[CURSOR] };
            registers[CURSOR] = thread.burst.cursor;
            registers.rip = code;
            // A blocked fault would kill the process in translated code, with no chance to make its state native.
            thread.program_signal_mask = state.signal_mask;
            state.signal_mask = state.signal_mask & !FAULT_SIGNALS | thread.deferred_signals | thread.postponed_timers;
        }
        Ok(_) => thread.publish_burst(false),
        Err(reason) => end_burst(thread, reason),
    }
}

fn return_from_handler(thread: &mut Thread, state: &ProgramState) -> ! {
    thread.burst.is_contiguous = false;
    let redirect = |interrupted: &mut ProgramState| {
        run_protected(thread, interrupted, enter_translation);
        thread.locals.set_counting(true);
    };
    // SAFETY: the program is returning from a handler, so its stack holds the context.
    unsafe { signals::return_from_handler(state.registers.rsp, redirect) }
}
