//! SARIF is valid, and has what GitHub's code scanning requires.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use serde_json::{Value, json};
use stridescope_profile::{Location, Profile};

use crate::support::{CommandOutput, PROFILE, Sandbox, select_columns};
use crate::synthetic;

/// One finding has a line, one only a module, and one no location at all.
fn build_profile(decoration: &str) -> Profile {
    let mut profile = synthetic::build_profile(3, decoration);
    let in_module = Arc::new(Location { module: Some("/usr/lib/libm.so.6".into()), ..Location::default() });
    profile.sharing.iter_mut().for_each(|row| row.location = in_module.clone());
    profile.transfers[0].location = Arc::default();
    profile
}

fn export_sarif(sandbox: &Sandbox, profile: Profile, options: &[&str]) -> Value {
    synthetic::save_profile(profile, &sandbox.resolve_path(PROFILE));
    sandbox
        .run_stridescope(&[&["report", "--format", "sarif", "-o", "out.sarif", PROFILE], options].concat())
        .assert_success();
    serde_json::from_str(&sandbox.read_file("out.sarif")).unwrap()
}

fn get_results(log: &Value) -> &[Value] {
    log["runs"][0]["results"].as_array().unwrap()
}

/// The `serde-sarif` package ships OASIS's schema.
fn find_schema() -> String {
    let mut command = Command::new(env!("CARGO"));
    command.args(["metadata", "--locked", "--format-version", "1"]).current_dir(env!("CARGO_MANIFEST_DIR"));
    let metadata: Value =
        serde_json::from_str(&CommandOutput::from_command(&mut command).assert_success().stdout).unwrap();
    let package = metadata["packages"].as_array().unwrap().iter().find(|package| package["name"] == "serde-sarif");
    let manifest = Path::new(package.unwrap()["manifest_path"].as_str().unwrap());
    manifest.with_file_name("src/schema.json").to_str().unwrap().to_owned()
}

#[test]
fn the_log_validates_against_the_official_schema() {
    require_tools!("jsonschema");
    let sandbox = Sandbox::new();
    let schema = find_schema();
    let validate_sarif = || sandbox.run_command(&["jsonschema", "--instance", "out.sarif", &schema]);
    sandbox.write_file("known", "gather solver.c");
    let mut killed = build_profile("{0} [x]\\ \u{e9}");
    killed.runs[0].signal = Some(9);
    for (profile, options) in [(killed, &["--accept", "known", "--keep-accepted"][..]), (Profile::default(), &[])] {
        export_sarif(&sandbox, profile, options);
        validate_sarif().assert_success();
    }
    let mut log = export_sarif(&sandbox, build_profile(""), &["--accept", "known", "--remap", "/build="]);
    validate_sarif().assert_success();
    log["runs"][0]["results"][0]["level"] = json!("severe");
    sandbox.write_file("out.sarif", log.to_string());
    assert!(validate_sarif().stderr.contains("severe"));
}

#[test]
fn the_log_has_every_property_that_github_requires() {
    let log = export_sarif(&Sandbox::new(), build_profile(""), &[]);
    let assert_present = |object: &Value, pointers: &[&str]| {
        for pointer in pointers {
            assert!(
                object.pointer(pointer).is_some_and(|value| !value.is_null() && value != ""),
                "{pointer} in {object}"
            );
        }
    };
    assert_present(&log, &["/$schema", "/version", "/runs/0/tool/driver/name"]);
    for rule in log["runs"][0]["tool"]["driver"]["rules"].as_array().unwrap() {
        assert_present(rule, &["/id", "/shortDescription/text", "/fullDescription/text", "/help/text"]);
        assert!(rule["fullDescription"]["text"].as_str().unwrap().len() <= 1024);
    }
    assert_eq!(get_results(&log).len(), 3);
    for result in get_results(&log) {
        assert_present(result, &["/message/text", "/partialFingerprints/primaryLocationLineHash"]);
        assert_present(
            &result["locations"][0]["physicalLocation"],
            &[
                "/artifactLocation/uri",
                "/region/startLine",
                "/region/startColumn",
                "/region/endLine",
                "/region/endColumn",
            ],
        );
    }
}

#[test]
fn fingerprints_differ_between_findings_and_survive_moved_lines() {
    let sandbox = Sandbox::new();
    let get_fingerprints =
        |profile| select_columns(get_results(&export_sarif(&sandbox, profile, &[])), &["partialFingerprints"]);
    let fingerprints = get_fingerprints(synthetic::build_profile(3, ""));
    assert_eq!(fingerprints.as_array().unwrap().iter().map(Value::to_string).collect::<BTreeSet<_>>().len(), 3);
    assert_eq!(get_fingerprints(crate::diff::shift_lines(synthetic::build_profile(3, ""), 9)), fingerprints);
}

#[test]
fn an_accepted_finding_is_no_result() {
    let sandbox = Sandbox::new();
    sandbox.write_file("known", "gather multiply");
    let log = export_sarif(&sandbox, synthetic::build_profile(3, ""), &["--accept", "known"]);
    assert_eq!(select_columns(get_results(&log), &["ruleId"]), json!([["false-sharing"], ["duplicate-transfer"]]));
    assert_eq!(log["runs"][0]["properties"]["acceptedResults"][0]["ruleId"], "gather");
}
