//! The binary profile, which extends gprof's `gmon.out`. A 20-byte header is followed by tagged records.
//!
//! ```text
//! 0 histogram    | low, high: u64 | bins, rate: i32 | unit: char[15] | letter | u16 for each bin
//! 1 call arc     | caller, callee: u64 | count: u32
//! 2 blocks       | n: i32 | n x (pc: u64, count: u64)
//! 3 statistic    | n: u32 | REGION:NAME: char[64] | n x (pc: u64, count: u32)
//! 4 libraries    | size, n: u32 | n x (load address: u64, length: u16, path)
//! ```

use std::ffi::OsStr;
use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use stridescope_profile::diagnostic::ImportDiagnostic;

use super::{Count, FaultFile, Statistic, WHOLE_PROGRAM};
use crate::input::{Input, InputError};
use crate::text::decode_lossy;

const MAX_ENTRIES: u64 = 1 << 26;

/// x86-64 user addresses are below this.
const MAX_ADDRESS: u64 = 1 << 57;

pub fn has_signature(start: &[u8]) -> bool {
    start.starts_with(b"gmon")
}

struct Reader<'a> {
    input: &'a mut Input,
    /// What is being read, for an error message.
    record: &'static str,
}

impl Reader<'_> {
    fn create_truncation_error(&mut self) -> InputError {
        let input_error = self.input.create_error(format!("it is truncated inside {}", self.record));
        self.input.get_read_error().unwrap_or(input_error)
    }

    fn read_bytes(&mut self, count: usize) -> Result<Vec<u8>, InputError> {
        let bytes =
            self.input.peek(count).get(..count).map(<[u8]>::to_vec).ok_or_else(|| self.create_truncation_error())?;
        self.input.consume(count);
        Ok(bytes)
    }

    fn read_integer(&mut self, bytes: usize) -> Result<u64, InputError> {
        Ok(self.read_bytes(bytes)?.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    fn read_entry_count(&mut self) -> Result<u64, InputError> {
        let field_start = self.input.create_error("");
        let count = self.read_integer(4)?;
        if count <= MAX_ENTRIES {
            Ok(count)
        } else {
            Err(InputError {
                cause: format!("{count} entries in {} are past the limit of {MAX_ENTRIES}", self.record),
                ..field_start
            })
        }
    }
}

fn trim_at_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default()
}

pub fn read_profile(input: &mut Input, path: &Path, file: &mut FaultFile) -> Result<(), InputError> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let process =
        name.rsplit_once('_').and_then(|(_, rest)| rest.split('.').next()?.parse().ok()).unwrap_or_else(|| {
            file.diagnostics.push(ImportDiagnostic::UnknownProcessNumber { path: path.display().to_string() });
            0
        });
    let reader = &mut Reader { input, record: "its header" };
    match reader.read_bytes(20)?[4..8] {
        [1, 0, 0, 0] => {}
        [0, 0, 0, 1] => {
            return Err(InputError { offset: 4, ..reader.input.create_error("it is from a big-endian machine") });
        }
        _ => return Err(InputError { offset: 4, ..reader.input.create_error("its version is not 1") }),
    }
    while let Some(&tag) = reader.input.peek(1).first() {
        let records = ["a histogram", "a call arc", "a list of blocks", "a statistic", "a list of libraries"];
        reader.record = records
            .get(usize::from(tag))
            .ok_or_else(|| reader.input.create_error(format!("{tag} is an unknown record tag")))?;
        reader.input.consume(1);
        match tag {
            0 => read_histogram(reader, &mut file.gprof_text)?,
            1 => drop(reader.read_bytes(20)?),
            2 => {
                for _ in 0..reader.read_entry_count()? {
                    let _ =
                        writeln!(file.gprof_text, "{:#010x} : {}", reader.read_integer(8)?, reader.read_integer(8)?);
                }
            }
            3 => read_statistic(reader, process, file)?,
            _ => {
                reader.read_integer(4)?;
                for _ in 0..reader.read_entry_count()? {
                    let address = reader.read_integer(8)?;
                    let length = reader.read_integer(2)?;
                    let name = reader.read_bytes(length as usize)?;
                    file.libraries.extend(
                        Some(trim_at_nul(&name))
                            .filter(|name| !name.is_empty())
                            .map(|name| (address, OsStr::from_bytes(name).into())),
                    );
                }
            }
        }
    }
    reader.input.check_end()
}

fn read_histogram(reader: &mut Reader, text: &mut String) -> Result<(), InputError> {
    let low = reader.read_integer(8)?;
    let high = reader.read_integer(8)?;
    let bins = reader.read_entry_count()?;
    let rate = reader.read_integer(4)? as i32;
    let [unit, letter] = [reader.read_bytes(15)?, reader.read_bytes(1)?]
        .map(|bytes| decode_lossy(trim_at_nul(&bytes)).escape_debug().to_string());
    let _ = writeln!(
        text,
        "Bins:\nRange: {low:#010x}:{high:#010x}\nBincount: {bins}\nFrequency: {rate}\nName: {unit}\nAbbrev: {letter}"
    );
    (0..2 * bins as usize)
        .step_by(1 << 16)
        .try_for_each(|skipped_bytes| reader.read_bytes((2 * bins as usize - skipped_bytes).min(1 << 16)).map(drop))
}

fn read_statistic(reader: &mut Reader, process: u32, file: &mut FaultFile) -> Result<(), InputError> {
    let mut remaining_count = reader.read_entry_count()? as usize;
    let name = decode_lossy(trim_at_nul(&reader.read_bytes(64)?));
    if has_narrow_addresses(reader.input, remaining_count) {
        return Err(reader.input.create_error(
            "it has 32-bit addresses, and only 64-bit profiles can be read; word sizes cannot be mixed",
        ));
    }
    let (region, name) = name.rsplit_once(':').unwrap_or(("", &name));
    let region =
        Some(region.to_owned()).filter(|region| !region.is_empty() && !region.eq_ignore_ascii_case(WHOLE_PROGRAM));
    let mut counts = Vec::with_capacity(remaining_count.min(1 << 16));
    let result = loop {
        let (entries, _) = reader.input.peek(if remaining_count > 0 { 12 } else { 0 }).as_chunks::<12>();
        let entries = entries.iter().take(remaining_count).map(|&[a, b, c, d, e, f, g, h, count @ ..]| {
            (u64::from_le_bytes([a, b, c, d, e, f, g, h]), u32::from_le_bytes(count))
        });
        let previous_length = counts.len();
        let available = entries.len();
        counts.extend(
            entries
                .take_while(|&(pc, _)| pc < MAX_ADDRESS)
                .map(|(pc, count)| Count { pc: file.intern_pc(pc), count: count.into() }),
        );
        let read_count = counts.len() - previous_length;
        reader.input.consume(12 * read_count);
        remaining_count -= read_count;
        match () {
            () if remaining_count == 0 => break Ok(()),
            () if read_count < available => {
                break Err(reader
                    .input
                    .create_error("this is not a 64-bit address: the file is corrupt, or mixes word sizes"));
            }
            () if read_count == 0 => break Err(reader.create_truncation_error()),
            () => {}
        }
    };
    file.statistics.push(Statistic { region, name: name.to_owned(), process, counts });
    result
}

/// Whether a record would end where 8-byte entries do, and not where 12-byte ones do.
fn has_narrow_addresses(input: &mut Input, entries: usize) -> bool {
    let bytes = input.peek(12 * entries + 6);
    let ends_at =
        |end: usize| matches!(bytes.get(end..), Some([] | [3, _, _, _, 0, b' '..=b'~', ..] | [4, _, _, _, 0, ..]));
    // Each would also start with a whole address, where every third word of 64-bit entries is a small count.
    entries > 1
        && 12 * entries + 6 <= crate::input::MAX_PEEK_BYTES
        && ends_at(8 * entries)
        && bytes.get(12 * entries).is_none_or(|&tag| tag > 4)
        && bytes.len() != 12 * entries
        && bytes[..8 * entries].as_chunks::<8>().0.iter().all(|entry| entry[2..4] != [0, 0])
}
