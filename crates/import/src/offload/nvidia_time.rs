//! `NV_ACC_TIME`: a tree of totals by file, function and line. Its indentation cannot be trusted.

use stridescope_analysis::offload::{CopyEvent, Label, Shape, Site, Subject};
use stridescope_profile::Direction;

use super::event::{Addresses, LogEvent};
use super::launch_shape::parse_extent_product;
use super::process::{LogState, Process};
use super::sites::create_location;
use super::{LineStatus, Rank};
use crate::text::{find_between, parse_decimal, split_last, split_leading_decimal, split_once, split_words};

/// The first six follow a line number.
pub const MARKERS: &[&str] = &[
    "data copyin ",
    "data copyout ",
    "kernel launched ",
    "reduction kernel launched ",
    " region reached ",
    " directive reached ",
    "Accelerator Kernel Timing data",
    "devicenum=",
    "grid: [",
    "device time(us): ",
    "elapsed time(us): ",
];

const MAX_PATH_BYTES: usize = 4096;

#[derive(Default)]
pub struct State {
    is_open: bool,
    file: Vec<u8>,
    /// The function's site, which has no line.
    function: Subject,
    /// How often the directive ran.
    execution_count: u64,
    /// The item that the next lines add a time and a shape to.
    item: Option<Item>,
}

enum Item {
    Copies(CopyEvent, u64),
    Launches(Subject, Shape, u64, Option<f64>),
}

/// Splits `   21: data` into what comes before and the line number.
fn split_line_number(before: &[u8]) -> Option<(&[u8], u32)> {
    let (rest, _) = split_last(before, b':')?;
    let start = rest.iter().rposition(|byte| !byte.is_ascii_digit() && *byte != b'-').map_or(0, |index| index + 1);
    Some((&rest[..start], u32::try_from(parse_decimal::<i64>(&rest[start..])?).unwrap_or(0)))
}

/// A source line number has the same syntax as a rank prefix.
#[inline]
pub fn strip_line_number<'a>(before: &'a [u8], message: &[u8]) -> &'a [u8] {
    match message {
        [b'd', b'a', ..] | [b'k' | b'r', ..] | [b' ', b'r' | b'd', ..] => {
            split_line_number(before).map_or(before, |(rest, _)| rest)
        }
        _ => before,
    }
}

/// A count with commas, as in `1,588`.
fn parse_grouped_decimal(text: &[u8]) -> Option<u64> {
    text.split(|&byte| byte == b',')
        .try_fold(0u64, |sum, group| sum.checked_mul(1000)?.checked_add(parse_decimal(group)?))
}

pub fn parse_message(rank: &mut Rank, log_state: &mut LogState, text: &[u8], before: &[u8]) -> LineStatus {
    let state = &mut rank.timing;
    let process = &mut rank.process;
    match &text[..3] {
        b"Acc" => {
            state.flush(process);
            *state = State { is_open: true, ..State::default() };
            log_state.has_timing = true;
            LineStatus::Parsed
        }
        b"dev" if let Some(number) = text.strip_prefix(b"devicenum=") => {
            let Some(function) = split_words(before).collect::<Vec<_>>().into_iter().nth_back(1) else {
                return LineStatus::Unrelated;
            };
            state.flush(process);
            state.is_open = true;
            state.function.site = log_state.sites.labels.intern_location(create_location(&state.file, function, 0));
            split_leading_decimal(number).map(|(device, _)| state.function.device = device).into()
        }
        _ if !state.is_open => LineStatus::Unrelated,
        b"gri" => state.add_shape(text).into(),
        b"dev" | b"ela" => state.add_time(text).into(),
        _ => match split_line_number(before) {
            Some((_, line)) => state.add_item(process, log_state, text, before, line).into(),
            None => LineStatus::Unrelated,
        },
    }
}

impl State {
    /// A file's line has nothing but its path.
    pub fn parse_file_line(&mut self, text: &[u8]) {
        let text = text.trim_ascii();
        let has_extension = split_last(text, b'.')
            .is_some_and(|(_, end)| end.len() <= 4 && end.first().is_some_and(u8::is_ascii_alphabetic));
        if self.is_open && has_extension && text.len() <= MAX_PATH_BYTES && (text[0] == b'/' || !text.contains(&b' ')) {
            self.file.clear();
            self.file.extend(text);
        }
    }

    fn add_item(
        &mut self,
        process: &mut Process,
        log_state: &mut LogState,
        text: &[u8],
        before: &[u8],
        line: u32,
    ) -> Option<()> {
        self.flush(process);
        let count = split_words(text).find(|word| word[0].is_ascii_digit()).and_then(parse_grouped_decimal)?;
        if log_state.may_be_truncated && !text.ends_with(b"time") && !text.ends_with(b"times") {
            return None;
        }
        let site: Site =
            if line == 0 { self.function.site } else { log_state.sites.intern_line(self.function.site, line) };
        let mut subject = Subject { site, ..self.function };
        match text {
            [b' ', ..] => {
                // A data region is reached as it begins, and again as it ends.
                self.execution_count = if before.ends_with(b"data") { count.div_ceil(2) } else { count };
                log_state.begin_region(site, before.ends_with(b"compute"));
            }
            [b'd', ..] => {
                let direction = if text.starts_with(b"data copyin") { Direction::ToDevice } else { Direction::ToHost };
                let copy = CopyEvent { count: Some(count), ..CopyEvent::new(subject, direction) };
                self.item = Some(Item::Copies(copy, count - count.div_ceil(self.execution_count.max(1))));
                log_state.emit_event(|| LogEvent::Copy {
                    copy,
                    name: Label::default(),
                    addresses: Addresses::default(),
                });
            }
            _ => {
                subject.label = if text[0] == b'r' { log_state.intern_label(b"reduction") } else { Label::default() };
                self.item = Some(Item::Launches(subject, Shape::default(), count, None));
                log_state.emit_event(|| LogEvent::Launches { kernel: subject.label, count });
            }
        }
        Some(())
    }

    fn add_shape(&mut self, text: &[u8]) -> Option<()> {
        let grid = parse_extent_product(find_between(text, "grid: [", b']')?)?;
        let block = parse_extent_product(find_between(text, "block: [", b']')?)?;
        if let Some(Item::Launches(_, shape, ..)) = self.item.as_mut().filter(|_| text.contains(&b']')) {
            shape.grid = Some(grid);
            shape.block = text.ends_with(b"]").then_some(block);
        }
        Some(())
    }

    /// The device's time comes first. The elapsed time is the fallback.
    fn add_time(&mut self, text: &[u8]) -> Option<()> {
        let (total, _) = split_once(split_once(text, "total=")?.1, " ")?;
        let time = parse_grouped_decimal(total)? as f64 * 1e-6;
        if let Some(Item::Copies(CopyEvent { seconds, .. }, _) | Item::Launches(.., seconds)) = &mut self.item {
            seconds.get_or_insert(time);
        }
        Some(())
    }

    pub fn flush(&mut self, process: &mut Process) {
        let Some(item) = self.item.take() else { return };
        let model = &mut process.get_fallback().model;
        match item {
            Item::Copies(copies, repeated) => model.add_summary(&copies, repeated),
            Item::Launches(subject, shape, count, seconds) => model.add_launch(subject, shape, count, seconds),
        }
    }
}
