//! Page faults by object.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::{DataObject, Fault, Object, PAGE_BYTES, Profile};

/// The fraction of an array's page faults that one thread must take.
const MIN_FIRST_TOUCH_FRACTION: f64 = 0.9;
const HUGE_PAGE_BYTES: u64 = 2 << 20;

/// The faults of each object of each process.
pub fn group_faults_by_object(profile: &Profile) -> FxHashMap<(Option<u32>, &DataObject), Vec<&Fault>> {
    let mut faults = FxHashMap::<_, Vec<_>>::default();
    for row in profile.faults.iter().filter(|row| &*row.kind == Fault::MINOR) {
        row.object.iter().for_each(|object| faults.entry((row.context.process, object)).or_default().push(row));
    }
    faults
}

/// Each array that one thread first touches and a team then partitions, with that thread's faults on its top line.
pub fn find_serial_first_touches(profile: &Profile) -> Vec<(&Object, Vec<&Fault>)> {
    let faults = group_faults_by_object(profile);
    let has_huge_pages = profile.runs.iter().any(|run| run.huge_pages.as_deref() == Some("always"));
    let partitioned = profile.objects.iter().filter(|object| object.partitioned_at.is_some());
    let first_touches = partitioned.filter_map(|object| {
        let object_faults = faults.get(&(object.process, &object.object))?;
        let thread_faults = select_largest_group(object_faults, |row| row.context.thread);
        let fault_count = sum_fault_counts(object_faults);
        // A block that reuses the heap's pages faults only at its end, which is no evidence about its other pages.
        let faults_per_process = fault_count / object.count_processes();
        let has_new_pages = faults_per_process >= object.peak_bytes / PAGE_BYTES / 2
            || faults_per_process >= object.peak_bytes / HUGE_PAGE_BYTES && has_huge_pages;
        let is_serial = thread_faults[0].context.thread.is_some()
            && sum_fault_counts(&thread_faults) as f64 >= MIN_FIRST_TOUCH_FRACTION * fault_count as f64;
        (has_new_pages && is_serial).then(|| (object, select_largest_group(&thread_faults, |row| &row.location)))
    });
    first_touches.collect()
}

pub fn sum_fault_counts(rows: &[&Fault]) -> u64 {
    rows.iter().fold(0, |sum, row| sum.saturating_add(row.count))
}

/// The rows of the key that has the most faults.
pub fn select_largest_group<'a, K: Ord>(rows: &[&'a Fault], get_key: impl Fn(&'a Fault) -> K) -> Vec<&'a Fault> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    rows.iter().for_each(|row| groups.entry(get_key(row)).or_default().push(*row));
    groups.into_values().max_by_key(|rows| sum_fault_counts(rows)).unwrap_or_default()
}
