//! The log of `valgrind --tool=lackey --trace-mem=yes`.
//!
//! ```text
//! I  0401aba3,5        an instruction
//!  M 04032e58,8        its load, store or modification
//! ==1234== ...         valgrind's own lines
//! ```

use std::path::PathBuf;

use stridescope_profile::diagnostic::ImportDiagnostic;

use super::images::ModuleRecord;
use super::{CpuTrace, Kind};
use crate::input::{Input, InputError, Line, LongLines};
use crate::observer::Observer;
use crate::text::{decode_lossy, parse_decimal, parse_hex, quote_excerpt, split_once, split_words};

#[derive(Default)]
struct Log {
    /// The file whose load address comes next, with `-v -v`.
    module: Option<PathBuf>,
    module_count: usize,
    /// Whether valgrind's banner was seen, so that its closing lines must come too.
    has_banner: bool,
    has_footer: bool,
    instruction_count: Option<u64>,
    foreign_line_count: u64,
}

pub fn is_signature_line(line: &[u8]) -> bool {
    matches!(parse_record(line), Some((b'I', Some(_))))
}

/// The kind of a line that starts as a record does, and its address and size if it is one.
#[inline(always)]
fn parse_record(line: &[u8]) -> Option<(u8, Option<(u64, u16)>)> {
    let [kind, b' ' | b'\t', rest @ ..] = line.trim_ascii_start() else { return None };
    let kind = Some(kind.to_ascii_uppercase()).filter(|kind| b"ILSM".contains(kind))?;
    let fields = split_once(rest.trim_ascii_start(), ",");
    Some((kind, fields.and_then(|(address, size)| parse_hex(address).zip(parse_decimal(size.trim_ascii_start())))))
}

pub fn read_trace(input: &mut Input, trace: &mut CpuTrace<impl Observer>) -> Result<(), InputError> {
    let mut log = Log::default();
    input.for_each_line(LongLines::Reject, |line| match parse_record(line.text) {
        Some((kind, Some((address, size)))) => {
            trace.current.records += 1;
            log.has_footer = false;
            if kind == b'I' {
                trace.current.instructions += 1;
                return trace.push_instruction(address, size);
            }
            trace.push_event(if kind == b'S' { Kind::Store } else { Kind::Load }, address, size)?;
            if kind == b'M' { trace.push_event(Kind::Store, address, size) } else { Ok(()) }
        }
        _ => log.parse_other_line(&line, trace),
    })?;
    if log.has_banner && !log.has_footer {
        return Err(input.create_error("it is truncated: valgrind's closing lines are missing"));
    }
    if log.foreign_line_count > 0 {
        trace.diagnostics.push(ImportDiagnostic::ForeignLackeyLines { count: log.foreign_line_count });
    }
    if let Some(instruction_count) =
        log.instruction_count.filter(|&instruction_count| instruction_count != trace.current.instructions)
    {
        trace.diagnostics.push(ImportDiagnostic::InstructionCountMismatch {
            expected: instruction_count,
            actual: trace.current.instructions,
        });
    }
    Ok(())
}

impl Log {
    #[cold]
    fn parse_other_line(&mut self, line: &Line, trace: &mut CpuTrace<impl Observer>) -> Result<(), String> {
        let valgrind_line = ["==", "--"]
            .into_iter()
            .find_map(|delimiter| split_once(line.text.strip_prefix(delimiter.as_bytes())?, delimiter));
        let Some((pid, message)) = valgrind_line else {
            // The program may print "I have finished". It is unlikely to print an address there.
            let second_word = split_words(line.text).nth(1).unwrap_or_default();
            let is_record = parse_record(line.text).is_some()
                && second_word.iter().take(6).filter(|byte| byte.is_ascii_hexdigit()).count() == 6;
            return match () {
                () if !line.is_terminated && !self.has_footer && line.text.len() < 24 => {
                    Err("it is truncated in the middle of a line".to_owned())
                }
                () if is_record || line.text.contains(&0) => {
                    Err(format!("{} is not a lackey record", quote_excerpt(line.text)))
                }
                () => {
                    self.foreign_line_count += u64::from(!line.text.is_empty());
                    Ok(())
                }
            };
        };
        let message = message.trim_ascii();
        trace.current.process = trace.current.process.or(split_words(pid).last().and_then(parse_decimal));
        self.has_banner |= message.starts_with(b"Lackey,");
        self.has_footer = trace.current.records > 0;
        if let Some(command) = message.strip_prefix(b"Command: ").and_then(|command| split_words(command).next()) {
            trace.images.suggest_executable(decode_lossy(command).as_ref());
        } else if let Some(path) = message.strip_prefix(b"Reading syms from ") {
            self.module = Some(decode_lossy(path).into());
        } else if let Some(count) = message.strip_prefix(b"guest instrs:") {
            self.instruction_count = parse_decimal(decode_lossy(count).replace([',', ' '], "").as_bytes());
        } else if let Some((file_address, actual)) =
            message.strip_prefix(b"svma ").and_then(|rest| split_once(rest, ", avma "))
            && let Some((path, (file_address, actual))) =
                self.module.take().zip(parse_hex(file_address).zip(parse_hex(actual)))
        {
            trace.images.add_module(
                ModuleRecord {
                    path,
                    bias: Some(actual.wrapping_sub(file_address)),
                    start: 0,
                    preferred_base: 0,
                    end: 0,
                },
                self.module_count == 0,
            );
            self.module_count += 1;
        }
        Ok(())
    }
}
