//! Merging is associative and independent of order, and filters and remapping reach every table.

use proptest::prelude::*;
use stridescope_profile::{Dimension, MAX_SEPARATE_RUNS, Merger, Profile, RankList, Run, Value, View};

use crate::build_config;
use crate::random_profile::generate_profile;
use crate::views::format_rows;

const RANK_COUNT: usize = MAX_SEPARATE_RUNS + 6;

/// A region's location and an event's standard name are those of its first row, so they must not vary.
fn generate_run() -> impl Strategy<Value = Profile> {
    generate_profile().prop_map(|mut profile| {
        profile.runs = vec![Run::default()];
        profile.spreads.clear();
        for row in &mut profile.counters {
            row.location = Default::default();
            row.standard_event = row.event.clone();
        }
        // A stream without instructions is in no row of `access`, and no source produces one.
        profile.streams.retain(|stream| !stream.instructions.is_empty());
        // A stream has one exactness and one line use for all its fields, so streams that merge must have the same ones.
        for stream in &mut profile.streams {
            let field = (stream.element_bytes > 1).then(|| stream.element_bytes.to_string().into());
            stream.instructions.iter_mut().for_each(|count| count.field = field.clone());
        }
        // Only a GPU's stream has warp counts, and it has one instruction.
        for stream in profile.streams.iter_mut().filter(|stream| stream.instructions.len() != 1 || !stream.is_on_gpu())
        {
            stream.warps = Default::default();
        }
        profile
    })
}

fn merge_profiles(profiles: impl IntoIterator<Item = Profile>) -> Profile {
    let mut merger = Merger::default();
    profiles.into_iter().for_each(|profile| merger.add_profile(profile));
    merger.finish()
}

fn list_sorted_rows(profile: &Profile, view: &View, by: &[Dimension]) -> Vec<Vec<String>> {
    let mut rows = format_rows(profile, view, by);
    rows.sort();
    rows
}

fn list_texts(profile: &Profile) -> Vec<String> {
    let values = Profile::list_views().flat_map(|view| profile.build_table(view, &[]).rows).flatten();
    values.filter_map(|value| if let Value::Text(text) = value { Some(text.to_owned()) } else { None }).collect()
}

proptest! {
    #![proptest_config(build_config(40))]

    #[test]
    fn merging_is_associative_and_commutative(a in generate_run(), b in generate_run(), c in generate_run()) {
        let left = merge_profiles([merge_profiles([a.clone(), b.clone()]), c.clone()]);
        prop_assert_eq!(&left, &merge_profiles([a.clone(), merge_profiles([b.clone(), c.clone()])]));
        prop_assert_eq!(left.time.len(), a.time.len() + b.time.len() + c.time.len());
        let reversed = merge_profiles([c, b, a]);
        for view in View::list_reported() {
            for by in [&[], Dimension::ALL] {
                prop_assert_eq!(list_sorted_rows(&left, view, by), list_sorted_rows(&reversed, view, by), "in {:?}", view);
            }
        }
    }

    #[test]
    fn aggregating_ranks_keeps_totals_in_any_grouping_and_order(
        templates in prop::collection::vec(generate_run(), 3),
        split_index in 1..RANK_COUNT,
    ) {
        let build_rank = |rank: usize| {
            let mut profile = templates[rank % 3].clone();
            profile.assign_rank(rank as u32, None);
            profile
        };
        let flat = merge_profiles((0..RANK_COUNT).map(build_rank));
        let subtrees = [split_index..RANK_COUNT, 0..split_index].map(|ranks| merge_profiles(ranks.rev().map(build_rank)));
        let tree = merge_profiles(subtrees);
        let mut concatenated = Profile::default();
        (0..RANK_COUNT).for_each(|rank| concatenated.merge(build_rank(rank)));
        prop_assert!(flat.time.len() <= templates.iter().map(|template| template.time.len()).sum());
        for view in View::list_reported() {
            let by = Dimension::ALL;
            prop_assert_eq!(list_sorted_rows(&flat, view, by), list_sorted_rows(&tree, view, by), "in {:?}", view);
            // A large job's call tree has no recursion, and its objects have no process.
            if !["spread", "notes", "call_tree", "objects"].contains(&view.name) {
                let by = &[Dimension::Region];
                prop_assert_eq!(format_rows(&flat, view, by), format_rows(&concatenated, view, by), "in {:?}", view);
            }
        }
    }

    #[test]
    fn a_filter_keeps_the_rows_of_its_locations(profile in generate_profile(), line in 0..4u32) {
        let mut filtered = profile.clone();
        filtered.retain_locations(|location| location.line == Some(line));
        for view in View::list_reported().filter(|view| !["counters", "ratios", "traces", "notes"].contains(&view.name)) {
            let table = profile.build_table(view, &[]);
            let line_index = table.columns.iter().position(|&name| name == "line").unwrap();
            let mut expected = table.rows;
            expected.retain(|row| row[line_index] == Value::Integer(line.into()));
            let mut actual = filtered.build_table(view, &[]).rows;
            // Where recursion makes a cycle, a loop's parent depends on the other loops.
            if let Some(index) = table.columns.iter().position(|&name| view.name == "loops" && name == "parent") {
                actual.iter_mut().chain(&mut expected).for_each(|row| row[index] = Value::Null);
            }
            prop_assert_eq!(actual, expected, "in {:?}", view);
        }
        prop_assert!(filtered.counters.iter().all(|row| row.location.line == Some(line)));
        prop_assert_eq!(filtered.traces, profile.traces);
    }

    #[test]
    fn remapping_reaches_every_location_and_is_reversible(profile in generate_profile()) {
        let mut remapped = profile.clone();
        remapped.remap_paths("/src", "/home/user");
        let files = remapped.iter_locations().filter_map(|location| location.file.as_ref());
        prop_assert!(files.chain(remapped.sources.keys().map(|(file, _)| file)).all(|file| !file.starts_with("/src")));
        prop_assert!(list_texts(&remapped).iter().all(|text| !text.starts_with("/src/a.c:")));
        remapped.remap_paths("/home/user", "/src");
        prop_assert_eq!(remapped, profile);
    }

    #[test]
    fn no_row_is_exact_after_clearing_the_flags(mut profile in generate_profile()) {
        profile.clear_exact_flags();
        for view in Profile::list_views().filter(|view| view.name != "runs") {
            let table = profile.build_table(view, &[]);
            if let Some(index) = table.columns.iter().position(|&name| name == "exact") {
                prop_assert!(table.rows.iter().all(|row| row[index] == Value::Bool(false)), "in {view:?}");
            }
        }
    }

    #[test]
    fn a_rank_list_round_trips(ranks in prop::collection::btree_set(0u32..40, 1..30), step in 1u32..4) {
        let list: RankList = ranks.into_iter().map(|rank| rank * step).collect();
        prop_assert_eq!(list.to_string().parse(), Ok(list));
    }
}
