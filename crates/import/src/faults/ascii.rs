//! The ASCII profile. Other text may surround these records, or be on separate lines.
//!
//! ```text
//! IP:<pc> P:<process> wr:<writes> f:<fetches> w:<waits>
//! PTRACE PROC:<process> T:<letter> P:<page> IP:<pc>
//! ```

use std::path::Path;

use rustc_hash::FxHashMap;
use stridescope_profile::diagnostic::ImportDiagnostic;

use super::{Count, FaultFile, KNOWN_STATISTICS, Statistic, TraceRun};
use crate::input::{Input, InputError, LongLines};
use crate::text::{parse_decimal, parse_hex, quote_excerpt, split_once};

enum Record {
    Counts { pc: u64, process: u32, counts: [u64; 3] },
    Trace { pc: u64, process: u32, kind: char, page: u64 },
}

/// The values of these keys, in this order. Case and the kind of separator do not matter.
fn parse_fields<'a, const N: usize>(line: &'a [u8], keys: [&str; N]) -> Option<[&'a [u8]; N]> {
    let first = line
        .windows(keys[0].len() + 1)
        .position(|word| word.ends_with(b":") && word[..keys[0].len()].eq_ignore_ascii_case(keys[0].as_bytes()))?;
    let mut words = line[first..]
        .split(|byte| !byte.is_ascii_alphanumeric() && !b":_-.".contains(byte))
        .filter(|word| !word.is_empty());
    let mut values = [&line[..0]; N];
    for (value, key) in values.iter_mut().zip(keys) {
        *value = split_once(words.next()?, ":").filter(|(found, _)| found.eq_ignore_ascii_case(key.as_bytes()))?.1;
    }
    Some(values)
}

fn parse_record(line: &[u8]) -> Option<Record> {
    if let Some([pc, process, writes, fetches, waits]) = parse_fields(line, ["IP", "P", "wr", "f", "w"]) {
        return Some(Record::Counts {
            pc: parse_hex(pc)?,
            process: parse_decimal(process)?,
            counts: [parse_decimal(writes)?, parse_decimal(fetches)?, parse_decimal(waits)?],
        });
    }
    let [process, &[kind], page, pc] = parse_fields(line, ["PROC", "T", "P", "IP"])? else { return None };
    Some(Record::Trace {
        pc: parse_hex(pc)?,
        process: parse_decimal(process)?,
        kind: kind.into(),
        page: parse_decimal(page)?,
    })
}

pub fn is_signature_line(line: &[u8]) -> bool {
    parse_record(line).is_some()
}

pub fn read_profile(input: &mut Input, path: &Path, file: &mut FaultFile) -> Result<(), InputError> {
    let mut first_statistics = FxHashMap::default();
    let mut number = 0;
    let mut skipped = None;
    let result = input.for_each_line(LongLines::Reject, |line| {
        number += 1;
        match parse_record(line.text) {
            Some(Record::Counts { pc, process, counts }) => {
                let first = *first_statistics.entry(process).or_insert_with(|| {
                    file.statistics.extend(KNOWN_STATISTICS.map(|(name, _)| Statistic {
                        region: None,
                        name: name.to_owned(),
                        process,
                        counts: Vec::new(),
                    }));
                    file.statistics.len() - KNOWN_STATISTICS.len()
                });
                let pc = file.intern_pc(pc);
                file.statistics[first..]
                    .iter_mut()
                    .zip(counts)
                    .for_each(|(statistic, count)| statistic.counts.push(Count { pc, count }));
            }
            Some(Record::Trace { pc, process, kind, page }) => {
                let pc = file.intern_pc(pc);
                match file.trace.last_mut().filter(|run| {
                    (run.process, run.kind, run.pc) == (process, kind, pc) && run.last_page.abs_diff(page) <= 1
                }) {
                    Some(run) => {
                        run.pages = [run.pages[0].min(page), run.pages[1].max(page)];
                        run.last_page = page;
                    }
                    None => file.trace.push(TraceRun { process, kind, pc, pages: [page; 2], last_page: page }),
                }
            }
            None if line.text.is_empty() => {}
            None if !line.is_terminated && [&b"IP"[..], b"PT"].iter().any(|start| line.text.starts_with(start)) => {
                return Err(format!("it is truncated in the middle of {}", quote_excerpt(line.text)));
            }
            None => skipped.get_or_insert_with(|| (0, number, quote_excerpt(line.text))).0 += 1,
        }
        Ok(())
    });
    file.diagnostics.extend(skipped.map(|(count, first_line, excerpt)| ImportDiagnostic::MalformedFaultRecords {
        path: path.display().to_string(),
        count,
        first_line,
        excerpt,
    }));
    result
}
