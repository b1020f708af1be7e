//! Preloads the agent into children that are started with an environment of their own, as by `env -i`.

use core::ffi::{CStr, c_char, c_int};
use core::mem::MaybeUninit;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::Relaxed;

use libc::pid_t;
use stridescope_protocol::session::SESSION_VARIABLE;

use super::foreign::{Program, is_foreign_program};
use super::real::{self, Pointer, Strings};
use crate::{Process, detach, regions, sys};

/// The new environment is built on the stack, since a child of `vfork` cannot allocate. A child
/// whose environment does not fit keeps it as it is.
const MAX_VARIABLES: usize = 16 << 10;
const USUAL_VARIABLES: usize = 512;
const TEXT_BYTES: usize = 2048;

pub static OWN_PATH: AtomicPtr<c_char> = AtomicPtr::new(c"".as_ptr().cast_mut());

unsafe extern "C" {
    static environ: Strings;
}

pub fn find_own_path() {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: on success `dladdr` fills `info`, with a name that lasts as long as this library.
    unsafe {
        if libc::dladdr(find_own_path as *const _, info.as_mut_ptr()) != 0 {
            OWN_PATH.store(info.assume_init().dli_fname.cast_mut(), Relaxed);
        }
    }
}

/// # Safety
/// `array` is null or a null-terminated array of strings, which outlive the iterator.
unsafe fn iterate_strings<'a>(array: Strings) -> impl Iterator<Item = &'a CStr> + Clone {
    // SAFETY: reading stops at the terminator.
    (0..).map_while(move |index| unsafe {
        array.as_ref().and_then(|_| array.add(index).read().as_ref()).map(|text| CStr::from_ptr(text))
    })
}

fn get_variable_value<'a>(variable: &'a CStr, name: &CStr) -> Option<&'a [u8]> {
    variable.to_bytes().strip_prefix(name.to_bytes())?.strip_prefix(b"=")
}

fn get_own_path() -> &'static CStr {
    // SAFETY: the pointer is a string that lasts as long as this library.
    unsafe { CStr::from_ptr(OWN_PATH.load(Relaxed)) }
}

fn find_own_entry(preload: &[u8]) -> Option<&[u8]> {
    preload.split(|byte| b": ".contains(byte)).find(|&library| library == get_own_path().to_bytes())
}

/// False if a child could not read the agent, as after a change of user or root, or would inherit a seccomp policy.
fn may_preload() -> bool {
    !detach::is_detached() && sys::may_read(get_own_path())
}

/// Calls `start` with the environment, plus our two variables if they are missing. They are taken out if the child's
/// loader would print an error, or the agent must stay out of the child.
///
/// # Safety
/// The pointer of `program` is null or a string, and `environment` is null or a null-terminated array of strings.
unsafe fn run_with_preload(program: Program, environment: Strings, start: impl FnOnce(Strings) -> c_int) -> c_int {
    // SAFETY: the caller guarantees the validity of the array.
    let variables = || unsafe { iterate_strings(environment) };
    let own_path = get_own_path().to_bytes();
    let find = |name| variables().find_map(|variable| get_variable_value(variable, name));
    let preload = find(c"LD_PRELOAD").unwrap_or_default();
    let session = find(SESSION_VARIABLE);
    let own_entry = find_own_entry(preload);
    let others = variables().filter(|variable| {
        get_variable_value(variable, c"LD_PRELOAD").or(get_variable_value(variable, SESSION_VARIABLE)).is_none()
    });
    // SAFETY: the caller guarantees the validity of the name.
    if !may_preload() || unsafe { is_foreign_program(program) } {
        let Some(entry) = own_entry else { return start(environment) };
        let at = entry.as_ptr() as usize - preload.as_ptr() as usize;
        let before = &preload[..at];
        let after = preload.get(at + entry.len() + 1..).unwrap_or_default();
        let name: &[u8] = if before.is_empty() && after.is_empty() { b"" } else { b"LD_PRELOAD=" };
        return start_with(environment, others, &[name, before, after], start);
    }
    // Another session's variable means a stridescope nested in this one, which preloads its own agent.
    let is_foreign = |collector: &CStr| session.is_some_and(|session| session != collector.to_bytes());
    match Process::get_inherited().map(|process| process.collector.variable.as_c_str()) {
        Some(collector) if !(is_foreign(collector) || own_entry.is_some() && session.is_some()) => {
            let (first, separator): (&[u8], &[u8]) = match preload {
                _ if own_entry.is_some() => (b"", b""),
                [] => (own_path, b""),
                _ => (own_path, b":"),
            };
            let name = SESSION_VARIABLE.to_bytes();
            let session = collector.to_bytes();
            let added_variables = [b"LD_PRELOAD=", first, separator, preload, b"\0", name, b"=", session];
            start_with(environment, others, &added_variables, start)
        }
        _ => start(environment),
    }
}

/// The `pieces` spell up to two more variables, with a null between them.
fn start_with<'a>(
    original: Strings,
    others: impl Iterator<Item = &'a CStr> + Clone,
    parts: &[&[u8]],
    start: impl FnOnce(Strings) -> c_int,
) -> c_int {
    if others.clone().count() + 3 <= USUAL_VARIABLES {
        start_with_capacity::<USUAL_VARIABLES>(original, others, parts, start)
    } else {
        start_with_capacity::<MAX_VARIABLES>(original, others, parts, start)
    }
}

#[inline(never)]
fn start_with_capacity<'a, const CAPACITY: usize>(
    original: Strings,
    others: impl Iterator<Item = &'a CStr>,
    parts: &[&[u8]],
    start: impl FnOnce(Strings) -> c_int,
) -> c_int {
    let mut text = [0u8; TEXT_BYTES];
    let mut bytes = parts.iter().copied().flatten();
    text[..TEXT_BYTES - 1].iter_mut().zip(&mut bytes).for_each(|(slot, &byte)| *slot = byte);
    let added_variables = text.split(|&byte| byte == 0).take_while(|variable| !variable.is_empty());
    let mut pointers = others.map(CStr::as_ptr).chain(added_variables.map(|variable| variable.as_ptr().cast()));
    let mut environment = [core::ptr::null(); CAPACITY];
    environment[..CAPACITY - 1].iter_mut().zip(&mut pointers).for_each(|(slot, pointer)| *slot = pointer);
    start(if bytes.next().is_none() && pointers.next().is_none() { environment.as_ptr() } else { original })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execve(path: *const c_char, arguments: Strings, environment: Strings) -> c_int {
    regions::finish_process();
    // SAFETY: this is the program's own call.
    unsafe {
        run_with_preload(Program::Path(path), environment, |environment| real::execve(path, arguments, environment))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execvpe(name: *const c_char, arguments: Strings, environment: Strings) -> c_int {
    regions::finish_process();
    // SAFETY: this is the program's own call.
    unsafe {
        run_with_preload(Program::Name(name), environment, |environment| real::execvpe(name, arguments, environment))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execv(path: *const c_char, arguments: Strings) -> c_int {
    // SAFETY: this is how libc defines it.
    unsafe { execve(path, arguments, environ) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execvp(name: *const c_char, arguments: Strings) -> c_int {
    // SAFETY: this is how libc defines it.
    unsafe { execvpe(name, arguments, environ) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fexecve(file: c_int, arguments: Strings, environment: Strings) -> c_int {
    // SAFETY: this is the program's own call.
    unsafe {
        run_with_preload(Program::Descriptor, environment, |environment| real::fexecve(file, arguments, environment))
    }
}

/// A forked child usually ends here, where no destructor runs.
#[unsafe(no_mangle)]
unsafe extern "C" fn _exit(status: c_int) {
    regions::finish_process();
    // SAFETY: this is the program's own call.
    unsafe { real::_exit(status) }
}

/// `execle` has the environment after the null that ends its arguments.
unsafe extern "C" fn exec_with_trailing_environment(path: *const c_char, arguments: Strings) -> c_int {
    // SAFETY: this is how libc defines it.
    unsafe { execve(path, arguments, arguments.add(iterate_strings(arguments).count() + 1).cast::<Strings>().read()) }
}

/// Exports a variadic function. With the return address out of the way, the five arguments in
/// registers and those on the stack make one array.
macro_rules! with_argument_list {
    ($($name:ident => $body:ident;)*) => {$(
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        unsafe extern "C" fn $name() {
            core::arch::naked_asm!(
                "pop rax", "push r9", "push r8", "push rcx", "push rdx", "push rsi", "mov rsi, rsp", "push rax",
                "call {}",
                "pop rcx", "add rsp, 40", "push rcx", "ret",
                sym $body,
            );
        }
    )*};
}

with_argument_list! {
    execl => execv;
    execlp => execvp;
    execle => exec_with_trailing_environment;
}

macro_rules! spawners {
    ($($name:ident: $kind:ident),*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            pid: *mut pid_t,
            program: *const c_char,
            actions: Pointer,
            attributes: Pointer,
            arguments: Strings,
            environment: Strings,
        ) -> c_int {
            // SAFETY: this is the program's own call.
            unsafe { run_with_preload(Program::$kind(program), environment, |environment| real::$name(pid, program, actions, attributes, arguments, environment)) }
        }
    )*};
}

spawners!(posix_spawn: Path, posix_spawnp: Name);

/// `system` and `popen` start a shell with the process's own environment, past the functions above.
fn remove_unusable_preload() {
    // SAFETY: `environ` is null or a null-terminated array of strings.
    let entry = unsafe { iterate_strings(environ) }
        .find_map(|variable| find_own_entry(get_variable_value(variable, c"LD_PRELOAD")?));
    if let Some((start, length)) = entry.map(|entry| (entry.as_ptr() as u64, entry.len()))
        && !may_preload()
    {
        // SAFETY: a string that has the agent's path was written at run time. The loader skips separators.
        unsafe { (start as *mut u8).write_bytes(b':', length) };
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn system(command: *const c_char) -> c_int {
    remove_unusable_preload();
    // SAFETY: this is the program's own call.
    unsafe { real::system(command) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn popen(command: *const c_char, mode: *const c_char) -> Pointer {
    remove_unusable_preload();
    // SAFETY: this is the program's own call.
    unsafe { real::popen(command, mode) }
}
