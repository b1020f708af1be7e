//! DynamoRIO's `modules.log`, which has each module's load address.
//!
//! ```text
//! Module Table: version 5, count 14
//! Columns: id, containing_id, start, end, entry, offset, preferred_base, (custom fields), path
//!   1,   0, 0x401000, 0x4ac000, 0x402460, 0000000000001000, 0x401000, v#1,0, binaries/app
//! ```
//!
//! After `v#1,N,` come N raw bytes, so the file cannot be read by lines.

use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use stridescope_profile::diagnostic::ImportDiagnostic;

use super::CpuTrace;
use super::images::ModuleRecord;
use crate::observer::Observer;
use crate::text::{parse_decimal, parse_hex, split_once};

const MAX_TABLE_BYTES: u64 = 64 << 20;

pub fn load_module_table(trace_path: &Path, trace: &mut CpuTrace<impl Observer>) {
    // A trace is in `DIR`, `DIR/trace` or `DIR/trace/window.N`.
    let directories = trace_path.ancestors().skip(1).scan(true, |is_inside, directory| {
        let name = directory.file_name().unwrap_or_default().to_string_lossy();
        std::mem::replace(is_inside, name == "trace" || name.starts_with("window.") || name.is_empty())
            .then_some(directory)
    });
    let mut paths = directories
        .flat_map(|directory| ["modules.log", "raw/modules.log", "aux/modules.log"].map(|name| directory.join(name)));
    let Some(path) = paths.find(|path| trace_path.is_file() && path.is_file()) else { return };
    let mut bytes = Vec::new();
    let read = std::fs::File::open(&path).and_then(|file| file.take(MAX_TABLE_BYTES).read_to_end(&mut bytes));
    match read.map_err(|error| error.to_string()).and_then(|_| parse_table(&bytes, path.parent().unwrap_or(&path))) {
        Ok(modules) => {
            modules.into_iter().enumerate().for_each(|(index, module)| trace.images.add_module(module, index == 0))
        }
        Err(reason) => {
            trace.diagnostics.push(ImportDiagnostic::TraceModuleUnreadable { path: path.display().to_string(), reason })
        }
    }
}

fn parse_table(bytes: &[u8], directory: &Path) -> Result<Vec<ModuleRecord>, String> {
    let header = split_once(bytes, "Columns:").and_then(|(_, rest)| split_once(rest, "\n"));
    let (columns, mut rest) = header.ok_or("it has no line of columns")?;
    let columns: Vec<_> = columns.split(|&byte| byte == b',').map(<[u8]>::trim_ascii).collect();
    let mut modules = Vec::<(u64, ModuleRecord)>::new();
    while !rest.trim_ascii().is_empty() {
        let offset = bytes.len() - rest.len();
        let (id, module) = parse_row(&mut rest, &columns, directory)
            .ok_or_else(|| format!("the row at byte {offset} is malformed"))?;
        match modules.last_mut().filter(|(first, _)| *first == id) {
            Some((_, first)) => first.end = first.end.max(module.end),
            None => modules.push((id, module)),
        }
    }
    Ok(modules.into_iter().map(|(_, module)| module).collect())
}

/// One segment, and the number of its module's first row.
fn parse_row(rest: &mut &[u8], columns: &[&[u8]], directory: &Path) -> Option<(u64, ModuleRecord)> {
    let mut id = None;
    let mut start = None;
    let mut end = None;
    let mut preferred_base = 0;
    for &column in columns.iter().take_while(|&&column| column != b"path" && !column.starts_with(b"(")) {
        let value = take_field(rest)?;
        match column {
            b"id" | b"containing_id" => id = parse_decimal(value),
            b"start" | b"base" => start = parse_hex(value),
            b"end" => end = parse_hex(value),
            b"preferred_base" => preferred_base = parse_hex(value)?,
            _ => {}
        }
    }
    if rest.trim_ascii_start().starts_with(b"v#") {
        take_field(rest)?;
        let raw_bytes: usize = parse_decimal(take_field(rest)?)?;
        *rest = rest.get(raw_bytes..)?;
    }
    let (name, after) = split_once(rest, "\n").unwrap_or((rest, b""));
    let name = Path::new(OsStr::from_bytes(name.trim_ascii()));
    let path =
        if name.exists() || name.to_string_lossy().starts_with('[') { name.to_owned() } else { directory.join(name) };
    *rest = after;
    let start: u64 = start?;
    Some((id?, ModuleRecord { path, bias: None, start, preferred_base, end: end? }))
}

fn take_field<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (value, remainder) = split_once(rest, ",")?;
    *rest = remainder;
    Some(value.trim_ascii())
}
