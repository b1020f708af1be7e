//! Evaluates the views that have `group by`.

use std::cmp::Ordering;
use std::collections::hash_map::Entry;
use std::hash::Hash;

use rustc_hash::FxHashMap;

use super::Dimension;
use crate::Profile;

/// `view!` implements it for the key of a view with `group by`.
pub trait Summary<'a>: Ord + Hash + Sized {
    type Totals;

    /// Calls `add_row` with the key and the amounts of each source row.
    fn project_rows(profile: &'a Profile, by: &[Dimension], add_row: impl FnMut(Self, Self::Totals));
    fn merge_totals(totals: &mut Self::Totals, part: Self::Totals);
    fn compare_rows(left: &(Self, Self::Totals), right: &(Self, Self::Totals)) -> Ordering;
    fn reorder_rows(_rows: &mut Vec<(Self, Self::Totals)>) {}
}

impl Profile {
    /// The typed rows of the view whose key is `K`, in the view's order.
    pub fn summarize<'a, K: Summary<'a>>(&'a self, by: &[Dimension]) -> Vec<(K, K::Totals)> {
        let mut rows = self.summarize_top(by, usize::MAX);
        K::reorder_rows(&mut rows);
        rows
    }

    /// The first `max_row_count` rows by the view's `order by`. The others are never sorted.
    pub fn summarize_top<'a, K: Summary<'a>>(&'a self, by: &[Dimension], max_row_count: usize) -> Vec<(K, K::Totals)> {
        let mut groups = FxHashMap::default();
        K::project_rows(self, by, |key, part| match groups.entry(key) {
            Entry::Occupied(group) => K::merge_totals(group.into_mut(), part),
            Entry::Vacant(group) => _ = group.insert(part),
        });
        let mut rows = Vec::from_iter(groups);
        let compare = |left: &(K, _), right: &(K, _)| K::compare_rows(left, right).then_with(|| left.0.cmp(&right.0));
        if max_row_count < rows.len() {
            rows.select_nth_unstable_by(max_row_count, compare);
            rows.truncate(max_row_count);
        }
        rows.sort_unstable_by(compare);
        rows
    }
}

/// A total order, in which null is the least, as in SQL.
pub(crate) trait SortKey {
    fn compare_keys(self, other: Self) -> Ordering;
}

impl SortKey for u64 {
    fn compare_keys(self, other: Self) -> Ordering {
        self.cmp(&other)
    }
}

impl SortKey for &str {
    fn compare_keys(self, other: Self) -> Ordering {
        self.cmp(other)
    }
}

impl SortKey for f64 {
    fn compare_keys(self, other: Self) -> Ordering {
        self.total_cmp(&other)
    }
}

impl<T: SortKey> SortKey for Option<T> {
    fn compare_keys(self, other: Self) -> Ordering {
        match (self, other) {
            (Some(left), Some(right)) => left.compare_keys(right),
            (left, right) => left.is_some().cmp(&right.is_some()),
        }
    }
}
