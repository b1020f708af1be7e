//! Merging the profiles of thousands of ranks, and the overhead for each rank of a full node.

use std::process::Child;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::measure::{STRIDESCOPE, create_command, find_program, measure_peak_megabytes, time_interleaved};

/// These run, as ranks of a job of 4,096. The others are copies of them under other numbers.
const REAL_RANKS: u32 = 8;
const NODE_RANKS: u32 = 32;

fn start_rank(tool: &[&str], lulesh: &str, [rank, size]: [u32; 2], edge: &str) -> Result<Child> {
    let mut rank_command = create_command(&[tool, &[lulesh, "-s", edge, "-i", "200", "-q"]].concat());
    Ok(rank_command
        .env("PMI_RANK", rank.to_string())
        .env("PMI_SIZE", size.to_string())
        .env("OMP_NUM_THREADS", "1")
        .spawn()?)
}

pub fn measure_merge() -> Result<()> {
    let Some(lulesh) = find_program("lulesh") else { return Ok(()) };
    let mut real = Vec::new();
    let mut saved = 0;
    for rank in 0..REAL_RANKS {
        ensure!(start_rank(&[STRIDESCOPE, "run", "-o", "real"], &lulesh, [rank, 4096], "30")?.wait()?.success());
        real.push(stridescope_store::read_profile(format!("real/rank-{rank:04}-of-4096.job.stridescope").as_ref())?);
    }
    std::fs::create_dir("job")?;
    for size in [256, 1024, 4096] {
        for rank in std::mem::replace(&mut saved, size)..size {
            let mut profile = real[if rank % 64 == 0 { 0 } else { 1 + rank % (REAL_RANKS - 1) } as usize].clone();
            profile.assign_rank(rank, None);
            stridescope_store::Output::from_path(format!("job/rank-{rank}.job.stridescope").as_ref())?
                .write_profile(&profile, stridescope_report::render_diagnostic)?;
        }
        let create_merge_command = || create_command(&[STRIDESCOPE, "merge", "-o", "merged", "job"]);
        let [seconds] = time_interleaved(3, [create_merge_command()])?;
        let megabytes = measure_peak_megabytes(&mut create_merge_command())?;
        ensure!(stridescope_store::read_profile("merged".as_ref())?.count_ranks() == size as usize);
        println!("  {size:4} ranks: {seconds:.2} s, {megabytes:.0} MB (target for 4,096: 10 s, 1,000 MB)");
    }
    Ok(())
}

/// Shared pages count proportionally (PSS).
pub fn measure_node() -> Result<()> {
    fn sum_kilobytes(pid: &str, file: &str, field: &str) -> u64 {
        let read_proc_file = |name: &str| std::fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap_or_default();
        let own_kilobytes = read_proc_file(file)
            .lines()
            .find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse().ok());
        own_kilobytes.unwrap_or(0)
            + read_proc_file(&format!("task/{pid}/children"))
                .split_whitespace()
                .map(|child| sum_kilobytes(child, file, field))
                .sum::<u64>()
    }
    let Some(lulesh) = find_program("lulesh") else { return Ok(()) };
    let measure_job = |tool: &[&str]| -> Result<[f64; 3]> {
        let started = std::time::Instant::now();
        let mut peaks = [0; 2];
        let mut ranks = (0..NODE_RANKS)
            .map(|rank| start_rank(tool, &lulesh, [rank, NODE_RANKS], "20"))
            .collect::<Result<Vec<_>>>()?;
        while !ranks.is_empty() {
            let sum_ranks = |(file, field)| {
                ranks.iter().map(|rank| sum_kilobytes(&rank.id().to_string(), file, field)).sum::<u64>()
            };
            let now = [("smaps_rollup", "Pss:"), ("status", "VmPin:")].map(sum_ranks);
            peaks = [0, 1].map(|index| peaks[index].max(now[index]));
            std::thread::sleep(Duration::from_millis(200));
            ranks.retain_mut(|rank| matches!(rank.try_wait(), Ok(None)));
        }
        let [memory, locked] = peaks.map(|kilobytes| kilobytes as f64 * 1024.0 / 1e6 / f64::from(NODE_RANKS));
        Ok([started.elapsed().as_secs_f64(), memory, locked])
    };
    let [native_seconds, native, _] = measure_job(&[])?;
    let [seconds, memory, locked] = measure_job(&[STRIDESCOPE, "run", "-o", "node"])?;
    println!(
        "  {NODE_RANKS} ranks: each adds {:.1} MB and locks {locked:.1} MB; {:.2}x the time",
        memory - native,
        seconds / native_seconds
    );
    Ok(())
}
