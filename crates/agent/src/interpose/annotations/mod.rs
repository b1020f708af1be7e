//! The regions that programs have marked for other tools.

mod kokkos;
mod libraries;
mod nvtx;

use core::cell::Cell;
use core::ffi::{CStr, c_char};
use core::sync::atomic::Ordering::Relaxed;

use super::exec::OWN_PATH;
use super::real;
use crate::Process;

#[derive(Default)]
pub struct Annotations {
    /// Set inside another tool's function, whose own calls of its other functions mark nothing new.
    is_inside: Cell<bool>,
}

/// # Safety
/// The name is null or a string that outlives the result.
unsafe fn get_name_bytes<'a>(name: *const c_char) -> &'a [u8] {
    // SAFETY: the caller meets the documented precondition.
    if name.is_null() { b"[unnamed]" } else { unsafe { CStr::from_ptr(name) }.to_bytes() }
}

/// NVTX and Kokkos load the tool that a variable names. Answering here keeps the environment as it is, and works
/// after it has been emptied.
#[unsafe(no_mangle)]
unsafe extern "C" fn getenv(name: *const c_char) -> *const c_char {
    // SAFETY: this is the program's own call, with a string.
    unsafe {
        let found = real::getenv(name);
        let name = CStr::from_ptr(name);
        let names_tool = || {
            name == c"NVTX_INJECTION64_PATH"
                || name == c"KOKKOS_TOOLS_LIBS" && real::getenv(c"KOKKOS_PROFILE_LIBRARY".as_ptr()).is_null()
        };
        if found.is_null() && names_tool() && Process::get_inherited().is_some() {
            OWN_PATH.load(Relaxed)
        } else {
            found
        }
    }
}
