//! Every index of every instruction, kept on disk, as the top ones are not known until the end.
//!
//! ```text
//! segment | offset and length of the sequence's previous segment: u64, u64 | (stride, count) ... |
//! ```

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;

const LINK_BYTES: usize = 16;

/// One list of numbers: its last segment on disk, and the runs that are still buffered.
#[derive(Default)]
pub struct Sequence {
    last_segment: [u64; 2],
    pub buffer: Vec<u8>,
}

impl Sequence {
    /// Appends `count` numbers, each `stride` from the one before. The first is relative to 0.
    #[inline]
    pub fn push_run(&mut self, stride: i64, count: u64) {
        for mut value in [(stride << 1 ^ stride >> 63) as u64, count] {
            while value >= 0x80 {
                self.buffer.push(value as u8 | 0x80);
                value >>= 7;
            }
            self.buffer.push(value as u8);
        }
    }
}

pub struct Spool {
    file: BufWriter<File>,
    length: u64,
}

impl Spool {
    pub fn new(file: File) -> Self {
        Self { file: BufWriter::with_capacity(1 << 18, file), length: 0 }
    }

    pub fn flush_sequence(&mut self, sequence: &mut Sequence) -> io::Result<()> {
        if sequence.buffer.is_empty() {
            return Ok(());
        }
        self.file.write_all(sequence.last_segment.map(u64::to_le_bytes).as_flattened())?;
        self.file.write_all(&sequence.buffer)?;
        sequence.last_segment = [self.length, (LINK_BYTES + sequence.buffer.len()) as u64];
        self.length += sequence.last_segment[1];
        sequence.buffer.clear();
        Ok(())
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }

    /// Passes a sequence's numbers, minus `min_index`, to `consume` in blocks.
    pub fn read_sequence(
        &self,
        sequence: &Sequence,
        min_index: u64,
        consume: &mut dyn FnMut(&[u64]) -> io::Result<()>,
    ) -> io::Result<()> {
        let file = self.file.get_ref();
        let mut segments = Vec::new();
        let mut segment = sequence.last_segment;
        while segment[1] > 0 {
            segments.push(segment);
            let mut link = [[0; 8]; 2];
            file.read_exact_at(link.as_flattened_mut(), segment[0])?;
            segment = link.map(u64::from_le_bytes);
        }
        let mut value = min_index.wrapping_neg();
        let mut block = Vec::new();
        let mut bytes = Vec::new();
        let mut decode_runs = |mut runs: &[u8]| {
            while !runs.is_empty() {
                let stride = read_varint(&mut runs);
                let count = read_varint(&mut runs);
                for _ in 0..count {
                    value = value.wrapping_add(stride >> 1 ^ (stride & 1).wrapping_neg());
                    block.push(value);
                    if block.len() == 1 << 14 {
                        consume(&block)?;
                        block.clear();
                    }
                }
            }
            io::Result::Ok(())
        };
        for [offset, length] in segments.into_iter().rev() {
            bytes.resize(length as usize, 0);
            file.read_exact_at(&mut bytes, offset)?;
            decode_runs(&bytes[LINK_BYTES..])?;
        }
        decode_runs(&sequence.buffer)?;
        consume(&block)
    }
}

#[inline]
fn read_varint(bytes: &mut &[u8]) -> u64 {
    let mut value = 0;
    let mut shift = 0;
    while let Some(&byte) = bytes.split_off_first() {
        value |= u64::from(byte & 0x7f).wrapping_shl(shift);
        shift += 7;
        if byte < 0x80 {
            break;
        }
    }
    value
}
