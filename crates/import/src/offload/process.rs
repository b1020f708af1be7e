//! Adds the events of all dialects to the model and to the transcript.

use std::collections::BTreeSet;

use stridescope_analysis::offload::{
    CopyEvent, Label, Offload, Shape, Site, SourceInfo, Span, Subject, get_synthetic_address,
};
use stridescope_profile::diagnostic::LogDiagnostic;
use stridescope_profile::{Direction, OffloadApi, Profile};

use super::event::{Addresses, LogEvent};
use super::sites::Sites;
use super::transcript::Transcript;
use crate::text::decode_lossy;

const MAX_ERRORS: usize = 5;
const MAX_ERROR_BYTES: usize = 300;

/// The state that all ranks of a log share.
pub struct LogState<'a> {
    pub sites: Sites,
    pub transcript: Option<Transcript<'a>>,
    /// The current line, its rank, and whether it is the last and has no terminator.
    pub line: u64,
    pub rank: Option<u32>,
    pub may_be_truncated: bool,
    pub is_truncated: bool,
    pub has_timing: bool,
    /// How often the current line occurred, in a log that went through `uniq -c`.
    pub line_count: Option<u64>,
    pub errors: Vec<LogDiagnostic>,
}

#[derive(Default)]
pub struct Process {
    pub model: Offload,
    pub api: Option<OffloadApi>,
    /// Whether launches would be in the log, even if there is none.
    pub logs_launches: bool,
    pub has_unified_memory: bool,
    /// Such a log may have been truncated before the next kernel.
    pub ends_with_upload: bool,
    /// AMD's calls and NVIDIA's totals repeat the same events. They count only if the other messages have none.
    fallback: Option<Box<Process>>,
}

impl<'a> LogState<'a> {
    pub fn new(transcript: Option<Transcript<'a>>) -> Self {
        Self {
            sites: Sites::default(),
            transcript,
            line: 0,
            rank: None,
            may_be_truncated: false,
            is_truncated: false,
            has_timing: false,
            line_count: None,
            errors: Vec::new(),
        }
    }

    #[inline]
    pub fn intern_label(&mut self, name: &[u8]) -> Label {
        if matches!(name, b"unknown" | b"(unknown)" | b"(null)") {
            Label::default()
        } else {
            self.sites.labels.intern_name(name)
        }
    }

    #[inline]
    pub fn emit_event(&mut self, create_event: impl FnOnce() -> LogEvent) {
        if let Some(transcript) = &mut self.transcript {
            transcript.write_event(self.line, self.rank, &self.sites.labels, create_event());
        }
    }

    pub fn begin_region(&mut self, site: Site, is_compute: bool) {
        self.emit_event(|| LogEvent::Region { site, is_compute });
    }

    /// Records a runtime's fatal error message.
    pub fn record_error(&mut self, message: &[u8]) {
        if self.errors.len() < MAX_ERRORS {
            let message = decode_lossy(&message[..message.len().min(MAX_ERROR_BYTES)]);
            self.errors.push(LogDiagnostic::LoggedRuntimeError { line: self.line, message: message.to_string() });
        }
        self.is_truncated = true;
    }
}

/// For a log that gives a name and no address.
pub fn synthesize_address(variable: Label) -> Option<u64> {
    (variable != Label::default()).then(|| get_synthetic_address(2 * variable.0))
}

impl Process {
    /// `copy` has the name in the line. It is counted under that of the mapping, if one contains it.
    pub fn add_copy(&mut self, log_state: &mut LogState, mut copy: CopyEvent, addresses: Addresses) {
        let name = copy.subject.label;
        if let Some(entry) = addresses.host.and_then(|host| self.model.find_mapping(copy.subject.device, host))
            && entry.variable != Label::default()
        {
            copy.subject.label = entry.variable;
        }
        copy.start = addresses.host.or(copy.start).or_else(|| synthesize_address(name));
        copy.device_address = addresses.device;
        self.count_copy(&copy);
        log_state.emit_event(|| LogEvent::Copy { copy, name, addresses });
    }

    pub fn count_copy(&mut self, copy: &CopyEvent) {
        self.ends_with_upload = copy.direction == Direction::ToDevice;
        // Without launches in the log, a kernel may have run between any two copies.
        self.model.counts_reuploads = self.logs_launches || self.model.has_launches();
        self.model.add_copy(copy);
    }

    /// The next line occurred `count` times, in no known order.
    pub fn set_unordered_count(&mut self, count: u64) {
        self.model.set_unordered_count(count);
        self.get_fallback().model.set_unordered_count(count);
    }

    pub fn add_mapping(&mut self, log_state: &mut LogState, subject: Subject, span: Span, addresses: Addresses) {
        self.model.map_range(subject, span, addresses.device, None);
        log_state.emit_event(|| LogEvent::Map { variable: subject.label, bytes: span.bytes, addresses });
    }

    pub fn remove_mapping(&mut self, log_state: &mut LogState, device: u32, start: u64) {
        self.ends_with_upload = false;
        if let Some(entry) = self.model.unmap_range(device, start, None) {
            log_state.emit_event(|| LogEvent::Unmap { variable: entry.variable });
        }
    }

    pub fn add_launch(&mut self, log_state: &mut LogState, subject: Subject, shape: Shape) {
        self.ends_with_upload = false;
        self.model.add_launch(subject, shape, 1, None);
        log_state.emit_event(|| LogEvent::Launch { kernel: subject.label, shape });
    }

    pub fn get_fallback(&mut self) -> &mut Self {
        self.fallback.get_or_insert_default()
    }

    pub fn has_any_launches(&self) -> bool {
        self.model.has_launches() || self.fallback.as_ref().is_some_and(|fallback| fallback.model.has_launches())
    }

    /// `may_end_here` says whether the run can have ended where its lines do.
    pub fn add_rows(
        &mut self,
        log_state: &LogState,
        rank: Option<u32>,
        may_end_here: bool,
        diagnostics: &mut BTreeSet<LogDiagnostic>,
        profile: &mut Profile,
    ) {
        if let Some(mut fallback) = self.fallback.take() {
            let mut rows = Profile::default();
            fallback.api = fallback.api.or(self.api);
            fallback.add_rows(log_state, rank, !fallback.ends_with_upload, &mut BTreeSet::new(), &mut rows);
            if !self.model.has_transfers() {
                profile.transfers.append(&mut rows.transfers);
                profile.mappings.append(&mut rows.mappings);
            }
            if !self.model.has_launches() {
                profile.kernels.append(&mut rows.kernels);
            }
        }
        if may_end_here && !log_state.is_truncated {
            self.model.end_run();
        }
        let sees_launches = self.logs_launches || self.model.has_launches();
        if !sees_launches && self.model.has_transfers() {
            diagnostics.insert(LogDiagnostic::LogWithoutLaunches);
        }
        if self.has_unified_memory {
            diagnostics.insert(LogDiagnostic::UnifiedMemory);
        }
        let context =
            SourceInfo { process: rank, api: self.api, is_predicted: false, observes_launches: sees_launches };
        self.model.add_rows(&log_state.sites.labels, context, profile);
    }
}

/// Diagnostics for the data that the log's dialect or level omits.
pub fn diagnose_gaps(profile: &Profile) -> [Option<LogDiagnostic>; 4] {
    let list_transfers = || profile.transfers.iter();
    let has_transfers = !profile.transfers.is_empty();
    [
        Some(if has_transfers { LogDiagnostic::LogWithoutContents } else { LogDiagnostic::LogWithoutTransfers }),
        list_transfers().any(|row| row.bytes.is_none()).then_some(LogDiagnostic::LogWithoutSizes),
        list_transfers().any(|row| row.count.is_none()).then_some(LogDiagnostic::BatchedTransfers),
        (has_transfers && list_transfers().all(|row| row.location.line.is_none()))
            .then_some(LogDiagnostic::LogWithoutLines),
    ]
}
