//! How measures merge, and the aggregation of rows with equal keys.

use std::hash::{Hash, Hasher};

use rustc_hash::FxHashMap;

/// A record with keys and measures. `#[derive(Aggregate)]` implements it.
pub(crate) trait Aggregate {
    fn hash_key(&self, hasher: &mut impl Hasher);
    fn has_equal_key(&self, other: &Self) -> bool;
    /// `part` is dropped afterwards, so its contents may be moved.
    fn merge_measures(&mut self, part: &mut Self);
    fn clear_exact_flags(&mut self);
}

/// An associative function that merges two values of a measure. Only [`First`] is not commutative.
pub(crate) trait MergeFunction<T>: Copy {
    fn merge_values(self, total: &mut T, part: T);

    /// Marks the row as inexact, if `value` is a flag or a fraction that records exactness.
    fn clear_exact_flag(self, _value: &mut T) {}
}

/// A merge function that views can use.
pub(crate) trait SqlAggregate {
    /// The same function in SQL, with `{0}` for the argument.
    fn get_template(self) -> &'static str;
}

macro_rules! declare_merge_functions {
    ($($(#[$doc:meta])* $name:ident $(= $sql:literal)? {
        $($($type:ty),+ => |$total:ident, $part:ident| $merge:expr $(, clear |$value:ident| $clear:expr)?;)*
    })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub(crate) struct $name;

        $(impl SqlAggregate for $name {
            fn get_template(self) -> &'static str {
                $sql
            }
        })?

        $(declare_merge_functions!(@implement $name [$($type),+] {
            #[inline]
            fn merge_values(self, total: &mut Value, $part: Value) {
                let $total = *total;
                *total = $merge;
            }

            $(fn clear_exact_flag(self, value: &mut Value) {
                let $value = *value;
                *value = $clear;
            })?
        });)*
    )*};
    (@implement $name:ident [$($type:ty),+] $methods:tt) => {$(
        const _: () = {
            type Value = $type;
            impl MergeFunction<Value> for $name $methods
        };
    )+};
}

declare_merge_functions! {
    /// Saturates, and skips unknown values.
    Sum = "sum({0})" {
        u32, u64 => |total, part| total.saturating_add(part);
        f64 => |total, part| total + part;
        Option<u64> => |total, part| merge_known(total, part, u64::saturating_add);
        Option<f64> => |total, part| merge_known(total, part, |total, part| total + part);
    }
    /// Unknown if any part is.
    StrictSum = "CASE count({0}) WHEN count(*) THEN sum({0}) END" {
        Option<f64> => |total, part| total.zip(part).map(|(total, part)| total + part);
    }
    /// Skips unknown values.
    Min = "min({0})" {
        f64 => |total, part| total.min(part);
        Option<u64> => |total, part| merge_known(total, part, u64::min);
    }
    /// Skips unknown values.
    Max = "max({0})" {
        u32, u64, Option<u32>, Option<u64> => |total, part| total.max(part);
    }
    /// Whether all parts were counted, as opposed to estimated.
    Exact = "min({0})" {
        bool => |total, part| total && part, clear |_value| false;
    }
    /// The least fraction of the time that was measured, where 1 is exact. Unknown if any part is.
    MinFraction = "CASE count({0}) WHEN count(*) THEN min({0}) END" {
        Option<f64> => |total, part| total.zip(part).map(|(total, part)| total.min(part)),
            clear |fraction| fraction.filter(|&fraction| fraction < 1.0);
    }
    BitOr {
        u64 => |total, part| total | part;
    }
    /// The value of the first row. In SQL it must be an id, or another non-null integer of 32 bits.
    First = "min(r.rowid << 32 | {0}) & 4294967295" {}
    /// For a struct, each of whose fields is a measure.
    Fields {}
}

impl<T> MergeFunction<T> for First {
    fn merge_values(self, _total: &mut T, _part: T) {}
}

impl<T: Aggregate> MergeFunction<T> for Fields {
    fn merge_values(self, total: &mut T, mut part: T) {
        total.merge_measures(&mut part);
    }

    fn clear_exact_flag(self, value: &mut T) {
        value.clear_exact_flags();
    }
}

pub(crate) fn merge_known<T>(total: Option<T>, part: Option<T>, merge: impl FnOnce(T, T) -> T) -> Option<T> {
    match (total, part) {
        (Some(total), Some(part)) => Some(merge(total, part)),
        (total, part) => total.or(part),
    }
}

/// Each argument is a value and its weight. If both weights are 0, the result is the larger value.
pub(crate) fn compute_weighted_mean((left, left_weight): (f64, u64), (right, right_weight): (f64, u64)) -> f64 {
    let total_weight = left_weight as f64 + right_weight as f64;
    if total_weight > 0.0 { left + (right - left) * right_weight as f64 / total_weight } else { left.max(right) }
}

/// Merges each row into the first one with an equal key, in place.
pub(crate) fn aggregate_rows<R: Aggregate>(rows: &mut Vec<R>) {
    let mut groups = FxHashMap::default();
    let find_group = |row| {
        let next_group = groups.len();
        *groups.entry(ByKey(row)).or_insert(next_group)
    };
    let row_groups: Vec<usize> = rows.iter().map(find_group).collect();
    let mut group_count = 0;
    for (index, group) in row_groups.into_iter().enumerate() {
        if group == group_count {
            rows.swap(group, index);
            group_count += 1;
        } else {
            let (totals, parts) = rows.split_at_mut(index);
            totals[group].merge_measures(&mut parts[0]);
        }
    }
    rows.truncate(group_count);
}

struct ByKey<'a, R>(&'a R);

impl<R: Aggregate> Hash for ByKey<'_, R> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.hash_key(hasher);
    }
}

impl<R: Aggregate> PartialEq for ByKey<'_, R> {
    fn eq(&self, other: &Self) -> bool {
        self.0.has_equal_key(other.0)
    }
}

impl<R: Aggregate> Eq for ByKey<'_, R> {}
