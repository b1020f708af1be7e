//! `idle-lanes`: vector code or warps that run with many lanes inactive.

mod candidate;
mod cpu;
mod gpu;
mod ispc;
mod masks;
#[cfg(test)]
mod tests;

use stridescope_profile::{Figure, Resource, RuleDescription};

use crate::context::Context;
use crate::rule::{DraftFinding, Rule};

pub static RULE: Rule = Rule {
    description: RuleDescription {
        name: "idle-lanes",
        resource: Resource::Cpu,
        figure: Some(Figure::Lanes),
        meaning: "Vector code or a warp runs with most of its lanes inactive, because of branch divergence, uneven \
                  trip counts or a remainder loop.",
        before: &["for (i = 0; i < n; i++)", "    if (is_active[i])", "        y[i] = expensive(x[i]);"],
        after: &[
            "for (i = m = 0; i < n; i++)",
            "    if (is_active[i]) list[m++] = i;",
            "for (k = 0; k < m; k++)",
            "    y[list[k]] = expensive(x[list[k]]);",
        ],
    },
    evaluate: evaluate_rule,
};

fn evaluate_rule(context: &Context, earlier_drafts: &mut [DraftFinding]) -> Vec<DraftFinding> {
    let candidates = ispc::find_candidates(context.profile).into_iter().chain(masks::find_candidates(context));
    let cpu_drafts = candidates.filter_map(|candidate| cpu::evaluate_candidate(context, &candidate, earlier_drafts));
    cpu_drafts.chain(gpu::evaluate_rule(context)).collect()
}
