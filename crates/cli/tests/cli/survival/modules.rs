//! Binaries and their debug files may be overwritten or truncated once they have run.

use crate::support::{Mode, Report, Sandbox, Source};

const FLAG_VARIANTS: [&str; 4] = ["-g", "-g3", "-g -Wl,--build-id=none", "-g -gsplit-dwarf"];

fn build_versions(sandbox: &Sandbox, flags: &str) -> Source {
    let source = Source::new("survival/overwritten.c");
    sandbox.run_shell(&format!("for i in 1 2; do gcc -O1 {flags} -DVERSION=$i {} -o version$i; done", source.path()));
    source
}

#[track_caller]
fn assert_both_versions_have_their_lines(report: &Report, source: &Source) {
    for (marker, object) in [("first", "first_sink"), ("second", "second_sink")] {
        let rows = report.find_rows_at("access", source, marker);
        let mut sinks = rows.iter().filter_map(|row| row["object"].as_str()).filter(|name| name.ends_with("_sink"));
        assert!(sinks.clone().count() > 0 && sinks.all(|name| name == object), "{marker}: {:#}", report.0["access"]);
        assert!(!report.find_rows_at("time", source, marker).is_empty(), "{marker}: {:#}", report.0["time"]);
    }
}

#[test]
fn programs_that_are_copied_over_each_other_keep_their_lines() {
    require_tools!("gcc");
    for flags in FLAG_VARIANTS {
        let sandbox = Sandbox::new();
        let source = build_versions(&sandbox, flags);
        let script = "for i in 1 2; do cp version$i app; ./app; done; truncate -s 0 app *.dwo";
        assert_both_versions_have_their_lines(&sandbox.profile_program(Mode::Sampled, &["sh", "-c", script]), &source);
    }
}

#[test]
fn plugins_that_are_overwritten_and_truncated_keep_their_lines() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    let source = build_versions(&sandbox, "-g -shared -fPIC");
    sandbox.compile_program("gcc -O2 -g", &Source::new("survival/plugin_host.c"));
    let steps = ["./program", "cp version1 a.so;", "./a.so", "cp version2 a.so;", "./a.so", ": >a.so;"];
    assert_both_versions_have_their_lines(&sandbox.profile_program(Mode::Sampled, &steps), &source);
}

#[test]
fn large_programs_and_separate_debug_files_may_be_overwritten() {
    require_tools!("gcc", "objcopy", "strip");
    for postprocess in [
        "truncate -s 40M padding; objcopy --add-section .debug_macro=padding version$i; touch version$i.debug",
        "objcopy --only-keep-debug version$i app.debug; objcopy -S --add-gnu-debuglink=app.debug version$i; mv app.debug version$i.debug",
    ] {
        let sandbox = Sandbox::new();
        let source = build_versions(&sandbox, "-g");
        sandbox.run_shell(&format!("for i in 1 2; do {postprocess}; done"));
        let script =
            "for i in 1 2; do cp version$i app; cp version$i.debug app.debug; ./app; done; truncate -s 0 app app.debug";
        assert_both_versions_have_their_lines(&sandbox.profile_program(Mode::Sampled, &["sh", "-c", script]), &source);
    }
}
