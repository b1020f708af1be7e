//! Lines and names, whatever form the debug information takes.

use crate::support::{Mode, Report, Sandbox, Source};

fn get_sweep_locations(report: &Report) -> Vec<(Option<&str>, Option<u64>)> {
    let rows = report.get_table("access").iter().filter(|row| row["object"] == "cells");
    rows.map(|row| (row["function"].as_str(), row["line"].as_u64())).collect()
}

fn profile_after_script(flags: &str, script: &str) -> Report {
    let sandbox = Sandbox::new();
    sandbox.compile_program(&format!("gcc -O2 {flags}"), &Source::new("hazards/termination.c"));
    sandbox.run_shell(script);
    sandbox.profile_program(Mode::Sampled, &["./program", "exit"])
}

const SEPARATE_DEBUG_FILE_SCRIPT: &str = "objcopy --only-keep-debug --compress-debug-sections program program.debug; \
                        strip program; objcopy --add-gnu-debuglink=program.debug program";

#[test]
fn every_form_of_debug_information_gives_the_line() {
    require_tools!("gcc", "objcopy", "strip", "dwp");
    let line = Source::new("hazards/work.h").find_marker_line("sweep") as u64;
    for (flags, script) in [
        ("-g1", "true"),
        ("-gdwarf-4", "true"),
        ("-g -gz", "true"),
        ("-g -gsplit-dwarf", "true"),
        ("-gdwarf-4 -gsplit-dwarf", "dwp -e program; rm *.dwo"),
        ("-g -flto", "true"),
        ("-g", SEPARATE_DEBUG_FILE_SCRIPT),
        ("-g -Wl,--build-id=none", &format!("{SEPARATE_DEBUG_FILE_SCRIPT}; mkdir .debug; mv program.debug .debug")),
    ] {
        assert_eq!(
            get_sweep_locations(&profile_after_script(flags, script)),
            [(Some("sweep_cells"), Some(line))],
            "{flags} {script}"
        );
    }
}

#[test]
fn without_debug_information_rows_have_functions() {
    require_tools!("gcc");
    let report = profile_after_script("-g0", "true");
    assert_eq!(get_sweep_locations(&report), [(Some("sweep_cells"), None)]);
    report.assert_note("Build it with -g");
}

#[test]
fn a_debug_file_of_another_build_is_not_used() {
    require_tools!("gcc", "objcopy", "strip");
    let report = profile_after_script(
        "-g",
        &format!("{SEPARATE_DEBUG_FILE_SCRIPT}; echo 'int main(){{}}' | gcc -g -xc - -o program.debug"),
    );
    report.assert_note("is stripped");
    assert!(report.get_table("access").iter().all(|row| row["line"].is_null()));
    assert!(report.get_table("access").iter().any(|row| row["pattern"] == "unit"));
}

/// Builds a copy of a program, runs `script`, and returns the report and whether it has the text of the hot line.
fn profile_after_source_change(compiler: &str, script: &str) -> (Report, bool) {
    let sandbox = Sandbox::new();
    let text = "volatile long cells[4096];\nint main(void) { for (int i = 0; i < 4096; i++) cells[i] = i; }\n";
    sandbox.compile_program(&format!("{compiler} -O1 -gdwarf-5"), &sandbox.write_file("main.c", text));
    sandbox.run_shell(script);
    let report = sandbox.profile_program(Mode::Exact, &["./program"]);
    let profile = stridescope_store::read_profile(&sandbox.resolve_path(crate::support::PROFILE)).unwrap();
    (report, profile.sources.keys().any(|(file, line)| file.ends_with("main.c") && *line == 2))
}

#[test]
fn a_source_file_that_is_newer_than_the_build_is_flagged() {
    require_tools!("gcc");
    let (report, has_text) = profile_after_source_change("gcc", "true");
    assert!(has_text && !report.has_diagnostic("source-newer-than-build"));
    let (report, _) = profile_after_source_change("gcc", "sed -i '1i int added;' main.c; touch -d '1 minute' main.c");
    report.assert_note("main.c was modified after the build");
}

#[test]
fn a_source_checksum_overrides_the_modification_time() {
    require_tools!("clang-19");
    let (report, has_text) = profile_after_source_change("clang-19", "touch -d tomorrow main.c");
    assert!(has_text && !report.has_diagnostic("source-newer-than-build"), "{:#}", report.0["notes"]);
    let (report, has_text) =
        profile_after_source_change("clang-19", "sed -i '1i int added;' main.c; touch -d yesterday main.c");
    report.assert_note("main.c is not shown");
    assert!(!has_text);
}

#[test]
fn inlined_code_is_attributed_to_the_innermost_line_of_user_code() {
    require_tools!("g++");
    let sandbox = Sandbox::new();
    let helper = sandbox.write_file(
        "helper.h",
        "#include <vector>
         namespace grid { template <class T> struct Field {
           std::vector<T> values;
           __attribute__((always_inline)) T at(long i) const { return values.at(i); } // @helper
         }; }",
    );
    let main = sandbox.write_file(
        "main.cpp",
        "#include \"helper.h\"
         int main(int argc, char **) {
           grid::Field<float> field{std::vector<float>(1 << 22, argc)}; // @allocation
           float sum = 0;
           for (long i = 0; i < 20L << 22; i += 32)
             sum += field.at(i % (1 << 22)); // @call
           return sum < 0;
         }",
    );
    sandbox.compile_program("g++ -O2 -g", &main);
    let is_stream =
        |row: &&serde_json::Value| row["stride_bytes"] == 128 && row["object"] == main.get_object_name("allocation");
    let report = sandbox.profile_program(Mode::Exact, &["./program"]);
    let rows: Vec<_> = report.get_table("access").iter().filter(is_stream).collect();
    // The load can be folded into the caller's addition.
    let is_in_helper = rows[0]["file"] == helper.path();
    let is_in_caller = rows[0]["line"] == main.find_marker_line("call");
    assert!(is_in_helper && rows[0]["function"] == "grid::Field<float>::at" || is_in_caller, "{rows:#?}");
    assert!(
        report.get_table("access").iter().all(|row| !row["file"].as_str().is_some_and(|file| file.starts_with("/usr")))
    );

    sandbox.compile_program("g++ -O0 -g", &main);
    for (options, is_attributed_to_helper) in [(&[][..], true), (&["--exclude", "helper.h"], false)] {
        let report = sandbox.profile_program(Mode::Exact, &[options, &["./program"]].concat());
        let (source, marker) = if is_attributed_to_helper { (&helper, "helper") } else { (&main, "call") };
        assert!(report.find_rows_at("access", source, marker).iter().any(is_stream), "{options:?}");
    }
}

#[test]
fn fortran_names_read_as_in_the_source() {
    require_tools!("gfortran");
    let sandbox = Sandbox::new();
    let source = Source::new("patterns/loops.f90");
    sandbox.compile_program("gfortran -O1 -g", &source);
    let report = sandbox.profile_program(Mode::Exact, &["./program", "1"]);
    assert_eq!(report.find_rows_at("access", &source, "gather")[0]["function"], "kernels::gather_elements");
    assert_eq!(report.find_rows_at("access", &source, "in")[0]["function"], "loops");
}
