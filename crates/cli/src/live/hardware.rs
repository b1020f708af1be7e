//! This machine's processor and memory, as the kernel reports them.

use std::fs::{File, read_dir, read_to_string};
use std::io::{BufRead, BufReader};

use stridescope_profile::Run;

pub fn add_hardware(run: &mut Run) {
    run.processor = read_processor_name();
    run.private_cache_bytes = read_private_cache_bytes();
    run.cores = std::thread::available_parallelism().ok().map(|cores| cores.get() as u32);
    run.numa_nodes = count_numa_nodes();
    run.huge_pages = read_huge_page_mode();
}

pub fn read_processor_name() -> Option<String> {
    let mut lines = BufReader::new(File::open("/proc/cpuinfo").ok()?).lines().map_while(Result::ok);
    lines.find_map(|line| Some(line.strip_prefix("model name")?.split_once(':')?.1.trim().to_owned()))
}

/// The second-level cache, which is the largest that an x86-64 core has to itself.
pub fn read_private_cache_bytes() -> Option<u64> {
    read_dir("/sys/devices/system/cpu/cpu0/cache").ok()?.flatten().find_map(|cache| {
        let read_attribute = |name| read_to_string(cache.path().join(name)).ok();
        let kibibytes: u64 = read_attribute("size")?.trim().strip_suffix('K')?.parse().ok()?;
        (read_attribute("level")?.trim() == "2").then_some(kibibytes << 10)
    })
}

fn count_numa_nodes() -> Option<u32> {
    let is_node = |name: &str| name.strip_prefix("node").is_some_and(|number| number.parse::<u32>().is_ok());
    Some(
        read_dir("/sys/devices/system/node")
            .ok()?
            .flatten()
            .filter(|entry| is_node(&entry.file_name().to_string_lossy()))
            .count() as u32,
    )
}

/// The bracketed word of `always [madvise] never`.
fn read_huge_page_mode() -> Option<String> {
    Some(read_to_string("/sys/kernel/mm/transparent_hugepage/enabled").ok()?.split(['[', ']']).nth(1)?.to_owned())
}
