//! The logs of OpenMP and OpenACC runtimes. Each line is parsed on its own, so dialects, ranks and the
//! program's own output can be mixed in any way.

mod amd;
mod counted;
mod cray;
mod event;
mod launch_shape;
mod llvm;
mod nvidia;
mod nvidia_time;
mod pgi;
mod prefix;
mod process;
mod sites;
pub mod transcript;

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};
use rustc_hash::FxHashMap;
use stridescope_profile::Profile;
use stridescope_profile::diagnostic::{LogDiagnostic, MalformedLine};

use self::counted::{LeadingNumbers, classify_leading_numbers, split_count};
use self::prefix::{Ranks, split_ranks, strip_escapes, strip_quote_marks};
use self::process::{LogState, Process};
use self::transcript::Transcript;
use crate::input::{Input, InputError, Line, LongLines, PROBED_BYTES};
use crate::text::{normalize_spaces, quote_excerpt};

pub const NO_LOG_LINE: &str = "is in an unknown format, and has no line of an offload log";

/// The most unrelated output that may precede a log's first line.
const MAX_BYTES_BEFORE_LOG: u64 = 256 << 20;
const MAX_RANKS: usize = 1 << 20;
const MAX_MESSAGE_BYTES: usize = 64 << 10;
const MAX_MALFORMED_EXAMPLES: usize = 5;

/// The result of parsing a line.
#[derive(Clone, Copy, PartialEq)]
pub enum LineStatus {
    Parsed,
    /// The program's own output, or a message with no event.
    Unrelated,
    /// It starts like a message, but cannot be parsed.
    Malformed,
    /// It continues in the next line.
    Wrapped,
}

impl From<Option<()>> for LineStatus {
    fn from(parsed: Option<()>) -> Self {
        parsed.map_or(Self::Malformed, |()| Self::Parsed)
    }
}

/// Receives the text from the marker on, and the text before the marker.
type Parser = fn(&mut Rank, &mut LogState, &[u8], &[u8]) -> LineStatus;

/// The strings that identify a message, at any offset in a line.
const MARKERS: &[(&[&str], Parser)] = &[
    (llvm::MARKERS, llvm::parse_message),
    (amd::MARKERS, amd::parse_message),
    (cray::MARKERS, cray::parse_message),
    (nvidia::MARKERS, nvidia::parse_message),
    (nvidia_time::MARKERS, nvidia_time::parse_message),
    (pgi::MARKERS, pgi::parse_message),
];

struct Markers {
    searcher: AhoCorasick,
    /// For each marker, its dialect's index in [`MARKERS`].
    dialects: Vec<usize>,
}

static MARKER_SEARCH: LazyLock<Markers> = LazyLock::new(|| {
    let list_markers = || {
        MARKERS
            .iter()
            .enumerate()
            .flat_map(|(dialect, (markers, _))| markers.iter().map(move |marker| (dialect, marker)))
    };
    let mut builder = AhoCorasick::builder();
    builder.match_kind(MatchKind::LeftmostFirst).kind(Some(AhoCorasickKind::DFA));
    let searcher =
        builder.build(list_markers().map(|(_, marker)| marker)).expect("a few short markers fit in an automaton");
    Markers { searcher, dialects: list_markers().map(|(dialect, _)| dialect).collect() }
});

/// The parser state of one launcher prefix.
#[derive(Default)]
pub struct Rank {
    process: Process,
    llvm: llvm::State,
    amd: amd::State,
    cray: cray::State,
    nvidia: nvidia::State,
    timing: nvidia_time::State,
    pgi: pgi::State,
}

impl Rank {
    /// Flushes the current line's events, and clears the context that it gives later lines.
    fn clear_context(&mut self, log_state: &mut LogState) {
        let Self { process, llvm, cray, nvidia, timing, pgi, .. } = self;
        std::mem::take(cray).flush_launch(process, log_state);
        nvidia.flush(process, log_state);
        std::mem::take(timing).flush(process);
        pgi.clear_context(process);
        llvm.clear_context(process);
    }
}

pub struct Log<'a> {
    log_state: LogState<'a>,
    ranks: Vec<(Ranks, Rank)>,
    rank_indices: FxHashMap<Ranks, usize>,
    latest_rank_index: usize,
    /// The start of a message that continues in the next line.
    wrapped: Vec<u8>,
    /// The lines of earlier files, as a transcript numbers lines across files.
    earlier_line_count: u64,
    parsed_line_count: u64,
    malformed_line_count: u64,
    malformed_examples: Vec<MalformedLine>,
    diagnostics: Vec<LogDiagnostic>,
}

impl<'a> Log<'a> {
    pub fn new(transcript: Option<Transcript<'a>>) -> Self {
        Self {
            log_state: LogState::new(transcript),
            ranks: vec![Default::default()],
            rank_indices: FxHashMap::from_iter([(Ranks::default(), 0)]),
            latest_rank_index: 0,
            wrapped: Vec::new(),
            earlier_line_count: 0,
            parsed_line_count: 0,
            malformed_line_count: 0,
            malformed_examples: Vec::new(),
            diagnostics: Vec::new(),
        }
    }

    /// Reads a file to its end. Returns `None` if it has no line of a log.
    pub fn read_file(&mut self, input: &mut Input, path: &Path) -> Option<Result<(), InputError>> {
        let previous_parsed_count = self.parsed_line_count;
        let mut other_bytes = 0;
        let mut line_count = 0;
        let mut plain = Vec::new();
        let leading_numbers = self.inspect_leading_numbers(input, path);
        let result = input.for_each_line(LongLines::Split, |Line { mut text, is_terminated, number }| {
            if memchr::memchr(0x1b, text).is_some() {
                strip_escapes(text, &mut plain);
                text = plain.trim_ascii_end();
            }
            line_count = number;
            self.log_state.line = self.earlier_line_count + number;
            self.log_state.may_be_truncated = !is_terminated;
            text = strip_quote_marks(text);
            if leading_numbers == LeadingNumbers::Counts {
                let (count, rest) = split_count(text).unwrap_or((1, text));
                text = rest;
                self.log_state.line_count = Some(count);
            }
            // Editors and terminals replace spaces with tabs.
            let without_tabs: Vec<u8>;
            if memchr::memchr(b'\t', text).is_some() {
                without_tabs = text.iter().map(|&byte| if byte == b'\t' { b' ' } else { byte }).collect();
                text = &without_tabs;
            }
            if self.join_and_parse_line(text) == LineStatus::Malformed {
                self.count_malformed_line(number, text, is_terminated);
            }
            other_bytes += text.len() as u64 + 1;
            match () {
                () if self.parsed_line_count == previous_parsed_count && other_bytes > MAX_BYTES_BEFORE_LOG => {
                    Err(String::new())
                }
                () if self.ranks.len() > MAX_RANKS => Err("it has more than the limit of 1,048,576 ranks".to_owned()),
                () if self.log_state.transcript.as_ref().is_some_and(Transcript::has_failed) => Err(String::new()),
                () => Ok(()),
            }
        });
        self.earlier_line_count += line_count;
        let malformed_count = std::mem::take(&mut self.malformed_line_count);
        let examples = std::mem::take(&mut self.malformed_examples);
        if malformed_count > 0 {
            self.diagnostics.push(LogDiagnostic::MalformedLogLines {
                path: path.display().to_string(),
                count: malformed_count,
                examples,
            });
        }
        (self.parsed_line_count > previous_parsed_count || malformed_count > 0).then_some(result)
    }

    fn inspect_leading_numbers(&mut self, input: &mut Input, path: &Path) -> LeadingNumbers {
        let start = input.peek(PROBED_BYTES);
        let start = normalize_spaces(&start[..start.len().min(PROBED_BYTES)]);
        let leading_numbers = classify_leading_numbers(&start, |line| MARKER_SEARCH.searcher.is_match(line));
        let path = path.display().to_string();
        self.diagnostics.extend(match leading_numbers {
            LeadingNumbers::Ignored => None,
            LeadingNumbers::Counts => Some(LogDiagnostic::CountedLogLines { path }),
            LeadingNumbers::Ambiguous => Some(LogDiagnostic::IgnoredLeadingNumbers { path }),
        });
        leading_numbers
    }

    fn count_malformed_line(&mut self, number: u64, text: &[u8], is_terminated: bool) {
        self.malformed_line_count += 1;
        self.log_state.is_truncated |= !is_terminated;
        if self.malformed_examples.len() < MAX_MALFORMED_EXAMPLES || !is_terminated {
            self.malformed_examples.push(MalformedLine {
                number,
                excerpt: quote_excerpt(text.trim_ascii()),
                is_truncated: !is_terminated,
            });
        }
    }

    #[inline]
    fn join_and_parse_line(&mut self, text: &[u8]) -> LineStatus {
        if self.wrapped.is_empty() {
            return self.parse_line(text, true);
        }
        let mut joined = std::mem::take(&mut self.wrapped);
        if text.first().is_some_and(u8::is_ascii_whitespace) && !MARKER_SEARCH.searcher.is_match(text) {
            joined.extend([b" ", text.trim_ascii()].concat());
            return self.parse_line(&joined, true);
        }
        if self.parse_line(&joined, false) == LineStatus::Malformed {
            self.count_malformed_line((self.log_state.line - self.earlier_line_count).saturating_sub(1), &joined, true);
        }
        self.parse_line(text, true)
    }

    fn parse_line(&mut self, text: &[u8], may_continue: bool) -> LineStatus {
        let search = &*MARKER_SEARCH;
        let mut status = LineStatus::Unrelated;
        let mut search_start = 0;
        // Output that had no line end of its own can come before a message, and so can a malformed message.
        while let Some(found) = search.searcher.find(aho_corasick::Input::new(text).range(search_start..)) {
            let (before, message) = text.split_at(found.start());
            let dialect = search.dialects[found.pattern()];
            search_start = found.end();
            if message.len() > MAX_MESSAGE_BYTES {
                status = LineStatus::Malformed;
                search_start = search_start.max(text.len() - MAX_MESSAGE_BYTES);
                continue;
            }
            let rank = self.intern_rank(split_ranks(nvidia_time::strip_line_number(before, message)).0);
            let rank = &mut self.ranks[rank].1;
            if let Some(count) = self.log_state.line_count {
                rank.process.set_unordered_count(count);
            }
            let parsed = MARKERS[dialect].1(rank, &mut self.log_state, message, before);
            if self.log_state.line_count.is_some() {
                rank.clear_context(&mut self.log_state);
            }
            match parsed {
                LineStatus::Parsed => {
                    self.parsed_line_count += 1;
                    return if status == LineStatus::Malformed { status } else { LineStatus::Parsed };
                }
                LineStatus::Wrapped if may_continue && !self.log_state.may_be_truncated => {
                    self.wrapped = text.to_vec();
                    return status;
                }
                LineStatus::Malformed | LineStatus::Wrapped => status = LineStatus::Malformed,
                LineStatus::Unrelated => {}
            }
        }
        if status == LineStatus::Unrelated && self.log_state.has_timing {
            let (ranks, rest) = split_ranks(text);
            self.rank_indices.get(&ranks).into_iter().for_each(|&rank| self.ranks[rank].1.timing.parse_file_line(rest));
        }
        status
    }

    #[inline]
    fn intern_rank(&mut self, ranks: Ranks) -> usize {
        if self.ranks[self.latest_rank_index].0 != ranks {
            self.latest_rank_index = *self.rank_indices.entry(ranks).or_insert_with(|| {
                self.ranks.push((ranks, Rank::default()));
                self.ranks.len() - 1
            });
            self.log_state.rank = ranks[2];
        }
        self.latest_rank_index
    }

    /// Adds the rows and diagnostics, and returns the transcript.
    pub fn finish(mut self, is_complete: bool, profile: &mut Profile) -> Option<Transcript<'a>> {
        let mut diagnostics = BTreeSet::new();
        self.log_state.is_truncated |= !is_complete || !self.wrapped.is_empty();
        for (_, Rank { process, llvm, cray, nvidia, timing, pgi, .. }) in &mut self.ranks {
            cray.flush_launch(process, &mut self.log_state);
            nvidia.flush(process, &mut self.log_state);
            timing.flush(process);
            pgi.flush(process);
            llvm.finish(process);
        }
        for (ranks, Rank { process, llvm, pgi, .. }) in &mut self.ranks {
            let first_kernel = profile.kernels.len();
            process.add_rows(&self.log_state, ranks[2], llvm.may_end_here(process), &mut diagnostics, profile);
            llvm.correct_launch_shapes(&mut profile.kernels[first_kernel..], &mut diagnostics);

            pgi.add_rows(&self.log_state, ranks[2], profile);
        }
        profile.add_diagnostics(self.diagnostics.into_iter().chain(self.log_state.errors));
        if self.log_state.transcript.is_none() {
            let gaps = process::diagnose_gaps(profile);
            profile.add_diagnostics(diagnostics.into_iter().chain(gaps.into_iter().flatten()));
        }
        self.log_state.transcript
    }
}

#[cfg(test)]
mod tests;
