//! `PGI_ACC_DEBUG`, and `NV_ACC_DEBUG` as far as it has the same keys. Only `dataup1` and `datadown1`
//! move bytes; the other calls are requests.

use rustc_hash::FxHashMap;
use stridescope_analysis::offload::{CopyEvent, Entry, Label, Shape, Site, Span, Subject};
use stridescope_profile::{DataObject, Direction, ExecutionContext, MirrorClause, OffloadApi, Profile};

use super::launch_shape::parse_extent_product;
use super::process::{LogState, Process};
use super::sites::create_location;
use super::transcript::Transcript;
use super::{LineStatus, Rank};
use crate::text::{find_between, parse_decimal, parse_hex, split_fields, split_last, split_once, split_words};

pub const MARKERS: &[&str] = &[
    "pgi_uacc_",
    "map    dev:",
    "mapped host:",
    "Arguments to function ",
    "Launch configuration for ",
    "Function ",
    " = block size",
    " = grid size",
    "hostptr=0x",
];

/// The clauses that a mirrored array does not need, in the order of the transcript's warnings.
const CLAUSES: [&str; 3] = ["copyout", "copyin", "create"];

/// The log has no device numbers where it matters.
const DEVICE: u32 = 0;

#[derive(Default)]
pub struct State {
    /// The latest region.
    site: Site,
    /// The kernel that was named last, its shape so far, and where it was launched if it has been.
    kernel: Label,
    shape: Shape,
    launched_at: Option<Site>,
    clauses: FxHashMap<(Site, Label, &'static str), u64>,
    /// Newer runtimes have no mirrors, so their transcript is that of all arrays.
    is_modern: bool,
}

/// The fields of a call.
#[derive(Default)]
struct Call<'a> {
    host: &'a [u8],
    device: &'a [u8],
    count: &'a [u8],
    element_bytes: &'a [u8],
    line: &'a [u8],
    name: &'a [u8],
    flags: &'a [u8],
}

impl<'a> Call<'a> {
    fn parse(text: &'a [u8]) -> Option<Self> {
        let mut call = Self::default();
        for (key, value) in split_fields(text.strip_suffix(b")")?, b'=') {
            match key {
                b"hostptr" | b"hostsrc" | b"hostdst" | b"hosthandle" => call.host = value,
                b"devptr" | b"devdst" | b"devsrc" => call.device = value,
                b"size" => call.count = value,
                b"eltsize" | b"elemsize" => call.element_bytes = value,
                b"lineno" => call.line = value,
                b"name" => call.name = value,
                b"flags" => call.flags = value,
                _ => {}
            }
        }
        Some(call)
    }

    fn get_span(&self) -> Option<Span> {
        let element_bytes = if self.element_bytes.is_empty() { 1 } else { parse_decimal(self.element_bytes)? };
        Some(Span {
            start: parse_hex(self.host)?,
            bytes: parse_decimal::<u64>(self.count)?.checked_mul(element_bytes)?,
        })
    }

    /// The compiler's own calls have negative lines.
    fn get_line(&self) -> Option<u32> {
        parse_decimal(self.line).filter(|&line| line > 0)
    }
}

pub fn parse_message(rank: &mut Rank, log_state: &mut LogState, text: &[u8], before: &[u8]) -> LineStatus {
    let state = &mut rank.pgi;
    let process = &mut rank.process;
    match &text[..4] {
        b"pgi_" => {
            let Some((verb, rest)) = split_once(&text["pgi_uacc_".len()..], "(") else { return LineStatus::Unrelated };
            // A backtrace has the same names.
            if before.ends_with(b"_") || verb.contains(&b' ') {
                return LineStatus::Unrelated;
            }
            process.api = Some(OffloadApi::OpenAcc);
            state.flush(process);
            match state.parse_call(process, log_state, verb.strip_prefix(b"cuda_").unwrap_or(verb), rest) {
                LineStatus::Unrelated => {
                    transcribe_mirror_line(rank, log_state, text, before);
                    LineStatus::Parsed
                }
                status => status,
            }
        }
        b"map " if before.ends_with(b"un") => {
            let entry = find_between(text, "host:", b' ')
                .and_then(parse_hex)
                .and_then(|host| process.model.find_mapping(DEVICE, host).copied());
            entry
                .filter(|entry| !entry.is_mirror)
                .and_then(|entry| process.model.unmap_range(DEVICE, entry.span.start, None));
            LineStatus::Parsed
        }
        b"map " => state.parse_mapping(process, log_state, text).into(),
        b"mapp" => state.find_mapping(process, log_state, text).into(),
        b"Argu" => state.begin_launch(process, log_state, split_words(text).nth(4)).into(),
        b"Laun" => {
            let (grid, block) =
                find_between(text, "<<<", b'>').and_then(|sizes| split_once(sizes, "),")).unwrap_or_default();
            state.shape.grid = parse_extent_product(grid);
            state.set_block(log_state, find_between(block, "(", b')').unwrap_or_default())
        }
        b"Func" => match split_once(text, " = ").and_then(|(_, rest)| split_last(rest, b'=')) {
            Some((_, name)) if text.get("Function ".len()).is_some_and(u8::is_ascii_digit) => {
                state.flush(process);
                state.kernel = log_state.intern_label(name.trim_ascii());
                state.shape = Shape::default();
                LineStatus::Parsed
            }
            _ => LineStatus::Unrelated,
        },
        b" = b" => state.set_block(log_state, split_words(before).last().unwrap_or_default()),
        b" = g" => {
            state.shape.grid = split_words(before).last().and_then(parse_extent_product).filter(|&size| size > 0);
            LineStatus::Unrelated
        }
        _ => transcribe_mirror_line(rank, log_state, text, before),
    }
}

/// Any other line that has the address of a mirrored array is copied to the transcript.
pub fn transcribe_mirror_line(rank: &mut Rank, log_state: &mut LogState, text: &[u8], before: &[u8]) -> LineStatus {
    if log_state.transcript.is_some()
        && let Some((_, rest)) = split_once(text, "host:0x").or_else(|| split_once(text, "hostptr=0x"))
        && let digits = &rest[..rest.iter().position(|byte| !byte.is_ascii_hexdigit()).unwrap_or(rest.len())]
        && let Some(entry) = parse_hex(digits)
            .and_then(|host| rank.process.model.find_mapping(DEVICE, host).copied())
            .filter(|entry| entry.is_mirror)
    {
        rank.pgi.write_if_selected(log_state, Some(entry), b"", |transcript, original_name| {
            transcript.write_line(&[
                b"!! mapping found:  0x",
                digits,
                b" for ",
                original_name,
                b"      >> ",
                before,
                text,
            ])
        });
        return LineStatus::Parsed;
    }
    LineStatus::Unrelated
}

impl State {
    /// Calls `write_event` with the array's original name, if the array is selected.
    #[inline]
    fn write_if_selected(
        &self,
        log_state: &mut LogState,
        entry: Option<Entry>,
        name: &[u8],
        write_event: impl FnOnce(&mut Transcript, &[u8]),
    ) {
        let Some(transcript) = &mut log_state.transcript else { return };
        let original_name = entry
            .and_then(|entry| log_state.sites.labels.get_name(entry.variable))
            .map_or(name, |original_name| original_name.as_bytes());
        if transcript.is_selected(&[original_name, name], self.is_modern || entry.is_some_and(|entry| entry.is_mirror))
        {
            transcript.set_position(log_state.line, log_state.rank.filter(|_| self.is_modern));
            write_event(transcript, original_name);
        }
    }

    fn parse_call(&mut self, process: &mut Process, log_state: &mut LogState, verb: &[u8], text: &[u8]) -> LineStatus {
        match verb {
            b"begin" => self.parse_region(log_state, text, !text.trim_ascii_start().starts_with(b"data region")).into(),
            b"computestart" | b"dataenterstart" | b"dataexitstart" | b"upstart" => {
                self.is_modern = true;
                self.parse_region(log_state, text, verb == b"computestart").into()
            }
            b"mirror_alloc" => Call::parse(text).and_then(|call| self.add_mirror(process, log_state, &call)).into(),
            b"mirror_dealloc" => {
                let host = Call::parse(text).and_then(|call| parse_hex(call.host));
                host.and_then(|host| process.model.unmap_range(DEVICE, host, None));
                LineStatus::Parsed
            }
            b"dataup1" | b"datadown1" | b"dataon" | b"dataoff" | b"dataup" | b"datadown" | b"dataonb" | b"dataoffb"
            | b"dataupa" | b"datadowna" => {
                Call::parse(text).and_then(|call| self.add_transfer(process, log_state, verb, &call)).into()
            }
            _ => LineStatus::Unrelated,
        }
    }

    fn parse_region(&mut self, log_state: &mut LogState, text: &[u8], is_compute: bool) -> Option<()> {
        let [mut file, mut function, mut line, mut first, mut last] = [&[][..]; 5];
        for (key, value) in split_fields(text.strip_suffix(b")")?, b'=') {
            match key {
                b"file" => file = value,
                b"function" => function = value,
                b"line" => line = value,
                b"startline" => first = value,
                b"endline" => last = value,
                _ => {}
            }
        }
        let (first, last) = if first.is_empty() { (line, line) } else { (first, last) };
        let number = parse_decimal(first).or_else(|| parse_decimal(split_last(first, b':')?.1))?;
        let location_text = &text[..first.as_ptr().addr() - text.as_ptr().addr() + first.len()];
        self.site = log_state.sites.intern_text(location_text, || Some(create_location(file, function, number)))?;
        if let Some(transcript) = &mut log_state.transcript {
            transcript.set_position(log_state.line, log_state.rank.filter(|_| self.is_modern));
            transcript.write_region(is_compute, file, function, first, last);
        }
        Some(())
    }

    fn create_subject(&self, log_state: &mut LogState, line: Option<u32>, label: Label) -> Subject {
        Subject {
            device: DEVICE,
            site: line.map_or(self.site, |line| log_state.sites.intern_line(self.site, line)),
            label,
        }
    }

    fn add_mirror(&mut self, process: &mut Process, log_state: &mut LogState, call: &Call) -> Option<()> {
        let span = call.get_span()?;
        let label = log_state.intern_label(call.name);
        // The latest region's file need not be the allocation's.
        let site = call.get_line().map(|line| log_state.sites.intern_line(Site::default(), line)).unwrap_or_default();
        process.model.map_range(Subject { device: DEVICE, site, label }, span, None, None);
        if log_state.line_count.is_some() {
            return Some(());
        }
        let entry = process.model.find_mapping(DEVICE, span.start)?;
        entry.is_mirror = true;
        self.write_if_selected(log_state, Some(*entry), call.name, |transcript, _| {
            transcript.write_line(&[b"Found ", call.name, b" (host_addr = ", call.host, b")"])
        });
        Some(())
    }

    /// `map    dev:D host:H size:N offset:0  data[...] (line:L name:n)`.
    fn parse_mapping(&mut self, process: &mut Process, log_state: &mut LogState, text: &[u8]) -> Option<()> {
        let (device, host, name) = parse_table_entry(text)?;
        let span = Span { start: parse_hex(host)?, bytes: parse_decimal(find_between(text, "size:", b' ')?)? };
        if !process
            .model
            .find_mapping(DEVICE, span.start)
            .is_some_and(|entry| entry.is_mirror || entry.span.get_end() >= span.get_end())
        {
            let label = log_state.intern_label(name);
            let line = find_between(text, "line:", b' ').and_then(parse_decimal).filter(|&line| line > 0);
            process.model.map_range(self.create_subject(log_state, line, label), span, None, None);
        }
        if log_state.line_count.is_some() {
            return Some(());
        }
        let entry = process.model.find_mapping(DEVICE, span.start)?;
        if entry.span.start == span.start {
            entry.device_address = parse_hex(device);
        }
        self.write_if_selected(log_state, Some(*entry), name, |transcript, original_name| {
            transcript.write_line(&[b"> ", name, b": map host_addr ", host, b" to dev_addr ", device]);
            if original_name != name {
                transcript.write_line(&[b"> new name: ", name, b". Origin: ", original_name, b" "]);
            }
        });
        Some(())
    }

    /// `mapped host:... (host:H dev:D size:N offset:0 data[...] line:L name:n)`.
    fn find_mapping(&mut self, process: &mut Process, log_state: &mut LogState, text: &[u8]) -> Option<()> {
        let (device, host, name) = parse_table_entry(split_once(text, "(")?.1)?;
        let start = parse_hex(host)?;
        let entry = log_state.transcript.as_ref().and_then(|_| process.model.find_mapping(DEVICE, start).copied());
        self.write_if_selected(log_state, entry, name, |transcript, original_name| {
            let address = entry.and_then(|entry| entry.device_address).or_else(|| parse_hex(device));
            transcript.write_mapping_found(host, device, name, original_name, address);
        });
        Some(())
    }

    fn add_transfer(
        &mut self,
        process: &mut Process,
        log_state: &mut LogState,
        verb: &[u8],
        call: &Call,
    ) -> Option<()> {
        let host = parse_hex(call.host).or((call.host == b"(nil)").then_some(0))?;
        let entry = process.model.find_mapping(DEVICE, host).copied();
        let name = call.name;
        let line = call.get_line();
        let is_download = verb.starts_with(b"datadown");
        if verb.ends_with(b"1") {
            let Span { start, bytes } = call.get_span()?;
            let label = entry.map_or_else(|| log_state.intern_label(name), |entry| entry.variable);
            let direction = if is_download { Direction::ToHost } else { Direction::ToDevice };
            let copy = CopyEvent::new(self.create_subject(log_state, line, label), direction);
            process.count_copy(&CopyEvent {
                start: Some(start),
                bytes: Some(bytes),
                is_metadata: split_once(name, "$sd").is_some(),
                ..copy
            });
        }
        self.write_if_selected(log_state, entry, name, |transcript, original_name| match verb {
            b"dataup1" => transcript.write_upload(name, original_name, call.host, call.device, b""),
            _ if is_download => {
                let is_check = call.device == b"0x0" || call.line.starts_with(b"-");
                transcript.write_download(name, original_name, call.host, call.device, is_check, b"");
            }
            _ => transcript.write_check(name, original_name, call.host, call.device, verb.starts_with(b"dataoff")),
        });
        let Some(entry) = entry.filter(|entry| entry.is_mirror && line.is_some() && !is_download) else {
            return Some(());
        };
        let flags = split_once(call.flags, "=").map_or(call.flags, |(_, words)| words);
        if matches!(flags, b"" | b"present") {
            return Some(());
        }
        let site = self.create_subject(log_state, line, entry.variable).site;
        for clause in
            CLAUSES.into_iter().filter(|clause| flags.split(|&byte| byte == b'+').any(|flag| flag == clause.as_bytes()))
        {
            *self.clauses.entry((site, entry.variable, clause)).or_default() += 1;
            self.write_if_selected(log_state, Some(entry), name, |transcript, _| {
                transcript.write_clause_warning(site, clause, call.line)
            });
        }
        Some(())
    }

    fn begin_launch(&mut self, process: &mut Process, log_state: &mut LogState, name: Option<&[u8]>) -> Option<()> {
        let name = name.filter(|_| !log_state.may_be_truncated)?;
        self.flush(process);
        let kernel = log_state.intern_label(name);
        if kernel != self.kernel {
            self.kernel = kernel;
            self.shape = Shape::default();
        }
        self.launched_at = Some(self.site);
        process.ends_with_upload = false;
        if let Some(transcript) = &mut log_state.transcript {
            transcript.set_position(log_state.line, log_state.rank.filter(|_| self.is_modern));
            transcript.write_kernel(name, b"");
        }
        Some(())
    }

    fn set_block(&mut self, log_state: &mut LogState, size: &[u8]) -> LineStatus {
        let Some(block) = parse_extent_product(size).filter(|_| self.kernel != Label::default()) else {
            return LineStatus::Unrelated;
        };
        self.shape.block = Some(block).filter(|&block| block > 0);
        if let Some(transcript) = &mut log_state.transcript {
            transcript.set_position(log_state.line, log_state.rank.filter(|_| self.is_modern));
            transcript.write_shape_warning(
                log_state.sites.labels.get_name(self.kernel).map_or(&[], |name| name.as_bytes()),
                self.shape,
            );
        }
        LineStatus::Parsed
    }

    /// A launch's shape can come before it or after it.
    pub fn flush(&mut self, process: &mut Process) {
        if let Some(site) = self.launched_at.take() {
            process.model.add_launch(Subject { device: DEVICE, site, label: self.kernel }, self.shape, 1, None);
        }
    }

    /// For a log whose next line is independent of this one.
    pub fn clear_context(&mut self, process: &mut Process) {
        self.flush(process);
        self.site = Site::default();
        self.kernel = Label::default();
        self.shape = Shape::default();
    }

    pub fn add_rows(&self, log_state: &LogState, process: Option<u32>, profile: &mut Profile) {
        let labels = &log_state.sites.labels;
        profile.mirror_clauses.extend(self.clauses.iter().map(|(&(site, variable, clause), &count)| MirrorClause {
            location: labels.get_location(site).clone(),
            context: ExecutionContext { process, ..ExecutionContext::default() },
            variable: labels.get_object(variable).unwrap_or_else(|| DataObject::new_named("")),
            clause: clause.into(),
            count,
        }));
    }
}

/// The device address, host address and name in a line of the present table.
fn parse_table_entry(text: &[u8]) -> Option<(&[u8], &[u8], &[u8])> {
    let (_, name) = split_once(text.strip_suffix(b")")?, " name:")?;
    Some((find_between(text, "dev:", b' ')?, find_between(text, "host:", b' ')?, name))
}
