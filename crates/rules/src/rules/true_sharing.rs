//! `true-sharing`: threads that contend for the same bytes.

use stridescope_profile::{Figure, Resource, RuleDescription, SharingKind};

use crate::rule::Rule;
use crate::sharing;
use crate::wording::ObjectLabel;

pub static RULE: Rule = Rule {
    description: RuleDescription {
        name: "true-sharing",
        resource: Resource::Cpu,
        figure: Some(Figure::Sharing),
        meaning: "Threads repeatedly update the same bytes, and contend for the ownership of their cache line.",
        before: &[
            "#pragma omp parallel for",
            "for (i = 0; i < n; i++) {",
            "    #pragma omp atomic",
            "    total += f(i);",
            "}",
        ],
        after: &["#pragma omp parallel for reduction(+ : total)", "for (i = 0; i < n; i++)", "    total += f(i);"],
    },
    evaluate: |context, _| sharing::evaluate_rule(context, &RULE, SharingKind::True, format_advice),
};

fn format_advice(object: ObjectLabel) -> String {
    format!(
        "Padding will not help. Privatize {object}: give each thread its own copy and combine them in a reduction. Or \
         update it once per batch of iterations."
    )
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use stridescope_profile::SharingKind;

    use crate::sharing::tests::*;
    use crate::testing::*;

    #[test]
    fn fires_only_within_its_thresholds() {
        check_common_thresholds("true-sharing", &build_sharing_profile(SharingKind::True));
    }

    #[test]
    fn reports_each_source_line_of_one_cause() {
        check_cases(
            &build_sharing_profile(SharingKind::True),
            &[(
                "a reader on another line",
                &|profile| {
                    profile.sharing[1].location = build_location(99);
                    profile.sharing[1].is_writer = false;
                    profile.sharing[1].fraction = 0.1;
                },
                json!([
                    {
                        "rule": "true-sharing", "line": 1, "seconds": 2.5, "cause": "true-sharing of x", "advice": "Padding will not help",
                        "message": "access the same bytes", "partial_evidence": {"max_transfers": 1e6, "transfer_fraction": 0.5},
                    },
                    {
                        "rule": "true-sharing", "line": 99, "seconds": 0.5, "cause": "true-sharing of x",
                        "message": "in between: thread 1 reads", "partial_evidence": {"transfer_fraction": 0.1},
                    },
                ]),
            )],
        );
    }
}
