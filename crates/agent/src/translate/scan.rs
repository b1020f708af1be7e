//! Scans the pages around a block for branch targets, loops and restartable sequences.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::ops::Range;

use hashbrown::HashMap;
use iced_x86::{Code, FlowControl, Instruction};
use stridescope_x86::decode::{create_decoder, is_serializing};
use stridescope_x86::liveness::CodeSource;

use super::window::{CodeWindow, MAX_UNIT_BYTES};
use crate::modules::Module;
use crate::sys::{self, PAGE_BYTES};

/// What a linear sweep of each page has found.
#[derive(Default)]
pub struct Pages {
    pages: HashMap<u64, Page>,
    /// The kernel restarts these critical sections by their addresses, so they must run in place.
    restartable: Vec<Range<u64>>,
}

struct Page {
    /// The addresses where blocks begin. Ending blocks there keeps each instruction in one block, so
    /// that a loop's first iteration is not split from the rest. A wrong one only costs a short block.
    targets: Box<[u64; PAGE_BYTES as usize / 64]>,
    /// The small loops that end on this page, and have no call, system call or serializing instruction.
    loops: Vec<Range<u64>>,
    /// `None` until the page is swept. Writable code could change itself inside a validated unit.
    is_writable: Option<bool>,
}

impl Pages {
    /// Sweeps `page` unless that was done. Returns whether its code may be translated.
    pub fn scan_page(&mut self, module: &Module, window: &CodeWindow, page: u64) -> bool {
        if !window.get_range().contains(&page) {
            return false;
        }
        if let Some(is_writable) = self.get_page(page).is_writable {
            return !is_writable;
        }
        let is_writable = sys::is_writable(page);
        self.get_page(page).is_writable = Some(is_writable);
        let start = page.saturating_sub(MAX_UNIT_BYTES).max(window.get_range().start);
        let mut decoder = create_decoder(window.get_code(start), start);
        let mut instruction = Instruction::default();
        let mut call_free_start = start;
        while decoder.can_decode() && decoder.ip() < page + PAGE_BYTES {
            decoder.decode_out(&mut instruction);
            match instruction.flow_control() {
                FlowControl::ConditionalBranch | FlowControl::UnconditionalBranch if instruction.ip() >= page => {
                    let target = instruction.near_branch_target();
                    if target.abs_diff(page) < 4 * PAGE_BYTES {
                        self.add_target(target);
                    }
                    if (call_free_start..=instruction.ip()).contains(&target) {
                        self.get_page(page).add_loop(target..instruction.next_ip());
                    }
                }
                FlowControl::ConditionalBranch | FlowControl::UnconditionalBranch => {}
                FlowControl::Next if !is_serializing(&instruction) => {
                    let sequence = find_restartable_sequence(module, &instruction);
                    self.restartable.extend(sequence.filter(|sequence| !self.restartable.contains(sequence)));
                }
                _ => call_free_start = instruction.next_ip(),
            }
        }
        !is_writable
    }

    pub fn add_target(&mut self, address: u64) {
        self.get_page(address).targets[(address % PAGE_BYTES / 64) as usize] |= 1 << (address % 64);
    }

    pub fn is_target(&self, address: u64) -> bool {
        let page = self.pages.get(&(address / PAGE_BYTES));
        page.is_some_and(|page| page.targets[(address % PAGE_BYTES / 64) as usize] >> (address % 64) & 1 != 0)
    }

    /// The store that arms a sequence counts as part of it: the kernel would disarm it during a switch to native code.
    pub fn is_restartable(&self, instruction: &Instruction) -> bool {
        self.restartable.iter().any(|sequence| (sequence.start..=sequence.end).contains(&instruction.next_ip()))
    }

    /// The largest known loop that holds all of `block`.
    pub fn find_loop(&self, block: &Range<u64>) -> Option<Range<u64>> {
        let pages = [0, 1].into_iter().filter_map(|offset| self.pages.get(&(block.start / PAGE_BYTES + offset)));
        let loops = pages.flat_map(|page| &page.loops);
        let enclosing_loops = loops.filter(|range| range.start <= block.start && block.end <= range.end);
        enclosing_loops.max_by_key(|range| range.end - range.start).cloned()
    }

    pub fn invalidate_range(&mut self, code: &Range<u64>) {
        self.pages.retain(|page, _| !code.contains(&(page * PAGE_BYTES)));
        self.restartable.retain(|sequence| !code.contains(&sequence.start));
    }

    fn get_page(&mut self, address: u64) -> &mut Page {
        let create_page = || Page { targets: Box::new([0; _]), loops: Vec::new(), is_writable: None };
        self.pages.entry(address / PAGE_BYTES).or_insert_with(create_page)
    }
}

impl Page {
    /// Loops arrive in the order of their ends. Overlapping ones become one unit while that stays small.
    fn add_loop(&mut self, mut range: Range<u64>) {
        if range.end - range.start > MAX_UNIT_BYTES {
            return;
        }
        while let Some(last) =
            self.loops.pop_if(|last| last.end > range.start && range.end - last.start <= MAX_UNIT_BYTES)
        {
            range.start = range.start.min(last.start);
        }
        self.loops.push(range);
    }
}

/// The critical section of the `struct rseq_cs` whose address this instruction takes, if it does.
fn find_restartable_sequence(module: &Module, instruction: &Instruction) -> Option<Range<u64>> {
    let address = match instruction.code() {
        Code::Lea_r64_m if instruction.is_ip_rel_memory_operand() => instruction.ip_rel_memory_address(),
        Code::Mov_r32_imm32 | Code::Mov_r64_imm64 | Code::Mov_rm64_imm32 => instruction.immediate(1),
        _ => return None,
    };
    let is_candidate =
        address.is_multiple_of(32) && module.extent.contains(&address) && !module.code.contains(&address);
    let [version_and_flags, start, length, abort] = is_candidate.then(|| sys::read_value::<[u64; 4]>(address))??;
    let is_valid = version_and_flags & !(7 << 32) == 0
        && (1..=PAGE_BYTES).contains(&length)
        && module.code.contains(&start)
        && module.extent.contains(&abort);
    is_valid.then(|| start..start + length)
}
