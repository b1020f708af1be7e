//! `import` and `acc-trace` on offload logs: public ones, generated ones, and both with prefixes, colour codes and other noise.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::log_writer::{ARRAY_BYTES, DIALECTS, write_log};
use crate::support::{Report, STRIDESCOPE, Sandbox, select_columns, sum_column};

pub fn generate_log(dialect: &str, variables: u64, rounds: u64) -> String {
    let mut log = Vec::new();
    write_log(&mut log, dialect, variables, rounds).unwrap();
    String::from_utf8(log).unwrap()
}

/// Uploads, their bytes, downloads, their bytes, and launches. A sum with an unknown part is unknown.
pub fn get_totals(report: &Report) -> [Option<u64>; 5] {
    let sum_direction = |direction, column: &str| {
        report
            .get_table("transfers")
            .iter()
            .filter(|row| row["direction"] == direction)
            .map(|row| row[column].as_u64())
            .sum()
    };
    let launches = Some(sum_column(report.get_table("kernels"), "launches") as u64);
    [
        sum_direction("to_device", "count"),
        sum_direction("to_device", "bytes"),
        sum_direction("to_host", "count"),
        sum_direction("to_host", "bytes"),
        launches,
    ]
}

pub fn list_rules(report: &Report) -> BTreeSet<&str> {
    report.get_table("findings").iter().map(|finding| finding["rule"].as_str().unwrap()).collect()
}

#[test]
fn public_logs_have_their_totals() {
    let directory = require_corpus!("offload-logs");
    let sandbox = Sandbox::new();
    let sources = std::fs::read_to_string(directory.join("SOURCES.md")).unwrap();
    let rows =
        sources.lines().map(|line| line.split('|').map(|cell| cell.trim_matches([' ', '`'])).collect::<Vec<_>>());
    let rows: Vec<_> = rows.filter(|cells| cells.len() > 9 && cells[1].ends_with(".log")).collect();
    assert!(rows.len() >= 23);
    for cells in rows {
        let text = std::fs::read_to_string(directory.join(cells[1])).unwrap();
        let two_rank_log: String = text.lines().map(|line| format!(" 3: {line}\r\n12: {line}\r\n")).collect();
        for (log, copies) in [(text, 1), (two_rank_log, 2)] {
            sandbox.write_file("log", log);
            let report = sandbox.import_file(&["log"]);
            for (actual, expected) in get_totals(&report).into_iter().zip(&cells[4..9]) {
                assert!(
                    *expected == "?" || actual == expected.parse().ok().map(|total: u64| total * copies),
                    "{cells:?}: {actual:?}"
                );
            }
            assert!(
                !report.has_diagnostic("malformed-log-lines") && !list_rules(&report).contains("duplicate-transfer"),
                "{cells:?}"
            );
        }
    }
    let report = sandbox.import_file(&[directory.join("own-patterns.log").to_str().unwrap()]);
    let select_variable = |name: &str| {
        select_columns(
            report.get_table("transfers").iter().filter(|row| row["variable"] == name),
            &["line", "wasted_bytes"],
        )
    };
    assert_eq!([select_variable("c"), select_variable("g")], [json!([[null, 2048], [34, null]]), json!([[30, null]])]);
    assert_eq!(list_rules(&report), ["round-trip-transfer", "unused-transfer"].into());
}

#[test]
fn acc_trace_matches_the_filter_without_its_bugs() {
    let directory = require_corpus!("acc-debug");
    let sandbox = Sandbox::new();
    let run_acc_trace = |name: &str| {
        sandbox.run_stridescope(&["acc-trace", directory.join(name).to_str().unwrap()]).assert_success().stdout
    };
    for name in ["rules", "mixed"] {
        let actual = run_acc_trace(&format!("{name}.log"));
        let reference = std::fs::read_to_string(directory.join(format!("{name}.expected"))).unwrap();
        let list_warnings = |text: &str| {
            text.lines().filter_map(|line| Some(line.split_once("! WARNING: ")?.1.to_owned())).collect::<BTreeSet<_>>()
        };
        let list_events = |text: &str| {
            let lines = text.lines().filter(|line| !line.contains("WARNING") && !line.contains("!! mapping found"));
            lines
                .map(|line| if line.contains("!!!!") { line.rsplit_once(' ').unwrap().0 } else { line }.to_owned())
                .collect::<Vec<_>>()
        };
        assert_eq!(
            (list_events(&actual), list_warnings(&actual)),
            (list_events(&reference), list_warnings(&reference)),
            "{name}"
        );
    }
    let quirks = run_acc_trace("quirks.log");
    let expected = "\
[61] >> upload field(:,:) to device (0x7f0004002000 -> 0x704201200).
[62] Found s_x (host_addr = 0x7f0004003000)
[63] >> upload s.x to device (0x7f0004003000 -> 0x704202200).Origin name: s_x
[64] Found successor (host_addr = 0x7f0000002000)
[65] >> upload successor to device (0x7f0000002000 -> 0x700201200).
[66] >> upload u0 to device (0x7f0000000040 -> 0x700200040).
[67] >> Check for 'u0' to device (0x7f0000000000 -> 0x700200000).\x20
[68] >> Check for 'u0' to device (0x7f0000000000 -> 0x700200000).\x20
[69] >> mapping found:  0x7f0000000000 -> 0x700200000 for alias!!!!  u0 0x700200000
[70] !! mapping found:  0x7f0000000000 for u0      >> probe hostptr=0x7f0000000000
[72] >>>>>>> Kernel second_gpu
[73] !!! WARNING: kernel second_gpu launched with thread block 1x1x1
[74] !!! WARNING: kernel second_gpu launched with thread block 1x1x1
";
    assert_eq!(&quirks[quirks.find("[61]").unwrap()..], expected);
    assert_eq!(quirks.matches("copyin for mirror variable. lineno=12").count(), 1);

    let report = sandbox.import_file(&[directory.join("rules.log").to_str().unwrap()]);
    assert_eq!(get_totals(&report), [3, 5120, 6, 10240, 2].map(Some));
    assert!(report.get_table("transfers").iter().all(|row| row["variable"] == "u0" || row["variable"] == "work"));
    assert!(list_rules(&report).is_superset(&["mirror-clause", "serial-kernel"].into()));
}

#[test]
fn each_dialect_gives_the_same_totals_however_it_was_saved() {
    let sandbox = Sandbox::new();
    for dialect in DIALECTS {
        let log = generate_log(dialect, 3, 12);
        let map_lines = |transform: &dyn Fn(&str) -> Vec<u8>| log.lines().flat_map(transform).collect::<Vec<_>>();
        let longest = log
            .lines()
            .filter(|line| line.contains("8000") || line.contains("dataup1"))
            .max_by_key(|line| line.len())
            .unwrap();
        let variants = [
            log.clone().into_bytes(),
            log.trim_end().into(),
            format!("{log}{}", &longest[..longest.len() * 3 / 4]).into(),
            log.replace('\n', "\r\n").into(),
            format!("\u{feff}My run\n\n{}\n{log}", "residual 0.1\n".repeat(40_000)).into(),
            format!("{}{log}", "x".repeat(3 << 20)).into(),
            map_lines(&|line| format!("\x1b[1;31m{line}\x1b[0m\n").into()),
            map_lines(&|line| [b"caf\xe9 \0\xff ACC: 0.93\nstep 5 of 9\r", line.as_bytes(), b"\n"].concat()),
            map_lines(&|line| format!("> {}\n", line.replace("  ", "\t").replace(" \t", "\t")).into()),
            map_lines(&|line| format!("[1,7]<stderr>:{line}\n").into()),
            map_lines(&|line| format!("2027-01-05T10:00:00Z     {line}\n").into()),
        ];
        for (number, variant) in variants.into_iter().enumerate() {
            sandbox.write_file("log", variant);
            let report = sandbox.import_file(&["log"]);
            let count = (dialect != "cray1").then_some(12);
            assert_eq!(
                get_totals(&report),
                [count, Some(12 * ARRAY_BYTES), count, Some(12 * ARRAY_BYTES), Some(12)],
                "{dialect} {number}"
            );
            let expected = ["repeated-transfer", "repeated-allocation"]
                .into_iter()
                .take(if ["pgi", "cray1"].contains(&dialect) { 1 } else { 2 });
            assert_eq!(list_rules(&report), expected.collect(), "{dialect} {number}");
        }
        sandbox.write_file("log", &log);
        let event_log = sandbox.run_shell(&format!("gzip < log | {STRIDESCOPE} acc-trace"));
        assert_eq!(
            [">> upload ", ">> download ", ">>>>>>> Kernel "].map(|prefix| event_log.matches(prefix).count()),
            [12; 3],
            "{dialect}"
        );
    }
}

#[test]
fn ranks_have_separate_rows() {
    let sandbox = Sandbox::new();
    let log: String = generate_log("info", 1, 1)
        .lines()
        .flat_map(|line| (0..4).map(move |rank| format!("{rank}: {line}\n")))
        .collect();
    sandbox.write_file("log", log);
    assert_eq!(list_rules(&sandbox.import_file(&["log"])), BTreeSet::new());
    let report = sandbox.read_report(&["--by", "process"]);
    assert_eq!(
        select_columns(report.get_table("kernels"), &["process", "line", "grid", "block"]),
        (0..4).map(|rank| json!([rank, 10, 64, 128])).collect::<Value>()
    );
}

#[test]
fn acc_trace_can_select_one_variable() {
    let sandbox = Sandbox::new();
    for dialect in ["pgi", "notify", "cray2", "cray3", "info"] {
        sandbox.write_file("log", generate_log(dialect, 12, 24).replace("rho2", "rho2\x1b]0;title\x07\u{9b}"));
        let event_log = sandbox.run_stridescope(&["acc-trace", "--variable", "RHO1", "log"]).assert_success().stdout;
        assert_eq!(
            (event_log.matches(">> upload rho1").count(), event_log.matches(">> upload").count()),
            (2, 2),
            "{event_log}"
        );
        assert!(
            !sandbox
                .run_stridescope(&["acc-trace", "log"])
                .assert_success()
                .stdout
                .contains(['\x1b', '\x07', '\u{9b}'])
        );
        assert!(
            sandbox
                .run_stridescope(&["acc-trace", "--variable", "pressure", "log"])
                .stderr
                .contains("no variable \"pressure\"")
        );
    }
}

#[test]
fn unreadable_logs_and_lines_are_reported() {
    let sandbox = Sandbox::new();
    sandbox.write_file("output.txt", "step 1\nFunction f = 2 = 3\nACC: 0.93\nCall me: maybe\n");
    for command in ["import", "acc-trace"] {
        sandbox
            .run_stridescope(&[command, "output.txt"])
            .assert_error(2, &["output.txt", "LIBOMPTARGET_INFO", "NV_ACC_NOTIFY", "CRAY_ACC_DEBUG"]);
    }
    sandbox.run_stridescope(&["import", "/dev/zero"]).assert_error(2, &["unknown format"]);
    sandbox.write_file("log", generate_log("notify", 1, 2).replacen("(:) bytes=8000", "(:) bytes=lots", 1));
    let report = sandbox.import_file(&["log"]);
    report.assert_note("1 line looks like an offload log's, but could not be parsed and is not counted: line 3 (");
    assert_eq!(get_totals(&report)[0], Some(1));
}

#[test]
fn findings_need_evidence_in_the_log() {
    let sandbox = Sandbox::new();
    let log = generate_log("info", 1, 1);
    let import_log = |text: String| {
        sandbox.write_file("log", text);
        sandbox.import_file(&["log"])
    };
    let remove_lines = |log: &str, patterns: &[&str]| {
        log.split_inclusive('\n')
            .filter(|line| !patterns.iter().any(|pattern| line.contains(pattern)))
            .collect::<String>()
    };
    assert_eq!(list_rules(&import_log(log.split_inclusive('\n').take(4).collect())), BTreeSet::new());
    assert_eq!(list_rules(&import_log(remove_lines(&log, &["Launching", "Entering", "tofrom"]))), BTreeSet::new());
    assert_eq!(get_totals(&import_log(remove_lines(&log, &["Launching"])))[4], Some(1));
    let unused = import_log(remove_lines(&log, &["Launching"]).replace("OpenMP kernel", "OpenMP data region"));
    assert_eq!(list_rules(&unused), ["round-trip-transfer", "unused-transfer"].into());

    let serial = log.replace("64 blocks and 128 threads", "1 blocks and 1 threads");
    assert_eq!(list_rules(&import_log(serial.clone())), ["serial-kernel"].into());
    assert_eq!(list_rules(&import_log(serial.replace("SPMD", "Generic"))), BTreeSet::new());

    // NOTIFY and TIME together log each event twice.
    let timing = "Accelerator Kernel Timing data\n/src/step.f90\n  step  NVIDIA  devicenum=0\n    10: compute region reached 2 times\n\
        10: kernel launched 2 times\n grid: [8-64]  block: [32x4]\n elapsed time(us): total=1,500 max=800 min=700 avg=750\n\
        10: data copyin transfers: 2\n device time(us): total=50 max=25 min=25 avg=25\n";
    assert_eq!(get_totals(&import_log(generate_log("notify", 1, 2) + timing)), [2, 16000, 2, 16000, 2].map(Some));
    assert_eq!(
        select_columns(
            import_log(timing.to_owned()).get_table("kernels"),
            &["file", "line", "grid", "block", "seconds"]
        ),
        json!([["/src/step.f90", 10, 64, 128, 0.0015]])
    );
}

#[test]
fn a_present_table_is_a_snapshot() {
    let sandbox = Sandbox::new();
    let dump = "Present table dump for device[1]: NVIDIA Tesla GPU 0, compute capability 8.0, threadid=1\n\
        host:0x4000 device:0x7f00200 size:100 presentcount:0+1 line:22 name:p->buf[:p->n]\nallocated block device:0x7f00200 size:512 thread:1\n";
    sandbox.write_file(
        "log",
        format!("{dump}{dump}FATAL ERROR: data in PRESENT clause was not found on device 1: name=rho host:0x5000\n"),
    );
    let summary = sandbox.try_import_file(&["log"]).assert_success().stdout;
    assert!(
        summary.contains("100 B         1  line 22      p->buf[:p->n]") && summary.contains("name=rho"),
        "{summary}"
    );
    assert!(sandbox.read_report(&[]).get_table("transfers").is_empty());
}
