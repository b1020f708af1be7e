//! Checks the findings of synthetic profiles. Every check compares the whole list of findings, from all rules.
//!
//! An expected finding is a JSON object with some of these keys:
//!
//! | Key | Compared |
//! |---|---|
//! | `rule`, `line` (both required), `severity`, `resource`, `seconds`, `cause`, `callers`, `evidence` | For equality |
//! | `message`, `advice` | As a substring |
//! | `partial_evidence` | For equality of the keys that it has |

mod builder;

use serde_json::{Value, json};
use stridescope_profile::{Finding, Profile};

pub use self::builder::{ProfileBuilder, build_allocation, build_location, build_profile, build_stack, merge_ranks};

pub const FINDINGS_MANUAL: &str = include_str!("../../../../docs/findings.md");

/// A name, a change to the base profile, and the expected findings.
pub type Case<'a> = (&'a str, &'a dyn Fn(&mut Profile), Value);

/// A name, a value at which the findings differ from those at the next value, and how a value changes the base profile.
pub type Threshold<'a> = (&'a str, f64, f64, &'a dyn Fn(&mut Profile, f64));

#[track_caller]
pub fn check_cases(base: &Profile, cases: &[Case]) {
    for (name, edit, expected) in cases {
        let mut profile = base.clone();
        edit(&mut profile);
        assert_findings(name, &profile, expected);
    }
}

/// At each threshold's first value, `expected` is the only finding. At its second, there is none.
#[track_caller]
pub fn check_thresholds(base: &Profile, expected: Value, thresholds: &[Threshold]) {
    check_transitions(base, json!([expected]), json!([]), thresholds);
}

/// The findings are `at_first` at each threshold's first value, and `at_second` at its second.
#[track_caller]
pub fn check_transitions(base: &Profile, at_first: Value, at_second: Value, thresholds: &[Threshold]) {
    for &(name, first_value, second_value, edit) in thresholds {
        for (value, expected) in [(first_value, &at_first), (second_value, &at_second)] {
            let mut profile = base.clone();
            edit(&mut profile, value);
            assert_findings(&format!("{name} = {value}"), &profile, expected);
        }
    }
}

#[track_caller]
pub fn assert_findings(case: &str, profile: &Profile, expected: &Value) {
    let actual: Vec<_> = crate::evaluate_rules(profile).iter().map(convert_to_json).collect();
    let expected = expected.as_array().expect("expected findings are an array");
    let is_match = actual.len() == expected.len() && actual.iter().zip(expected).all(|(a, b)| matches_finding(a, b));
    assert!(is_match, "{case}: expected {:#}, found {:#}", json!(expected), json!(actual));
    for key in actual.iter().flat_map(|finding| finding["evidence"].as_object().unwrap().keys()) {
        assert!(FINDINGS_MANUAL.contains(&format!("`{key}`")), "docs/findings.md lacks the evidence key `{key}`");
    }
}

fn convert_to_json(finding: &Finding) -> Value {
    json!({
        "rule": finding.rule.get_name(),
        "line": finding.location.line,
        "severity": finding.severity.get_name(),
        "resource": finding.resource.get_name(),
        "seconds": finding.seconds,
        "cause": finding.cause.to_string(),
        "callers": finding.callers.as_deref(),
        "message": finding.message,
        "advice": finding.advice,
        "evidence": serde_json::from_str::<Value>(finding.evidence.as_ref().unwrap().as_json()).unwrap(),
    })
}

fn matches_finding(actual: &Value, expected: &Value) -> bool {
    let expected = expected.as_object().expect("an expected finding is an object");
    assert!(
        expected.contains_key("rule") && expected.contains_key("line"),
        "an expected finding has a rule and a line"
    );
    expected.iter().all(|(key, value)| match key.as_str() {
        "message" | "advice" => actual[key].as_str().unwrap().contains(value.as_str().unwrap()),
        "partial_evidence" => has_members(&actual["evidence"], value),
        _ => actual.get(key).is_some_and(|actual| is_approximately_equal(actual, value)),
    })
}

fn has_members(actual: &Value, expected: &Value) -> bool {
    let mut members = expected.as_object().unwrap().iter();
    members.all(|(key, value)| actual.get(key).is_some_and(|actual| is_approximately_equal(actual, value)))
}

fn is_approximately_equal(actual: &Value, expected: &Value) -> bool {
    match (actual, expected) {
        (Value::Number(a), Value::Number(b)) => {
            (a.as_f64().unwrap() - b.as_f64().unwrap()).abs() <= 1e-9 * b.as_f64().unwrap().abs()
        }
        (Value::Object(a), Value::Object(b)) => a.len() == b.len() && has_members(actual, expected),
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| is_approximately_equal(a, b))
        }
        _ => actual == expected,
    }
}
