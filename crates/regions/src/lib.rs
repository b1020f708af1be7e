//! Named regions for `stridescope run`. When the program runs alone, these do nothing.
//!
//! ```
//! let _solve = stridescope_regions::region("solve");
//! assert!(stridescope_regions::counters().is_empty());
//! ```

use std::ffi::{CStr, c_char, c_int, c_void};
use std::marker::PhantomData;
use std::sync::LazyLock;

/// The start of the table that the preloaded runtime exports.
#[repr(C)]
struct Services {
    for_lanes: [usize; 2],
    begin_region: unsafe extern "C" fn(*const u8, usize),
    end_region: unsafe extern "C" fn(*const u8, usize),
    read_counters: unsafe extern "C" fn(*mut i64, c_int) -> c_int,
    counter_name: extern "C" fn(c_int) -> *const c_char,
}

unsafe extern "C" {
    fn dlsym(library: *mut c_void, name: *const c_char) -> *const c_void;
}

static SERVICES: LazyLock<Option<&Services>> = LazyLock::new(|| {
    // SAFETY: null stands for all libraries, and the runtime is never unloaded.
    unsafe { dlsym(std::ptr::null_mut(), c"stridescope_services_1".as_ptr()).cast::<Services>().as_ref() }
});

/// A region that ends when this is dropped. It stays on its thread.
#[must_use = "the region ends when this is dropped"]
pub struct Region<'a>(&'a str, PhantomData<*const ()>);

/// Begins a region. Regions nest.
#[inline]
pub fn region(name: &str) -> Region<'_> {
    if let Some(services) = *SERVICES {
        // SAFETY: it reads the name.
        unsafe { (services.begin_region)(name.as_ptr(), name.len()) };
    }
    Region(name, PhantomData)
}

impl Drop for Region<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(services) = *SERVICES {
            // SAFETY: it reads the name.
            unsafe { (services.end_region)(self.0.as_ptr(), self.0.len()) };
        }
    }
}

/// The calling thread's running totals, in the order of `--counters`. An event that cannot be counted has none.
pub fn counters() -> Vec<(&'static str, Option<u64>)> {
    let Some(services) = *SERVICES else { return Vec::new() };
    let mut values = [0; 64];
    // SAFETY: it writes at most so many values.
    let events = unsafe { (services.read_counters)(values.as_mut_ptr(), values.len() as c_int) };
    // SAFETY: each event has a name, which lasts as long as the process.
    let name = |index| unsafe { CStr::from_ptr((services.counter_name)(index)) }.to_str().unwrap_or_default();
    (0..events).zip(values).map(|(index, value)| (name(index), value.try_into().ok())).collect()
}
