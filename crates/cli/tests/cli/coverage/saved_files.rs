//! Text inputs in the forms that users supply: piped through `uniq -c`, pasted, or saved on Windows.

use serde_json::json;

use crate::log_writer::DIALECTS;
use crate::offload_logs::{generate_log, get_totals, list_rules};
use crate::support::{PROFILE, Sandbox, select_columns};
use crate::synthetic;

const TAU_PROFILE: &str = r#"3 templated_functions_MULTI_TIME
# Name Calls Subrs Excl Incl ProfileCalls #
"solve (loop body) [OpenMP location: file:/src/my solver.c <40, 60>]" 1 0 1000000 1000000 0 GROUP="OpenMP"
"solve (loop body) [OpenMP location: file:/src/my solver.c <70, 80>]" 1 0 500000 500000 0 GROUP="OpenMP"
"[SAMPLE] solve [{/src/my solver.c} {45}]" 100 0 1000000 1000000 0 GROUP="TAU_SAMPLE"
0 aggregates
"#;

fn encode_utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{}", text.replace('\n', "\r\n")).encode_utf16().flat_map(to_bytes).collect()
}

fn make_variants(text: &str) -> [Vec<u8>; 6] {
    [
        encode_utf16(text, u16::to_le_bytes),
        encode_utf16(text, u16::to_be_bytes),
        text.replace(' ', "\u{a0}").into(),
        text.replace(' ', "\u{200b}\u{202f}").into(),
        text.bytes().map(|byte| if byte == b' ' { 0xa0 } else { byte }).collect(),
        text.replace('\n', "\n\u{feff}").into(),
    ]
}

#[test]
fn every_text_reader_accepts_utf16_and_non_breaking_spaces() {
    let sandbox = Sandbox::new();
    let others = [
        TAU_PROFILE,
        "I  00401000,4\n L 00600000,8\nI  00401000,4\n L 00600008,8\n",
        "IP:401000 P:0 wr:3 f:2 w:1\n",
        "-kernel name = copy\n-accelsim tracer version = 3\n#BEGIN_TB\nwarp = 0\ninsts = 1\n0010 ffffffff 1 R2 LDG.E 1 R4 4 1 0x7f0000000000 4\n#END_TB\n",
    ];
    for text in DIALECTS.map(|dialect| generate_log(dialect, 2, 4)).into_iter().chain(others.map(str::to_owned)) {
        let import_content = |content: &[u8]| {
            sandbox.write_file("input", content);
            let mut report = sandbox.import_file(&["input"]).0;
            report["runs"].take();
            report
        };
        let expected = import_content(text.as_bytes());
        for (index, variant) in make_variants(&text).iter().enumerate() {
            assert_eq!(import_content(variant), expected, "variant {index} of {text}");
        }
    }
    synthetic::save_profile(synthetic::build_profile(3, ""), &sandbox.resolve_path(PROFILE));
    for variant in make_variants("gather multiply # known\nfalse-sharing count_hits\n") {
        sandbox.write_file("known", variant);
        sandbox
            .run_stridescope(&["report", "--fail-on", "gather,false-sharing", "--accept", "known", PROFILE])
            .assert_success();
    }
}

#[test]
fn counted_lines_keep_their_totals_and_prove_no_waste() {
    let sandbox = Sandbox::new();
    for dialect in DIALECTS {
        sandbox.write_file(
            "log",
            generate_log(dialect, 3, 240).lines().map(|line| format!("7: {line}\n")).collect::<String>(),
        );
        let expected = get_totals(&sandbox.import_file(&["log"]));
        for pipeline in
            ["sort log | uniq -c", "sort log | uniq -c | sort -rn | sed 's/^/> /'", "uniq -c log", "cat -n log"]
        {
            sandbox.run_shell(&format!("{pipeline} > counted"));
            let report = sandbox.import_file(&["counted"]);
            assert_eq!(get_totals(&report), expected, "{dialect}: {pipeline}");
            assert_eq!(report.has_note("`uniq -c`"), pipeline.contains("uniq"), "{dialect}: {pipeline}");
            assert!(list_rules(&report).iter().all(|rule| rule.starts_with("repeated-")), "{dialect}: {pipeline}");
            assert!(!report.has_diagnostic("malformed-log-lines"), "{dialect}: {:#}", report.0["notes"]);
        }
    }
    let upload =
        "upload CUDA data  file=flux.F90 function=layer line=20 device=0 threadid=1 variable=depth(:) bytes=704";
    sandbox.write_file("log", format!("900000000 {upload}\n"));
    let report = sandbox.import_file(&["log"]);
    assert_eq!(get_totals(&report)[..2], [Some(900_000_000), Some(704 * 900_000_000)]);
    assert_eq!(list_rules(&report), ["tiny-transfers"].into());
    sandbox.write_file("log", format!("12 {upload}\n"));
    sandbox.import_file(&["log"]).assert_note("numbers that were ignored");
}

#[test]
fn an_array_that_returns_to_the_device_between_kernels_is_a_finding() {
    let sandbox = Sandbox::new();
    let format_event = |(line, event): (usize, &str)| {
        let location = format!("file=step.f90 function=main line={} device=0 threadid=1", line + 1);
        match event.split_once(' ') {
            Some((verb, name)) => format!("{verb} CUDA data  {location} variable={name}(:) bytes=2000000\n"),
            None => format!("launch CUDA kernel  {location} num_gangs=64 grid=64 block=128\n"),
        }
    };
    for (events, expected) in [
        ("upload field,launch,download field,upload field,launch,download field", json!([["repeated-transfer", 4]])),
        ("upload field,launch,download field,upload other,launch,download other", json!([])),
        ("upload field,launch,download field,launch,upload field,launch", json!([])),
        ("upload field,download field,upload field", json!([])),
    ] {
        sandbox.write_file("log", events.split(',').enumerate().map(format_event).collect::<String>());
        let report = sandbox.import_file(&["log"]);
        assert_eq!(select_columns(report.get_table("findings"), &["rule", "line"]), expected, "{events}");
        for finding in report.get_table("findings") {
            assert!(
                finding["advice"].as_str().unwrap().contains("`!$acc data copy(field(:))` around the kernels"),
                "{finding}"
            );
        }
    }
}

#[test]
fn two_tau_clocks_are_not_added_and_openmp_regions_have_their_lines() {
    let sandbox = Sandbox::new();
    for clock in ["TIME", "P_WALL_CLOCK_TIME"] {
        std::fs::create_dir_all(sandbox.resolve_path(&format!("tau/MULTI__{clock}"))).unwrap();
        sandbox.write_file(
            &format!("tau/MULTI__{clock}/profile.0.0.0"),
            TAU_PROFILE.replace("MULTI_TIME", &format!("MULTI_{clock}")),
        );
    }
    for input in ["tau", "tau/MULTI__P_WALL_CLOCK_TIME"] {
        let report = sandbox.import_file(&[input]);
        let times = report.get_table("counters").iter().filter(|row| row["event"] == "time");
        assert_eq!(
            select_columns(times, &["file", "line", "calls", "inclusive"]),
            json!([["/src/my solver.c", 40, 1, 1.0], ["/src/my solver.c", 70, 1, 0.5]])
        );
        assert_eq!(select_columns(report.get_table("time"), &["cpu_seconds"]), json!([[1.0]]));
    }
    sandbox.write_file("joined", TAU_PROFILE.repeat(2));
    let command_output = sandbox.try_import_file(&["joined"]);
    assert!(command_output.status.code() == Some(2) && command_output.stderr.contains("line 7"), "{command_output:?}");
}
