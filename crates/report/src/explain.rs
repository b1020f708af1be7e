//! The output of `stridescope explain`.

use std::io::{self, Write};

use stridescope_profile::RuleDescription;

use crate::terminal::{Terminal, write_paragraph};

pub fn write_rule(out: &mut dyn Write, rule: &RuleDescription, terminal: Terminal) -> io::Result<()> {
    writeln!(out, "{}\n", terminal.format_bold(rule.name))?;
    write_paragraph(out, "", rule.meaning, terminal.width)?;
    writeln!(out, "\nBefore\n    {}\n\nAfter\n    {}", rule.before.join("\n    "), rule.after.join("\n    "))
}

pub fn write_rule_list(out: &mut dyn Write, rules: &[RuleDescription], terminal: Terminal) -> io::Result<()> {
    rules.iter().try_for_each(|rule| write_paragraph(out, &format!("{:21}", rule.name), rule.meaning, terminal.width))
}
