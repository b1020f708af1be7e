//! Where the branches and loops of a source file start and end: in ISPC, C, C++ and Rust.
//!
//! ISPC gives an `else` the last line of the branch before it, and a `foreach`'s tail or a mixed `cif` a line of its body.

use std::ops::RangeInclusive;

use stridescope_profile::Construct;

use crate::file_system::FileSystem;
use crate::sources::read_source;

const MAX_DEPTH: usize = 200;

pub struct Statements(Vec<Statement>);

struct Statement {
    construct: Construct,
    lines: RangeInclusive<u32>,
    /// The lines that ISPC may report it at.
    reported: RangeInclusive<u32>,
    /// Whether it is the `while` that ends a `do`.
    is_do_condition: bool,
}

struct Parser<'a> {
    tokens: std::iter::Peekable<std::iter::Copied<std::slice::Iter<'a, (&'a str, u32)>>>,
    /// Of the last token that was consumed.
    line: u32,
    statements: Vec<Statement>,
    is_rust: bool,
}

impl Statements {
    pub fn from_file(files: &FileSystem, file: &str) -> Self {
        Self::parse(&read_source(files, file).unwrap_or_default(), false)
    }

    pub(crate) fn parse(text: &str, is_rust: bool) -> Self {
        let tokens = tokenize(text);
        let mut parser = Parser { tokens: tokens.iter().copied().peekable(), line: 0, statements: Vec::new(), is_rust };
        while parser.tokens.peek().is_some() {
            parser.parse_statement(0);
            parser.consume_token("}");
        }
        Self(parser.statements)
    }

    /// The lines of each loop, and those of its condition. An inner loop precedes the one that contains it.
    pub(crate) fn list_loops(&self) -> Vec<[RangeInclusive<u32>; 2]> {
        let mut loops = Vec::<[RangeInclusive<u32>; 2]>::new();
        for Statement { lines, reported, is_do_condition, .. } in
            self.0.iter().filter(|statement| statement.construct == Construct::Loop && !statement.lines.is_empty())
        {
            match loops.last_mut().filter(|_| *is_do_condition) {
                Some(last) => *last = [*last[0].start()..=*lines.end(), reported.clone()],
                None => loops.push([lines.clone(), reported.clone()]),
            }
        }
        loops
    }

    /// The lines of the innermost such construct that ISPC would report at this line. They are
    /// empty for a branch that only jumps, and so has no work to waste.
    pub fn find_lines(&self, construct: Construct, line: u32) -> Option<RangeInclusive<u32>> {
        let matching =
            self.0.iter().filter(|statement| statement.construct == construct && statement.reported.contains(&line));
        matching.max_by_key(|statement| statement.reported.start()).map(|statement| statement.lines.clone())
    }
}

impl<'a> Parser<'a> {
    fn next_token(&mut self) -> Option<&'a str> {
        let (token, line) = self.tokens.next_if(|&(token, _)| token != "}")?;
        self.line = line;
        Some(token)
    }

    fn consume_token(&mut self, expected: &str) -> bool {
        self.tokens.next_if(|&(token, _)| token == expected).map(|(_, line)| self.line = line).is_some()
    }

    fn skip_parentheses(&mut self) {
        let mut depth = i32::from(self.consume_token("("));
        while depth > 0
            && let Some((token, line)) = self.tokens.next()
        {
            depth += i32::from(token == "(") - i32::from(token == ")");
            self.line = line;
        }
    }

    fn is_rust_loop_header(&self) -> bool {
        let tokens = self.tokens.clone().map(|(token, _)| token).take(MAX_DEPTH);
        tokens.take_while(|token| !["{", ";"].contains(token)).any(|token| token == "in")
    }

    /// Consumes one statement or definition. It stops before a closing brace that is not its own.
    fn parse_statement(&mut self, depth: usize) {
        let (construct, keyword) = loop {
            let Some(token) = self.next_token() else { return };
            match token {
                ";" => return,
                _ if depth == MAX_DEPTH => {}
                "{" => {
                    while !self.consume_token("}") && self.tokens.peek().is_some() {
                        self.parse_statement(depth + 1);
                    }
                    return;
                }
                "if" | "cif" => break (Construct::Then, token),
                "foreach" | "foreach_tiled" => break (Construct::Foreach, token),
                // `impl Trait for Type` and `for<'a>`.
                "for" if self.is_rust && !self.is_rust_loop_header() => {}
                "loop" if self.is_rust => break (Construct::Loop, token),
                "for" | "cfor" | "while" | "cwhile" | "do" | "cdo" | "foreach_active" | "foreach_unique" => {
                    break (Construct::Loop, token);
                }
                _ => {}
            }
        };
        let first = self.line;
        self.skip_parentheses();
        let mut header_end = self.line;
        if self.is_rust && construct == Construct::Loop {
            let body = self.tokens.clone().take(MAX_DEPTH).find(|&(token, _)| token == "{");
            header_end = body.map_or(header_end, |(_, line)| line);
        }
        let mut lookahead = self.tokens.clone().map(|(token, _)| token).filter(|&token| token != "{");
        let only_jumps =
            matches!((lookahead.next(), lookahead.next()), (Some("break" | "continue" | "return"), Some(";")));
        self.parse_statement(depth + 1);
        let lines = first..=self.line;
        let reported =
            if construct == Construct::Foreach || keyword == "cif" { lines.clone() } else { first..=header_end };
        self.statements.push(Statement {
            construct,
            lines: if only_jumps { first..=first - 1 } else { lines.clone() },
            reported,
            is_do_condition: false,
        });
        if ["do", "cdo"].contains(&keyword) && self.consume_token("while") {
            let first = self.line;
            self.skip_parentheses();
            self.consume_token(";");
            let lines = first..=self.line;
            self.statements.push(Statement { construct, reported: lines.clone(), lines, is_do_condition: !only_jumps });
        }
        if construct == Construct::Then && self.consume_token("else") {
            let first = self.line;
            self.parse_statement(depth + 1);
            self.statements.push(Statement {
                construct: Construct::Else,
                lines: first..=self.line,
                reported: lines,
                is_do_condition: false,
            });
        }
    }
}

/// The length of `text` through the first `delimiter` or newline after its first byte that no backslash escapes.
fn measure_until(text: &str, delimiter: u8) -> usize {
    let mut is_escaped = false;
    let is_end = |byte: u8| {
        let is_end = !is_escaped && (byte == delimiter || byte == b'\n');
        is_escaped = if is_escaped { byte == b'\r' } else { byte == b'\\' };
        is_end
    };
    text.bytes().skip(1).position(is_end).map_or(text.len(), |index| index + 2)
}

/// Words and punctuation with their lines, without comments, strings and directives.
fn tokenize(text: &str) -> Vec<(&str, u32)> {
    let mut tokens = Vec::new();
    let mut rest = text;
    let mut line = 1;
    let is_word = |char: char| char.is_alphanumeric() || char == '_';
    while let Some(first) = rest.chars().next() {
        let find_end =
            |start: usize, end: &str| rest[start..].find(end).map_or(rest.len(), |index| start + index + end.len());
        let (length, is_token) = match first {
            '/' if rest.starts_with("/*") => (find_end(2, "*/"), false),
            '/' if rest.starts_with("//") => (find_end(2, "\n"), false),
            '#' => (measure_until(rest, b'\n'), false),
            '"' => (measure_until(rest, b'"'), false),
            // Any other apostrophe starts a lifetime, or separates digits.
            '\'' if matches!(rest.as_bytes(), [_, b'\\', ..] | [_, _, b'\'', ..]) => {
                (measure_until(rest, b'\''), false)
            }
            _ if is_word(first) => (rest.find(|char| !is_word(char)).unwrap_or(rest.len()), true),
            _ => (first.len_utf8(), "(){};".contains(first)),
        };
        let (token, after) = rest.split_at(length);
        tokens.extend(is_token.then_some((token, line)));
        line += token.matches('\n').count() as u32;
        rest = after;
    }
    tokens
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn reported_lines_resolve_to_their_statements() {
        let text = "export void f(uniform int a[]) { // if (\n\
            foreach (i = 0 ... n) {\n\
              if (a[i]) {\n\
                while (x) cif (y) break;\n\
                print(\"}\"); /* } */\n\
              } else\n\
                do { x--;\n\
                } while (x);\n\
              a[i] = 0;\n\
            }\n}";
        for text in [text.to_owned(), text.replace('\n', "\r\n")] {
            let statements = Statements::parse(&text, false);
            assert_eq!(statements.find_lines(Construct::Foreach, 9), Some(2..=10));
            assert_eq!(statements.find_lines(Construct::Then, 3), Some(3..=6));
            assert!(statements.find_lines(Construct::Then, 4).unwrap().is_empty());
            assert_eq!(statements.find_lines(Construct::Else, 5), Some(6..=8));
            assert_eq!(statements.find_lines(Construct::Loop, 7), Some(7..=8));
            assert_eq!(statements.find_lines(Construct::Then, 9), None);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..ProptestConfig::default() })]
        #[test]
        fn statements_of_any_text_lie_inside_it(text in "(if|else|for|do|foreach|[(){};\"#é \n]|/\\*|\\*/|//){0,400}") {
            let last = text.matches('\n').count() as u32 + 1;
            prop_assert!(Statements::parse(&text, false).0.iter().all(|found| *found.lines.start() >= 1 && *found.lines.end() <= last));
        }
    }
}
