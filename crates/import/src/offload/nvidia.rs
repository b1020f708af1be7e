//! `NV_ACC_NOTIFY` and the present table, from NVIDIA's compilers.

use rustc_hash::FxHashMap;
use stridescope_analysis::offload::{CopyEvent, Label, Shape, Site, Span, Subject, get_synthetic_address};
use stridescope_profile::{Direction, OffloadApi};

use super::event::{Addresses, LogEvent};
use super::launch_shape::parse_extent_product;
use super::process::{LogState, Process};
use super::sites::create_location;
use super::{LineStatus, Rank};
use crate::text::{find_between, parse_decimal, parse_hex, split_fields, split_leading_decimal, split_once};

pub const MARKERS: &[&str] = &[
    "upload CUDA data",
    "download CUDA data",
    "launch CUDA kernel",
    "create CUDA data",
    "delete CUDA data",
    "Enter enter data construct",
    "Enter exit data construct",
    "Enter update construct",
    "Enter data construct",
    "Enter compute region",
    "Present table dump for device",
    "host:0x",
    "FATAL ERROR: ",
    "Accelerator Fatal Error",
];

/// `delete` gives sizes as the pool rounds them.
const POOL_BYTES: u64 = 512;
const MAX_UNNAMED: usize = 64;

#[derive(Default)]
pub struct State {
    /// `create` has no name, so it waits for an upload of its size.
    unnamed: Vec<(Subject, u64)>,
    /// It has no address either. Each line and size has its own synthetic ones, which are reused once free.
    free: FxHashMap<(Site, u64), Vec<u64>>,
    live: FxHashMap<(u32, u64), Vec<(Site, Span)>>,
    address_count: u32,
    /// Each variable's latest size, by label.
    sizes: FxHashMap<Label, u64>,
    /// The device whose present table is being listed.
    dumped_device: Option<u32>,
}

pub fn parse_message(rank: &mut Rank, log_state: &mut LogState, text: &[u8], before: &[u8]) -> LineStatus {
    let state = &mut rank.nvidia;
    let process = &mut rank.process;
    match text[0] {
        b'P' => {
            state.dumped_device =
                find_between(text, "[", b']').and_then(parse_decimal::<u32>).map(|number| number.saturating_sub(1));
            state.dumped_device.map(drop).into()
        }
        b'h' if split_once(text, " presentcount:").is_some() => {
            state.parse_table_entry(process, log_state, text).into()
        }
        b'h' => super::pgi::transcribe_mirror_line(rank, log_state, text, before),
        b'F' if !["device", "clause"].iter().all(|word| split_once(text, word).is_some()) => LineStatus::Unrelated,
        b'F' | b'A' => {
            log_state.record_error(text);
            LineStatus::Parsed
        }
        _ => state.parse_notification(process, log_state, text).into(),
    }
}

impl State {
    fn parse_notification(&mut self, process: &mut Process, log_state: &mut LogState, text: &[u8]) -> Option<()> {
        let (head, rest) = split_once(text, "file=")?;
        let (location_text, rest) = split_once(rest, " device=")?;
        let site = log_state.sites.intern_text(location_text, || {
            let (file, rest) = split_once(location_text, " function=")?;
            let (function, line) = split_once(rest, " line=")?;
            Some(create_location(file, function, parse_decimal(line)?))
        })?;
        let (device, rest) = split_leading_decimal(rest)?;
        let subject = Subject { device, site, label: Label::default() };
        let parse_size = || find_between(head, "bytes=", b' ').and_then(parse_decimal::<u64>);
        match &text[..2] {
            b"up" => return self.parse_copy(process, log_state, subject, Direction::ToDevice, rest),
            b"cr" => self.unnamed.push((subject, parse_size()?)),
            _ => self.flush(process, log_state),
        }
        match &text[..2] {
            b"do" => self.parse_copy(process, log_state, subject, Direction::ToHost, rest)?,
            b"la" => parse_launch(process, log_state, subject, rest)?,
            b"de" => {
                if let Some((site, span)) =
                    self.live.get_mut(&(device, parse_size()?.div_ceil(POOL_BYTES))).and_then(Vec::pop)
                {
                    self.free.entry((site, span.bytes)).or_default().push(span.start);
                    // It is known only by its size, so the transcript would name the wrong variable.
                    process.model.unmap_range(device, span.start, None);
                }
            }
            b"En" => log_state.begin_region(site, head.starts_with(b"Enter compute")),
            _ if self.unnamed.len() > MAX_UNNAMED => self.flush(process, log_state),
            _ => {}
        }
        Some(())
    }

    fn parse_copy(
        &mut self,
        process: &mut Process,
        log_state: &mut LogState,
        mut subject: Subject,
        direction: Direction,
        text: &[u8],
    ) -> Option<()> {
        let mut name = &[][..];
        let mut bytes = None;
        for (key, value) in split_fields(text, b'=') {
            match key {
                b"variable" => name = value,
                b"bytes" => bytes = Some(parse_decimal(value)?),
                _ => {}
            }
        }
        subject.label = log_state.intern_label(name);
        // The size ends the line, so a truncated one would look complete.
        if self.sizes.insert(subject.label, bytes?) != bytes && log_state.may_be_truncated {
            return None;
        }
        if let Some(index) = self.unnamed.iter().rposition(|&(_, size)| Some(size) == bytes) {
            let (created, bytes) = self.unnamed.remove(index);
            self.add_mapping(process, log_state, Subject { label: subject.label, ..created }, bytes);
        }
        let is_metadata =
            matches!(name, b"descriptor" | b".attach." | b".detach.") || split_once(name, "$sd").is_some();
        process.add_copy(
            log_state,
            CopyEvent { is_metadata, bytes, ..CopyEvent::new(subject, direction) },
            Addresses::default(),
        );
        Some(())
    }

    fn add_mapping(&mut self, process: &mut Process, log_state: &mut LogState, subject: Subject, bytes: u64) {
        let start = self.free.get_mut(&(subject.site, bytes)).and_then(Vec::pop).unwrap_or_else(|| {
            self.address_count = self.address_count.wrapping_add(2);
            get_synthetic_address(self.address_count + 1)
        });
        self.live
            .entry((subject.device, bytes.div_ceil(POOL_BYTES)))
            .or_default()
            .push((subject.site, Span { start, bytes }));
        process.add_mapping(log_state, subject, Span { start, bytes }, Addresses::default());
    }

    pub fn flush(&mut self, process: &mut Process, log_state: &mut LogState) {
        while let Some((subject, bytes)) = self.unnamed.pop() {
            self.add_mapping(process, log_state, subject, bytes);
        }
    }

    /// `host:0x4000 device:0x7f00200 size:100 presentcount:0+1 line:22 name:p->buf[:p->n]`.
    fn parse_table_entry(&mut self, process: &mut Process, log_state: &mut LogState, text: &[u8]) -> Option<()> {
        let (rest, name) = split_once(text, " name:")?;
        let find_value = |key| find_between(rest, key, b' ');
        let start = parse_hex(find_value("host:")?)?;
        let device = parse_hex(find_value("device:")?);
        let span = Span { start, bytes: parse_decimal(find_value("size:")?)? };
        let line = find_value("line:").and_then(parse_decimal).unwrap_or(0);
        let site = log_state.sites.labels.intern_location(create_location(b"", b"", line));
        let subject = Subject { device: self.dumped_device.unwrap_or(0), site, label: log_state.intern_label(name) };
        let addresses = Addresses { host: Some(start), device };
        // A table is a snapshot, so a second one lists the same mappings again.
        match process.model.find_mapping(subject.device, start).filter(|entry| entry.span == span) {
            Some(entry) => {
                log_state.emit_event(|| LogEvent::Found { variable: entry.variable, name: subject.label, addresses })
            }
            None => process.add_mapping(log_state, subject, span, addresses),
        }
        Some(())
    }
}

fn parse_launch(process: &mut Process, log_state: &mut LogState, mut subject: Subject, text: &[u8]) -> Option<()> {
    let mut shape = Shape::default();
    let mut is_terminated = !log_state.may_be_truncated;
    for (key, value) in split_fields(text, b'=') {
        match key {
            b"kernelname" => subject.label = log_state.intern_label(value),
            b"grid" => shape.grid = Some(parse_extent_product(value)?),
            b"block" => shape.block = Some(parse_extent_product(value)?),
            b"num_teams" => process.api = Some(OffloadApi::OpenMp),
            b"num_gangs" => process.api = Some(OffloadApi::OpenAcc),
            b"shmem" => is_terminated = true,
            _ => {}
        }
    }
    shape.block?;
    // The block's size can be truncated too.
    shape.block = shape.block.filter(|_| is_terminated);
    process.add_launch(log_state, subject, shape);
    Some(())
}
