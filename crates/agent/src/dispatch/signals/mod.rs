//! Interposes between the kernel and the program's signal handlers.
//!
//! Every handled signal arrives here first, on the agent's signal stack. The context is made native and the frame is
//! copied to where the kernel would have put it, so the program's handler can unwind, `siglongjmp`, or edit the context
//! and return, just as it does natively.

mod actions;
mod entry;
mod frame;
mod restart;

pub use self::actions::{
    Action, emulate_sigaction, find_unwrapped_handlers, is_wrapper, reset_after_fork, unwrap_all_actions, wrap_action,
    wrap_all_actions,
};
use self::frame::SignalFrame;
use super::{sampling, switch};
use crate::registers::ProgramState;
use crate::signal_set::{FAULT_SIGNALS, SAMPLE_SIGNAL, TIMER_SIGNALS, get_bit};
use crate::{Thread, dispatch, sys};

pub use self::frame::{AlternateStack, Context};
pub use self::restart::Interruption;

const SIGNAL_COUNT: i32 = 64;

/// In `si_errno`, marks a timer signal that the agent sent itself.
const RETRY: i32 = 1;

/// Runs with all signals blocked. `entry_mask` is the mask that the kernel set for the handler.
extern "C" fn handle_signal(frame: &mut SignalFrame, entry_mask: u64) -> ! {
    // SAFETY: signals are blocked wherever else this state is borrowed, and they are here too.
    let thread = Thread::is_tracked().then(|| unsafe { &mut *Thread::get_current() });
    let next = process_frame(frame, entry_mask, thread);
    // SAFETY: the context is the kernel's own but for the registers and the mask, and nothing here needs dropping.
    unsafe { next.resume_execution() }
}

/// Returns the context to continue in: that of the program's handler, or the interrupted one.
fn process_frame(frame: &mut SignalFrame, mut entry_mask: u64, mut thread: Option<&mut Thread>) -> Context {
    // SAFETY: the earlier frame is further up the stack, and its wrapper has not started to use it.
    match frame.find_interrupted_frame().map(|earlier| unsafe { &mut *earlier }) {
        Some(earlier) if is_timer_sample(&earlier.info) => {
            return deliver_in_place_of_sample(frame, entry_mask, earlier, thread);
        }
        Some(earlier) => {
            let next = process_frame(earlier, frame.context.mask, thread.as_deref_mut());
            frame.context.set_state(next.get_state());
            entry_mask = next.mask;
        }
        None => entry_mask &= !thread.as_deref_mut().map_or(0, |thread| unblock_deferred_signals(thread, frame)),
    }
    if !is_timer_sample(&frame.info) {
        return deliver_signal(frame, entry_mask, thread);
    }
    if let Some(thread) = thread {
        let native = dispatch::get_native_state(thread, &frame.context.get_state());
        if let Some(interruption) = restart::find_interruption(&native.registers)
            && thread.last_interruption.take_if(|last| *last == interruption).is_none()
            && let Some(restarted) = restart::restart_interrupted_call(&native)
        {
            frame.context.set_state(restarted);
        }
        take_sample(thread, frame);
    }
    frame.context
}

/// For a signal that arrived together with a timer sample. Without the sample, it would have interrupted that sample's
/// context.
fn deliver_in_place_of_sample(
    frame: &SignalFrame,
    entry_mask: u64,
    sample: &mut SignalFrame,
    mut thread: Option<&mut Thread>,
) -> Context {
    if let Some(thread) = &mut thread {
        unblock_deferred_signals(thread, sample);
        // The kernel has dequeued the signal, so work for the sample would delay its handler, perhaps past the next
        // expiry of its timer. The next sample represents this one's time, unless each comes with such a signal.
        // A burst that began at an interrupted `sigsuspend` would test the signal against the mask that it restores.
        if is_cpu_timer_signal(frame.info.si_signo) && restart::find_interruption(&sample.context.registers).is_none() {
            take_sample(thread, sample);
        }
    }
    sample.info = frame.info;
    restart::undo_wrong_restart(frame.info.si_signo, &mut sample.context.registers);
    let sample_mask = actions::get_sample_mask();
    deliver_signal(sample, entry_mask & !sample_mask | sample.context.mask & sample_mask, thread)
}

fn take_sample(thread: &mut Thread, frame: &mut SignalFrame) {
    let mut state = frame.context.get_state();
    let is_retry = frame.info.si_errno == RETRY;
    dispatch::run_from_signal(
        thread,
        &mut state,
        if is_retry { sampling::start_burst_if_due } else { sampling::handle_timer_sample },
    );
    frame.context.set_state(state);
}

/// Completes [`unblock_after_switch`], and returns the signals.
fn unblock_deferred_signals(thread: &mut Thread, frame: &mut SignalFrame) -> u64 {
    let signals = core::mem::take(&mut thread.signals_to_unblock);
    if signals != 0 {
        switch::rewind_context(&mut frame.context.registers, thread.process.translation.get_cache());
        frame.context.mask &= !signals;
    }
    signals
}

fn is_timer_sample(info: &libc::siginfo_t) -> bool {
    info.si_signo == SAMPLE_SIGNAL && info.si_code == libc::SI_TIMER
}

fn is_cpu_timer_signal(signal: i32) -> bool {
    matches!(signal, libc::SIGPROF | libc::SIGVTALRM)
}

fn deliver_signal(frame: &mut SignalFrame, entry_mask: u64, mut thread: Option<&mut Thread>) -> Context {
    let signal = frame.info.si_signo;
    let mut state = frame.context.get_state();
    // The wrapper blocks timer samples. All else in `entry_mask` is as the program's own handler would have had it.
    let mut handler_mask = entry_mask & !get_bit(SAMPLE_SIGNAL) | state.signal_mask & get_bit(SAMPLE_SIGNAL);
    let mut has_ended_new_burst = false;
    if let Some(thread) = &mut thread {
        let position = dispatch::leave_translation(thread, &mut state);
        if position.is_some() || thread.burst.variant.is_none() {
            has_ended_new_burst = thread.burst.has_just_opened();
            dispatch::run_from_signal(thread, &mut state, |thread, _| thread.publish_burst(false));
        }
        frame.translate_fault_address(frame.context.registers.rip, state.registers.rip);
        frame.context.set_state(state);
        if let Some(position) = position {
            handler_mask = state.signal_mask;
            let is_blocked = state.signal_mask & get_bit(signal) != 0;
            let is_fault = frame.is_fault() && FAULT_SIGNALS & get_bit(signal) != 0;
            if is_fault && (is_blocked || position.is_validating()) {
                // If the fault is the program's, the native instruction raises it again.
                thread.record_gap();
                return frame.context;
            } else if is_blocked {
                sys::queue_signal(&frame.info, frame.info.si_code == libc::SI_TKILL);
                return frame.context;
            }
        }
        thread.last_interruption = restart::find_interruption(&state.registers).or(thread.last_interruption);
    }
    let action = actions::take_action(signal);
    if !action.is_handled() {
        if action.handler == libc::SIG_DFL {
            request_default_action(&frame.info);
            frame.context.mask &= !get_bit(signal);
        }
        return frame.context;
    }
    handler_mask |= action.mask | if action.has_flag(libc::SA_NODEFER) { 0 } else { get_bit(signal) };
    let is_from_timer =
        matches!(frame.info.si_code, libc::SI_TIMER | libc::SI_KERNEL) && TIMER_SIGNALS & get_bit(signal) != 0;
    let mut entry = frame.prepare_handler(&action, handler_mask, thread.as_deref());
    if let Some(thread) = thread.filter(|thread| thread.is_entering_immediately()) {
        if is_from_timer {
            thread.postponed_timers |= get_bit(signal);
        }
        let mut state = entry.get_state();
        dispatch::run_from_signal(thread, &mut state, dispatch::enter_translation);
        entry.set_state(state);
    } else if has_ended_new_burst && is_cpu_timer_signal(signal) {
        retry_after_handler(&mut entry);
    }
    entry
}

/// The kernel takes the action once the signal is unblocked, in the context that is then current.
fn request_default_action(info: &libc::siginfo_t) {
    let _ = actions::swap_in_kernel(info.si_signo, Some(Action::DEFAULT));
    sys::queue_signal(info, true);
}

/// Runs if a handler that was installed past the interposers calls the wrapper as its predecessor.
extern "C" fn call_chained_handler(signal: i32, info: *mut libc::siginfo_t, context: *mut Context) {
    let action = sys::with_signals_blocked(|| actions::take_action(signal));
    if action.is_handled() {
        type Handler = unsafe extern "C" fn(i32, *mut libc::siginfo_t, *mut Context);
        // SAFETY: the program installed this function as a handler, and the caller passes a handler's arguments.
        unsafe { core::mem::transmute::<usize, Handler>(action.handler)(signal, info, context) };
    } else if action.handler == libc::SIG_DFL {
        request_default_action(&create_signal_info(signal, libc::SI_TKILL));
    }
}

/// The program's own CPU timers fire at the same instant as the agent's, and would end every burst before
/// it began. This queues another timer signal, which arrives when the handler returns.
fn retry_after_handler(context: &mut Context) {
    context.mask |= get_bit(SAMPLE_SIGNAL);
    queue_retry();
}

/// The switch unblocks signals before it has restored the program's registers, which an unwrapped handler would see. So
/// theirs stay blocked until a signal of the agent's own, from which the kernel restores both atomically.
pub fn unblock_after_switch(thread: &mut Thread, state: &mut ProgramState) {
    let is_deliverable = state.signal_mask & get_bit(SAMPLE_SIGNAL) == 0
        && actions::is_sample_signal_wrapped()
        && !Thread::get_current().is_null();
    if is_deliverable && queue_retry() {
        thread.signals_to_unblock = thread.deferred_signals & !state.signal_mask;
        state.signal_mask |= thread.deferred_signals;
    }
}

fn queue_retry() -> bool {
    let mut info = create_signal_info(SAMPLE_SIGNAL, libc::SI_TIMER);
    info.si_errno = RETRY;
    sys::queue_signal(&info, true)
}

fn create_signal_info(signal: i32, code: i32) -> libc::siginfo_t {
    // SAFETY: zero is valid for every field.
    let mut info: libc::siginfo_t = unsafe { core::mem::zeroed() };
    info.si_signo = signal;
    info.si_code = code;
    info
}

/// Makes the program's `rt_sigreturn`, after `redirect` has seen the state that it restores.
///
/// # Safety
/// `context` is the context of a signal frame, and no frame on the stack needs dropping.
pub unsafe fn return_from_handler(context: u64, redirect: impl FnOnce(&mut ProgramState)) -> ! {
    // SAFETY: the caller guarantees the validity of the context. The copy keeps translated addresses out of the
    // program's memory.
    unsafe {
        let mut context = (context as *const Context).read_unaligned();
        let mut state = context.get_state();
        redirect(&mut state);
        context.set_state(state);
        context.resume_execution()
    }
}
