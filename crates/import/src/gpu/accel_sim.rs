//! Accel-Sim's text traces: a list of kernels, and a file for each launch.
//!
//! ```text
//! -kernel name = _Z4copyPfS_
//! #BEGIN_TB
//! warp = 0
//! insts = 1
//! [line] PC MASK count destinations... OPCODE count sources... width [mode addresses...]
//! #END_TB
//! ```

use std::sync::Arc;

use rustc_hash::FxHashMap;
use stridescope_analysis::warps::{Space, WARP_LANES};
use stridescope_profile::diagnostic::ImportDiagnostic;
use stridescope_profile::{Location, Name};

use super::{GpuTrace, Site, opcode, validate_lane_bytes};
use crate::input::{Input, InputError, LongLines};
use crate::observer::{AccessKey, Observer};
use crate::text::{decode_lossy, parse_decimal, parse_hex, quote_excerpt, split_once, split_words};

/// The size of the windows through which generic addresses reach shared and local memory.
const WINDOW_BYTES: u64 = 1 << 24;

pub fn is_signature_line(line: &[u8]) -> bool {
    split_once(line, "=").is_some_and(|(key, _)| key.trim_ascii().eq_ignore_ascii_case(b"-kernel name"))
}

/// The file that a line of `kernelslist.g` names.
pub fn parse_kernel_file_name(line: &[u8]) -> Option<String> {
    let line = decode_lossy(line.trim_ascii());
    (line.starts_with("kernel") && line.contains(".trace") && !line.contains([' ', '/'])).then_some(line)
}

#[derive(Default)]
struct Kernel {
    name: Option<Name>,
    version: u32,
    has_lines: bool,
    windows: Vec<(u64, Space)>,
    /// `None` in a trace that is not grouped by block, where each line names its warp.
    warp: Option<u32>,
    is_in_block: bool,
    has_blocks: bool,
    remaining_instructions: u64,
    sites: FxHashMap<(u64, Option<Space>), Option<u32>>,
    skipped_count: u64,
}

pub fn read_trace(input: &mut Input, trace: &mut GpuTrace<impl Observer>) -> Result<(), InputError> {
    let mut kernel = Kernel::default();
    let result = input.for_each_line(LongLines::Reject, |line| {
        let text = line.text.trim_ascii_start();
        match text.first() {
            None => Ok(()),
            Some(b'#') => kernel.parse_block_marker(text),
            Some(first) if first.is_ascii_hexdigit() && kernel.name.is_some() => {
                let result = if line.is_terminated { kernel.parse_instruction(text, trace) } else { None };
                result.unwrap_or_else(|| Err(format!("{} is not a complete instruction", quote_excerpt(text))))
            }
            Some(_) => kernel.parse_setting(text),
        }
    });
    trace.counts.instructions = Some(trace.counts.records);
    if kernel.skipped_count > 0 {
        trace.diagnostics.push(ImportDiagnostic::SkippedGpuInstructions { count: kernel.skipped_count });
    }
    result?;
    if kernel.is_in_block || trace.counts.records == 0 && !kernel.has_blocks {
        Err(input.create_error("it is truncated: #END_TB is missing"))
    } else {
        Ok(())
    }
}

impl Kernel {
    fn check_warp_is_complete(&self) -> Result<(), String> {
        if self.remaining_instructions == 0 {
            Ok(())
        } else {
            Err(format!("the warp lacks {} of its instructions", self.remaining_instructions))
        }
    }

    fn parse_block_marker(&mut self, text: &[u8]) -> Result<(), String> {
        if text.eq_ignore_ascii_case(b"#BEGIN_TB") || text.eq_ignore_ascii_case(b"#END_TB") {
            self.is_in_block = text.len() == "#BEGIN_TB".len();
            self.has_blocks = true;
            return self.check_warp_is_complete();
        }
        Ok(())
    }

    fn parse_setting(&mut self, text: &[u8]) -> Result<(), String> {
        let describe_malformed = || format!("{} is not a line of an Accel-Sim trace", quote_excerpt(text));
        let Some((key, value)) = split_once(text, "=")
            .map(|(key, value)| (decode_lossy(key.trim_ascii()).to_lowercase(), value.trim_ascii()))
        else {
            // Any text may precede the header.
            return if self.name.is_some() { Err(describe_malformed()) } else { Ok(()) };
        };
        match key.as_str() {
            "-kernel name" => {
                *self = Self {
                    name: Some(stridescope_symbols::demangle(&decode_lossy(value)).into()),
                    skipped_count: self.skipped_count,
                    ..Self::default()
                }
            }
            "-accelsim tracer version" => {
                self.version = parse_decimal(split_once(value, ".").map_or(value, |(major, _)| major))
                    .ok_or_else(describe_malformed)?
            }
            "-enable lineinfo" => self.has_lines = value != b"0",
            "-shmem base_addr" => {
                self.windows.extend(parse_hex(value).filter(|&base| base > 0).map(|base| (base, Space::Shared)))
            }
            "-local mem base_addr" => {
                self.windows.extend(parse_hex(value).filter(|&base| base > 0).map(|base| (base, Space::Local)))
            }
            "warp" => {
                self.warp = self
                    .check_warp_is_complete()
                    .map(|()| parse_decimal(value))?
                    .ok_or_else(describe_malformed)
                    .map(Some)?
            }
            "insts" => self.remaining_instructions = parse_decimal(value).ok_or_else(describe_malformed)?,
            _ => {}
        }
        Ok(())
    }

    /// `None` if the line is malformed.
    fn parse_instruction(&mut self, text: &[u8], trace: &mut GpuTrace<impl Observer>) -> Option<Result<(), String>> {
        let mut fields = split_words(text);
        let warp = self.warp.filter(|_| self.version >= 3).or_else(|| parse_decimal(fields.nth(3)?))?;
        let line =
            if self.has_lines { Some(parse_decimal::<u32>(fields.next()?)?).filter(|&line| line > 0) } else { None };
        let pc = parse_hex(fields.next()?)?;
        let mask = u32::try_from(parse_hex(fields.next()?)?).ok()?;
        let mut skip_registers = || parse_decimal::<u8>(fields.next()?).and_then(|count| fields.nth(count.into()));
        let name = skip_registers()?;
        let width = parse_decimal::<u32>(skip_registers()?)?;
        let mut addresses = [0; WARP_LANES];
        let addresses = &mut addresses[..mask.count_ones() as usize];
        let is_by_lane = width == 0 || mask == 0 || read_addresses(&mut fields, addresses)?;
        trace.counts.records += 1;
        self.remaining_instructions = self.remaining_instructions.saturating_sub(1);
        if width == 0 {
            return Some(Ok(()));
        }
        let address = addresses.last().copied().unwrap_or(0);
        let window =
            self.windows.iter().find(|(base, _)| address.wrapping_sub(*base) < WINDOW_BYTES).map(|&(_, space)| space);
        if !self.sites.contains_key(&(pc, window)) {
            let name = decode_lossy(name);
            let add_site = |(op, space)| {
                let location = Arc::new(Location { line, function: self.name.clone(), ..Location::default() });
                let key = AccessKey { pc, op, bytes: validate_lane_bytes(opcode::parse_lane_bytes(&name))? };
                trace.add_site(Site {
                    key,
                    space: window.unwrap_or(space),
                    opcode: Some(name.as_str().into()),
                    location,
                })
            };
            match opcode::classify_opcode(&name, address).map(add_site).transpose() {
                Ok(site) => self.sites.insert((pc, window), site),
                Err(cause) => return Some(Err(cause)),
            };
        }
        match self.sites[&(pc, window)].filter(|_| is_by_lane) {
            Some(site) => trace.add_request(site, warp, addresses),
            None => self.skipped_count += 1,
        }
        Some(Ok(()))
    }
}

/// Returns whether the mode was one that gives each lane an address.
fn read_addresses<'a>(fields: &mut impl Iterator<Item = &'a [u8]>, addresses: &mut [u64]) -> Option<bool> {
    const LIST: u8 = 0;
    const STRIDE: u8 = 1;
    const DELTAS: u8 = 2;
    let mode = parse_decimal(fields.next()?)?;
    if mode > DELTAS {
        return Some(false);
    }
    addresses[0] = parse_hex(fields.next()?)?;
    let stride = if mode == STRIDE { parse_decimal(fields.next()?)? } else { 0 };
    for lane in 1..addresses.len() {
        addresses[lane] = match mode {
            LIST => parse_hex(fields.next()?)?,
            STRIDE => addresses[lane - 1].wrapping_add_signed(stride),
            _ => addresses[lane - 1].wrapping_add_signed(parse_decimal(fields.next()?)?),
        };
    }
    Some(true)
}
