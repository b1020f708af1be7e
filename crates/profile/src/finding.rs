//! What the rules produce: a source location, its evidence, and the change to make.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use stridescope_macros::Record;

use crate::{DataObject, Location, Name, named_enum};

#[derive(Clone, Debug, PartialEq, Record)]
pub struct Finding {
    pub location: Arc<Location>,
    pub rule: RuleId,
    pub severity: Severity,
    /// The kind of time that `seconds` is a part of.
    pub resource: Resource,
    /// The estimated savings, summed over threads, ranks and devices.
    pub seconds: Option<f64>,
    /// The evidence as sentences.
    pub message: String,
    pub advice: String,
    pub callers: Option<Name>,
    pub cause: Cause,
    /// `None` in a profile of format version 1.
    pub evidence: Option<Evidence>,
}

named_enum!(Severity {
    Low = "low",
    Medium = "medium",
    High = "high",
});

named_enum!(
    /// The kind of time that a finding's `seconds` is a part of.
    Resource {
        Cpu = "cpu",
        /// Threads or ranks that wait, whether they spin or sleep.
        Wait = "wait",
        Transfer = "transfer",
        Allocation = "allocation",
        Kernel = "kernel",
    }
);

/// The name of a rule, such as `false-sharing`. Only the `rules` crate knows which exist.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RuleId(Name);

/// The key that groups the findings that one change fixes. Its `Display` is the `cause` column.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Record)]
pub struct Cause {
    /// Such as `gather` or `the small copies`.
    pub kind: Name,
    /// The data object to change. No other field has a path.
    pub object: Option<DataObject>,
    /// The code to change, with its preposition: `in multiply` or `at solver.c:12`.
    pub scope: Option<Name>,
}

/// A finding's numbers, as a serialized JSON object. Each rule declares its keys with a struct of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Evidence(Box<str>);

/// What reports, help and `--fail-on` need of a rule.
#[derive(Clone, Copy, Debug)]
pub struct RuleDescription {
    pub name: &'static str,
    /// The kind of time that its findings save, unless a finding has another.
    pub resource: Resource,
    pub figure: Option<Figure>,
    /// One sentence, as SARIF's `shortDescription` requires.
    pub meaning: &'static str,
    /// The lines of a small program, before and after its fix.
    pub before: &'static [&'static str],
    pub after: &'static [&'static str],
}

named_enum!(
    /// The chart that illustrates a rule's findings.
    Figure {
        AccessPattern = "access_pattern",
        Sharing = "sharing",
        Lanes = "lanes",
        Transfers = "transfers",
        Ranks = "ranks",
    }
);

/// The sum of the findings' estimated savings. `None` if none of them has a time.
pub fn sum_seconds(findings: &[&Finding]) -> Option<f64> {
    findings.iter().filter_map(|finding| finding.seconds).reduce(|a, b| a + b)
}

impl Resource {
    pub fn is_on_device(self) -> bool {
        !matches!(self, Self::Cpu | Self::Wait)
    }
}

impl RuleId {
    pub fn get_name(&self) -> &str {
        &self.0
    }
}

impl From<&RuleDescription> for RuleId {
    fn from(rule: &RuleDescription) -> Self {
        Self(rule.name.into())
    }
}

impl FromStr for RuleId {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match !name.is_empty() && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-')) {
            true => Ok(Self(name.into())),
            false => Err(format!("{name:?} is not a rule name; expected lower-case letters, digits and hyphens")),
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}", self.kind)?;
        self.object.iter().try_for_each(|object| write!(formatter, " of {object}"))?;
        self.scope.iter().try_for_each(|scope| write!(formatter, " {scope}"))
    }
}

impl Evidence {
    /// One line of valid JSON.
    pub fn as_json(&self) -> &str {
        &self.0
    }
}

impl From<serde_json::Map<String, serde_json::Value>> for Evidence {
    fn from(object: serde_json::Map<String, serde_json::Value>) -> Self {
        Self(serde_json::Value::Object(object).to_string().into())
    }
}

impl FromStr for Evidence {
    type Err = String;

    fn from_str(json: &str) -> Result<Self, String> {
        match serde_json::from_str::<serde_json::Map<_, _>>(json) {
            Ok(object) => Ok(object.into()),
            Err(error) => Err(format!("the evidence is not a JSON object: {error}")),
        }
    }
}
