//! The next definition of each interposed function: libc's, or that of the program's allocator.

use core::ffi::{c_char, c_int, c_void};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicPtr};

use libc::{pid_t, pthread_attr_t, pthread_t, sighandler_t};

use crate::dispatch::signals::AlternateStack;

pub type Pointer = *mut c_void;
pub type Strings = *const *const c_char;
pub type ObjectCallback = unsafe extern "C" fn(*mut libc::dl_phdr_info, usize, Pointer) -> c_int;
pub type ThreadMain = unsafe extern "C" fn(Pointer) -> Pointer;

/// The next definition of `syscall`, which is jumped to, or null.
pub static SYSCALL: AtomicPtr<c_void> = AtomicPtr::new(NULL);

/// Declares a function for each name. While `dlsym` itself is running it returns the value after
/// `or`: older versions allocate, and cope with getting nothing.
macro_rules! real_functions {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty, or $fallback:expr;)*) => {
        struct Addresses { $($name: AtomicPtr<c_void>,)* }

        static ADDRESSES: Addresses = Addresses { $($name: AtomicPtr::new(core::ptr::null_mut()),)* };

        #[cold]
        pub fn resolve_all() {
            static HAS_BEGUN: AtomicBool = AtomicBool::new(false);
            if !HAS_BEGUN.swap(true, Relaxed) {$(
                // SAFETY: the name is terminated.
                let address = unsafe { libc::dlsym(libc::RTLD_NEXT, concat!(stringify!($name), "\0").as_ptr().cast()) };
                ADDRESSES.$name.store(address, Relaxed);
            )*
                // SAFETY: the name is terminated.
                SYSCALL.store(unsafe { libc::dlsym(libc::RTLD_NEXT, c"syscall".as_ptr()) }, Relaxed);
            }
        }

        $(
            #[inline(always)]
            pub unsafe fn $name($($argument: $type),*) -> $result {
                #[cold]
                #[inline(never)]
                unsafe extern "C" fn first_call($($argument: $type),*) -> $result {
                    resolve_all();
                    // SAFETY: the caller meets the real function's requirements.
                    if ADDRESSES.$name.load(Relaxed).is_null() { $fallback } else { unsafe { $name($($argument),*) } }
                }
                type Function = unsafe extern "C" fn($($type),*) -> $result;
                // SAFETY: the symbol has this signature, and the caller meets its requirements.
                unsafe {
                    let function = core::mem::transmute::<Pointer, Option<Function>>(ADDRESSES.$name.load(Relaxed));
                    function.unwrap_or(first_call)($($argument),*)
                }
            }
        )*
    };
}

const NULL: Pointer = core::ptr::null_mut();
const THRD_ERROR: c_int = 2;

real_functions! {
    getenv(name: *const c_char) -> *const c_char, or core::ptr::null();
    malloc(bytes: usize) -> Pointer, or NULL;
    free(block: Pointer) -> (), or {};
    calloc(count: usize, bytes: usize) -> Pointer, or NULL;
    realloc(block: Pointer, bytes: usize) -> Pointer, or NULL;
    memalign(alignment: usize, bytes: usize) -> Pointer, or NULL;
    aligned_alloc(alignment: usize, bytes: usize) -> Pointer, or NULL;
    valloc(bytes: usize) -> Pointer, or NULL;
    posix_memalign(block: *mut Pointer, alignment: usize, bytes: usize) -> c_int, or libc::ENOMEM;
    mmap(start: Pointer, bytes: usize, protection: c_int, flags: c_int, file: c_int, offset: i64) -> Pointer, or libc::MAP_FAILED;
    mremap(start: Pointer, bytes: usize, new_bytes: usize, flags: c_int, new_start: Pointer) -> Pointer, or libc::MAP_FAILED;
    munmap(start: Pointer, bytes: usize) -> c_int, or -1;
    mprotect(start: Pointer, bytes: usize, protection: c_int) -> c_int, or -1;
    mlockall(flags: c_int) -> c_int, or -1;
    dl_iterate_phdr(callback: ObjectCallback, data: Pointer) -> c_int, or 0;
    prctl(option: c_int, second: u64, third: u64, fourth: u64, fifth: u64) -> c_int, or -1;
    sigaction(number: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int, or -1;
    signal(number: c_int, handler: sighandler_t) -> sighandler_t, or libc::SIG_ERR;
    sysv_signal(number: c_int, handler: sighandler_t) -> sighandler_t, or libc::SIG_ERR;
    sigset(number: c_int, handler: sighandler_t) -> sighandler_t, or libc::SIG_ERR;
    sigaltstack(new: *const AlternateStack, old: *mut AlternateStack) -> c_int, or -1;
    pthread_create(thread: *mut pthread_t, attributes: *const pthread_attr_t, main: ThreadMain, argument: Pointer) -> c_int, or libc::EAGAIN;
    pthread_join(thread: pthread_t, result: *mut Pointer) -> c_int, or libc::EINVAL;
    pthread_barrier_wait(barrier: Pointer) -> c_int, or libc::EINVAL;
    pthread_cancel(thread: pthread_t) -> c_int, or libc::EINVAL;
    thrd_create(thread: *mut pthread_t, main: ThreadMain, argument: Pointer) -> c_int, or THRD_ERROR;
    thrd_join(thread: pthread_t, result: *mut c_int) -> c_int, or THRD_ERROR;
    system(command: *const c_char) -> c_int, or -1;
    popen(command: *const c_char, mode: *const c_char) -> Pointer, or NULL;
    _exit(status: c_int) -> (), or crate::sys::exit_process(status);
    execve(path: *const c_char, arguments: Strings, environment: Strings) -> c_int, or -1;
    fexecve(file: c_int, arguments: Strings, environment: Strings) -> c_int, or -1;
    execvpe(name: *const c_char,  arguments: Strings, environment: Strings) -> c_int, or -1;
    posix_spawn(pid: *mut pid_t, path: *const c_char, actions: Pointer, attributes: Pointer, arguments: Strings, environment: Strings) -> c_int, or libc::ENOSYS;
    posix_spawnp(pid: *mut pid_t, name: *const c_char, actions: Pointer, attributes: Pointer, arguments: Strings, environment: Strings) -> c_int, or libc::ENOSYS;
}
