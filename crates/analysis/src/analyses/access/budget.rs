//! Decides which batches, of bursts or of a trace, are also analysed in program order as trace segments.

/// Dataflow is tracked until each block or instruction has run this often in it.
pub const DATAFLOW_EXECUTIONS: u32 = 200;

/// The capacity of a thread's budget, in segments.
const MAX_CONSECUTIVE_SEGMENTS: u32 = 48;

/// How many batches replenish the budget by one segment, in a sampled run and in an exact one.
const SAMPLED_BATCHES_PER_SEGMENT: u32 = 3;
const EXACT_BATCHES_PER_SEGMENT: u32 = 128;

/// Code that has run this often outside any segment gets one, whatever the budget.
const OVERDUE_EXECUTIONS: u64 = 8192;

/// A token bucket, as a segment costs about as much as 12 batches.
#[derive(Default)]
pub struct SegmentBudget {
    /// The cost of the segments so far, in batches, less the replenishment since.
    debt: u32,
}

/// The executions of one block or instruction that accesses arrays.
#[derive(Clone, Copy)]
pub struct Executions {
    /// Including the current batch.
    pub total: u64,
    pub in_segments: u64,
    pub in_batch: usize,
}

impl SegmentBudget {
    /// Call it once for each batch. Code is due while `in_segments` is below a multiple of the square root of `total`.
    pub fn request_segment(&mut self, batch: impl Iterator<Item = Executions> + Clone, is_exact: bool) -> bool {
        let segment_cost = if is_exact { EXACT_BATCHES_PER_SEGMENT } else { SAMPLED_BATCHES_PER_SEGMENT };
        self.debt = self.debt.saturating_sub(1);
        if batch.clone().any(|code| code.in_segments < 2 && code.total >= OVERDUE_EXECUTIONS && code.in_batch >= 64) {
            return true;
        }
        let used_quarters = self.debt / segment_cost * 4 / MAX_CONSECUTIVE_SEGMENTS;
        // The threshold rises as the budget drains, which reserves the last segments for loops that have had none.
        let Some(&min_demand) = [1, 128, 1024, 1024].get(used_quarters as usize) else { return false };
        let scale = if is_exact { 64 } else { 1024 };
        let due_code = batch
            .filter(|code| code.in_batch > 1 && code.in_segments.saturating_pow(2) < code.total.saturating_mul(scale));
        let demand: usize =
            due_code.map(|code| code.in_batch.min(256) * if code.in_segments == 0 { 16 } else { 1 }).sum();
        let is_granted = demand >= min_demand;
        self.debt += if is_granted { segment_cost } else { 0 };
        is_granted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exhausted_budget_grants_only_overdue_code_until_it_is_replenished() {
        let mut budget = SegmentBudget::default();
        let mut request = |total, in_batch| {
            budget.request_segment([Executions { total, in_segments: 0, in_batch }].into_iter(), true)
        };
        let granted_count = (0..100).filter(|_| request(1000, 1000)).count();
        assert_eq!(granted_count, MAX_CONSECUTIVE_SEGMENTS as usize + 1);
        assert!(request(OVERDUE_EXECUTIONS, 64));
        assert!(!request(OVERDUE_EXECUTIONS, 63));
        let later_count = (0..10 * EXACT_BATCHES_PER_SEGMENT).filter(|_| request(1000, 1000)).count();
        assert_eq!(later_count, 10);
    }
}
