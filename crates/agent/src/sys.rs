//! System calls made directly: libc's wrappers would set `errno`, or reach our own interposers.

use core::arch::asm;
use core::ffi::{CStr, c_long};
use core::fmt::{self, Write};
use core::ptr::NonNull;

use zerocopy::{FromBytes, IntoBytes};

pub const PAGE_BYTES: u64 = 4096;

/// Returns the result, or the negated error number.
///
/// # Safety
/// The arguments are valid for that system call.
pub unsafe fn make_syscall<const N: usize>(number: c_long, arguments: [u64; N]) -> i64 {
    let argument = |index: usize| arguments.get(index).copied().unwrap_or(0);
    let result;
    // SAFETY: this is the kernel's calling convention, and the caller guarantees the validity of the arguments.
    unsafe {
        asm!("syscall", inlateout("rax") number => result,
            in("rdi") argument(0), in("rsi") argument(1), in("rdx") argument(2),
            in("r10") argument(3), in("r8") argument(4), in("r9") argument(5),
            out("rcx") _, out("r11") _, options(nostack));
    }
    result
}

pub fn get_pid() -> u32 {
    // SAFETY: `getpid` takes no arguments.
    unsafe { make_syscall(libc::SYS_getpid, []) as u32 }
}

pub fn exit_process(status: i32) {
    // SAFETY: `exit_group` has no pointer arguments.
    unsafe { make_syscall(libc::SYS_exit_group, [status as u64]) };
}

pub fn get_tid() -> u32 {
    // SAFETY: `gettid` takes no arguments.
    unsafe { make_syscall(libc::SYS_gettid, []) as u32 }
}

/// The ids of this process and thread in the namespace that `/proc` belongs to.
pub fn read_proc_ids() -> Option<(u32, u32)> {
    let mut buffer = [0; 32];
    let target = read_link(format_args!("/proc/thread-self"), &mut buffer)?;
    let (pid, tid) = core::str::from_utf8(target).ok()?.split_once("/task/")?;
    Some((pid.parse().ok()?, tid.parse().ok()?))
}

/// The target of a symbolic link with a short path, if it is shorter than `buffer`.
pub fn read_link<'a>(link: fmt::Arguments, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
    let mut path = stridescope_protocol::text::FixedText::<64>::default();
    path.write_fmt(link).ok()?;
    let arguments = [path.as_c_str().as_ptr() as u64, buffer.as_mut_ptr() as u64, buffer.len() as u64];
    // SAFETY: the path is terminated, and the kernel writes at most the buffer's length.
    let length = usize::try_from(unsafe { make_syscall(libc::SYS_readlink, arguments) }).ok()?;
    (length < buffer.len()).then(|| &buffer[..length])
}

pub fn get_soft_limit(resource: u32) -> u64 {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: the kernel writes one `rlimit`.
    unsafe { make_syscall(libc::SYS_getrlimit, [resource.into(), &raw mut limit as u64]) };
    limit.rlim_cur
}

pub fn check_mapping(result: i64) -> Option<NonNull<u8>> {
    NonNull::new(result.max(0) as *mut u8)
}

/// Fresh zeroed memory, which takes no space until it is touched. It is at `address`, unless that is 0.
pub fn map_at(address: u64, bytes: usize, protection: i32) -> Option<NonNull<u8>> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    let length = bytes as u64;
    // SAFETY: a new anonymous mapping changes no existing memory, and the other calls affect only it.
    unsafe {
        // After `mlockall`, an accessible mapping would be made resident immediately.
        let memory = check_mapping(make_syscall(
            libc::SYS_mmap,
            [address, length, libc::PROT_NONE as u64, flags as u64, u64::MAX],
        ))?;
        let start = memory.as_ptr() as u64;
        unlock_memory(start, bytes);
        for advice in [libc::MADV_NOHUGEPAGE, libc::MADV_DONTDUMP] {
            make_syscall(libc::SYS_madvise, [start, length, advice as u64]);
        }
        if ![0, start].contains(&address) || make_syscall(libc::SYS_mprotect, [start, length, protection as u64]) != 0 {
            unmap_memory(start, bytes);
            return None;
        }
        Some(memory)
    }
}

pub fn map_data(bytes: usize) -> Option<NonNull<u8>> {
    map_at(0, bytes, libc::PROT_READ | libc::PROT_WRITE)
}

pub fn unlock_memory(start: u64, bytes: usize) {
    // SAFETY: unlocking changes no content.
    unsafe { make_syscall(libc::SYS_munlock, [start, bytes as u64]) };
}

/// # Safety
/// Nothing uses the range any more.
pub unsafe fn unmap_memory(start: u64, bytes: usize) {
    // SAFETY: the caller no longer uses the range.
    unsafe { make_syscall(libc::SYS_munmap, [start, bytes as u64]) };
}

/// Whether eight bytes at this address can be read.
pub fn is_readable(address: u64) -> bool {
    // SAFETY: the kernel reads the set and then rejects the invalid `how`, so nothing changes.
    address != 0
        && unsafe { make_syscall(libc::SYS_rt_sigprocmask, [u64::MAX, address, 0, 8]) } != -i64::from(libc::EFAULT)
}

/// Copies memory that another thread may unmap at any moment. Returns how many bytes were readable.
pub fn read_memory(address: u64, buffer: &mut [u8]) -> usize {
    let [local, remote] = [buffer.as_mut_ptr() as u64, address].map(|start| [start, buffer.len() as u64]);
    let arguments = [get_tid().into(), &raw const local as u64, 1, &raw const remote as u64, 1, 0];
    // SAFETY: the kernel writes at most the buffer's length.
    let result = unsafe { make_syscall(libc::SYS_process_vm_readv, arguments) };
    if result >= 0 || result == -i64::from(libc::EFAULT) {
        return result.max(0) as usize;
    }
    // Some containers deny the call. This leaves a few instructions in which the page could go away.
    let mut length = 0;
    while length < buffer.len() && is_readable(address.wrapping_add(length as u64) & !7) {
        let source = address + length as u64;
        let chunk_bytes = (buffer.len() - length).min((PAGE_BYTES - source % PAGE_BYTES) as usize);
        // SAFETY: the kernel has just read from the page, and the chunk fits the buffer.
        unsafe { buffer.as_mut_ptr().add(length).copy_from(source as *const u8, chunk_bytes) };
        length += chunk_bytes;
    }
    length
}

pub fn read_value<T: FromBytes + IntoBytes>(address: u64) -> Option<T> {
    let mut value = T::new_zeroed();
    (address != 0 && read_memory(address, value.as_mut_bytes()) == size_of::<T>()).then_some(value)
}

/// Whether the aligned word is mapped and has this value. It is several times faster than [`read_value`].
pub fn has_value(address: u64, expected: u32) -> bool {
    let operation = (libc::FUTEX_CMP_REQUEUE | libc::FUTEX_PRIVATE_FLAG) as u64;
    // SAFETY: with no waiter to wake or move, the kernel only compares the word.
    unsafe { make_syscall(libc::SYS_futex, [address, operation, 0, 0, address, expected.into()]) >= 0 }
}

pub fn is_writable(address: u64) -> bool {
    let operation = (libc::FUTEX_WAKE_OP | libc::FUTEX_PRIVATE_FLAG) as u64;
    let unused_futex = 0u32;
    let add_zero = (libc::FUTEX_OP_ADD as u64) << 28;
    // SAFETY: the kernel atomically adds 0 to the word, or fails.
    unsafe { make_syscall(libc::SYS_futex, [&raw const unused_futex as u64, operation, 0, 0, address, add_zero]) >= 0 }
}

/// Whether a whole range can be read.
pub fn is_range_readable(start: u64, bytes: u64) -> bool {
    const POPULATE_READ: u64 = 22;
    let first = start & !(PAGE_BYTES - 1);
    let Some(end) = start.checked_add(bytes) else { return false };
    // SAFETY: the advice only maps the pages as reading would. Linux has had it since 5.14.
    let is_populated = || unsafe { make_syscall(libc::SYS_madvise, [first, end - first, POPULATE_READ]) } == 0;
    end - first > 2 * PAGE_BYTES && is_populated() || (first..end).step_by(PAGE_BYTES as usize).all(is_readable)
}

/// Takes a range's page faults now.
///
/// # Safety
/// The range can be read, or written if that is asked.
pub unsafe fn populate_pages(start: u64, bytes: usize, is_written: bool) {
    for page in (start & !(PAGE_BYTES - 1)..start + bytes as u64).step_by(PAGE_BYTES as usize) {
        // SAFETY: the caller guarantees the validity of the page, and a locked or of 0 changes nothing whoever else
        // writes.
        unsafe {
            if is_written {
                asm!("lock or byte ptr [{}], 0", in(reg) page, options(nostack))
            } else {
                _ = (page as *const u8).read_volatile()
            }
        }
    }
}

/// The inode of a file, or the error number.
pub fn get_inode(path: &CStr) -> Result<u64, i32> {
    get_file_status(path).map(|status| status.st_ino)
}

pub fn is_regular_file(path: &CStr) -> bool {
    get_file_status(path).is_ok_and(|status| status.st_mode & libc::S_IFMT == libc::S_IFREG)
}

pub fn get_file_status(path: &CStr) -> Result<libc::stat, i32> {
    let mut status = core::mem::MaybeUninit::<libc::stat>::zeroed();
    // SAFETY: the path is terminated and `status` has the kernel's layout.
    let result = unsafe { make_syscall(libc::SYS_stat, [path.as_ptr() as u64, status.as_mut_ptr() as u64]) };
    // SAFETY: zero is valid for every field.
    if result < 0 { Err(-result as i32) } else { Ok(unsafe { status.assume_init() }) }
}

/// False only if the file is missing or closed to the real user, which is what a new program runs as.
pub fn may_read(path: &CStr) -> bool {
    // SAFETY: the path is terminated.
    let result = unsafe { make_syscall(libc::SYS_access, [path.as_ptr() as u64, libc::R_OK as u64]) };
    ![libc::ENOENT, libc::EACCES].contains(&(-result as i32))
}

pub fn may_execute(path: &CStr) -> bool {
    // SAFETY: the path is terminated.
    unsafe { make_syscall(libc::SYS_access, [path.as_ptr() as u64, libc::X_OK as u64]) == 0 }
}

/// Runs `work` on a short-lived thread with a copy of the descriptor table, so that a file that it opens does not take
/// the number that another thread's `open` is due. Signals must be blocked.
pub fn run_with_private_descriptors(mut work: &mut dyn FnMut()) {
    extern "C" fn call_work(work: &mut &mut dyn FnMut()) {
        work();
    }
    let flags = libc::CLONE_VM | libc::CLONE_FS | libc::CLONE_SIGHAND | libc::CLONE_THREAD | libc::CLONE_VFORK;
    let result: i64;
    // SAFETY: this thread is suspended until the new one exits, which meanwhile uses the stack below this frame.
    unsafe {
        asm!(
            "syscall", "test rax, rax", "jnz 2f",
            "mov rdi, r12", "call {call_work}", "mov eax, {exit}", "xor edi, edi", "syscall",
            "2:",
            call_work = sym call_work, exit = const libc::SYS_exit,
            inlateout("rax") libc::SYS_clone => result, in("rdi") flags as u64, in("rsi") 0, in("r12") &raw mut work,
            clobber_abi("C"),
        );
    }
    if result < 0 {
        work();
    }
}

/// A descriptor that is open only for a moment.
pub struct File(pub u64);

impl File {
    pub fn open(path: &CStr, flags: i32) -> Option<Self> {
        // SAFETY: the path is terminated.
        let descriptor =
            unsafe { make_syscall(libc::SYS_open, [path.as_ptr() as u64, (flags | libc::O_CLOEXEC) as u64]) };
        u64::try_from(descriptor).ok().map(Self)
    }

    pub fn read(&self, buffer: &mut [u8]) -> Option<usize> {
        // SAFETY: the kernel writes at most the buffer's length.
        usize::try_from(unsafe {
            make_syscall(libc::SYS_read, [self.0, buffer.as_mut_ptr() as u64, buffer.len() as u64])
        })
        .ok()
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        unsafe { make_syscall(libc::SYS_close, [self.0]) };
    }
}

fn read_clock(clock: i32) -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the kernel writes one `timespec`.
    unsafe { make_syscall(libc::SYS_clock_gettime, [clock as u64, &raw mut time as u64]) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

pub fn read_thread_cpu_nanoseconds() -> u64 {
    read_clock(libc::CLOCK_THREAD_CPUTIME_ID)
}

pub fn read_wall_nanoseconds() -> u64 {
    read_clock(libc::CLOCK_MONOTONIC)
}

/// Lets other threads run for a few tens of microseconds.
pub fn sleep_briefly() {
    sleep_nanoseconds(20_000);
}

pub fn sleep_nanoseconds(tv_nsec: i64) {
    let time = libc::timespec { tv_sec: 0, tv_nsec };
    // SAFETY: the kernel reads one `timespec`.
    unsafe { make_syscall(libc::SYS_nanosleep, [&raw const time as u64]) };
}

pub fn with_signals_blocked<R>(work: impl FnOnce() -> R) -> R {
    let mask = swap_signal_mask(u64::MAX);
    let result = work();
    swap_signal_mask(mask);
    result
}

/// The signals that are pending and blocked.
pub fn get_pending_signals() -> u64 {
    let mut pending = 0u64;
    // SAFETY: the kernel writes eight bytes.
    unsafe { make_syscall(libc::SYS_rt_sigpending, [&raw mut pending as u64, 8]) };
    pending
}

/// Sends a signal with this information to the calling thread, or to any thread of the process.
pub fn queue_signal(info: &libc::siginfo_t, is_for_thread: bool) -> bool {
    let tid = get_tid().into();
    let signal = info.si_signo as u64;
    let info = core::ptr::from_ref(info) as u64;
    // SAFETY: the kernel reads one `siginfo_t`. It takes any code from a thread that names itself.
    let result = unsafe {
        match is_for_thread {
            true => make_syscall(libc::SYS_rt_tgsigqueueinfo, [get_pid().into(), tid, signal, info]),
            false => make_syscall(libc::SYS_rt_sigqueueinfo, [tid, signal, info]),
        }
    };
    result == 0
}

/// Sets this thread's signal mask, and returns the old one.
fn swap_signal_mask(mask: u64) -> u64 {
    let mut old = 0u64;
    // SAFETY: both sets are the kernel's eight bytes.
    unsafe {
        make_syscall(
            libc::SYS_rt_sigprocmask,
            [libc::SIG_SETMASK as u64, &raw const mask as u64, &raw mut old as u64, 8],
        )
    };
    old
}
