//! Completes the names of data across the tables, once all rows are there.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};
use stridescope_profile::diagnostic::{Fraction, SymbolDiagnostic};
use stridescope_profile::{AccessStream, AddressSource, Object, Pattern, Profile, get_file_name};

use crate::state::SharedState;

/// The agent emits every block of this size that it sees.
const MIN_UNTRACKED_FOOTPRINT_BYTES: u64 = 1 << 20;
const MIN_UNTRACKED_FRACTION: f64 = 0.2;

pub fn complete_names(shared: &SharedState, profile: &mut Profile) {
    add_variable_rows(shared, profile);
    profile.objects.iter_mut().for_each(|row| shared.object_table.describe_row(&shared.symbolizer, row));
    profile.objects.sort_by_key(|row| Reverse(row.peak_bytes));
    copy_names_to_sharing(profile);
    if shared.object_table.has_skipped_names() {
        profile.add_diagnostic(SymbolDiagnostic::NamingLimit);
    }
    if let Some(diagnostic) = diagnose_untracked_arrays(profile) {
        profile.add_diagnostic(diagnostic);
    }
}

/// Adds the globals and the variables on stacks and in thread-local storage that were accessed.
fn add_variable_rows(shared: &SharedState, profile: &mut Profile) {
    let mut listed: FxHashSet<_> = profile.objects.iter().map(|row| (row.process, row.object.clone())).collect();
    for stream in &profile.streams {
        let process = stream.context.process;
        if let Some(object) = stream.object.as_ref().filter(|&object| listed.insert((process, object.clone())))
            && let Some(peak_bytes) = shared.object_table.find_declared_size(&shared.symbolizer, object)
        {
            profile.objects.push(Object { process, allocations: 1, peak_bytes, ..Object::new(object.clone()) });
        }
    }
}

/// The sharing detector knows neither stack frames nor which bytes of a long range an instruction accesses. The access
/// streams of the same instruction do, if they all agree.
fn copy_names_to_sharing(profile: &mut Profile) {
    let instructions: FxHashSet<_> = profile.sharing.iter().map(|row| (row.location.clone(), row.pc)).collect();
    let locations: FxHashSet<_> = instructions.iter().map(|(location, _)| location).collect();
    let mut names = FxHashMap::<_, FxHashSet<_>>::default();
    for stream in profile.streams.iter().filter(|stream| locations.contains(&stream.location)) {
        let Some(object) = stream.object.as_ref().filter(|object| object.variable.is_some()) else { continue };
        for count in &stream.instructions {
            let key = (stream.location.clone(), count.pc, object.get_name());
            names.entry(key).or_default().insert((object, &count.field));
        }
    }
    for row in &mut profile.sharing {
        let Some(object) = row.object.clone() else { continue };
        let Some(candidates) = names.get(&(row.location.clone(), row.pc, object.get_name())) else { continue };
        let is_container = object.location.is_none() && object.get_distinct_variable().is_none();
        let mut matches = candidates.iter().filter(|&&(named, _)| is_container || *named == object);
        if let (Some(&(named, field)), None) = (matches.next(), matches.next()) {
            row.object = Some(named.clone());
            row.field = row.field.take().or(field.clone());
        }
    }
}

fn diagnose_untracked_arrays(profile: &Profile) -> Option<SymbolDiagnostic> {
    let is_untracked = |stream: &&AccessStream| {
        stream.object.is_none()
            && stream.location.line.is_some()
            && matches!(stream.pattern, Pattern::Unit | Pattern::Strided)
            && stream.address_source == Some(AddressSource::Computed)
            && stream.footprint_bytes >= Some(MIN_UNTRACKED_FOOTPRINT_BYTES)
            && !stream.is_on_gpu()
    };
    let mut module_bytes = BTreeMap::<_, f64>::new();
    for stream in profile.streams.iter().filter(is_untracked) {
        *module_bytes.entry(stream.location.get_module_path()).or_default() += stream.sum_bytes() as f64;
    }
    let total_bytes: f64 = profile.streams.iter().map(|stream| stream.sum_bytes() as f64).sum();
    let fraction = module_bytes.values().sum::<f64>() / total_bytes;
    let (&module, _) = module_bytes.iter().max_by(|a, b| a.1.total_cmp(b.1))?;
    let file_name = get_file_name(module?).to_owned();
    (fraction >= MIN_UNTRACKED_FRACTION)
        .then_some(SymbolDiagnostic::UntrackedArrays { file_name, byte_fraction: Fraction::new(fraction) })
}
