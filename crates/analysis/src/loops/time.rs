//! Attributes timer samples to the loops on their stacks.

use rustc_hash::{FxHashMap, FxHashSet};
use stridescope_profile::{ExecutionContext, Loop, LoopActivity, LoopTotals};
use stridescope_protocol::region::RegionTag;
use stridescope_symbols::{SiteId, Symbolizer};

use super::{LoopId, LoopTable};

/// One thread's time, by loop, enclosing loop and region.
#[derive(Default)]
pub struct LoopTimes {
    totals: FxHashMap<(LoopId, LoopId, RegionTag), LoopTotals>,
    /// Buffers for one stack.
    chain: Vec<LoopId>,
    counted: FxHashSet<Loop>,
}

/// The samples of one stack.
pub struct StackTime {
    pub region: RegionTag,
    pub seconds: f64,
    pub samples: u64,
    /// Whether the thread was in the OpenMP or MPI runtime, which is no loop's own time.
    pub is_waiting: bool,
}

impl LoopTable {
    /// The loop that `leaf` runs in. `calls` are the user's, innermost first, and are read only as far as needed.
    pub fn attribute_stack(
        &mut self,
        leaf: SiteId,
        calls: impl Iterator<Item = SiteId>,
        symbolizer: &mut Symbolizer,
    ) -> LoopId {
        let own = self.find_site_loop(leaf, symbolizer);
        let mut calls = calls.peekable();
        let caller = calls.peek().copied().unwrap_or(SiteId::UNKNOWN);
        let mut outer = calls.take_while(|_| own == LoopId::NONE).map(|call| self.find_site_loop(call, symbolizer));
        let enclosing = outer.find(|&id| id != LoopId::NONE).unwrap_or_default();
        self.attribute_code(own, leaf, caller, enclosing, symbolizer)
    }
}

impl LoopTimes {
    /// `sites` has the instruction, and then all its calls.
    pub fn add_stack(&mut self, sites: &[SiteId], time: StackTime, loops: &mut LoopTable, symbolizer: &mut Symbolizer) {
        let Some((&leaf, calls)) = sites.split_first() else { return };
        let calls: Vec<_> = calls.iter().copied().filter(|&call| symbolizer.is_user_code(call)).collect();
        let own = loops.attribute_stack(leaf, calls.iter().copied(), symbolizer);
        let is_own_frame = loops.find_site_loop(leaf, symbolizer) != LoopId::NONE && !time.is_waiting;
        self.chain.clear();
        self.chain.extend(loops.list_ancestors(own).filter(|_| is_own_frame));
        for call in calls {
            let id = loops.find_site_loop(call, symbolizer);
            self.chain.extend(loops.list_ancestors(id));
        }
        // A recursive loop counts once, under the loop that contains its outermost call.
        self.counted.clear();
        let mut enclosing = LoopId::NONE;
        for &id in self.chain.iter().rev() {
            if loops.get_loop(id).is_some_and(|source_loop| self.counted.insert(source_loop)) {
                self.totals.entry((id, enclosing, time.region)).or_default().total_seconds += time.seconds;
            }
            enclosing = id;
        }
        if let Some(&innermost) = self.chain.first().filter(|_| !time.is_waiting) {
            let key = (innermost, self.chain.get(1).copied().unwrap_or_default(), time.region);
            let totals = self.totals.entry(key).or_default();
            totals.self_seconds += time.seconds;
            totals.samples += time.samples;
        }
    }

    /// `is_exact` says that rows without counts leave the loop's counts exact.
    pub fn build_rows(
        self,
        loops: &LoopTable,
        is_exact: bool,
        build_context: impl Fn(RegionTag) -> ExecutionContext,
    ) -> Vec<LoopActivity> {
        let build_row = |((id, enclosing, region), totals): (_, LoopTotals)| {
            let totals = LoopTotals { is_exact, ..totals };
            Some(LoopActivity::new(loops.get_loop(id)?, loops.get_loop(enclosing), build_context(region), totals))
        };
        self.totals.into_iter().filter_map(build_row).collect()
    }
}
