//! `mirror-clause`: a data clause on an array that a `mirror` directive already keeps on the device.

use std::collections::BTreeSet;
use std::fmt;

use serde::Serialize;
use stridescope_profile::units::format_plural;
use stridescope_profile::{MirrorClause, Profile, Resource, RuleDescription};

use crate::offload::variables::{VariableList, join_with_and};
use crate::offload::{LineRows, MIN_LISTED_FRACTION, group_by_line};
use crate::rule::{DraftFinding, Rule, build_line_cause};

pub static RULE: Rule = Rule {
    description: RuleDescription {
        name: "mirror-clause",
        resource: Resource::Transfer,
        figure: None,
        meaning: "A data clause names an array that is mirrored, and so is already on the device.",
        before: &["!$acc mirror(u)", "!$acc region copy(u)"],
        after: &["!$acc mirror(u)", "!$acc region"],
    },
    evaluate: |context, _| evaluate_rule(context.profile),
};

#[derive(Serialize)]
struct MirrorEvidence<'a> {
    variables: VariableList<'a>,
    clauses: Vec<&'a str>,
    count: u64,
}

fn evaluate_rule(profile: &Profile) -> Vec<DraftFinding> {
    let build_draft = |LineRows { location, rows, weight }: LineRows<MirrorClause>| {
        let evidence = MirrorEvidence {
            variables: rows.iter().map(|row| Some(&row.variable)).collect(),
            clauses: Vec::from_iter(BTreeSet::from_iter(rows.iter().map(|row| &*row.clause))),
            count: weight as u64,
        };
        let advice = format!(
            "Write `present({})` here, and transfer the data with `update device` or `update host` where it has changed.",
            rows[0].variable
        );
        // Its cost is not measured, so it ranks with the smallest findings.
        let cause = build_line_cause("the clauses", location);
        DraftFinding::new(&RULE, location, MIN_LISTED_FRACTION, &evidence, advice, cause)
    };
    let lines = group_by_line(profile.mirror_clauses.iter(), |row| &row.location, |row| row.count as f64);
    lines.into_iter().map(build_draft).collect()
}

impl fmt::Display for MirrorEvidence<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(
            out,
            "The line requests {} of {} ({}), but a mirrored array is already on the device.",
            join_with_and(&self.clauses),
            self.variables,
            format_plural(self.count, "request", "requests")
        )
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::testing::*;

    #[test]
    fn reports_every_line_with_a_clause() {
        check_cases(
            &build_profile(),
            &[
                ("no clause", &|_| {}, json!([])),
                (
                    "two clauses",
                    &|profile| {
                        profile.add_mirror_clause(1, "create", "u(1:n)");
                        profile.add_mirror_clause(1, "copyin", "v");
                    },
                    json!([{
                        "rule": "mirror-clause", "line": 1, "severity": "low", "seconds": null, "cause": "the clauses at app.c:1",
                        "message": "requests copyin and create of `u` and `v` (2 requests)", "advice": "`present(u(1:n))`",
                        "evidence": {"variables": ["u", "v"], "clauses": ["copyin", "create"], "count": 2},
                    }]),
                ),
                (
                    "many variables",
                    &|profile| (1..=9).for_each(|index| profile.add_mirror_clause(1, "copy", &format!("v{index}"))),
                    json!([{"rule": "mirror-clause", "line": 1, "message": "of `v1`, `v2`, `v3`, `v4`, `v5`, `v6` and more (9 requests)"}]),
                ),
            ],
        );
    }
}
