//! Adds locations and objects to the detector's results, and appends the accesses to fixed addresses.

use std::collections::BTreeMap;

use crate::state::heap::AccessQuery;
use crate::{CodeFacts, DataName, Member, ObjectId, Position};
use rustc_hash::FxHashSet;
use stridescope_profile::{AccessStream, AddressSource, DataObject, InstructionCount, Pattern};

use stridescope_protocol::region::RegionTag;
use stridescope_x86::plan::Extent;

use super::block::{BlockOperand, Blocks};
use super::{Instance, ThreadAccesses};
use crate::analyses::access::attribute_stream;
use crate::dataflow::Width;
use crate::state::Process;
use crate::state::SharedState;
use stridescope_symbols::{BoundedStackBuilder, SiteId, Symbolizer};

impl ThreadAccesses {
    /// `on_stream` also gets the counter of the stream's loop.
    pub fn emit_streams(
        &self,
        process: &Process,
        blocks: &Blocks,
        shared: &SharedState,
        on_stream: &mut dyn FnMut(AccessStream, RegionTag, u32),
    ) {
        let symbolizer = &shared.symbolizer;
        let mut stacks = BoundedStackBuilder::default();
        let mut emit_stream =
            |mut stream: AccessStream, operand: &BlockOperand, instance: &Instance, object: Option<DataObject>| {
                let site = operand.site;
                let counter = instance.get_loop_counter(operand);
                stream.source_loop = shared.loops.get_loop(self.loop_counts.get_loop(counter));
                attribute_stream(&mut stream, site, instance.caller, symbolizer);
                stream.object = object;
                let attributed = symbolizer.get_attributed_site(site, instance.caller);
                stream.callers =
                    stacks.build_callers(site, attributed, instance.context.get_dominant_calls(), symbolizer);
                on_stream(stream, instance.region, counter);
            };
        let operand = |site: u32| {
            let (instance, index) = self.sites[site as usize];
            (&self.instances[instance as usize], usize::from(index))
        };
        let facts = |site| self.get_facts(site, blocks, symbolizer);
        let find_name = |member: &Member, object: ObjectId, positions: &[Position]| {
            let (instance, index) = operand(member.site);
            let site = blocks.get(instance.block).operands[index].site;
            let query = AccessQuery { symbolizer, program: process.layout.program, site, object, bytes: member.bytes };
            if object == ObjectId::UNKNOWN {
                return DataName {
                    variable: shared.object_table.infer_origin(
                        symbolizer,
                        instance.get_attributed_site(site, symbolizer),
                        member.op,
                    ),
                    field: None,
                };
            }
            shared.object_table.name_stream(query, positions, member.offset.into())
        };
        let get_loop = |site| {
            let (instance, index) = operand(site);
            instance.get_loop_counter(&blocks.get(instance.block).operands[index])
        };
        self.detector.emit_named_summaries(&facts, &find_name, &get_loop, &mut |mut summary| {
            // Blocks that are freed and allocated again at other addresses are still one array.
            if let Some(peak_bytes) = process.heap.get_peak_bytes(summary.object).filter(|_| !summary.is_inferred) {
                summary.stream.footprint_bytes = summary.stream.footprint_bytes.map(|bytes| bytes.min(peak_bytes));
            }
            let (instance, index) = operand(summary.site);
            // One sampled address shows no pattern. In an exact run it is the complete stream.
            if shared.settings.is_exact || summary.is_classified {
                let object = summary.variable.or_else(|| shared.object_table.get_object(summary.object));
                let object = object.map(|object| if summary.is_inferred { object.to_inferred() } else { object });
                emit_stream(summary.stream, &blocks.get(instance.block).operands[index], instance, object);
            }
        });

        let mut fixed_accesses = Vec::new();
        for instance in self.instances.iter().filter(|instance| instance.executions > 0) {
            for (operand, &object) in blocks.get(instance.block).list_fixed_operands().zip(&instance.fixed_objects) {
                let attributed = instance.get_attributed_site(operand.site, symbolizer);
                let lines = (
                    symbolizer.get_site(attributed).line,
                    symbolizer.get_site(operand.site).line,
                    instance.get_loop_counter(operand),
                    instance.region,
                );
                let program = process.layout.program;
                let query = AccessQuery { symbolizer, program, site: operand.site, object, bytes: operand.plan.bytes };
                let module = process.heap.find_module(operand.plan.address.displacement);
                let name = shared.object_table.name_fixed_operand(query, &operand.plan.address, module);
                fixed_accesses.extend(operand.list_ops().map(|op| {
                    let key = (lines, op, object, name.variable.clone(), operand.get_nominal_element_bytes());
                    (key, instance, operand, name.field.clone())
                }));
            }
        }
        fixed_accesses.sort_by(|a, b| a.0.cmp(&b.0));
        for group in fixed_accesses.chunk_by(|a, b| a.0 == b.0) {
            let ((_, op, object, ref variable, element_bytes), instance, operand, _) = group[0];
            let mut stream = AccessStream::new(op, Pattern::Uniform, element_bytes.into());
            stream.stride_bytes = Some(0);
            stream.address_source = Some(AddressSource::Computed);
            let mut counts = BTreeMap::<_, (u64, u64)>::new();
            for (_, instance, operand, field) in group {
                let pc = symbolizer.get_site(instance.get_attributed_site(operand.site, symbolizer)).pc;
                let (accesses, bytes) = counts.entry((pc, field.clone())).or_default();
                stream.recorded += instance.executions;
                let executions = instance.weighted_executions.round() as u64;
                *accesses = accesses.saturating_add(executions);
                *bytes = bytes.saturating_add(executions.saturating_mul(operand.plan.bytes.into()));
            }
            stream.instructions = counts
                .into_iter()
                .map(|((pc, field), (accesses, bytes))| InstructionCount { pc, field, accesses, bytes })
                .collect();
            emit_stream(stream, operand, instance, variable.clone().or_else(|| shared.object_table.get_object(object)));
        }
    }

    /// The instance and operand of each vector move that copies one structure.
    pub(super) fn find_structure_copies(&self, blocks: &Blocks, symbolizer: &Symbolizer) -> FxHashSet<(u32, u16)> {
        let sites = self.detector.find_structure_copies(&|site| self.get_facts(site, blocks, symbolizer));
        sites.into_iter().map(|site| self.sites[site as usize]).collect()
    }

    fn get_facts(&self, site: u32, blocks: &Blocks, symbolizer: &Symbolizer) -> CodeFacts {
        let (instance, index) = self.sites[site as usize];
        collect_facts(&self.instances[instance as usize], index.into(), blocks, symbolizer)
    }
}

impl Instance {
    pub(super) fn get_loop_counter(&self, operand: &BlockOperand) -> u32 {
        self.loop_counters[usize::from(operand.loop_part)]
    }

    fn get_attributed_site(&self, site: SiteId, symbolizer: &Symbolizer) -> SiteId {
        symbolizer.get_attributed_site(site, self.caller)
    }
}

impl BlockOperand {
    pub(super) fn get_nominal_element_bytes(&self) -> u16 {
        let (Width::Known(bytes) | Width::Nominal(bytes)) = self.width;
        bytes
    }
}

fn collect_facts(instance: &Instance, index: usize, blocks: &Blocks, symbolizer: &Symbolizer) -> CodeFacts {
    let block = blocks.get(instance.block);
    let operand = &block.operands[index];
    let evidence = block.flow.as_ref().map(|flow| flow.evidence[index]).unwrap_or_default();
    let facts = evidence.to_code_facts(operand.width, operand.plan.bytes);
    let is_repeated = matches!(operand.plan.extent, Extent::Repeated { .. });
    CodeFacts {
        pc: symbolizer.get_site(instance.get_attributed_site(operand.site, symbolizer)).pc,
        column: symbolizer.get_site(operand.site).column,
        stride_source: if is_repeated { Some(AddressSource::Computed) } else { facts.stride_source },
        is_frame_relative: operand.plan.is_frame_relative,
        ..facts
    }
}
