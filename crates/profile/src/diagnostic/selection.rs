//! Diagnostics about selecting, merging and filtering profiles.

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};

use crate::RankList;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, IntoStaticStr, VariantNames)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum SelectionDiagnostic {
    /// A file in a job's directory was skipped.
    NotARankProfile { path: String },
    /// Only the newest job in a directory was read.
    EarlierJobs { count: u64, shell_pattern: String },
    /// Some ranks have no profile.
    MissingRanks { ranks: RankList },
    /// Some ranks' profiles could not be read.
    UnreadableRanks { ranks: RankList },
    /// A profile could not be read.
    UnreadableProfile { error: String },
    /// A run was merged more than once.
    DuplicateRuns,
    /// Profiles of different programs were merged.
    DifferentPrograms { programs: Vec<String> },
    /// A large job's rows are summed over its ranks.
    ProcessesAggregated { max_run_count: u64 },
    /// `--file` or `--function` removed rows.
    Filtered { files: Vec<String>, functions: Vec<String> },
}
