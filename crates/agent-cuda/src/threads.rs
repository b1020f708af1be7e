//! Threads of our own, which take none of the program's signals and do not show in its profile.

use alloc::boxed::Box;
use core::ffi::{c_int, c_void};
use core::mem::MaybeUninit;
use core::ptr::{null, null_mut};
use std::io;

type Work = Box<dyn FnOnce() + Send>;
type Create = unsafe extern "C" fn(
    *mut libc::pthread_t,
    *const libc::pthread_attr_t,
    extern "C" fn(*mut c_void) -> *mut c_void,
    *mut c_void,
) -> c_int;

pub fn spawn_thread(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    extern "C" fn run_thread(work: *mut c_void) -> *mut c_void {
        // SAFETY: `spawn` gave this thread the box.
        (unsafe { Box::from_raw(work.cast::<Work>()) })();
        null_mut()
    }
    let work: Box<Work> = Box::new(Box::new(work));
    let mut all = MaybeUninit::uninit();
    let mut before = MaybeUninit::uninit();
    let mut thread = 0;
    // SAFETY: the symbol after ours is libc's own function, which the agent does not see. Each set is written before it
    // is read.
    unsafe {
        let create = core::mem::transmute::<*mut c_void, Option<Create>>(libc::dlsym(
            libc::RTLD_NEXT,
            c"pthread_create".as_ptr(),
        ));
        let create = create.ok_or(io::ErrorKind::Unsupported)?;
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let error = create(&mut thread, null(), run_thread, Box::into_raw(work).cast());
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), null_mut());
        if error != 0 {
            return Err(io::Error::from_raw_os_error(error));
        }
        libc::pthread_detach(thread);
    }
    Ok(())
}
