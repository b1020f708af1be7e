//! `imbalance`: threads or ranks that wait for the one with the most work.

mod ranks;
#[cfg(test)]
mod tests;
mod threads;

use stridescope_profile::{Figure, Resource, RuleDescription};

use crate::rule::Rule;

pub static RULE: Rule = Rule {
    description: RuleDescription {
        name: "imbalance",
        resource: Resource::Wait,
        figure: Some(Figure::Ranks),
        meaning: "Load imbalance: some threads of a parallel region, or some ranks, have much more work than others, \
                  which wait for them.",
        before: &[
            "#pragma omp parallel for",
            "for (i = 0; i < n; i++)",
            "    for (j = 0; j < i; j++)",
            "        pair(i, j);",
        ],
        after: &[
            "#pragma omp parallel for schedule(dynamic, 16)",
            "for (i = 0; i < n; i++)",
            "    for (j = 0; j < i; j++)",
            "        pair(i, j);",
        ],
    },
    evaluate: |context, _| {
        threads::evaluate_rule(context).into_iter().chain(ranks::evaluate_rule(context.profile)).collect()
    },
};
