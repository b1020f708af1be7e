//! The start and end of threads, `fork`, and the end of the process.

use alloc::boxed::Box;
use core::ffi::c_void;

use super::print::{self};
use super::table::Table;
use super::{SHARED, get_own_table, set_own_table, with_registry};
use crate::get_services;

#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = on_process_exit;

/// A table for the calling thread.
pub fn take_table() -> *mut Table {
    // SAFETY: the word is null, or lasts as long as the process.
    let region = get_services().and_then(|services| unsafe { (services.get_thread_region)().as_ref() });
    let (table, key) = with_registry(|registry| {
        let key = *registry.exit_key.get_or_insert_with(|| {
            let mut key = libc::pthread_key_t::MAX;
            // SAFETY: the callbacks have the right types. Unloading removes the handlers, and `on_process_exit` the
            // key.
            unsafe {
                libc::pthread_key_create(&mut key, Some(on_thread_exit));
                libc::pthread_atfork(Some(on_fork_prepare), Some(on_fork_parent), Some(on_fork_child));
            }
            key
        });
        (if region.is_none() { registry.idle_tables.pop() } else { None }, key)
    });
    let table = Box::into_raw(Box::new(table.unwrap_or_else(|| Table::new(region))));
    // SAFETY: the value is only there to have the destructor called.
    unsafe { libc::pthread_setspecific(key, table.cast()) };
    table
}

extern "C" fn on_thread_exit(_: *mut c_void) {
    let table = get_own_table();
    set_own_table(core::ptr::null_mut());
    // SAFETY: `take_table` made the box, and this thread has just released it.
    if let Some(table) = (!table.is_null()).then(|| *unsafe { Box::from_raw(table) }).filter(Table::is_reusable) {
        with_registry(|registry| registry.idle_tables.push(table));
    }
}

/// A counter table is shared memory, which the child must not count in. So it starts from scratch, with these totals to
/// print.
extern "C" fn on_fork_prepare() {
    // SAFETY: the mutex is held from here until one of the other two handlers.
    unsafe {
        libc::pthread_mutex_lock(SHARED.mutex.get());
        let registry = &mut *SHARED.registry.get();
        registry.at_fork = print::compute_totals(registry);
    }
}

extern "C" fn on_fork_parent() {
    // SAFETY: `on_fork_prepare` has locked it.
    unsafe { libc::pthread_mutex_unlock(SHARED.mutex.get()) };
}

extern "C" fn on_fork_child() {
    // SAFETY: `on_fork_prepare` has locked the mutex.
    let registry = unsafe { &mut *SHARED.registry.get() };
    registry.inherited = core::mem::take(&mut registry.at_fork);
    registry.sites.clear();
    registry.idle_tables.clear();
    set_own_table(core::ptr::null_mut());
    on_fork_parent();
}

extern "C" fn on_process_exit() {
    let (key, is_unreported) =
        with_registry(|registry| (registry.exit_key, !registry.has_printed && !registry.sites.is_empty()));
    if let Some(key) = key {
        // SAFETY: the key is ours, and its destructor may be about to be unloaded.
        unsafe { libc::pthread_key_delete(key) };
    }
    if is_unreported && get_services().is_none() {
        print::print_at_exit();
    }
}
