//! The transcript of each variable's events, in the output format of acc-debug-filter.pl.

use std::io::{self, Write};

use rustc_hash::FxHashSet;
use stridescope_analysis::offload::{Labels, Shape, Site};
use stridescope_profile::{Direction, strip_array_section};

use super::event::{Addresses, LogEvent};

pub struct Transcript<'a> {
    out: &'a mut dyn Write,
    /// Escapes the control characters of text from a log.
    escape_controls: &'a dyn Fn(&str) -> String,
    /// The only variable to write, without its array section.
    selected_variable: Option<&'a str>,
    pub has_selected_variable: bool,
    line: u64,
    rank: Option<u32>,
    text: Vec<u8>,
    warned: FxHashSet<(Site, &'static str)>,
    write_result: io::Result<()>,
}

impl<'a> Transcript<'a> {
    pub fn new(
        out: &'a mut dyn Write,
        selected_variable: Option<&'a str>,
        escape_controls: &'a dyn Fn(&str) -> String,
    ) -> Self {
        let selected_variable = selected_variable.map(strip_array_section);
        let text = Vec::new();
        let warned = FxHashSet::default();
        Self {
            out,
            escape_controls,
            selected_variable,
            has_selected_variable: false,
            line: 0,
            rank: None,
            text,
            warned,
            write_result: Ok(()),
        }
    }

    pub fn has_failed(&self) -> bool {
        self.write_result.is_err()
    }

    pub fn finish(self) -> io::Result<()> {
        self.write_result.and_then(|()| self.out.flush())
    }

    /// Whether to write the events of a variable with these names. Fortran is case-insensitive.
    pub fn is_selected(&mut self, names: &[&[u8]], by_default: bool) -> bool {
        let Some(selected_variable) = self.selected_variable else { return by_default };
        let is_selected = names
            .iter()
            .any(|name| strip_array_section(&String::from_utf8_lossy(name)).eq_ignore_ascii_case(selected_variable));
        self.has_selected_variable |= is_selected;
        is_selected
    }

    /// Sets the log's line that the next output lines refer to.
    pub fn set_position(&mut self, line: u64, rank: Option<u32>) {
        self.line = line;
        self.rank = rank;
    }

    pub fn write_line(&mut self, parts: &[&[u8]]) {
        let mut digits = itoa::Buffer::new();
        for part in [b"[", digits.format(self.line).as_bytes(), b"] "] {
            self.text.extend_from_slice(part);
        }
        if let Some(rank) = self.rank {
            self.text.extend([b"rank ", digits.format(rank).as_bytes(), b": "].into_iter().flatten());
        }
        self.end_line(parts);
    }

    fn end_line(&mut self, parts: &[&[u8]]) {
        parts.iter().for_each(|part| self.text.extend_from_slice(part));
        if !self.text.iter().fold(true, |is_plain, byte| is_plain & (b' '..=b'~').contains(byte)) {
            self.text = (self.escape_controls)(&String::from_utf8_lossy(&self.text)).into_bytes();
        }
        self.text.push(b'\n');
        if self.write_result.is_ok() {
            self.write_result = self.out.write_all(&self.text);
        }
        self.text.clear();
    }

    pub fn write_region(&mut self, is_compute: bool, file: &[u8], function: &[u8], first: &[u8], last: &[u8]) {
        self.write_line(&[
            if is_compute { b"=== " } else { b"=== data_reg:  " },
            file,
            b" == ",
            function,
            b" (",
            first,
            b":",
            last,
            b")",
        ]);
    }

    pub fn write_upload(&mut self, name: &[u8], original_name: &[u8], host: &[u8], device: &[u8], size: &[u8]) {
        let [heading, original_name] = format_alias(name, original_name);
        self.write_line(&[
            b">> upload ",
            name,
            b" to device (",
            host,
            b" -> ",
            device,
            size,
            b").",
            heading,
            original_name,
        ]);
    }

    pub fn write_download(
        &mut self,
        name: &[u8],
        original_name: &[u8],
        host: &[u8],
        device: &[u8],
        is_check: bool,
        size: &[u8],
    ) {
        let [heading, original_name] = format_alias(name, original_name);
        let start = if is_check { &b">> Checking for"[..] } else { b">>" };
        self.write_line(&[
            start,
            b" download '",
            name,
            b"' to host (",
            device,
            b" -> ",
            host,
            size,
            b"). ",
            heading,
            original_name,
        ]);
    }

    pub fn write_check(&mut self, name: &[u8], original_name: &[u8], host: &[u8], device: &[u8], is_exit: bool) {
        let [heading, original_name] = format_alias(name, original_name);
        let endpoint = if is_exit { &b"host"[..] } else { b"device" };
        self.write_line(&[
            b">> Check for '",
            name,
            b"' to ",
            endpoint,
            b" (",
            host,
            b" -> ",
            device,
            b"). ",
            heading,
            original_name,
        ]);
    }

    pub fn write_mapping_found(
        &mut self,
        host: &[u8],
        device: &[u8],
        name: &[u8],
        original_name: &[u8],
        original_address: Option<u64>,
    ) {
        let suffix = if name == original_name {
            Vec::new()
        } else {
            [b"!!!!  ", original_name, b" ", &format_address(original_address)].concat()
        };
        self.write_line(&[b">> mapping found:  ", host, b" -> ", device, b" for ", name, &suffix]);
    }

    pub fn write_kernel(&mut self, name: &[u8], suffix: &[u8]) {
        self.write_line(&[b">>>>>>> Kernel ", name, suffix]);
    }

    pub fn write_clause_warning(&mut self, site: Site, clause: &'static str, line: &[u8]) {
        if self.warned.insert((site, clause)) {
            self.end_line(&[b"!! WARNING: ", clause.as_bytes(), b" for mirror variable. lineno=", line]);
        }
    }

    pub fn write_shape_warning(&mut self, kernel: &[u8], shape: Shape) {
        if shape.block == Some(1) {
            let grid = if shape.grid == Some(1) { &b" and grid 1x1x1"[..] } else { b"" };
            self.write_line(&[b"!!! WARNING: kernel ", kernel, b" launched with thread block 1x1x1", grid]);
        }
    }

    pub fn write_event(&mut self, line: u64, rank: Option<u32>, labels: &Labels, event: LogEvent) {
        let get_name = |label| labels.get_name(label).map_or(UNKNOWN, |name| name.as_bytes());
        let format_addresses =
            |addresses: Addresses| (format_address(addresses.host), format_address(addresses.device));
        self.set_position(line, rank);
        match event {
            LogEvent::Region { site, is_compute } => {
                let location = labels.get_location(site);
                let [file, function] = [&location.file, &location.function]
                    .map(|name| name.as_ref().map_or(UNKNOWN, |name| name.as_bytes()));
                let line = location.line.map_or("?".to_owned(), |line| line.to_string());
                self.write_region(is_compute, file, function, line.as_bytes(), line.as_bytes());
            }
            LogEvent::Map { variable, bytes, addresses } if self.is_selected(&[get_name(variable)], true) => {
                let (host, device) = format_addresses(addresses);
                let name = get_name(variable);
                self.write_line(&[b"Found ", name, b" (host_addr = ", &host, format!(", {bytes} bytes)").as_bytes()]);
                if addresses.device.is_some() {
                    self.write_line(&[b"> ", name, b": map host_addr ", &host, b" to dev_addr ", &device]);
                }
            }
            LogEvent::Found { variable, name, addresses }
                if self.is_selected(&[get_name(variable), get_name(name)], true) =>
            {
                let (host, device) = format_addresses(addresses);
                self.write_mapping_found(&host, &device, get_name(name), get_name(variable), addresses.device);
            }
            LogEvent::Copy { copy, name, addresses }
                if self.is_selected(&[get_name(copy.subject.label), get_name(name)], true) =>
            {
                let (host, device) = format_addresses(addresses);
                let name = get_name(name);
                let original_name = get_name(copy.subject.label);
                let size = match (copy.bytes, copy.count) {
                    (Some(bytes), _) => format!(", {bytes} bytes"),
                    (None, Some(count @ 2..)) => format!(", {count} times"),
                    _ => String::new(),
                };
                match copy.direction {
                    Direction::ToDevice => self.write_upload(name, original_name, &host, &device, size.as_bytes()),
                    Direction::ToHost => {
                        self.write_download(name, original_name, &host, &device, false, size.as_bytes())
                    }
                    Direction::DeviceToDevice => {
                        self.write_line(&[b">> copy '", name, b"' between devices", size.as_bytes(), b"."])
                    }
                }
            }
            LogEvent::Unmap { variable } if self.is_selected(&[get_name(variable)], true) => {
                self.write_line(&[b">> free '", get_name(variable), b"' on the device."])
            }
            LogEvent::Launch { kernel, shape } => {
                self.write_kernel(get_name(kernel), b"");
                self.write_shape_warning(get_name(kernel), shape);
            }
            LogEvent::Launches { kernel, count } => {
                self.write_kernel(get_name(kernel), format!(" ({count} times)").as_bytes())
            }
            _ => {}
        }
    }
}

const UNKNOWN: &[u8] = b"?";

fn format_address(address: Option<u64>) -> Vec<u8> {
    address.map_or(UNKNOWN.into(), |address| format!("{address:#x}").into())
}

fn format_alias<'a>(name: &[u8], original_name: &'a [u8]) -> [&'a [u8]; 2] {
    if name == original_name { [b""; 2] } else { [b"Origin name: ", original_name] }
}
