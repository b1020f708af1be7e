//! `LIBOMPTARGET_INFO`, from LLVM and AMD. A copy belongs to the latest construct's header.

mod launch;

use rustc_hash::FxHashMap;
use stridescope_analysis::offload::{CopyEvent, Label, RecentMap, Site, Span, Subject};
use stridescope_profile::{Direction, OffloadApi};

use super::event::{Addresses, LogEvent};
use super::process::{LogState, Process};
use super::{LineStatus, Rank};
use crate::text::{parse_decimal, parse_hex, split_fields, split_last, split_leading_decimal, split_once};

/// A prefix and its message are written separately, so where processes share a file either can appear alone.
pub const MARKERS: &[&str] = &[
    " info: ",
    "Info: ",
    "Copying data from ",
    "Launching kernel __omp",
    "Entering OpenMP ",
    "Exiting OpenMP ",
    "Updating OpenMP ",
    "Updating data within the OpenMP",
    "Creating new map entry",
    "Removing map entry",
    "omptarget fatal error",
];

const MAX_ARGUMENTS: usize = 4096;

#[derive(Default)]
pub struct State {
    header: Option<Header>,
    /// The names and sizes of its clauses that no map entry has been seen for.
    arguments: Vec<(Label, u64)>,
    pending_argument_count: usize,
    logs_entries: bool,
    /// The names of ranges that were copied without an entry, such as a firstprivate array.
    unmapped_names: RecentMap<Span, Label>,
    /// Kernel headers, for a log without launch lines.
    headers: FxHashMap<Subject, u64>,
    pub logs_launch_lines: bool,
    has_gpu_shape: bool,
    has_host_shape: bool,
    is_interleaved: bool,
}

#[derive(Clone, Copy)]
struct Header {
    device: u32,
    site: Site,
    is_kernel: bool,
    is_exit: bool,
    awaits_launch: bool,
}

#[derive(Default)]
struct Fields<'a> {
    addresses: Addresses,
    bytes: Option<u64>,
    name: &'a [u8],
}

pub fn parse_message(rank: &mut Rank, log_state: &mut LogState, text: &[u8], before: &[u8]) -> LineStatus {
    let state = &mut rank.llvm;
    let process = &mut rank.process;
    let prefixed = text.strip_prefix(b" info: ").or_else(|| text.strip_prefix(b"Info: "));
    let message = prefixed.unwrap_or(text);
    let device = split_last(before, b' ')
        .filter(|(prefix, _)| prefix.ends_with(b"device"))
        .and_then(|(_, number)| parse_decimal(number));
    let has_prefix = device.is_some() && prefixed.is_some();
    let is_wrapped = message.ends_with(b",");
    let device = device.or(state.header.map(|header| header.device)).unwrap_or(0);
    let status = match message {
        [b'C', b'o', ..] if let Some(rest) = message.strip_prefix(b"Copying data from ") => {
            if is_wrapped {
                LineStatus::Wrapped
            } else {
                state.parse_copy(process, log_state, device, rest).into()
            }
        }
        [b'C', ..] if let Some(rest) = message.strip_prefix(b"Creating new map entry") => {
            if is_wrapped {
                LineStatus::Wrapped
            } else {
                state.parse_new_entry(process, log_state, device, rest)
            }
        }
        [b'R', ..] if let Some(rest) = message.strip_prefix(b"Removing map entry") => {
            if is_wrapped {
                LineStatus::Wrapped
            } else {
                state.parse_removed_entry(process, log_state, device, rest)
            }
        }
        [b'M', ..] if let Some(rest) = message.strip_prefix(b"Mapping exists") => {
            state.parse_existing_entry(process, log_state, device, rest)
        }
        [b'L', ..] if let Some(rest) = message.strip_prefix(b"Launching kernel ") => match split_once(rest, " ") {
            Some((name, shape)) => state.parse_launch(process, log_state, device, name, shape, before).into(),
            None => LineStatus::Wrapped,
        },
        [b'E' | b'U', ..] if split_once(&message[..message.len().min(40)], " OpenMP ").is_some() => {
            match state.begin_construct(process, log_state, device, message) {
                None if !has_prefix => LineStatus::Unrelated,
                parsed => parsed.into(),
            }
        }
        [b'O', ..] if message.starts_with(b"OpenMP Host-Device pointer mappings") => {
            state.end_construct(process);
            LineStatus::Parsed
        }
        [b'o', ..] if message.starts_with(b"omptarget fatal error") => {
            log_state.record_error(message);
            LineStatus::Parsed
        }
        [b'a'..=b'z', ..]
            if prefixed.is_some() && state.parse_argument(process, log_state, device, message).is_some() =>
        {
            LineStatus::Parsed
        }
        [b'0', b'x', ..] | [b'H' | b'#', ..] if has_prefix => LineStatus::Parsed,
        _ if has_prefix && split_once(message, " info: ").is_some() => {
            state.is_interleaved = true;
            LineStatus::Unrelated
        }
        _ if has_prefix
            && ["unified shared memory", "zero-copy"].iter().any(|words| split_once(message, words).is_some()) =>
        {
            process.has_unified_memory = true;
            LineStatus::Parsed
        }
        _ => LineStatus::Unrelated,
    };
    if status == LineStatus::Parsed {
        process.api = Some(OffloadApi::OpenMp);
    }
    status
}

impl<'a> Fields<'a> {
    /// `None` if a number cannot be read. The name runs to the end of the line.
    fn parse(text: &'a [u8]) -> Option<Self> {
        let mut parsed = Self::default();
        let text = text.strip_suffix(b"...").unwrap_or(text);
        for (key, value) in split_fields(text, b'=') {
            match key {
                b"HstPtr" | b"HstPtrBegin" => parsed.addresses.host = Some(parse_hex(value)?),
                b"TgtPtr" | b"TgtPtrBegin" => parsed.addresses.device = Some(parse_hex(value)?),
                b"Size" => parsed.bytes = Some(parse_decimal(value)?),
                b"Name" => {
                    parsed.name = &text[value.as_ptr().addr() - text.as_ptr().addr()..];
                    break;
                }
                _ => {}
            }
        }
        Some(parsed)
    }
}

/// A name can be followed by the copy's location, or by another process's message.
fn trim_name(name: &[u8]) -> Option<&[u8]> {
    if memchr::memchr(b' ', name).is_none() {
        return Some(name);
    }
    split_once(name, " info: ").is_none().then(|| split_once(name, ", at ").map_or(name, |(name, _)| name))
}

impl State {
    fn create_subject(&self, device: u32, label: Label) -> Subject {
        Subject { device, site: self.header.map(|header| header.site).unwrap_or_default(), label }
    }

    fn begin_construct(
        &mut self,
        process: &mut Process,
        log_state: &mut LogState,
        device: u32,
        message: &[u8],
    ) -> Option<()> {
        let (kind, rest) = split_once(message, " at ")?;
        let (rest, _) = split_last(rest, b' ').filter(|(_, word)| word.starts_with(b"arguments"))?;
        let (rest, count) = split_last(rest, b' ')?;
        let (location, _column) = split_last(rest.strip_suffix(b" with")?, b':')?;
        let site = log_state.sites.intern_file_and_line(location)?;
        let is_kernel = kind.ends_with(b"kernel");
        self.is_interleaved |= self.pending_argument_count > 0 && !self.arguments.is_empty();
        self.end_construct(process);
        let is_exit = kind.starts_with(b"Exiting");
        self.header = Some(Header { device, site, is_kernel, is_exit, awaits_launch: is_kernel });
        self.pending_argument_count = parse_decimal(count)?;
        process.logs_launches = true;
        if is_kernel && !self.logs_launch_lines {
            *self.headers.entry(self.create_subject(device, Label::default())).or_default() +=
                log_state.line_count.unwrap_or(1);
        }
        log_state.begin_region(site, is_kernel);
        Some(())
    }

    /// A kernel whose launch is not logged has run before any copy to the host.
    fn assume_launch(&mut self, process: &mut Process) {
        if let Some(header) = self.header.as_mut().filter(|header| header.awaits_launch) {
            header.awaits_launch = false;
            process.model.mark_device_used(header.device);
        }
    }

    /// For a log whose next line is independent of this one.
    pub fn clear_context(&mut self, process: &mut Process) {
        self.end_construct(process);
        self.pending_argument_count = 0;
    }

    fn end_construct(&mut self, process: &mut Process) {
        self.assume_launch(process);
        self.header = None;
        self.arguments.clear();
    }

    /// `tofrom(b)[2048] (implicit)`.
    fn parse_argument(
        &mut self,
        process: &mut Process,
        log_state: &mut LogState,
        device: u32,
        message: &[u8],
    ) -> Option<()> {
        let (kind, rest) = split_once(message, "(").filter(|(kind, _)| !kind.contains(&b' '))?;
        let (name, size) = split_last(rest, b'[')?;
        let name = name.strip_suffix(b")")?;
        let (bytes, _) = split_leading_decimal(size)?;
        self.pending_argument_count = self.pending_argument_count.saturating_sub(1);
        if kind == b"use_address" && self.header.is_some_and(|header| !header.is_kernel) {
            process.model.mark_device_used(device);
        } else if self.arguments.len() < MAX_ARGUMENTS {
            self.arguments.push((log_state.intern_label(name), bytes));
        }
        Some(())
    }

    fn parse_new_entry(
        &mut self,
        process: &mut Process,
        log_state: &mut LogState,
        device: u32,
        text: &[u8],
    ) -> LineStatus {
        let Some(Fields { addresses, bytes, name }) = Fields::parse(text) else { return LineStatus::Malformed };
        let Some((start, bytes)) = addresses.host.zip(bytes).filter(|_| !name.is_empty()) else {
            return classify_incomplete_message(log_state, text);
        };
        let label = trim_name(name).map(|name| log_state.intern_label(name)).unwrap_or_default();
        self.logs_entries = true;
        self.arguments
            .iter_mut()
            .filter(|argument| **argument == (label, bytes))
            .take(1)
            .for_each(|argument| argument.1 = 0);
        process.add_mapping(log_state, self.create_subject(device, label), Span { start, bytes }, addresses);
        LineStatus::Parsed
    }

    fn parse_removed_entry(
        &mut self,
        process: &mut Process,
        log_state: &mut LogState,
        device: u32,
        text: &[u8],
    ) -> LineStatus {
        let Some(start) = Fields::parse(text).and_then(|fields| fields.addresses.host) else {
            return classify_incomplete_message(log_state, text);
        };
        self.assume_launch(process);
        process.remove_mapping(log_state, device, start);
        LineStatus::Parsed
    }

    /// A structure's entry has no name until one of its clauses finds it. Any other name is an alias.
    fn parse_existing_entry(
        &mut self,
        process: &mut Process,
        log_state: &mut LogState,
        device: u32,
        text: &[u8],
    ) -> LineStatus {
        let has_name = !text.last().is_some_and(u8::is_ascii_digit) || split_once(text, "Name=").is_some();
        if has_name
            && let Some(Fields { addresses: addresses @ Addresses { host: Some(host), .. }, bytes, name }) =
                Fields::parse(text)
            && let Some(entry) = process.model.find_mapping(device, host)
            && let Some(name) =
                trim_name(name).map(|name| log_state.intern_label(name)).filter(|&name| name != Label::default())
        {
            if entry.variable == Label::default() && bytes == Some(entry.span.bytes) {
                entry.variable = name;
            }
            log_state.emit_event(|| LogEvent::Found { variable: entry.variable, name, addresses });
        }
        LineStatus::Parsed
    }

    fn parse_copy(&mut self, process: &mut Process, log_state: &mut LogState, device: u32, text: &[u8]) -> Option<()> {
        let (route, rest) = split_once(text, ",")?;
        let direction = match route {
            b"host to device" => Direction::ToDevice,
            b"device to host" => Direction::ToHost,
            _ => route.starts_with(b"device").then_some(Direction::DeviceToDevice)?,
        };
        let Fields { mut addresses, bytes, name } = Fields::parse(rest)?;
        if (bytes.is_none() || name.is_empty()) && classify_incomplete_message(log_state, rest) == LineStatus::Malformed
        {
            return None;
        }
        let mut find_entry = |address: Option<u64>| process.model.find_mapping(device, address?).copied();
        let mut entry = find_entry(addresses.host);
        // Some releases swap the two addresses of a download.
        if entry.is_none()
            && direction == Direction::ToHost
            && let Some(swapped) = find_entry(addresses.device)
        {
            entry = Some(swapped);
            addresses = Addresses { host: addresses.device, device: addresses.host };
        }
        if direction == Direction::ToHost {
            self.assume_launch(process);
        }
        let mut copy = CopyEvent { bytes, ..CopyEvent::new(self.create_subject(device, Label::default()), direction) };
        match entry {
            _ if name == b"KernelLaunchEnv" => {
                copy.subject.label = log_state.intern_label(name);
                copy.is_metadata = true;
            }
            Some(entry) => copy.subject.label = entry.variable,
            None => self.infer_unmapped_name(log_state, &mut copy, addresses.host, trim_name(name).unwrap_or_default()),
        }
        process.add_copy(log_state, copy, addresses);
        Some(())
    }

    /// The name in such a line can be that of any other variable.
    fn infer_unmapped_name(&mut self, log_state: &mut LogState, copy: &mut CopyEvent, host: Option<u64>, name: &[u8]) {
        let Some((start, bytes)) = host.zip(copy.bytes) else { return };
        let span = Span { start, bytes };
        let logged_label = log_state.intern_label(name);
        let mut candidates = self.arguments.iter().filter(|&&(label, size)| size == bytes && label != Label::default());
        let is_upload = copy.direction == Direction::ToDevice;
        let is_outside = self.header.is_none_or(|header| header.is_exit && is_upload);
        let is_trusted = !self.logs_entries
            && (!is_outside || self.headers.is_empty() && self.pending_argument_count == 0 && self.header.is_none());
        copy.subject.label = match (candidates.next(), candidates.next()) {
            _ if is_trusted
                && (self.arguments.is_empty()
                    || self.arguments.iter().any(|argument| argument.0 == logged_label && argument.1 >= bytes)) =>
            {
                logged_label
            }
            (Some(&(label, _)), None) if !is_outside && (bytes > 8 || !is_upload) => {
                self.unmapped_names.replace(span, label);
                label
            }
            _ if is_upload && bytes == 8 && !is_outside && self.logs_entries => {
                copy.is_metadata = true;
                log_state.intern_label(b".attach.")
            }
            _ if is_trusted => logged_label,
            _ => self.unmapped_names.get(&span).unwrap_or_default(),
        };
        if is_outside {
            copy.subject.site = Site::default();
        }
    }

    /// Whether the run can have ended where the log does.
    pub fn may_end_here(&self, process: &Process) -> bool {
        match self.header {
            Some(header) => !header.awaits_launch,
            None => process.logs_launches || !process.ends_with_upload,
        }
    }
}

/// For a message that lacks fields: it is valid if it was shortened with an ellipsis.
fn classify_incomplete_message(log_state: &LogState, text: &[u8]) -> LineStatus {
    if text.ends_with(b"...") || !log_state.may_be_truncated && split_once(text, "Size=").is_some() {
        LineStatus::Parsed
    } else {
        LineStatus::Malformed
    }
}
