//! The declaration of a rule, and the draft findings that it returns.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::Arc;

use serde::Serialize;
use serde_json::{Map, Value};
use stridescope_profile::{Cause, DataObject, Finding, Location, Name, Resource, RuleDescription, Severity};

use crate::context::Context;

const MIN_HIGH_SEVERITY_FRACTION: f64 = 0.2;
const MIN_MEDIUM_SEVERITY_FRACTION: f64 = 0.05;

pub struct Rule {
    pub description: RuleDescription,
    /// The second argument has the findings of the rules before it in the list, which it may amend.
    pub evaluate: fn(&Context, &mut [DraftFinding]) -> Vec<DraftFinding>,
}

/// A finding's numbers: a struct that serializes to the `evidence` column, and displays as the `message` column.
pub trait Evidence: Serialize + Display {}

impl<T: Serialize + Display> Evidence for T {}

/// A [`Finding`] before overlapping savings are scaled down and findings are ranked.
pub struct DraftFinding {
    pub rule: &'static Rule,
    pub location: Arc<Location>,
    /// The source line whose time `seconds` is a part of.
    pub timed_location: Arc<Location>,
    pub severity: Severity,
    pub resource: Resource,
    pub seconds: Option<f64>,
    /// Ranks the findings whose `seconds` are equal or unknown, the highest first.
    pub priority: f64,
    /// Whether its fix changes the order of a CPU loop's accesses, and so that loop's vector code too.
    pub reorders_accesses: bool,
    pub evidence: Map<String, Value>,
    pub message: String,
    pub advice: String,
    pub callers: Option<Name>,
    pub cause: Cause,
}

impl DraftFinding {
    /// `savings_fraction` is the estimated savings over the whole program's cost. It sets `severity` and `priority`.
    pub fn new(
        rule: &'static Rule,
        location: &Arc<Location>,
        savings_fraction: f64,
        evidence: &impl Evidence,
        advice: String,
        cause: Cause,
    ) -> Self {
        Self {
            rule,
            location: location.clone(),
            timed_location: location.clone(),
            severity: compute_severity(savings_fraction),
            resource: rule.description.resource,
            seconds: None,
            priority: savings_fraction,
            reorders_accesses: false,
            evidence: serialize_evidence(evidence),
            message: evidence.to_string(),
            advice,
            callers: None,
            cause,
        }
    }

    /// Appends the keys and the sentences of `evidence`.
    pub fn add_evidence(&mut self, evidence: &impl Evidence) {
        self.evidence.extend(serialize_evidence(evidence));
        self.message = format!("{} {evidence}", self.message);
    }
}

impl From<DraftFinding> for Finding {
    fn from(draft: DraftFinding) -> Self {
        Self {
            location: draft.location,
            rule: (&draft.rule.description).into(),
            severity: draft.severity,
            resource: draft.resource,
            seconds: draft.seconds,
            message: draft.message,
            advice: draft.advice,
            callers: draft.callers,
            cause: draft.cause,
            evidence: Some(draft.evidence.into()),
        }
    }
}

pub fn compute_severity(savings_fraction: f64) -> Severity {
    match savings_fraction {
        MIN_HIGH_SEVERITY_FRACTION.. => Severity::High,
        MIN_MEDIUM_SEVERITY_FRACTION.. => Severity::Medium,
        _ => Severity::Low,
    }
}

/// A cause that is confined to one source line.
pub fn build_line_cause(kind: &str, location: &Location) -> Cause {
    Cause { kind: kind.into(), object: None, scope: Some(format!("at {}", location.format_short_name()).into()) }
}

/// A cause that covers all source lines that access `object`.
pub fn build_object_cause(rule: &Rule, object: Option<&DataObject>) -> Cause {
    let name = rule.description.name;
    let kind = if object.is_some() { name.into() } else { format!("{name} of unnamed memory").into() };
    Cause { kind, object: object.cloned(), scope: None }
}

/// Adds the variable to the causes that differ only in it, as the `cause` column shows the allocating line.
pub fn distinguish_causes(drafts: &mut [DraftFinding]) {
    let causes: BTreeSet<_> = drafts.iter().map(|draft| draft.cause.clone()).collect();
    for cause in drafts.iter_mut().map(|draft| &mut draft.cause) {
        let Some((object, variable)) =
            cause.object.as_ref().and_then(|object| Some((object, object.get_distinct_variable()?)))
        else {
            continue;
        };
        let is_sibling = |other: &Cause| {
            (&other.kind, &other.scope) == (&cause.kind, &cause.scope)
                && other.object.as_ref().is_some_and(|other| other != object && other.get_key() == object.get_key())
        };
        if causes.iter().any(is_sibling) {
            let scope = cause.scope.iter().map(|scope| format!(" {scope}")).collect::<String>();
            cause.scope = Some(format!("({variable}){scope}").into());
        }
    }
}

fn serialize_evidence(evidence: &impl Evidence) -> Map<String, Value> {
    match serde_json::to_value(evidence) {
        Ok(Value::Object(object)) => object,
        other => unreachable!("evidence is a struct, but serialized to {other:?}"),
    }
}
