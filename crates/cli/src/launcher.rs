//! The rank, size and job id that an MPI launcher passes in the environment.

use std::hash::{DefaultHasher, Hash, Hasher};

use anyhow::{Context, Result, ensure};
use stridescope_profile::{RankList, Shard};

/// The variables of one launcher or process management interface.
struct Launcher {
    rank: &'static str,
    size: &'static str,
    /// A variable without which it is not this launcher.
    marker: &'static str,
    /// A variable that differs between its launches, even where the rank and size are equal.
    launch_id: &'static str,
}

const fn define_launcher([rank, size, marker, launch_id]: [&'static str; 4]) -> Launcher {
    Launcher { rank, size, marker, launch_id }
}

/// Launchers that run inside a Slurm step come first. Many launchers set or pass on the last two.
const LAUNCHERS: [Launcher; 8] = [
    define_launcher(["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "PMIX_NAMESPACE"]),
    define_launcher(["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "PMI_FD"]),
    define_launcher(["PALS_RANKID", "PMI_SIZE", "PALS_RANKID", "PALS_APID"]),
    define_launcher(["FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_RANK", "FLUX_JOB_ID"]),
    define_launcher(["JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_RANK", "PMIX_NAMESPACE"]),
    // A batch script has `SLURM_PROCID`, but no step.
    define_launcher([SLURM_RANK, SLURM_TASKS, SLURM_TASKS, "SLURM_STEP_ID"]),
    define_launcher(["PMI_RANK", "PMI_SIZE", "PMI_RANK", "PMI_FD"]),
    define_launcher(["PMIX_RANK", SLURM_TASKS, "PMIX_RANK", "PMIX_NAMESPACE"]),
];
const SLURM_RANK: &str = "SLURM_PROCID";
const SLURM_TASKS: &str = "SLURM_STEP_NUM_TASKS";

const MAX_ANCESTORS: usize = 8;

const MAX_JOB_CHARS: usize = 20;

pub struct LaunchInfo {
    pub rank: u32,
    pub size: Option<u32>,
    /// The same for all its ranks, and valid in a file name.
    pub job: String,
}

fn get_variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn parse_number_variable(name: &str) -> Result<Option<u32>> {
    let parse_value = |value: String| {
        value
            .trim()
            .parse()
            .ok()
            .filter(|&number| number < RankList::MAX_RANKS)
            .with_context(|| format!("{name} is {value:?}, which is not a valid rank or size"))
    };
    get_variable(name).map(parse_value).transpose()
}

impl LaunchInfo {
    pub fn detect() -> Result<Option<Self>> {
        let Some(launcher) = find_innermost_launcher() else { return Ok(None) };
        let rank = parse_number_variable(launcher.rank)?.unwrap_or(0);
        let size = parse_number_variable(launcher.size)?;
        if launcher.rank == SLURM_RANK && (size < Some(2) || rank == 0 && is_interactive_step()) {
            return Ok(None);
        }
        ensure!(
            size.is_none_or(|size| rank < size),
            "{} is {rank}, which is not below {}",
            launcher.rank,
            launcher.size
        );
        Ok(Some(Self { rank, size, job: find_job_id() }))
    }

    /// For `--shard`.
    pub fn detect_shard() -> Result<(Self, Shard)> {
        let launch = Self::detect()?.context("--shard needs a launcher, such as mpirun or srun")?;
        let count = launch
            .size
            .context("--shard needs the job's size, and the launcher has not set it; set PMI_RANK and PMI_SIZE")?;
        let shard = Shard { number: launch.rank, count };
        Ok((launch, shard))
    }
}

/// Each launcher passes on the variables of the launchers around it, so several can be set, and disagree.
fn find_innermost_launcher() -> Option<&'static Launcher> {
    let mut candidates: Vec<_> = LAUNCHERS
        .iter()
        .filter(|launcher| get_variable(launcher.rank).and(get_variable(launcher.marker)).is_some())
        .collect();
    if candidates.len() < 2 {
        return candidates.pop();
    }
    // Variables that an ancestor already had are older than those that it did not have.
    let mut is_slurm_task = false;
    for pid in std::iter::once(std::process::id()).chain(list_ancestors()) {
        let Ok(environment) = std::fs::read(format!("/proc/{pid}/environ")) else { break };
        let is_inherited = |name: &str| {
            let entry = get_variable(name).map(|value| format!("{name}={value}"));
            entry.is_none_or(|entry| environment.split(|&byte| byte == 0).any(|item| item == entry.as_bytes()))
        };
        let is_new = |launcher: &&Launcher| {
            ![launcher.rank, launcher.size, launcher.marker, launcher.launch_id].into_iter().all(is_inherited)
        };
        if candidates.iter().any(is_new) {
            candidates.retain(is_new);
            break;
        }
        is_slurm_task |= get_slurm_task_pid() == Some(pid);
    }
    let Some(slurm_index) = candidates.iter().position(|launcher| launcher.rank == SLURM_RANK) else {
        return candidates.first().copied();
    };
    // A launcher that starts its daemons as a Slurm step has at least as many ranks as that has tasks.
    let get_size = |launcher: &Launcher| parse_number_variable(launcher.size).ok().flatten();
    let larger = candidates.iter().find(|launcher| get_size(launcher) > get_size(candidates[slurm_index]));
    Some(match larger {
        _ if is_slurm_task => candidates[slurm_index],
        Some(larger) if slurm_index == 0 => larger,
        _ => candidates[0],
    })
}

fn get_slurm_task_pid() -> Option<u32> {
    get_variable("SLURM_TASK_PID")?.parse().ok()
}

/// Whether this is a command in the shell of `srun --pty`. Steps that are started from that shell inherit
/// `SLURM_PTY_PORT`, but their tasks have no terminal.
fn is_interactive_step() -> bool {
    let is_batch_task = |pid| {
        let input = std::fs::read_link(format!("/proc/{pid}/fd/0"));
        pid == std::process::id() || input.is_ok_and(|input| !input.starts_with("/dev/pts"))
    };
    get_variable("SLURM_PTY_PORT").is_some() && !get_slurm_task_pid().is_some_and(is_batch_task)
}

/// The parent first.
fn list_ancestors() -> impl Iterator<Item = u32> {
    let get_parent = |pid: &u32| {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())
    };
    std::iter::successors(Some(std::os::unix::process::parent_id()), get_parent).take(MAX_ANCESTORS)
}

fn find_job_id() -> String {
    let get_slurm_id =
        || Some(format!("{}-{}", get_variable("SLURM_JOB_ID")?, get_variable("SLURM_STEP_ID").unwrap_or_default()));
    let find_named_id =
        || ["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PALS_APID", "FLUX_JOB_ID"].into_iter().find_map(get_variable);
    let id = find_hydra_port().or_else(find_named_id).or_else(get_slurm_id).unwrap_or("job".to_owned());
    if id.len() <= MAX_JOB_CHARS && id.chars().all(|char| char.is_ascii_alphanumeric() || char == '-') {
        return id.trim_end_matches('-').to_owned();
    }
    compute_short_hash(&id)
}

pub fn compute_short_hash(text: &str) -> String {
    let mut hasher = DefaultHasher::new();
    text.hash(&mut hasher);
    format!("{:08x}", hasher.finish() as u32)
}

/// MPICH's launcher names no job. Each node's proxy has the port at which it listens on its command line.
fn find_hydra_port() -> Option<String> {
    get_variable("MPI_LOCALRANKID")?;
    let find_port = |pid| {
        let words = std::fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?;
        Some(words.split('\0').skip_while(|&word| word != "--control-port").nth(1)?.rsplit(':').next()?.to_owned())
    };
    get_variable("I_MPI_HYDRA_UUID").or_else(|| list_ancestors().find_map(find_port))
}
