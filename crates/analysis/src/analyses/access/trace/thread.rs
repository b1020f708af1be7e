//! Passes one thread's events to the pattern detector, and symbolizes the resulting streams.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use stridescope_profile::{AccessStream, Location, Op, Pattern};
use stridescope_symbols::{ANONYMOUS_LINE_BYTES, Role, SiteId};

use super::instruction::{self, Base, InstructionFlow};
use super::{AccessKey, Event, Kind, LocatedInstruction, TracedProcess};
use crate::analyses::access::attribute_stream;
use crate::analyses::access::budget::{DATAFLOW_EXECUTIONS, Executions, SegmentBudget};
use crate::dataflow::{DataflowTracker, OperandUse, Width};
use crate::{CodeFacts, Detector, Member, ObjectId, ObjectResolver, OrderedAccess, StreamId};

/// The stack is assumed to extend this far below and above the first address that is known to be on it.
const STACK_EXTENT_BYTES: [u64; 2] = [7 << 20, 1 << 16];

#[derive(Default)]
pub struct TraceAccesses {
    detector: Detector,
    sites: Vec<Site>,
    /// Library code has a site for each call in the user's code.
    site_numbers: FxHashMap<(AccessKey, Option<u64>), u32>,
    lines: FxHashMap<(u64, Option<u64>), u32>,
    /// The last instruction and its length.
    last: (u64, u16),
    caller: Option<(u64, u16)>,
    /// For each instruction that has jumped: `None` outside the user's code, else whether it calls.
    jumps: FxHashMap<(u64, u64), Option<bool>>,
    stack: Range<u64>,
    instruction_flows: Vec<InstructionFlow>,
    flow_indices: FxHashMap<u64, Option<u32>>,
    budget: SegmentBudget,
    /// The distinct sites of the current batch.
    batch_sites: Vec<u32>,
    /// The site of each access in the current batch.
    batch: Vec<u32>,
}

struct Site {
    key: AccessKey,
    instruction_site: LocatedInstruction,
    caller: Option<LocatedInstruction>,
    width: Option<Width>,
    base: Base,
    is_library: bool,
    /// Before the current batch, and in it.
    accesses: u64,
    batch_accesses: u32,
    segment_executions: u64,
    /// The site that followed it last time, which avoids the lookup in a loop.
    successor: u32,
}

/// Resolves the addresses of one thread.
struct ThreadMemory<'a, P> {
    process: &'a mut P,
    stack: Range<u64>,
}

impl<P: TracedProcess> ObjectResolver for ThreadMemory<'_, P> {
    #[inline]
    fn get_version(&self) -> u64 {
        2 * self.process.get_version() + u64::from(self.stack.is_empty())
    }

    fn find_object(&mut self, address: u64) -> (ObjectId, Range<u64>) {
        match self.process.find_global(address) {
            (ObjectId::UNKNOWN, _) if self.stack.contains(&address) => (ObjectId::STACK, self.stack.clone()),
            (ObjectId::UNKNOWN, range) if address < self.stack.start => {
                (ObjectId::UNKNOWN, range.start..range.end.min(self.stack.start))
            }
            (ObjectId::UNKNOWN, range) => (ObjectId::UNKNOWN, range.start.max(self.stack.end)..range.end),
            global => global,
        }
    }
}

impl TraceAccesses {
    /// Returns how many sites were new.
    pub fn add_events(
        &mut self,
        events: &[Event],
        process: &mut impl TracedProcess,
        flow: &mut DataflowTracker,
    ) -> usize {
        let old_sites = self.sites.len();
        let has_files = process.get_version() > 0;
        let memory = &mut ThreadMemory { process, stack: self.stack.clone() };
        let mut last = self.last;
        let mut number = 0;
        self.batch.clear();
        for event in events {
            if event.kind == Kind::Instruction {
                if has_files && event.address != last.0.wrapping_add(last.1.into()) {
                    self.track_jump(last, memory.process);
                }
                last = (event.address, event.bytes);
                continue;
            }
            let key = AccessKey {
                pc: last.0,
                op: if event.kind == Kind::Load { Op::Load } else { Op::Store },
                bytes: event.bytes,
            };
            let expected = self.sites.get(number).map_or(0, |site| site.successor as usize);
            number = match self.sites.get(expected) {
                Some(site)
                    if site.key == key && !(site.is_library && self.caller.is_some()) && site.caller.is_none() =>
                {
                    expected
                }
                _ => self.find_site(number, key, last.1, event.address, memory),
            };
            let site = &mut self.sites[number];
            if site.batch_accesses == 0 {
                self.batch_sites.push(number as u32);
            }
            site.batch_accesses += 1;
            self.detector.add_address(StreamId(number as u32), event.address, memory);
            self.batch.push(number as u32);
        }
        self.last = last;
        self.stack = memory.stack.clone();
        let executions = self.batch_sites.iter().map(|&number| {
            let site = &self.sites[number as usize];
            let total = site.accesses + u64::from(site.batch_accesses);
            Executions { total, in_segments: site.segment_executions, in_batch: site.batch_accesses as usize }
        });
        if self.budget.request_segment(executions, true) {
            self.replay_segment(events, memory, flow);
        }
        for number in self.batch_sites.drain(..) {
            let site = &mut self.sites[number as usize];
            site.accesses += u64::from(std::mem::take(&mut site.batch_accesses));
        }
        self.sites.len() - old_sites
    }

    #[inline]
    fn track_jump(&mut self, (pc, length): (u64, u16), process: &mut impl TracedProcess) {
        let calls = *self.jumps.entry((pc, process.get_version())).or_insert_with(|| {
            let located = process.locate_instruction(pc, length);
            process
                .get_symbolizer()
                .is_user_code(process.get_site(located))
                .then(|| process.decode_instruction(pc, length).is_some_and(|jump| instruction::may_call(&jump)))
        });
        if let Some(calls) = calls {
            self.caller = calls.then_some((pc, length));
        }
    }

    #[inline(never)]
    fn find_site(
        &mut self,
        previous: usize,
        key: AccessKey,
        length: u16,
        address: u64,
        memory: &mut ThreadMemory<impl TracedProcess>,
    ) -> usize {
        let mut number = self.intern_site(key, length, None, memory.process);
        if let Some(previous) = self.sites.get_mut(previous) {
            previous.successor = number as u32;
        }
        if self.sites[number].is_library && self.caller.is_some() {
            number = self.intern_site(key, length, self.caller, memory.process);
        }
        if memory.stack.is_empty() && self.sites[number].base == Base::StackPointer {
            memory.stack = address.saturating_sub(STACK_EXTENT_BYTES[0])..address.saturating_add(STACK_EXTENT_BYTES[1]);
        }
        number
    }

    fn intern_site(
        &mut self,
        key: AccessKey,
        length: u16,
        caller: Option<(u64, u16)>,
        process: &mut impl TracedProcess,
    ) -> usize {
        let new_number = self.sites.len() as u32;
        let call = caller.map(|(pc, _)| pc);
        let number = *self.site_numbers.entry((key, call)).or_insert(new_number);
        if number == new_number {
            let instruction_site = process.locate_instruction(key.pc, length);
            let instruction = process.decode_instruction(key.pc, length);
            let site = process.get_symbolizer().get_site(process.get_site(instruction_site));
            let is_library = site.role == Role::Library;
            let line = if site.module.is_some() { site.line.into() } else { !(key.pc / ANONYMOUS_LINE_BYTES) };
            let next_line = self.lines.len() as u32;
            let line = *self.lines.entry((line, call)).or_insert(next_line);
            self.detector.add_stream(vec![Member { site: new_number, line, op: key.op, offset: 0, bytes: key.bytes }]);
            self.sites.push(Site {
                key,
                instruction_site,
                caller: caller.map(|(pc, length)| process.locate_instruction(pc, length)),
                width: instruction.map(|instruction| Width::from_instruction(&instruction, key.bytes)),
                base: instruction.map_or(Base::Other, |instruction| instruction::classify_base(&instruction, key.op)),
                is_library,
                accesses: 0,
                batch_accesses: 0,
                segment_executions: 0,
                successor: 0,
            });
        }
        number as usize
    }

    /// Passes the batch to the cache model, and to the dataflow analysis if the code is known.
    fn replay_segment(
        &mut self,
        events: &[Event],
        memory: &mut ThreadMemory<impl TracedProcess>,
        flow: &mut DataflowTracker,
    ) {
        let accesses = events.iter().enumerate().filter(|(_, event)| event.kind != Kind::Instruction);
        let mut ordered_accesses = Vec::with_capacity(self.batch.len());
        let mut dataflow_range = None;
        for ((index, event), &number) in accesses.zip(&self.batch) {
            let site = &mut self.sites[number as usize];
            site.segment_executions += 1;
            if site.segment_executions <= DATAFLOW_EXECUTIONS.into() && site.width.is_some() {
                dataflow_range.get_or_insert(index.saturating_sub(64)..0).end = events.len().min(index + 64);
            }
            if !(matches!(site.base, Base::StackPointer | Base::FramePointer) && self.stack.contains(&event.address)) {
                ordered_accesses.push(OrderedAccess {
                    stream: StreamId(number),
                    member: 0,
                    bytes: event.bytes,
                    address: event.address,
                });
            }
        }
        self.detector.observe_segment(&ordered_accesses, memory);
        if let Some(dataflow_range) = dataflow_range {
            self.track_dataflow(&events[dataflow_range], memory.process, flow);
        }
    }

    fn track_dataflow(&mut self, events: &[Event], process: &impl TracedProcess, flow: &mut DataflowTracker) {
        flow.start_segment();
        for events in events
            .chunk_by(|_, next| next.kind != Kind::Instruction)
            .filter(|events| events[0].kind == Kind::Instruction)
        {
            let Event { address: pc, bytes: length, .. } = events[0];
            let number = *self.flow_indices.entry(pc).or_insert_with(|| {
                self.instruction_flows.push(InstructionFlow::new(&process.decode_instruction(pc, length)?));
                Some(self.instruction_flows.len() as u32 - 1)
            });
            let Some(number) = number else { continue };
            let InstructionFlow { flow: block, bases, is_indexed } = &mut self.instruction_flows[number as usize];
            flow.execute_block(number, block, |operand| {
                let event = events.iter().find(|event| event.kind == [Kind::Load, Kind::Store][operand])?;
                let is_variable = bases[operand] != Base::Other && self.stack.contains(&event.address);
                Some(OperandUse {
                    address: event.address,
                    bytes: event.bytes,
                    loads: operand == 0,
                    stores: operand == 1,
                    is_indexed: *is_indexed,
                    is_variable,
                })
            });
        }
        flow.finish_segment().for_each(|(instruction_flow, operand, bytes)| {
            self.instruction_flows[instruction_flow as usize].flow.set_element_bytes(operand, bytes)
        });
    }

    /// The load count and the store count.
    pub fn count_accesses(&self) -> [u64; 2] {
        [Op::Load, Op::Store]
            .map(|op| self.sites.iter().filter(|site| site.key.op == op).map(|site| site.accesses).sum())
    }

    /// `on_site` gets the pattern of each instruction, or `None` if it has too few executions.
    pub fn emit_streams(
        &self,
        process: &impl TracedProcess,
        on_site: &mut impl FnMut(AccessKey, &Arc<Location>, Option<Pattern>),
        on_stream: &mut dyn FnMut(AccessStream),
    ) {
        let symbolizer = process.get_symbolizer();
        let get_caller = |site: &Site| site.caller.map_or(SiteId::UNKNOWN, |caller| process.get_site(caller));
        let attributed =
            |site: &Site| symbolizer.get_attributed_site(process.get_site(site.instruction_site), get_caller(site));
        // Site numbers replace addresses, so that each instruction of a stream maps back to its site.
        let facts = |number: u32| CodeFacts {
            pc: Some(number.into()),
            ..self.collect_facts(&self.sites[number as usize], process)
        };
        self.detector.emit_summaries(&facts, &mut |summary| {
            let first = &self.sites[summary.site as usize];
            let mut stream = summary.stream;
            for count in &mut stream.instructions {
                let site = &self.sites[count.pc.unwrap_or(0) as usize];
                on_site(
                    site.key,
                    &symbolizer.get_site(process.get_site(site.instruction_site)).location,
                    summary.is_classified.then_some(stream.pattern),
                );
                count.pc = symbolizer.get_site(attributed(site)).pc.or(Some(site.key.pc));
            }
            attribute_stream(&mut stream, process.get_site(first.instruction_site), get_caller(first), symbolizer);
            stream.object = process.get_object(summary.object);
            if stream.sum_bytes() == 0 {
                stream.element_bytes = 0;
            }
            on_stream(stream);
        });
    }

    fn collect_facts(&self, site: &Site, process: &impl TracedProcess) -> CodeFacts {
        let Some(width) = site.width.filter(|_| !process.is_mismatched(site.instruction_site)) else {
            return CodeFacts::default();
        };
        let instruction_flow = self
            .flow_indices
            .get(&site.key.pc)
            .copied()
            .flatten()
            .map(|instruction_flow| &self.instruction_flows[instruction_flow as usize]);
        let evidence = instruction_flow
            .map(|instruction_flow| instruction_flow.flow.evidence[usize::from(site.key.op == Op::Store)])
            .unwrap_or_default();
        CodeFacts {
            column: process.get_symbolizer().get_site(process.get_site(site.instruction_site)).column,
            is_frame_relative: matches!(site.base, Base::StackPointer | Base::FramePointer),
            ..evidence.to_code_facts(width, site.key.bytes)
        }
    }
}
