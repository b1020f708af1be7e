//! Traces with known contents, in every format and container, complete and corrupt.

use serde_json::{Value, json};

use crate::support::{Mode, PROFILE, Report, STRIDESCOPE, Sandbox, Source, select_columns, sum_column};
use crate::trace_writer::{encode_nvbit_header, encode_nvbit_warp, encode_record, hash_index};

const DATA: u64 = 0x7f00_0000_0000;

/// Two threads alternate. One gathers, and both copy.
fn generate_cpu_trace(rounds: u64) -> Vec<u8> {
    let mut records = vec![encode_record(25, 0, 7)];
    for round in 0..rounds {
        for thread in [1, 2] {
            records.extend([
                encode_record(22, 4, thread),
                encode_record(10, 4, 0x1000),
                encode_record(1, 4, (thread << 32) + 4 * round),
            ]);
        }
        records.extend([encode_record(10, 4, 0x2000), encode_record(0, 8, DATA + 8 * hash_index(round))]);
    }
    records.push(encode_record(26, 0, 0));
    records.concat()
}

fn generate_gpu_trace(warp_count: u32) -> Vec<u8> {
    let mut bytes = encode_nvbit_header(6 * u64::from(warp_count));
    for warp in 0..warp_count {
        let first = 32 * u64::from(warp);
        bytes.extend(encode_nvbit_warp(warp, 1, 0, |lane| DATA + 8 * (first + lane)));
        bytes.extend(encode_nvbit_warp(warp, 2, 0, |lane| DATA + 128 * (first + lane)));
        bytes.extend(encode_nvbit_warp(
            warp,
            3,
            3,
            |lane| if lane < 20 { DATA + 32 * hash_index(first + lane) } else { 0 },
        ));
        bytes.extend(encode_nvbit_warp(warp, 4, 0, |_| DATA + 8 * u64::from(warp)));
        bytes.extend(encode_nvbit_warp(warp, 5, 2, |lane| 8 * lane));
        bytes.extend(encode_nvbit_warp(warp, 6, 1, |_| 0));
    }
    bytes
}

fn select_by_line(report: &Report, table: &str, columns: &[&str]) -> Value {
    let mut rows: Vec<_> = report.get_table(table).iter().collect();
    rows.sort_by_key(|row| row["line"].as_u64());
    select_columns(rows, columns)
}

#[test]
fn threads_have_separate_rows_and_a_gather_is_found_without_symbols() {
    let sandbox = Sandbox::new();
    sandbox.write_file("trace", generate_cpu_trace(100_000));
    let summary = sandbox.try_import_file(&["trace"]).assert_success().stdout;
    assert!(summary.contains("2 threads") && summary.contains("instruction at 0x2000"), "{summary}");
    let report = sandbox.read_report(&["--by", "thread"]);
    assert_eq!(
        select_columns(report.get_table("access"), &["thread", "op", "pattern", "indirect", "bytes", "exact", "line"]),
        json!([
            [2, "load", "irregular", null, 800_000, true, null],
            [1, "store", "unit", null, 400_000, true, null],
            [2, "store", "unit", null, 400_000, true, null],
        ])
    );
    assert_eq!(select_columns(report.get_table("findings"), &["rule", "seconds"]), json!([["gather", null]]));
    assert!(report.get_table("time").is_empty());
    let patterns = sandbox
        .run_stridescope(&["report", "--format", "spatter", "--pattern-length", "5", PROFILE])
        .assert_success()
        .stdout;
    let min_index = (0..4096).map(hash_index).min().unwrap();
    assert_eq!(
        serde_json::from_str::<Value>(&patterns).unwrap()[0]["pattern"],
        json!([0, 1, 2, 3, 4].map(|index| hash_index(index) - min_index))
    );
}

#[test]
fn every_container_gives_the_same_rows_from_a_file_or_a_pipe() {
    require_tools!("gzip", "zstd", "lz4", "xz", "zip");
    let sandbox = Sandbox::new();
    sandbox.write_file("trace", generate_cpu_trace(20_000));
    let plain = sandbox.import_file(&["trace"]).0["access"].clone();
    sandbox.run_shell("split -n2 trace part.; zip -q packed.zip part.*; zip -q - part.* | cat >streamed.zip");
    for tool in ["gzip", "zstd", "lz4", "xz"] {
        sandbox.run_shell(&format!("{tool} -c part.aa >packed.{tool}; {tool} -c part.ab >>packed.{tool}"));
    }
    for file in ["trace", "packed.gzip", "packed.zstd", "packed.lz4", "packed.xz", "packed.zip"] {
        assert_eq!(sandbox.import_file(&[file]).0["access"], plain, "{file}");
        sandbox.run_shell(&format!("cat {file} | '{STRIDESCOPE}' import -o {PROFILE} -"));
        assert_eq!(sandbox.read_report(&[]).0["access"], plain, "{file}");
        sandbox.run_shell(&format!("head -c $(($(wc -c <{file}) * 3 / 4)) {file} >prefix"));
        sandbox.try_import_file(&["prefix"]).assert_error(2, &["prefix", "byte", "truncated"]);
        assert!(
            (20_000.0..60_000.0).contains(&sum_column(sandbox.read_report(&[]).get_table("access"), "accesses")),
            "{file}"
        );
    }
    assert_eq!(sandbox.import_file(&["streamed.zip"]).0["access"], plain);
}

#[test]
fn a_corrupt_trace_keeps_earlier_records_and_reports_the_offset() {
    let sandbox = Sandbox::new();
    let cpu = generate_cpu_trace(10);
    let gpu = generate_gpu_trace(2);
    let start = encode_nvbit_header(0).len();
    let patch_bytes =
        |bytes: &[u8], offset: usize, new: &[u8]| [&bytes[..offset], new, &bytes[offset + new.len()..]].concat();
    for (bytes, offset, cause, accesses) in [
        (cpu[..113].to_vec(), 108, "middle of a record", 3.0),
        (cpu[..108].to_vec(), 108, "footer", 3.0),
        (patch_bytes(&cpu, 108, &encode_record(999, 0, 0)), 108, "not a record type", 3.0),
        (patch_bytes(&cpu, 108, &encode_record(17, 60000, 0)), 108, "limit of 8", 3.0),
        (gpu[..start + 312].to_vec(), start + 312, "1 of 12 warps", 32.0),
        (patch_bytes(&gpu, start + 312 + 40, &[0, 0, 0, 64]), start + 312, "limit of 64", 32.0),
        (patch_bytes(&gpu, 8, &[0xff; 8]), 8, "limit", 0.0),
        (b"I  00401000,3\n L 00601000,8\n L 006010zz,8\n".to_vec(), 28, "line 3", 1.0),
        (b"I  00401000,3\n L 00601000,8\n L 006".to_vec(), 28, "truncated", 1.0),
    ] {
        sandbox.write_file("trace", bytes);
        sandbox.try_import_file(&["trace"]).assert_error(2, &["trace", &format!("byte {offset}:"), cause]);
        let report = sandbox.read_report(&[]);
        assert_eq!(sum_column(report.get_table("access"), "accesses"), accesses, "{cause}");
        assert!(report.has_note("partial") && report.get_table("runs")[0]["partial"] == true);
        assert!(report.get_table("access").iter().all(|row| row["exact"] == false));
    }
}

#[test]
fn unreadable_inputs_are_rejected() {
    let sandbox = Sandbox::new();
    sandbox.run_shell("echo hello >text; touch empty; mkdir -p directory run/raw; touch run/raw/a.raw.lz4");
    sandbox.write_file("trace", generate_cpu_trace(1));
    for (arguments, parts) in [
        (&["text"][..], &["text", "drmemtrace", "lackey", "nvbit", "Accel-Sim"][..]),
        (&["empty"], &["empty", "is empty"]),
        (&["missing"], &["missing", "No such file"]),
        (&["directory"], &["directory", "no traces"]),
        (&["run"], &["run", "drrun"]),
        (&["-e", "text", "trace"], &["text", "ELF"]),
    ] {
        sandbox.try_import_file(arguments).assert_error(2, parts);
        assert!(!sandbox.resolve_path(PROFILE).exists());
    }
}

#[test]
fn warps_show_their_sectors_and_lanes() {
    let sandbox = Sandbox::new();
    sandbox.write_file("trace", generate_gpu_trace(400));
    let report = sandbox.import_file(&["trace"]);
    assert_eq!(
        select_by_line(
            &report,
            "access",
            &[
                "line",
                "op",
                "pattern",
                "stride_bytes",
                "accesses",
                "line_use",
                "sectors_per_request",
                "lanes_per_request",
                "object"
            ]
        ),
        json!([
            [1, "load", "unit", 8, 12800, 1.0, 8.0, 32.0, null],
            [2, "load", "strided", 128, 12800, 0.25, 32.0, 32.0, null],
            [3, "store", "irregular", null, 8000, 0.25, 20.0, 20.0, null],
            [4, "load", "uniform", 0, 12800, 0.25, 1.0, 32.0, null],
            [5, "load", "unit", 8, 12800, null, null, 32.0, "[shared]"],
        ])
    );
    let lanes = select_by_line(&report, "lanes", &["width", "calls", "all_off", "active_lanes"]);
    assert_eq!([&lanes[2], &lanes[5]], [&json!([32, 400, 0, 8000]), &json!([32, 400, 400, 0])]);
    assert_eq!(
        select_columns(report.get_table("findings"), &["rule", "line"]),
        json!([["uncoalesced-access", 2], ["uncoalesced-access", 3]])
    );
    crate::reports::assert_formats_agree(&sandbox, &["access", "lanes", "traces", "findings"]);
}

const ACCEL_SIM: &str = "-kernel name = _Z5scalePfPKi
-grid dim = (1,1,1)
-shmem base_addr = 0x00007f0000000000
-accelsim tracer version = 4
-enable lineinfo = 1

#traces format = [line_num] PC mask dest_num [reg_dests] opcode src_num [reg_srcs] mem_width [adrrescompress?] [mem_addresses]

#BEGIN_TB

thread block = 0,0,0

warp = 0
insts = 6
7 0000 ffffffff 1 R1 MOV 0 0 0
8 0010 ffffffff 1 R2 LDG.E 1 R4 4 1 0x7e0000000000 4 0
9 0020 0000ffff 0 STG.E.64 2 R4 R2 8 1 0x7e0000100000 256 0
10 0030 000001ff 1 R2 LDG.E.U8 1 R4 1 2 0x7e0000200000 4096 -512 70000 -9000 640 33333 -2222 12345 0
11 0040 00000005 1 R2 LD.E 1 R4 4 0 0x7f0000000010 0x7f0000000010 0
12 0050 00000000 1 R2 LDG.E 1 R4 4 1 0x0 0 0

#END_TB
";

#[test]
fn accel_sim_traces_are_read_in_each_address_mode() {
    let sandbox = Sandbox::new();
    sandbox.run_shell("mkdir traces");
    sandbox.write_file("traces/kernel-1.traceg", ACCEL_SIM);
    sandbox.write_file("traces/kernel-2.traceg", format!("\u{feff}A title\n{ACCEL_SIM}").replace('\n', "\r\n"));
    sandbox.write_file("traces/kernel-1.trace", "the same kernel, before it was grouped");
    sandbox
        .write_file("traces/kernelslist.g", "MemcpyHtoD,0x00007e0000000000,4096\nkernel-1.traceg\nkernel-2.traceg\n");
    for path in ["traces", "traces/kernelslist.g"] {
        let report = sandbox.import_file(&[path]);
        assert_eq!(
            select_by_line(
                &report,
                "access",
                &["function", "line", "pattern", "element_bytes", "accesses", "sectors_per_request", "object"]
            ),
            json!([
                ["scale", 8, "unit", 4, 64, 4.0, null],
                ["scale", 9, "strided", 8, 32, 16.0, null],
                ["scale", 10, "irregular", 1, 18, 9.0, null],
                ["scale", 11, "uniform", 4, 4, null, "[shared]"],
            ])
        );
    }
    sandbox.write_file("prefix", &ACCEL_SIM[..ACCEL_SIM.find("10 0030").unwrap()]);
    sandbox.try_import_file(&["prefix"]).assert_error(2, &["prefix", "#END_TB"]);
}

fn write_small_loops(sandbox: &Sandbox) -> Source {
    let loops = std::fs::read_to_string(Source::new("patterns/loops.c").0).unwrap();
    sandbox.write_file("small.c", loops.replace("N = 1 << 19, SIDE = 1024", "N = 1 << 13, SIDE = 128"))
}

#[test]
fn lackey_and_an_exact_run_agree_on_the_hot_lines() {
    require_tools!("gcc", "valgrind");
    let sandbox = Sandbox::new();
    let source = write_small_loops(&sandbox);
    for (flags, verbose) in [("-O0", ""), ("-O2 -no-pie", ""), ("-O3", "-v -v")] {
        sandbox.compile_program(&format!("gcc -g {flags}"), &source);
        sandbox.run_shell(&format!("valgrind --tool=lackey --trace-mem=yes {verbose} --log-file=log ./program 1"));
        let select_hot_rows = |report: Report| {
            let rows = report.get_table("access").iter().filter(|row| {
                row["file"] == source.path()
                    && row["function"] != "main"
                    && row["pattern"] != "uniform"
                    && row["bytes"].as_u64() > Some(4000)
            });
            let columns = ["line", "op", "pattern", "indirect", "stride_bytes", "element_bytes", "accesses", "bytes"];
            let mut rows: Vec<_> =
                select_columns(rows, &columns).as_array().unwrap().iter().map(Value::to_string).collect();
            rows.sort();
            rows
        };
        let imported = sandbox.import_file(&["-e", "program", "log"]);
        assert!(!imported.has_diagnostic("instruction-count-mismatch"));
        assert!(imported.find_rows_at("access", &source, "hash").iter().any(|row| row["object"] == "table"));
        let traced = select_hot_rows(imported);
        let live = select_hot_rows(sandbox.profile_program(Mode::Exact, &["./program", "1"]));
        assert!(live.len() > 25);
        let subtract_rows = |rows: &[String], others: &[String]| {
            rows.iter().filter(|row| !others.contains(row)).cloned().collect::<Vec<_>>()
        };
        assert!(
            traced == live,
            "{flags}: traced {:?}, live {:?}",
            subtract_rows(&traced, &live),
            subtract_rows(&live, &traced)
        );
    }
}

#[test]
fn a_mismatched_build_is_reported_and_gives_no_lines() {
    require_tools!("gcc", "valgrind");
    let sandbox = Sandbox::new();
    let source = write_small_loops(&sandbox);
    for flags in ["-pie", "-no-pie"] {
        sandbox.compile_program(&format!("gcc -g -O2 {flags}"), &source);
        sandbox.run_shell("valgrind --tool=lackey --trace-mem=yes --log-file=log ./program 1 gather");
        // The log names the program itself.
        assert!(!sandbox.import_file(&["log"]).find_rows_at("access", &source, "gather").is_empty());
        sandbox.compile_program(&format!("gcc -g -O1 {flags}"), &source);
        sandbox.try_import_file(&["-e", "program", "log"]).assert_error(2, &["program", "does not match"]);
        for report in [sandbox.read_report(&[]), sandbox.import_file(&["log"])] {
            assert!(
                report.get_table("access").len() > 5
                    && report.get_table("access").iter().all(|row| row["line"].is_null())
            );
        }
    }
}

#[test]
fn gs_patterns_writes_beside_the_trace_and_keeps_its_exit_codes() {
    let sandbox = Sandbox::new();
    sandbox.run_shell("mkdir a.gz.d");
    sandbox.write_file("a.gz.d/t.bin", generate_gpu_trace(3000));
    sandbox.write_file("config", "\u{feff}# copy it\r\n\r\ngsnv_trace_out_file\tcopy # here\r\nNONSENSE 1\r\n");
    let script = format!("gzip a.gz.d/t.bin; GSNV_CONFIG_FILE=config '{STRIDESCOPE}' gs-patterns a.gz.d/t.bin.gz -nv");
    sandbox.run_command(&["sh", "-c", &script]).assert_error(0, &["config:4", "NONSENSE"]);
    assert_eq!(std::fs::read(sandbox.resolve_path("copy")).unwrap(), generate_gpu_trace(3000));
    let patterns: Value = serde_json::from_str(&sandbox.read_file("a.gz.d/t.bin.json")).unwrap();
    let scatter: Vec<_> = (0..3000 * 32).filter(|lane| lane % 32 < 20).map(|lane| 4 * hash_index(lane)).collect();
    let min_index = scatter.iter().min().unwrap();
    let scatter: Vec<_> = scatter.iter().map(|index| index - min_index).collect();
    assert!(
        patterns[1]["pattern"] == json!(scatter)
            && patterns[0]["pattern"] == (0..96_000).map(|lane| 16 * lane).collect::<Value>()
    );
    assert!(
        std::fs::read(sandbox.resolve_path("a.gz.d/t.bin.s.000.08B.sbin"))
            .unwrap()
            .into_iter()
            .eq(scatter.into_iter().flat_map(u64::to_le_bytes))
    );

    sandbox
        .run_stridescope(&["gs-patterns", "missing.gz", "-nv"])
        .assert_error(255, &["ERROR: <GSFileError>", "missing.gz"]);
    sandbox.run_stridescope(&["gs-patterns", "copy", "no such binary"]).assert_error(255, &["no such binary"]);
    sandbox.run_stridescope(&["gs-patterns", "config", "-nv"]).assert_error(1, &["ERROR: <GSDataError>", "config"]);
    assert_eq!(sandbox.run_stridescope(&["gs-patterns", "copy"]).status.code(), Some(1));
}
