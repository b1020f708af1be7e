//! Formatted text in a buffer of fixed size, for code that cannot allocate.

use core::ffi::CStr;
use core::fmt::{self, Write};
use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::{Acquire, Relaxed};

use zerocopy::{FromZeros, Immutable};

/// A string that ends with a zero.
#[derive(Clone, Copy, FromZeros, Immutable)]
#[repr(transparent)]
pub struct FixedCString<const BYTES: usize>([u8; BYTES]);

impl<const BYTES: usize> FixedCString<BYTES> {
    /// `None` if it does not fit.
    pub fn new(bytes: &[u8]) -> Option<Self> {
        let mut text = [0; BYTES];
        text[..BYTES - 1].get_mut(..bytes.len())?.copy_from_slice(bytes);
        Some(Self(text))
    }

    pub fn as_c_str(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.0).unwrap_or_default()
    }
}

/// Always terminated. Text that does not fit is cut, with an error.
pub struct FixedText<const BYTES: usize> {
    bytes: [u8; BYTES],
    length: usize,
}

impl<const BYTES: usize> Default for FixedText<BYTES> {
    fn default() -> Self {
        Self { bytes: [0; BYTES], length: 0 }
    }
}

impl<const BYTES: usize> FixedText<BYTES> {
    pub fn as_c_str(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.bytes).unwrap_or_default()
    }
}

impl<const BYTES: usize> Write for FixedText<BYTES> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let length = text.len().min(BYTES - 1 - self.length);
        self.bytes[self.length..][..length].copy_from_slice(&text.as_bytes()[..length]);
        self.length += length;
        if length == text.len() { Ok(()) } else { Err(fmt::Error) }
    }
}

/// Text in shared memory, of which the first writer's is kept.
#[repr(C)]
pub struct SharedText([AtomicU8; 256]);

impl SharedText {
    pub fn write_once(&self, arguments: fmt::Arguments) {
        let mut text = FixedText::<256>::default();
        let _ = text.write_fmt(arguments);
        if self.0[0].compare_exchange(0, text.bytes[0], Acquire, Relaxed).is_ok() {
            self.0.iter().zip(text.bytes).for_each(|(shared, byte)| shared.store(byte, Relaxed));
        }
    }

    pub fn read_text(&self) -> alloc::string::String {
        let bytes = self.0.iter().map(|byte| byte.load(Relaxed)).take_while(|&byte| byte != 0);
        alloc::string::String::from_utf8_lossy(&bytes.collect::<alloc::vec::Vec<_>>()).into_owned()
    }
}
