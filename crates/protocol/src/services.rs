//! What the preloaded agent does for code that was linked into the program.
//!
//! Programs outlive releases, so this table only grows, and the layout of what it takes never changes.
//! The `stridescope-regions` crate declares its start too.

use core::ffi::{CStr, c_char, c_int};
use core::sync::atomic::AtomicU32;

use crate::counter_table::LaneSite;

/// The name under which the agent exports its [`Services`].
pub const SYMBOL: &CStr = c"stridescope_services_1";

/// Later threads of a process share their rows, so that making threads forever takes no more memory.
pub const MAX_NUMBERED_THREADS: u32 = 1024;

#[repr(C)]
pub struct Services {
    /// Copies a site and its text to where the collector sees it. Returns the copy, or null.
    pub register_lane_site: unsafe extern "C" fn(site: *const LaneSite) -> *mut LaneSite,
    /// The word that holds the calling thread's region, or null if that thread has no rows of its own.
    pub get_thread_region: extern "C" fn() -> *const AtomicU32,
    pub begin_region: unsafe extern "C" fn(name: *const u8, bytes: usize),
    pub end_region: unsafe extern "C" fn(name: *const u8, bytes: usize),
    /// As `stridescope.h` describes them.
    pub read_counters: unsafe extern "C" fn(values: *mut i64, capacity: c_int) -> c_int,
    pub get_counter_name: extern "C" fn(index: c_int) -> *const c_char,
}
