//! The panic handler. A check of the workspace gets its handler from `std`.

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    struct StandardError;
    impl core::fmt::Write for StandardError {
        fn write_str(&mut self, text: &str) -> core::fmt::Result {
            // SAFETY: `write` only reads the string.
            unsafe { libc::write(2, text.as_ptr().cast(), text.len()) };
            Ok(())
        }
    }
    let _ = core::fmt::write(&mut StandardError, format_args!("stridescope: bug in libstridescope.a: {info}\n"));
    // SAFETY: `abort` has no preconditions.
    unsafe { libc::abort() }
}

// The prebuilt `alloc` library names these two, though nothing here ever starts to unwind. They stay
// local, or they would replace those of a C++ or Rust program.
core::arch::global_asm!(".text", "rust_eh_personality:", "_Unwind_Resume:", "ud2");
