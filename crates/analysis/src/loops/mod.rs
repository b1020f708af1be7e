//! The source loops of a run's code. A function is analysed when a sample or a burst first reaches it.
//!
//! | Step | Module |
//! |---|---|
//! | Control flow | `graph` |
//! | Machine loops | `nest` |
//! | Their statements | `scopes`, `statements` |
//! | Source iterations for each machine iteration | `work`, `amounts`, `unrolling` |
//! | The instructions and edges that count iterations and entries | `copies` |
//! | Trip counts from registers | `trips` |

mod amounts;
mod copies;
mod function;
mod graph;
mod nest;
mod scopes;
mod statements;
mod time;
mod trips;
mod unrolling;
mod work;

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use stridescope_profile::{Location, Loop, LoopAttributes};
use stridescope_protocol::message::Snapshot;
use stridescope_symbols::{FileAddress, ModuleId, Role, SiteId, Symbolizer};
use stridescope_x86::frame_rule::read_function_range;

use self::copies::Copies;
pub use self::copies::Increment;
use self::function::Function;
use self::graph::FlowGraph;
use self::nest::Nest;
use self::scopes::{SourceCache, is_outlined_function};
use self::statements::{Statement, Statements};
pub use self::time::{LoopTimes, StackTime};
use self::trips::ExitTest;
pub use self::trips::TripCount;

/// A longer function has no loops.
const MAX_FUNCTION_BYTES: u64 = 4 << 20;

/// A source loop, in one enclosing loop of its function. The default is no loop.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct LoopId(u32);

impl LoopId {
    pub const NONE: Self = Self(0);

    pub fn or(self, other: Self) -> Self {
        if self == Self::NONE { other } else { self }
    }
}

pub struct LoopNode {
    pub source_loop: Loop,
    pub parent: LoopId,
    /// Whether it is in library code, so that it belongs to the user's call if there is one.
    pub is_library: bool,
    /// Whether the threads of a team share its iterations, and enter it together.
    pub is_worksharing: bool,
    pub has_known_iterations: bool,
    pub has_known_entries: bool,
}

/// The loops of one function, by addresses in its module's file.
#[derive(Default)]
pub struct FunctionLoops {
    /// By the first address of each run of instructions: their loop, and the vector width of their machine loop.
    owners: Vec<(u64, LoopId, Option<u32>)>,
    /// By the address of an instruction and, for an edge, that of its successor.
    increments: Vec<(u64, Option<u64>, Increment)>,
    /// By [`Increment::group`].
    ids: Vec<LoopId>,
    /// The addresses of a machine loop, its group and its test.
    exit_tests: Vec<(Vec<Range<u64>>, usize, ExitTest)>,
}

#[derive(Default)]
pub struct LoopTable {
    /// By id, less 1.
    nodes: Vec<LoopNode>,
    /// By module and first address, with the end address.
    functions: BTreeMap<(u32, u64), (u64, Rc<FunctionLoops>)>,
    by_site: FxHashMap<SiteId, LoopId>,
    /// The loops of library functions, by the user's call and the function.
    library_calls: FxHashMap<(SiteId, Loop), LoopId>,
    sources: SourceCache,
}

impl FunctionLoops {
    pub fn find_owner(&self, pc: u64) -> (LoopId, Option<u32>) {
        let run = self.owners[..self.owners.partition_point(|owner| owner.0 <= pc)].last();
        run.map(|&(_, id, vector_width)| (id, vector_width)).unwrap_or_default()
    }

    /// For the loops around `pc`, where a thread had the state `snapshot`.
    pub fn read_trip_counts(&self, pc: u64, snapshot: &Snapshot) -> impl Iterator<Item = (LoopId, TripCount)> {
        let around = self.exit_tests.iter().filter(move |(ranges, ..)| ranges.iter().any(|range| range.contains(&pc)));
        around.filter_map(|(_, group, test)| Some((self.ids[*group], test.read_trip_count(snapshot)?)))
    }

    /// What the instruction at `pc` counts: always, or if the instruction after it is at the given address.
    pub fn list_increments(&self, pc: u64) -> impl Iterator<Item = (Option<u64>, LoopId, Increment)> {
        let from_pc = &self.increments[self.increments.partition_point(|increment| increment.0 < pc)..];
        let at_pc = from_pc.iter().take_while(move |increment| increment.0 == pc);
        at_pc.map(|&(_, successor, increment)| (successor, self.ids[increment.group], increment))
    }
}

impl LoopTable {
    pub fn get_node(&self, id: LoopId) -> Option<&LoopNode> {
        self.nodes.get(id.0.checked_sub(1)? as usize)
    }

    pub fn get_loop(&self, id: LoopId) -> Option<Loop> {
        self.get_node(id).map(|node| node.source_loop.clone())
    }

    /// `id` and the loops of its function that contain it, innermost first.
    pub fn list_ancestors(&self, id: LoopId) -> impl Iterator<Item = LoopId> {
        std::iter::successors(Some(id), |&id| Some(self.get_node(id)?.parent)).take_while(|&id| id != LoopId::NONE)
    }

    /// The innermost loop of its own function that contains `site`.
    pub fn find_site_loop(&mut self, site: SiteId, symbolizer: &mut Symbolizer) -> LoopId {
        if let Some(&id) = self.by_site.get(&site) {
            return id;
        }
        let address = symbolizer.get_site(site).module.zip(symbolizer.get_site(site).pc);
        let id =
            address.map(|(module, pc)| self.find_function(module, pc, symbolizer).find_owner(pc).0).unwrap_or_default();
        self.by_site.insert(site, id);
        id
    }

    /// The loop that code in loop `own` of its function belongs to. `caller` is the user's nearest call, and
    /// `enclosing` the innermost loop around any call. Waiting in a runtime belongs to none.
    pub fn attribute_code(
        &mut self,
        own: LoopId,
        site: SiteId,
        caller: SiteId,
        enclosing: LoopId,
        symbolizer: &Symbolizer,
    ) -> LoopId {
        let is_runtime =
            symbolizer.get_site(site).module.is_some_and(|module| symbolizer.get_module(module).runtime.is_some());
        match self.get_node(own) {
            _ if is_runtime => LoopId::NONE,
            Some(node) if node.is_library && caller != SiteId::UNKNOWN => {
                let location = symbolizer.get_site(caller).location.clone();
                let pc = symbolizer.get_site(caller).pc.filter(|_| location.line.is_none());
                let source_loop = Loop::new(LoopAttributes {
                    location,
                    depth_on_line: 0,
                    pc,
                    via: Some(symbolizer.get_library_function(site)),
                });
                let key = (caller, source_loop.clone());
                let node = LoopNode {
                    source_loop,
                    parent: LoopId::NONE,
                    is_library: false,
                    is_worksharing: false,
                    has_known_iterations: false,
                    has_known_entries: false,
                };
                *self.library_calls.entry(key).or_insert_with(|| add_node(&mut self.nodes, node))
            }
            _ => own.or(enclosing),
        }
    }

    pub fn find_function(&mut self, module: ModuleId, pc: u64, symbolizer: &mut Symbolizer) -> Rc<FunctionLoops> {
        if let Some((_, (_, loops))) =
            self.functions.range((module.0, 0)..=(module.0, pc)).next_back().filter(|(_, (end, _))| pc < *end)
        {
            return loops.clone();
        }
        let Some(range) = find_function_range(module, pc, symbolizer) else { return Rc::default() };
        let loops = Rc::new(self.analyze_function(module, range.clone(), symbolizer).unwrap_or_default());
        self.functions.insert((module.0, range.start), (range.end, loops.clone()));
        loops
    }

    fn analyze_function(
        &mut self,
        module: ModuleId,
        range: Range<u64>,
        symbolizer: &mut Symbolizer,
    ) -> Option<FunctionLoops> {
        let code = symbolizer.get_module(module);
        let symbols = code
            .symbols
            .as_ref()
            .ok()
            .filter(|_| code.runtime.is_none() && range.end - range.start <= MAX_FUNCTION_BYTES)?;
        let is_outlined = is_outlined_function(module, range.start, symbolizer);
        let graph = FlowGraph::new(symbols.decode_range(range.clone()), symbols);
        let nest = Nest::new(&graph);
        if nest.loops.is_empty() && !graph.instructions.iter().any(is_repeated) {
            return None;
        }
        let function = Function::new(graph, nest, module, symbolizer);
        let statements = Statements::new(&function, &mut self.sources, symbolizer);
        let copies = Copies::new(&function, &statements, symbolizer);

        let mut ids = Vec::new();
        for group in &copies.groups {
            let (location, depth_on_line) = match &group.statement {
                Statement::Scope(scope) => {
                    (statements.scopes.nodes[*scope].path.last()?, statements.scopes.nodes[*scope].depth_on_line)
                }
                Statement::Line { path, depth_on_line } => (path.last()?, *depth_on_line),
                Statement::Address(pc) => {
                    let node = build_unnamed_node(module, *pc, symbolizer);
                    let parent = group.parent.map(|parent| ids[parent]).unwrap_or_default();
                    ids.push(add_node(
                        &mut self.nodes,
                        LoopNode {
                            parent,
                            has_known_iterations: group.has_known_iterations,
                            has_known_entries: true,
                            ..node
                        },
                    ));
                    continue;
                }
            };
            let is_worksharing = match group.statement {
                Statement::Scope(scope) => statements.scopes.nodes[scope].is_worksharing,
                _ => {
                    is_outlined
                        && group.parent.is_none()
                        && !statements.positions.iter().any(|position| position.has_source)
                }
            };
            let node = LoopNode {
                source_loop: Loop::new(LoopAttributes {
                    location: location.clone(),
                    depth_on_line,
                    pc: None,
                    via: None,
                }),
                parent: group.parent.map(|parent| ids[parent]).unwrap_or_default(),
                is_library: false,
                is_worksharing,
                has_known_iterations: group.has_known_iterations,
                has_known_entries: true,
            };
            ids.push(add_node(&mut self.nodes, node));
        }

        let instructions = &function.graph.instructions;
        let mut owners = Vec::new();
        for (instruction, owner) in instructions.iter().zip(&copies.owners) {
            let (mut id, vector_width) =
                owner.map(|(group, vector_width)| (ids[group], vector_width)).unwrap_or_default();
            // A `rep` instruction is a loop of its own, such as the one in `memcpy`.
            if id == LoopId::NONE && is_repeated(instruction) {
                id = add_node(&mut self.nodes, build_unnamed_node(module, instruction.ip(), symbolizer));
            }
            owners.push((instruction.ip(), id, vector_width));
        }
        owners.dedup_by_key(|&mut (_, id, vector_width)| (id, vector_width));
        let at_instructions =
            copies.at_instructions.iter().map(|&(index, increment)| (instructions[index].ip(), None, increment));
        let at_edges = copies
            .at_edges
            .iter()
            .map(|&((index, target), increment)| (instructions[index].ip(), Some(target), increment));
        let mut increments: Vec<_> = at_instructions.chain(at_edges).collect();
        increments.sort_by_key(|increment| increment.0);
        let get_range = |&block: &usize| {
            function.graph.get_first_address(block)..instructions[function.graph.get_last_index(block)].next_ip()
        };
        let locate_test = |(machine_loop, test): (&nest::MachineLoop, Option<(usize, ExitTest)>)| {
            test.map(|(group, test)| (machine_loop.blocks.iter().map(get_range).collect(), group, test))
        };
        let exit_tests = function.nest.loops.iter().zip(copies.exit_tests).filter_map(locate_test).collect();
        Some(FunctionLoops { owners, increments, ids, exit_tests })
    }
}

fn is_repeated(instruction: &iced_x86::Instruction) -> bool {
    instruction.is_string_instruction() && instruction.has_rep_prefix()
}

fn add_node(nodes: &mut Vec<LoopNode>, node: LoopNode) -> LoopId {
    nodes.push(node);
    LoopId(nodes.len() as u32)
}

/// For a loop that has no statement: it is named by the line of its first instruction, or else by its address.
fn build_unnamed_node(module: ModuleId, pc: u64, symbolizer: &mut Symbolizer) -> LoopNode {
    let site = symbolizer.resolve_site(module, pc);
    let site = symbolizer.get_site(site);
    let has_line = site.role == Role::User && site.location.line.is_some();
    let location = if has_line {
        site.location.clone()
    } else {
        Arc::new(Location { file: None, line: None, ..Location::clone(&site.location) })
    };
    LoopNode {
        source_loop: Loop::new(LoopAttributes { location, depth_on_line: 0, pc: (!has_line).then_some(pc), via: None }),
        parent: LoopId::NONE,
        is_library: site.role == Role::Library,
        is_worksharing: false,
        has_known_iterations: false,
        has_known_entries: false,
    }
}

/// From the symbol table, or for stripped code from the unwind tables.
fn find_function_range(module: ModuleId, pc: u64, symbolizer: &Symbolizer) -> Option<Range<u64>> {
    let symbols = symbolizer.get_module(module).symbols.as_ref().ok()?;
    symbols.find_function_range(FileAddress(pc)).or_else(|| {
        let (segment, start, header) = symbols.read_unwind_tables()?;
        read_function_range(segment, start, header, pc).filter(|range| range.contains(&pc))
    })
}
