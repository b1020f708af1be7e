//! Regions, counters and overflow samples.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::support::{
    CommandOutput, MODES, Mode, PROFILE, Report, STRIDESCOPE, Sandbox, Source, select_columns, sum_column,
};

fn build_program() -> (Sandbox, Source) {
    let sandbox = Sandbox::new();
    let source = Source::new("regions/regions.c");
    sandbox.run_shell(&format!("gcc -g -O1 {} -o program $({STRIDESCOPE} flags)", source.path()));
    (sandbox, source)
}

fn find_counter_rows<'a>(report: &'a Report, region: &str, event: &str) -> Vec<&'a Value> {
    report.get_table("counters").iter().filter(|row| row["region"] == region && row["event"] == event).collect()
}

fn get_counts(report: &Report, region: &str, event: &str) -> Value {
    select_columns(find_counter_rows(report, region, event), &["calls", "inclusive", "exclusive"])
}

fn get_call_counts(report: &Report) -> BTreeMap<&str, u64> {
    let timed = report.get_table("counters").iter().filter(|row| row["event"] == "time" && row["region"] != "[thread]");
    timed.map(|row| (row["region"].as_str().unwrap(), row["calls"].as_u64().unwrap())).collect()
}

fn has_unbalanced_regions(report: &Report) -> bool {
    report.has_diagnostic("unmatched-region-end") || report.has_diagnostic("missing-region-end")
}

fn check_first_touch_counts(event: &str, mode: Mode) {
    let (sandbox, source) = build_program();
    let report = sandbox.profile_program(mode, &["--counters", event, "./program", "nest"]);
    assert_eq!(get_counts(&report, "outer", event), json!([[3, 780, 600]]), "{mode:?}");
    assert_eq!(get_counts(&report, "inner", event), json!([[9, 180, 180]]));
    assert_eq!(get_counts(&report, "last", event), json!([[1, 77, 77]]));
    assert_eq!(get_counts(&report, "recursive", event), json!([[5, 50, 50]]));
    assert_eq!(
        (&find_counter_rows(&report, "outer", event)[0]["line"], get_call_counts(&report)["parent"]),
        (&json!(source.find_marker_line("outer")), 1)
    );
    assert!(!has_unbalanced_regions(&report), "{}", report.0["notes"]);

    let report = sandbox.read_report(&["--by", "process,thread"]);
    let mut by_thread = select_columns(find_counter_rows(&report, "outer", event), &["inclusive", "thread"]);
    by_thread.as_array_mut().unwrap().sort_by_key(|row| row[0].as_u64());
    assert_eq!(by_thread, json!([[130, 0], [260, 1], [390, 0]]));
    // The forked child ends in `_exit`, after its last region.
    let threads = find_counter_rows(&report, "[thread]", event);
    assert!(threads.len() == 3 && threads.iter().all(|row| row["inclusive"].as_u64() > Some(260)), "{threads:#?}");
}

#[test]
fn first_touches_count_in_their_thread_and_region() {
    require_tools!("gcc");
    require_perf!();
    MODES.into_iter().for_each(|mode| check_first_touch_counts("page-faults", mode));
}

#[test]
fn first_touches_count_and_are_sampled_through_papi() {
    require_tools!("gcc", "papi_avail");
    require_perf!();
    check_first_touch_counts("perf::PAGE-FAULTS", Mode::Sampled);
    let (sandbox, source) = build_program();
    let report =
        sandbox.profile_program(Mode::Sampled, &["--sample", "PAPI_NATIVE_perf::PAGE-FAULTS:10", "./program", "nest"]);
    assert!(
        (850.0..=1000.0).contains(&sum_column(report.find_rows_at("samples", &source, "touch"), "count")),
        "{}",
        report.0["samples"]
    );
}

#[test]
fn overflows_have_lines_and_regions() {
    require_tools!("gcc");
    require_perf!();
    let (sandbox, source) = build_program();
    sandbox.profile_program(
        Mode::Sampled,
        &["--sample", "page-faults:1", "--sample", "task-clock:500000", "./program", "nest"],
    );
    let report = sandbox.read_report(&["--by", "region"]);
    let find_touch_rows = |table| {
        report
            .find_rows_at(table, &source, "touch")
            .into_iter()
            .filter(|row| row["event"] != "task-clock" && row["region"] == "inner")
    };
    assert_eq!(
        [sum_column(find_touch_rows("samples"), "count"), sum_column(find_touch_rows("faults"), "count")],
        [180.0; 2]
    );
    assert!(report.get_table("samples").iter().any(|row| row["event"] == "task-clock" && row["file"] == source.path()));
}

#[test]
fn tau_variables_select_clocks_and_events() {
    require_tools!("gcc");
    let (sandbox, _) = build_program();
    let mut command = sandbox.create_command(&[STRIDESCOPE, "run", "-o", PROFILE, "./program", "clocks"]);
    let command_output = CommandOutput::from_command(
        command.env("TAU_METRICS", "TIME:P_VIRTUAL_TIME:context-switches").env("TAU_PAPI_DOMAIN", "PAPI_DOM_USER"),
    )
    .assert_success();
    assert_eq!(command_output.stdout, sandbox.run_command(&["./program", "clocks"]).stdout);
    let report = sandbox.read_report(&[]);
    let sum_event = |region, event| sum_column(find_counter_rows(&report, region, event), "inclusive");
    assert!(
        sum_event("sleep", "time") > 0.1
            && sum_event("sleep", "P_VIRTUAL_TIME") < 0.02
            && sum_event("sleep", "context-switches") >= 2.0
    );
    assert!((0.1..0.15).contains(&sum_event("compute", "P_VIRTUAL_TIME")) && sum_event("compute", "time") > 0.099);
    assert!(
        report
            .get_table("ratios")
            .iter()
            .any(|row| row["region"] == "sleep" && row["ratio"] == "CPU use" && row["value"].as_f64() < Some(0.2))
    );
}

#[test]
fn a_program_reads_its_own_totals_and_keeps_its_descriptors() {
    require_tools!("gcc");
    require_perf!();
    let (sandbox, _) = build_program();
    assert_eq!(sandbox.run_command(&["./program", "totals"]).stdout, "3\n");
    let command_output = sandbox
        .record_profile(
            Mode::Sampled,
            &["--counters", "faults,node-prefetch-misses,major-faults", "./program", "totals"],
        )
        .assert_success();
    assert_eq!(command_output.stdout, "faults 25\nnode-prefetch-misses -1\nmajor-faults 0\n3\n");
    let report = sandbox.read_report(&[]);
    report.assert_note("node-prefetch-misses was not counted");
    assert!(report.get_table("counters").iter().all(|row| row["event"] != "node-prefetch-misses"));
}

#[test]
fn hardware_events_agree_with_perf_stat() {
    require_tools!("gcc", "perf");
    let (sandbox, _) = build_program();
    let stat =
        sandbox.run_command(&["perf", "stat", "-x,", "-e", "instructions:u", "./program", "phases", "20"]).stderr;
    let Some(reference) = stat.split(',').next().and_then(|count| count.trim().parse::<f64>().ok()) else {
        return crate::support::skip_test("this machine has no hardware counters");
    };
    let report =
        sandbox.profile_program(Mode::Sampled, &["--counters", "instructions,cycles", "./program", "phases", "20"]);
    assert!(
        (sum_column(find_counter_rows(&report, "[thread]", "instructions"), "inclusive") / reference - 1.0).abs()
            < 0.02
    );
    assert!(report.get_table("ratios").iter().any(|row| row["ratio"] == "instructions per cycle"));
}

#[test]
fn invalid_events_are_rejected_before_the_program_starts() {
    let sandbox = Sandbox::new();
    for (option, value, parts) in [
        ("--counters", "cycles,page-fualts", &["page-fualts", "nearest name is page-faults"][..]),
        ("--counters", "PAPI_TOT_CYCS", &["nearest name is PAPI_TOT_CYC"]),
        ("--counters", "nounit/event=1/", &["no PMU nounit"]),
        ("--sample", "cycles:0", &["period"]),
        ("--domain", "kernal", &["kernal"]),
        ("--counters", &["cycles"; 33].join(","), &["limit of 32"]),
    ] {
        sandbox.record_profile(Mode::Sampled, &[option, value, "touch", "ran"]).assert_error(2, parts);
    }
    assert!(!sandbox.resolve_path("ran").exists());
}

#[test]
fn unbalanced_calls_and_crashes_do_not_affect_other_regions() {
    require_tools!("gcc");
    require_perf!();
    let (sandbox, _) = build_program();
    let report = sandbox.profile_program(Mode::Sampled, &["--counters", "faults", "./program", "unbalanced"]);
    ["\"unmatched\" was ended 1 time", "\"unclosed\" was begun 1 time", "\"odd\" was begun 50,000 times"]
        .into_iter()
        .for_each(|note| report.assert_note(note));
    assert_eq!(
        ["outer", "later", "last"].map(|region| get_counts(&report, region, "faults")),
        [json!([[1, 30, 10]]), json!([[1, 30, 30]]), json!([[1, 40, 40]])]
    );

    sandbox.record_profile(Mode::Sampled, &["--counters", "faults", "./program", "crash"]);
    let report = sandbox.read_report(&[]);
    assert_eq!(
        ["done", "fatal"].map(|region| get_counts(&report, region, "faults")),
        [json!([[1, 10, 10]]), json!([[1, 50, 50]])]
    );
}

#[test]
fn many_names_and_threads_lose_no_call() {
    require_tools!("gcc");
    let report = build_program().0.profile_program(Mode::Sampled, &["./program", "many"]);
    let calls = get_call_counts(&report);
    assert_eq!((calls["brief"], calls["[other regions]"], calls.values().sum::<u64>()), (1500, 908, 6501));
    assert!(report.has_diagnostic("too-many-regions") && !has_unbalanced_regions(&report));
}

#[test]
fn accesses_time_and_faults_are_split_and_filtered_by_region() {
    require_tools!("gcc");
    let (sandbox, source) = build_program();
    let list_gathers = |report: &Report| {
        let rows = report.find_rows_at("access", &source, "gather").into_iter().filter(|row| row["indirect"] == true);
        rows.map(|row| {
            (row["region"].as_str().unwrap().to_owned(), row["pattern"].clone(), row["accesses"].as_u64().unwrap())
        })
        .collect::<Vec<_>>()
    };
    sandbox.profile_program(Mode::Exact, &["./program", "phases", "1"]);
    assert_eq!(
        list_gathers(&sandbox.read_report(&["--by", "region"])),
        [("solve".to_owned(), json!("irregular"), 2 << 20), ("check".to_owned(), json!("unit"), 1 << 20)]
    );

    sandbox
        .profile_program(Mode::Exact, &["--only-region", "solve", "./program", "phases", "2"])
        .assert_note("Only the region");
    let report = sandbox.read_report(&["--by", "region"]);
    assert_eq!(list_gathers(&report), [("solve".to_owned(), json!("irregular"), 4 << 20)]);
    assert!(
        ["time", "access", "faults", "lanes"]
            .iter()
            .flat_map(|table| report.get_table(table))
            .all(|row| row["region"] == "solve")
    );
    sandbox
        .profile_program(Mode::Sampled, &["--only-region", "slove", "./program", "phases", "1"])
        .assert_note("nearest name is \"solve\"");

    sandbox.profile_program(Mode::Sampled, &["./program", "phases", "100"]);
    let report = sandbox.read_report(&["--by", "region"]);
    let patterns: BTreeSet<_> =
        list_gathers(&report).into_iter().map(|(region, pattern, _)| format!("{region} {pattern}")).collect();
    assert_eq!(Vec::from_iter(patterns), [r#"check "unit""#, r#"solve "irregular""#]);
    let list_regions = |table, marker| {
        report.find_rows_at(table, &source, marker).iter().map(|row| row["region"].as_str()).collect::<BTreeSet<_>>()
    };
    assert_eq!(list_regions("time", "gather"), ["check", "solve"].map(Some).into());
    assert_eq!(list_regions("faults", "fill"), [Some("setup")].into());
}

#[test]
fn openmp_regions_are_counted_and_only_the_uneven_one_is_imbalanced() {
    require_tools!("gcc", "clang-19");
    let sandbox = Sandbox::new();
    let source = Source::new("regions/loops.c");
    let format_region_name = |marker| format!("parallel loops.c:{}", source.find_marker_line(marker));
    // LLVM's directory has a libgomp.so that is libomp.
    let gcc_on_libomp = "gcc -g -O1 -fopenmp -L/usr/lib/llvm-19/lib -Wl,-rpath,/usr/lib/llvm-19/lib";
    for compiler in ["gcc -g -O1 -fopenmp", gcc_on_libomp, "clang-19 -g -O1 -fopenmp -Wl,-rpath,/usr/lib/llvm-19/lib"] {
        sandbox.compile_program(compiler, &source);
        let report = sandbox.profile_program(Mode::Sampled, &["--counters", "cpu-time", "./program"]);
        assert_eq!(
            get_call_counts(&report),
            ["triangle", "cyclic", "tasks"].map(format_region_name).iter().map(|name| (name.as_str(), 8)).collect()
        );
        assert_eq!(
            select_columns(report.get_table("findings"), &["rule", "line"]),
            json!([["imbalance", source.find_marker_line("triangle")]]),
            "{compiler}"
        );
        let by_thread = sandbox.read_report(&["--by", "thread"]);
        let sum_cpu_time = |thread: u32| {
            sum_column(
                find_counter_rows(&by_thread, &format_region_name("triangle"), "cpu-time")
                    .into_iter()
                    .filter(|row| row["thread"] == thread),
                "inclusive",
            )
        };
        assert!(
            compiler.contains("llvm") || (2.3..3.9).contains(&(sum_cpu_time(1) / sum_cpu_time(0))),
            "{} {}",
            sum_cpu_time(1),
            sum_cpu_time(0)
        );

        sandbox.profile_program(Mode::Sampled, &["--only-region", &format_region_name("cyclic"), "./program"]);
        let report = sandbox.read_report(&["--by", "region,thread"]);
        assert!(
            report.get_table("time").iter().all(|row| row["region"] == format_region_name("cyclic"))
                && report.get_table("time").iter().any(|row| row["thread"] == 1)
        );
    }
}

#[test]
fn other_tools_markers_become_regions_and_still_reach_their_libraries() {
    require_tools!("g++");
    let sandbox = Sandbox::new();
    let source = Source::new("regions/marked.cpp");
    sandbox.run_shell(&format!(
        "g++ -shared -fPIC -DLIBRARY {0} -o libtools.so; g++ -g -O1 {0} ./libtools.so -o program",
        source.path()
    ));
    sandbox.assert_matches_native_run(&["./program"], |_, report| {
        let repeated =
            ["caliper", "c loop", "c++ loop", "first", "second", "tau", "timer", "kokkos"].map(|name| (name, 3));
        assert_eq!(get_call_counts(&report), repeated.into_iter().chain([("main", 1)]).collect());
        assert!(
            find_counter_rows(&report, "main", "time")[0]["line"] == source.find_marker_line("function")
                && !has_unbalanced_regions(&report),
            "{}",
            report.0["notes"]
        );
    });
}

#[test]
fn nvtx_ranges_become_regions() {
    require_tools!("g++", "nvcc");
    let sandbox = Sandbox::new();
    sandbox.write_file(
        "ranges.cpp",
        r#"#include <nvtx3/nvtx3.hpp>
        #include <thread>
        struct own { static constexpr char const *name = "own"; };
        int main() {
            NVTX3_FUNC_RANGE_IN(own);
            nvtxRangePushA("narrow"), nvtxRangePushW(L"wid\u00e9"), nvtxRangePop(), nvtxRangePop();
            { nvtx3::scoped_range range{"scoped"}; }
            std::thread([](auto id) { std::this_thread::sleep_for(std::chrono::milliseconds(30)), nvtxRangeEnd(id); }, nvtxRangeStartA("crossing")).join();
        }"#,
    );
    sandbox.run_shell("g++ -g -I$(dirname $(command -v nvcc))/../include ranges.cpp -o program");
    let report = sandbox.profile_program(Mode::Sampled, &["./program"]);
    assert_eq!(get_call_counts(&report), ["main", "narrow", "widé", "scoped", "crossing"].map(|name| (name, 1)).into());
    let crossing = find_counter_rows(&report, "crossing", "time")[0];
    assert!(
        (0.03..sum_column(report.get_table("runs"), "wall_seconds")).contains(&crossing["inclusive"].as_f64().unwrap())
            && crossing["exclusive"].is_null()
    );
    assert_eq!(find_counter_rows(&report, "scoped", "time")[0]["line"], 7);
}

#[test]
fn fortran_cpp_and_rust_have_regions() {
    require_tools!("gfortran", "g++", "rustc");
    let sandbox = Sandbox::new();
    sandbox.write_file("a.f90", "use stridescope\ncharacter(20) :: name = 'solve'\ninteger(8) :: v(4)\ncall stridescope_region_begin(name)\nprint '(i0)', stridescope_read_counters(v)\ncall stridescope_region_end('solve')\nend");
    sandbox.write_file("a.cpp", "#include <stridescope.h>\n#include <cstdio>\nint main() {\nstridescope::Region solve(\"solve\"); printf(\"%d\\n\", stridescope_read_counters(0, 0)); }");
    sandbox.write_file("a.rs", "\n\nfn main() {\nlet _solve = stridescope_regions::region(\"solve\"); println!(\"{}\", stridescope_regions::counters().len()); }");
    let api = concat!(env!("CARGO_MANIFEST_DIR"), "/../regions/src/lib.rs");
    for build in [
        format!("gfortran -g $({STRIDESCOPE} flags --fortran) a.f90 -o program $({STRIDESCOPE} flags)"),
        format!("g++ -g -c $({STRIDESCOPE} flags --compile) a.cpp; g++ a.o -o program $({STRIDESCOPE} flags --link)"),
        format!(
            "rustc -g --edition 2024 --crate-type rlib --crate-name stridescope_regions {api}; rustc -g --edition 2024 -L. --extern stridescope_regions a.rs -o program"
        ),
    ] {
        sandbox.run_shell(&build);
        assert_eq!(sandbox.run_command(&["./program"]).assert_success().stdout, "0\n");
        assert_eq!(sandbox.record_profile(Mode::Sampled, &["--counters", "cpu-time", "./program"]).stdout, "1\n");
        assert_eq!(
            select_columns(find_counter_rows(&sandbox.read_report(&[]), "solve", "cpu-time"), &["calls", "line"]),
            json!([[1, 4]]),
            "{build}"
        );
    }
}

fn export_tau_profile() -> Sandbox {
    let (sandbox, _) = build_program();
    sandbox
        .profile_program(Mode::Sampled, &["--counters", "page-faults", "sh", "-c", "./program nest; ./program names"]);
    sandbox.run_stridescope(&["report", "--format", "tau", "-o", "tau", PROFILE]).assert_success();
    sandbox
}

#[test]
fn a_tau_export_round_trips() {
    require_tools!("gcc");
    require_perf!();
    let sandbox = export_tau_profile();
    sandbox
        .run_stridescope(&["report", "--format", "tau", "-o", "tau", PROFILE])
        .assert_error(2, &["will not replace", "profile."]);
    let before = sandbox.read_report(&[]);
    let after = sandbox.import_file(&["tau"]);
    for region in ["outer", "inner", "recursive", "<d>", "[thread]"] {
        assert_eq!(get_counts(&before, region, "page-faults"), get_counts(&after, region, "page-faults"), "{region}");
        let sum_time = |report| sum_column(find_counter_rows(report, region, "time"), "inclusive");
        assert!((sum_time(&before) - sum_time(&after)).abs() < 1e-5);
    }
    let source = Source::new("regions/regions.c");
    assert!(
        (sum_column(before.find_rows_at("time", &source, "compute"), "cpu_seconds")
            - sum_column(after.find_rows_at("time", &source, "compute"), "cpu_seconds"))
        .abs()
            < 1e-6
    );
}

#[test]
fn hatchet_reads_a_tau_export() {
    require_tools!("gcc", "hatchet-python");
    require_perf!();
    let script = "import hatchet; d = hatchet.GraphFrame.from_tau('tau').dataframe; print(*(int(d[d.name == n][m].sum()) for n in ['outer', 'inner'] for m in ['page-faults', 'page-faults (inc)']))";
    assert_eq!(
        export_tau_profile().run_command(&["hatchet-python", "-c", script]).assert_success().stdout,
        "600 780 180 180\n"
    );
}

#[test]
fn a_tau_profile_imports_however_it_was_saved_and_corruption_is_reported() {
    let sandbox = Sandbox::new();
    let clean = "4 templated_functions_MULTI_TIME\n# Name Calls Subrs Excl Incl ProfileCalls # <metadata></metadata>\n\
        \".TAU application\" 1 2 100 1000 0 GROUP=\"TAU_DEFAULT\" \n\"void solve(int) C [{a.c} {12,1}-{30,1}]  \" 2 0 9E+02 900 0 GROUP=\"TAU_USER\" \n\
        \".TAU application => void solve(int) C [{a.c} {12,1}-{30,1}]\" 2 0 900 900 0 GROUP=\"TAU_CALLPATH|TAU_USER\" \n\
        \"[SAMPLE] solve [{a.c} {14}]\" 3 0 600 600 0 GROUP=\"TAU_SAMPLE\" \n0 aggregates\n1 userevents\n# eventname\n\"bytes\" 2 30 10 20 1000\n";
    for text in [
        clean.to_owned(),
        clean.replace('\n', "\r\n\r\n"),
        format!("\u{feff}{}", clean.replace("\" 2 0 ", "\"\t2\t0\t")),
        format!("My run\n\n{clean}"),
    ] {
        sandbox.write_file("profile.3.0.1", text);
        sandbox.import_file(&["profile.3.0.1"]).assert_note("user events");
        let report = sandbox.read_report(&["--by", "process,thread"]);
        assert_eq!(
            select_columns(
                find_counter_rows(&report, "void solve(int)", "time"),
                &["file", "line", "process", "thread", "calls", "exclusive"]
            ),
            json!([["a.c", 12, 3, 1, 2, 0.0009]])
        );
        assert_eq!(select_columns(report.get_table("time"), &["line", "cpu_seconds"]), json!([[14, 0.0006]]));
    }
    for (text, parts) in [
        (clean.replace("9E+02", "many"), ["line 4", "not a row"]),
        (clean[..clean.find("\"[SAMPLE]").unwrap()].to_owned(), ["profile.3.0.1", "1 of its rows"]),
    ] {
        sandbox.write_file("profile.3.0.1", text);
        sandbox.try_import_file(&["profile.3.0.1"]).assert_error(2, &parts);
        assert_eq!(find_counter_rows(&sandbox.read_report(&[]), "[thread]", "time").len(), 1);
    }
}
