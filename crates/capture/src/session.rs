//! The collector's mapping of the shared file. The file is anonymous, so it needs no cleanup after a crash.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::ops::Deref;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::MetadataExt;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use stridescope_analysis::Settings;
use stridescope_protocol::gpu;
use stridescope_protocol::session::{Header, MAX_SLOTS, Session, Slot, SlotState};

use crate::counters::Plan;

pub struct SharedFile {
    file: File,
    inode: u64,
    pub session: &'static Session,
}

/// Wakes the collector before its next poll is due.
#[derive(Clone, Copy)]
pub struct Doorbell(&'static AtomicU32);

/// A slot that an agent has claimed. Dropping it only unmaps it; [`SharedFile::free_slot`] makes it reusable.
pub struct MappedSlot {
    pub index: usize,
    slot: NonNull<Slot>,
}

pub fn create_memory_file(name: &CStr) -> io::Result<File> {
    // SAFETY: the name is NUL-terminated.
    let descriptor = unsafe { libc::memfd_create(name.as_ptr(), libc::MFD_CLOEXEC) };
    // SAFETY: the descriptor is new, and nothing else owns it.
    if descriptor < 0 { Err(io::Error::last_os_error()) } else { Ok(unsafe { File::from_raw_fd(descriptor) }) }
}

/// The limit of `ulimit -f`. Exceeding it would kill this process.
pub fn get_file_size_limit() -> u64 {
    let mut limit = libc::rlimit { rlim_cur: u64::MAX, rlim_max: u64::MAX };
    // SAFETY: `getrlimit` writes one `rlimit`.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    limit.rlim_cur
}

impl SharedFile {
    pub fn create(settings: &Settings, plan: &Plan, gpu: Option<&gpu::Setup>) -> io::Result<Self> {
        let file = create_memory_file(c"stridescope")?;
        // `ulimit -f` applies to this file too, and can reduce the number of slots.
        let limit = get_file_size_limit();
        let slot_count = (2..=MAX_SLOTS).rev().find(|&slot_count| Slot::get_offset(slot_count) as u64 <= limit);
        let slot_count = slot_count.ok_or_else(|| io::Error::other("`ulimit -f` is below the required 3 MiB"))?;
        file.set_len(Slot::get_offset(slot_count) as u64)?;
        // SAFETY: zero is valid for every field, all others are atomic, and the mapping is never removed.
        let session = unsafe {
            let session = map_shared::<Session>(&file, 0)?.as_mut();
            session.header = Header::CURRENT;
            session.counters.clone_from(&plan.setup);
            gpu.inspect(|setup| session.gpu.clone_from(setup));
            &*session
        };
        session.exact.store(settings.is_exact.into(), Relaxed);
        session.only_region.store(settings.only_region.is_some().into(), Relaxed);
        session.skips_bursts.store((plan.is_disturbed_by_bursts() || settings.measures_only_warps()).into(), Relaxed);
        // For tests of the agent: `bursts`, `panic=N`, or both with a comma between.
        for setting in std::env::var("STRIDESCOPE_STRESS").unwrap_or_default().split(',') {
            match setting.strip_prefix("panic=").and_then(|count| count.parse().ok()) {
                Some(count) => session.stress_panic.store(count, Relaxed),
                None => _ = session.stress_bursts.fetch_or((setting == "bursts").into(), Relaxed),
            }
        }
        session.states[slot_count..].iter().for_each(|state| state.store(SlotState::Claimed as u8, Relaxed));
        Ok(Self { inode: file.metadata()?.ino(), file, session })
    }

    /// The value of the session variable, by which an agent finds the file.
    pub fn format_variable(&self) -> String {
        format!("{}:/proc/{}/fd/{}", self.inode, std::process::id(), self.file.as_raw_fd())
    }

    pub fn get_doorbell(&self) -> Doorbell {
        Doorbell(&self.session.doorbell)
    }

    pub fn is_capturing(&self) -> bool {
        self.session.capturing.load(Relaxed) != 0
    }

    pub fn set_capturing(&self, is_capturing: bool) {
        if self.session.capturing.load(Relaxed) != u32::from(is_capturing) {
            self.session.capturing.store(is_capturing.into(), Relaxed);
        }
    }

    /// Tells the agents that are still running to stop recording.
    pub fn close_session(&self) {
        self.session.closed.store(1, SeqCst);
    }

    /// The indices of the slots that have an owner.
    pub fn list_owned_slots(&self) -> impl Iterator<Item = usize> {
        let used_count = (self.session.slots_used.load(SeqCst) as usize).min(MAX_SLOTS);
        (0..used_count).filter(|&index| self.session.states[index].load(SeqCst) >= SlotState::Live as u8)
    }

    pub fn map_slot(&self, index: usize) -> io::Result<MappedSlot> {
        Ok(MappedSlot { index, slot: map_shared(&self.file, Slot::get_offset(index))? })
    }

    pub fn is_finished(&self, slot: &MappedSlot) -> bool {
        self.session.states[slot.index].load(Acquire) == SlotState::Finished as u8
    }

    /// Releases the memory of a slot whose owner has ended, and marks the slot as free.
    pub fn free_slot(&self, slot: MappedSlot) {
        let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
        let start = Slot::get_offset(slot.index) as i64;
        // SAFETY: nothing uses this part of the file, and zeros are a valid `Slot`.
        unsafe { libc::fallocate(self.file.as_raw_fd(), mode, start, size_of::<Slot>() as i64) };
        slot.samples.reset();
        slot.messages.reset();
        self.session.states[slot.index].store(SlotState::Free as u8, Release);
    }
}

fn map_shared<T>(file: &File, offset: usize) -> io::Result<NonNull<T>> {
    let protection = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: a new mapping changes no existing memory.
    let start = unsafe {
        libc::mmap(std::ptr::null_mut(), size_of::<T>(), protection, libc::MAP_SHARED, file.as_raw_fd(), offset as i64)
    };
    NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED).ok_or_else(io::Error::last_os_error)
}

impl Doorbell {
    pub fn get_count(self) -> u32 {
        self.0.load(Acquire)
    }

    pub fn notify_collector(self) {
        self.0.fetch_add(1, Release);
        // SAFETY: waking a futex touches no memory.
        unsafe { libc::syscall(libc::SYS_futex, self.0.as_ptr(), libc::FUTEX_WAKE, 1) };
    }

    /// Sleeps until the count is no longer `count`, or for `timeout`.
    pub fn wait_for_change(self, count: u32, timeout: Duration) {
        let timeout = libc::timespec { tv_sec: timeout.as_secs() as i64, tv_nsec: timeout.subsec_nanos().into() };
        // SAFETY: the kernel reads the futex and the timeout.
        unsafe { libc::syscall(libc::SYS_futex, self.0.as_ptr(), libc::FUTEX_WAIT, count, &timeout) };
    }
}

impl Deref for MappedSlot {
    type Target = Slot;

    fn deref(&self) -> &Slot {
        // SAFETY: the mapping lasts as long as `self`, and any bytes are a valid `Slot`.
        unsafe { self.slot.as_ref() }
    }
}

impl Drop for MappedSlot {
    fn drop(&mut self) {
        // SAFETY: this was the only user of the mapping.
        unsafe { libc::munmap(self.slot.as_ptr().cast(), size_of::<Slot>()) };
    }
}
