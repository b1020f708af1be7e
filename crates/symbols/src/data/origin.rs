//! Traces an access's address back to its pointer: to the call that allocated the block, or to a typed variable.
//!
//! The agent emits only a sample of short-lived small blocks, so their addresses name nothing. The code still shows
//! which allocation they come from.

use std::collections::{BTreeSet, VecDeque};
use std::rc::Rc;

use iced_x86::{Mnemonic, Register};
use rustc_hash::{FxHashMap, FxHashSet};
use stridescope_profile::Op;

use super::bindings::Bindings;
use super::{DataType, FunctionCache};
use crate::flow::{Callee, Function, Holder, Machine, Observer, Term, Value, apply_holders};
use crate::{FileAddress, ModuleId, SiteId, Symbolizer};

/// After this many decoded and executed instructions, no further accesses are traced.
const MAX_WORK: u64 = 2_000_000;

/// How many callers of the accessing function are executed before it.
const MAX_CALLERS: usize = 3;

/// A function that more chains of calls reach is not analysed.
const MAX_CHAINS: usize = 12;

/// Each caller and the index of its call, from the outermost.
type Chain = Vec<(Rc<Function>, usize)>;

/// A call on an allocator's stack, and where it leaves the block.
#[derive(Clone)]
pub struct AllocatingCall {
    pub(super) position: (ModuleId, u64),
    pub(super) holders: Vec<Holder>,
}

/// Where a call leaves a block, and the number of its object. `None` if it allocates for several.
type CallResult = (Vec<Holder>, Option<u32>);

#[derive(Default)]
pub struct OriginFinder {
    functions: FunctionCache,
    /// By module and the address of the call's last byte.
    calls: FxHashMap<(ModuleId, u64), Vec<CallResult>>,
    objects: FxHashMap<(SiteId, Op), Option<u32>>,
    types: FxHashMap<SiteId, Option<(DataType, i64)>>,
    repeated_objects: FxHashSet<u32>,
    /// Built on demand.
    chains: Option<FxHashMap<(ModuleId, u64), Vec<Chain>>>,
    work: u64,
}

impl OriginFinder {
    /// Records that `calls` allocate for the caller's `object`.
    pub fn add_calls(&mut self, calls: Vec<AllocatingCall>, object: u32) {
        for AllocatingCall { position, holders } in calls {
            let results = self.calls.entry(position).or_default();
            match results.iter_mut().find(|(known, _)| *known == holders) {
                Some((_, known)) => _ = known.take_if(|known| *known != object),
                None => results.push((holders, Some(object))),
            }
        }
    }

    /// Records that `object` was allocated again, so that some of its blocks may not have been emitted.
    pub fn mark_repeated(&mut self, object: u32) {
        if self.repeated_objects.insert(object) {
            self.chains = None;
            self.objects.clear();
        }
    }

    /// The object that the instruction at `site` accesses, if its function or a caller has allocated it repeatedly.
    /// `site` may also be a call of `memset` or `memcpy`, for which `op` selects the argument.
    pub fn find_object(&mut self, symbolizer: &Symbolizer, site: SiteId, op: Op) -> Option<u32> {
        if let Some(&known) = self.objects.get(&(site, op)) {
            return known;
        }
        let found = self.trace_object(symbolizer, site, op);
        *self.objects.entry((site, op)).or_insert(found)
    }

    fn trace_object(&mut self, symbolizer: &Symbolizer, site: SiteId, op: Op) -> Option<u32> {
        let module = symbolizer.get_site(site).module.filter(|_| !self.repeated_objects.is_empty())?;
        let (function, index) = self.find_instruction(symbolizer, module, site)?;
        let chains = self.chains.take().unwrap_or_else(|| self.build_chains(symbolizer));
        let callers = chains.get(&(module, function.instructions[0].ip())).cloned();
        self.chains = Some(chains);
        let mut callers = callers?;
        // What a function allocates itself does not depend on its callers.
        if callers.len() > MAX_CHAINS {
            callers.retain(Vec::is_empty);
        }
        let imports = symbolizer.get_module(module).symbols.as_ref().ok()?.get_imports();
        let objects = callers.iter().map(|chain| {
            let mut machine = Machine::new(imports);
            for (caller, call) in chain {
                self.execute_path(module, caller, *call, &mut machine);
                caller.enter_callee(*call, &mut machine);
            }
            self.execute_path(module, &function, index, &mut machine);
            let address = match (function.get_callee(index), op) {
                (Some(Callee::Fill | Callee::Copy), Op::Store) => machine.get_register(Register::RDI),
                (Some(Callee::Copy), Op::Load) => machine.get_register(Register::RSI),
                _ => compute_operand_address(&function, index, &machine)?,
            };
            address.term.get_object()
        });
        let objects: Vec<_> = objects.collect();
        // A chain that starts below the allocation finds nothing, but a longer one that ends in it may.
        let is_inconclusive =
            |chain: &Chain| callers.iter().any(|longer| longer.len() > chain.len() && has_suffix(longer, chain));
        let mut results =
            callers.iter().zip(objects).filter(|(chain, object)| object.is_some() || !is_inconclusive(chain));
        let first = results.next()?.1?;
        results.all(|(_, other)| other == Some(first)).then_some(first)
    }

    /// For each function, by its start, the chains of calls that reach it from one that allocates repeatedly. They come
    /// from the code, as a worker's own stack ends in the OpenMP runtime.
    fn build_chains(&mut self, symbolizer: &Symbolizer) -> FxHashMap<(ModuleId, u64), Vec<Chain>> {
        let is_repeated =
            |(_, object): &CallResult| object.is_some_and(|object| self.repeated_objects.contains(&object));
        let allocating = self.calls.iter().filter(|(_, results)| results.iter().any(is_repeated));
        let find_start = |(&(module, pc), _): (&(ModuleId, u64), _)| {
            let code_module = Some(symbolizer.get_module(module)).filter(|module| module.is_user_code)?;
            Some((module.0, code_module.symbols.as_ref().ok()?.find_function_start(FileAddress(pc))?))
        };
        let starts: BTreeSet<_> = allocating.filter_map(find_start).collect();
        let mut pending: VecDeque<_> =
            starts.into_iter().map(|(module, start)| (ModuleId(module), start, Chain::new())).collect();
        let mut chains = FxHashMap::<_, Vec<_>>::default();
        while let Some((module, start, chain)) = pending.pop_front() {
            let known = chains.entry((module, start)).or_default();
            if known.len() > MAX_CHAINS {
                continue;
            }
            known.push(chain.clone());
            if chain.len() == MAX_CALLERS {
                continue;
            }
            // An incomplete list of callers could give a wrong name.
            if self.work + self.functions.decoded_count >= MAX_WORK {
                return FxHashMap::default();
            }
            let Some(function) = self.functions.get_function(symbolizer, module, start) else { continue };
            let Ok(symbols) = &symbolizer.get_module(module).symbols else { continue };
            self.work += function.instructions.len() as u64 / 16;
            for (index, callee) in function.list_calls() {
                let target = match callee {
                    Callee::GnuFork | Callee::LlvmFork => {
                        let mut machine = Machine::new(symbols.get_imports());
                        self.execute_path(module, &function, index, &mut machine);
                        function.enter_callee(index, &mut machine)
                    }
                    _ => callee.get_address(),
                };
                self.work += 1;
                let extend_chain = |target| (module, target, [&chain[..], &[(function.clone(), index)]].concat());
                pending.extend(target.map(extend_chain));
            }
        }
        chains
    }

    /// The type that the source's pointer has at the instruction `site`, and the access's offset from that pointer.
    pub fn find_type(&mut self, symbolizer: &Symbolizer, site: SiteId) -> Option<(DataType, i64)> {
        if let Some(&known) = self.types.get(&site) {
            return known;
        }
        let found = self.trace_type(symbolizer, site);
        *self.types.entry(site).or_insert(found)
    }

    fn trace_type(&mut self, symbolizer: &Symbolizer, site: SiteId) -> Option<(DataType, i64)> {
        let module = symbolizer.get_site(site).module.filter(|_| symbolizer.get_site(site).location.line.is_some())?;
        let symbols = symbolizer.get_module(module).symbols.as_ref().ok()?;
        let entries = symbols.get_entries()?;
        let (function, index) = self.find_instruction(symbolizer, module, site)?;
        let pc = function.instructions[index].ip();
        let read_count = entries.get_read_count();
        let instances = symbols.list_instances(pc);
        let mut bindings = Bindings::new(entries, &instances, &[]);
        let mut machine = Machine::new(symbols.get_imports());
        for index in function.list_path(index) {
            self.work += 1;
            bindings.observe_instruction(function.instructions[index].ip(), &mut machine);
            function.execute_index(index, &mut machine);
        }
        bindings.observe_call(pc, &mut machine);
        let address = compute_operand_address(&function, index, &machine).filter(|found| found.term.may_be_pointer());
        let pointers = address.map(|address| bindings.list_pointers(address.term, &machine, &|_| None));
        self.work += entries.get_read_count() - read_count + bindings.count_ranges() as u64;
        // The variables of the innermost function have had any cast.
        let typed = pointers?.into_iter().filter_map(|pointer| Some((pointer.level, pointer.target?, pointer.value)));
        let (_, target, pointer) =
            typed.max_by_key(|&(level, target, _)| (entries.get_size(target) > Some(1), level))?;
        let data_type = DataType { module, element: entries.strip_arrays(target), first_offset: Some(0) };
        entries.get_size(data_type.element)?;
        Some((data_type, address?.offset.wrapping_sub(pointer.offset)))
    }

    fn find_instruction(
        &mut self,
        symbolizer: &Symbolizer,
        module: ModuleId,
        id: SiteId,
    ) -> Option<(Rc<Function>, usize)> {
        let site = symbolizer.get_site(id);
        let pc = site.pc.filter(|_| site.module == Some(module) && symbolizer.get_module(module).is_user_code)?;
        (self.work + self.functions.decoded_count < MAX_WORK).then_some(())?;
        let function = self.functions.get_function(symbolizer, module, pc)?;
        function.find_index(pc).map(|index| (function, index))
    }

    fn execute_path(&mut self, module: ModuleId, function: &Function, end: usize, machine: &mut Machine) {
        for index in function.list_path(end) {
            self.work += 1;
            let instruction = &function.instructions[index];
            let is_call = instruction.mnemonic() == Mnemonic::Call;
            let Some(results) = is_call.then(|| self.calls.get(&(module, instruction.next_ip() - 1))).flatten() else {
                function.execute_index(index, machine);
                continue;
            };
            let tag_holders = |(holders, object): &CallResult| {
                let term = object.and_then(Term::from_object);
                Vec::from_iter(holders.iter().filter_map(|holder| Some(holder.replace_block(term?))))
            };
            apply_holders(function, index, &Vec::from_iter(results.iter().flat_map(tag_holders)), machine);
        }
    }
}

fn has_suffix(chain: &Chain, suffix: &Chain) -> bool {
    let get_address = |(function, index): &(Rc<Function>, usize)| function.instructions[*index].ip();
    chain.iter().rev().zip(suffix.iter().rev()).all(|(a, b)| get_address(a) == get_address(b))
}

/// `None` for an instruction with an implicit operand.
fn compute_operand_address(function: &Function, index: usize, machine: &Machine) -> Option<Value> {
    let instruction = &function.instructions[index];
    let has_operand = instruction.op_kinds().any(|kind| kind == iced_x86::OpKind::Memory);
    (has_operand && instruction.stack_pointer_increment() == 0).then(|| machine.compute_address(instruction))
}
