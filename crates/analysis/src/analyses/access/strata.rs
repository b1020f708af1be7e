//! Corrects sampled counts by post-stratification, and estimates their error.
//!
//! Only one timer sample in many starts a burst, so the time that a loop's bursts represent is a noisy estimate of its
//! time. All the samples give a better one. A stratum is the loop in which a sample, and so a burst, begins.

use rustc_hash::FxHashMap;
use stridescope_profile::{Loop, LoopActivity, Profile};

use crate::loops::{LoopId, LoopTable};

/// The relative deviation of one burst's rate that is assumed in addition to the observed one.
const PRIOR_RATE_DEVIATION: f64 = 0.1;

#[derive(Default)]
pub struct Strata(FxHashMap<LoopId, Stratum>);

#[derive(Default)]
struct Stratum {
    sampled_seconds: f64,
    sampled_squares: f64,
    burst_count: u32,
    represented_seconds: f64,
    represented_squares: f64,
    by_loop: FxHashMap<LoopId, Moments>,
}

/// Sums over bursts of a loop's scaled instructions: alone, squared, times the represented seconds, and times the
/// relative error of the scaling.
#[derive(Default)]
struct Moments {
    sum: f64,
    squares: f64,
    products: f64,
    errors: f64,
}

#[derive(Clone, Copy, Default)]
struct Correction {
    uncorrected: f64,
    corrected: f64,
    variance: f64,
    bias: f64,
}

impl Strata {
    pub fn add_sample(&mut self, stratum: LoopId, seconds: f64) {
        let stratum = self.0.entry(stratum).or_default();
        stratum.sampled_seconds += seconds;
        stratum.sampled_squares += seconds * seconds;
    }

    pub fn add_burst(&mut self, stratum: LoopId, represented_seconds: f64, error: f64, instructions: &[(LoopId, f64)]) {
        let stratum = self.0.entry(stratum).or_default();
        stratum.burst_count += 1;
        stratum.represented_seconds += represented_seconds;
        stratum.represented_squares += represented_seconds * represented_seconds;
        for &(id, count) in instructions {
            let moments = stratum.by_loop.entry(id).or_default();
            moments.sum += count;
            moments.squares += count * count;
            moments.errors += count * error;
            moments.products += count * represented_seconds;
        }
    }

    /// Scales the counts of loops, and those of their access streams.
    pub fn correct_counts(&self, loops: &LoopTable, profile: &mut Profile) {
        let corrections = self.compute_corrections(loops);
        let scale = |count: &mut u64, factor: f64| *count = (*count as f64 * factor).round() as u64;
        for row in &mut profile.loops {
            let Some(correction) = corrections.get(&row.source_loop) else { continue };
            let factor = correction.corrected / correction.uncorrected;
            let totals = &mut row.totals;
            let counts = [
                &mut totals.entries,
                &mut totals.iterations,
                &mut totals.flops,
                &mut totals.accesses,
                &mut totals.l1_bytes,
                &mut totals.instructions,
            ];
            counts.into_iter().flatten().for_each(|count| scale(count, factor));
            let instructions = totals.instructions.unwrap_or(0) as f64;
            totals.instruction_variance = correction.variance * instructions / correction.corrected;
            totals.instruction_bias = correction.bias * instructions / correction.corrected;
            totals.entry_variance *= factor * factor;
            totals.iteration_variance *= factor * factor;
        }
        complete_entries(&mut profile.loops, &corrections);
        for stream in &mut profile.streams {
            let Some(correction) = stream.source_loop.as_ref().and_then(|source_loop| corrections.get(source_loop))
            else {
                continue;
            };
            let factor = correction.corrected / correction.uncorrected;
            stream
                .instructions
                .iter_mut()
                .flat_map(|count| [&mut count.accesses, &mut count.bytes])
                .for_each(|count| scale(count, factor));
            stream.fetched_lines = stream.fetched_lines.map(|line_count| line_count * factor);
        }
    }

    fn compute_corrections(&self, loops: &LoopTable) -> FxHashMap<Loop, Correction> {
        let observed =
            || self.0.values().filter(|stratum| stratum.represented_seconds > 0.0 && stratum.sampled_seconds > 0.0);
        let total_seconds: f64 = self.0.values().map(|stratum| stratum.sampled_seconds).sum();
        let mut seen_instructions = FxHashMap::<LoopId, f64>::default();
        for (&id, moments) in observed().flat_map(|stratum| &stratum.by_loop) {
            *seen_instructions.entry(id).or_default() += moments.sum;
        }
        let mut corrections = FxHashMap::<Loop, Correction>::default();
        for stratum in observed() {
            // A stratum in which no burst began adds its time to those whose bursts ran into it.
            let adopt_seconds = |(id, moments): (&LoopId, &Moments)| {
                let other = self.0.get(id).filter(|other| other.burst_count == 0)?;
                Some(other.sampled_seconds * moments.sum / seen_instructions[id])
            };
            let seconds = stratum.sampled_seconds + stratum.by_loop.iter().filter_map(adopt_seconds).sum::<f64>();
            let time_variance =
                stratum.sampled_squares / stratum.sampled_seconds * seconds * (1.0 - seconds / total_seconds).max(0.0);
            let burst_count = f64::from(stratum.burst_count);
            for (&id, moments) in &stratum.by_loop {
                let Some(source_loop) = loops.get_loop(id) else { continue };
                let rate = moments.sum / stratum.represented_seconds;
                let residual =
                    moments.squares - 2.0 * rate * moments.products + rate * rate * stratum.represented_squares;
                let rate_variance = residual.max(0.0) / stratum.represented_seconds.powi(2) * burst_count
                    / (burst_count - 1.0).max(1.0)
                    + (PRIOR_RATE_DEVIATION * rate).powi(2) / burst_count;
                let correction = corrections.entry(source_loop).or_default();
                correction.uncorrected += moments.sum;
                correction.corrected += seconds * rate;
                correction.bias += seconds * moments.errors / stratum.represented_seconds;
                correction.variance += rate * rate * time_variance + seconds * seconds * rate_variance;
            }
        }
        corrections
    }
}

/// A thread whose bursts show no trip count gets that of the other threads. Without any, a loop's entries are unknown.
fn complete_entries(rows: &mut [LoopActivity], sampled: &FxHashMap<Loop, Correction>) {
    let mut known = FxHashMap::<Loop, (f64, f64, f64)>::default();
    for row in rows.iter().filter(|row| row.totals.entries.is_some()) {
        let (entries, variance, instructions) = known.entry(row.source_loop.clone()).or_default();
        *entries += row.totals.entries.unwrap_or(0) as f64;
        *variance += row.totals.entry_variance;
        *instructions += row.totals.instructions.unwrap_or(0) as f64;
    }
    for row in rows.iter_mut().filter(|row| sampled.contains_key(&row.source_loop)) {
        let totals = &mut row.totals;
        match (known.get(&row.source_loop), totals.instructions) {
            (Some((0.0, ..)), _) => totals.entries = None,
            (Some(&(entries, variance, instructions)), Some(own)) if totals.entries.is_none() => {
                let ratio = own as f64 / instructions.max(1.0);
                totals.entries = Some((ratio * entries).round() as u64);
                totals.entry_variance = ratio * (2.0 + ratio) * variance;
            }
            _ => {}
        }
    }
}
