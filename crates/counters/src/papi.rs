//! Loads the system's libpapi, for the events that only it provides.

use core::ffi::{CStr, c_char, c_int, c_ulong, c_void};
use core::ptr::null_mut;

use stridescope_protocol::counters::Counter;

pub const NO_SUCH_EVENT: c_int = -7;
const NO_SET: c_int = -1;
const LIBRARY_VERSION: c_int = 21;

pub type OverflowHandler = unsafe extern "C" fn(set: c_int, address: *mut c_void, counters: i64, context: *mut c_void);

macro_rules! declare_functions {
    ($($name:ident($($type:ty),*) -> $result:ty;)*) => {
        #[derive(Clone, Copy)]
        pub struct Papi { $(pub $name: unsafe extern "C" fn($($type),*) -> $result,)* }

        impl Papi {
            /// # Safety
            /// The handle is libpapi's.
            unsafe fn resolve_functions(library: *mut c_void) -> Option<Self> {
                // SAFETY: the names are terminated, and have had these signatures since PAPI 5.
                Some(Self { $($name: unsafe {
                    let address = libc::dlsym(library, concat!("PAPI_", stringify!($name), "\0").as_ptr().cast());
                    core::mem::transmute::<*mut c_void, Option<unsafe extern "C" fn($($type),*) -> $result>>(address)
                }?,)* })
            }
        }
    };
}

declare_functions! {
    get_opt(c_int, *mut c_void) -> c_int;
    library_init(c_int) -> c_int;
    thread_init(unsafe extern "C" fn() -> c_ulong) -> c_int;
    register_thread() -> c_int;
    unregister_thread() -> c_int;
    multiplex_init() -> c_int;
    set_cmp_domain(c_int, c_int) -> c_int;
    event_name_to_code(*const c_char, *mut c_int) -> c_int;
    get_event_component(c_int) -> c_int;
    create_eventset(*mut c_int) -> c_int;
    assign_eventset_component(c_int, c_int) -> c_int;
    set_multiplex(c_int) -> c_int;
    add_event(c_int, c_int) -> c_int;
    overflow(c_int, c_int, c_int, c_int, OverflowHandler) -> c_int;
    get_overflow_event_index(c_int, i64, *mut c_int, *mut c_int) -> c_int;
    start(c_int) -> c_int;
    read(c_int, *mut u64) -> c_int;
    stop(c_int, *mut u64) -> c_int;
    cleanup_eventset(c_int) -> c_int;
    destroy_eventset(*mut c_int) -> c_int;
    strerror(c_int) -> *const c_char;
}

fn check_status(result: c_int) -> Result<c_int, c_int> {
    if result < 0 { Err(result) } else { Ok(result) }
}

impl Papi {
    pub fn load(path: &CStr) -> Option<Self> {
        // SAFETY: the path is terminated, and the library is never closed.
        unsafe {
            let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
            if library.is_null() { None } else { Self::resolve_functions(library) }
        }
    }

    pub fn initialize(&self) -> Result<(), c_int> {
        // SAFETY: these have no pointer arguments.
        unsafe {
            check_status((self.library_init)((self.get_opt)(LIBRARY_VERSION, null_mut()) & !0xffff))?;
            check_status((self.thread_init)(libc::pthread_self)).map(drop)
        }
    }

    /// An event's code and component.
    pub fn find_event(&self, name: &CStr) -> Result<(c_int, c_int), c_int> {
        let mut code = 0;
        // SAFETY: the name is terminated, and PAPI writes one `int`.
        unsafe {
            check_status((self.event_name_to_code)(name.as_ptr(), &mut code))
                .and_then(|_| Ok((code, check_status((self.get_event_component)(code))?)))
        }
    }

    /// Starts counters of one component on the calling thread, and returns their set.
    pub fn start_set<'a>(
        &self,
        counters: impl Iterator<Item = &'a Counter> + Clone,
        handler: OverflowHandler,
    ) -> Result<c_int, c_int> {
        let mut set = NO_SET;
        // SAFETY: PAPI writes one `int`, and the other calls have no pointer arguments.
        let started = (|| unsafe {
            check_status((self.register_thread)())?;
            check_status((self.create_eventset)(&mut set))?;
            for (index, counter) in counters.clone().enumerate() {
                let (code, component) = self.find_event(counter.papi_name.as_c_str())?;
                if index == 0 {
                    // Components without domain support reject every domain.
                    let has_domain = check_status((self.set_cmp_domain)(counter.domain as c_int, component));
                    has_domain.or_else(|error| if component == 0 { Err(error) } else { Ok(0) })?;
                    check_status((self.assign_eventset_component)(set, component))?;
                    if counter.is_multiplexed {
                        check_status((self.multiplex_init)()).and_then(|_| check_status((self.set_multiplex)(set)))?;
                    }
                }
                check_status((self.add_event)(set, code))?;
            }
            for counter in counters.filter(|counter| counter.period > 0) {
                check_status((self.overflow)(
                    set,
                    self.find_event(counter.papi_name.as_c_str())?.0,
                    counter.period as c_int,
                    0,
                    handler,
                ))?;
            }
            check_status((self.start)(set))
        })();
        started.map(|_| set).inspect_err(|_| self.destroy_set(set))
    }

    pub fn destroy_set(&self, mut set: c_int) {
        // SAFETY: `PAPI_stop` takes null for values that are not needed. A set that does not run only gives errors.
        unsafe {
            (self.stop)(set, null_mut());
            (self.cleanup_eventset)(set);
            (self.destroy_eventset)(&mut set);
        }
    }
}
