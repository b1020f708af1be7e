//! Cluster OpenMP profiles, through `import` and `segvprof`.

use serde_json::{Value, json};

use crate::support::{STRIDESCOPE, Sandbox, select_columns, sum_column};

const HEADER: &[u8] = b"gmon\x01\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";

fn encode_statistic(name: &str, entries: &[(u64, u32)], address_bytes: usize) -> Vec<u8> {
    let mut bytes = [&[3][..], &(entries.len() as u32).to_le_bytes(), format!("{name:\0<64}").as_bytes()].concat();
    for (pc, count) in entries {
        bytes.extend(pc.to_le_bytes().into_iter().take(address_bytes).chain(count.to_le_bytes()));
    }
    bytes
}

fn encode_libraries(entries: &[(u64, &str)]) -> Vec<u8> {
    let mut bytes = [&[4, 0, 0, 0, 0][..], &(entries.len() as u32).to_le_bytes()].concat();
    for (address, path) in entries {
        bytes.extend(address.to_le_bytes().into_iter().chain((path.len() as u16).to_le_bytes()).chain(path.bytes()));
    }
    bytes
}

#[test]
fn the_scripts_bugs_are_not_reproduced() {
    require_tools!("g++", "nm");
    let sandbox = Sandbox::new();
    sandbox.compile_program(
        "g++ -g -pie -fpie",
        &sandbox.write_file("heat-2d b.cpp", "int get(unsigned long i) { return i; }\nint main() {}"),
    );
    let function_address = u64::from_str_radix(&sandbox.run_shell("nm program | grep _Z3get")[..16], 16).unwrap();
    for (file, base) in [("p_0.gmon", 0x5500_0000_0000), ("p_01.renamed.gmon", 0x5600_0000_0000)] {
        let records = [
            [&[1][..], &[3; 20]].concat(),
            encode_statistic("a::b #1:Fetch SEGVs\0junk", &[(base + function_address, 60), (0x10, 1)], 8),
            encode_statistic("a::b #1:Total", &[(base + function_address, 60), (0x10, 1)], 8),
            encode_libraries(&[(0, ""), (base, "/elsewhere/program\0")]),
        ];
        sandbox.write_file(file, [HEADER.to_vec(), records.concat()].concat());
    }
    let format_table = |name| {
        format!(
            "{name}:\n     Count Function           Source Location/Library\n       120 get(unsigned long) heat-2d b.cpp:1\n         \
             2 (1%) at 1 location below the threshold of 50.\n       122 Grand Total\n\n"
        )
    };
    let tables = format_table("Total") + &format_table("Fetch SEGVs");
    let files = ["p_0.gmon", "p_01.renamed.gmon"];
    let command_output = sandbox
        .run_stridescope(&["segvprof", files[0], "-exe=program", files[1], "--no-pc", "--no-html"])
        .assert_success();
    assert_eq!(command_output.stdout, format!("Whole Program\n{tables}a::b #1\n{tables}"));
    assert!(command_output.stderr.contains("1 address lies outside"));
    sandbox.import_file(&["-e", "program", files[0], files[1]]);
    let report = sandbox.read_report(&["--by", "process,region"]);
    assert_eq!(
        select_columns(&report.get_table("faults")[..2], &["line", "process", "region", "kind", "count"]),
        json!([[1, 0, "a::b #1", "fetch", 60], [1, 1, "a::b #1", "fetch", 60]])
    );
    assert!(!sandbox.resolve_path("SEGVprof_program.html").exists());
    let text = sandbox.run_stridescope(&["segvprof", "-e", "./program", files[0], files[1]]).assert_success().stdout;
    assert!(text.ends_with("\n*****  Open ./SEGVprof___program.html file to view more detailed results *****\n\n"));
    require_tools!("chromium", "chromedriver", "selenium-python");
    crate::report_formats::run_browser_scenario(&sandbox, "check_faults", "SEGVprof___program.html");
}

#[test]
fn errors_in_corrupt_profiles_name_the_file_and_the_location() {
    let sandbox = Sandbox::new();
    let entries = [(0x40_1000, 7), (0x40_1004, 9), (0x40_1008, 2)];
    let valid = [HEADER, &encode_statistic("Write SEGVs", &entries, 8)].concat();
    for (bytes, parts, expected_count) in [
        (valid[..valid.len() - 3].to_vec(), ["byte 113:", "truncated"], 16.0),
        ([&valid[..], &[9]].concat(), ["byte 125:", "9 is an unknown record tag"], 18.0),
        ([&valid[..], &encode_statistic("Fetch SEGVs", &entries, 4)].concat(), ["byte 194:", "word sizes"], 18.0),
        ([&valid[..], &[3, 0xff, 0xff, 0xff, 0xff]].concat(), ["byte 126:", "limit"], 18.0),
        (b"IP:10 P:0 wr:1 f:2 w:3\r\nIP:10 P:0 w".to_vec(), ["line 2", "truncated"], 6.0),
        (b"IP:10 P:0 wr:1 f:2 w:3\rip:10\tp:0 wr:1 f:0 w:0\rIP:1".to_vec(), ["line 3", "truncated"], 7.0),
    ] {
        sandbox.write_file("p_0.gmon", bytes);
        sandbox.try_import_file(&["p_0.gmon"]).assert_error(2, &["p_0.gmon", parts[0], parts[1]]);
        assert_eq!(sum_column(sandbox.read_report(&[]).get_table("faults"), "count"), expected_count);
        let command_output = sandbox.run_stridescope(&["segvprof", "-e", STRIDESCOPE, "p_0.gmon"]);
        assert!(command_output.status.code() == Some(2) && command_output.stderr.contains(parts[0]));
    }
    sandbox.run_stridescope(&["segvprof", "-e", "missing", "p_0.gmon"]).assert_error(2, &["missing"]);
    sandbox.run_stridescope(&["segvprof", "-e", STRIDESCOPE, "missing_0.gmon"]).assert_error(2, &["missing_0.gmon"]);
    sandbox.run_stridescope(&["segvprof", "-p", "p_0.gmon"]).assert_error(2, &["ambiguous"]);
    sandbox.run_stridescope(&["segvprof", "-t", "x", "p_0.gmon"]).assert_error(2, &["digits"]);
}

#[test]
fn every_public_case_matches_the_script_and_the_ground_truth() {
    let root = require_corpus!("segvprof");
    let sandbox = Sandbox::new();
    sandbox.run_shell(&format!("cp -r '{}'/* .", root.display()));
    let cases = sandbox.run_shell("ls cases");
    assert_eq!(cases.lines().count(), 6);
    for case in cases.lines() {
        let read_case_file = |name| sandbox.read_file(&format!("cases/{case}/{name}"));
        let command = read_case_file("command.txt");
        let ground_truth = serde_json::from_str::<Value>(&read_case_file("truth.json")).unwrap();
        let arguments = command.lines().last().unwrap().split_once("segvprof.pl").unwrap().1;
        // The shell's pattern for the ASCII profiles matches the case's own text files too.
        let actual =
            sandbox.run_shell(&format!("'{STRIDESCOPE}' segvprof {}", arguments.replace("*.txt", "tiny*.txt")));
        if let Some(runs) = ground_truth["trace"].as_array().filter(|runs| !runs.is_empty()) {
            let rows: Vec<_> = actual.lines().skip(2).take_while(|line| !line.is_empty()).collect();
            assert_eq!(rows.len(), runs.len());
            assert!(rows.iter().zip(runs).all(|(row, run)| row.ends_with(run["line"].as_str().unwrap())
                && row.contains(&format!(" {}", run["first_page"]))));
        } else {
            assert_eq!(actual, read_case_file("stdout.txt"), "{case}");
        }
        let files: Vec<_> = ground_truth["files"]
            .as_array()
            .unwrap()
            .iter()
            .map(|file| format!("cases/{case}/{}", file.as_str().unwrap()))
            .collect();
        let report = sandbox.import_file(&[vec!["-e", "tiny"], files.iter().map(String::as_str).collect()].concat());
        for (line, counts) in ground_truth["lines"].as_object().unwrap() {
            for kind in ["fetch", "write", "wait"] {
                let is_at_line = |row: &&Value| {
                    row["kind"] == kind && format!("{}:{}", row["file"].as_str().unwrap(), row["line"]) == *line
                };
                assert_eq!(
                    sum_column(report.get_table("faults").iter().filter(is_at_line), "count"),
                    counts[kind].as_f64().unwrap(),
                    "{case} {line}"
                );
            }
        }
    }
}
