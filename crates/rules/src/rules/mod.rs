//! The list of rules.

mod bank_conflicts;
mod duplicate_transfer;
mod false_sharing;
mod fault_churn;
mod gather;
mod idle_lanes;
mod imbalance;
mod mirror_clause;
mod pointer_chase;
mod random_access;
mod repeated_allocation;
mod repeated_transfer;
mod round_trip_transfer;
mod scatter;
mod serial_first_touch;
mod serial_kernel;
mod strided_access;
mod tiny_transfers;
mod true_sharing;
mod uncoalesced_access;
mod unused_transfer;

use crate::rule::Rule;

/// Rules are evaluated, and listed in help, in this order.
pub static RULES: &[&Rule] = &[
    &strided_access::RULE,
    &gather::RULE,
    &scatter::RULE,
    &pointer_chase::RULE,
    &random_access::RULE,
    &false_sharing::RULE,
    &true_sharing::RULE,
    &serial_first_touch::RULE,
    &fault_churn::RULE,
    &imbalance::RULE,
    &duplicate_transfer::RULE,
    &round_trip_transfer::RULE,
    &unused_transfer::RULE,
    &repeated_transfer::RULE,
    &repeated_allocation::RULE,
    &tiny_transfers::RULE,
    &serial_kernel::RULE,
    &mirror_clause::RULE,
    &idle_lanes::RULE,
    &uncoalesced_access::RULE,
    &bank_conflicts::RULE,
];

#[cfg(test)]
mod tests {
    use stridescope_profile::{RuleDescription, RuleId};

    use crate::testing::FINDINGS_MANUAL;

    #[test]
    fn every_rule_has_a_unique_name_and_is_documented() {
        let rules = crate::describe_rules();
        for &RuleDescription { name, meaning, .. } in &rules {
            name.parse::<RuleId>().unwrap();
            assert_eq!(rules.iter().filter(|rule| rule.name == name).count(), 1, "{name}");
            assert!(FINDINGS_MANUAL.contains(&format!("`{name}`")), "docs/findings.md lacks `{name}`");
            assert!(meaning.ends_with('.') && !meaning.contains(". "), "the meaning of {name} must be one sentence");
        }
    }
}
