//! Compares the self and total times of functions and loops.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::matching::{LocationMap, match_functions};
use super::{Diff, SumPair, Trend};
use crate::{Basis, LibraryFunction, Location, Loop, Metric, Profile, Times, get_file_name};

/// A function or a loop in both profiles, or in one.
pub struct ScopeChange<'a> {
    /// In the new profile, unless only the old has it.
    pub location: &'a Location,
    /// Likewise. `None` for a function.
    pub source_loop: Option<&'a Loop>,
    pub old_line: Option<u32>,
    pub own: TimeChange,
    /// With everything that it calls or contains.
    pub total: TimeChange,
}

/// In seconds. A time is `None` if its profile has no such measurement at all.
#[derive(Clone, Copy)]
pub struct TimeChange {
    pub old: Option<f64>,
    pub new: Option<f64>,
    pub trend: Trend,
}

#[derive(Clone, Copy)]
struct Scope<'a> {
    location: &'a Location,
    source_loop: Option<&'a Loop>,
    /// The self and the total time.
    times: [Times; 2],
}

/// One profile's scopes.
struct Scopes<'a> {
    rows: Vec<Scope<'a>>,
    /// Whether it has self times, and total times.
    is_measured: [bool; 2],
}

/// The source file or else the function, the line, the depth on that line, and the library function.
type LoopPosition<'a> = (Option<&'a str>, Option<u32>, u32, Option<&'a LibraryFunction>);

impl TimeChange {
    pub fn is_significant(self) -> bool {
        matches!(self.trend, Trend::Better | Trend::Worse)
    }

    fn get_magnitude(self) -> f64 {
        self.old.zip(self.new).map_or(0.0, |(old, new)| (new - old).abs())
    }
}

impl<'a> Scopes<'a> {
    fn from_functions(profile: &'a Profile) -> Self {
        let rows = profile.summarize_functions(&[]).into_iter().filter(|row| *row.location != Location::UNKNOWN);
        let rows = rows.map(|row| Scope {
            location: row.location,
            source_loop: None,
            times: [row.own, row.total.unwrap_or_default()],
        });
        let has_times = !profile.call_times.is_empty();
        Self { rows: rows.collect(), is_measured: [has_times, has_times && profile.has_call_stacks()] }
    }

    fn from_loops(profile: &'a Profile) -> Self {
        let sampled = profile.time.iter().filter(|row| row.samples > 0);
        let samples_per_second = sampled.clone().map(|row| row.samples as f64).sum::<f64>()
            / sampled.map(|row| row.cpu_seconds).sum::<f64>();
        let rows = profile.summarize_loops(&[]).into_iter().map(|row| {
            let own = Times { seconds: row.totals.self_seconds, samples: row.totals.samples };
            let seconds = row.totals.total_seconds;
            let total = Times { seconds, samples: (seconds * samples_per_second).round() as u64 };
            Scope { location: row.location, source_loop: Some(row.source_loop), times: [own, total] }
        });
        // The sources that have no stacks have no loops either.
        Self { rows: rows.collect(), is_measured: [!profile.call_times.is_empty() && profile.has_call_stacks(); 2] }
    }

    /// The indices of the loops at each position, in order of address. `map_location` gives the location to use.
    fn group_loops(
        &self,
        map_location: impl Fn(&'a Location) -> Option<&'a Location>,
    ) -> BTreeMap<LoopPosition<'a>, Vec<usize>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (index, scope) in self.rows.iter().enumerate() {
            let Some((source_loop, location)) = scope.source_loop.zip(map_location(scope.location)) else { continue };
            let container = (location.line.and(location.file.as_deref()).or(location.function.as_deref()))
                .or(location.get_module_path().map(get_file_name));
            let position = (container, location.line, source_loop.depth_on_line, source_loop.via.as_ref());
            groups.entry(position).or_default().push(index);
        }
        groups.values_mut().for_each(|indices| indices.sort_by_key(|&index| self.get_address(index)));
        groups
    }

    fn get_address(&self, index: usize) -> Option<u64> {
        self.rows[index].source_loop?.pc
    }
}

impl<'a> Diff<'a> {
    /// `cpu_time` has the totals of both profiles.
    pub(super) fn compare_functions(&self, cpu_time: &SumPair) -> Vec<ScopeChange<'a>> {
        let [old, new] = [self.old, self.new].map(Scopes::from_functions);
        let [old_locations, new_locations] = [&old, &new].map(|scopes| scopes.rows.iter().map(|scope| scope.location));
        let new_indices: FxHashMap<_, _> = new_locations.clone().zip(0..).collect();
        let matches = match_functions(old_locations, new_locations);
        self.compare_scopes(&old, &new, |index| Some(new_indices[matches.get(old.rows[index].location)?]), cpu_time)
    }

    /// A loop moves with the source line of its statement. A function's loops without lines match in order of
    /// address if both profiles have equally many, and else by equal addresses.
    pub(super) fn compare_loops(&self, new_locations: &LocationMap<'a>, cpu_time: &SumPair) -> Vec<ScopeChange<'a>> {
        let [old, new] = [self.old, self.new].map(Scopes::from_loops);
        let new_groups = new.group_loops(Some);
        let mut matches = FxHashMap::default();
        for (position, old_indices) in old.group_loops(|location| new_locations.get(location).copied()) {
            let Some(new_indices) = new_groups.get(&position) else { continue };
            for (order, &index) in old_indices.iter().enumerate() {
                let find_address =
                    || new_indices.binary_search_by_key(&old.get_address(index), |&other| new.get_address(other)).ok();
                let order = if old_indices.len() == new_indices.len() { Some(order) } else { find_address() };
                matches.extend(order.map(|order| (index, new_indices[order])));
            }
        }
        self.compare_scopes(&old, &new, |index| matches.get(&index).copied(), cpu_time)
    }

    /// `find_match` maps an index of `old` to one of `new`. The largest change of self time comes first.
    fn compare_scopes(
        &self,
        old: &Scopes<'a>,
        new: &Scopes<'a>,
        find_match: impl Fn(usize) -> Option<usize>,
        cpu_time: &SumPair,
    ) -> Vec<ScopeChange<'a>> {
        let mut pairs: Vec<_> = new.rows.iter().map(|&scope| (scope, <[SumPair; 2]>::default())).collect();
        for (scope, sums) in &mut pairs {
            for (pair, times) in sums.iter_mut().zip(scope.times) {
                pair.new.add_amount(times.seconds, Basis::Sampled(times.samples));
            }
        }
        for (index, &scope) in old.rows.iter().enumerate() {
            let (_, sums) = match find_match(index) {
                Some(new_index) => &mut pairs[new_index],
                None => pairs.push_mut((scope, Default::default())),
            };
            for (pair, times) in sums.iter_mut().zip(scope.times) {
                pair.old.add_amount(times.seconds, Basis::Sampled(times.samples));
                pair.old_line = scope.location.line;
            }
        }
        let build_change = |(Scope { location, source_loop, .. }, sums): (_, [SumPair; 2])| {
            let [own, total] = std::array::from_fn(|index| {
                let pair = &sums[index];
                let old = old.is_measured[index].then_some(pair.old.amount);
                let new = new.is_measured[index].then_some(pair.new.amount);
                let trend =
                    old.and(new).map_or(Trend::Unknown, |_| self.classify_trend(Metric::CPU_TIME, pair, cpu_time));
                TimeChange { old, new, trend }
            });
            ScopeChange { location, source_loop, old_line: sums[0].old_line, own, total }
        };
        let mut changes: Vec<_> = pairs.into_iter().map(build_change).collect();
        changes.sort_by(|left, right| {
            (right.own.get_magnitude().total_cmp(&left.own.get_magnitude()))
                .then(right.total.get_magnitude().total_cmp(&left.total.get_magnitude()))
                .then((left.location, left.source_loop).cmp(&(right.location, right.source_loop)))
        });
        changes
    }
}
