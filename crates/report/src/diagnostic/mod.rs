//! Renders diagnostics as messages.

mod agent;
mod counters;
mod gpu;
mod import;
mod log;
mod offload;
mod recording;
mod selection;
mod symbols;

use stridescope_profile::Diagnostic;

/// The text is not yet escaped for any format.
pub fn render_diagnostic(diagnostic: &Diagnostic) -> String {
    match diagnostic {
        Diagnostic::Recording(diagnostic) => recording::render_message(diagnostic),
        Diagnostic::Agent(diagnostic) => agent::render_message(diagnostic),
        Diagnostic::Counter(diagnostic) => counters::render_message(diagnostic),
        Diagnostic::Symbol(diagnostic) => symbols::render_message(diagnostic),
        Diagnostic::Offload(diagnostic) => offload::render_message(diagnostic),
        Diagnostic::Gpu(diagnostic) => gpu::render_message(diagnostic),
        Diagnostic::Import(diagnostic) => import::render_message(diagnostic),
        Diagnostic::Log(diagnostic) => log::render_message(diagnostic),
        Diagnostic::Selection(diagnostic) => selection::render_message(diagnostic),
        Diagnostic::Migrated(migrated) => migrated.message.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn documentation_lists_every_code_once() {
        let documentation = include_str!("../../../../docs/notes.md");
        let rows = documentation.lines().filter_map(|line| line.strip_prefix("| `")?.split('`').next());
        let documented: Vec<_> = rows.filter(|&code| code != "code").collect();
        let codes: Vec<_> = Diagnostic::list_codes().collect();
        assert_eq!(documented, codes);
        assert_eq!(std::collections::BTreeSet::from_iter(&codes).len(), codes.len());
    }
}
