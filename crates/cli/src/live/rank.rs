//! `stridescope run` as one rank of a job.

use std::path::Path;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use stridescope_capture::{Options, record_program};
use stridescope_profile::RankList;
use stridescope_report::render_diagnostic;

use crate::completion::{complete_profile, locate_rank};
use crate::destination::save_rank_fallback;
use crate::job_directory::{create_rank_output, format_saved_message};
use crate::launcher::{LaunchInfo, compute_short_hash};
use crate::print_message;

/// Each rank spaces its checkpoints so that a whole job writes at most one in this time to its file system.
const CHECKPOINT_SPACING: Duration = Duration::from_millis(25);

pub struct Rank {
    launch: LaunchInfo,
    /// The ranks that are profiled, if that is known.
    profiled: Option<RankList>,
}

impl Rank {
    pub fn detect(selected: Option<&RankList>) -> Result<Option<Self>> {
        let Some(mut launch) = LaunchInfo::detect()? else {
            ensure!(selected.is_none(), "--ranks needs a launcher, such as mpirun or srun");
            return Ok(None);
        };
        // Ranks number their files independently, so two runs with one id must have the same ranks to agree.
        launch.job.extend(selected.map(|selected| format!("-{}", compute_short_hash(&selected.to_string()))));
        let profiled = match (selected, launch.size) {
            (Some(selected), size) => {
                Some(selected.iter().take_while(|&rank| size.is_none_or(|size| rank < size)).collect())
            }
            (None, size) => size.map(|size| (0..size).collect::<RankList>()),
        };
        ensure!(
            !profiled.as_ref().is_some_and(RankList::is_empty),
            "--ranks names none of the job's {} ranks",
            launch.size.unwrap_or(0)
        );
        Ok(Some(Self { launch, profiled }))
    }

    pub fn get_number(&self) -> u32 {
        self.launch.rank
    }

    pub fn is_profiled(&self) -> bool {
        self.profiled.as_ref().is_none_or(|profiled| profiled.contains(self.get_number()))
    }

    /// Runs the program and saves its profile. Only the first rank prints a message.
    pub fn profile_program(&self, options: &Options, directory: Option<&Path>) -> Result<ExitStatus> {
        let mut output = create_rank_output(&self.launch, directory, options.program.as_ref())?;
        let count = self.profiled.as_ref().map(RankList::len);
        let (position, ranks) = locate_rank(self.get_number(), self.profiled.as_ref());
        let options = &mut options.clone();
        options.run.rank.number = Some(self.get_number());
        options.run.rank.profiled = self.profiled.as_ref().map(RankList::to_string);
        let spacing = CHECKPOINT_SPACING * ranks as u32;
        let mut saved = Instant::now();
        let (profile, exit) = record_program(options, &mut |profile| {
            if saved.elapsed() >= spacing {
                let _ = output.write_profile(&complete_profile(profile), render_diagnostic);
                saved = Instant::now();
            }
        })?;
        let profile = complete_profile(profile);
        match output.write_profile(&profile, render_diagnostic) {
            Err(error) => print_message(save_rank_fallback(&profile, &error)),
            Ok(()) if position == 0 => print_message(format_saved_message(&output, count)),
            Ok(()) => {}
        }
        Ok(exit.status)
    }
}
