//! Tracks new threads and forked children from their first instruction, and observes joins and barriers.

use alloc::boxed::Box;
use core::ffi::c_int;
use core::mem::MaybeUninit;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32};

use libc::{pthread_attr_t, pthread_t};
use stridescope_protocol::message::HeapChange;

use super::real::{self, Pointer, ThreadMain};
use crate::clean_call::make_clean_call;
use crate::dispatch::signals;
use crate::epoch::TeamMember;
use crate::regions::{self, Inheritance};
use crate::signal_set::SAMPLE_SIGNAL;
use crate::{Process, Thread, ThreadLocals, fork, sys, tcb};

/// glibc's `PTHREAD_DESTRUCTOR_ITERATIONS`.
const DESTRUCTOR_ROUNDS: usize = 4;

/// The key whose destructor tells us that a thread ends, however it does.
static EXIT_KEY: AtomicU32 = AtomicU32::new(u32::MAX);

#[derive(Clone, Copy)]
struct NewThread {
    process: &'static Process,
    number: u32,
    epoch: (u64, u32),
    regions: Inheritance,
    stack_bytes: u64,
    main: ThreadMain,
    argument: Pointer,
}

pub fn register_lifecycle_handlers() {
    let mut key = u32::MAX;
    // SAFETY: the callbacks have the right types, and this library is never unloaded.
    unsafe {
        libc::pthread_atfork(Some(on_fork_prepare), Some(on_fork_parent), Some(on_fork_child));
        libc::pthread_key_create(&mut key, Some(on_thread_exit));
    }
    EXIT_KEY.store(key, Relaxed);
    watch_for_exit(1);
}

fn watch_for_exit(round: usize) {
    // SAFETY: the value is a number that is never dereferenced.
    unsafe { libc::pthread_setspecific(EXIT_KEY.load(Relaxed), round as Pointer) };
}

/// Waits for the last round, so that the program's own destructors are tracked too.
extern "C" fn on_thread_exit(round: Pointer) {
    if (round as usize) < DESTRUCTOR_ROUNDS { watch_for_exit(round as usize + 1) } else { Thread::stop_tracking() }
}

extern "C" fn on_fork_prepare() {
    make_clean_call(|caller| {
        if let Some((thread, _)) = caller {
            thread.fork_generation = thread.process.emit_heap_change(HeapChange::Fork, 0..0, 0, &[]).unwrap_or(0);
        }
    });
}

/// A fork makes the parent's pages copy-on-write too.
extern "C" fn on_fork_parent() {
    if ThreadLocals::get_current().is_some_and(|locals| locals.counters.is_started()) {
        make_clean_call(|caller| caller.into_iter().for_each(|(thread, _)| thread.populate_for_counters()));
    }
}

extern "C" fn on_fork_child() {
    // The thread id has changed, so the first call runs natively, as for a thread that is not tracked.
    // SAFETY: a forked child has one thread, and the clean call has blocked its signals.
    make_clean_call(|_| unsafe { Thread::restart_after_fork(|generation| fork::restart_after_fork(generation)) });
    regions::restart_after_fork();
    make_clean_call(|_| ());
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_create(
    thread: *mut pthread_t,
    attributes: *const pthread_attr_t,
    main: ThreadMain,
    argument: Pointer,
) -> c_int {
    // SAFETY: this is the program's own call, with null or initialised attributes.
    unsafe {
        let create = |main, argument| real::pthread_create(thread, attributes, main, argument);
        create_tracked_thread(get_stack_bytes(attributes), main, argument, create)
    }
}

/// glibc calls its own `pthread_create` directly. `main` returns an `int`, which [`run_thread`] passes on as it is.
#[unsafe(no_mangle)]
unsafe extern "C" fn thrd_create(thread: *mut pthread_t, main: ThreadMain, argument: Pointer) -> c_int {
    // SAFETY: this is the program's own call.
    unsafe {
        let create = |main, argument| real::thrd_create(thread, main, argument);
        create_tracked_thread(get_stack_bytes(core::ptr::null()), main, argument, create)
    }
}

/// `create` starts a thread with the function and argument that it is given, and returns 0 if it did.
fn create_tracked_thread(
    stack_bytes: u64,
    main: ThreadMain,
    argument: Pointer,
    create: impl FnOnce(ThreadMain, Pointer) -> c_int,
) -> c_int {
    // Another library's constructor can start threads before the agent's has run.
    crate::start_agent();
    let Some(process) = Process::get_current() else { return create(main, argument) };
    let number = process.allocate_thread_number();
    let epoch = TeamMember::get_current().map_or((0, number + 1), |creator| creator.prepare_thread_creation(number));
    let new = NewThread { process, number, epoch, regions: regions::get_inheritance(), stack_bytes, main, argument };
    let mut boxed = core::ptr::null_mut();
    make_clean_call(|_| boxed = Box::into_raw(Box::new(new)));
    if boxed.is_null() {
        return create(main, argument);
    }
    let set_creating =
        |is_creating| ThreadLocals::get_current().map(|locals| locals.is_creating_thread.set(is_creating));
    set_creating(true);
    let error = create(run_thread, boxed.cast());
    set_creating(false);
    if error != 0 {
        // SAFETY: no thread was started to take the box.
        make_clean_call(|_| drop(unsafe { Box::from_raw(boxed) }));
    }
    error
}

unsafe fn get_stack_bytes(attributes: *const pthread_attr_t) -> u64 {
    let mut defaults = MaybeUninit::uninit();
    let mut bytes = 0;
    // SAFETY: the attributes are initialised. Fresh ones hold no memory, so they need no destroying.
    unsafe {
        libc::pthread_attr_init(defaults.as_mut_ptr());
        libc::pthread_attr_getstacksize(if attributes.is_null() { defaults.as_ptr() } else { attributes }, &mut bytes);
    }
    bytes as u64
}

unsafe extern "C" fn run_thread(boxed: Pointer) -> Pointer {
    #[inline(never)]
    fn track_thread(boxed: *mut NewThread) -> (ThreadMain, Pointer) {
        // SAFETY: `pthread_create` made the box for this thread alone.
        let new = unsafe { *boxed };
        make_clean_call(|_| {
            // SAFETY: as above, and it is not read again.
            drop(unsafe { Box::from_raw(boxed) });
            // glibc puts the TCB in the top page of the stack.
            let top = tcb::get_thread_pointer();
            let stack = top - new.stack_bytes + sys::PAGE_BYTES..top;
            Thread::start_tracking(new.process, new.number, stack, new.main as usize as u64);
        });
        watch_for_exit(1);
        regions::start_thread(new.regions);
        make_clean_call(|_| ());
        TeamMember::get_current().into_iter().for_each(|member| member.join_creator_epoch(new.epoch));
        (new.main, new.argument)
    }
    let (main, argument) = track_thread(boxed.cast());
    // SAFETY: this is the call that the program asked for. As a tail call it leaves no frame of ours.
    unsafe { main(argument) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_join(thread: pthread_t, result: *mut Pointer) -> c_int {
    // SAFETY: this is the program's own call.
    record_join(unsafe { real::pthread_join(thread, result) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn thrd_join(thread: pthread_t, result: *mut c_int) -> c_int {
    // SAFETY: this is the program's own call.
    record_join(unsafe { real::thrd_join(thread, result) })
}

fn record_join(error: c_int) -> c_int {
    TeamMember::get_current().filter(|_| error == 0).into_iter().for_each(TeamMember::record_join);
    error
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_barrier_wait(barrier: Pointer) -> c_int {
    let paused = TeamMember::get_current().map(|member| (member, member.suspend_epoch()));
    // SAFETY: this is the program's own call.
    let result = unsafe { real::pthread_barrier_wait(barrier) };
    paused.into_iter().for_each(|(member, epoch)| member.leave_barrier(epoch));
    result
}

/// Since glibc 2.34, the first call installs the handler and sends the signal immediately. That handler unwinds from
/// the context that it gets, so no thread may run translated code until it is wrapped.
#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_cancel(thread: pthread_t) -> c_int {
    static IS_WRAPPED: AtomicBool = AtomicBool::new(false);
    // SAFETY: this is the program's own call.
    let cancel = || unsafe { real::pthread_cancel(thread) };
    let Some(process) = Process::get_current().filter(|_| !IS_WRAPPED.load(SeqCst)) else { return cancel() };
    // In translated code of an exact run, `rt_sigaction` is emulated. A thread that cancels itself may not return.
    make_clean_call(|_| ());
    let is_emulated = process.collector.is_exact()
        && ThreadLocals::get_current().is_some_and(|locals| locals.is_recording.load(Relaxed));
    let needs_suspension = !is_emulated && thread != tcb::get_thread_pointer();
    if needs_suspension {
        make_clean_call(|_| {
            process.burst_suspensions.fetch_add(1, SeqCst);
            process.flush_bursts();
        });
    }
    let error = cancel();
    make_clean_call(|_| {
        signals::wrap_action(SAMPLE_SIGNAL);
        // The second call returns the action that the first has found.
        IS_WRAPPED.store(signals::wrap_action(SAMPLE_SIGNAL).is_some_and(|action| action.is_handled()), SeqCst);
        process.burst_suspensions.fetch_sub(needs_suspension.into(), SeqCst);
    });
    error
}
