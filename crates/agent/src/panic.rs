//! The panic handler. A check of the workspace gets its handler from `std`.

use stridescope_protocol::session::ErrorFlag;

use crate::{Process, allocator, recovery};

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    // It returns only if the panic has no recovery point.
    handle_panic(info);
    struct StandardError;
    impl core::fmt::Write for StandardError {
        fn write_str(&mut self, text: &str) -> core::fmt::Result {
            // SAFETY: `write` only reads the string.
            unsafe { libc::write(2, text.as_ptr().cast(), text.len()) };
            Ok(())
        }
    }
    let _ = core::fmt::write(&mut StandardError, format_args!("stridescope: bug in the agent: {info}\n"));
    // SAFETY: `abort` has no preconditions.
    unsafe { libc::abort() }
}

/// Stops recording in this process, and leaves the cause for the collector.
fn handle_panic(info: &core::panic::PanicInfo) {
    if !recovery::set_failed()
        && let Some(collector) = Process::get_inherited().map(|process| process.collector)
    {
        if allocator::is_out_of_memory() {
            collector.report_error(ErrorFlag::OutOfMemory);
        } else {
            collector.session.panic_message.write_once(format_args!("{info}"));
            collector.report_error(ErrorFlag::Panic);
        }
    }
    recovery::abandon_work();
}

// The prebuilt `alloc` library names these two, though nothing here ever starts to unwind.
core::arch::global_asm!(".globl rust_eh_personality, _Unwind_Resume", ".hidden rust_eh_personality, _Unwind_Resume");
core::arch::global_asm!(".text", "rust_eh_personality:", "_Unwind_Resume:", "ud2");
