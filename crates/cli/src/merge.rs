//! `stridescope merge`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Args;

use crate::destination::Destination;
use crate::profiles::load_profiles;

#[derive(Args)]
pub struct MergeArguments {
    /// Where to write the profile
    #[arg(short, long, value_name = "PROFILE")]
    pub output: PathBuf,
    /// Under a launcher, merge only this rank's shard of the profiles; -o then names a directory
    #[arg(long)]
    pub shard: bool,
    /// Profiles, or directories of them
    #[arg(value_name = "PROFILE", required = true)]
    pub profiles: Vec<PathBuf>,
}

pub fn run_merge(arguments: &MergeArguments) -> Result<ExitCode> {
    // The next report of such a directory would count the merged profile in addition to its inputs.
    let directory = if arguments.shard { Some(&*arguments.output) } else { arguments.output.parent() };
    let directory = directory.and_then(|directory| std::path::Path::new(".").join(directory).canonicalize().ok());
    let is_listed = arguments.shard
        || arguments.output.extension().is_some_and(|extension| extension == stridescope_store::EXTENSION);
    ensure!(
        !is_listed
            || directory.is_none()
            || !arguments.profiles.iter().any(|path| path.canonicalize().ok() == directory),
        "will not write {} into a directory that is being merged",
        arguments.output.display()
    );
    ensure!(
        arguments.shard || crate::job_directory::parse_rank(&arguments.output).is_none(),
        "will not write {}, as it would be taken for one rank's profile",
        arguments.output.display()
    );
    let destination = Destination::new(Some(&arguments.output), "".as_ref(), arguments.shard)?;
    let loaded = load_profiles(&arguments.profiles, destination.shard)?;
    destination.save_profile(&loaded.profile)?;
    Ok(loaded.get_exit_code(ExitCode::SUCCESS))
}
