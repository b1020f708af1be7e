//! `fault-churn`: memory that is returned to the kernel when it is freed, and so takes redundant page faults.

mod heap_trim;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;
use stridescope_profile::faults::{group_faults_by_object, select_largest_group, sum_fault_counts};
use stridescope_profile::units::{format_bytes, format_count, format_plural, format_seconds};
use stridescope_profile::{Fault, Object, PAGE_BYTES, Profile, Resource, RuleDescription};

use crate::context::Context;
use crate::rule::{DraftFinding, Rule, build_object_cause};
use crate::source_lines::count_samples;
use crate::wording::ObjectLabel;

/// A page that is read and then written faults twice.
const MIN_FAULTS_PER_PAGE: u64 = 3;

/// The redundant faults of all allocation sites must reach this count, and this fraction of the CPU time.
const MIN_FAULT_COUNT: u64 = 2000;
const MIN_SAVINGS_FRACTION: f64 = 0.03;

/// A site with smaller savings is not listed, unless it has the largest.
const MIN_LISTED_FRACTION: f64 = 0.003;

/// With fewer timer samples inside page faults, a fault is assumed to have the default cost.
const MIN_FAULT_SAMPLES: u64 = 5;
const DEFAULT_SECONDS_PER_FAULT: f64 = 0.5e-6;

pub static RULE: Rule = Rule {
    description: RuleDescription {
        name: "fault-churn",
        resource: Resource::Cpu,
        figure: None,
        meaning: "Memory is freed and allocated again, so the kernel repeatedly maps and zeroes the same pages.",
        before: &[
            "for (step = 0; step < steps; step++) {",
            "    double *work = malloc(bytes);",
            "    advance(work);",
            "    free(work);",
            "}",
        ],
        after: &[
            "double *work = malloc(bytes);",
            "for (step = 0; step < steps; step++)",
            "    advance(work);",
            "free(work);",
        ],
    },
    evaluate: |context, _| evaluate_rule(context),
};

#[derive(Serialize)]
struct ChurnEvidence<'a> {
    object: ObjectLabel<'a>,
    faults: u64,
    redundant_faults: u64,
    allocations: u64,
    peak_bytes: u64,
    seconds_per_fault: f64,
    /// Whether some of the faults are in no tracked block.
    heap_trimmed: bool,
    /// False if a heap that grew and shrank once would look the same.
    reuse_proved: bool,
}

/// The allocations of one source line, in all processes.
struct Candidate<'a> {
    object: &'a Object,
    redundant_faults: u64,
    rows: Vec<&'a Fault>,
}

fn evaluate_rule(context: &Context) -> Vec<DraftFinding> {
    let &Context { profile, cpu_seconds, .. } = context;
    let candidates = find_candidates(profile);
    let seconds_per_fault = estimate_seconds_per_fault(profile);
    let fault_counts = || candidates.iter().map(|candidate| candidate.redundant_faults);
    let total_faults = fault_counts().fold(0, u64::saturating_add);
    let total_seconds = total_faults as f64 * seconds_per_fault;
    if total_faults < MIN_FAULT_COUNT || total_seconds < MIN_SAVINGS_FRACTION * cpu_seconds || cpu_seconds == 0.0 {
        return Vec::new();
    }
    let max_faults = fault_counts().max();
    let other_sites = match candidates.len() {
        1 => String::new(),
        site_count => format!(
            " That covers all {site_count} allocation sites with redundant page faults, whose faults take {} of CPU \
             time.",
            format_seconds(total_seconds)
        ),
    };
    let build_draft = |&Candidate { object, redundant_faults, ref rows }: &Candidate| {
        let seconds = redundant_faults as f64 * seconds_per_fault;
        let savings_fraction = seconds / cpu_seconds;
        if savings_fraction < MIN_LISTED_FRACTION && Some(redundant_faults) != max_faults {
            return None;
        }
        let main_row = select_largest_group(rows, |row| &row.location).into_iter().max_by_key(|row| row.count)?;
        let heap_trimmed = rows.iter().any(|row| row.object.is_none());
        let evidence = ChurnEvidence {
            object: ObjectLabel(Some(&object.object)),
            faults: sum_fault_counts(rows),
            redundant_faults,
            allocations: object.allocations,
            peak_bytes: object.peak_bytes,
            seconds_per_fault,
            heap_trimmed,
            reuse_proved: !heap_trimmed || heap_trim::is_reuse_proved(profile, object),
        };
        let advice = format!(
            "Allocate {} once, outside the loop, and reuse it. If it comes from malloc, \
             MALLOC_TRIM_THRESHOLD_=1073741824 and MALLOC_MMAP_THRESHOLD_=33554432 in the environment make glibc \
             retain freed blocks of up to 32 MiB, with no change to the code.{other_sites}",
            evidence.object
        );
        let cause = build_object_cause(&RULE, Some(&object.object));
        Some(DraftFinding {
            seconds: Some(seconds),
            callers: main_row.callers.as_ref().map(|stack| stack.format_callers()),
            ..DraftFinding::new(&RULE, &main_row.location, savings_fraction, &evidence, advice, cause)
        })
    };
    candidates.iter().filter_map(build_draft).collect()
}

fn find_candidates(profile: &Profile) -> Vec<Candidate<'_>> {
    let mut faults = group_faults_by_object(profile);
    heap_trim::add_untracked_faults(profile, &mut faults);
    // A large job has one row for the ranks that reallocate an object, and one for those that do not.
    let mut objects = BTreeMap::<_, Vec<&Object>>::new();
    profile.objects.iter().for_each(|row| objects.entry((row.process, &row.object)).or_default().push(row));
    let mut candidates = BTreeMap::new();
    for (key, objects) in objects {
        let Some((rows, &object)) = faults.get(&key).zip(objects.iter().find(|row| row.is_reallocated())) else {
            continue;
        };
        // An unaligned block spans one more page.
        let count_pages =
            |row: &&Object| (row.peak_bytes.div_ceil(PAGE_BYTES) + 1).saturating_mul(row.count_processes());
        let total_pages = objects.iter().map(count_pages).fold(0, u64::saturating_add);
        let reallocated_pages =
            objects.iter().filter(|row| row.is_reallocated()).map(count_pages).fold(0, u64::saturating_add);
        let redundant_faults = sum_fault_counts(rows).saturating_sub(total_pages);
        if redundant_faults / (MIN_FAULTS_PER_PAGE - 1) >= reallocated_pages {
            let candidate =
                candidates.entry(&object.object).or_insert(Candidate { object, redundant_faults: 0, rows: Vec::new() });
            candidate.redundant_faults = candidate.redundant_faults.saturating_add(redundant_faults);
            candidate.rows.extend(rows);
        }
    }
    candidates.into_values().collect()
}

fn estimate_seconds_per_fault(profile: &Profile) -> f64 {
    let fault_times = profile.time.iter().filter(|time| time.is_fault);
    if count_samples(fault_times.clone()) < MIN_FAULT_SAMPLES {
        return DEFAULT_SECONDS_PER_FAULT;
    }
    let minor_faults = profile.faults.iter().filter(|row| &*row.kind == Fault::MINOR);
    fault_times.map(|time| time.cpu_seconds).sum::<f64>()
        / minor_faults.map(|row| row.count as f64).sum::<f64>().max(1.0)
}

impl fmt::Display for ChurnEvidence<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let object = self.object;
        let faults = format_count(self.faults);
        let peak = format_bytes(self.peak_bytes);
        let microseconds = self.seconds_per_fault * 1e6;
        if !self.heap_trimmed {
            return write!(
                out,
                "The line takes redundant page faults in {object}: {faults} page faults in {} with a peak of {peak}, \
                 at about {microseconds:.1} microseconds each. Freed memory is returned to the kernel.",
                format_plural(self.allocations, "allocation", "allocations"),
            );
        }
        write!(
            out,
            "The heap is trimmed when {object} is freed, and faults in again: {faults} page faults, including those \
             inside the allocator, for a tracked peak of {peak}, at about {microseconds:.1} microseconds each."
        )?;
        if !self.reuse_proved {
            write!(
                out,
                " Only a sample of the blocks was tracked; --exact shows whether the heap just grew and shrank once."
            )?;
        }
        Ok(())
    }
}
