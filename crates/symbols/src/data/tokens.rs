//! Splits source lines into tokens, without comments, literals' content and template arguments.

use crate::dwarf::Language;

/// Longer lines are generated data.
const MAX_LINE_BYTES: usize = 4096;

const MAX_TEMPLATE_TOKENS: usize = 64;

const OPERATORS: [&str; 14] = ["->", "::", "==", "!=", "<=", ">=", "=>", "+=", "-=", "*=", "/=", "|=", "&&", "<<"];

#[derive(Clone, Copy, Debug)]
pub struct Token<'a> {
    pub text: &'a str,
    /// Both count from 1.
    pub line: u32,
    pub column: u32,
}

impl Token<'_> {
    pub fn is_identifier(&self) -> bool {
        self.text.starts_with(|first: char| first.is_alphabetic() || first == '_')
    }
}

/// `lines` start at line number `first_line`.
pub fn split_tokens<'a>(lines: &[&'a str], first_line: u32, language: Language) -> Vec<Token<'a>> {
    let mut tokens = Vec::new();
    let mut is_in_comment = false;
    let line_comment = if language == Language::Fortran { "!" } else { "//" };
    for (line, &text) in (first_line..).zip(lines) {
        let is_directive = language == Language::C && text.trim_start().starts_with('#');
        let mut rest = if is_directive || text.len() > MAX_LINE_BYTES { "" } else { text };
        while let Some(first) = rest.chars().next() {
            let is_word = |character: char| character.is_alphanumeric() || character == '_';
            let mut is_token = false;
            let length = if is_in_comment {
                is_in_comment = !rest.contains("*/");
                rest.find("*/").map_or(rest.len(), |end| end + 2)
            } else if rest.starts_with(line_comment) {
                rest.len()
            } else if rest.starts_with("/*") && language != Language::Fortran {
                is_in_comment = true;
                2
            } else {
                is_token = !first.is_whitespace();
                match first {
                    '"' | '\'' => measure_literal(rest, first, language),
                    _ if is_word(first) => rest.find(|character| !is_word(character)).unwrap_or(rest.len()),
                    ' ' => rest.len() - rest.trim_start().len(),
                    _ if rest.get(..2).is_some_and(|pair| OPERATORS.contains(&pair)) => 2,
                    _ => first.len_utf8(),
                }
            };
            let column = (text.len() - rest.len()) as u32 + 1;
            tokens.extend(is_token.then(|| Token { text: &rest[..length], line, column }));
            rest = &rest[length..];
        }
    }
    if language == Language::Fortran { tokens } else { remove_template_arguments(&tokens) }
}

/// The length of the literal at the start of `text`. A Rust lifetime's quote stands alone.
fn measure_literal(text: &str, quote: char, language: Language) -> usize {
    let mut is_escaped = false;
    let end = text[1..].find(|character| {
        let is_end = character == quote && !is_escaped;
        is_escaped = character == '\\' && !is_escaped && language != Language::Fortran;
        is_end
    });
    end.filter(|&end| quote == '"' || language != Language::Rust || end <= 2).map_or(1, |end| end + 2)
}

/// Their commas would otherwise split a declaration.
fn remove_template_arguments<'a>(tokens: &[Token<'a>]) -> Vec<Token<'a>> {
    let mut kept = Vec::<Token>::with_capacity(tokens.len());
    let mut index = 0;
    while let Some(&token) = tokens.get(index) {
        let mut depth = 0;
        let is_type_part = |token: &&Token| {
            token.text.starts_with(char::is_alphanumeric) || token.is_identifier() || "<>,*&::[]'".contains(token.text)
        };
        let is_end = |token: &Token| {
            depth += i32::from(token.text == "<") - i32::from(token.text == ">");
            depth == 0
        };
        let may_open = token.text == "<" && kept.last().is_some_and(|last| last.is_identifier() || last.text == "::");
        let rest = tokens[index..].iter().take(MAX_TEMPLATE_TOKENS);
        match may_open.then(|| rest.take_while(is_type_part).position(is_end)).flatten() {
            Some(length) => {
                kept.pop_if(|last| last.text == "::");
                index += length;
            }
            None => kept.push(token),
        }
        index += 1;
    }
    kept
}
