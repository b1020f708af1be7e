//! `PREFIX.json`, `PREFIX.txt`, a `.sbin` file for each pattern, and their description.

use std::fmt::Write as _;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use stridescope_profile::{Op, Profile, TraceCounts};

use super::sink::Candidate;
use super::spool::Spool;
use super::{append_suffix, map_write_error};
use crate::{Error, ImportResult};

const SEPARATOR_LINE: &str = "***************************************************************************************";

/// The description shows this many indices from each end.
const SHOWN_INDEX_COUNT: usize = 50;

pub fn write_patterns(
    result: &ImportResult,
    patterns: &[Candidate],
    spool: &Spool,
    prefix: &Path,
    out: &mut dyn Write,
) -> Result<(), Error> {
    let mut text = format_counts(&result.profile);
    if patterns.is_empty() && result.profile.traces.iter().all(|trace| trace.repeats.is_none()) {
        text += "No traces match criteria, skipping pattern generation\n";
    } else {
        let json = append_suffix(prefix, ".json");
        let table = append_suffix(prefix, ".txt");
        let (written, descriptions) = std::thread::scope(|scope| {
            let written = scope.spawn(|| write_json(&json, patterns, spool, result.is_partial()));
            let descriptions: Result<Vec<_>, _> =
                patterns.iter().map(|pattern| write_indices(pattern, spool, prefix)).collect();
            (written.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), descriptions)
        });
        written.map_err(map_write_error(&json))?;
        text.extend(descriptions?);
        std::fs::write(&table, format_table(patterns, result.is_partial())).map_err(map_write_error(&table))?;
    }
    if result.is_partial() {
        text += "PARTIAL RESULT: the trace is truncated or corrupt\n";
    }
    // The files are the result, so a closed pipe is not an error.
    let _ = out.write_all(text.as_bytes());
    Ok(())
}

fn format_counts(profile: &Profile) -> String {
    let sum_counts = |count: fn(&TraceCounts) -> u64| profile.traces.iter().map(count).sum::<u64>();
    let records = sum_counts(|trace| trace.records);
    let instructions = sum_counts(|trace| trace.instructions.unwrap_or(trace.records));
    let accesses = sum_counts(|trace| trace.loads + trace.stores);
    format!(
        "Lines Read: {records}\n\n RESULTS \nDRTRACE STATS\nDRTRACE LINES: {records:23}\nOPCODES: {instructions:29}\nLOAD/STORES: {accesses:25}\n\n"
    )
}

impl Candidate {
    fn get_kernel_name(&self) -> &'static str {
        if self.key.op == Op::Load { "Gather" } else { "Scatter" }
    }

    /// Its location in `addr2line`'s format. The table is not quoted, so it must stay one field and must not start a formula.
    fn format_source_line(&self) -> String {
        let file =
            self.location.file.as_deref().unwrap_or("??").replace(|char: char| char.is_control() || char == ',', "?");
        let guard = if file.trim_start().starts_with(['=', '+', '-', '@', '"']) { "./" } else { "" };
        format!("{guard}{file}:{}", self.location.line.unwrap_or(0))
    }

    fn get_indices_path(&self, prefix: &Path) -> PathBuf {
        append_suffix(
            prefix,
            &format!(".{}.{:03}.{:02}B.sbin", self.get_kernel_name()[..1].to_lowercase(), self.rank, self.key.bytes),
        )
    }

    fn read_indices(&self, spool: &Spool, consume: &mut dyn FnMut(&[u64]) -> io::Result<()>) -> io::Result<()> {
        self.sequences.iter().try_for_each(|sequence| spool.read_sequence(sequence, self.min_index, consume))
    }
}

fn format_table(patterns: &[Candidate], is_partial: bool) -> String {
    let mut text = "#iaddr, sourceline, type size bytes, g/s, nindices, final percentage of g/s\n".to_owned();
    for pattern @ Candidate { key, count, percent, .. } in patterns {
        let _ = writeln!(
            text,
            "{:#x},{},{},{},{count},{percent:6.3}",
            key.pc,
            pattern.format_source_line(),
            key.bytes,
            &pattern.get_kernel_name()[..1]
        );
    }
    text + if is_partial { "#partial: the trace is truncated or corrupt\n" } else { "" }
}

fn write_json(path: &Path, patterns: &[Candidate], spool: &Spool, is_partial: bool) -> io::Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    let mut text = Vec::new();
    let mut digits = itoa::Buffer::new();
    file.write_all(b"[ ")?;
    for (number, pattern) in patterns.iter().enumerate() {
        write!(
            file,
            "{} {{\"kernel\":\"{}\", \"pattern\":[",
            if number == 0 { "" } else { ",\n" },
            pattern.get_kernel_name()
        )?;
        let mut skipped = 1;
        pattern.read_indices(spool, &mut |indices| {
            text.clear();
            for &index in indices {
                text.push(b',');
                text.extend_from_slice(digits.format(index).as_bytes());
            }
            file.write_all(text.get(std::mem::take(&mut skipped)..).unwrap_or_default())
        })?;
        write!(file, "], \"count\":1{}}}", if is_partial { ", \"partial\":true" } else { "" })?;
    }
    file.write_all(b" ]")?;
    file.flush()
}

/// Writes a pattern's `.sbin` file, and returns its description.
fn write_indices(pattern: &Candidate, spool: &Spool, prefix: &Path) -> Result<String, Error> {
    let path = pattern.get_indices_path(prefix);
    let mut first = Vec::new();
    let mut last = Vec::new();
    let mut bytes = Vec::new();
    let mut file = File::create(&path).map_err(map_write_error(&path))?;
    let mut write_block = |indices: &[u64]| {
        let (head, tail) = indices.split_at(indices.len().min(SHOWN_INDEX_COUNT - first.len()));
        first.extend_from_slice(head);
        last.extend_from_slice(&tail[tail.len().saturating_sub(SHOWN_INDEX_COUNT)..]);
        last.drain(..last.len().saturating_sub(SHOWN_INDEX_COUNT));
        bytes.clear();
        bytes.extend(indices.iter().map(|index| index.to_le_bytes()));
        file.write_all(bytes.as_flattened())
    };
    pattern.read_indices(spool, &mut write_block).map_err(map_write_error(&path))?;

    let format_indices = |indices: &[u64]| -> String {
        indices
            .chunks(10)
            .flat_map(|line| line.iter().map(|index| format!("{index:10} ")).chain(["\n".to_owned()]))
            .collect()
    };
    let Candidate { key, percent, count, .. } = pattern;
    let kernel = pattern.get_kernel_name().to_uppercase();
    let [far_back, back, forward, far_forward] = pattern.distances.totals;
    Ok(format!(
        "{}{SEPARATOR_LINE}\n{}\n{}IADDR    -- {:#x}\nSRCLINE   -- {}\n{kernel} % -- {percent:6.3}% ( 512-bit chunks)\nDTYPE      -- {} bytes\n\
         NINDICES   -- {count}\nINDICES:\n{}{}{}\nDIST HISTOGRAM --\n( -inf,  -513]: {far_back}\n[ -512,     0): {back}\n\
         [    0,   512]: {forward}\n[  513,   inf): {far_forward}\n{SEPARATOR_LINE}\n\n",
        if pattern.rank == 0 { format!("{SEPARATOR_LINE}\n{kernel}S\n") } else { String::new() },
        path.to_string_lossy().replace(char::is_control, "?"),
        &kernel[..1],
        key.pc,
        pattern.format_source_line(),
        key.bytes,
        format_indices(&first),
        if *count > 2 * SHOWN_INDEX_COUNT as u64 { "...\n" } else { "" },
        format_indices(&last),
    ))
}
