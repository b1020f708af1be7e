//! Traces a block's address through one function, from the call that returns it to the function's own returns.

use iced_x86::{ConditionCode, FlowControl, Mnemonic, Register};
use rustc_hash::FxHashSet;

use super::{Callee, Function, Machine, Term, Value};

/// How many instructions are executed after the call.
const MAX_STEPS: usize = 4096;

const MAX_HOLDERS: usize = 8;
const MAX_INDIRECTIONS: usize = 3;

/// How many stores of one value are followed.
const MAX_FOLLOWED_STORES: usize = 12;

/// `rsp` stands for the arguments on the stack.
const ARGUMENT_REGISTERS: [Register; 7] = {
    use Register::*;
    [RDI, RSI, RDX, RCX, R8, R9, RSP]
};

/// How a caller reaches the block after a call: from `root`, through the pointer at each of `offsets` in turn.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Holder {
    root: Root,
    /// Each with whether an unknown index adds to it.
    offsets: Vec<(i64, bool)>,
    /// What the last pointer holds.
    pointer: Value,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Root {
    /// A register after the call.
    Result(Register),
    /// A register at the callee's entry.
    Argument(Register),
}

pub trait Observer {
    /// Called before the instruction at `address` is executed.
    fn observe_instruction(&mut self, address: u64, machine: &mut Machine);

    /// Called once, before the traced call.
    fn observe_call(&mut self, address: u64, machine: &mut Machine);

    /// Called after the instruction at `address` has stored a pointer into the block.
    fn observe_store(&mut self, address: u64, machine: &mut Machine);
}

impl Holder {
    /// The result of `malloc`.
    pub fn new_result() -> Self {
        Self { root: Root::Result(Register::RAX), offsets: Vec::new(), pointer: Value::new(Term::BLOCK, 0) }
    }

    /// The same holder, of the block that `term` stands for.
    pub fn replace_block(&self, term: Term) -> Self {
        Self { pointer: Value { term, ..self.pointer }, ..self.clone() }
    }

    pub fn is_result(&self) -> bool {
        matches!(self.root, Root::Result(_))
    }
}

/// Executes `function` through its call at index `call`, which leaves the block in `holders`. Returns the holders that
/// its own caller sees, and the number of executed instructions.
pub fn trace_block(
    function: &Function,
    call: usize,
    holders: &[Holder],
    machine: &mut Machine,
    observer: &mut impl Observer,
) -> (Vec<Holder>, usize) {
    let path = function.list_path(call);
    for &index in &path {
        observer.observe_instruction(function.instructions[index].ip(), machine);
        function.execute_index(index, machine);
    }
    observer.observe_call(function.instructions[call].ip(), machine);
    apply_holders(function, call, holders, machine);

    let mut results = Vec::new();
    let mut step_count = 0;
    if function.instructions[call].mnemonic() == Mnemonic::Call {
        step_count = explore_paths(function, call, machine, observer, &mut results);
    } else {
        collect_results(machine, &mut results);
    }
    let arguments = ARGUMENT_REGISTERS.map(|name| (Root::Argument(name), Value::new(Term::from_entry(name), 0)));
    collect_holders(machine, &arguments, &mut results);
    (results, path.len() + step_count)
}

/// Executes the call at index `call`, which leaves blocks in `holders`.
pub fn apply_holders(function: &Function, call: usize, holders: &[Holder], machine: &mut Machine) {
    let move_to_argument = |holder: &Holder| Holder {
        root: Root::Argument(Register::RDI),
        offsets: vec![(0, false)],
        pointer: holder.pointer,
    };
    let is_memalign = function.get_callee(call) == Some(Callee::PosixMemalign);
    let holders = if is_memalign { &Vec::from_iter(holders.iter().map(move_to_argument)) } else { holders };
    let return_address_bytes = if function.instructions[call].mnemonic() == Mnemonic::Call { 8 } else { 0 };
    let get_argument = |holder: &Holder| match holder.root {
        Root::Argument(Register::RSP) => Some(machine.get_register(Register::RSP).add_offset(-return_address_bytes)),
        Root::Argument(register) => Some(machine.get_register(register)),
        Root::Result(_) => None,
    };
    let arguments: Vec<_> = holders.iter().map(get_argument).collect();
    machine.execute_call(function.get_callee(call).unwrap_or(Callee::Other(None)));
    for (holder, argument) in holders.iter().zip(arguments) {
        let (Root::Result(register) | Root::Argument(register)) = holder.root;
        let Some((&last, others)) = holder.offsets.split_last() else {
            machine.set_register(register, holder.pointer);
            continue;
        };
        let add_offset = |base: Value, (offset, is_indexed): (i64, bool)| Value {
            is_indexed: is_indexed || base.is_indexed,
            ..base.add_offset(offset)
        };
        let root = argument.unwrap_or(machine.get_register(register));
        let base = others.iter().fold(root, |base, &offset| machine.load_value(add_offset(base, offset)));
        machine.store_value(add_offset(base, last), holder.pointer);
    }
}

/// A depth-first search. A branch target is visited again only if the block is held differently there.
fn explore_paths(
    function: &Function,
    call: usize,
    machine: &mut Machine,
    observer: &mut impl Observer,
    results: &mut Vec<Holder>,
) -> usize {
    let mut visited = FxHashSet::default();
    let is_stored = machine.list_holders(Term::BLOCK).next().is_some();
    let mut pending =
        Vec::from_iter(function.list_successors(call)[0].map(|next| (next, machine.save_state(), is_stored)));
    let mut step_count = 0;
    while let Some((mut index, state, mut is_stored)) = pending.pop() {
        machine.restore_state(state);
        while index != call && step_count < MAX_STEPS {
            step_count += 1;
            let instruction = &function.instructions[index];
            let store_count = machine.stores.len();
            observer.observe_instruction(instruction.ip(), machine);
            function.execute_index(index, machine);
            if machine.stores[store_count..].iter().any(|(_, value)| value.term == Term::BLOCK) {
                observer.observe_store(instruction.ip(), machine);
                is_stored = true;
            }
            let [mut next, mut target] = function.list_successors(index);
            match instruction.flow_control() {
                FlowControl::Return => collect_results(machine, results),
                FlowControl::UnconditionalBranch | FlowControl::IndirectBranch
                    if let Some(callee @ (Callee::Fill | Callee::Copy | Callee::Identity(..))) =
                        function.get_callee(index) =>
                {
                    machine.execute_call(callee);
                    collect_results(machine, results);
                }
                FlowControl::ConditionalBranch if machine.registers.has_null_test => match instruction.condition_code()
                {
                    ConditionCode::e => target = None,
                    ConditionCode::ne => next = None,
                    _ => {}
                },
                _ => {}
            }
            if let Some(target) = target {
                let mask = machine.registers.get_block_mask();
                // Nothing holds the block any more.
                if mask == 0 && !is_stored {
                    break;
                }
                if visited.insert((target, mask, is_stored)) {
                    pending.push((target, machine.save_state(), is_stored));
                }
            }
            let Some(next) = next else { break };
            index = next;
        }
    }
    step_count
}

fn collect_results(machine: &Machine, results: &mut Vec<Holder>) {
    let roots = [Register::RAX, Register::RDX].map(|name| (Root::Result(name), machine.get_register(name)));
    collect_holders(machine, &roots, results);
}

/// Adds the holders that start at one of `roots`, the shortest first.
fn collect_holders(machine: &Machine, roots: &[(Root, Value)], holders: &mut Vec<Holder>) {
    // A term, and the route from it to the block: the offsets, and the last pointer.
    let mut routes = vec![(Term::BLOCK, Vec::<(i64, bool)>::new(), None)];
    for _ in 0..=MAX_INDIRECTIONS {
        let mut longer_routes = Vec::new();
        for (term, offsets, pointer) in routes {
            // The first offset counts from the term, but the pointer that leads there may be displaced.
            let rebase = |value: Value| {
                let mut offsets = offsets.clone();
                offsets.iter_mut().take(1).for_each(|first| first.0 = first.0.wrapping_sub(value.offset));
                offsets
            };
            for &(root, value) in roots.iter().filter(|(_, value)| value.term == term) {
                let holder = Holder { root, offsets: rebase(value), pointer: pointer.unwrap_or(value) };
                let is_stack_argument = root == Root::Argument(Register::RSP)
                    && holder.offsets.len() > 1
                    && holder.offsets.first().is_some_and(|&(offset, _)| offset > 0);
                let is_visible = is_stack_argument || !machine.is_in_frame(term);
                if is_visible && holders.len() < MAX_HOLDERS && !holders.contains(&holder) {
                    holders.push(holder);
                }
            }
            if machine.is_in_frame(term) || term == Term::MODULE {
                continue;
            }
            // A pointer past the start, such as a vector's end, only stands in for a missing one to the start.
            let mut stores: Vec<_> = machine.list_holders(term).filter(|(address, _)| address.term != term).collect();
            stores.sort_by_key(|(address, value)| (value.is_indexed, machine.is_in_frame(address.term)));
            for (address, value) in stores.into_iter().take(MAX_FOLLOWED_STORES) {
                let offsets = [vec![(address.offset, address.is_indexed)], rebase(value)].concat();
                longer_routes.push((address.term, offsets, pointer.or(Some(value))));
            }
        }
        longer_routes.truncate(MAX_FOLLOWED_STORES);
        routes = longer_routes;
    }
}
