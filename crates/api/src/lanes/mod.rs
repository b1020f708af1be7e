//! `ISPCInstrument`: counts each call in a table of the calling thread's own.
//!
//! The build makes the entry points weak, so that a program with a callback of its own can still use regions.

mod lifecycle;
mod print;
mod table;
mod width;

use alloc::vec::Vec;
use core::arch::{asm, global_asm};
use core::cell::UnsafeCell;
use core::ffi::c_char;

use stridescope_protocol::counter_table::LaneSite;

use self::print::Totals;
use self::table::Table;
use self::width::Widths;

// Stable Rust has no thread-local variables without `std`, and no return addresses.
global_asm!(
    r#"
.section .tbss, "awT", @nobits
.balign 8
stridescope_lane_table: .zero 8
.text
.type stridescope_count_other, @function
stridescope_count_other:
    .cfi_startproc
    mov r8, [rsp]
    jmp {}
    .cfi_endproc
.size stridescope_count_other, . - stridescope_count_other
"#,
    sym count_other,
);

unsafe extern "C" {
    /// Calls [`count_other`] with its return address, which after a tail call is in the ISPC code.
    fn stridescope_count_other(file: *const c_char, note: *const c_char, line: u32, mask: u64);
}

/// What the threads share: every site, and the tables of threads that have ended.
struct Registry {
    sites: Vec<*mut LaneSite>,
    /// What was counted before this process was forked.
    inherited: Totals,
    widths: Widths,
    has_printed: bool,
    idle_tables: Vec<Table>,
    /// The key whose destructor tells that a thread has ended.
    exit_key: Option<libc::pthread_key_t>,
    /// The totals at the `fork` that is under way.
    at_fork: Totals,
}

struct Shared {
    mutex: UnsafeCell<libc::pthread_mutex_t>,
    registry: UnsafeCell<Registry>,
}

// SAFETY: the registry is only used with the mutex held.
unsafe impl Sync for Shared {}

static SHARED: Shared = Shared {
    mutex: UnsafeCell::new(libc::PTHREAD_MUTEX_INITIALIZER),
    registry: UnsafeCell::new(Registry {
        sites: Vec::new(),
        inherited: Totals::new(),
        widths: Widths::new(),
        has_printed: false,
        idle_tables: Vec::new(),
        exit_key: None,
        at_fork: Totals::new(),
    }),
};

fn with_registry<R>(work: impl FnOnce(&mut Registry) -> R) -> R {
    // SAFETY: the mutex makes this thread the only user.
    unsafe {
        libc::pthread_mutex_lock(SHARED.mutex.get());
        let result = work(&mut *SHARED.registry.get());
        libc::pthread_mutex_unlock(SHARED.mutex.get());
        result
    }
}

/// One call's arguments.
#[derive(Clone, Copy)]
struct Call {
    file: *const c_char,
    note: *const c_char,
    line: u32,
    mask: u64,
}

#[unsafe(no_mangle)]
#[target_feature(enable = "popcnt")]
unsafe extern "C" fn ISPCInstrument(file: *const c_char, note: *const c_char, line: u32, mask: u64) {
    // SAFETY: the table is null or this thread's alone, and the caller passes two strings.
    unsafe {
        if !get_own_table().as_mut().is_some_and(|table| table.count_if_first(Call { file, note, line, mask })) {
            core::hint::cold_path();
            stridescope_count_other(file, note, line, mask);
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ISPCPrintInstrument() {
    print::print_on_request();
}

/// ISPC's example declares it in C++.
#[unsafe(export_name = "_Z19ISPCPrintInstrumentv")]
extern "C" fn print_from_cpp() {
    print::print_on_request();
}

#[target_feature(enable = "popcnt")]
unsafe extern "C" fn count_other(file: *const c_char, note: *const c_char, line: u32, mask: u64, return_address: u64) {
    // SAFETY: the table is null or this thread's alone, and the caller passes two strings.
    unsafe {
        if !get_own_table().as_mut().is_some_and(|table| table.count_if_known(Call { file, note, line, mask })) {
            count_new(file, note, line, mask, return_address);
        }
    }
}

#[cold]
#[inline(never)]
unsafe extern "C" fn count_new(file: *const c_char, note: *const c_char, line: u32, mask: u64, return_address: u64) {
    // SAFETY: the table is this thread's alone, and the caller passes two strings.
    unsafe {
        let errno = *libc::__errno_location();
        if get_own_table().is_null() {
            set_own_table(lifecycle::take_table());
        }
        (*get_own_table()).count_new(Call { file, note, line, mask }, return_address);
        *libc::__errno_location() = errno;
    }
}

#[inline(always)]
fn get_own_table() -> *mut Table {
    let table;
    // SAFETY: this is the ABI's way to read an initial-exec variable.
    unsafe {
        asm!("mov {0}, [rip + stridescope_lane_table@GOTTPOFF]", "mov {0}, fs:[{0}]", out(reg) table, options(nostack, readonly, preserves_flags));
    }
    table
}

fn set_own_table(table: *mut Table) {
    // SAFETY: as in `get_own_table`.
    unsafe {
        asm!("mov {0}, [rip + stridescope_lane_table@GOTTPOFF]", "mov fs:[{0}], {1}", out(reg) _, in(reg) table, options(nostack, preserves_flags));
    }
}
