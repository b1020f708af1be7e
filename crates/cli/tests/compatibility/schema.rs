//! Validates JSON reports against the schemas in `docs`, with Python's `jsonschema`.

use std::process::Command;

use serde_json::{Value, json};

use super::Fixtures;

const REPORT_SCHEMA: &str = include_str!("../../../../docs/report.schema.json");
const DIFF_SCHEMA: &str = include_str!("../../../../docs/diff.schema.json");

/// Prints, for each document, the JSON pointer and the schema keyword of each violation.
const VALIDATOR_SCRIPT: &str = r#"
import json, jsonschema
schema, documents = json.load(open("input.json"))
jsonschema.Draft202012Validator.check_schema(schema)
validator = jsonschema.Draft202012Validator(schema)
def describe_error(error):
    return "".join(f"/{part}" for part in error.absolute_path) + " " + error.validator
print(json.dumps([[describe_error(error) for error in validator.iter_errors(document)] for document in documents]))
"#;

/// The violations of each of `documents`. `None` if `jsonschema` is not installed, which is an error in CI.
fn list_violations(fixtures: &Fixtures, schema: &str, documents: &[Value]) -> Option<Vec<Vec<String>>> {
    let has_jsonschema = |python: &&str| {
        Command::new(python).args(["-c", "import jsonschema"]).output().is_ok_and(|output| output.status.success())
    };
    // The `python3` in PATH may not see the system's packages.
    let Some(python) = ["python3", "/usr/bin/python3"].into_iter().find(has_jsonschema) else {
        assert!(std::env::var_os("CI").is_none(), "Python's jsonschema is not installed");
        eprintln!("skipped: Python's jsonschema is not installed");
        return None;
    };
    let mut schema = serde_json::from_str(schema).unwrap();
    deny_unknown_keys(&mut schema);
    std::fs::write(fixtures.resolve_path("input.json"), json!([schema, documents]).to_string()).unwrap();
    let output = Command::new(python).args(["-c", VALIDATOR_SCRIPT]).current_dir(&fixtures.directory).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let violations: Vec<_> = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(violations.len(), documents.len());
    Some(violations)
}

/// The published schemas allow the tables and columns of later versions. This version must write only those declared.
fn deny_unknown_keys(schema: &mut Value) {
    schema.get_mut("items").into_iter().for_each(deny_unknown_keys);
    if let Some(Value::Object(properties)) = schema.get_mut("properties") {
        properties.values_mut().for_each(deny_unknown_keys);
        schema["additionalProperties"] = false.into();
    }
}

#[track_caller]
fn assert_valid(fixtures: &Fixtures, command: &str, schema: &str, argument_lists: &[Vec<&str>]) {
    let documents: Vec<_> = argument_lists.iter().map(|arguments| fixtures.read_json(command, arguments)).collect();
    for (violations, arguments) in list_violations(fixtures, schema, &documents).iter().flatten().zip(argument_lists) {
        assert!(violations.is_empty(), "{command} {arguments:?}: {violations:?}");
    }
    for table in serde_json::from_str::<Value>(schema).unwrap()["properties"].as_object().unwrap().keys() {
        let has_rows = |document: &Value| document[table].get(0).is_some();
        assert!(documents.iter().any(has_rows), "no {command} has rows in `{table}`, so it was not validated");
    }
}

/// Version 1 profiles have no loops or stacks, so these are replayed from the recordings of the golden reports.
fn import_recordings(fixtures: &Fixtures) -> [&'static str; 2] {
    let names = ["columns", "threads"];
    for name in names {
        let recording = format!("{}/tests/recordings/{name}.raw", env!("CARGO_MANIFEST_DIR"));
        fixtures.run_stridescope(&["import", "-o", name, &recording]);
    }
    names
}

#[test]
fn reports_match_the_published_schema() {
    let fixtures = Fixtures::unpack_archive();
    let mut argument_lists = Vec::new();
    for profile in fixtures.profiles.iter().map(String::as_str).chain(import_recordings(&fixtures)) {
        argument_lists.extend([
            vec![profile],
            vec![profile, "--by", "process,thread,region,pc,loop,stack"],
            vec![profile, "--by", "thread", "--table", "time"],
            // Merging evaluates the rules again, which gives the findings their `evidence`.
            vec![profile, profile, "--by", "region", "--table", "findings"],
        ]);
    }
    assert_valid(&fixtures, "report", REPORT_SCHEMA, &argument_lists);
}

#[test]
fn diffs_match_the_published_schema() {
    let fixtures = Fixtures::unpack_archive();
    let mut pairs: Vec<_> = fixtures.profiles.array_windows().map(|[old, new]| vec![old.as_str(), new]).collect();
    pairs.push(import_recordings(&fixtures).into());
    assert_valid(&fixtures, "diff", DIFF_SCHEMA, &pairs);
}

#[test]
fn the_schema_rejects_invalid_reports() {
    let fixtures = Fixtures::unpack_archive();
    let valid_report = fixtures.read_json("report", &["patterns.stridescope", "--by", "pc"]);
    // An object's pointer, a key, the key's new value or `None` to remove it, and the expected violation.
    let cases = [
        ("", "runs", None, " required"),
        ("", "time", Some(json!({})), "/time type"),
        ("/runs/0", "exact", Some(json!(1)), "/runs/0/exact type"),
        ("/coverage/0", "cpu_seconds", None, "/coverage/0 required"),
        ("/time/0", "line", None, "/time/0 required"),
        ("/time/0", "line", Some(json!(1.5)), "/time/0/line type"),
        ("/time/0", "cpu_seconds", Some(json!(null)), "/time/0/cpu_seconds type"),
        ("/time/0", "undeclared", Some(json!(1)), "/time/0 additionalProperties"),
        ("/access/0", "pattern", Some(json!("diagonal")), "/access/0/pattern enum"),
        ("/access/0", "pc", Some(json!("1234")), "/access/0/pc pattern"),
        ("/findings/0", "evidence", Some(json!("{}")), "/findings/0/evidence type"),
    ];
    let reports = cases.clone().map(|(pointer, key, value, _)| {
        let mut report = valid_report.clone();
        let object = report.pointer_mut(pointer).unwrap().as_object_mut().unwrap();
        match value {
            Some(value) => object.insert(key.to_owned(), value),
            None => object.remove(key),
        };
        report
    });
    let Some(violations) = list_violations(&fixtures, REPORT_SCHEMA, &reports) else { return };
    assert_eq!(violations, cases.map(|(.., expected)| [expected]));
}
