//! Finds the allocation site of page faults that are in no tracked block: on the allocator's headers, and in the
//! blocks of a site that allocates too often for all of them to be tracked.
//!
//! A heap that only grows takes the same faults, and its tracked peak is just as far below the real one. So they
//! count only if the process is seen to release memory repeatedly, and its tracked blocks do not accumulate.

use std::collections::hash_map::Entry;

use rustc_hash::{FxHashMap, FxHashSet};
use stridescope_profile::{DataObject, Fault, FunctionKind, Object, ObjectKey, Profile, get_file_name};

/// One call gets at most one timer sample, however long it takes.
const MIN_RELEASE_SAMPLES: u64 = 2;

/// The agent tracks the first few blocks of a call path whatever their size, so those imply no untracked ones.
const MIN_ALLOCATIONS: u64 = 64;

/// After those it tracks only blocks of this size or more. If no block were freed, each would add that to the peak.
const MIN_TRACKED_BYTES: u64 = 1 << 10;

/// If each tracked block adds this much to the peak, the heap is assumed to grow.
const MIN_GROWTH_BYTES: u64 = 16 << 10;

type ProcessObject<'a> = (Option<u32>, &'a DataObject);

pub fn add_untracked_faults<'a>(profile: &'a Profile, faults: &mut FxHashMap<ProcessObject<'a>, Vec<&'a Fault>>) {
    let minor_faults = profile.faults.iter().filter(|row| &*row.kind == Fault::MINOR);
    let mut candidates = FxHashMap::default();
    // A version 1 stack has only the base names of its files, and an ambiguous one names no object.
    let mut base_names = FxHashMap::<_, Option<&DataObject>>::default();
    for row in &profile.objects {
        if row.allocations / row.count_processes() >= MIN_ALLOCATIONS
            && get_bytes_per_allocation(row) < MIN_GROWTH_BYTES
            && let Entry::Vacant(candidate) = candidates.entry((row.process, row.object.get_key()))
            // The first and largest variable of a line stands for its untracked blocks.
            && let ObjectKey::AllocatedAt { file, line } = candidate.insert(&row.object).get_key()
        {
            let entry = base_names.entry((row.process, get_file_name(file), line));
            entry.and_modify(|object| *object = None).or_insert(Some(&row.object));
        }
    }
    let find_candidate = |row: &Fault, key: ObjectKey<'a>| candidates.get(&(row.context.process, key)).copied();
    let find_allocation_site = |row: &'a Fault| {
        // A wrapper such as `xmalloc` has the fault, and its caller names the object.
        find_candidate(row, ObjectKey::from_allocation(&row.location)?).or_else(|| {
            let caller = &row.callers.as_ref()?.location;
            *base_names.get(&(row.context.process, get_file_name(caller.file.as_deref()?), caller.line?))?
        })
    };
    // The tracked object that each line faults in, unless it has several.
    let mut touched_objects = FxHashMap::default();
    for row in minor_faults.clone() {
        let Some(object) = row.object.as_ref() else { continue };
        let known = touched_objects.entry((row.context.process, &row.location)).or_insert(Some(object));
        *known = known.filter(|&known| known == object);
    }
    let mut untracked = Vec::new();
    for row in minor_faults.filter(|row| row.object.is_none()) {
        let process = row.context.process;
        let allocated = row.via.as_ref().and_then(|_| find_allocation_site(row));
        let object =
            allocated.or_else(|| find_candidate(row, (*touched_objects.get(&(process, &row.location))?)?.get_key()));
        untracked.extend(object.map(|object| ((process, object), row)));
    }
    let growing_lines: FxHashSet<_> =
        untracked.iter().filter(|(_, row)| row.via.is_some()).map(|(_, row)| &row.location).collect();
    let mut release_samples = FxHashMap::<_, u64>::default();
    for row in profile.time.iter().filter(|row| !growing_lines.contains(&row.location)) {
        if row.via.as_ref().is_some_and(|function| function.kind == FunctionKind::MemoryRelease) {
            let samples = release_samples.entry(row.context.process).or_default();
            *samples = samples.saturating_add(row.samples);
        }
    }
    for (object, row) in untracked {
        if release_samples.get(&object.0).is_some_and(|&samples| samples >= MIN_RELEASE_SAMPLES) {
            faults.entry(object).or_default().push(row);
        }
    }
}

/// Whether the peak is too small for a heap that grew once.
pub fn is_reuse_proved(profile: &Profile, object: &Object) -> bool {
    profile.runs.iter().all(|run| run.is_exact) || get_bytes_per_allocation(object) < MIN_TRACKED_BYTES
}

fn get_bytes_per_allocation(object: &Object) -> u64 {
    object.peak_bytes / (object.allocations / object.count_processes()).max(1)
}
