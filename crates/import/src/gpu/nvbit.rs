//! The `.nvbit` traces of gs_patterns' tracer.
//!
//! ```text
//! header     | maps: u64 | map entries: u64 | warps: u64 |
//! map entry  | map: char[24] | id: u16 | value: char[94] |
//! warp       | launch: u64 | block x, y, z | warp | opcode | short opcode | is load | is store
//!            | bytes | line: all i32 | pc: u64 | addresses: u64[32] |
//! ```

use std::sync::Arc;

use rustc_hash::FxHashMap;
use stridescope_analysis::warps::{Space, WARP_LANES};
use stridescope_profile::diagnostic::ImportDiagnostic;
use stridescope_profile::{Location, Name, Op};

use super::{GpuTrace, Site, opcode, validate_lane_bytes};
use crate::input::{Input, InputError};
use crate::observer::{AccessKey, Observer};
use crate::text::decode_lossy;

pub const HEADER_BYTES: usize = 24;
pub const ENTRY_BYTES: usize = 120;
pub const WARP_BYTES: usize = 312;

pub const MAPS: [&str; 3] = ["ID_TO_OPCODE", "ID_TO_OPCODE_SHORT", "ID_TO_LINE"];

/// An id has 16 bits.
const MAX_ENTRIES: u64 = 4 << 16;

fn read_word(bytes: &[u8], index: usize) -> u64 {
    bytes.as_chunks().0.get(index).map_or(0, |&word| u64::from_le_bytes(word))
}

pub fn has_signature(start: &[u8]) -> bool {
    start.len() >= HEADER_BYTES
        && read_word(start, 0) == 3
        && (read_word(start, 1) == 0 || start[HEADER_BYTES..].iter().zip(b"ID_TO_").all(|(a, b)| a == b))
}

/// The tracer never sets a field's last byte.
fn decode_field(field: &[u8]) -> String {
    decode_lossy(field[..field.len() - 1].split(|&byte| byte == 0).next().unwrap_or_default())
}

/// The pc; the opcode, size and line; and whether the addresses are small.
type SiteKey = (u64, [i32; 3], bool);

#[derive(Default)]
struct Reader {
    maps: [FxHashMap<i32, Name>; 3],
    /// `None` for an instruction that neither loads nor stores.
    sites: FxHashMap<SiteKey, Option<(u32, Space)>>,
    unknown_warp_count: u64,
}

pub fn read_trace(input: &mut Input, trace: &mut GpuTrace<impl Observer>) -> Result<(), InputError> {
    let header = &input.peek(HEADER_BYTES)[..HEADER_BYTES];
    let entry_count = read_word(header, 1);
    let warp_count = read_word(header, 2);
    trace.observer.on_nvbit_record(header);
    if entry_count > MAX_ENTRIES {
        return Err(InputError {
            offset: 8,
            ..input.create_error(format!("{entry_count} map entries are past the limit of {MAX_ENTRIES}"))
        });
    }
    input.consume(HEADER_BYTES);
    let mut reader = Reader::default();
    for _ in 0..entry_count {
        let Some(entry) = input.peek(ENTRY_BYTES).get(..ENTRY_BYTES) else {
            return input.check_end().and(Err(input.create_error("it is truncated inside its maps")));
        };
        let map = decode_field(&entry[..24]);
        let id = u16::from_le_bytes([entry[24], entry[25]]);
        let value = decode_field(&entry[26..]);
        trace.observer.on_nvbit_record(entry);
        trace.observer.on_map_entry(&map, id, &value);
        match MAPS.iter().position(|&known| known == map) {
            Some(index) => drop(reader.maps[index].insert(id.into(), value.into())),
            None if trace.diagnostics.is_empty() => {
                trace.diagnostics.push(ImportDiagnostic::UnknownNvbitMap { name: map.to_string() })
            }
            None => {}
        }
        input.consume(ENTRY_BYTES);
    }
    let result = input.for_each_record(|warp| reader.parse_warp(warp, trace));
    if reader.unknown_warp_count > 0 {
        trace.diagnostics.push(ImportDiagnostic::SkippedWarpRecords { count: reader.unknown_warp_count });
    }
    let progress = format!("{} of {warp_count} warps are present", trace.counts.records);
    match result {
        Err(input_error) => Err(InputError { cause: format!("{}; {progress}", input_error.cause), ..input_error }),
        Ok(()) if trace.counts.records < warp_count => Err(input.create_error(format!("it is truncated: {progress}"))),
        Ok(()) => Ok(()),
    }
}

impl Reader {
    fn parse_warp(&mut self, record: &[u8; WARP_BYTES], trace: &mut GpuTrace<impl Observer>) -> Result<(), String> {
        let read_field = |index: usize| i32::from_le_bytes(record.as_chunks().0[2 + index]);
        let [block_x, _, _, warp, opcode, short_opcode, is_load, is_store, bytes, line] =
            std::array::from_fn(read_field);
        let pc = read_word(record, 6);
        let mut addresses: [u64; WARP_LANES] = std::array::from_fn(|lane| read_word(record, 7 + lane));
        let size = if block_x == -1 { 0 } else { validate_lane_bytes(bytes.into())? };
        trace.counts.records += 1;
        trace.observer.on_nvbit_record(record);
        if block_x == -1 {
            return Ok(());
        }
        let last = addresses.iter().rposition(|&address| address != 0);
        let key = (pc, [opcode, bytes, line], addresses[last.unwrap_or(0)] >> 24 == 0 && last.is_some());
        if !self.sites.contains_key(&key) {
            let name = self.maps[0].get(&opcode).or(self.maps[1].get(&short_opcode)).cloned();
            let by_flags = (is_load != 0 || is_store != 0)
                .then_some((if is_store == 0 { Op::Load } else { Op::Store }, Space::Global));
            let effect =
                name.as_ref().and_then(|name| opcode::classify_opcode(name, addresses[last.unwrap_or(0)])).or(by_flags);
            let location = Arc::new(self.maps[2].get(&line).map(|text| parse_location(text)).unwrap_or_default());
            let add_site = |(op, space)| {
                trace
                    .add_site(Site { key: AccessKey { pc, op, bytes: size }, space, opcode: name, location })
                    .map(|site| (site, space))
            };
            self.sites.insert(key, effect.map(add_site).transpose()?);
        }
        let Some((site, space)) = self.sites[&key] else {
            self.unknown_warp_count += 1;
            return Ok(());
        };
        // There is no mask, and an inactive lane has address 0. In shared memory that is also the
        // first element, so there only trailing zeros count as inactive lanes.
        let mut active_count = last.map_or(WARP_LANES, |last| last + 1);
        if space != Space::Shared {
            active_count = 0;
            for lane in 0..WARP_LANES {
                addresses[active_count] = addresses[lane];
                active_count += usize::from(addresses[lane] != 0);
            }
        }
        trace.add_request(site, warp as u32, &addresses[..active_count]);
        Ok(())
    }
}

/// From `path:line`. A long path was truncated before its line number.
fn parse_location(text: &str) -> Location {
    let parts =
        text.rsplit_once(':').and_then(|(file, line)| Some((file, line.parse().ok()?))).filter(|_| text.len() < 93);
    let (file, line) = parts.map_or((text, None), |(file, line)| (file, Some(line).filter(|&line| line > 0)));
    Location { file: (!file.is_empty()).then(|| file.into()), line, ..Location::default() }
}
