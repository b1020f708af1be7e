//! Finds the functions of OpenMP and OpenACC runtimes, which can be loaded at any time, or not at all.

use core::cell::Cell;
use core::ffi::CStr;
use core::mem::MaybeUninit;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicU64};

use super::real::Pointer;
use crate::{Process, ThreadLocals, detach, sys};

/// One of the runtime's functions.
pub struct RuntimeFunction {
    name: &'static CStr,
    /// Its address, if the program itself is linked with the runtime.
    global: AtomicPtr<core::ffi::c_void>,
    /// The [`read_signature`] of `global`, or 0 if its library cannot be unloaded.
    signature: AtomicU64,
}

/// A thread's cached lookups for callers that brought a runtime of their own: by entry and caller, with a signature.
pub struct RuntimeFunctionCache([Cell<([u64; 2], Pointer, u64)>; 64]);

impl Default for RuntimeFunctionCache {
    fn default() -> Self {
        Self(core::array::from_fn(|_| Cell::default()))
    }
}

/// A hash of a function's first bytes. Its library can be unloaded unseen, and come back at another address.
fn read_signature(function: Pointer) -> Option<u64> {
    let start = function as u64 & !7;
    let word_count = ((sys::PAGE_BYTES - start % sys::PAGE_BYTES) / 8).min(8) as usize;
    // SAFETY: the words are on one page, which the kernel has just read.
    let read_words = || unsafe { core::slice::from_raw_parts(start as *const u64, word_count) };
    let hash = |words: &[u64]| words.iter().fold(0u64, |hash, word| hash.rotate_left(9) ^ word) | 1;
    (!detach::is_detached() && sys::is_readable(start)).then(|| hash(read_words()))
}

impl RuntimeFunction {
    /// `name` ends with a zero.
    pub const fn new(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { unreachable!() };
        Self { name, global: AtomicPtr::new(core::ptr::null_mut()), signature: AtomicU64::new(0) }
    }

    /// Like [`RuntimeFunction::resolve_function`]. Without the function the loader would have ended the program too.
    pub fn resolve_or_abort(&'static self, caller: u64) -> Pointer {
        // SAFETY: `abort` has no preconditions.
        Some(self.resolve_function(caller)).filter(|found| !found.is_null()).unwrap_or_else(|| unsafe { libc::abort() })
    }

    /// The definition that the code at `caller` would have reached without us, or null.
    pub fn resolve_function(&'static self, caller: u64) -> Pointer {
        let global = self.global.load(Acquire);
        let signature = self.signature.load(Relaxed);
        if !global.is_null() && (signature == 0 || read_signature(global) == Some(signature)) {
            return global;
        }
        let Some(locals) = ThreadLocals::get_current() else { return self.search_libraries(caller) };
        let key = [core::ptr::from_ref(self) as u64, caller];
        let cached = &locals.openmp_entries.0[((key[0] ^ caller).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 58) as usize];
        let (cached_key, function, signature) = cached.get();
        if cached_key == key && (function.is_null() || read_signature(function) == Some(signature)) {
            return function;
        }
        let function = self.search_libraries(caller);
        cached.set((key, function, read_signature(function).unwrap_or(0)));
        function
    }

    #[cold]
    fn search_libraries(&self, caller: u64) -> Pointer {
        // SAFETY: the names are terminated. Closing the handle only undoes the
        // count that opening added.
        unsafe {
            let next = libc::dlsym(libc::RTLD_NEXT, self.name.as_ptr());
            if !next.is_null() {
                let module = Process::get_inherited().and_then(|process| process.modules.find_module(next as u64));
                let may_unload = !module.is_some_and(|module| module.is_permanent);
                self.signature.store(may_unload.then(|| read_signature(next)).flatten().unwrap_or(0), Relaxed);
                self.global.store(next, Release);
                return next;
            }
            // A library that was opened locally, such as a Python module, sees its own dependencies.
            let names = [
                find_library_path(caller as Pointer).map_or(core::ptr::null(), CStr::as_ptr),
                c"libgomp.so.1".as_ptr(),
                c"libomp.so.5".as_ptr(),
            ];
            let found = names.into_iter().find_map(|name| {
                let library = Some(libc::dlopen(name, libc::RTLD_LAZY | libc::RTLD_NOLOAD))
                    .filter(|library| !library.is_null())?;
                let found = libc::dlsym(library, self.name.as_ptr());
                libc::dlclose(library);
                let is_agent_definition = libc::dlsym(libc::RTLD_DEFAULT, self.name.as_ptr()) == found;
                (!found.is_null() && !is_agent_definition).then_some(found)
            });
            found.unwrap_or_default()
        }
    }
}

/// The path of the library that holds an address, for as long as that is loaded.
pub fn find_library_path(address: Pointer) -> Option<&'static CStr> {
    let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: on success `dladdr` has filled in the file's name.
    unsafe { (libc::dladdr(address, info.as_mut_ptr()) != 0).then(|| CStr::from_ptr(info.assume_init().dli_fname)) }
}

pub fn is_in_library(address: Pointer, name: &[u8]) -> bool {
    find_library_path(address).is_some_and(|path| path.to_bytes().windows(name.len()).any(|part| part == name))
}

macro_rules! runtime_function {
    ($name:ident) => {{
        static ENTRY: RuntimeFunction = RuntimeFunction::new(concat!(stringify!($name), "\0"));
        &ENTRY
    }};
}
pub(super) use runtime_function;
