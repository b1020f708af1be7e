//! Finds the branches and loops of instrumented ISPC code that deactivate lanes.
//!
//! The lanes that a statement deactivates are attributed to it for as long as anything inside it runs. So a loop
//! inside a divergent branch is no finding of its own.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use stridescope_profile::{Construct, LaneSource, Location, Profile, Time, get_file_name};

use super::candidate::{Candidate, LaneUsage, MAX_UTILIZATION, Reason};
use crate::source_lines::{MIN_SAMPLES_FOR_TIME, count_samples};
use crate::wording::{CpuCost, Subject};

/// Fewer calls take negligible time, whatever their fraction.
const MIN_CALL_COUNT: f64 = 100.0;

/// With fewer timer samples that have a source line, statements are weighted by their callbacks.
const MIN_LINE_SAMPLES: u64 = 20;

struct Statement<'a> {
    location: &'a Arc<Location>,
    construct: Construct,
    first_line: u32,
    last_line: u32,
    usage: LaneUsage,
}

pub fn find_candidates(profile: &Profile) -> Vec<Candidate<'_>> {
    let files = collect_statements(profile);
    if files.is_empty() {
        return Vec::new();
    }
    let ispc_functions: BTreeSet<_> =
        profile.lanes.iter().filter(|row| row.source == LaneSource::Ispc).map(|row| &row.location.function).collect();
    // The callback's own time is not the program's.
    let program_times = profile.time.iter().filter(|time| time.samples > 0 && !time.location.is_instrumentation());
    let ispc_times = program_times.clone().filter(|time| ispc_functions.contains(&time.location.function));
    let line_times: Vec<_> = ispc_times.clone().filter(|time| time.location.line.is_some()).collect();
    let is_timed = count_samples(program_times.clone()) >= MIN_SAMPLES_FOR_TIME;
    let total_seconds = sum_seconds(program_times);
    let ispc_seconds = sum_seconds(ispc_times);
    let total_slots: f64 = files.values().flatten().map(|statement| statement.usage.slots).sum();

    let mut candidates = Vec::new();
    for (file, statements) in &files {
        let has_line_times = count_samples(line_times.iter().copied()) >= MIN_LINE_SAMPLES
            && statements.iter().any(|statement| statement.last_line > statement.first_line);
        for statement in statements.iter().filter(|statement| statement.is_candidate()) {
            let own_times = line_times.iter().copied().filter(|time| statement.contains_time(file, time));
            let slots: f64 = (statements.iter())
                .filter(|other| std::ptr::eq(*other, statement) || statement.encloses(other))
                .map(|other| other.usage.slots)
                .sum();
            let cpu_seconds = match (has_line_times, is_timed) {
                (true, _) => Some(sum_seconds(own_times.clone())),
                (false, true) => Some(ispc_seconds * slots / total_slots),
                (false, false) => None,
            };
            let fraction = cpu_seconds.map_or(slots / total_slots, |seconds| seconds / total_seconds);
            let (subject, reason) = match statement.construct {
                Construct::Foreach => (Subject::Foreach, Reason::Tail),
                Construct::Loop => (Subject::Loop, Reason::UnevenLoop),
                _ if statement.usage.is_mostly_all_off() => (Subject::Branch, Reason::AllOff),
                _ => (Subject::Branch, Reason::Branch),
            };
            candidates.push(Candidate {
                location: statement.location,
                lines: Some(statement.first_line..=statement.last_line),
                subject,
                usage: statement.usage,
                outer_utilization: statement.compute_outer_utilization(statements),
                reason,
                is_ispc: true,
                cost: CpuCost { cpu_seconds, fraction },
                callers: (own_times.filter(|time| time.location.function == statement.location.function))
                    .max_by_key(|time| time.samples)
                    .and_then(|time| Some(time.callers.as_ref()?.format_callers())),
            });
        }
    }
    candidates
}

/// By source file. A statement that only jumps has no last line, and is left out.
fn collect_statements(profile: &Profile) -> BTreeMap<&str, Vec<Statement<'_>>> {
    let mut files = BTreeMap::<_, BTreeMap<_, Statement>>::new();
    for row in profile.lanes.iter().filter(|row| row.statement.is_some() == row.last_line.is_some()) {
        let Some(construct) = row.get_construct() else { continue };
        let location = row.statement.as_ref().unwrap_or(&row.location);
        let Some((file, first_line)) = location.file.as_deref().zip(location.line) else { continue };
        if file.ends_with("stdlib.ispc") {
            continue;
        }
        // Without the source, a function's `foreach` loops are merged, since a tail has another line than its loop.
        let key = match construct == Construct::Foreach && row.statement.is_none() {
            true => (0, construct, location.function.as_deref()),
            false => (first_line, construct, None),
        };
        let last_line = row.last_line.unwrap_or(first_line);
        let new_statement = Statement { location, construct, first_line, last_line, usage: LaneUsage::default() };
        files.entry(file).or_default().entry(key).or_insert(new_statement).usage.add_row(row);
    }
    files.into_iter().map(|(file, statements)| (file, statements.into_values().collect())).collect()
}

fn sum_seconds<'a>(rows: impl Iterator<Item = &'a Time>) -> f64 {
    rows.map(|time| time.cpu_seconds).sum()
}

impl Statement<'_> {
    fn is_candidate(&self) -> bool {
        self.construct != Construct::Function
            && self.usage.calls >= MIN_CALL_COUNT
            && self.usage.get_utilization() <= MAX_UTILIZATION
    }

    /// Whether `time` was sampled under its mask, or in a function called from there.
    fn contains_time(&self, file: &str, time: &Time) -> bool {
        let is_masked = |location: &Location| location.line.is_some_and(|line| self.masks_line(line));
        let mut callers = time.callers.iter().flat_map(|stack| stack.get_nearest_locations());
        time.location.file.as_deref() == Some(file) && is_masked(&time.location)
            || callers.any(|caller| {
                caller.file.as_deref().map(get_file_name) == Some(get_file_name(file)) && is_masked(caller)
            })
    }

    /// A branch's first line is its condition, unless that is its only line.
    fn masks_line(&self, line: u32) -> bool {
        let is_condition = self.construct == Construct::Then && self.last_line > self.first_line;
        (self.first_line + u32::from(is_condition)..=self.last_line).contains(&line)
    }

    fn encloses(&self, other: &Self) -> bool {
        match (self.construct, other.construct) {
            (_, Construct::Function) => false,
            _ if self.first_line > other.first_line || other.last_line > self.last_line => false,
            (Construct::Then, Construct::Else) => other.first_line < self.last_line,
            (Construct::Else, Construct::Then) => self.last_line > self.first_line,
            (outer, inner) => outer < inner || (self.first_line, self.last_line) != (other.first_line, other.last_line),
        }
    }

    /// The utilization of the innermost statement or function around it. A `foreach` activates all lanes.
    fn compute_outer_utilization(&self, statements: &[Self]) -> f64 {
        let enclosing_statement = (statements.iter())
            .filter(|other| other.construct != Construct::Function && other.encloses(self))
            .max_by_key(|other| (other.first_line, Reverse(other.last_line), other.construct));
        let find_function = || {
            (statements.iter())
                .filter(|other| other.construct == Construct::Function && other.first_line <= self.first_line)
                .max_by_key(|other| other.first_line)
        };
        (enclosing_statement.or_else(find_function))
            .filter(|_| self.construct != Construct::Foreach)
            .map_or(1.0, |other| other.usage.get_utilization())
    }
}
