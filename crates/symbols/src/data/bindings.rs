//! Matches the symbolic values of a traced function with the locations of its variables.

use std::rc::Rc;

use iced_x86::Register;
use rustc_hash::FxHashSet;

use super::path::{Step, find_pointer, get_target};
use crate::dwarf::{Entries, EntryId, Instance, LocationRange, Operator, Shape, Variable};
use crate::flow::{Machine, Observer, Term, Value};

const MAX_INDIRECTIONS: usize = 3;
const MAX_CANDIDATES: usize = 32;

/// How many addresses are looked up for one call, and how many stores of the block are observed.
const MAX_LOOKUPS: usize = 256;
const MAX_OBSERVED_STORES: usize = 32;

/// Where a piece of a variable is.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Piece {
    /// In the variable.
    pub offset: u64,
    /// `None` if it is the whole variable.
    bytes: Option<u64>,
    pub value: Value,
    /// Whether `value` is the piece's address, not its content.
    pub is_in_memory: bool,
}

/// A pointer that the source can name.
#[derive(Clone)]
pub struct Candidate {
    pub variable: Rc<Variable>,
    /// The index of its function in the inline chain, from the outermost. `None` for a global.
    pub level: Option<usize>,
    pub steps: Vec<Step>,
    /// `None` for `void`.
    pub target: Option<EntryId>,
    /// What the pointer holds.
    pub value: Value,
    /// Whether the block is the variable itself, as for an automatic array in Fortran.
    pub is_storage: bool,
}

/// Records the locations that the variables of one inline chain have during a trace.
pub struct Bindings<'a> {
    entries: &'a Entries,
    frame_base: &'a [Operator],
    /// Those that hold pointers, each with its level.
    variables: Vec<(&'a Rc<Variable>, usize)>,
    /// Each with an index into `variables`. Sorted by start, after those that have no range.
    ranges: Vec<(&'a LocationRange, usize)>,
    /// The source line of the call at each level.
    call_lines: &'a [Option<u32>],
    pieces: Vec<(usize, Piece)>,
    known_pieces: FxHashSet<(usize, Piece)>,
    store_count: usize,
}

/// The global at an address of the module, and its start.
pub type FindGlobal<'a> = &'a dyn Fn(u64) -> Option<(Variable, u64)>;

/// The pieces of a location expression that can be evaluated.
pub fn evaluate_location(operators: &[Operator], frame_base: &[Operator], machine: &mut Machine) -> Vec<Piece> {
    let mut offset = 0_u64;
    let evaluate_piece = |operators: &[Operator]| {
        let (operators, bytes) = match operators {
            [others @ .., Operator::Piece { bytes }] => (others, Some(*bytes)),
            _ => (operators, None),
        };
        let start = offset;
        offset = offset.saturating_add(bytes.unwrap_or(0));
        let is_in_memory = !matches!(operators.last()?, Operator::Register(_) | Operator::StackValue);
        let value = evaluate_expression(operators, frame_base, machine).filter(|value| value.term.may_be_pointer())?;
        Some(Piece { offset: start, bytes, value, is_in_memory })
    };
    operators
        .split_inclusive(|operator| matches!(operator, Operator::Piece { .. }))
        .filter_map(evaluate_piece)
        .collect()
}

fn evaluate_expression(operators: &[Operator], frame_base: &[Operator], machine: &mut Machine) -> Option<Value> {
    let mut stack = Vec::<Value>::new();
    for &operator in operators {
        let value = match operator {
            Operator::Register(number) => machine.get_dwarf_register(number)?,
            Operator::RegisterOffset(number, offset) => machine.get_dwarf_register(number)?.add_offset(offset),
            Operator::FrameOffset(offset) => evaluate_expression(frame_base, &[], machine)?.add_offset(offset),
            Operator::CallFrameAddress => Value::new(Term::from_entry(Register::RSP), 8),
            Operator::Address(address) => Value::new(Term::MODULE, address as i64),
            Operator::Constant(constant) => Value::from_constant(constant),
            Operator::Add => stack.pop()?.add_value(stack.pop()?),
            Operator::Dereference => machine.load_value(stack.pop()?),
            Operator::StackValue => continue,
            Operator::ThreadLocal | Operator::Piece { .. } | Operator::Unsupported => return None,
        };
        stack.push(value);
    }
    stack.pop()
}

impl Piece {
    /// The offset in a variable of `size_bytes` of the byte at `address`, if this piece holds it.
    pub fn find_offset(&self, address: Value, size_bytes: Option<u64>) -> Option<u64> {
        let inner = u64::try_from(address.offset.checked_sub(self.value.offset)?).ok()?;
        let is_inside = self.is_in_memory && self.value.term == address.term && inner < self.bytes.or(size_bytes)?;
        self.offset.checked_add(inner).filter(|_| is_inside)
    }
}

impl<'a> Bindings<'a> {
    pub fn new(entries: &'a Entries, instances: &'a [Rc<Instance>], call_lines: &'a [Option<u32>]) -> Self {
        let levels = instances.iter().enumerate();
        let variables = levels.flat_map(|(level, instance)| instance.variables.iter().map(move |found| (found, level)));
        let is_relevant = |variable: &Variable| {
            entries.holds_pointer(variable.type_id) || entries.get_size(variable.type_id).is_none()
        };
        let variables: Vec<_> = variables.filter(|(variable, _)| is_relevant(variable)).collect();
        let mut ranges = Vec::new();
        for (index, (variable, _)) in variables.iter().enumerate() {
            ranges.extend(entries.list_locations(variable).iter().map(|range| (range, index)));
        }
        ranges.sort_by_key(|(range, _)| get_start(range));
        Self {
            entries,
            frame_base: instances.first().map_or(&[], |function| &function.frame_base),
            variables,
            ranges,
            call_lines,
            pieces: Vec::new(),
            known_pieces: FxHashSet::default(),
            store_count: 0,
        }
    }

    /// The pointers into the block, in the order in which they got it. Those in memory come first.
    pub fn list_candidates(&self, machine: &Machine, find_global: FindGlobal) -> Vec<Candidate> {
        let mut candidates = self.list_pointers(Term::BLOCK, machine, find_global);
        for &(index, piece) in &self.pieces {
            if piece.is_in_memory && piece.value.term == Term::BLOCK && piece.bytes.is_none() {
                let (variable, level) = self.variables[index];
                candidates.push(Candidate {
                    variable: variable.clone(),
                    level: Some(level),
                    steps: Vec::new(),
                    target: None,
                    value: piece.value,
                    is_storage: true,
                });
            }
        }
        candidates
    }

    pub fn list_pointers(&self, term: Term, machine: &Machine, find_global: FindGlobal) -> Vec<Candidate> {
        Search { bindings: self, machine, find_global, lookup_count: 0 }.find_pointers(term, MAX_INDIRECTIONS)
    }

    pub fn count_ranges(&self) -> usize {
        self.ranges.len()
    }

    fn bind_range(&mut self, position: usize, machine: &mut Machine) {
        let (range, index) = self.ranges[position];
        for piece in evaluate_location(&range.operators, self.frame_base, machine) {
            // A stack slot in a location list is evidence only of what it holds now, as the compiler reuses it.
            let is_spill = piece.is_in_memory && range.code.is_some() && self.is_pointer_sized(index, &piece);
            let piece = match is_spill {
                true => Piece { value: machine.load_value(piece.value), is_in_memory: false, ..piece },
                false => piece,
            };
            if self.known_pieces.insert((index, piece)) {
                self.pieces.push((index, piece));
            }
        }
    }

    fn is_pointer_sized(&self, index: usize, piece: &Piece) -> bool {
        let declared = self.entries.get_type(self.variables[index].0.type_id);
        let is_pointer = || declared.is_some_and(|declared| matches!(declared.shape, Shape::Pointer { .. }));
        piece.bytes.map_or_else(is_pointer, |bytes| bytes == 8)
    }

    fn bind_live_ranges(&mut self, address: u64, machine: &mut Machine) {
        for position in 0..self.ranges.len() {
            let (range, index) = self.ranges[position];
            let (variable, level) = self.variables[index];
            // In Rust a variable's scope starts after its initializer.
            let is_declared_here = variable.line.is_some() && self.call_lines.get(level) == Some(&variable.line);
            let is_in_scope = || is_declared_here || variable.is_in_scope(address);
            if range.code.as_ref().map_or_else(is_in_scope, |code| code.contains(&address)) {
                self.bind_range(position, machine);
            }
        }
    }
}

impl Observer for Bindings<'_> {
    fn observe_instruction(&mut self, address: u64, machine: &mut Machine) {
        let mut position = self.ranges.partition_point(|(range, _)| get_start(range) < Some(address));
        while self.ranges.get(position).is_some_and(|(range, _)| get_start(range) == Some(address)) {
            self.bind_range(position, machine);
            position += 1;
        }
    }

    fn observe_call(&mut self, address: u64, machine: &mut Machine) {
        self.bind_live_ranges(address, machine);
    }

    fn observe_store(&mut self, address: u64, machine: &mut Machine) {
        self.store_count += 1;
        if self.store_count <= MAX_OBSERVED_STORES {
            self.bind_live_ranges(address, machine);
        }
    }
}

fn get_start(range: &LocationRange) -> Option<u64> {
    range.code.as_ref().map(|code| code.start)
}

struct Search<'a> {
    bindings: &'a Bindings<'a>,
    machine: &'a Machine<'a>,
    find_global: FindGlobal<'a>,
    lookup_count: usize,
}

impl Search<'_> {
    /// The pointers whose value has `term`.
    fn find_pointers(&mut self, term: Term, depth: usize) -> Vec<Candidate> {
        let Bindings { variables, pieces, .. } = self.bindings;
        let mut candidates = Vec::new();
        if term != Term::MODULE && !self.machine.is_in_frame(term) {
            let mut seen = FxHashSet::default();
            for (address, value) in self.machine.list_holders(term).filter(|&holder| seen.insert(holder)) {
                if address.term != term && self.lookup_count < MAX_LOOKUPS {
                    self.lookup_count += 1;
                    candidates.extend(self.find_pointers_at(address, value, depth));
                }
            }
        }
        for &(index, piece) in pieces.iter().filter(|(_, piece)| !piece.is_in_memory && piece.value.term == term) {
            let (variable, level) = variables[index];
            candidates.extend(self.build_candidate(variable, Some(level), piece.offset, piece.value));
        }
        candidates.sort_by_key(|candidate| candidate.value.is_indexed);
        candidates.truncate(MAX_CANDIDATES);
        candidates
    }

    /// The names of the pointer at `address`, which holds `value`.
    fn find_pointers_at(&mut self, address: Value, value: Value, depth: usize) -> Vec<Candidate> {
        let Bindings { entries, variables, pieces, .. } = self.bindings;
        let mut candidates = Vec::new();
        for &(index, piece) in pieces.iter().filter(|(_, piece)| piece.value.term == address.term) {
            let (variable, level) = variables[index];
            let offset = piece.find_offset(address, entries.get_size(variable.type_id));
            candidates.extend(offset.and_then(|offset| self.build_candidate(variable, Some(level), offset, value)));
        }
        if address.term == Term::MODULE
            && let Some((global, start)) = (self.find_global)(address.offset as u64)
        {
            candidates.extend(self.build_candidate(&Rc::new(global), None, address.offset as u64 - start, value));
        }
        if depth > 0 {
            let bases = self.find_pointers(address.term, depth - 1);
            candidates.extend(bases.into_iter().filter_map(|base| self.follow_pointer(base, address, value)));
        }
        candidates
    }

    /// Extends `base` to the pointer at `address`, which is in the memory that `base` points to.
    fn follow_pointer(&self, mut base: Candidate, address: Value, value: Value) -> Option<Candidate> {
        let entries = self.bindings.entries;
        let target = base.target?;
        let size_bytes = i64::try_from(entries.get_size(target)?).ok()?;
        let offset = address.offset.checked_sub(base.value.offset)?;
        let declared = entries.get_type(base.variable.type_id)?;
        let is_reference = base.steps.is_empty() && matches!(declared.shape, Shape::Pointer { is_reference: true, .. });
        // Unrelated objects in one frame or module share a term.
        let is_single = is_reference
            || base.steps.is_empty() && base.variable.is_receiver()
            || self.machine.is_in_frame(address.term)
            || address.term == Term::MODULE;
        let is_inside = (0..size_bytes).contains(&offset);
        (is_inside || !is_single).then_some(())?;
        let is_record = matches!(entries.get_type(target)?.shape, Shape::Record { .. });
        if !is_reference && (!is_record || !is_inside || address.is_indexed && !is_single) {
            base.steps.push(Step::Index);
        }
        let pointer = find_pointer(entries, target, offset.checked_rem_euclid(size_bytes)? as u64, &mut base.steps)?;
        Some(Candidate { target: get_target(&pointer), value, ..base })
    }

    fn build_candidate(
        &self,
        variable: &Rc<Variable>,
        level: Option<usize>,
        offset: u64,
        value: Value,
    ) -> Option<Candidate> {
        let mut steps = Vec::new();
        let pointer = find_pointer(self.bindings.entries, variable.type_id, offset, &mut steps)?;
        let target = get_target(&pointer);
        Some(Candidate { variable: variable.clone(), level, steps, target, value, is_storage: false })
    }
}
