//! CUDA without a GPU: a test double of NVIDIA's libraries, built against their headers, runs the device code.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use serde_json::{Value, json};
use stridescope_symbols::Cubin;

use crate::support::{CommandOutput, PROFILE, Report, STRIDESCOPE, Sandbox, Source, select_columns, sum_column};

const TIMELINE: &[&str] = &["--gpu", "timeline"];
const ACCESS: &[&str] = &["--gpu", "access"];
const EXACT: &[&str] = &["--gpu", "access", "--exact"];

fn resolve_repository_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path).canonicalize().unwrap()
}

fn get_kernel_source() -> Source {
    Source(resolve_repository_path("validation/kernels.cu"))
}

fn get_linked_source() -> Source {
    Source(resolve_repository_path("validation/linked.cu"))
}

fn get_driver_source() -> Source {
    Source::new("cuda/driver.cpp")
}

/// The directory with the double, its program and a real cubin. They are built once.
fn build_test_double() -> &'static Path {
    static DIRECTORY: OnceLock<PathBuf> = OnceLock::new();
    DIRECTORY.get_or_init(|| {
        let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cuda");
        let directory_name = directory.display();
        let device = resolve_repository_path("crates/agent-cuda/device");
        Sandbox::new().run_shell(&format!(
            "mkdir -p {directory_name}; cd {directory_name}; root=$(dirname $(command -v nvcc))/..
             flags=\"-std=c++20 -I$root/include -I$root/extras/CUPTI/include -I$root/compute-sanitizer/include\"
             g++ $flags -O1 -shared -fPIC -I{} {} -Wl,-soname,libcuda.so.1 -o libcuda.so.1 -ldl
             g++ $flags -g {} libcuda.so.1 -o program
             nvcc -cubin -lineinfo -arch=sm_90 {} -o kernels.cubin; nvdisasm -c kernels.cubin > listing
             nvcc -cubin -lineinfo -arch=sm_90 -rdc=true {} -o unlinked.cubin
             nvlink -arch=sm_90 unlinked.cubin -o linked.cubin; nvdisasm -c linked.cubin > linked_listing",
            device.display(),
            Source::new("cuda/vendor.cpp").path(),
            get_driver_source().path(),
            get_kernel_source().path(),
            get_linked_source().path(),
        ));
        directory
    })
}

struct SimulatedGpu(Sandbox);

macro_rules! require_simulated_gpu {
    () => {{
        require_tools!("g++", "nvcc", "nvdisasm");
        let sandbox = Sandbox::new();
        sandbox.run_shell(&format!("ln -s {}/* .", build_test_double().display()));
        SimulatedGpu(sandbox)
    }};
}

impl SimulatedGpu {
    fn record_profile(&self, variables: &[&str], options: &[&str], arguments: &[&str]) -> CommandOutput {
        let format_double_variable = |name| format!("{name}={}/libcuda.so.1", build_test_double().display());
        let path = format!("LD_LIBRARY_PATH={}", build_test_double().display());
        let cupti = format_double_variable("STRIDESCOPE_CUPTI");
        let sanitizer = format_double_variable("STRIDESCOPE_SANITIZER");
        let setup = ["env", &path, &cupti, &sanitizer, "CUDA_VISIBLE_DEVICES="];
        self.0.run_command(
            &[&setup, variables, &[STRIDESCOPE, "run", "-o", PROFILE], options, &["--"], arguments].concat(),
        )
    }

    #[track_caller]
    fn profile_scenario(&self, variables: &[&str], options: &[&str], mode: &str) -> Report {
        self.record_profile(variables, options, &["./program", mode]).assert_success();
        self.0.read_report(&[])
    }
}

#[track_caller]
fn assert_expected_accesses(report: &Report) {
    let columns = [
        "pattern",
        "stride_bytes",
        "sectors_per_request",
        "lanes_per_request",
        "bank_conflicts_per_request",
        "accesses",
    ];
    for (marker, op, expected_access) in [
        ("coalesced", "load", json!(["unit", 4, 4.0, 32.0, null, 256])),
        ("shifted", "load", json!(["unit", 4, 5.0, 32.0, null, 256])),
        ("strided", "load", json!(["strided", 32, 32.0, 32.0, null, 256])),
        ("broadcast", "load", json!(["uniform", 0, 1.0, 32.0, null, 256])),
        ("wide", "store", json!(["unit", 16, 16.0, 32.0, null, 256])),
        ("gather", "load", json!(["irregular", null, 32.0, 32.0, null, 256])),
        ("divergent", "load", json!(["unit", 4, 1.0, 8.0, null, 64])),
        ("partial", "store", json!(["unit", 4, 3.0, 20.0, null, 160])),
        ("atomic", "store", json!(["unit", 4, 4.0, 32.0, null, 256])),
        ("staged", "load", json!(["strided", 8, 8.0, 32.0, null, 256])),
        ("conflicts", "load", json!(["strided", 128, null, 32.0, 31.0, 256])),
        ("padded", "load", json!(["strided", 132, null, 32.0, 0.0, 256])),
    ] {
        let rows =
            report.find_rows_at("access", &get_kernel_source(), marker).into_iter().filter(|row| row["op"] == op);
        assert_eq!(select_columns(rows, &columns), json!([expected_access]), "@{marker}");
    }
}

fn list_rules_at(report: &Report, source: &Source, marker: &str) -> Value {
    select_columns(report.find_rows_at("findings", source, marker), &["rule"])
}

#[test]
fn warps_have_their_expected_counts_even_if_the_program_ends_abruptly() {
    let gpu = require_simulated_gpu!();
    for mode in ["patterns", "abrupt"] {
        let report = gpu.profile_scenario(&[], EXACT, mode);
        assert_expected_accesses(&report);
        let strided = report.find_rows_at("access", &get_kernel_source(), "strided");
        assert_eq!(
            select_columns(strided, &["function", "object", "exact", "line_use"]),
            json!([["strided<8>", get_driver_source().get_object_name("in"), true, 0.125]])
        );
        let lanes = report.find_rows_at("lanes", &get_kernel_source(), "divergent");
        assert_eq!(select_columns(lanes, &["note", "width", "calls", "active_lanes"]), json!([["LDG", 32, 8, 64]]));
        assert!(report.get_table("time").is_empty() && report.has_note("--gpu timeline"));
    }
}

#[test]
fn merging_ranks_the_lines_by_the_kernels_times() {
    let gpu = require_simulated_gpu!();
    assert!(gpu.profile_scenario(&[], TIMELINE, "patterns").has_note("--gpu access"));
    gpu.0.run_shell(&format!("mv {PROFILE} times"));
    gpu.profile_scenario(&[], ACCESS, "patterns");
    let summary = gpu.0.run_stridescope(&["merge", "-o", PROFILE, "times", PROFILE]).assert_success().stdout;
    assert!(summary.contains("GPU source lines") && summary.contains("time (est.)"), "{summary}");
    let report = gpu.0.read_report(&[]);
    assert_expected_accesses(&report);
    assert!(!report.has_diagnostic("no-kernel-times") && !report.has_diagnostic("no-kernel-accesses"));
    assert_eq!(sum_column(report.get_table("kernels"), "launches"), 11.0);
    // Each kernel takes 256 us, and this one fetches 32 sectors for 4.
    let strided = report.find_rows_at("findings", &get_kernel_source(), "strided");
    assert_eq!(strided[0]["rule"], "uncoalesced-access");
    assert!((sum_column(strided, "seconds") - 256e-6 * 28.0 / 32.0).abs() < 1e-9);
    assert_eq!(list_rules_at(&report, &get_kernel_source(), "conflicts"), json!([["bank-conflicts"]]));
    for marker in ["coalesced", "shifted", "broadcast", "wide", "padded", "partial"] {
        assert_eq!(list_rules_at(&report, &get_kernel_source(), marker), json!([]), "@{marker}");
    }
    let report = gpu.profile_scenario(&[], &[EXACT, &["--kernel", "^(div|coal)"]].concat(), "patterns");
    assert_eq!(
        (report.get_table("access").len(), list_rules_at(&report, &get_kernel_source(), "divergent")),
        (2, json!([["idle-lanes"]]))
    );
}

#[test]
fn sampling_scales_a_few_launches_and_blocks_with_a_diagnostic() {
    let gpu = require_simulated_gpu!();
    let report = gpu.profile_scenario(&[], ACCESS, "many");
    assert_eq!(
        select_columns(report.get_table("access"), &["accesses", "exact", "pattern"]),
        json!([[300 * 1024 * 32, false, "unit"]])
    );
    report.assert_note("estimates");
    gpu.profile_scenario(&[], &[ACCESS, &["--save-trace", "warps.nvbit"]].concat(), "many");
    assert_eq!(gpu.0.import_file(&["warps.nvbit"]).get_table("traces")[0]["records"], 2 * 512);
    gpu.profile_scenario(&[], EXACT, "crowded").assert_note("74 GPU requests were dropped");
}

#[test]
fn the_device_counts_random_warps_as_the_import_of_its_trace_does() {
    let gpu = require_simulated_gpu!();
    let get_counts = |report: Report| {
        let columns =
            ["op", "element_bytes", "accesses", "line_use", "sectors_per_request", "bank_conflicts_per_request"];
        let mut rows: Vec<_> =
            report.get_table("access").iter().map(|row| select_columns([row], &columns).to_string()).collect();
        rows.sort();
        rows
    };
    gpu.profile_scenario(&[], &[EXACT, &["--save-trace", "warps.nvbit"]].concat(), "random");
    let live = get_counts(gpu.0.read_report(&["--by", "pc"]));
    gpu.0.import_file(&["warps.nvbit"]);
    assert_eq!((live.len(), live), (15, get_counts(gpu.0.read_report(&["--by", "pc"]))));
}

#[test]
fn the_tracers_settings_choose_kernels_and_write_patterns() {
    let gpu = require_simulated_gpu!();
    gpu.0.write_file("config", "GSNV_TARGET_KERNEL gath\r\nGSNV_TARGET_KERNEL wide(float4\r\nGSNV_FILE_PREFIX out\r\nGSNV_TRACE_OUT_FILE copy.nvbit\r\n");
    let report = gpu.profile_scenario(&["GSNV_CONFIG_FILE=config"], ACCESS, "patterns");
    assert_eq!(select_columns(report.get_table("access"), &["function"]), json!([["wide"], ["gather"]]));
    let patterns: Value = serde_json::from_str(&gpu.0.read_file("out.json")).unwrap();
    assert_eq!(patterns[0]["pattern"].as_array().unwrap().len(), 256);
    assert_eq!(gpu.0.import_file(&["copy.nvbit"]).find_rows_at("access", &get_kernel_source(), "gather").len(), 1);
    assert_eq!(gpu.0.run_shell("ls -A | grep -c trace || true"), "0\n");
}

#[test]
fn copies_have_their_lines_names_times_and_waste() {
    let report = require_simulated_gpu!().profile_scenario(&[], TIMELINE, "copies");
    const MIB: u64 = 1 << 20;
    for (marker, expected_access) in [
        ("duplicate", json!(["to_device", "in", 10, 10 * MIB, 9 * MIB])),
        ("changed", json!(["to_device", "out", 10, 10 * MIB, 0])),
        ("round_trip", json!(["to_host", "out", 10, 10 * MIB, 10 * MIB])),
        ("on_device", json!(["device_to_device", null, 10, 10 * MIB, null])),
        ("unhashed", json!(["to_host", "scratch", 10, 40960, null])),
    ] {
        let rows = report.find_rows_at("transfers", &get_driver_source(), marker);
        assert_eq!(
            select_columns(rows.clone(), &["direction", "variable", "count", "bytes", "wasted_bytes"]),
            json!([expected_access])
        );
        assert!((sum_column(rows.clone(), "seconds") * 1e9 - sum_column(rows, "bytes")).abs() < 1.0, "@{marker}");
    }
    let launches = report.find_rows_at("kernels", &get_driver_source(), "launch");
    assert_eq!(select_columns(launches, &["name", "launches", "grid", "block"]), json!([["coalesced", 10, 4, 64]]));
    assert_eq!(list_rules_at(&report, &get_driver_source(), "scratch"), json!([["repeated-allocation"]]));
    assert_eq!(list_rules_at(&report, &get_driver_source(), "changed"), json!([]));
    let duplicate = report.find_rows_at("findings", &get_driver_source(), "duplicate")[0];
    assert!(
        duplicate["rule"] == "duplicate-transfer"
            && duplicate["advice"].as_str().unwrap().starts_with("Copy `in` once")
    );
    assert!(
        report.has_note("not hashed")
            && !report.has_diagnostic("dropped-cupti-records")
            && !report.has_diagnostic("untimed-gpu-calls")
    );
}

#[test]
fn managed_memory_is_attributed_to_the_lines_that_touch_it() {
    let gpu = require_simulated_gpu!();
    let report = gpu.profile_scenario(&[], TIMELINE, "managed");
    for (marker, direction, kind, faults) in
        [("host_touch", "to_host", "managed_host", 5), ("launch", "to_device", "managed_device", 25)]
    {
        let transfers = report.find_rows_at("transfers", &get_driver_source(), marker);
        assert_eq!(
            select_columns(transfers, &["direction", "variable", "bytes"]),
            json!([[direction, "shared", 5 << 20]])
        );
        let rows =
            report.find_rows_at("faults", &get_driver_source(), marker).into_iter().filter(|row| row["kind"] == kind);
        assert_eq!(
            select_columns(rows, &["count", "object"]),
            json!([[faults, get_driver_source().get_object_name("managed")]])
        );
        assert_eq!(list_rules_at(&report, &get_driver_source(), marker), json!([["repeated-transfer"]]));
    }
    gpu.profile_scenario(&["DOUBLE_NO_MANAGED=1"], TIMELINE, "managed").assert_note("managed memory were not measured");
}

#[test]
fn a_graph_is_measured_and_its_plain_code_is_never_patched() {
    let gpu = require_simulated_gpu!();
    assert_eq!(
        sum_column(
            gpu.profile_scenario(&[], TIMELINE, "graph").find_rows_at("kernels", &get_driver_source(), "replay"),
            "launches"
        ),
        10.0
    );
    assert_eq!(
        select_columns(gpu.profile_scenario(&[], EXACT, "graph").get_table("access"), &["accesses", "exact"]),
        json!([[640, true], [64, true]])
    );
    let report = gpu.profile_scenario(&[], ACCESS, "graph");
    assert_eq!(select_columns(report.get_table("access"), &["accesses", "exact"]), json!([[640, false]]));
    report.assert_note("1 kernel was not measured");
    assert!(
        gpu.record_profile(&[], ACCESS, &["./program", "rebuilt"]).assert_success().stdout.starts_with("2 patched")
    );
    assert_eq!(select_columns(gpu.0.read_report(&[]).get_table("access"), &["accesses"]), json!([[20 * 64]]));
}

#[test]
fn modules_are_patched_only_for_the_launches_that_are_sampled() {
    let gpu = require_simulated_gpu!();
    // Without the kernel's name, its module is not known before its first launch, so the second is sampled.
    for variables in [&[][..], &["DOUBLE_NO_SYMBOL_NAMES=1"]] {
        let output = gpu.record_profile(variables, ACCESS, &["./program", "configured"]).assert_success();
        assert!(output.stdout.starts_with("2 patched"), "{output:?}");
        assert_eq!(sum_column(gpu.0.read_report(&[]).get_table("access"), "accesses"), 68.0 * 32.0);
    }
    let output = gpu.record_profile(&[], ACCESS, &["./program", "captured"]).assert_success();
    assert!(output.stdout.starts_with("2 patched"), "{output:?}");
}

#[test]
fn launches_after_the_last_reading_count_even_if_the_program_ends_abruptly() {
    let report = require_simulated_gpu!().profile_scenario(&[], ACCESS, "killed");
    assert_eq!(select_columns(report.get_table("access"), &["exact"]), json!([[false]]));
    assert!((sum_column(report.get_table("access"), "accesses") / (200.0 * 256.0) - 1.0).abs() < 0.01);
}

#[test]
fn separately_linked_functions_have_lines_and_table_capacity() {
    let report = require_simulated_gpu!().profile_scenario(&[], EXACT, "linked");
    let rows = report.find_rows_at("access", &get_linked_source(), "callee");
    assert_eq!(select_columns(rows, &["function", "accesses", "sectors_per_request"]), json!([["square", 256, 32.0]]));
    assert!(!report.has_diagnostic("dropped-gpu-requests"));
}

#[test]
fn launches_count_once_across_context_resets_forks_and_exit_handlers() {
    let gpu = require_simulated_gpu!();
    for (mode, launch_count) in [("reset", 3.0), ("fork", 2.0), ("destructor", 2.0)] {
        for options in [ACCESS, EXACT] {
            let report = gpu.profile_scenario(&[], options, mode);
            assert_eq!(sum_column(report.get_table("access"), "accesses"), 256.0 * launch_count, "{mode} {options:?}");
        }
        assert_eq!(
            sum_column(gpu.profile_scenario(&[], TIMELINE, mode).get_table("kernels"), "launches"),
            launch_count,
            "{mode}"
        );
    }
}

#[test]
fn copies_keep_their_variable_across_context_resets() {
    let report = require_simulated_gpu!().profile_scenario(&[], TIMELINE, "reset");
    let rows = report.find_rows_at("transfers", &get_driver_source(), "after_reset");
    assert_eq!(select_columns(rows, &["variable", "count", "wasted_bytes"]), json!([["in", 3, 0]]));
}

#[test]
fn copies_of_unknown_content_are_not_counted_as_wasted() {
    let report = require_simulated_gpu!().profile_scenario(&[], TIMELINE, "queued");
    for (marker, direction) in [("unsettled", "to_device"), ("foreign", "device_to_device")] {
        let rows = report.find_rows_at("transfers", &get_driver_source(), marker);
        assert_eq!(select_columns(rows, &["direction", "count", "wasted_bytes"]), json!([[direction, 10, null]]));
    }
}

#[test]
fn missing_requirements_are_reported_before_the_program_starts() {
    let gpu = require_simulated_gpu!();
    let assert_rejected = |variables: &[&str], options: &[&str], parts: &[&str]| {
        gpu.record_profile(variables, options, &["touch", "ran"]).assert_error(2, parts)
    };
    assert_rejected(&["DOUBLE_NO_GPU=1"], TIMELINE, &["sees no GPU", "CUDA_VISIBLE_DEVICES"]);
    assert_rejected(&["DOUBLE_DRIVER=12040"], ACCESS, &["driver is for CUDA 12", "13 or later"]);
    assert_rejected(&["DOUBLE_DRIVER=12040"], TIMELINE, &["is for CUDA 13, and the driver only for CUDA 12"]);
    assert_rejected(&["DOUBLE_CUPTI=140000"], TIMELINE, &["version 140000"]);
    assert_rejected(&["STRIDESCOPE_SANITIZER=/none.so"], ACCESS, &["STRIDESCOPE_SANITIZER", "/none.so"]);
    assert_rejected(&["CUDA_INJECTION64_PATH=other.so"], ACCESS, &["another tool"]);
    assert_rejected(&[], &[ACCESS, &["--kernel", "("]].concat(), &["--kernel ( is not a valid regular expression"]);
    assert_rejected(&[], &[TIMELINE, &["--kernel", "a"]].concat(), &["need --gpu access"]);
    assert_rejected(&[], &[ACCESS, &["--save-trace", "listing"]].concat(), &["will not replace listing"]);
    assert_rejected(&[], &[ACCESS, &["--save-trace", "none/trace"]].concat(), &["cannot write a trace in none"]);
    if gpu.0.run_shell("PATH=$PATH:/sbin; ldconfig -p | grep -c libcuda.so.1 || true") == "0\n" {
        assert_rejected(&["LD_LIBRARY_PATH="], TIMELINE, &["libcuda.so.1", "node with a GPU"]);
    }
    assert!(!gpu.0.resolve_path("ran").exists());
}

#[test]
fn unmeasured_work_gets_a_diagnostic() {
    let gpu = require_simulated_gpu!();
    gpu.record_profile(&[], TIMELINE, &["true"]).assert_success();
    gpu.0.read_report(&[]).assert_note("never initialized the CUDA driver");
    gpu.profile_scenario(&[], ACCESS, "idle").assert_note("no measurable work");
    gpu.profile_scenario(&[], &[ACCESS, &["--kernel", "none"]].concat(), "patterns")
        .assert_note("no kernel whose name matches none");
    gpu.profile_scenario(&["DOUBLE_TAKEN=1"], TIMELINE, "copies").assert_note("another tool holds CUPTI");
    gpu.profile_scenario(&["DOUBLE_OLD_GPU=1"], ACCESS, "graph").assert_note("this GPU is not");
    let report = gpu.profile_scenario(&["DOUBLE_DROPS=3"], TIMELINE, "patterns");
    report.assert_note("CUPTI dropped 3 records");
    assert_eq!(sum_column(report.get_table("kernels"), "launches"), 11.0);
    let late = gpu.profile_scenario(&[], &[TIMELINE, &["--delay", "1h"]].concat(), "copies");
    assert!(late.get_table("transfers").is_empty() && late.get_table("kernels").is_empty());
}

#[test]
fn lines_in_real_cubins_are_those_of_nvdisasm() {
    require_tools!("g++", "nvcc", "nvdisasm");
    let sandbox = Sandbox::new();
    for architecture in ["sm_75", "sm_90", "sm_120"] {
        let listing = sandbox.run_shell(&format!(
            "nvcc -cubin -lineinfo -arch={architecture} {} -o cubin; nvdisasm -c -gi cubin",
            get_kernel_source().path()
        ));
        let bytes = std::fs::read(sandbox.resolve_path("cubin")).unwrap();
        let cubin = Cubin::parse(&Default::default(), &bytes);
        let mut kernel = "";
        let mut chain = Vec::new();
        let mut is_new = true;
        let mut inlined = 0;
        for line in listing.lines().map(str::trim) {
            if let Some(name) = line.strip_prefix(".text.") {
                kernel = name.trim_end_matches(':');
            } else if let Some((file, rest)) =
                line.strip_prefix("//## File \"").and_then(|rest| rest.split_once("\", line "))
            {
                if std::mem::take(&mut is_new) {
                    chain.clear();
                }
                chain.push((
                    stridescope_profile::get_file_name(file),
                    rest.split(' ').next().unwrap().parse::<u32>().unwrap(),
                ));
            } else if let Some(offset) =
                line.strip_prefix("/*").and_then(|rest| u64::from_str_radix(rest.get(..4)?, 16).ok())
            {
                let lines = cubin.find_lines(kernel, offset);
                let actual: Vec<_> =
                    lines.iter().map(|(file, line)| (stridescope_profile::get_file_name(file), *line)).collect();
                assert_eq!(actual, chain, "{architecture} {kernel} {line}");
                (is_new, inlined) = (true, inlined + usize::from(chain.len() > 1));
            }
        }
        assert!(inlined > 20, "{architecture}");
        // A cubin with any one byte changed still gives an answer.
        for at in (0..bytes.len()).step_by(13) {
            let mut corrupt = bytes.clone();
            corrupt[at] ^= 0x91;
            assert!(Cubin::parse(&Default::default(), &corrupt).find_lines(kernel, 0).len() < 100);
        }
    }
}
