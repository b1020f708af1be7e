//! Finds the source statement that each machine loop implements.
//!
//! A loop's branches usually have the line of its statement. In OpenMP and Fortran they often have no line of their
//! own, and so that of the instruction before them. The extents of the source's loops resolve that.

use iced_x86::FlowControl;
use rustc_hash::FxHashMap;
use stridescope_symbols::Symbolizer;

use super::function::Function;
use super::scopes::{InlinePath, Position, Scopes, SourceCache, get_inline_path};

/// The fraction of a loop's work that must lie in its statement: if a branch names the statement, and if none does.
const MIN_NAMED_FRACTION: f64 = 0.5;
const MIN_CONTAINED_FRACTION: f64 = 0.9;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Statement {
    /// An index into [`Scopes::nodes`].
    Scope(usize),
    /// An array statement, an inlined library algorithm, a macro, or any loop whose source file cannot be read.
    Line { path: InlinePath, depth_on_line: u32 },
    /// Code without lines.
    Address(u64),
}

pub struct Statements {
    pub scopes: Scopes,
    /// For each instruction.
    pub positions: Vec<Position>,
    /// For each machine loop.
    pub by_loop: Vec<Statement>,
}

#[derive(Clone, Copy)]
struct Candidate {
    scope: usize,
    is_named_by_branch: bool,
}

impl Statements {
    pub fn new(function: &Function, sources: &mut SourceCache, symbolizer: &Symbolizer) -> Self {
        let mut scopes = Scopes::default();
        let positions = function.sites.iter().map(|&site| scopes.locate_site(site, sources, symbolizer)).collect();
        let mut statements = Self { scopes, positions, by_loop: Vec::new() };
        let mut candidates: Vec<_> =
            (0..function.nest.loops.len()).map(|index| statements.find_candidate(index, function)).collect();
        (0..candidates.len()).for_each(|index| statements.enclose_children(index, &mut candidates, function));
        let mut columns = Vec::new();
        for (index, candidate) in candidates.iter().enumerate() {
            let (statement, column) = match candidate {
                Some(candidate) => (Statement::Scope(candidate.scope), None),
                None => statements.find_line(index, function, symbolizer),
            };
            statements.by_loop.push(statement);
            columns.push(column);
        }
        // Without the source, only columns tell the loops of one line apart.
        for (index, machine_loop) in function.nest.loops.iter().enumerate().rev() {
            let Some(parent) = machine_loop.parent else { continue };
            let is_distinct = columns[index].zip(columns[parent]).is_some_and(|(own, outer)| own > outer);
            if let Ok([Statement::Line { path, depth_on_line }, Statement::Line { path: outer, depth_on_line: depth }]) =
                statements.by_loop.get_disjoint_mut([index, parent])
                && path == outer
            {
                *depth_on_line = *depth + u32::from(is_distinct);
            }
        }
        statements
    }

    fn find_candidate(&self, index: usize, function: &Function) -> Option<Candidate> {
        let Function { graph, nest, .. } = function;
        let locate_work = |blocks: Vec<usize>| -> Vec<_> {
            let positions = function.list_work(blocks).map(|instruction| self.positions[instruction]);
            positions.filter(|position| position.has_source).collect()
        };
        let work = locate_work(nest.loops[index].blocks.clone());
        let mut counts = FxHashMap::<usize, usize>::default();
        for scope in work.iter().flat_map(|position| self.scopes.list_ancestors(position.scope)) {
            *counts.entry(scope).or_default() += 1;
        }
        let has_fraction =
            |scope, fraction: f64| counts.get(&scope).copied().unwrap_or(0) as f64 >= fraction * work.len() as f64;
        // An exit may be the guard of an inner loop, and so may a further back edge. A parent has the smaller number.
        let get_named = |block: usize| {
            let scope = self.positions[graph.get_last_index(block)].controlled?;
            let is_exit_only = !graph.blocks[block].successors.contains(&nest.loops[index].header);
            has_fraction(scope, MIN_NAMED_FRACTION).then_some((is_exit_only, scope))
        };
        if let Some((_, scope)) = list_branch_blocks(index, function).filter_map(get_named).min() {
            return Some(Candidate { scope, is_named_by_branch: true });
        }
        if !work.is_empty()
            && work.iter().all(|position| position.is_array_statement)
            && nest.loops[index].children.is_empty()
        {
            return None;
        }
        let innermost = counts.keys().copied().filter(|&scope| has_fraction(scope, MIN_CONTAINED_FRACTION)).max()?;
        let is_outermost = nest.loops[index].parent.is_none();
        let worksharing =
            self.scopes.list_ancestors(Some(innermost)).find(|&scope| self.scopes.nodes[scope].is_worksharing);
        let is_expected = worksharing.is_some() || work.iter().any(|position| position.is_fortran) || !is_outermost;
        is_expected.then_some(Candidate {
            scope: worksharing.filter(|_| is_outermost).unwrap_or(innermost),
            is_named_by_branch: false,
        })
    }

    /// Moves the candidate of loop `index` outwards until it contains those of its children.
    fn enclose_children(&self, index: usize, candidates: &mut [Option<Candidate>], function: &Function) {
        let Some(mut own) = candidates[index] else { return };
        let machine_loop = &function.nest.loops[index];
        let is_taken = |scope, candidates: &[Option<Candidate>]| {
            let mut outer = function.nest.list_ancestors(machine_loop.parent).filter_map(|outer| candidates[outer]);
            outer.any(|outer| outer.scope == scope && outer.is_named_by_branch)
        };
        for inner in machine_loop.children.iter().filter_map(|&child| candidates[child]) {
            let common = self
                .scopes
                .list_ancestors(Some(own.scope))
                .find(|&scope| self.scopes.contains(scope, Some(inner.scope)));
            own.scope = common.unwrap_or(own.scope);
            let node = &self.scopes.nodes[own.scope];
            // The outer loop of a dynamic schedule, or of a loop that jump threading has split, is the same statement.
            if own.scope == inner.scope && !node.is_worksharing {
                own.scope = node.parent.filter(|&parent| !is_taken(parent, candidates)).unwrap_or(own.scope);
            }
        }
        candidates[index] = Some(own);
        for &child in &machine_loop.children {
            let is_chunk_loop =
                self.scopes.nodes[own.scope].is_worksharing && self.has_runtime_call(index, own.scope, function);
            candidates[child].take_if(|inner| inner.scope == own.scope && !inner.is_named_by_branch && !is_chunk_loop);
        }
    }

    /// Whether loop `index` asks the OpenMP runtime for the next chunk of `scope`.
    fn has_runtime_call(&self, index: usize, scope: usize, function: &Function) -> bool {
        let mut calls =
            function.list_work(function.nest.list_own_blocks(index)).filter(|&call| function.work[call].is_call);
        calls.any(|call| self.positions[call].controlled.is_none_or(|controlled| controlled == scope))
    }

    /// The first line that controls loop `index`, in the innermost inlined function that has most of its work.
    fn find_line(&self, index: usize, function: &Function, symbolizer: &Symbolizer) -> (Statement, Option<u32>) {
        let Function { graph, nest, sites, .. } = function;
        let get_path = |instruction: usize| (get_inline_path(sites[instruction], symbolizer), instruction);
        let has_line = |(path, _): &(InlinePath, usize)| !path.is_empty();
        let work: Vec<_> =
            function.list_work(nest.loops[index].blocks.iter().copied()).map(get_path).filter(has_line).collect();
        let branches = list_branch_blocks(index, function).map(|block| graph.get_last_index(block));
        let mut branches: Vec<_> = branches.map(get_path).filter(has_line).collect();
        if branches.is_empty() {
            // The loop is a library's, with the user's function inlined into it.
            branches.extend(work.iter().map(|(path, instruction)| (path[..1].to_vec(), *instruction)).min());
        }
        let truncate_path = |(mut path, instruction): (InlinePath, usize)| {
            let full_length = path.len();
            let is_shared = |calls: &[_]| {
                let count =
                    work.iter().filter(|(other, _)| other.len() > calls.len() && other.starts_with(calls)).count();
                count as f64 >= MIN_CONTAINED_FRACTION * work.len() as f64
            };
            while path.len() > 1 && !is_shared(&path[..path.len() - 1]) {
                path.pop();
            }
            let has_column = path.len() == full_length && !self.positions[instruction].has_source;
            (path, symbolizer.get_site(sites[instruction]).column.filter(|_| has_column))
        };
        match branches.into_iter().map(truncate_path).min_by_key(|(path, _)| (path.len(), path[path.len() - 1].line)) {
            Some((path, column)) => (Statement::Line { path, depth_on_line: 0 }, column),
            None => (Statement::Address(graph.get_first_address(nest.loops[index].header)), None),
        }
    }
}

/// The control blocks of loop `index` that end with a branch. One that falls through may end with any line's code.
fn list_branch_blocks(index: usize, Function { graph, nest, .. }: &Function) -> impl Iterator<Item = usize> {
    let has_branch = |&block: &usize| {
        matches!(
            graph.instructions[graph.get_last_index(block)].flow_control(),
            FlowControl::ConditionalBranch | FlowControl::UnconditionalBranch
        )
    };
    nest.list_control_blocks(index, graph).into_iter().filter(has_branch)
}
