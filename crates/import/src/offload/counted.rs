//! Logs that went through `uniq -c`, whose lines start with how often they occurred.

use super::prefix::strip_quote_marks;
use crate::text::{split_leading_decimal, split_lines};

/// A number with more digits is a time since 1970.
const MAX_COUNT: u64 = 999_999_999;

/// GNU's `uniq` pads a count to 7 columns and BSD's to 4, so one from this size on can lack padding.
const MIN_UNPADDED_COUNT: u64 = 1000;

/// The meaning of the numbers before a log's messages.
#[derive(Clone, Copy, PartialEq)]
pub enum LeadingNumbers {
    /// There are none, or they are line numbers or times.
    Ignored,
    Counts,
    /// They can be counts whose padding was lost, or ranks.
    Ambiguous,
}

/// The number at the start of a line, and what follows the blank after it.
pub fn split_count(line: &[u8]) -> Option<(u64, &[u8])> {
    match split_leading_decimal(line)? {
        (count @ 0..=MAX_COUNT, [b' ' | b'\t', rest @ ..]) => Some((count, rest)),
        _ => None,
    }
}

/// Classifies a log by its `start`. `is_message` distinguishes its lines from other output.
pub fn classify_leading_numbers(start: &[u8], is_message: impl Fn(&[u8]) -> bool) -> LeadingNumbers {
    let unquoted_lines = || split_lines(start).map(strip_quote_marks);
    let messages = unquoted_lines().filter(|line| is_message(line));
    let (numbered, plain): (Vec<_>, Vec<_>) = messages.partition(|line| split_count(line).is_some());
    // The command that made the file can precede it, and have a marker in its pattern.
    if numbered.len() <= plain.len() || plain.len() > 1 {
        return LeadingNumbers::Ignored;
    }
    let get_numbers = |lines: &[&[u8]]| Vec::from_iter(lines.iter().filter_map(|line| Some(split_count(line)?.0)));
    // `cat -n` and `nl` put a tab after a number, and count all lines.
    let all_numbers = get_numbers(&Vec::from_iter(unquoted_lines()));
    let is_numbering = all_numbers.len() > 2 && all_numbers.array_windows().all(|[a, b]| *b == a + 1);
    let has_tabs =
        numbered.iter().all(|line| split_leading_decimal::<u64>(line).is_some_and(|(_, rest)| rest[0] == b'\t'));
    let numbers = get_numbers(&numbered);
    let is_padded = numbered.iter().any(|line| line[0].is_ascii_whitespace());
    if is_numbering || numbers.contains(&0) {
        LeadingNumbers::Ignored
    } else if !has_tabs && (is_padded || numbers.iter().all(|&number| number >= MIN_UNPADDED_COUNT)) {
        LeadingNumbers::Counts
    } else {
        LeadingNumbers::Ambiguous
    }
}
