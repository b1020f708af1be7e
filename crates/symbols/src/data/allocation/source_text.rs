//! Caches what the source text says about each call, as many allocation stacks share their outer calls.

use std::ops::Range;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use stridescope_profile::Name;

use crate::data::statement::{Escape, MAX_FUNCTION_LINES, MAX_STATEMENT_LINES, Statement, Target, is_returned};
use crate::sources::detect_language;

const MAX_CACHED_FILES: usize = 64;

/// A file, a line and a column.
pub type CallPosition = (Name, u32, Option<u32>);

struct SourceFile {
    text: String,
    line_starts: Vec<u32>,
}

#[derive(Default)]
pub struct SourceText {
    files: FxHashMap<Name, Option<SourceFile>>,
    targets: FxHashMap<(CallPosition, Escape), Option<Rc<Target>>>,
    returns: FxHashMap<(CallPosition, Rc<str>), bool>,
    /// For each statement of several allocations in one function: its calls, in the order in which they first ran.
    calls: FxHashMap<(CallPosition, usize), Vec<u64>>,
    /// How many statements have been parsed.
    pub statement_count: u64,
}

impl SourceFile {
    fn new(text: String) -> Self {
        let line_starts = std::iter::once(0).chain(text.match_indices('\n').map(|(index, _)| index as u32 + 1));
        Self { line_starts: line_starts.collect(), text }
    }

    /// `numbers` count from 1.
    fn list_lines(&self, numbers: Range<u32>) -> Vec<&str> {
        let start = self.line_starts.get(numbers.start as usize - 1).map_or(self.text.len(), |&start| start as usize);
        self.text[start..].lines().take(numbers.len()).collect()
    }
}

impl SourceText {
    /// Makes `file` available to the other methods. Returns whether it has a text.
    pub fn load_file(&mut self, file: &Name, read_file: impl FnOnce() -> Option<String>) -> bool {
        if self.files.len() >= MAX_CACHED_FILES && !self.files.contains_key(file) {
            self.files.clear();
        }
        self.files.entry(file.clone()).or_insert_with(|| read_file().map(SourceFile::new)).is_some()
    }

    pub fn find_target(&mut self, position: &CallPosition, escape: Escape) -> Option<Rc<Target>> {
        let &(ref file, line, column) = position;
        let source = self.files.get(file)?.as_ref()?;
        let parse_statement = || {
            self.statement_count += 1;
            let first_line = line.saturating_sub(MAX_STATEMENT_LINES).max(1);
            let lines = source.list_lines(first_line..line.saturating_add(MAX_STATEMENT_LINES));
            Statement::new(&lines, first_line, (line, column), detect_language(file)).find_target(escape).map(Rc::new)
        };
        self.targets.entry((position.clone(), escape)).or_insert_with(parse_statement).clone()
    }

    /// Whether the function goes on to return the variable `name`.
    pub fn is_returned(&mut self, position: &CallPosition, name: &Rc<str>) -> bool {
        let &(ref file, line, _) = position;
        let Some(Some(source)) = self.files.get(file) else { return false };
        let search_function = || {
            self.statement_count += 1;
            let lines = source.list_lines(line.max(1)..line.saturating_add(MAX_FUNCTION_LINES));
            is_returned(&lines, name, detect_language(file))
        };
        *self.returns.entry((position.clone(), name.clone())).or_insert_with(search_function)
    }

    /// How many other calls of the statement at `position` ran before that at `pc`. `copy` tells apart inlined copies.
    pub fn count_earlier_calls(&mut self, position: &CallPosition, copy: usize, pc: u64) -> usize {
        let calls = self.calls.entry(((position.0.clone(), position.1, None), copy)).or_default();
        calls.iter().position(|&known| known == pc).unwrap_or_else(|| {
            calls.push(pc);
            calls.len() - 1
        })
    }
}
