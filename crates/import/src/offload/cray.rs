//! `CRAY_ACC_DEBUG`. Level 1 gives each batch's bytes, level 2 its items, and level 3 their addresses.

use rustc_hash::FxHashMap;
use stridescope_analysis::offload::{CopyEvent, Label, Shape, Site, Span, Subject, get_synthetic_address};
use stridescope_profile::{Direction, OffloadApi};

use super::event::Addresses;
use super::launch_shape::parse_extent_product;
use super::process::{LogState, Process, synthesize_address};
use super::{LineStatus, Rank};
use crate::text::{find_between, parse_decimal, parse_hex, split_last, split_leading_decimal, split_once};

pub const MARKERS: &[&str] = &["ACC: ", "CRAY_ACC_ERROR"];

#[derive(Default)]
pub struct State {
    device: u32,
    /// The batch's line, and the bytes of its items so far, to the device and to the host.
    site: Site,
    copied_bytes: [u64; 2],
    /// At level 3: the item and the kernel that are being described, and each mapping's host address.
    item: Label,
    kernel: Option<(Subject, Shape)>,
    host_addresses: FxHashMap<u64, u64>,
}

pub fn parse_message(rank: &mut Rank, log_state: &mut LogState, text: &[u8], _: &[u8]) -> LineStatus {
    let state = &mut rank.cray;
    let process = &mut rank.process;
    let Some(message) = text.strip_prefix(b"ACC: ").map(<[u8]>::trim_ascii_start) else {
        log_state.record_error(text);
        return LineStatus::Parsed;
    };
    let (word, rest) = split_once(message, " ").unwrap_or((message, b""));
    match word {
        b"Start" if rest.starts_with(b"transfer ") => state.begin_batch(process, log_state, rest).into(),
        b"Transfer" => {
            state.begin_batch(process, log_state, rest).and_then(|()| state.end_batch(process, log_state, rest)).into()
        }
        // Without the batch's items before it, its totals would count them again.
        b"End" if rest.starts_with(b"transfer") && log_state.line_count.is_some() => LineStatus::Parsed,
        b"End" if rest.starts_with(b"transfer") => state.end_batch(process, log_state, rest).into(),
        b"Execute" | b"Start" if let Some(rest) = rest.strip_prefix(b"kernel ") => {
            state.kernel = state.parse_kernel(process, log_state, rest);
            let status = state.kernel.map(drop).into();
            if word == b"Execute" {
                state.flush_launch(process, log_state);
            }
            status
        }
        b"blocks:" | b"threads:" if let Some((_, shape)) = &mut state.kernel => {
            *if word == b"blocks:" { &mut shape.grid } else { &mut shape.block } =
                parse_extent_product(rest.trim_ascii());
            if word == b"threads:" {
                state.flush_launch(process, log_state);
            }
            LineStatus::Parsed
        }
        b"End" if rest == b"kernel" => {
            state.flush_launch(process, log_state);
            LineStatus::Parsed
        }
        b"Get" if let Some((device, _)) = rest.strip_prefix(b"Device ").and_then(split_leading_decimal) => {
            state.device = device;
            LineStatus::Parsed
        }
        b"Simple" | b"Strided" | b"Shaped" if rest.starts_with(b"transfer of") => {
            state.item = parse_item(message).map(|(_, name, _)| log_state.intern_label(name)).unwrap_or_default();
            LineStatus::Parsed
        }
        b"internal" | b"interal" if rest.starts_with(b"copy ") => {
            state.parse_addressed_copy(process, log_state, rest).into()
        }
        b"add" if rest.starts_with(b"to present table") => state.add_entry(process, log_state, rest).into(),
        b"remove" if let Some(address) = find_between(rest, "acc ", b' ').and_then(parse_hex) => {
            state
                .host_addresses
                .remove(&address)
                .into_iter()
                .for_each(|start| process.remove_mapping(log_state, state.device, start));
            LineStatus::Parsed
        }
        b"attach" | b"detach" if rest.starts_with(b"pointer ") && !rest.ends_with(b"bytes)") => {
            state.item = log_state.intern_label(b".attach.");
            LineStatus::Parsed
        }
        b"allocate" | b"allocate," | b"copy" | b"free" | b"free," | b"present" | b"present," | b"release" | b"no"
        | b"attach" | b"update" => match parse_item(message) {
            Some(item) => state.apply_actions(process, log_state, item),
            None if [&b"to acc"[..], b"to host", b"copy to"].iter().any(|action| rest.starts_with(action)) => {
                LineStatus::Malformed
            }
            None => LineStatus::Unrelated,
        },
        b"Wait" if split_once(rest, "from ").is_some() => LineStatus::Parsed,
        _ => LineStatus::Unrelated,
    }
}

/// The three parts of `allocate, copy to acc 'x(:)' (819200 bytes)`. The runtime's own item is `<internal>`.
fn parse_item(text: &[u8]) -> Option<(&[u8], &[u8], u64)> {
    let (rest, bytes) = split_last(text.strip_suffix(b" bytes)")?, b'(')?;
    let index = memchr::memchr2(b'\'', b'<', rest)?;
    let name = rest[index..].trim_ascii_end();
    let unquoted = name.strip_prefix(b"'").and_then(|name| name.strip_suffix(b"'"));
    Some((&rest[..index], unquoted.unwrap_or(name), parse_decimal(bytes)?))
}

impl State {
    fn create_subject(&self, label: Label) -> Subject {
        Subject { device: self.device, site: self.site, label }
    }

    fn begin_batch(&mut self, process: &mut Process, log_state: &mut LogState, text: &[u8]) -> Option<()> {
        self.flush_launch(process, log_state);
        self.site = log_state.sites.intern_file_and_line(split_once(text, " from ")?.1)?;
        self.copied_bytes = [0; 2];
        log_state.begin_region(self.site, false);
        Some(())
    }

    /// The batch's totals are authoritative, so the bytes that its items do not account for become an unnamed copy.
    fn end_batch(&mut self, process: &mut Process, log_state: &mut LogState, text: &[u8]) -> Option<()> {
        let (to_device, rest) = split_leading_decimal::<u64>(split_once(text, "(to acc")?.1)?;
        let (to_host, _) = split_leading_decimal::<u64>(rest.strip_prefix(b" bytes, to host")?)
            .filter(|(_, rest)| rest.starts_with(b" bytes"))?;
        let copied_bytes = std::mem::take(&mut self.copied_bytes);
        let start = Some(get_synthetic_address(2 * self.site.0 + 1));
        for (direction, total, copied_bytes) in
            [(Direction::ToDevice, to_device, copied_bytes[0]), (Direction::ToHost, to_host, copied_bytes[1])]
        {
            if total > copied_bytes {
                let copy = CopyEvent {
                    start,
                    count: None,
                    bytes: Some(total - copied_bytes),
                    ..CopyEvent::new(self.create_subject(Label::default()), direction)
                };
                process.add_copy(log_state, copy, Addresses::default());
            }
        }
        Some(())
    }

    fn add_copy(
        &mut self,
        process: &mut Process,
        log_state: &mut LogState,
        label: Label,
        direction: Direction,
        bytes: u64,
        addresses: Addresses,
    ) {
        let copied_bytes = &mut self.copied_bytes[usize::from(direction == Direction::ToHost)];
        *copied_bytes = copied_bytes.saturating_add(bytes);
        let name = log_state.sites.labels.get_name(label);
        let is_metadata = name.is_some_and(|name| name.starts_with(['<', '.']) || name.ends_with("(dope vector)"));
        process.add_copy(
            log_state,
            CopyEvent { is_metadata, bytes: Some(bytes), ..CopyEvent::new(self.create_subject(label), direction) },
            addresses,
        );
    }

    fn apply_actions(
        &mut self,
        process: &mut Process,
        log_state: &mut LogState,
        (actions, name, bytes): (&[u8], &[u8], u64),
    ) -> LineStatus {
        let label = log_state.intern_label(name);
        let start = synthesize_address(label).filter(|_| !name.starts_with(b"<"));
        for action in actions.split(|&byte| byte == b',').map(<[u8]>::trim_ascii) {
            match (action, start) {
                (b"copy to acc", _) => {
                    self.add_copy(process, log_state, label, Direction::ToDevice, bytes, Addresses::default())
                }
                (b"copy to host", _) => {
                    self.add_copy(process, log_state, label, Direction::ToHost, bytes, Addresses::default())
                }
                (b"allocate" | b"allocate reusable", Some(start)) => {
                    process.add_mapping(
                        log_state,
                        self.create_subject(label),
                        Span { start, bytes },
                        Addresses::default(),
                    );
                }
                (b"free", Some(start)) => process.remove_mapping(log_state, self.device, start),
                _ => process.has_unified_memory |= action.ends_with(b"unified memory"),
            }
        }
        LineStatus::Parsed
    }

    /// `copy host to acc (host 7fff6f82b250 to acc 14d2d2200000) size = 819200`.
    fn parse_addressed_copy(&mut self, process: &mut Process, log_state: &mut LogState, text: &[u8]) -> Option<()> {
        let (route, rest) = split_once(text, " (")?;
        let (endpoints, bytes) = split_once(rest, ") size = ").filter(|_| !log_state.may_be_truncated)?;
        let parse_address = |endpoint| find_between(endpoints, endpoint, b' ').and_then(parse_hex);
        let direction = match route {
            b"copy host to acc" => Direction::ToDevice,
            b"copy acc to host" => Direction::ToHost,
            _ => Direction::DeviceToDevice,
        };
        self.add_copy(
            process,
            log_state,
            self.item,
            direction,
            parse_decimal(bytes)?,
            Addresses { host: parse_address("host "), device: parse_address("acc ") },
        );
        Some(())
    }

    /// `to present table index 0: host 7ffecc9bf500 to 7ffecca87500, acc 15364e400000`.
    fn add_entry(&mut self, process: &mut Process, log_state: &mut LogState, text: &[u8]) -> Option<()> {
        let (range, device) = split_once(split_once(text, "host ")?.1, ", acc ")?;
        let (start, end) = split_once(range, " to ")?;
        let start = parse_hex(start)?;
        let device = parse_hex(device)?;
        let span = Span { start, bytes: parse_hex(end)?.checked_sub(start)? };
        self.host_addresses.insert(device, start);
        process.add_mapping(
            log_state,
            self.create_subject(self.item),
            span,
            Addresses { host: Some(start), device: Some(device) },
        );
        Some(())
    }

    /// `axpy_$ck_L35_1 blocks:400 threads:256 async(auto) from axpy.F90:35`.
    fn parse_kernel(
        &mut self,
        process: &mut Process,
        log_state: &mut LogState,
        text: &[u8],
    ) -> Option<(Subject, Shape)> {
        self.flush_launch(process, log_state);
        let (text, location) = split_once(text, " from ")?;
        let (name, rest) = split_once(text, " ").unwrap_or((text, b""));
        let site = log_state.sites.intern_file_and_line(location)?;
        log_state.sites.labels.set_missing_function(site, || match split_once(name, "_$ck_") {
            Some((function, _)) => Some(crate::text::decode_lossy(function).into()),
            None => super::sites::parse_kernel_location(name)?.function,
        });
        if name.starts_with(b"__omp_offloading") {
            process.api = Some(OffloadApi::OpenMp);
        }
        let parse_size = |key| find_between(rest, key, b' ').and_then(parse_extent_product);
        let shape = Shape { grid: parse_size("blocks:"), block: parse_size("threads:"), trip_count: None };
        Some((Subject { device: self.device, site, label: log_state.intern_label(name) }, shape))
    }

    pub fn flush_launch(&mut self, process: &mut Process, log_state: &mut LogState) {
        if let Some((subject, shape)) = self.kernel.take() {
            log_state.begin_region(subject.site, true);
            process.add_launch(log_state, subject, shape);
        }
    }
}
