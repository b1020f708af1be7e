//! Probes perf events on this thread: whether they are supported, and which can be scheduled together.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd};

use stridescope_counters::perf::open_event;
use stridescope_protocol::counters::{Counter, MAX_COUNTERS, domain};

use super::events::SOFTWARE;
use crate::perf;

/// Opens a group and enables it briefly. Returns whether the kernel scheduled it.
pub fn probe_group<'a>(counters: impl IntoIterator<Item = &'a Counter>) -> io::Result<bool> {
    let mut files = Vec::<File>::new();
    for counter in counters {
        let descriptor =
            open_event(counter, files.first().map(File::as_raw_fd)).ok_or_else(io::Error::last_os_error)?;
        // SAFETY: the descriptor is new, and nothing else owns it.
        files.push(unsafe { File::from_raw_fd(descriptor) });
    }
    let Some(mut leader) = files.first() else { return Ok(false) };
    let mut bytes = [0; 8 * (3 + MAX_COUNTERS)];
    // SAFETY: it takes no pointers.
    unsafe { perf_event_open_sys::ioctls::ENABLE(leader.as_raw_fd(), 0) };
    Ok(leader.read(&mut bytes)? >= 24 && bytes[16..24] != [0; 8])
}

pub fn explain_failure(error: &io::Error, counter: &Counter) -> String {
    let in_user_mode = Counter { domain: domain::USER, ..*counter };
    match error.raw_os_error() {
        Some(libc::ENOENT | libc::EOPNOTSUPP | libc::ENODEV) if counter.perf.kind != SOFTWARE => {
            "this machine has no hardware counter for it; virtual machines often have none".to_owned()
        }
        Some(libc::EACCES | libc::EPERM) if counter.domain != domain::USER && probe_group([&in_user_mode]).is_ok() => {
            "counting in the kernel needs kernel.perf_event_paranoid of 1 or less, or CAP_PERFMON".to_owned()
        }
        Some(libc::EINVAL) => "the kernel cannot count it for one thread, or in this domain".to_owned(),
        _ => perf::explain_denial(error),
    }
}
