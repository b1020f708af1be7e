//! Text for a terminal: escaped, wrapped and aligned.

use std::io::{self, Write};

/// What a tab in source code becomes.
pub const TAB_REPLACEMENT: &str = "    ";

#[derive(Clone, Copy)]
pub struct Terminal {
    /// The width at which prose is wrapped.
    pub width: usize,
    /// `usize::MAX` unless the output is a terminal.
    pub max_table_width: usize,
    pub has_color: bool,
}

impl Terminal {
    /// Only for emphasis: the text must be complete without it.
    pub fn format_bold(self, text: &str) -> String {
        if self.has_color { format!("\x1b[1m{text}\x1b[0m") } else { text.to_owned() }
    }
}

/// Whether it is a control character, or a bidirectional override that reorders the text around it.
pub fn is_unsafe_char(char: char) -> bool {
    char.is_control() || matches!(char, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Replaces unsafe characters with their escape sequences, and tabs with spaces.
pub fn escape_controls(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for char in text.chars() {
        match char {
            '\t' => escaped.push(' '),
            _ if is_unsafe_char(char) => escaped.extend(char.escape_default()),
            _ => escaped.push(char),
        }
    }
    escaped
}

pub fn truncate_end(text: &str, width: usize) -> String {
    if text.chars().count() <= width {
        text.to_owned()
    } else {
        text.chars().take(width.saturating_sub(3)).chain("...".chars()).collect()
    }
}

/// For locations and paths, whose end matters as much as their start: it holds the line number.
pub fn truncate_middle(text: &str, width: usize) -> String {
    let length = text.chars().count();
    let kept = width.saturating_sub(2);
    if length <= width {
        return text.to_owned();
    }
    text.chars().take(kept / 2).chain("..".chars()).chain(text.chars().skip(length - kept.div_ceil(2))).collect()
}

/// Writes `label`, then `text` wrapped into the rest of the width and indented to match.
pub fn write_paragraph(out: &mut dyn Write, label: &str, text: &str, width: usize) -> io::Result<()> {
    let indent = label.chars().count();
    let mut column = indent;
    write!(out, "{label}")?;
    let chars: Vec<_> = escape_controls(text).chars().collect();
    for word in chars.split(|&char| char == ' ').flat_map(|word| word.chunks(width.saturating_sub(indent).max(20))) {
        let length = word.len();
        let word = String::from_iter(word);
        if column > indent && column + 1 + length > width {
            write!(out, "\n{:indent$}", "")?;
            column = indent;
        }
        let space = if column > indent { " " } else { "" };
        write!(out, "{space}{word}")?;
        column += space.len() + length;
    }
    writeln!(out)
}

/// Writes rows in columns. Those for which `is_number` holds are aligned to the right. The widest of the others are
/// truncated, and then the last columns are omitted, until a row fits in `max_width`.
pub fn write_columns(
    out: &mut dyn Write,
    max_width: usize,
    indent: &str,
    rows: &[Vec<String>],
    is_number: impl Fn(usize) -> bool,
) -> io::Result<()> {
    /// A longer cell, such as a C++ name, misaligns only its own row.
    const MAX_WIDTH: usize = 100;
    const MIN_WIDTH: usize = 18;
    let rows: Vec<Vec<_>> = rows.iter().map(|row| row.iter().map(|cell| escape_controls(cell)).collect()).collect();
    let get_width =
        |column: usize| rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max();
    let mut widths: Vec<_> = (0..).map_while(get_width).map(|width| width.min(MAX_WIDTH)).collect();
    while indent.len() + widths.iter().map(|width| width + 2).sum::<usize>() > max_width.saturating_add(2) {
        match (0..widths.len())
            .filter(|&column| !is_number(column) && widths[column] > MIN_WIDTH)
            .max_by_key(|&column| widths[column])
        {
            Some(widest) => widths[widest] -= 1,
            None => widths.truncate(widths.len() - 1),
        }
    }
    for row in &rows {
        let cells = row.iter().zip(&widths).enumerate();
        let cells = cells.map(|(column, (cell, &width))| match is_number(column) {
            true => format!("{cell:>width$}"),
            false if max_width == usize::MAX => format!("{cell:width$}"),
            false => format!("{:width$}", truncate_middle(cell, width)),
        });
        writeln!(out, "{indent}{}", cells.collect::<Vec<_>>().join("  ").trim_end())?;
    }
    Ok(())
}
