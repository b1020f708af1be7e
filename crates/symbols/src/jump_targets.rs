//! What a control-flow graph needs beyond a function's own code: jump tables, and the calls that never return.

use iced_x86::{FlowControl, Instruction, Mnemonic};
use object::{Object, ObjectSymbol, ObjectSymbolTable, RelocationTarget};
use rustc_hash::FxHashMap;

use crate::{ElfModule, FileAddress};

/// A longer function is assumed to return.
const MAX_NORETURN_BYTES: u64 = 1024;

const NORETURN_IMPORTS: &str = "abort exit _exit _Exit quick_exit err errx longjmp _longjmp siglongjmp __longjmp_chk \
                                pthread_exit __assert_fail __stack_chk_fail __chk_fail __cxa_rethrow __cxa_bad_cast \
                                __cxa_bad_typeid __cxa_call_unexpected _Unwind_Resume _ZSt9terminatev";
const NORETURN_PREFIXES: &str = "__cxa_throw _gfortran_runtime_error _gfortran_os_error _gfortran_stop_ \
                                 _gfortran_error_stop_ _FortranAStopStatement";

/// By the address of a slot in the global offset table: whether its function never returns, or else its address in
/// this module.
pub(crate) struct NoreturnSlots(FxHashMap<u64, Option<u64>>);

impl ElfModule {
    /// Up to `size_bytes` of initialized data, as the file has it.
    pub fn read_data(&self, address: FileAddress, size_bytes: u64) -> &[u8] {
        let read = |(offset, segment): (u64, std::ops::Range<u64>)| {
            self.file.read_range(offset, size_bytes.min(segment.end - offset))
        };
        self.segments.find_data_offset(address.0).and_then(read).unwrap_or_default()
    }

    /// Whether the function that `call` calls never returns.
    pub fn is_noreturn_call(&self, call: &Instruction) -> bool {
        let find_slot = |slot: u64| self.noreturn_slots.get_or_init(|| self.read_slots()).0.get(&slot).copied();
        let is_noreturn_slot =
            |slot| find_slot(slot).is_some_and(|target| target.is_none_or(|own| self.has_no_exit(own)));
        if call.flow_control() == FlowControl::IndirectCall {
            return call.is_ip_rel_memory_operand() && is_noreturn_slot(call.ip_rel_memory_address());
        }
        let target = call.near_branch_target();
        match self.decode_from(target).find(|instruction| instruction.mnemonic() != Mnemonic::Endbr64) {
            Some(stub) if stub.is_jmp_near_indirect() && stub.is_ip_rel_memory_operand() => {
                is_noreturn_slot(stub.ip_rel_memory_address())
            }
            _ => self.has_no_exit(target),
        }
    }

    /// Whether the function at `address` has neither a return nor a tail call.
    fn has_no_exit(&self, address: u64) -> bool {
        let Some(range) = self.find_function_range(FileAddress(address)) else { return false };
        let is_exit = |instruction: Instruction| match instruction.flow_control() {
            FlowControl::Return | FlowControl::IndirectBranch => true,
            FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch => {
                !range.contains(&instruction.near_branch_target())
            }
            _ => false,
        };
        range.end - range.start <= MAX_NORETURN_BYTES
            && !self.decode_from(range.start).take_while(|instruction| instruction.ip() < range.end).any(is_exit)
    }

    fn read_slots(&self) -> NoreturnSlots {
        let read = || {
            let elf = self.file.parse()?;
            let symbols = elf.dynamic_symbol_table()?;
            let resolve = |(slot, relocation): (u64, object::Relocation)| match relocation.target() {
                RelocationTarget::Symbol(index) => {
                    is_noreturn_import(symbols.symbol_by_index(index).ok()?.name().ok()?).then_some((slot, None))
                }
                // Rust calls its own functions through relative relocations.
                _ => {
                    let target = relocation.addend() as u64;
                    self.segments.find_file_offset(target).map(|_| (slot, Some(target)))
                }
            };
            Some(elf.dynamic_relocations()?.filter_map(resolve).collect())
        };
        NoreturnSlots(read().unwrap_or_default())
    }
}

fn is_noreturn_import(name: &str) -> bool {
    NORETURN_IMPORTS.split(' ').any(|known| known == name)
        || NORETURN_PREFIXES.split(' ').any(|prefix| name.starts_with(prefix))
        || name.starts_with("_ZSt") && name.contains("__throw_")
}
