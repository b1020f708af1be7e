//! Finds the `do` loops and the array statements of Fortran source, in free or fixed form.

use std::ops::RangeInclusive;

type Lines = RangeInclusive<u32>;

const ARRAY_INTRINSICS: [&str; 11] =
    ["sum", "product", "maxval", "minval", "dot_product", "matmul", "transpose", "any", "all", "where", "forall"];

/// The lines of each loop and of its `do` statement, inner loops first, and the lines of each array statement.
pub fn scan_statements(text: &str, is_fixed_form: bool) -> (Vec<[Lines; 2]>, Vec<Lines>) {
    let mut loops = Vec::new();
    let mut array_statements = Vec::new();
    // The `do` statements that have not ended, each with the label of its last statement.
    let mut open = Vec::<(Lines, Option<u32>)>::new();
    for (joined, lines) in join_continuations(text, is_fixed_form) {
        for statement in joined.split(';') {
            let (label, statement) = split_label(statement);
            let mut close_loop = |(header, _): (Lines, _)| loops.push([*header.start()..=*lines.end(), header]);
            let open_count = open.len();
            while let Some(ended) = open.pop_if(|(_, last)| label.is_some() && *last == label) {
                close_loop(ended);
            }
            let unnamed = statement.split_once(':').filter(|(name, _)| name.trim_end().chars().all(is_name_character));
            let statement = unnamed.map_or(statement, |(_, rest)| rest.trim_start());
            let is_end = statement.strip_prefix("end").is_some_and(|rest| strip_keyword(rest.trim_start()).is_some());
            if let Some(rest) = strip_keyword(statement) {
                open.push((lines.clone(), split_label(rest).0));
            } else if is_end && open.len() == open_count {
                open.pop().map(close_loop);
            } else if is_array_statement(statement) {
                array_statements.push(lines.clone());
            }
        }
    }
    (loops, array_statements)
}

/// The statements in lower case, without comments and character constants.
fn join_continuations(text: &str, is_fixed_form: bool) -> Vec<(String, Lines)> {
    let mut statements = Vec::<(String, Lines)>::new();
    let mut is_continued = false;
    for (number, line) in (1..).zip(text.lines()) {
        let mut quote = None;
        let is_code = |&character: &char| {
            let was_quoted = quote.is_some();
            quote = if was_quoted {
                quote.filter(|&open| open != character)
            } else {
                "'\"".contains(character).then_some(character)
            };
            !was_quoted && quote.is_none()
        };
        let code: String =
            line.to_lowercase().chars().filter(is_code).take_while(|&character| character != '!').collect();
        if code.trim().is_empty() || code.starts_with('#') || is_fixed_form && code.starts_with(['c', '*']) {
            continue;
        }
        let is_marked = is_fixed_form && code.strip_prefix("     ").is_some_and(|rest| !rest.starts_with([' ', '0']));
        let body = code.trim().trim_matches('&');
        match statements.last_mut().filter(|_| is_continued || is_marked) {
            Some((joined, lines)) => {
                joined.push_str(body);
                *lines = *lines.start()..=number;
            }
            None => statements.push((body.to_owned(), number..=number)),
        }
        is_continued = code.trim_end().ends_with('&');
    }
    statements
}

fn is_name_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

fn split_label(statement: &str) -> (Option<u32>, &str) {
    let statement = statement.trim_start();
    let rest = statement.trim_start_matches(|character: char| character.is_ascii_digit());
    (statement[..statement.len() - rest.len()].parse().ok(), rest.trim_start())
}

/// The text after `do`, unless that is a variable or the start of another word.
fn strip_keyword(statement: &str) -> Option<&str> {
    let is_keyword =
        |rest: &&str| !rest.starts_with(is_name_character) && !rest.trim_start().starts_with(['=', '(', '%']);
    statement.strip_prefix("do").filter(is_keyword)
}

fn is_array_statement(statement: &str) -> bool {
    let ends_with_intrinsic = |before: &str| {
        ARRAY_INTRINSICS
            .contains(&before.trim_end().rsplit(|character| !is_name_character(character)).next().unwrap_or(""))
    };
    statement.contains(':') || statement.rsplit('(').skip(1).any(ends_with_intrinsic)
}
