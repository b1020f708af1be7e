//! Declares the functions of an NVIDIA library, which is loaded at run time.

use alloc::format;
use alloc::string::String;
use core::ffi::c_void;

/// A context, module, function, stream or other object that only its library looks into.
pub type Handle = usize;

/// Both libraries call back with these arguments.
pub type Callback = unsafe extern "C" fn(user: *mut c_void, domain: u32, id: u32, data: *const c_void);

#[must_use]
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Status(pub u32);

impl Status {
    pub fn is_ok(self) -> bool {
        self.0 == 0
    }

    pub fn check_status(self, function: &str) -> Result<(), String> {
        if self.is_ok() { Ok(()) } else { Err(format!("{function} failed with error {}", self.0)) }
    }
}

macro_rules! library {
    ($name:ident { $($field:ident = $symbol:ident($($argument:ty),*);)* }) => {
        pub struct $name { $(pub $field: unsafe extern "C" fn($($argument),*) -> crate::vendor::Status,)* }

        impl $name {
            /// The library is never unloaded.
            pub fn load(library: libloading::os::unix::Library) -> Result<Self, alloc::string::String> {
                let library = core::mem::ManuallyDrop::new(library);
                let missing = |symbol| alloc::format!("NVIDIA's library has no {symbol}");
                // SAFETY: the types are those of NVIDIA's headers.
                Ok(unsafe { Self { $($field: *library.get(stringify!($symbol)).map_err(|_| missing(stringify!($symbol)))?,)* } })
            }
        }
    };
}

/// Takes the program's own copy if it has loaded one by that file name, as two copies would conflict in the driver.
pub fn open_library(path: &core::ffi::CStr) -> Result<libloading::os::unix::Library, String> {
    use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
    use std::os::unix::ffi::OsStrExt;
    let path = std::path::Path::new(std::ffi::OsStr::from_bytes(path.to_bytes()));
    // SAFETY: the collector has loaded this library once already, and its constructors have no preconditions.
    unsafe {
        Library::open(path.file_name(), RTLD_NOW | libc::RTLD_NOLOAD)
            .or_else(|_| Library::open(Some(path), RTLD_NOW | RTLD_LOCAL))
            .map_err(|_| format!("the program could not load {}", path.display()))
    }
}
