//! DynamoRIO's drmemtrace records, which gs_patterns' Pin clients write too.
//!
//! ```text
//! | type: u16 | size: u16 | value: u64, or u32 from a 32-bit process |
//! ```

use std::path::Path;

use super::{CpuTrace, Kind, module_table};
use crate::input::{Input, InputError};
use crate::observer::Observer;

const LOAD: u16 = 0;
const STORE: u16 = 1;
const BUNDLE: u16 = 17;
const THREAD: u16 = 22;
const PROCESS: u16 = 24;
const HEADER: u16 = 25;
const FOOTER: u16 = 26;
const MARKER: u16 = 28;
const REPEAT: u16 = 29;
const MAYBE_REPEAT: u16 = 30;
const ENCODING: u16 = 47;

/// DynamoRIO's types end at 50. The rest of this range is reserved for new ones.
const MAX_TYPE: u16 = 63;
const MAX_INSTRUCTION_BYTES: u16 = 32;

const FILE_TYPE_MARKER: u16 = 9;
const FILTERED_BITS: u64 = 0x181;
const X86_64_BIT: u64 = 0x40;
const OTHER_ARCHITECTURE_BITS: u64 = 0x38;

fn decode_fields<const N: usize>(record: &[u8; N]) -> (u16, u16, u64) {
    let mut value = [0; 8];
    value[..N - 4].copy_from_slice(&record[4..]);
    (u16::from_le_bytes([record[0], record[1]]), u16::from_le_bytes([record[2], record[3]]), u64::from_le_bytes(value))
}

fn has_header(start: &[u8]) -> bool {
    matches!(start, [25, 0, 0, 0, _, 0, 0, 0, ..])
}

/// An excerpt of a trace has no header, and is detected by its record types.
pub fn has_signature(start: &[u8]) -> bool {
    let records = || start.as_chunks::<12>().0.iter().take(200).map(decode_fields);
    has_header(start)
        || records().all(|(kind, ..)| kind <= MAX_TYPE)
            && records().any(|(kind, size, _)| kind == 10 && (1..16).contains(&size))
}

pub fn read_trace(input: &mut Input, path: &Path, trace: &mut CpuTrace<impl Observer>) -> Result<(), InputError> {
    module_table::load_module_table(path, trace);
    let start = input.peek(12);
    let mut reader = Reader { has_code: false, encoding: Vec::new(), expects_footer: false };
    // After a 32-bit header comes the next record's type, where a 64-bit one has zeros.
    if has_header(start) && start.get(8).is_some_and(|&byte| byte != 0) {
        input.for_each_record::<8>(|record| reader.parse_record(decode_fields(record), 4, trace))?;
    } else {
        input.for_each_record::<12>(|record| reader.parse_record(decode_fields(record), 8, trace))?;
    }
    if reader.expects_footer {
        Err(input.create_error("it is truncated: the closing footer record is missing"))
    } else {
        Ok(())
    }
}

struct Reader {
    /// Whether the encodings are x86-64 code.
    has_code: bool,
    encoding: Vec<u8>,
    /// Whether a header has been read and its footer has not.
    expects_footer: bool,
}

impl Reader {
    #[inline(always)]
    fn parse_record(
        &mut self,
        (kind, size, value): (u16, u16, u64),
        value_bytes: u16,
        trace: &mut CpuTrace<impl Observer>,
    ) -> Result<(), String> {
        let result = match kind {
            LOAD | STORE => trace.push_event(if kind == LOAD { Kind::Load } else { Kind::Store }, value, size),
            10..=16 | 31 | 48 | 49 if size <= MAX_INSTRUCTION_BYTES && self.encoding.is_empty() => {
                trace.current.instructions += u64::from(size > 0);
                trace.push_instruction(value, size)
            }
            _ => self.parse_rare_record(kind, size, value, value_bytes, trace),
        };
        trace.current.records += u64::from(result.is_ok());
        result
    }

    #[inline(never)]
    fn parse_rare_record(
        &mut self,
        kind: u16,
        size: u16,
        value: u64,
        value_bytes: u16,
        trace: &mut CpuTrace<impl Observer>,
    ) -> Result<(), String> {
        let check_size = |record_name, limit| {
            if size <= limit {
                Ok(())
            } else {
                Err(format!("{record_name} of length {size} is past the limit of {limit}"))
            }
        };
        let thread = &mut trace.current;
        match kind {
            10..=16 | REPEAT | MAYBE_REPEAT | 31 | 48 | 49 => {
                check_size("an instruction", MAX_INSTRUCTION_BYTES)?;
                let is_repeat = kind == REPEAT || kind == MAYBE_REPEAT && value == thread.pc;
                *if is_repeat { &mut thread.repeats } else { &mut thread.instructions } += u64::from(size > 0);
                if self.has_code && self.encoding.len() == usize::from(size) {
                    trace.images.add_encoding(value, &self.encoding);
                }
                self.encoding.clear();
                trace.push_instruction(value, size)?;
            }
            BUNDLE => {
                check_size("a bundle", value_bytes)?;
                thread.instructions += u64::from(size);
                for length in value.to_le_bytes().into_iter().take(size.into()) {
                    trace.push_instruction(trace.current.next_pc, length.into())?;
                }
            }
            ENCODING => {
                check_size("an encoding", value_bytes)?;
                self.encoding.extend(&value.to_le_bytes()[..size.into()]);
                self.encoding.truncate(MAX_INSTRUCTION_BYTES.into());
            }
            2..=9 | 32..=46 => thread.prefetches += 1,
            THREAD => trace.switch_thread(value)?,
            PROCESS => thread.process = Some(value as u32),
            HEADER | FOOTER => self.expects_footer = kind == HEADER,
            MARKER if size == FILE_TYPE_MARKER => {
                trace.is_filtered |= value & FILTERED_BITS != 0;
                self.has_code = value & X86_64_BIT != 0;
                trace.images.is_x86 = (value & (X86_64_BIT | OTHER_ARCHITECTURE_BITS) != 0).then_some(self.has_code);
            }
            ..=MAX_TYPE => {}
            _ => return Err(format!("{kind} is not a record type")),
        }
        Ok(())
    }
}
