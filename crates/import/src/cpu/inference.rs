//! Infers the load address of a position-independent executable from the lengths of traced instructions.
//!
//! A load address is a multiple of the page size. So for a page of the trace there are only as many
//! candidates as the file has pages of code, and at a wrong one the lengths soon mismatch.

use iced_x86::{Mnemonic, OpKind};
use rustc_hash::FxHashMap;
use stridescope_analysis::trace::{Event, Kind, decode_instruction};
use stridescope_symbols::{ElfModule, FileAddress};

const PAGE_BYTES: u64 = 4096;

/// One instruction in five has the right length by chance. Larger files need more than this.
const MIN_MATCH_COUNT: usize = 5;

/// Libraries share their start-up code with the executable, but not this much of it.
const CERTAIN_MATCH_COUNT: usize = 64;

/// The maximum number of batches in which a page is tested.
const MAX_ATTEMPTS: u8 = 4;

#[derive(Default)]
pub struct Inference {
    attempts: FxHashMap<u64, u8>,
}

/// An instruction's address and length, and whether it accessed memory.
type TracedInstruction = (u64, u16, bool);

impl Inference {
    /// A bias that matches `events`, and whether it is certain.
    pub fn search_bias(
        &mut self,
        file: &ElfModule,
        events: &[Event],
        is_mapped: impl Fn(u64) -> bool,
    ) -> Option<(u64, bool)> {
        let list_instructions =
            || events.iter().enumerate().filter(|(_, event)| event.kind == Kind::Instruction && event.bytes > 0);
        let mut previous_page = None;
        let mut pages: Vec<_> = list_instructions()
            .map(|(_, event)| event.address & !(PAGE_BYTES - 1))
            .filter(|&page| previous_page.replace(page) != Some(page))
            .collect();
        pages.sort_unstable();
        pages.dedup();
        pages.retain(|&page| !is_mapped(page) && self.attempts.get(&page) != Some(&MAX_ATTEMPTS));
        pages.first()?;
        let has_memory_access = |index: usize| events.get(index + 1).is_some_and(|next| next.kind != Kind::Instruction);
        let mut traced: Vec<TracedInstruction> =
            list_instructions().map(|(index, event)| (event.address, event.bytes, has_memory_access(index))).collect();
        traced.sort_unstable();
        traced.dedup_by_key(|instruction| instruction.0);

        let code_pages: Vec<_> = file
            .segments
            .list_code_ranges()
            .flat_map(|range| (range.start & !(PAGE_BYTES - 1)..range.end).step_by(PAGE_BYTES as usize))
            .collect();
        let min_match_count = MIN_MATCH_COUNT + code_pages.len().max(1).ilog2() as usize * 2 / 3;
        let select_range = |start: u64, end: u64| {
            let rest = &traced[traced.partition_point(|instruction| instruction.0 < start)..];
            &rest[..rest.partition_point(|instruction| instruction.0 < end)]
        };
        pages.into_iter().find_map(|page| {
            *self.attempts.entry(page).or_default() += 1;
            let on_page = select_range(page, page.saturating_add(PAGE_BYTES));
            let extent = &file.segments.extent;
            let mut matching_biases = code_pages.iter().filter_map(|&code_page| {
                let bias = page
                    .checked_sub(code_page)
                    .filter(|&bias| on_page.iter().all(|instruction| matches_file(file, bias, instruction)))?;
                let in_module = select_range(extent.start.saturating_add(bias), extent.end.saturating_add(bias));
                (in_module.len() >= min_match_count
                    && in_module.iter().all(|instruction| matches_file(file, bias, instruction)))
                .then_some((bias, in_module.len() >= CERTAIN_MATCH_COUNT))
            });
            matching_biases.next().filter(|_| matching_biases.next().is_none())
        })
    }
}

fn matches_file(file: &ElfModule, bias: u64, &(pc, length, accesses_memory): &TracedInstruction) -> bool {
    decode_instruction(file.read_machine_code(FileAddress(pc.wrapping_sub(bias))), pc).is_some_and(|instruction| {
        let has_operand = (0..instruction.op_count()).any(|index| instruction.op_kind(index) == OpKind::Memory);
        // valgrind emulates the bit tests with stack accesses.
        let is_implied = instruction.is_stack_instruction()
            || instruction.is_string_instruction()
            || matches!(
                instruction.mnemonic(),
                Mnemonic::Leave | Mnemonic::Bt | Mnemonic::Bts | Mnemonic::Btr | Mnemonic::Btc
            );
        instruction.len() == usize::from(length) && (!accesses_memory || has_operand || is_implied)
    })
}
