//! Lists of ranks in sentences.

use stridescope_profile::{RankList, RankRange};

const MAX_LISTED_RANGES: usize = 12;

/// `rank 3`, or `ranks 0-2, 7`. A long list is truncated.
pub fn format_ranks(ranks: &RankList) -> String {
    let ranges = ranks.to_ranges();
    let listed: Vec<_> = ranges.iter().take(MAX_LISTED_RANGES).map(RankRange::to_string).collect();
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    let suffix =
        if ranges.len() > listed.len() { format!(" and more ({} in total)", ranks.len()) } else { String::new() };
    format!("{noun} {}{suffix}", listed.join(", "))
}
