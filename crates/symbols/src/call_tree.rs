//! The calling contexts of a run, within a budget.
//!
//! Recursion gives almost every sample a context of its own. So only the nearest calls are always kept. The outer
//! ones are paid from a budget that grows with the rows that the nearest calls need, which bounds a profile's size.

use std::hash::Hash;

use rustc_hash::{FxHashMap, FxHashSet};
use stridescope_profile::NEAREST_CALLER_COUNT;

use crate::SiteId;

/// A library's time is attributed to the first call, so the nearest callers need one more.
const NEAREST_CALL_COUNT: usize = NEAREST_CALLER_COUNT + 1;

/// The unit of the budget is one node. Each row of the nearest calls adds one.
const INITIAL_BUDGET: i64 = 16_384;
const ROW_COST: i64 = 2;

/// The part of the budget that recursive paths cannot use, so that they leave some for a later phase.
const RESERVED_BUDGET: i64 = INITIAL_BUDGET - 2048;

/// For [`CallTree::insert_whole_path`]: how many nodes recursive paths may add, and all paths.
const MAX_RECURSIVE_NODE_COUNT: usize = 4096;
const MAX_WHOLE_NODE_COUNT: usize = 65_536;

/// Enough to get from the start of a thread to the first call in `main`.
const OUTERMOST_CALL_COUNT: usize = 4;

/// A sequence of calls. The default is empty.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct CallPathId(u32);

pub struct CallTree {
    /// The innermost call and the remaining path, by id less one.
    nodes: Vec<(SiteId, CallPathId)>,
    ids: FxHashMap<(SiteId, CallPathId), CallPathId>,
    budget: i64,
    recursive_node_count: usize,
}

/// A value for each key and calling context.
pub struct ContextMap<K, V> {
    values: FxHashMap<(K, CallPathId), V>,
    /// The rows that the nearest calls alone would give.
    nearest_keys: FxHashSet<(K, CallPathId)>,
}

impl Default for CallTree {
    fn default() -> Self {
        Self::with_budget(INITIAL_BUDGET)
    }
}

impl CallTree {
    pub(crate) fn with_budget(budget: i64) -> Self {
        Self { nodes: Vec::new(), ids: FxHashMap::default(), budget, recursive_node_count: 0 }
    }

    /// Adds a row's node to the budget. Returns the path of `calls`, or of the nearest calls if it exceeds the budget.
    pub(crate) fn insert_row_path(&mut self, calls: Option<&[SiteId]>) -> Option<CallPathId> {
        self.budget += 1;
        calls.map(|calls| self.try_insert_path(calls, 0).unwrap_or_else(|| self.insert_nearest_calls(calls)))
    }

    /// Ignores the budget. After much recursion a new path keeps only the outermost of each repeated call, which still
    /// gives every function and loop its total time. In a full tree it keeps only its two ends.
    pub fn insert_whole_path(&mut self, calls: &[SiteId]) -> CallPathId {
        self.find_path(calls).unwrap_or_else(|missing_count| {
            let (nearest, outer) = calls.split_at(calls.len().min(NEAREST_CALL_COUNT));
            let mut seen = FxHashSet::default();
            let mut kept: Vec<_> = outer.iter().rev().copied().filter(|&call| seen.insert(call)).collect();
            if kept.len() < outer.len() && self.recursive_node_count < MAX_RECURSIVE_NODE_COUNT {
                self.recursive_node_count += missing_count;
                return self.insert_path(calls);
            }
            let join_calls = |kept: &[SiteId]| {
                let marker = (kept.len() < outer.len()).then_some(&SiteId::TRUNCATED);
                nearest.iter().chain(marker).chain(kept.iter().rev()).copied().collect::<Vec<_>>()
            };
            if self.nodes.len() >= MAX_WHOLE_NODE_COUNT && self.find_path(&join_calls(&kept)).is_err() {
                kept.truncate(OUTERMOST_CALL_COUNT);
            }
            self.insert_path(&join_calls(&kept))
        })
    }

    /// The innermost first.
    pub fn list_calls(&self, path: CallPathId) -> impl Iterator<Item = SiteId> + Clone {
        let get_node = |path: CallPathId| Some(self.nodes[path.0.checked_sub(1)? as usize]);
        std::iter::successors(get_node(path), move |&(_, parent)| get_node(parent)).map(|(call, _)| call)
    }

    /// The id of `calls`, or else how many nodes it lacks.
    fn find_path(&self, calls: &[SiteId]) -> Result<CallPathId, usize> {
        let find_child = |parent, (index, &call)| self.ids.get(&(call, parent)).copied().ok_or(index + 1);
        calls.iter().enumerate().rev().try_fold(CallPathId::default(), find_child)
    }

    fn insert_path(&mut self, calls: &[SiteId]) -> CallPathId {
        calls.iter().rev().fold(CallPathId::default(), |parent, &call| {
            *self.ids.entry((call, parent)).or_insert_with(|| {
                self.nodes.push((call, parent));
                CallPathId(self.nodes.len() as u32)
            })
        })
    }

    /// The id of `calls` if the budget covers its new nodes and `extra_cost`.
    fn try_insert_path(&mut self, calls: &[SiteId], extra_cost: i64) -> Option<CallPathId> {
        let cost = self.find_path(calls).err().unwrap_or(0) as i64 + extra_cost;
        let is_recursive = || (1..calls.len()).any(|index| calls[..index].contains(&calls[index]));
        let remainder = self.budget - cost;
        (cost == 0 || remainder >= RESERVED_BUDGET || remainder >= 0 && !is_recursive()).then(|| {
            self.budget -= cost;
            self.insert_path(calls)
        })
    }

    fn insert_nearest_calls(&mut self, calls: &[SiteId]) -> CallPathId {
        match calls.get(..NEAREST_CALL_COUNT).filter(|nearest| nearest.len() < calls.len()) {
            Some(nearest) => self.insert_path(&[nearest, &[SiteId::TRUNCATED]].concat()),
            None => self.insert_path(calls),
        }
    }
}

impl<K, V> Default for ContextMap<K, V> {
    fn default() -> Self {
        Self { values: FxHashMap::default(), nearest_keys: FxHashSet::default() }
    }
}

impl<K: Copy + Eq + Hash, V: Default> ContextMap<K, V> {
    /// The value for `key` under `calls`, innermost first. Past the budget, it is that of the nearest calls.
    pub fn get_or_default(&mut self, key: K, calls: &[SiteId], tree: &mut CallTree) -> &mut V {
        let known = tree.find_path(calls).ok().filter(|&path| self.values.contains_key(&(key, path)));
        let path = known.unwrap_or_else(|| {
            let nearest = tree.insert_nearest_calls(calls);
            let is_new_key = self.nearest_keys.insert((key, nearest));
            let row_cost = if is_new_key { 0 } else { ROW_COST };
            tree.budget += i64::from(is_new_key);
            tree.try_insert_path(calls, row_cost).unwrap_or_else(|| {
                // The row of the nearest calls cannot be denied, so it may overdraw the budget.
                tree.budget -= if self.values.contains_key(&(key, nearest)) { 0 } else { row_cost };
                nearest
            })
        });
        self.values.entry((key, path)).or_default()
    }

    pub fn iter(&self) -> impl Iterator<Item = (K, CallPathId, &V)> {
        self.values.iter().map(|(&(key, path), value)| (key, path, value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn contexts_that_differ_in_outer_calls_stay_apart() {
        let mut tree = CallTree::default();
        let mut counts = ContextMap::<u8, u32>::default();
        for outermost in [8, 9, 9] {
            *counts.get_or_default(0, &[1, 2, 3, 4, 5, outermost].map(SiteId), &mut tree) += 1;
        }
        let list_sites = |path| tree.list_calls(path).map(|call| call.0).collect::<Vec<_>>();
        let mut rows: Vec<_> = counts.iter().map(|(_, path, &count)| (list_sites(path), count)).collect();
        rows.sort();
        assert_eq!(rows, [(vec![1, 2, 3, 4, 5, 8], 1), (vec![1, 2, 3, 4, 5, 9], 2)]);
    }

    #[test]
    fn binary_recursion_stays_within_the_budget_and_loses_no_sample() {
        let mut tree = CallTree::default();
        let mut counts = ContextMap::<u8, u32>::default();
        for sample in 0..20_000u32 {
            let calls: Vec<_> = (0..30).map(|bit| SiteId(2 + (sample.wrapping_mul(0x9e37_79b9) >> bit & 1))).collect();
            *counts.get_or_default(0, &calls, &mut tree) += 1;
        }
        assert_eq!(counts.iter().map(|(.., count)| count).sum::<u32>(), 20_000);
        assert!(counts.iter().all(|(_, path, _)| tree.list_calls(path).count() >= NEAREST_CALL_COUNT));
        assert!(tree.nodes.len() + counts.iter().count() < (INITIAL_BUDGET - RESERVED_BUDGET) as usize + 100);

        let later_calls: Vec<_> = (10..30).map(SiteId).collect();
        *counts.get_or_default(1, &later_calls, &mut tree) += 1;
        let (_, path, _) = counts.iter().find(|&(key, ..)| key == 1).unwrap();
        assert!(tree.list_calls(path).eq(later_calls));
    }

    #[test]
    fn whole_paths_stay_bounded_and_keep_every_distinct_call() {
        let mut tree = CallTree::default();
        let outer_calls = Vec::from_iter((10..20).map(SiteId));
        let mut path = CallPathId::default();
        for sample in 0..20_000u32 {
            let recursive_calls = (0..30).map(|bit| SiteId(2 + (sample.wrapping_mul(0x9e37_79b9) >> bit & 1)));
            path = tree.insert_whole_path(&Vec::from_iter(recursive_calls.chain(outer_calls.iter().copied())));
        }
        assert!(tree.nodes.len() < MAX_RECURSIVE_NODE_COUNT + 200);
        let calls = Vec::from_iter(tree.list_calls(path));
        assert!(calls.contains(&SiteId::TRUNCATED) && calls.ends_with(&outer_calls));
    }
}
