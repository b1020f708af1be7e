//! The last steps from a live or replayed run's rows to the profile that is saved.

use stridescope_profile::{MAX_SEPARATE_RUNS, Profile, RankList};

/// A rank's index among those that are profiled, and a lower bound on their count.
pub fn locate_rank(rank: u32, profiled: Option<&RankList>) -> (usize, usize) {
    let index = profiled.and_then(|list| list.iter().position(|other| other == rank)).unwrap_or(rank as usize);
    (index, profiled.map_or(index + 1, RankList::len))
}

/// Evaluates the rules. If the run has a rank, it is assigned to the rows, and in a large job they are condensed.
pub fn complete_profile(mut profile: Profile) -> Profile {
    let rank = profile.runs.first().and_then(|run| Some((run.rank.number?, run.rank.profiled.clone())));
    if let Some((number, profiled)) = rank.clone() {
        profile.assign_rank(number, profiled);
    }
    profile.findings = stridescope_rules::evaluate_rules(&profile);
    if let Some((number, profiled)) = rank {
        let (index, rank_count) = locate_rank(number, profiled.and_then(|list| list.parse().ok()).as_ref());
        if rank_count > MAX_SEPARATE_RUNS {
            profile.compact_rows(index.is_multiple_of(MAX_SEPARATE_RUNS));
        }
    }
    profile
}
