//! Groups the copies of each source loop, and finds the instructions and edges that count its iterations and entries.
//!
//! A copy is a machine loop, or a block in which the compiler has peeled or unrolled a few iterations.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;
use stridescope_symbols::{SiteId, Symbolizer};

use super::amounts::{Anchor, Units, WorkKind, compute_gcd, sum_amounts};
use super::function::Function;
use super::statements::{Statement, Statements};
use super::trips::ExitTest;
use super::unrolling::Body;

/// What running an instruction or taking an edge adds to one source loop.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Increment {
    /// An index into [`Copies::groups`].
    pub group: usize,
    pub iterations: i32,
    pub entries: i32,
}

/// The machine loops of one statement.
pub struct Group {
    pub statement: Statement,
    pub parent: Option<usize>,
    pub has_known_iterations: bool,
    members: Vec<usize>,
}

pub struct Copies {
    pub groups: Vec<Group>,
    /// For each instruction, its group and the vector width of its copy, if it is in a machine loop of that group.
    pub owners: Vec<Option<(usize, Option<u32>)>>,
    /// By the index of the instruction.
    pub at_instructions: Vec<(usize, Increment)>,
    /// By the index of a block's last instruction, and the address of the successor.
    pub at_edges: Vec<((usize, u64), Increment)>,
    /// For each machine loop that does most iterations of an entry: its group, and its test.
    pub exit_tests: Vec<Option<(usize, ExitTest)>>,
}

struct Builder<'a> {
    function: &'a Function,
    statements: &'a Statements,
    symbolizer: &'a Symbolizer,
    /// For each machine loop.
    group_indices: Vec<usize>,
    factors: Vec<u32>,
    /// For each machine loop, how many iterations of its parent unroll-and-jam has fused in it.
    jam_factors: Vec<u32>,
    copies: Copies,
}

impl Copies {
    pub fn new(function: &Function, statements: &Statements, symbolizer: &Symbolizer) -> Self {
        let loop_count = function.nest.loops.len();
        let mut groups = Vec::<Group>::new();
        let mut by_statement = FxHashMap::default();
        let mut group_indices = vec![0; loop_count];
        for (index, statement) in statements.by_loop.iter().enumerate().rev() {
            let group = *by_statement.entry(statement).or_insert(groups.len());
            if group == groups.len() {
                let parent = function.nest.loops[index].parent.map(|parent| group_indices[parent]);
                groups.push(Group {
                    statement: statement.clone(),
                    parent,
                    has_known_iterations: true,
                    members: Vec::new(),
                });
            }
            groups[group].members.push(index);
            group_indices[index] = group;
        }
        let copies = Self {
            groups,
            owners: vec![None; function.work.len()],
            at_instructions: Vec::new(),
            at_edges: Vec::new(),
            exit_tests: Vec::new(),
        };
        let mut builder = Builder {
            function,
            statements,
            symbolizer,
            group_indices,
            factors: vec![1; loop_count],
            jam_factors: vec![1; loop_count],
            copies,
        };
        let outside_blocks = builder.assign_owners();
        let bodies: Vec<_> = (0..loop_count).map(|index| builder.build_body(index)).collect();
        let straight_copies: Vec<_> = outside_blocks
            .iter()
            .enumerate()
            .map(|(group, blocks)| builder.infer_factors(group, blocks, &bodies))
            .collect();
        (0..loop_count).for_each(|index| builder.detect_jam(index, &bodies));
        for (index, body) in bodies.iter().enumerate() {
            builder.count_iterations(index, body);
        }
        straight_copies.iter().enumerate().for_each(|(group, blocks)| builder.count_entries(group, blocks, &bodies));
        builder.copies.exit_tests = (0..loop_count).map(|index| builder.find_exit_test(index)).collect();
        builder.copies
    }
}

impl<'a> Builder<'a> {
    /// Returns for each group the blocks outside its machine loops that have some of its work.
    fn assign_owners(&mut self) -> Vec<BTreeSet<usize>> {
        let Function { graph, nest, sites, .. } = self.function;
        let get_key = |index: usize| {
            let site = self.symbolizer.get_site(sites[index]);
            // A line with a loop's statement may have the bodies of several.
            let is_shared =
                self.statements.positions[index].controlled.is_some() || !self.statements.positions[index].has_source;
            site.location
                .line
                .filter(|_| sites[index] != SiteId::UNKNOWN)
                .map(|_| (site.line, site.column.filter(|_| is_shared)))
        };
        let mut by_position = FxHashMap::default();
        for (index, &group) in self.group_indices.iter().enumerate() {
            for key in self.function.list_work(nest.list_own_blocks(index)).filter_map(get_key) {
                let owner = by_position.entry(key).or_insert(group);
                // A parent's number is smaller than its child's.
                *owner = group.max(*owner);
            }
        }
        let get_scope = |(group, found): (usize, &Group)| match found.statement {
            Statement::Scope(scope) => Some((scope, group)),
            _ => None,
        };
        let by_scope: FxHashMap<_, _> = self.copies.groups.iter().enumerate().filter_map(get_scope).collect();
        let mut outside_blocks = vec![BTreeSet::new(); self.copies.groups.len()];
        for (block, innermost) in nest.innermost.iter().enumerate() {
            let container = innermost.map(|index| self.group_indices[index]);
            let owners = &mut self.copies.owners;
            owners[graph.blocks[block].instructions.clone()].fill(container.map(|group| (group, None)));
            let mut previous = None;
            for index in self.function.list_work([block]) {
                let is_nested = |&group: &usize| {
                    let mut outer =
                        std::iter::successors(Some(group), |&inner| self.copies.groups[inner].parent).skip(1);
                    container.is_none_or(|container| outer.any(|outer| outer == container))
                };
                let position = self.statements.positions[index];
                let by_statement = || by_scope.get(&position.scope.filter(|_| position.controlled.is_none())?);
                let group = get_key(index).and_then(|key| by_position.get(&key)).or_else(by_statement).copied();
                // The outer loop of a multidimensional array statement has the remainder of the inner one.
                let is_remainder = |&group: &usize| {
                    let children = innermost.iter().flat_map(|&outer| &nest.loops[outer].children);
                    children.into_iter().any(|&child| self.group_indices[child] == group)
                };
                let group = group.filter(|group| is_nested(group) || is_remainder(group));
                if let Some(group) = group {
                    let start = previous.filter(|&(_, other)| other == group).map_or(index, |(start, _)| start);
                    owners[start..=index].fill(Some((group, None)));
                    outside_blocks[group].insert(block);
                }
                previous = group.map(|group| (index, group));
            }
        }
        outside_blocks
    }

    fn is_owner(&self, group: usize, instruction: usize) -> bool {
        self.copies.owners[instruction].is_some_and(|(owner, _)| owner == group)
    }

    fn build_body(&self, index: usize) -> Body<'a> {
        let group = self.group_indices[index];
        let is_own = |instruction: usize| match self.copies.groups[group].statement {
            Statement::Scope(scope) => {
                let position = self.statements.positions[instruction];
                position.scope == Some(scope) && !position.is_array_statement
            }
            _ => true,
        };
        Body::new(self.function, index, |instruction| self.is_owner(group, instruction) && is_own(instruction))
    }

    /// Returns the blocks among `outside_blocks` that do whole iterations.
    fn infer_factors(&mut self, group: usize, outside_blocks: &BTreeSet<usize>, bodies: &[Body]) -> Vec<usize> {
        let Self { function, symbolizer, .. } = *self;
        let sum_block = |block: usize| {
            sum_amounts(function.list_work([block]).filter(|&index| self.is_owner(group, index)), function, symbolizer)
        };
        let members = self.copies.groups[group].members.clone();
        let sum_body = |index: usize| sum_amounts(bodies[index].instructions.iter().copied(), function, symbolizer);
        let outside: Vec<_> = outside_blocks.iter().map(|&block| (block, sum_block(block))).collect();
        let leaves: Vec<_> =
            members.into_iter().filter(|&index| function.nest.loops[index].children.is_empty()).collect();
        let loop_amounts: Vec<_> = leaves.iter().map(|&index| sum_body(index)).collect();
        let units = Units::new(&loop_amounts, outside.iter().map(|(_, amounts)| amounts));
        let has_lines = !matches!(self.copies.groups[group].statement, Statement::Address(_));
        let mut anchors = Vec::new();
        for (&index, amounts) in leaves.iter().zip(&loop_amounts) {
            let body = &bodies[index];
            let factor = if has_lines {
                body.infer_factor(units.compute_ratio(amounts), symbolizer)
            } else {
                body.count_elements(symbolizer)
            };
            self.copies.groups[group].has_known_iterations &= factor.is_some();
            self.factors[index] = factor.unwrap_or(1);
            anchors.extend(Anchor::choose(amounts, self.factors[index]));
        }
        let mut straight_copies = Vec::new();
        for (block, amounts) in outside {
            let count = anchors.iter().map(|anchor| anchor.count_iterations(&amounts)).max().unwrap_or(0);
            if count > 0 {
                let increment = Increment { group, iterations: count as i32, entries: 0 };
                self.copies.at_instructions.push((function.graph.blocks[block].instructions.start, increment));
                straight_copies.push(block);
            }
        }
        straight_copies
    }

    /// Unroll-and-jam repeats the inner loop's arithmetic, and what the outer loop loads for it, but not its stores.
    fn detect_jam(&mut self, index: usize, bodies: &[Body]) {
        let Self { function, symbolizer, .. } = *self;
        let Some(parent) = function.nest.loops[index].parent else { return };
        let group = self.group_indices[index];
        let factor = self.factors[index];
        let amounts = sum_amounts(bodies[index].instructions.iter().copied(), function, symbolizer);
        let arithmetic = amounts.iter().filter(|(key, _)| matches!(key.kind, WorkKind::Arithmetic(_)));
        let lane_count = arithmetic.map(|(_, &amount)| amount).reduce(compute_gcd).unwrap_or(1);
        if lane_count.is_multiple_of(2 * factor)
            && group != self.group_indices[parent]
            && bodies[parent].has_counter_step(2, &bodies[index])
        {
            self.jam_factors[index] = 2;
            self.factors[parent] = 2;
        }
    }

    fn count_iterations(&mut self, index: usize, body: &Body) {
        let Function { graph, nest, .. } = self.function;
        let group = self.group_indices[index];
        let iterations = (self.factors[index] * self.jam_factors[index]) as i32;
        let mut add_at_block = |block: usize, iterations| {
            self.copies
                .at_instructions
                .push((graph.blocks[block].instructions.start, Increment { group, iterations, entries: 0 }))
        };
        // An unrolled loop may leave between two of its iterations.
        let sum_block = |block: usize| {
            let instructions =
                body.instructions.iter().copied().filter(|index| graph.blocks[block].instructions.contains(index));
            sum_amounts(instructions, self.function, self.symbolizer)
        };
        let amounts = sum_amounts(body.instructions.iter().copied(), self.function, self.symbolizer);
        let anchor = Anchor::choose(&amounts, iterations as u32).filter(|_| iterations > 1);
        let by_block: Vec<_> = anchor
            .iter()
            .flat_map(|anchor| {
                nest.list_own_blocks(index).map(|block| (block, anchor.count_iterations(&sum_block(block)) as i32))
            })
            .collect();
        if by_block.iter().map(|(_, count)| count).sum::<i32>() == iterations {
            by_block.into_iter().filter(|&(_, count)| count > 0).for_each(|(block, count)| add_at_block(block, count));
        } else {
            add_at_block(nest.loops[index].header, iterations);
            for (block, exit) in self.list_top_exits(index) {
                let edge = (graph.get_last_index(block), graph.get_first_address(exit));
                self.copies.at_edges.push((edge, Increment { group, iterations: -iterations, entries: 0 }));
            }
        }
        let width = body.find_vector_width();
        for instruction in nest.list_own_blocks(index).flat_map(|block| graph.blocks[block].instructions.clone()) {
            if self.is_owner(group, instruction) {
                self.copies.owners[instruction] = Some((group, width));
            }
        }
    }

    fn find_exit_test(&self, index: usize) -> Option<(usize, ExitTest)> {
        let group = self.group_indices[index];
        let is_nested = |member: usize| {
            self.function.nest.loops[member].parent.is_some_and(|parent| self.group_indices[parent] == group)
        };
        let mut members = self.copies.groups[group].members.iter();
        members.all(|&member| self.factors[member] <= self.factors[index] && !is_nested(member)).then_some(())?;
        Some((group, ExitTest::find(index, self.factors[index], self.function)?))
    }

    /// Whether machine loop `index` is the version of its statement for a body that does nothing.
    fn is_empty_version(&self, index: usize) -> bool {
        let has_work = |&index: &usize| {
            self.function.list_work(self.function.nest.loops[index].blocks.iter().copied()).next().is_some()
        };
        !has_work(&index) && self.copies.groups[self.group_indices[index]].members.iter().any(has_work)
    }

    /// The exits of a condition that is tested before the body, which runs once more than the body does.
    fn list_top_exits(&self, index: usize) -> Vec<(usize, usize)> {
        let Function { graph, nest, work, sites } = self.function;
        let machine_loop = &nest.loops[index];
        let is_control = |instruction: usize| match &self.statements.by_loop[index] {
            Statement::Scope(scope) => {
                let controlled = self.statements.positions[instruction].controlled;
                controlled.is_some()
                    && self.statements.scopes.contains(*scope, controlled)
                    && (controlled == Some(*scope)
                        || self.statements.scopes.nodes[controlled.unwrap_or(0)].depth_on_line > 0)
            }
            Statement::Line { path, .. } => path.last() == Some(&self.symbolizer.get_site(sites[instruction]).location),
            Statement::Address(_) => !work[instruction].has_store,
        };
        let has_effect = |block: usize| {
            graph.blocks[block].instructions.clone().any(|index| work[index].has_store || !work[index].is_empty())
        };
        let is_empty = self.is_empty_version(index);
        let mut reached = BTreeSet::from([machine_loop.header]);
        let mut exits = Vec::new();
        while let Some(block) = reached.pop_first() {
            let successors = &graph.blocks[block].successors;
            if nest.innermost[block] != Some(index) || !self.function.list_work([block]).all(is_control) {
                continue;
            }
            let inside = successors.iter().copied().filter(|&other| other > block && machine_loop.contains(other));
            let precedes_body =
                inside.clone().any(|next| has_effect(next) || graph.blocks[next].successors != [machine_loop.header]);
            if precedes_body && is_control(graph.get_last_index(block)) || is_empty && inside.clone().next().is_some() {
                exits.extend(
                    successors.iter().filter(|&&other| !machine_loop.contains(other)).map(|&exit| (block, exit)),
                );
            }
            reached.extend(inside);
        }
        exits
    }

    /// An entry is an edge into the copies that share a containing machine loop, or into a path between them.
    fn count_entries(&mut self, group: usize, straight_copies: &[usize], bodies: &[Body]) {
        let Function { graph, nest, .. } = self.function;
        let mut by_container = BTreeMap::<Option<usize>, (Vec<usize>, BTreeSet<usize>)>::new();
        // Jump threading can spread the copies over nested machine loops of the enclosing statement.
        let widen_container = |container: Option<usize>| {
            let outer_group = container.map(|index| self.group_indices[index]).filter(|&outer| outer != group);
            nest.list_ancestors(container)
                .take_while(|&index| Some(self.group_indices[index]) == outer_group)
                .last()
                .or(container)
        };
        for &index in &self.copies.groups[group].members {
            let (members, blocks) = by_container.entry(widen_container(nest.loops[index].parent)).or_default();
            members.push(index);
            blocks.extend(&nest.loops[index].blocks);
        }
        straight_copies.iter().for_each(|&block| {
            _ = by_container.entry(widen_container(nest.innermost[block])).or_default().1.insert(block)
        });
        for (container, (mut members, blocks)) in by_container {
            // The parts of an outer loop that was unrolled completely follow each other, and each is an entry.
            let get_shape = |&index: &usize| (self.factors[index], bodies[index].find_vector_width());
            let largest = members.iter().map(get_shape).max();
            members.retain(|index| Some(get_shape(index)) == largest && !self.is_empty_version(*index));
            let get_blocks = |index: usize| BTreeSet::from_iter(nest.loops[index].blocks.iter().copied());
            let headers: BTreeSet<_> = members.iter().map(|&index| nest.loops[index].header).collect();
            let is_sequence = members.iter().any(|&index| {
                let reached = graph.list_reachable(&get_blocks(index), headers.last().copied().unwrap_or(0));
                reached.intersection(&headers).count() > 1
            });
            let regions = if is_sequence {
                members.iter().map(|&index| get_blocks(index)).collect()
            } else {
                vec![graph.close_paths(blocks)]
            };
            // Within a loop of the same statement, the iteration that the outer header counted is the first one here.
            let increment = match container.filter(|&outer| self.group_indices[outer] == group) {
                Some(_) => Increment { group, iterations: -1, entries: 0 },
                None => Increment {
                    group,
                    iterations: 0,
                    entries: members.first().map_or(1, |&index| self.jam_factors[index] as i32),
                },
            };
            // An edge into the middle of an irreducible loop passes no header, so it leaves nothing to subtract.
            let skips_header = |&block: &usize| {
                let mut members =
                    nest.list_ancestors(nest.innermost[block]).take_while(|&index| Some(index) != container);
                increment.iterations < 0 && members.any(|index| nest.loops[index].header != block)
            };
            for region in &regions {
                for &block in region.iter().filter(|block| !skips_header(block)) {
                    let predecessors = &graph.blocks[block].predecessors;
                    if predecessors.is_empty() || container.is_some_and(|outer| nest.loops[outer].header == block) {
                        self.copies.at_instructions.push((graph.blocks[block].instructions.start, increment));
                        continue;
                    }
                    for &source in predecessors.iter().filter(|source| !region.contains(source)) {
                        self.copies
                            .at_edges
                            .push(((graph.get_last_index(source), graph.get_first_address(block)), increment));
                    }
                }
            }
        }
    }
}
