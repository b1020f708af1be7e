//! Import throughput, compared with gs_patterns and with decompression alone.

use std::fs::File;
use std::io::{BufWriter, Write};

use anyhow::Result;
use flate2::write::GzEncoder;

use crate::measure::{
    STRIDESCOPE, create_command, find_program, measure_peak_megabytes, time_command, time_interleaved,
};
use crate::trace_writer::{encode_nvbit_header, encode_nvbit_warp, encode_record, hash_index};

const DATA: u64 = 0x7f00_0000_0000;
const KERNELS: &str = "void kernel(double *a, int *i, long n) { while (n--) a[n] = a[i[n]]; } int main(void) {}";

fn write_gzip(path: &str, write: impl FnOnce(&mut dyn Write) -> std::io::Result<()>) -> Result<()> {
    let mut out = BufWriter::with_capacity(1 << 20, GzEncoder::new(File::create(path)?, flate2::Compression::new(2)));
    write(&mut out)?;
    out.into_inner().map_err(|error| error.into_error())?.finish()?;
    Ok(())
}

/// Loops of six instructions and three accesses: gathers, scatters, strides and copies in rotation.
/// `loops` has the address and length of each one's instructions.
fn write_cpu_trace(
    out: &mut dyn Write,
    records: u64,
    loops: &[Vec<(u64, u16)>],
    iterations: u64,
) -> std::io::Result<()> {
    out.write_all(&encode_record(25, 0, 1))?;
    for step in 0..records / 9 {
        let number = step / iterations;
        let iteration = step % iterations;
        let kind = number as usize % loops.len();
        let index = [hash_index(step), hash_index(step), 8 * iteration, iteration][kind % 4];
        let accesses = [
            encode_record(0, 4, 2 * DATA + 4 * iteration),
            encode_record((kind % 4 == 1).into(), 8, DATA + 8 * index),
            encode_record(1, 8, 3 * DATA + 8 * iteration),
        ];
        for (slot, &(pc, length)) in loops[kind].iter().enumerate() {
            out.write_all(&encode_record(10, length, pc))?;
            out.write_all(accesses.get(slot).map_or(&[], |access| access))?;
        }
    }
    out.write_all(&encode_record(26, 0, 0))
}

fn write_gpu_trace(out: &mut dyn Write, warps: u32) -> std::io::Result<()> {
    out.write_all(&encode_nvbit_header(warps.into()))?;
    (0..warps).try_for_each(|number| {
        let warp = number / 4;
        let site = number % 4;
        let get_index = |thread: u64| [thread, hash_index(thread), 8 * thread, hash_index(!thread)][site as usize];
        out.write_all(&encode_nvbit_warp(warp, 1 + site, (site == 3).into(), |lane| {
            DATA + 8 * get_index(32 * u64::from(warp) + lane)
        }))
    })
}

/// Builds a program, so that gs_patterns finds lines, and splits its instructions into loops.
fn build_loops() -> Result<Vec<Vec<(u64, u16)>>> {
    std::fs::write("kernels.c", KERNELS)?;
    let script = "gcc -g -O0 -no-pie kernels.c -o kernels && objdump --disassemble=kernel --no-show-raw-insn kernels";
    let listing = String::from_utf8(std::process::Command::new("sh").args(["-c", script]).output()?.stdout)?;
    let starts: Vec<_> =
        listing.lines().filter_map(|line| u64::from_str_radix(line.split_once(":\t")?.0.trim(), 16).ok()).collect();
    let instructions: Vec<_> = starts.windows(2).map(|pair| (pair[0], (pair[1] - pair[0]) as u16)).collect();
    anyhow::ensure!(instructions.len() >= 24, "gcc and objdump are needed");
    Ok(instructions.chunks(6).take(4).map(<[_]>::to_vec).collect())
}

fn compare_with_peer(name: &str, import: &[&str], peer_arguments: [&str; 2]) -> Result<()> {
    let trace = peer_arguments[0];
    let decompressor = find_program("pigz").unwrap_or("gzip".to_owned());
    let create_import_command = || create_command(&[&[STRIDESCOPE, "import", "-o", "profile", trace], import].concat());
    let create_drop_in_command = || create_command(&[&[STRIDESCOPE, "gs-patterns"], &peer_arguments[..]].concat());
    let [decompression_seconds, import_seconds, drop_in_seconds] = time_interleaved(
        3,
        [create_command(&[&decompressor, "-dc", trace]), create_import_command(), create_drop_in_command()],
    )?;
    println!(
        "  {name}: import {import_seconds:.2} s, {:.2}x of {decompressor} -dc (target: 1.5x); \
         gs-patterns {drop_in_seconds:.2} s",
        import_seconds / decompression_seconds
    );
    println!(
        "    memory: import {:.0} MB, gs-patterns {:.0} MB",
        measure_peak_megabytes(&mut create_import_command())?,
        measure_peak_megabytes(&mut create_drop_in_command())?
    );
    if let Some(peer) = find_program("gs_patterns") {
        let (seconds, _) = time_command(&mut create_command(&[&[peer.as_str()], &peer_arguments[..]].concat()))?;
        println!(
            "    gs_patterns {seconds:.1} s: import is {:.0}x faster, gs-patterns {:.0}x",
            seconds / import_seconds,
            seconds / drop_in_seconds
        );
    }
    Ok(())
}

pub fn measure_traces() -> Result<()> {
    let loops = build_loops()?;
    write_gzip("cpu.gz", |out| write_cpu_trace(out, 50_000_000, &loops, 10_000))?;
    compare_with_peer("50M CPU records (targets: 20x, 10x)", &["-e", "kernels"], ["cpu.gz", "kernels"])?;
    write_gzip("gpu.gz", |out| write_gpu_trace(out, 1_000_000))?;
    compare_with_peer("1M warps (targets: 15x, 10x)", &[], ["gpu.gz", "-nv"])?;

    let many: Vec<Vec<_>> =
        (0..100_000 / 6).map(|number| (0..6).map(|slot| (0x10_0000 + 24 * number + 4 * slot, 4)).collect()).collect();
    write_gzip("many.gz", |out| write_cpu_trace(out, 50_000_000, &many, 40))?;
    let create_import_command =
        |files: &[&str]| create_command(&[&[STRIDESCOPE, "import", "-o", "profile"], files].concat());
    let [many, one, four] = time_interleaved(
        3,
        [
            create_import_command(&["many.gz"]),
            create_import_command(&["cpu.gz"]),
            create_import_command(&["cpu.gz"; 4]),
        ],
    )?;
    println!(
        "  50M records of 100,000 instructions: {many:.2} s, {:.0} MB",
        measure_peak_megabytes(&mut create_import_command(&["many.gz"]))?
    );
    println!("  four CPU traces at once take {:.1}x of one", four / one);
    write_gzip("long.gz", |out| write_cpu_trace(out, 500_000_000, &loops, 10_000))?;
    println!(
        "  memory at 500M records: {:.0} MB (target: under 100 MB, and flat)",
        measure_peak_megabytes(&mut create_import_command(&["long.gz"]))?
    );
    Ok(())
}
