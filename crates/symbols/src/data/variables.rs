//! Finds the declared variable at an address in a stack frame, in static data or in thread-local storage.

use std::rc::Rc;
use std::sync::Arc;

use iced_x86::{Instruction, Mnemonic, Register};
use object::LittleEndian;
use object::SymbolKind;
use object::elf::PT_TLS;
use object::read::elf::ProgramHeader;
use rustc_hash::FxHashMap;
use stridescope_profile::{Location, Name};

use super::bindings::{Piece, evaluate_location};
use super::path::is_handle;
use super::{DataType, FunctionCache};
use crate::dwarf::{Instance, Variable};
use crate::flow::{Function, Machine, Term, Value};
use crate::names::normalize_path;
use crate::{ElfModule, FileAddress, ModuleId, SiteId, Symbolizer, demangle};

/// After this many decoded instructions and evaluated locations, no further frames are analysed.
const MAX_WORK: u64 = 4_000_000;

/// A wrapper of an atomic operation has no more code than this.
const MAX_WRAPPER_BYTES: u64 = 64;

#[derive(Clone)]
pub struct DeclaredVariable {
    pub name: Name,
    pub data_type: Option<DataType>,
    pub size_bytes: Option<u64>,
    /// `None` if only the symbol table has it.
    entry: Option<(ModuleId, Rc<Variable>)>,
}

/// Equal for the inlined copies of one declaration.
pub type VariableKey = (Name, Option<(ModuleId, usize)>);

#[derive(Default)]
pub struct VariableFinder {
    functions: FunctionCache,
    frames: FxHashMap<SiteId, Frame>,
    evaluation_count: u64,
}

/// The variables in a stack frame at one instruction: each piece, with its variable and that one's size.
type Frame = Vec<(Piece, Rc<Variable>, Option<u64>)>;

impl DeclaredVariable {
    fn new(symbolizer: &Symbolizer, module: ModuleId, variable: Rc<Variable>) -> Option<Self> {
        let entries = symbolizer.get_module(module).symbols.as_ref().ok()?.get_entries()?;
        Some(Self {
            name: Name::from(&*variable.name),
            data_type: Some(DataType {
                module,
                element: entries.strip_arrays(variable.type_id),
                first_offset: Some(0),
            }),
            size_bytes: entries.get_size(variable.type_id),
            entry: Some((module, variable)),
        })
    }

    pub fn get_key(&self) -> VariableKey {
        (self.name.clone(), self.entry.as_ref().map(|(module, variable)| (*module, variable.order)))
    }

    /// The line of its declaration.
    pub fn find_location(&self, symbolizer: &Symbolizer) -> Option<Arc<Location>> {
        let (module, variable) = self.entry.as_ref()?;
        let module = symbolizer.get_module(*module);
        let file = module.symbols.as_ref().ok()?.get_entries()?.find_declaring_file(variable)?;
        let file = Some(normalize_path(&symbolizer.files, &file).into());
        Some(Arc::new(Location { file, line: variable.line, function: None, module: Some(module.entity.clone()) }))
    }
}

impl VariableFinder {
    /// The variable in scope at `site` that holds the byte at `offset` from the stack pointer, and the offset in it.
    /// The stack pointer is that at `reference`, which must be in the same function, or else that at its entry.
    pub fn find_local(
        &mut self,
        symbolizer: &Symbolizer,
        site: SiteId,
        reference: Option<SiteId>,
        offset: i64,
    ) -> Option<(DeclaredVariable, u64)> {
        let (module, function, _) = self.find_instruction(symbolizer, site)?;
        let base = match reference {
            None => Value::new(Term::from_entry(Register::RSP), 0),
            Some(reference) => {
                let index = function.find_index(symbolizer.get_pc_in(module, reference)?)?;
                function.get_frame_registers(index, symbolizer.get_module(module).symbols.as_ref().ok()?.get_imports())
                    [0]
            }
        };
        let address = base.add_offset(offset);
        if !self.frames.contains_key(&site) {
            let frame = self.analyse_frame(symbolizer, site).unwrap_or_default();
            self.frames.insert(site, frame);
        }
        // An inlined function's parameter can share the slot of its argument, which comes first.
        let mut pieces = self.frames[&site].iter();
        let (variable, inner) =
            pieces.find_map(|(piece, variable, bytes)| Some((variable, piece.find_offset(address, *bytes)?)))?;
        Some((DeclaredVariable::new(symbolizer, module, variable.clone())?, inner))
    }

    /// As [`Self::find_local`], for the instruction's own operand `[rsp + displacement]`.
    pub fn find_slot(&mut self, symbolizer: &Symbolizer, site: SiteId) -> Option<(DeclaredVariable, u64)> {
        let (_, function, index) = self.find_instruction(symbolizer, site)?;
        let instruction = &function.instructions[index];
        let is_slot = instruction.memory_base() == Register::RSP && instruction.stack_pointer_increment() == 0;
        is_slot.then(|| self.find_local(symbolizer, site, Some(site), instruction.memory_displacement64() as i64))?
    }

    fn find_instruction(&mut self, symbolizer: &Symbolizer, id: SiteId) -> Option<(ModuleId, Rc<Function>, usize)> {
        let site = symbolizer.get_site(id);
        let (module, pc) = site.module.zip(site.pc).filter(|_| site.location.line.is_some())?;
        (self.functions.decoded_count + self.evaluation_count < MAX_WORK).then_some(())?;
        let function = self.functions.get_function(symbolizer, module, pc)?;
        function.find_index(pc).map(|index| (module, function, index))
    }

    fn analyse_frame(&mut self, symbolizer: &Symbolizer, site: SiteId) -> Option<Frame> {
        let (module, function, index) = self.find_instruction(symbolizer, site)?;
        let pc = function.instructions[index].ip();
        let symbols = symbolizer.get_module(module).symbols.as_ref().ok()?;
        let entries = symbols.get_entries()?;
        let instances = symbols.list_instances(pc);
        let frame_base = &instances.first()?.frame_base;
        let [stack_pointer, frame_pointer] = function.get_frame_registers(index, symbols.get_imports());
        let mut machine = Machine::new_at_frame(symbols.get_imports(), stack_pointer, frame_pointer);
        let frame_terms = [stack_pointer.term, frame_pointer.term, Term::from_entry(Register::RSP)];
        let mut pieces = Vec::new();
        // A pointer's name is that of the data that it points to.
        let variables = instances.iter().flat_map(|instance| &instance.variables);
        for variable in variables.filter(|variable| !is_handle(entries, variable.type_id)) {
            let ranges = entries.list_locations(variable);
            self.evaluation_count += 1 + ranges.len() as u64 / 16;
            let mut ranges = ranges.iter();
            let is_live = |code: Option<_>| {
                code.map_or_else(|| variable.is_in_scope(pc), |code| std::ops::Range::contains(code, &pc))
            };
            let Some(range) = ranges.find(|range| is_live(range.code.as_ref())) else { continue };
            let in_frame = evaluate_location(&range.operators, frame_base, &mut machine).into_iter();
            let in_frame = in_frame.filter(|piece| piece.is_in_memory && frame_terms.contains(&piece.value.term));
            pieces.extend(in_frame.map(|piece| (piece, variable.clone(), entries.get_size(variable.type_id))));
        }
        Some(pieces)
    }
}

impl Symbolizer {
    /// The debug information's variable at `address` of `module`, and the offset in it. `user` is code that accesses it.
    pub fn find_global_variable(
        &self,
        module: ModuleId,
        address: u64,
        user: SiteId,
    ) -> Option<(DeclaredVariable, u64)> {
        let symbols = self.get_module(module).symbols.as_ref().ok().filter(|_| self.get_module(module).is_user_code)?;
        let (variable, start) = symbols.find_static_variable((false, address), self.get_pc_in(module, user))?;
        Some((DeclaredVariable::new(self, module, Rc::new(variable))?, address - start))
    }

    /// The variable of the executable `module` that is `distance` bytes below the thread pointer, and the offset in it.
    pub fn find_thread_local(&self, module: ModuleId, distance: u64, user: SiteId) -> Option<(DeclaredVariable, u64)> {
        let symbols = self.get_module(module).symbols.as_ref().ok()?;
        let address = symbols.measure_thread_local_block()?.checked_sub(distance)?;
        if let Some((variable, start)) = symbols.find_static_variable((true, address), self.get_pc_in(module, user)) {
            return Some((DeclaredVariable::new(self, module, Rc::new(variable))?, address - start));
        }
        let table = symbols.thread_locals.get_or_init(|| symbols.load_symbol_table(SymbolKind::Tls));
        let (name, range) = table.find_symbol(address);
        let size_bytes = Some(range.end - range.start);
        let variable = DeclaredVariable { name: demangle(name?).into(), data_type: None, size_bytes, entry: None };
        Some((variable, address - range.start))
    }

    /// The call of the small inlined function that the atomic instruction at `id` is in. Such a function gets its operand
    /// from the caller, so that is the line to change.
    pub fn find_atomic_wrapper_call(&self, id: SiteId) -> Option<Arc<Location>> {
        let site = self.get_site(id);
        let (module, pc) = site.module.zip(site.pc).filter(|_| !site.inlined_into.is_empty())?;
        let symbols = self.get_module(module).symbols.as_ref().ok()?;
        let entries = symbols.get_entries()?;
        let instances = symbols.list_instances(pc);
        let is_atomic =
            |instruction: Instruction| instruction.has_lock_prefix() || instruction.mnemonic() == Mnemonic::Xchg;
        let is_wrapper = |instance: &Instance| {
            (1..=MAX_WRAPPER_BYTES).contains(&instance.inlined_bytes)
                && instance.variables.iter().any(|found| found.is_parameter && entries.holds_pointer(found.type_id))
        };
        symbols.decode_from(pc).next().is_some_and(is_atomic).then_some(())?;
        // The frames are innermost first. The first that is not a wrapper has the call.
        let frames = symbols.find_frames(FileAddress(pc));
        let is_own = |frame: &crate::Frame| (&frame.file, frame.line) == (&site.location.file, site.location.line);
        let own_index = frames.iter().position(is_own)?;
        let wrapper_count = instances.iter().rev().skip(own_index).take_while(|instance| is_wrapper(instance)).count();
        let call = site.inlined_into.get(wrapper_count.min(site.inlined_into.len()).checked_sub(1)?)?;
        Some(call.location.clone())
    }

    fn get_pc_in(&self, module: ModuleId, site: SiteId) -> Option<u64> {
        self.get_site(site).pc.filter(|_| self.get_site(site).module == Some(module))
    }
}

impl ElfModule {
    /// The unit of the code at `user_pc` is searched first.
    pub(super) fn find_static_variable(&self, address: (bool, u64), user_pc: Option<u64>) -> Option<(Variable, u64)> {
        let info = self.get_dwarf()?;
        info.entries.find_static_variable(&info.dwarf, user_pc.and_then(|pc| info.find_unit_number(pc)), address)
    }

    /// The name of the global that starts at `address`, from the symbol table.
    pub(super) fn find_global_start(&self, address: u64) -> Option<String> {
        let (name, range) = self.find_global(FileAddress(address));
        name.filter(|_| range.start == address)
    }

    /// How far below the thread pointer an executable's thread-local segment starts, by the x86-64 TLS ABI.
    fn measure_thread_local_block(&self) -> Option<u64> {
        let segment = self.file.read_headers()?.1.iter().find(|segment| segment.p_type(LittleEndian) == PT_TLS)?;
        let start = segment.p_vaddr(LittleEndian);
        let end = start.checked_add(segment.p_memsz(LittleEndian))?;
        Some(end.checked_next_multiple_of(segment.p_align(LittleEndian).max(1))? - start)
    }
}
