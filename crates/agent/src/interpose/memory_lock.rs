//! `mlockall`, which the kernel denies if the whole address space, with the agent's part, exceeds `ulimit -l`.

use alloc::vec::Vec;
use core::ffi::c_int;
use core::ops::Range;

use super::real;
use crate::clean_call::{get_switch_address, make_clean_call};
use crate::{Process, sys};

#[unsafe(no_mangle)]
unsafe extern "C" fn mlockall(flags: c_int) -> c_int {
    // SAFETY: this is the program's own call, and `errno` is this thread's.
    unsafe {
        let errno = libc::__errno_location();
        let mut is_locked = false;
        let previous_error = errno.read();
        if real::mlockall(flags) == 0 {
            return 0;
        }
        if errno.read() == libc::ENOMEM && flags & libc::MCL_CURRENT != 0 {
            make_clean_call(|_| {
                is_locked = Process::get_current().and_then(|process| lock_program_memory(process, flags)).is_some()
            });
        }
        if is_locked {
            errno.write(previous_error);
        }
        if is_locked { 0 } else { -1 }
    }
}

/// Locks the program's mappings one by one, if they fit the limit without the agent's.
fn lock_program_memory(process: &Process, flags: c_int) -> Option<()> {
    let mut text = None;
    sys::run_with_private_descriptors(&mut || text = read_mappings());
    let library = process.modules.find_module(get_switch_address())?.extent.clone();
    let mut ranges = parse_program_ranges(text.as_deref()?);
    ranges.retain(|range| !library.contains(&range.start));
    if ranges.iter().map(|range| range.end - range.start).sum::<u64>() > sys::get_soft_limit(libc::RLIMIT_MEMLOCK) {
        return None;
    }
    let range_flags = if flags & libc::MCL_ONFAULT != 0 { libc::MLOCK_ONFAULT } else { 0 };
    // SAFETY: locking changes no content. Like `mlockall`, this ignores mappings that cannot be made resident.
    unsafe {
        if flags & libc::MCL_FUTURE != 0 {
            sys::make_syscall(libc::SYS_mlockall, [(flags & !libc::MCL_CURRENT) as u64]);
        }
        for range in ranges {
            sys::make_syscall(libc::SYS_mlock2, [range.start, range.end - range.start, range_flags.into()]);
        }
    }
    Some(())
}

fn read_mappings() -> Option<Vec<u8>> {
    let file = sys::File::open(c"/proc/thread-self/smaps", libc::O_RDONLY)?;
    let mut text = Vec::new();
    let mut buffer = [0; 1024];
    while let length @ 1.. = file.read(&mut buffer)? {
        text.try_reserve(length).ok()?;
        text.extend(&buffer[..length]);
    }
    Some(text)
}

/// Each mapping starts with a line such as `7f00-7f80 rw-p ...`, and ends with its `VmFlags`. The agent's are left out
/// of core dumps, and are its shared file or have no huge pages.
fn parse_program_ranges(text: &[u8]) -> Vec<Range<u64>> {
    let mut ranges = Vec::new();
    let mut is_shared_file = false;
    for line in text.split(|&byte| byte == b'\n').filter_map(|line| line.utf8_chunks().next()).map(|line| line.valid())
    {
        let parse_address = |digits| u64::from_str_radix(digits, 16).ok();
        let bounds = line.split(' ').next().and_then(|word| word.split_once('-'));
        if let Some(range) = bounds.and_then(|(start, end)| Some(parse_address(start)?..parse_address(end)?)) {
            is_shared_file = line.contains("/memfd:stridescope");
            ranges.push(range);
        } else if line.starts_with("VmFlags:") && line.contains(" dd") && (is_shared_file || line.contains(" nh")) {
            ranges.pop();
        }
    }
    ranges
}
