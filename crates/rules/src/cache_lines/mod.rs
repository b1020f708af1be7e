//! Common code of the rules on cache line utilization: thresholds, estimated savings and evidence.

#[cfg(test)]
pub mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;
use stridescope_profile::units::{format_bytes, format_count};
use stridescope_profile::{AccessStream, AddressSource, Cause, LINE_BYTES, LibraryFunction, Op, Pattern, Severity};

use crate::access_kind::is_chase_leader;
use crate::context::Context;
use crate::rule::{DraftFinding, Rule, build_object_cause, compute_severity};
use crate::source_lines::SourceLine;
use crate::wording::{Address, CpuCost, ObjectLabel, Subject, describe_function};

/// For a profile that does not record the cache size.
const DEFAULT_PRIVATE_CACHE_BYTES: u64 = 1 << 20;

/// Minimum totals of the source lines of one cause: fractions of the whole program, and timer samples.
const MIN_CAUSE_FRACTION: f64 = 0.04;
const MIN_CAUSE_SAVINGS_FRACTION: f64 = 0.02;
const MIN_CAUSE_SAMPLES: f64 = 3.0;

/// A source line with smaller savings is not listed under its cause, unless it has the largest.
const MIN_LINE_SAVINGS_FRACTION: f64 = 0.005;

/// Reordering cannot be expected to raise the cache line utilization above this.
const MAX_LINE_USE: f64 = 0.75;

/// Bounds the savings, so that a source line's arithmetic is not attributed to a rare miss.
const MAX_SECONDS_PER_FETCH: f64 = 400e-9;

/// Samples of a skewed stream, such as a search, show only its hot cache lines. So a fraction of the cache size is
/// enough, and a smaller fraction if each fetch takes `MIN_SECONDS_PER_MISS`, which is longer than a hit could.
const MIN_SAMPLED_FOOTPRINT_RATIO: f64 = 0.5;
const MIN_SLOW_FOOTPRINT_RATIO: f64 = 0.25;
const MIN_SECONDS_PER_MISS: f64 = 12e-9;

/// The message gives the span of an irregular stream if it is more than this multiple of its footprint.
const MIN_SHOWN_SPAN_RATIO: u64 = 2;

/// The parameters of one such rule.
pub struct CacheLineRule {
    pub rule: &'static Rule,
    /// Whether the rule applies to a stream. The second argument has all streams of its source line.
    pub matches: fn(&AccessStream, &[&AccessStream]) -> bool,
    /// Whether the whole miss latency is saved, whatever the cache line utilization.
    pub is_latency_bound: bool,
    /// The subject of a sentence, such as `Irregular loads from x`.
    pub describe_accesses: fn(&CacheLineEvidence) -> String,
    pub format_advice: fn(&CacheLineEvidence) -> String,
}

#[derive(Serialize)]
pub struct CacheLineEvidence<'a> {
    #[serde(skip)]
    rule: &'a CacheLineRule,
    subject: Subject,
    pc: Option<Address>,
    via: Option<&'a str>,
    /// How many source lines `cost` covers.
    line_count: usize,
    #[serde(flatten)]
    cost: CpuCost,
    pub object: ObjectLabel<'a>,
    variable: Option<&'a str>,
    /// The fields that this source line accesses.
    pub fields: Vec<&'a str>,
    pub op: Op,
    pub pattern: Pattern,
    pub address_source: Option<AddressSource>,
    pub stride_bytes: Option<i64>,
    line_use: f64,
    footprint_bytes: u64,
    span_bytes: Option<u64>,
    recorded_accesses: u64,
}

/// The streams of one source line that match the rule on one object.
struct Candidate<'a> {
    line: &'a SourceLine<'a>,
    streams: Vec<&'a AccessStream>,
    /// The fraction of the source line's time that a fix would save.
    wasted_fraction: f64,
}

impl CacheLineRule {
    pub fn evaluate(&self, context: &Context) -> Vec<DraftFinding> {
        let cache_sizes = context.profile.runs.iter().filter_map(|run| run.private_cache_bytes);
        let cache_bytes = cache_sizes.max().unwrap_or(DEFAULT_PRIVATE_CACHE_BYTES);
        let is_timed = context.source_lines.is_timed;
        let mut causes = BTreeMap::<Cause, Vec<Candidate>>::new();
        for candidate in context.source_lines.lines.iter().flat_map(|line| self.find_candidates(line, cache_bytes)) {
            causes.entry(self.build_cause(&candidate)).or_default().push(candidate);
        }
        let mut drafts = Vec::new();
        for (cause, candidates) in &causes {
            let fraction: f64 = candidates.iter().map(|candidate| candidate.line.fraction).sum();
            let savings_fraction: f64 = candidates.iter().map(Candidate::get_savings_fraction).sum();
            let sample_count: f64 = candidates.iter().map(|candidate| candidate.line.sample_count).sum();
            if fraction < MIN_CAUSE_FRACTION
                || savings_fraction < MIN_CAUSE_SAVINGS_FRACTION
                || is_timed && sample_count < MIN_CAUSE_SAMPLES
            {
                continue;
            }
            let severity = compute_severity(savings_fraction);
            let build_draft = |candidate, covered| self.build_draft(candidate, covered, cause, severity, is_timed);
            // The load that leads a pointer chase is what must change, wherever the stall is sampled.
            let leaders = candidates.iter().filter(|candidate| is_chase_leader(candidate.get_main_stream()));
            let leader = leaders.max_by(|a, b| {
                a.get_savings_fraction().total_cmp(&b.get_savings_fraction()).then(a.line.location.cmp(b.line.location))
            });
            if let Some(leader) = leader {
                drafts.push(build_draft(leader, candidates));
                continue;
            }
            let largest = candidates.iter().map(Candidate::get_savings_fraction).fold(0.0, f64::max);
            let min_fraction = MIN_LINE_SAVINGS_FRACTION.min(largest);
            let listed = candidates.iter().filter(|candidate| candidate.get_savings_fraction() >= min_fraction);
            drafts.extend(listed.map(|candidate| build_draft(candidate, std::slice::from_ref(candidate))));
        }
        drafts
    }

    fn find_candidates<'a>(&self, line: &'a SourceLine<'a>, cache_bytes: u64) -> impl Iterator<Item = Candidate<'a>> {
        let line_fetches = count_fetches(&line.streams);
        let is_slow = line.seconds >= line_fetches * MIN_SECONDS_PER_MISS;
        let mut candidates = BTreeMap::new();
        for &stream in &line.streams {
            let Some(line_use) = stream.line_use.filter(|&used| used <= MAX_LINE_USE || self.is_latency_bound) else {
                continue;
            };
            if !exceeds_cache(stream, cache_bytes, is_slow) || !(self.matches)(stream, &line.streams) {
                continue;
            }
            let build_candidate = || Candidate { line, streams: Vec::new(), wasted_fraction: 0.0 };
            let candidate = candidates.entry(&stream.object).or_insert_with(build_candidate);
            candidate.streams.push(stream);
            if line_fetches > 0.0 {
                let wasted_fraction = if self.is_latency_bound { 1.0 } else { 1.0 - line_use };
                candidate.wasted_fraction += count_fetches(&[stream]) / line_fetches * wasted_fraction;
            }
        }
        for candidate in candidates.values_mut().filter(|_| line.seconds > 0.0) {
            let max_seconds = count_fetches(&candidate.streams) * MAX_SECONDS_PER_FETCH;
            candidate.wasted_fraction = candidate.wasted_fraction.min(max_seconds / line.seconds);
        }
        candidates.into_values()
    }

    fn build_cause(&self, candidate: &Candidate) -> Cause {
        let function = describe_function(candidate.line.location);
        let scope = match candidate.line.pc {
            Some(pc) => format!("in {function} at {}", Address(pc)),
            None => format!("in {function}"),
        };
        Cause { scope: Some(scope.into()), ..build_object_cause(self.rule, candidate.streams[0].object.as_ref()) }
    }

    /// `covered` has the candidates whose time is attributed to `candidate`, itself included.
    fn build_draft(
        &self,
        candidate: &Candidate,
        covered: &[Candidate],
        cause: &Cause,
        severity: Severity,
        is_timed: bool,
    ) -> DraftFinding {
        let line = candidate.line;
        let stream = candidate.get_main_stream();
        let sum_covered = |get_value: fn(&Candidate) -> f64| covered.iter().map(get_value).sum::<f64>();
        let cpu_seconds = sum_covered(|candidate| candidate.line.seconds);
        let evidence = CacheLineEvidence {
            rule: self,
            subject: match (line.location.line, &line.location.function, line.pc) {
                (Some(_), ..) => Subject::Line,
                (None, Some(_), _) => Subject::Function,
                (None, None, Some(_)) => Subject::Instruction,
                (None, None, None) => Subject::Module,
            },
            pc: line.pc.map(Address),
            via: line.via.map(LibraryFunction::get_name),
            line_count: covered.len(),
            cost: CpuCost {
                cpu_seconds: is_timed.then_some(cpu_seconds),
                fraction: sum_covered(|candidate| candidate.line.fraction),
            },
            object: ObjectLabel(stream.object.as_ref()),
            variable: ObjectLabel(stream.object.as_ref()).get_variable(),
            fields: candidate.list_fields(),
            op: stream.op,
            pattern: stream.pattern,
            address_source: stream.address_source,
            stride_bytes: get_constant_stride(stream),
            line_use: stream.line_use.unwrap_or(0.0),
            footprint_bytes: stream.footprint_bytes.unwrap_or(0),
            span_bytes: stream.span_bytes,
            recorded_accesses: candidate.streams.iter().map(|stream| stream.recorded).fold(0, u64::saturating_add),
        };
        let savings_fraction = sum_covered(|candidate| candidate.get_savings_fraction());
        let advice = (self.format_advice)(&evidence);
        DraftFinding {
            severity,
            seconds: (cpu_seconds > 0.0)
                .then(|| sum_covered(|candidate| candidate.line.seconds * candidate.wasted_fraction)),
            reorders_accesses: true,
            callers: line
                .format_callers()
                .or_else(|| covered.iter().find_map(|candidate| candidate.line.format_callers())),
            ..DraftFinding::new(self.rule, line.location, savings_fraction, &evidence, advice, cause.clone())
        }
    }
}

impl Candidate<'_> {
    fn list_fields(&self) -> Vec<&str> {
        let counts = self.streams.iter().flat_map(|stream| &stream.instructions);
        Vec::from_iter(BTreeSet::from_iter(counts.filter_map(|count| count.field.as_deref())))
    }

    /// Of the whole program.
    fn get_savings_fraction(&self) -> f64 {
        self.line.fraction * self.wasted_fraction
    }

    /// The stream that leads a pointer chase, or else the one with the most fetches.
    fn get_main_stream(&self) -> &AccessStream {
        let get_key = |stream: &&AccessStream| (is_chase_leader(stream), count_fetches(&[stream]) as u64);
        self.streams.iter().copied().max_by_key(get_key).unwrap_or(self.streams[0])
    }
}

impl CacheLineEvidence<'_> {
    /// For a gather or scatter. An indirection is stated only if the code was seen to have one.
    pub fn describe_irregularity(&self) -> &'static str {
        if self.address_source.is_some() { "Indirect, irregular" } else { "Irregular" }
    }
}

impl fmt::Display for CacheLineEvidence<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.line_count {
            1 => write!(out, "The {}", self.subject.describe(self.pc))?,
            _ => write!(out, "Including the lines that access the same nodes, the line")?,
        }
        write!(out, " {}", self.cost.describe("memory traffic"))?;
        self.via.iter().try_for_each(|function| write!(out, " in {function}"))?;
        write!(
            out,
            ". {} use {:.0} B of each {LINE_BYTES} B cache line, over a footprint of about {}",
            (self.rule.describe_accesses)(self),
            self.line_use * LINE_BYTES as f64,
            format_bytes(self.footprint_bytes),
        )?;
        let is_sparse = |span_bytes: &u64| {
            self.pattern == Pattern::Irregular && span_bytes / MIN_SHOWN_SPAN_RATIO > self.footprint_bytes
        };
        if let Some(span_bytes) = self.span_bytes.filter(is_sparse) {
            write!(out, " in a range of {}", format_bytes(span_bytes))?;
        }
        write!(out, " ({} accesses recorded).", format_count(self.recorded_accesses))
    }
}

/// The stride of the innermost loop that skips elements, in bytes.
pub fn get_constant_stride(stream: &AccessStream) -> Option<i64> {
    match stream.pattern {
        Pattern::Strided => stream.stride_bytes,
        Pattern::Unit => stream.outer_stride_bytes,
        Pattern::Uniform | Pattern::Irregular => None,
    }
}

fn count_fetches(streams: &[&AccessStream]) -> f64 {
    streams.iter().map(|stream| stream.fetched_lines.unwrap_or(0.0)).sum()
}

/// An irregular stream that stays in one tile at a time hits in the cache, whatever its total footprint.
fn exceeds_cache(stream: &AccessStream, cache_bytes: u64, is_slow: bool) -> bool {
    let compute_ratio = |bytes: Option<u64>| bytes.unwrap_or(0) as f64 / cache_bytes as f64;
    let footprint_ratio = compute_ratio(stream.footprint_bytes);
    if stream.pattern != Pattern::Irregular {
        return footprint_ratio > 1.0;
    }
    let min_footprint_ratio = match (stream.is_exact, is_slow) {
        (true, _) => 1.0,
        (false, true) => MIN_SLOW_FOOTPRINT_RATIO,
        (false, false) => MIN_SAMPLED_FOOTPRINT_RATIO,
    };
    compute_ratio(stream.span_bytes) > 1.0 && footprint_ratio > min_footprint_ratio
}
