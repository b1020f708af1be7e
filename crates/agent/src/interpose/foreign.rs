//! Recognizes programs whose loader would fail to preload the agent: 32-bit ones, and those for musl.

use core::ffi::{CStr, c_char};

use super::real;
use crate::clean_call::make_clean_call;
use crate::{Process, sys};

/// How an `exec` or a spawn finds its program.
#[derive(Clone, Copy)]
pub enum Program {
    Path(*const c_char),
    /// A name without a slash is searched for in `PATH`.
    Name(*const c_char),
    Descriptor,
}

/// # Safety
/// The program's pointer is null, unreadable or a string.
#[inline(never)]
pub unsafe fn is_foreign_program(program: Program) -> bool {
    let (Program::Path(text) | Program::Name(text)) = program else { return false };
    // SAFETY: the caller meets the documented precondition.
    let Some(name) = sys::is_readable(text as u64 & !7).then(|| unsafe { CStr::from_ptr(text) }) else { return false };
    let mut buffer = [0; 1024];
    let needs_search = matches!(program, Program::Name(_)) && !name.to_bytes().contains(&b'/');
    let path = if needs_search { search_path(name, &mut buffer) } else { Some(name) };
    // Reading a pipe or a device would take its data.
    let Some(path) = path.filter(|path| sys::is_regular_file(path)) else { return false };
    let mut is_foreign = false;
    let mut check_file = || is_foreign = has_foreign_header(path);
    match Process::get_current().filter(|process| process.count_live_threads() > 1) {
        Some(_) => make_clean_call(|_| sys::run_with_private_descriptors(&mut check_file)),
        None => check_file(),
    }
    is_foreign
}

fn search_path<'a>(name: &CStr, buffer: &'a mut [u8]) -> Option<&'a CStr> {
    // SAFETY: the result is null or a string of the environment.
    let variable =
        unsafe { real::getenv(c"PATH".as_ptr()).as_ref().map_or(c"/bin:/usr/bin", |text| CStr::from_ptr(text)) };
    let is_found = variable.to_bytes().split(|&byte| byte == b':').any(|directory| {
        let separator: &[u8] = if directory.is_empty() { b"" } else { b"/" };
        let path = directory.iter().chain(separator).chain(name.to_bytes_with_nul());
        buffer.iter_mut().zip(path).for_each(|(slot, &byte)| *slot = byte);
        CStr::from_bytes_until_nul(buffer).is_ok_and(sys::may_execute)
    });
    CStr::from_bytes_until_nul(buffer).ok().filter(|_| is_found)
}

fn has_foreign_header(path: &CStr) -> bool {
    // Linkers put the loader's name just after the headers.
    let mut start = [0; 1024];
    sys::File::open(path, libc::O_RDONLY).and_then(|file| file.read(&mut start)).is_some()
        && start.starts_with(b"\x7fELF")
        && (start[4] != libc::ELFCLASS64 || start.windows(8).any(|text| text == b"/ld-musl"))
}
