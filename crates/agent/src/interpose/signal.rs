//! The calls that install signal handlers and stacks. The program reads back what it set, not the wrapper.

use core::ffi::c_int;

use libc::sighandler_t;

use super::real;
use crate::Process;
use crate::clean_call::make_clean_call;
use crate::dispatch::signals::{self, Action, AlternateStack};

/// The kernel's `MINSIGSTKSZ`, and its flag that libc has no name for.
const MIN_STACK_BYTES: usize = 2048;
const SS_AUTODISARM: c_int = 1 << 31;

/// Wraps the handler that was just set. If `old` is the wrapper, returns the action that it represented.
fn wrap_handler(signal: c_int, old: sighandler_t) -> Option<Action> {
    let mut before = None;
    make_clean_call(|_| before = signals::wrap_action(signal));
    before.filter(|_| signals::is_wrapper(old))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sigaction(signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int {
    // SAFETY: this is the program's own call, and on success `old` is null or written.
    unsafe {
        let result = real::sigaction(signal, new, old);
        let mut old = old.as_mut().filter(|_| result == 0);
        if let Some(action) = wrap_handler(signal, old.as_mut().map_or(0, |old| old.sa_sigaction))
            && let Some(old) = old
        {
            old.sa_sigaction = action.handler;
            // `siginterrupt` changes this flag in the kernel alone.
            old.sa_flags = action.flags as c_int & !libc::SA_RESTART | old.sa_flags & libc::SA_RESTART;
            (&raw mut old.sa_restorer).cast::<usize>().write(action.restorer);
            (&raw mut old.sa_mask).cast::<u64>().write(action.mask);
        }
        result
    }
}

macro_rules! handler_setters {
    ($($name:ident => $real:ident,)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(signal: c_int, handler: sighandler_t) -> sighandler_t {
            // SAFETY: this is the program's own call.
            let old = unsafe { real::$real(signal, handler) };
            wrap_handler(signal, old).map_or(old, |action| action.handler)
        }
    )*};
}

handler_setters! {
    signal => signal,
    bsd_signal => signal,
    ssignal => signal,
    sysv_signal => sysv_signal,
    __sysv_signal => sysv_signal,
    sigset => sigset,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sigaltstack(new: *const AlternateStack, old: *mut AlternateStack) -> c_int {
    // SAFETY: the program passes null or a `stack_t`.
    let requested = unsafe { new.as_ref() }.copied();
    let mut outcome = None;
    if Process::get_inherited().is_some() {
        make_clean_call(|caller| {
            outcome =
                caller.map(|(thread, registers)| swap_stack(&mut thread.program_signal_stack, requested, registers.rsp))
        });
    }
    // SAFETY: this is the program's own call, so `old` is null or writable.
    unsafe {
        match outcome {
            None => return real::sigaltstack(new, old),
            Some(Ok(before)) => old.as_mut().into_iter().for_each(|old| *old = before),
            Some(Err(error)) => libc::__errno_location().write(error),
        }
    }
    if matches!(outcome, Some(Ok(_))) { 0 } else { -1 }
}

/// Does what the kernel's `sigaltstack` would.
fn swap_stack(stack: &mut AlternateStack, new: Option<AlternateStack>, rsp: u64) -> Result<AlternateStack, c_int> {
    let is_in_use = stack.contains(rsp) && stack.flags & SS_AUTODISARM == 0;
    let before = AlternateStack { flags: stack.flags | if is_in_use { libc::SS_ONSTACK } else { 0 }, ..*stack };
    let Some(new) = new else { return Ok(before) };
    *stack = match new.flags & !SS_AUTODISARM {
        _ if is_in_use => return Err(libc::EPERM),
        libc::SS_DISABLE => AlternateStack::DISABLED,
        0 | libc::SS_ONSTACK if new.bytes < MIN_STACK_BYTES => return Err(libc::ENOMEM),
        0 | libc::SS_ONSTACK => AlternateStack { flags: new.flags & SS_AUTODISARM, ..new },
        _ => return Err(libc::EINVAL),
    };
    Ok(before)
}
