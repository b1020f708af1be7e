//! The functions of `stridescope.h`. Without the agent, each is a load and a branch.

use core::ffi::{c_char, c_int};

use crate::get_services;

#[unsafe(no_mangle)]
unsafe extern "C" fn stridescope_region_begin(name: *const c_char) {
    if let Some(services) = get_services().filter(|_| !name.is_null()) {
        // SAFETY: the caller passes a string.
        unsafe { (services.begin_region)(name.cast(), libc::strlen(name)) }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn stridescope_region_end(name: *const c_char) {
    if let Some(services) = get_services().filter(|_| !name.is_null()) {
        // SAFETY: the caller passes a string.
        unsafe { (services.end_region)(name.cast(), libc::strlen(name)) }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn stridescope_region_begin_n(name: *const u8, bytes: usize) {
    if let Some(services) = get_services().filter(|_| !name.is_null()) {
        // SAFETY: the caller passes a name of this length.
        unsafe { (services.begin_region)(name, bytes) }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn stridescope_region_end_n(name: *const u8, bytes: usize) {
    if let Some(services) = get_services().filter(|_| !name.is_null()) {
        // SAFETY: the caller passes a name of this length.
        unsafe { (services.end_region)(name, bytes) }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn stridescope_read_counters(values: *mut i64, capacity: c_int) -> c_int {
    // SAFETY: the caller has capacity for that many values.
    get_services().map_or(0, |services| unsafe { (services.read_counters)(values, capacity) })
}

#[unsafe(no_mangle)]
extern "C" fn stridescope_counter_name(index: c_int) -> *const c_char {
    get_services().map_or(core::ptr::null(), |services| (services.get_counter_name)(index))
}
