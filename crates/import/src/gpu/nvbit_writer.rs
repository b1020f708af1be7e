//! Writes a live run's warps in the format that [`super::nvbit`] reads.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::path::Path;

use rustc_hash::FxHashMap;
use stridescope_analysis::warps::TracedWarp;
use stridescope_profile::Op;
use tempfile::NamedTempFile;

use super::nvbit::{ENTRY_BYTES, MAPS, WARP_BYTES, has_signature};

/// The maps come first in the file but are known last, so the warps are buffered in a temporary file.
pub struct TraceWriter {
    output_file: NamedTempFile,
    warps: BufWriter<File>,
    warp_count: u64,
    maps: [FxHashMap<String, i32>; 3],
    /// The ids in each map, by kernel, instruction and operation.
    ids: FxHashMap<(u32, u64, Op, u16, usize), [i32; 3]>,
    write_error: Option<io::Error>,
}

impl TraceWriter {
    pub fn new(directory: &Path) -> io::Result<Self> {
        let output_file =
            tempfile::Builder::new().prefix(".trace-").make_in(directory, |path| File::create_new(path))?;
        let warps = BufWriter::with_capacity(1 << 20, tempfile::tempfile_in(directory)?);
        Ok(Self {
            output_file,
            warps,
            warp_count: 0,
            maps: Default::default(),
            ids: FxHashMap::default(),
            write_error: None,
        })
    }

    pub fn add_warp(&mut self, warp: &TracedWarp) {
        let key = (warp.kernel, warp.pc, warp.op, warp.bytes, warp.opcode.as_ptr() as usize);
        let [opcode, short_opcode, line] = *self.ids.entry(key).or_insert_with(|| {
            let line =
                warp.location.file.as_ref().zip(warp.location.line).map(|(file, line)| format_location(file, line));
            let mut texts =
                [Some(warp.opcode.to_owned()), warp.opcode.split('.').next().map(str::to_owned), line].into_iter();
            self.maps.each_mut().map(|map| {
                let next = u16::try_from(map.len()).ok();
                texts.next().flatten().zip(next).map_or(-1, |(text, next)| *map.entry(text).or_insert(next.into()))
            })
        });
        let [x, y, z] = warp.block.map(|index| index as i32);
        let is_store = i32::from(warp.op == Op::Store);
        let fields = [x, y, z, warp.warp as i32, opcode, short_opcode, 1 - is_store, is_store, warp.bytes.into(), line];
        let mut record = [0; WARP_BYTES];
        record[..8].copy_from_slice(&u64::from(warp.kernel).to_le_bytes());
        record[8..48].copy_from_slice(fields.map(i32::to_le_bytes).as_flattened());
        record[48..56].copy_from_slice(&warp.pc.to_le_bytes());
        record[56..].copy_from_slice(warp.addresses.map(u64::to_le_bytes).as_flattened());
        self.warp_count += 1;
        if self.write_error.is_none() {
            self.write_error = self.warps.write_all(&record).err();
        }
    }

    /// Returns the complete trace, for the caller to keep or to read.
    pub fn finish(self) -> io::Result<NamedTempFile> {
        self.write_error.map_or(Ok(()), Err)?;
        let mut out = BufWriter::new(self.output_file.as_file());
        let entries = self.maps.iter().map(|map| map.len() as u64).sum();
        out.write_all([MAPS.len() as u64, entries, self.warp_count].map(u64::to_le_bytes).as_flattened())?;
        for (name, map) in MAPS.iter().zip(&self.maps) {
            let mut texts: Vec<_> = map.iter().collect();
            texts.sort_by_key(|&(_, id)| id);
            for (text, &id) in texts {
                let mut entry = [0; ENTRY_BYTES];
                entry[..name.len()].copy_from_slice(name.as_bytes());
                entry[24..26].copy_from_slice(&(id as u16).to_le_bytes());
                entry[26..26 + text.len()].copy_from_slice(text.as_bytes());
                out.write_all(&entry)?;
            }
        }
        let mut warps = self.warps.into_inner()?;
        warps.rewind()?;
        io::copy(&mut warps, &mut out.into_inner()?)?;
        Ok(self.output_file)
    }
}

/// Whether it is an uncompressed trace, which a new one may replace.
pub fn is_warp_trace(path: &Path) -> bool {
    let mut start = Vec::new();
    path.is_file()
        && File::open(path).and_then(|file| file.take(64).read_to_end(&mut start)).is_ok()
        && has_signature(&start)
}

/// A path that is too long for its field is truncated at the start, to keep the line number.
fn format_location(file: &str, line: u32) -> String {
    const MAX_BYTES: usize = 92;
    let text = format!("{file}:{line}");
    text[text.ceil_char_boundary(text.len().saturating_sub(MAX_BYTES))..].to_owned()
}
