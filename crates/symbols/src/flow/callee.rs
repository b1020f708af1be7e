//! Classifies the target of a call by its name, also through the PLT and the global offset table.

use iced_x86::{Instruction, Register};
use object::{Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, RelocationTarget};
use rustc_hash::FxHashMap;

use crate::{ElfModule, FileAddress};

const NO_RETURN_NAMES: [&str; 12] = [
    "abort",
    "exit",
    "_exit",
    "__stack_chk_fail",
    "__assert_fail",
    "__cxa_throw",
    "__cxa_rethrow",
    "__cxa_throw_bad_array_new_length",
    "_Unwind_Resume",
    "_gfortran_runtime_error",
    "_gfortran_runtime_error_at",
    "_gfortran_os_error_at",
];

/// Parts of the mangled names of the C++ and Rust libraries' functions that never return.
const NO_RETURN_PARTS: [&str; 6] =
    ["__throw_", "9panicking", "12handle_error", "18handle_alloc_error", "13unwrap_failed", "17capacity_overflow"];

#[derive(Clone, Copy, PartialEq)]
pub enum Callee {
    NoReturn,
    /// `memset`, whose result GCC uses in place of its first argument.
    Fill,
    /// `memcpy` and `memmove`, which also return their first argument.
    Copy,
    PosixMemalign,
    /// The start of an OpenMP region, in libgomp and in libomp.
    GnuFork,
    LlvmFork,
    /// A small function of this module that returns its argument in the register, such as `std::move`.
    Identity(u64, Register),
    /// With its address, if it is in this module.
    Other(Option<u64>),
}

/// The entries of the global offset table, by address: the symbol's name, and its address if this module defines it.
#[derive(Default)]
pub struct Imports(FxHashMap<u64, (Option<Box<str>>, Option<u64>)>);

impl Callee {
    pub fn get_address(self) -> Option<u64> {
        match self {
            Self::Identity(address, _) | Self::Other(Some(address)) => Some(address),
            _ => None,
        }
    }
}

impl Imports {
    pub fn read(module: &ElfModule) -> Option<Self> {
        let elf = module.file.parse()?;
        let tables = [".got", ".got.plt"].map(|name| elf.section_by_name(name));
        let is_entry =
            |address: u64| tables.iter().flatten().any(|table| address.wrapping_sub(table.address()) < table.size());
        let symbols = elf.dynamic_symbol_table();
        let relocations = elf.dynamic_relocations()?.filter(|&(address, _)| is_entry(address));
        let entries = relocations.filter_map(|(address, relocation)| match relocation.target() {
            RelocationTarget::Symbol(index) => {
                let symbol = symbols.as_ref()?.symbol_by_index(index).ok()?;
                Some((address, (symbol.name().ok().map(Box::from), (!symbol.is_undefined()).then(|| symbol.address()))))
            }
            _ => Some((address, (None, Some(relocation.addend() as u64)))),
        });
        Some(Self(entries.collect()))
    }

    /// The address in this module that the entry at `address` holds.
    pub fn find_address(&self, address: u64) -> Option<u64> {
        self.0.get(&address)?.1
    }
}

pub fn classify_callee(module: &ElfModule, call: &Instruction) -> Callee {
    let find_import = |jump: &Instruction| {
        let entry = jump.is_ip_rel_memory_operand().then(|| jump.ip_rel_memory_address())?;
        let (name, address) = module.get_imports().0.get(&entry)?;
        Some((name.as_deref().or_else(|| module.find_symbol(FileAddress((*address)?))), *address))
    };
    let (name, address) = match call.near_branch_target() {
        0 => find_import(call).unwrap_or_default(),
        target if module.find_function_start(FileAddress(target)).is_some() => {
            (module.find_symbol(FileAddress(target)), Some(target))
        }
        // A PLT stub, which may start with `endbr64`.
        target => module.decode_from(target).take(2).find_map(|jump| find_import(&jump)).unwrap_or_default(),
    };
    match name.unwrap_or_default() {
        "memset" | "__memset_chk" => Callee::Fill,
        "memcpy" | "memmove" | "__memcpy_chk" | "__memmove_chk" => Callee::Copy,
        "posix_memalign" => Callee::PosixMemalign,
        "__kmpc_fork_call" => Callee::LlvmFork,
        name if name == "GOMP_parallel" || name.starts_with("GOMP_parallel_loop_") => Callee::GnuFork,
        name if NO_RETURN_NAMES.contains(&name) || NO_RETURN_PARTS.iter().any(|part| name.contains(part)) => {
            Callee::NoReturn
        }
        _ => Callee::Other(address),
    }
}
