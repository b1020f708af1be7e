//! libgomp's parallel regions and barriers. It has no tool interface, so each region's function is replaced by a
//! wrapper, which then runs on every thread of the team.

use core::ffi::c_uint;

use super::ompt::set_next_region_wrapped;
use super::real::Pointer;
use super::runtime_function::{RuntimeFunction, runtime_function};
use crate::epoch::{EpochToken, TeamMember};
use crate::regions::{self, Inheritance};
use crate::unwind::{ForkLink, ForkPoints, capture_registers};

type Body = unsafe extern "C" fn(Pointer);

#[repr(C)]
struct Region {
    /// `GOMP_parallel_reductions` reads the first word of the region's data.
    first_word: Pointer,
    body: Body,
    data: Pointer,
    token: EpochToken,
    inheritance: Inheritance,
    opener: usize,
    fork_link: ForkLink,
}

unsafe extern "C" fn run_body(region: Pointer) {
    // SAFETY: the opener keeps the region on its stack until the whole team has returned.
    let region = unsafe { &*region.cast::<Region>() };
    set_next_region_wrapped(false);
    let member = TeamMember::get_current();
    let is_helper = member.is_some_and(|member| member.get_id() != region.opener);
    let fork_points = ForkPoints::get_current().filter(|_| is_helper);
    fork_points.inspect(|points| points.begin_work(region.fork_link));
    if let Some(member) = member {
        if is_helper {
            member.push_level();
        }
        regions::begin_parallel(region.body as usize as u64, region.inheritance, is_helper);
        member.join_region(region.token);
    }
    // SAFETY: this is the call that the program asked for.
    unsafe { (region.body)(region.data) };
    fork_points.inspect(|points| points.end_work());
    if let Some(member) = member {
        regions::end_parallel();
        member.enter_barrier();
        if is_helper {
            member.pop_level(false);
        }
    }
}

/// Calls `start` with the function and data to give the runtime.
fn run_in_region<R>(body: Body, data: Pointer, first_word: Pointer, start: impl FnOnce(Body, Pointer) -> R) -> R {
    let Some(member) = TeamMember::get_current() else { return start(body, data) };
    let inheritance = regions::open_parallel(body as usize as u64);
    let token = member.open_region(body as usize as u64);
    let fork_points = ForkPoints::get_current();
    let registers = capture_registers();
    let fork_link = fork_points.map_or_default(|points| points.open_region(Some(registers)));
    let mut region = Region { first_word, body, data, token, inheritance, opener: member.get_id(), fork_link };
    member.push_level();
    set_next_region_wrapped(true);
    let result = start(run_body, (&raw mut region).cast());
    fork_points.inspect(|points| points.close_region());
    member.pop_level(true);
    result
}

/// Functions that start a region. The first two arguments are its function and data, and the rest are words.
macro_rules! regions {
    ($([$($name:ident)*] $rest:tt)*) => {$($(regions!(@one $name $rest);)*)*};
    (@one $name:ident ($($argument:ident),*)) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(body: Body, data: Pointer, $($argument: usize),*) {
            // SAFETY: the symbol has this signature, and this is the program's own call.
            unsafe {
                let real: unsafe extern "C" fn(Body, Pointer, $($argument: usize),*) =
                    core::mem::transmute(runtime_function!($name).resolve_or_abort(body as usize as u64));
                run_in_region(body, data, core::ptr::null_mut(), |body, data| real(body, data, $($argument),*))
            }
        }
    };
}

regions! {
    [GOMP_parallel] (threads, flags)
    [GOMP_parallel_sections] (threads, count, flags)
    [
        GOMP_parallel_loop_static GOMP_parallel_loop_dynamic GOMP_parallel_loop_guided
        GOMP_parallel_loop_nonmonotonic_dynamic GOMP_parallel_loop_nonmonotonic_guided
    ] (threads, start, end, step, chunk, flags)
    [
        GOMP_parallel_loop_runtime GOMP_parallel_loop_nonmonotonic_runtime GOMP_parallel_loop_maybe_nonmonotonic_runtime
    ] (threads, start, end, step, flags)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn GOMP_parallel_reductions(body: Body, data: Pointer, threads: c_uint, flags: c_uint) -> c_uint {
    // SAFETY: the symbol has this signature, and this is the program's own call, whose data starts with a pointer.
    unsafe {
        let real: unsafe extern "C" fn(Body, Pointer, c_uint, c_uint) -> c_uint =
            core::mem::transmute(runtime_function!(GOMP_parallel_reductions).resolve_or_abort(body as usize as u64));
        run_in_region(body, data, data.cast::<Pointer>().read(), |body, data| real(body, data, threads, flags))
    }
}

/// Functions that wait for the team. They take nothing, and some return a flag.
macro_rules! barriers {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        unsafe extern "C" fn $name() {
            extern "C" fn body(return_address: u64) -> usize {
                wait_at_barrier(runtime_function!($name), return_address)
            }
            core::arch::naked_asm!(".cfi_startproc", "mov rdi, [rsp]", "jmp {}", ".cfi_endproc", sym body);
        }
    )*};
}

barriers!(GOMP_barrier GOMP_barrier_cancel GOMP_loop_end GOMP_loop_end_cancel GOMP_sections_end GOMP_sections_end_cancel);

fn wait_at_barrier(entry: &'static RuntimeFunction, return_address: u64) -> usize {
    let member = TeamMember::get_current().filter(|member| member.get_region() != 0);
    // After a tail call the return address is not in the program.
    let real = entry.resolve_or_abort(member.map_or(return_address, TeamMember::get_region));
    let epoch = member.map(TeamMember::enter_barrier);
    // SAFETY: the symbol takes no arguments, and this is the program's own call.
    let result = unsafe { core::mem::transmute::<Pointer, unsafe extern "C" fn() -> usize>(real)() };
    member.zip(epoch).into_iter().for_each(|(member, epoch)| member.leave_barrier(epoch));
    result
}
