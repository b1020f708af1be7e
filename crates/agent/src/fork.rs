//! Attaches a forked child to the session as a new process.

use stridescope_protocol::message::Forked;

use crate::collector::Priority;
use crate::dispatch::signals;
use crate::{Process, allocator, counters, thread};

/// Tracks a forked child as a new process.
///
/// # Safety
/// This is the child's only thread, signals are blocked, and no translated code is running.
pub unsafe fn restart_after_fork(parent_generation: u64) -> Option<&'static Process> {
    let parent = Process::get_inherited()?;
    Process::clear_current();
    // SAFETY: there is one thread, and it will not use the parent's state again.
    unsafe {
        allocator::reset_after_fork();
        signals::reset_after_fork();
        thread::reset_after_fork();
        counters::reset_after_fork();
        parent.translation.unmap_cache();
    }
    let child = Process::register_process(parent.collector)?;
    child.emit_message(&Forked { parent_process: parent.number.into(), parent_generation }, &[], Priority::High);
    Some(child)
}
