//! Names a heap block by the variable that receives it, in the outermost function that the pointer reaches.
//!
//! The machine code shows how the pointer passes through each frame of the allocator's stack, and the debug information
//! which variables then hold it. [`level`] chooses among those, with the source text as a second opinion.

mod level;
mod source_text;

use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use stridescope_profile::{Location, Name};

use self::level::{Level, PartialName};
use self::source_text::SourceText;
use super::bindings::{Bindings, Candidate};
use super::path::Path;
use super::statement::Escape;
use super::{AllocatingCall, DataType, FunctionCache};
use crate::dwarf::{Entries, Instance};
use crate::flow::{Callee, Holder, Machine, Term, trace_block};
use crate::{FileAddress, Frame, ModuleId, Role, SiteId, Symbolizer};

/// In decoded and executed instructions, and entries of debug information. Past the first limit, only large blocks get
/// a name, and past the second none does.
const MAX_WORK: [u64; 2] = [1_000_000, 10_000_000];
const LARGE_BLOCK_BYTES: u64 = 64 << 10;

/// Without debug information, a smaller block is not worth tracing to a global's symbol.
const MIN_SYMBOL_BLOCK_BYTES: u64 = 1 << 10;

/// What other steps count as, in instructions.
const WORK_PER_STATEMENT: u64 = 400;
const WORK_PER_LEVEL: u64 = 20;
const READS_PER_WORK: u64 = 2;

#[derive(Clone)]
pub struct AllocationName {
    pub variable: Name,
    /// The line that has the last part of the name.
    pub location: Arc<Location>,
    pub data_type: Option<DataType>,
    pub calls: Vec<AllocatingCall>,
}

#[derive(Default)]
pub struct AllocationNamer {
    functions: FunctionCache,
    traces: FxHashMap<(ModuleId, u64, Vec<Holder>), Rc<FrameTrace>>,
    sources: SourceText,
    work: u64,
    /// Whether a block has no name because the work limit was reached.
    pub is_exhausted: bool,
}

/// What happens to the block in one frame.
#[derive(Default)]
struct FrameTrace {
    /// How its caller reaches the block.
    holders: Vec<Holder>,
    /// The inline chain, outermost first. Empty in a library.
    frames: Vec<Frame>,
    /// One for each of `frames`, or none.
    instances: Vec<Rc<Instance>>,
    candidates: Vec<Candidate>,
    /// The global that it stores the block in, for a module without debug information.
    symbol: Option<String>,
    /// The address that the call goes to.
    callee: Option<u64>,
}

impl AllocationNamer {
    /// `stack` starts at the call of the allocator.
    pub fn name_allocation(&mut self, symbolizer: &Symbolizer, stack: &[SiteId], bytes: u64) -> Option<AllocationName> {
        let frame_count = stack.iter().rposition(|&site| symbolizer.is_user_code(site))? + 1;
        let has_lines = stack.iter().any(|&site| symbolizer.get_site(site).location.line.is_some());
        (has_lines || bytes >= MIN_SYMBOL_BLOCK_BYTES).then_some(())?;
        let work = self.work + self.functions.decoded_count + WORK_PER_STATEMENT * self.sources.statement_count;
        if work > MAX_WORK[usize::from(bytes >= LARGE_BLOCK_BYTES)] {
            self.is_exhausted = true;
            return None;
        }
        let mut holders = vec![Holder::new_result()];
        let mut name = None::<PartialName>;
        let mut escape = Some(Escape::Unknown);
        let mut callee_site = None;
        let mut calls = Vec::new();
        for &site_id in &stack[..frame_count] {
            let site = symbolizer.get_site(site_id);
            let Some((module, pc)) = site.module.zip(site.pc) else { break };
            if !holders.is_empty() {
                calls.push(AllocatingCall { position: (module, pc), holders: holders.clone() });
            }
            let trace = self.trace_call(symbolizer, (module, pc), site.role, callee_site, holders);
            let entries = symbolizer.get_module(module).symbols.as_ref().ok().and_then(|symbols| symbols.get_entries());
            let mut locations = symbolizer.list_user_locations([site_id]).peekable();
            for (index, frame) in trace.frames.iter().enumerate().rev() {
                let is_same = |location: &&Arc<Location>| (&location.file, location.line) == (&frame.file, frame.line);
                let Some(location) = locations.next_if(is_same) else { continue };
                self.work += WORK_PER_LEVEL;
                let level = Level { symbolizer, module, pc, entries, location, trace: &trace, index };
                (name, escape) = level.extend_name(name, escape, &mut self.sources);
                if name.as_ref().is_some_and(|name| name.is_linked_node) {
                    return name?.into_name(Vec::new());
                }
            }
            if let Some(symbol) = trace.symbol.as_deref().filter(|_| name.is_none()) {
                let path = Path { root: symbol.into(), steps: Vec::new() };
                name = Some(PartialName::new_untyped(path, site.location.clone()));
            }
            holders = trace.holders.clone();
            callee_site = Some((module, pc));
            if holders.is_empty() && escape.is_none() {
                break;
            }
        }
        name?.into_name(calls)
    }

    /// Also traces a function that the call has passed through by a tail call, which has left no frame.
    fn trace_call(
        &mut self,
        symbolizer: &Symbolizer,
        call: (ModuleId, u64),
        role: Role,
        callee_site: Option<(ModuleId, u64)>,
        mut holders: Vec<Holder>,
    ) -> Rc<FrameTrace> {
        let trace = self.get_trace(symbolizer, call, role, holders.clone());
        let find_start = |(module, pc): (ModuleId, u64)| {
            symbolizer.get_module(module).symbols.as_ref().ok()?.find_function_start(FileAddress(pc))
        };
        let actual = callee_site.filter(|&(module, _)| module == call.0).and_then(find_start);
        let Some((target, actual)) = trace.callee.zip(actual).filter(|(target, actual)| target != actual) else {
            return trace;
        };
        match self.functions.get_function(symbolizer, call.0, target).and_then(|found| found.find_tail_call(actual)) {
            Some(jump) => holders = self.get_trace(symbolizer, (call.0, jump), Role::Library, holders).holders.clone(),
            None => holders.retain(Holder::is_result),
        }
        self.get_trace(symbolizer, call, role, holders)
    }

    fn get_trace(
        &mut self,
        symbolizer: &Symbolizer,
        (module, pc): (ModuleId, u64),
        role: Role,
        holders: Vec<Holder>,
    ) -> Rc<FrameTrace> {
        let key = (module, pc, holders);
        if let Some(trace) = self.traces.get(&key) {
            return trace.clone();
        }
        let trace = self.trace_frame(symbolizer, (module, pc), role, &key.2).unwrap_or_default();
        self.traces.entry(key).or_insert(Rc::new(trace)).clone()
    }

    fn trace_frame(
        &mut self,
        symbolizer: &Symbolizer,
        (module, pc): (ModuleId, u64),
        role: Role,
        holders: &[Holder],
    ) -> Option<FrameTrace> {
        let symbols = symbolizer.get_module(module).symbols.as_ref().ok()?;
        let no_entries = Entries::default();
        let entries = (role == Role::User).then(|| symbols.get_entries()).flatten().unwrap_or(&no_entries);
        let read_count = entries.get_read_count();
        let mut trace = FrameTrace::default();
        if role == Role::User {
            trace.frames = symbols.find_frames_with_line(FileAddress(pc));
            trace.frames.reverse();
            trace.instances = symbols.list_instances(pc);
            if trace.instances.len() != trace.frames.len() {
                trace.instances.clear();
            }
        }
        let function = self.functions.get_function(symbolizer, module, pc);
        let Some((function, call)) = function.as_ref().and_then(|function| Some((function, function.find_index(pc)?)))
        else {
            // A library's unnamed function most likely passes on its callee's result.
            trace.holders = holders.iter().filter(|holder| holder.is_result()).cloned().collect();
            return Some(trace);
        };
        trace.callee = function.get_callee(call).and_then(Callee::get_address);
        if !holders.is_empty() {
            let call_lines: Vec<_> = trace.frames.iter().map(|frame| frame.line).collect();
            let mut bindings = Bindings::new(entries, &trace.instances, &call_lines);
            let mut machine = Machine::new(symbols.get_imports());
            let (holders, step_count) = trace_block(function, call, holders, &mut machine, &mut bindings);
            trace.holders = holders;
            self.work += step_count as u64;
            if !trace.instances.is_empty() {
                let find_global = |address| symbols.find_static_variable((false, address), Some(pc));
                trace.candidates = bindings.list_candidates(&machine, &find_global);
            } else if role == Role::User {
                let mut stores = machine.list_holders(Term::BLOCK).filter(|(address, _)| address.term == Term::MODULE);
                trace.symbol = stores.find_map(|(address, _)| symbols.find_global_start(address.offset as u64));
            }
        }
        self.work += (entries.get_read_count() - read_count) / READS_PER_WORK;
        Some(trace)
    }
}
