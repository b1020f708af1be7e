//! Finds what receives an allocation from the text of its statement, where the debug information does not tell.

use std::ops::Range;

use super::path::{Path, Step};
use super::tokens::{Token, split_tokens};
use crate::dwarf::Language;

/// How many lines around a call its statement may span, and how far after it a `return` is searched.
pub const MAX_STATEMENT_LINES: u32 = 12;
pub const MAX_FUNCTION_LINES: u32 = 300;

/// The methods of library containers that allocate their elements.
const GROWING_METHODS: &str = "resize reserve assign push_back emplace_back push_front emplace insert append \
                               shrink_to_fit push extend extend_from_slice resize_with reserve_exact entry";

/// How the block leaves the function that a statement calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Escape {
    Result,
    /// In the object of a method or a constructor.
    Receiver,
    /// Through the parameter at this index.
    Parameter(usize),
    /// The callee is the allocator or a library.
    Unknown,
}

#[derive(Debug, PartialEq)]
pub enum Target {
    /// With whether the statement takes its address for the callee.
    Path(Path, bool),
    /// The arrays of a Fortran `allocate` statement, in order.
    List(Vec<Path>),
    /// The name in `name(arguments)`, which may be a declared variable or an initialized member.
    Initialized(String),
    /// The function's result, or a member of it.
    Result(Option<Step>),
}

/// The tokens around a call.
pub struct Statement<'a> {
    tokens: Vec<Token<'a>>,
    language: Language,
    line: u32,
    column: Option<u32>,
}

impl<'a> Statement<'a> {
    /// `lines` start at `first_line`, and include the call's `line`.
    pub fn new(lines: &[&'a str], first_line: u32, (line, column): (u32, Option<u32>), language: Language) -> Self {
        Self { tokens: split_tokens(lines, first_line, language), language, line, column }
    }

    pub fn find_target(&self, escape: Escape) -> Option<Target> {
        if self.language == Language::Fortran {
            return self.find_fortran_target(escape);
        }
        let position = self.find_call_token()?;
        let (segment, assignment) = self.find_segment(position);
        let find_assigned = || Some(Target::Path(self.parse_assigned(segment.start, assignment?)?, false));
        let find_receiver = |is_any_method: bool| {
            let is_growing = |name: &str| GROWING_METHODS.split_whitespace().any(|method| method == name);
            let is_method = |&index: &usize| {
                matches!(self.get_text(index), "." | "->")
                    && self.get_text(index + 2) == "("
                    && (is_any_method || is_growing(self.get_text(index + 1)))
                    && self.find_closer(index + 2).is_some_and(|closer| position <= closer)
            };
            let index = segment.clone().find(is_method)?;
            let (path, start) = self.parse_path_before(index)?;
            (start <= position).then(|| Target::Path(path, self.get_text(index) == "."))
        };
        let find_argument = |number: usize| {
            let opener = self.find_call_opener(&segment, position)?;
            self.parse_argument(self.list_arguments(opener).get(number)?.clone())
        };
        let is_memalign = self.tokens[segment.clone()].iter().any(|token| token.text == "posix_memalign");
        let find_other = || find_assigned().or_else(|| self.find_unassigned_target(&segment, position, escape));
        match escape {
            Escape::Parameter(number) => find_argument(number),
            Escape::Unknown if is_memalign => find_argument(0),
            Escape::Unknown => find_receiver(false).or_else(find_other),
            Escape::Receiver => find_receiver(true).or_else(find_other),
            Escape::Result => find_other(),
        }
    }

    fn get_text(&self, index: usize) -> &'a str {
        self.tokens.get(index).map_or("", |token| token.text)
    }

    /// Without a column, the line must hold one statement.
    fn find_call_token(&self) -> Option<usize> {
        let on_line = || (0..self.tokens.len()).filter(|&index| self.tokens[index].line == self.line);
        match self.column {
            Some(column) => on_line().rfind(|&index| self.tokens[index].column <= column),
            None if on_line().filter(|&index| matches!(self.get_text(index), ";" | "=")).count() > 2 => None,
            None => on_line().rfind(|&index| self.get_text(index) == ")"),
        }
    }

    fn find_closer(&self, opener: usize) -> Option<usize> {
        let mut depth = 0;
        (opener..self.tokens.len()).find(|&index| {
            depth += get_nesting(self.get_text(index));
            depth == 0
        })
    }

    fn find_opener(&self, closer: usize) -> Option<usize> {
        let mut depth = 0;
        (0..=closer).rfind(|&index| {
            depth += get_nesting(self.get_text(index));
            depth == 0
        })
    }

    /// The declarator or expression around `position`, and the innermost `=` that has it on its right.
    fn find_segment(&self, position: usize) -> (Range<usize>, Option<usize>) {
        let mut assignment = None;
        let mut comma = None;
        let mut outermost = position;
        let mut index = if self.get_text(position) == ";" { position } else { position + 1 };
        while let Some(previous) = index.checked_sub(1) {
            index = previous;
            match self.get_text(index) {
                ";" | "{" | "}" if index < position && !self.is_in_brackets(index) => {
                    index += 1;
                    break;
                }
                ")" | "]" if index < position => index = self.find_opener(index).unwrap_or(0),
                "(" | "[" => {
                    comma = None;
                    outermost = index;
                }
                "," => comma = comma.or(Some(index + 1)),
                "=" if comma.is_none() => assignment = assignment.or(Some(index)),
                _ => {}
            }
        }
        let mut end = outermost;
        while !matches!(self.get_text(end), "," | ";" | "{" | "}" | "") {
            end = if get_nesting(self.get_text(end)) > 0 { self.find_closer(end).unwrap_or(end) } else { end } + 1;
        }
        (comma.unwrap_or(index).min(end)..end, assignment)
    }

    /// Whether `index` is the semicolon of Rust's `[value; count]`.
    fn is_in_brackets(&self, index: usize) -> bool {
        let mut depth = 0;
        let find_enclosing = |&other: &usize| {
            depth += get_nesting(self.get_text(other));
            depth > 0
        };
        self.get_text(index) == ";"
            && (0..index).rfind(find_enclosing).is_some_and(|opener| self.get_text(opener) == "[")
    }

    /// The left side of the `=` at `assignment`.
    fn parse_assigned(&self, start: usize, assignment: usize) -> Option<Path> {
        let build_path = |index: usize| Path { root: self.get_text(index).into(), steps: Vec::new() };
        let texts: Vec<_> = (start..assignment).map(|index| self.get_text(index)).collect();
        match texts[..] {
            ["let", "mut", _] | ["let", "mut", _, ":", ..] => return Some(build_path(start + 2)),
            ["let", _] | ["let", _, ":", ..] => return Some(build_path(start + 1)),
            ["let", ..] => return None,
            _ => {}
        }
        // A pointer to an array, as in `double (*grid)[n]`.
        if let Some(index) = texts.windows(3).position(|window| matches!(window, [_, ")", "["])) {
            return (index > 2 && self.tokens[start + index].is_identifier()).then(|| build_path(start + index));
        }
        let (mut path, first) = self.parse_path_before(assignment)?;
        let is_dereference = first > start
            && self.get_text(first - 1) == "*"
            && (first - 1 == start && self.get_text(start.wrapping_sub(1)) != ","
                || matches!(self.get_text(first.wrapping_sub(2)), "(" | ")" | "else"));
        path.steps.extend((is_dereference && self.language == Language::C).then_some(Step::Index));
        Some(path)
    }

    /// The path that ends before `end`, and the index of its first token.
    fn parse_path_before(&self, mut end: usize) -> Option<(Path, usize)> {
        let is_fortran = self.language == Language::Fortran;
        let mut steps = Vec::new();
        loop {
            end = end.checked_sub(1)?;
            let token = self.tokens.get(end)?;
            if token.text == if is_fortran { ")" } else { "]" } {
                end = self.find_opener(end)?;
                steps.push(Step::Index);
                continue;
            }
            token.is_identifier().then_some(())?;
            let name = if is_fortran { token.text.to_lowercase().into() } else { token.text.into() };
            match self.get_text(end.wrapping_sub(1)) {
                separator @ ("." | "->" | "%") if is_fortran == (separator == "%") => {
                    steps.push(Step::Member { name, is_arrow: separator == "->" });
                    end -= 1;
                }
                _ => {
                    steps.reverse();
                    return Some((Path { root: name, steps }, end));
                }
            }
        }
    }

    fn find_unassigned_target(&self, segment: &Range<usize>, position: usize, escape: Escape) -> Option<Target> {
        if (segment.start..=position).any(|index| self.get_text(index) == "return") {
            return Some(Target::Result(None));
        }
        if self.language == Language::Rust {
            return match self.get_text(segment.start + 1) {
                ":" => Some(Target::Result(Some(Step::new_member(self.get_text(segment.start))))),
                _ => (self.get_text(segment.end) == "}").then_some(Target::Result(None)),
            };
        }
        // The last group is the arguments, also after a constructor's own parameters.
        let last = segment.end.checked_sub(1)?;
        let name = if self.get_text(last) == ")" { self.find_opener(last)?.checked_sub(1)? } else { last };
        let is_initializer = escape != Escape::Result && self.tokens[name].is_identifier();
        is_initializer.then(|| Target::Initialized(self.get_text(name).to_owned()))
    }

    /// The opening parenthesis of the call at `position`. Compilers point at its name or at either parenthesis.
    fn find_call_opener(&self, segment: &Range<usize>, position: usize) -> Option<usize> {
        match self.get_text(position) {
            ")" => self.find_opener(position),
            _ => (position..segment.end).find(|&index| self.get_text(index) == "("),
        }
    }

    fn list_arguments(&self, opener: usize) -> Vec<Range<usize>> {
        let mut arguments = Vec::new();
        let mut start = opener + 1;
        let mut depth = 0;
        for index in opener..self.tokens.len() {
            depth += get_nesting(self.get_text(index));
            if depth == 0 || depth == 1 && self.get_text(index) == "," {
                arguments.push(start..index);
                start = index + 1;
            }
            if depth == 0 {
                break;
            }
        }
        arguments
    }

    /// A path, after any cast and address operator.
    fn parse_argument(&self, argument: Range<usize>) -> Option<Target> {
        let is_wrapped = self.language != Language::Fortran && self.get_text(argument.end.checked_sub(1)?) == ")";
        let (path, start) = self.parse_path_before(argument.end - usize::from(is_wrapped))?;
        let prefix: Vec<_> = (argument.start..start).map(|index| self.get_text(index)).collect();
        match prefix[..] {
            [.., "&"] | [.., "&", "mut"] => Some(Target::Path(path, true)),
            [] | ["(", .., ")"] if !is_wrapped => Some(Target::Path(path, false)),
            _ => None,
        }
    }

    /// gfortran attributes a statement's code to any of its lines, with no useful column.
    fn find_fortran_target(&self, escape: Escape) -> Option<Target> {
        let is_boundary = |index: usize| {
            self.tokens.get(index + 1).is_none_or(|next| next.line > self.tokens[index].line && next.text != "&")
                && self.get_text(index) != "&"
        };
        let position = self.tokens.iter().position(|token| token.line == self.line)?;
        let start = (0..position).rfind(|&index| is_boundary(index)).map_or(0, |index| index + 1);
        let last = (position..self.tokens.len()).find(|&index| is_boundary(index))?;
        let tokens = self.tokens[start..=last].iter().filter(|token| token.text != "&").copied().collect();
        let joined = Self { tokens, ..*self };
        let find_keywords = |keyword: &'static str| {
            let joined = &joined;
            (0..joined.tokens.len()).filter(move |&index| joined.get_text(index).eq_ignore_ascii_case(keyword))
        };
        if let Escape::Parameter(number) = escape {
            let mut calls = find_keywords("call");
            return joined.find_fortran_argument(calls.next().filter(|_| calls.next().is_none())?, number);
        }
        let lists = find_keywords("allocate").filter(|index| joined.get_text(index + 1) == "(");
        let parse_item = |item: Range<usize>| {
            let (mut path, start) = joined.parse_path_before(item.end)?;
            path.steps.pop_if(|step| *step == Step::Index);
            (start == item.start || joined.get_text(start - 1) == "::").then_some(path)
        };
        let paths: Vec<_> = lists.flat_map(|index| joined.list_arguments(index + 1)).filter_map(parse_item).collect();
        (escape == Escape::Unknown && !paths.is_empty()).then_some(Target::List(paths))
    }

    /// The object of a type-bound procedure is its first argument.
    fn find_fortran_argument(&self, call: usize, number: usize) -> Option<Target> {
        let end = (call..self.tokens.len()).find(|&index| self.get_text(index) == ";").unwrap_or(self.tokens.len());
        let opener = if self.get_text(end - 1) == ")" { self.find_opener(end - 1)? } else { end };
        let is_bound = self.get_text(opener.checked_sub(2)?) == "%";
        match number.checked_sub(is_bound.into()) {
            None => Some(Target::Path(self.parse_path_before(opener - 2)?.0, false)),
            Some(number) => self.parse_argument(self.list_arguments(opener).get(number)?.clone()),
        }
    }
}

fn get_nesting(text: &str) -> i32 {
    i32::from(matches!(text, "(" | "[" | "{")) - i32::from(matches!(text, ")" | "]" | "}"))
}

/// Whether the function that continues in `lines` returns the variable `name`.
pub fn is_returned(lines: &[&str], name: &str, language: Language) -> bool {
    let length = lines.iter().position(|text| text.starts_with('}')).map_or(lines.len(), |end| end + 1);
    let tokens = split_tokens(&lines[..length], 1, language);
    tokens.split_inclusive(|token| matches!(token.text, ";" | "{" | "}")).any(|statement| {
        let texts: Vec<_> = statement.iter().map(|token| token.text).collect();
        match texts[..] {
            [.., "return", last, ";"] | ["return", "(", .., ")", last, ";"] | ["return", _, "(", last, ")", ";"] => {
                last == name
            }
            [last, "}"] => language == Language::Rust && last == name,
            _ => false,
        }
    })
}

#[cfg(test)]
mod tests;
