//! Distinguishes a significant change from the run-to-run variation of one program.

use crate::Basis;

/// The common relative variation of times on one machine.
const TIME_TOLERANCE: f64 = 0.15;

/// The common relative variation of exact counts.
const COUNT_TOLERANCE: f64 = 0.05;

/// Estimates from bursts are commonly off by a factor of two, and miss cold lines.
const ESTIMATE_TOLERANCE: f64 = 0.75;
const MIN_ESTIMATED_FRACTION: f64 = 0.1;

/// The smallest significant change, as a fraction of the metric's total.
const MIN_FRACTION: f64 = 0.01;
const STANDARD_ERROR_COUNT: f64 = 3.5;

/// Process start-up varies by this much.
const MIN_SAMPLED_SECONDS: f64 = 0.03;

#[derive(Clone, Copy, Default)]
pub struct Sum {
    pub amount: f64,
    basis: Basis,
}

impl Sum {
    pub fn add_amount(&mut self, amount: f64, basis: Basis) {
        self.amount += amount;
        self.basis = match (self.basis, basis) {
            (Basis::Sampled(count), Basis::Sampled(added_count)) => Basis::Sampled(count.saturating_add(added_count)),
            (current, Basis::Counted) => current,
            _ => basis,
        };
    }

    /// `max_total` is the larger of the two profiles' totals of the metric.
    pub fn differs_significantly(self, other: Self, max_total: f64) -> bool {
        let max_amount = self.amount.max(other.amount);
        let mut pooled = self;
        pooled.add_amount(other.amount, other.basis);
        let noise = match pooled.basis {
            _ if [self.basis, other.basis].contains(&Basis::Estimated) => {
                (ESTIMATE_TOLERANCE * max_amount).max(MIN_ESTIMATED_FRACTION * max_total)
            }
            Basis::Sampled(sample_count) => {
                let standard_error = match sample_count {
                    0 => 0.0,
                    _ => (pooled.amount / (sample_count as f64).sqrt()).min(max_amount),
                };
                (TIME_TOLERANCE * max_amount + STANDARD_ERROR_COUNT * standard_error).max(MIN_SAMPLED_SECONDS)
            }
            Basis::Timed => TIME_TOLERANCE * max_amount,
            Basis::Counted | Basis::Estimated => COUNT_TOLERANCE * max_amount,
        };
        (self.amount - other.amount).abs() > noise.max(MIN_FRACTION * max_total)
    }
}
