//! The kernel's perf events: opening them on the program, and reading their rings.

mod processors;
mod ring;
mod sample;

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd};

pub use perf_event_open_sys::bindings;
use perf_event_open_sys::{ioctls, perf_event_open};

pub use self::processors::{Processors, count_spare_descriptors};
pub use self::ring::Ring;
pub use self::sample::{MAX_PENDING_SAMPLES, STACK_BYTES, build_sample_attributes, parse_sample, spawn_drain_thread};

pub struct Event(File);

impl Event {
    /// Counts in a process and all that it starts, while they run on the processor `cpu`, or else on any.
    pub fn open(mut attributes: bindings::perf_event_attr, pid: u32, cpu: Option<usize>) -> io::Result<Self> {
        attributes.set_inherit(1);
        attributes.set_disabled(1);
        Self::open_with_attributes(attributes, pid, cpu)
    }

    /// Counts in one thread, from now on.
    pub fn open_for_thread(attributes: bindings::perf_event_attr, tid: u32) -> io::Result<Self> {
        Self::open_with_attributes(attributes, tid, None)
    }

    fn open_with_attributes(
        mut attributes: bindings::perf_event_attr,
        pid: u32,
        cpu: Option<usize>,
    ) -> io::Result<Self> {
        attributes.size = size_of_val(&attributes) as u32;
        attributes.set_use_clockid(1);
        attributes.clockid = libc::CLOCK_MONOTONIC;
        let flags = bindings::PERF_FLAG_FD_CLOEXEC.into();
        // SAFETY: the attributes are initialised, and state their own size.
        let descriptor =
            unsafe { perf_event_open(&mut attributes, pid as i32, cpu.map_or(-1, |cpu| cpu as i32), -1, flags) };
        if descriptor < 0 {
            Err(io::Error::last_os_error())
        } else {
            // SAFETY: the descriptor is new, and nothing else owns it.
            Ok(Self(unsafe { File::from_raw_fd(descriptor) }))
        }
    }

    /// The identifier in its samples.
    pub fn get_id(&self) -> u64 {
        let mut id = 0;
        // SAFETY: the kernel writes one word.
        unsafe { ioctls::ID(self.as_raw_fd(), &mut id) };
        id
    }

    pub fn set_enabled(&self, is_enabled: bool) {
        // SAFETY: these take no pointers.
        unsafe { if is_enabled { ioctls::ENABLE(self.as_raw_fd(), 0) } else { ioctls::DISABLE(self.as_raw_fd(), 0) } };
    }

    /// Sends its samples to the ring of another event on the same processor.
    pub fn redirect_output(&self, other: &Self) -> io::Result<()> {
        // SAFETY: it takes no pointers.
        if unsafe { ioctls::SET_OUTPUT(self.as_raw_fd(), other.as_raw_fd()) } < 0 {
            Err(io::Error::last_os_error())
        } else {
            Ok(())
        }
    }

    pub fn read_count(&self) -> u64 {
        let mut bytes = [0; 8];
        (&self.0).read_exact(&mut bytes).map_or(0, |()| u64::from_ne_bytes(bytes))
    }
}

impl AsRawFd for Event {
    fn as_raw_fd(&self) -> i32 {
        self.0.as_raw_fd()
    }
}

/// The reason why `perf_event_open` failed with `error`, and the remedy.
pub fn explain_denial(error: &io::Error) -> String {
    let level = std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap_or_default();
    let remedy = match error.raw_os_error() {
        Some(libc::EACCES | libc::EPERM) if level.trim().parse().is_ok_and(|level: i32| level > 2) => {
            format!("kernel.perf_event_paranoid is {}; ask for 2, or for CAP_PERFMON", level.trim())
        }
        Some(libc::EMFILE) => "raise `ulimit -n`".to_owned(),
        Some(libc::ENOMEM) => "raise `ulimit -l`".to_owned(),
        _ => "they need kernel.perf_event_paranoid of 2 or less, and in a container CAP_PERFMON and a seccomp profile that allows perf_event_open".to_owned(),
    };
    format!("the kernel denied perf events ({error}): {remedy}")
}
