//! The rules that turn a profile into findings. They read only the profile, so they can run again after a merge.
//!
//! Each rule is one module of `rules`, and one entry of its list. `cache_lines`, `sharing`, `offload` and `warps`
//! hold what several rules have in common.

mod access_kind;
mod accessors;
mod cache_lines;
mod context;
mod offload;
mod overlap;
mod rule;
mod rules;
mod sharing;
mod source_lines;
#[cfg(test)]
mod testing;
mod warps;
mod wording;

use stridescope_profile::{Finding, Profile, RuleDescription};

use self::context::Context;
use self::rule::DraftFinding;
use self::rules::RULES;

/// The findings of all rules, the largest estimated savings first.
pub fn evaluate_rules(profile: &Profile) -> Vec<Finding> {
    let context = Context::new(profile);
    let mut drafts = Vec::new();
    for rule in RULES {
        let mut new_drafts = (rule.evaluate)(&context, &mut drafts);
        drafts.append(&mut new_drafts);
    }
    overlap::limit_savings(profile, &mut drafts);
    rule::distinguish_causes(&mut drafts);
    let get_seconds = |draft: &DraftFinding| draft.seconds.unwrap_or(-1.0);
    let get_rule_index = |draft: &DraftFinding| RULES.iter().position(|&rule| std::ptr::eq(rule, draft.rule));
    drafts.sort_by(|a, b| {
        (get_seconds(b).total_cmp(&get_seconds(a)))
            .then(b.priority.total_cmp(&a.priority))
            .then_with(|| a.location.cmp(&b.location))
            .then_with(|| (get_rule_index(a), &a.cause).cmp(&(get_rule_index(b), &b.cause)))
    });
    drafts.into_iter().map(Finding::from).collect()
}

/// Every rule, in the order in which help lists them.
pub fn describe_rules() -> Vec<RuleDescription> {
    RULES.iter().map(|rule| rule.description).collect()
}

/// The error lists the valid names.
pub fn find_rule(name: &str) -> Result<RuleDescription, String> {
    let descriptions = describe_rules();
    descriptions.iter().find(|rule| rule.name == name).copied().ok_or_else(|| {
        format!("{name:?} is not one of {}", Vec::from_iter(descriptions.iter().map(|rule| rule.name)).join(", "))
    })
}
