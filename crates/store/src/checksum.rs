//! The checksum of a table: the CRC-32 of its values in row order. It does not depend on pages, indices or views.
//!
//! A value is SQLite's type code in one byte, then 8 little-endian bytes: the integer, the bits of the real, or the
//! length of the text or blob, whose bytes follow. Null has only the type code.

use rusqlite::types::ValueRef;

/// CRC-32 is fast only on long inputs.
const BUFFER_BYTES: usize = 16 << 10;

#[derive(Default)]
pub struct Checksum {
    hasher: crc32fast::Hasher,
    buffer: Vec<u8>,
}

impl Checksum {
    #[inline]
    pub fn add_value(&mut self, value: ValueRef) {
        let (type_code, word, bytes): (u8, u64, &[u8]) = match value {
            ValueRef::Integer(integer) => (1, integer as u64, &[]),
            ValueRef::Real(real) => (2, real.to_bits(), &[]),
            ValueRef::Text(text) => (3, text.len() as u64, text),
            ValueRef::Blob(blob) => (4, blob.len() as u64, blob),
            ValueRef::Null => return self.buffer.push(5),
        };
        self.buffer.push(type_code);
        self.buffer.extend_from_slice(&word.to_le_bytes());
        if !bytes.is_empty() {
            self.buffer.extend_from_slice(bytes);
        }
        if self.buffer.len() >= BUFFER_BYTES {
            self.hasher.update(&self.buffer);
            self.buffer.clear();
        }
    }

    pub fn finish(mut self) -> u32 {
        self.hasher.update(&self.buffer);
        self.hasher.finalize()
    }
}
