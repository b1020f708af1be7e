//! The source's names for data: the variable that holds a heap block, and the variables and fields at an address.

mod allocation;
mod bindings;
mod fields;
mod origin;
mod path;
mod statement;
mod tokens;
mod variables;

use std::rc::Rc;

use rustc_hash::FxHashMap;

pub use self::allocation::{AllocationName, AllocationNamer};
pub use self::fields::DataType;
pub use self::origin::{AllocatingCall, OriginFinder};
pub use self::variables::{DeclaredVariable, VariableFinder, VariableKey};
use crate::dwarf::{Entries, Instance};
use crate::flow::{Function, Imports};
use crate::{ElfModule, FileAddress, ModuleId, Symbolizer};

/// The cache of decoded functions is emptied when it holds more instructions.
const MAX_CACHED_INSTRUCTIONS: usize = 1 << 18;

/// Decoded functions, by module and start address.
#[derive(Default)]
struct FunctionCache {
    functions: FxHashMap<(ModuleId, u64), Option<Rc<Function>>>,
    cached_count: usize,
    /// All instructions that were decoded so far.
    decoded_count: u64,
}

impl FunctionCache {
    fn get_function(&mut self, symbolizer: &Symbolizer, module: ModuleId, pc: u64) -> Option<Rc<Function>> {
        let symbols = symbolizer.get_module(module).symbols.as_ref().ok()?;
        let key = (module, symbols.find_function_start(FileAddress(pc))?);
        if self.cached_count > MAX_CACHED_INSTRUCTIONS {
            self.functions.clear();
            self.cached_count = 0;
        }
        let decode = || {
            let function = Function::decode(symbols, pc)?;
            self.cached_count += function.instructions.len();
            self.decoded_count += function.instructions.len() as u64;
            Some(Rc::new(function))
        };
        self.functions.entry(key).or_insert_with(decode).clone()
    }
}

impl ElfModule {
    pub(crate) fn get_imports(&self) -> &Imports {
        self.imports.get_or_init(|| Imports::read(self).unwrap_or_default())
    }

    fn get_entries(&self) -> Option<&Entries> {
        Some(&self.get_dwarf()?.entries)
    }

    /// The function at `pc` and the calls that are inlined there, outermost first.
    fn list_instances(&self, pc: u64) -> Vec<Rc<Instance>> {
        let find_instances = || {
            let info = self.get_dwarf()?;
            Some(info.entries.list_instances(info.entries.find_function(info.find_unit_number(pc)?, pc)?, pc))
        };
        find_instances().unwrap_or_default()
    }
}
