//! Detects an input's format from its content.

use stridescope_profile::named_enum;

use crate::cpu::{drmemtrace, lackey};
use crate::faults::{ascii, gmon};
use crate::gpu::{accel_sim, nvbit};
use crate::input::PROBED_BYTES;
use crate::text::{normalize_spaces, split_lines};

named_enum!(Format {
    Recording = "raw recording",
    Drmemtrace = "drmemtrace",
    Nvbit = "nvbit",
    Lackey = "lackey",
    AccelSim = "Accel-Sim",
    AccelSimList = "Accel-Sim kernel list",
    Gmon = "binary fault profile",
    FaultText = "ASCII fault profile",
    Tau = "TAU profile",
    /// The fallback, as a log's first line may follow much unrelated output.
    OffloadLog = "offload log",
});

pub const KNOWN_FORMATS: &str = "raw recordings of `run --save-raw`, gs_patterns CPU and .nvbit traces, DynamoRIO drmemtrace files and directories, valgrind lackey logs, \
                         Accel-Sim traces, Cluster OpenMP fault profiles, TAU profiles and offload logs, plain or in gzip, zip, zstd, lz4 \
                         or xz. Text must be UTF-8, or UTF-16 with a byte order mark. An offload runtime writes its log to standard error if you set LIBOMPTARGET_INFO=-1 (LLVM, \
                         AMD), NV_ACC_NOTIFY=31 or NV_ACC_TIME=1 (NVIDIA), PGI_ACC_DEBUG=1 (PGI) or CRAY_ACC_DEBUG=2 (Cray)";

pub fn detect_format(start: &[u8]) -> Format {
    let start = &start[..start.len().min(PROBED_BYTES)];
    if crate::recording::has_magic(start) {
        return Format::Recording;
    }
    if gmon::has_signature(start) {
        return Format::Gmon;
    }
    if nvbit::has_signature(start) {
        return Format::Nvbit;
    }
    if drmemtrace::has_signature(start) {
        return Format::Drmemtrace;
    }
    split_lines(&normalize_spaces(start))
        .map(<[u8]>::trim_ascii)
        .find_map(|line| match () {
            () if lackey::is_signature_line(line) => Some(Format::Lackey),
            () if accel_sim::is_signature_line(line) => Some(Format::AccelSim),
            () if accel_sim::parse_kernel_file_name(line).is_some() => Some(Format::AccelSimList),
            () if crate::tau::is_signature_line(line) => Some(Format::Tau),
            () if ascii::is_signature_line(line) => Some(Format::FaultText),
            () => None,
        })
        .unwrap_or(Format::OffloadLog)
}
