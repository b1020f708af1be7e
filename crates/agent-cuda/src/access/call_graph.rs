//! A cubin's functions, and the direct calls between those that are linked separately (`-rdc`, `-G`).
//!
//! Each such function has its own `.text.NAME` section, which the driver loads at an unrelated address.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::ffi::CString;
use alloc::vec;
use alloc::vec::Vec;
use core::ffi::CStr;

use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSection, ObjectSymbol, RelocationTarget, SectionIndex};

const FUNCTION_SECTION_PREFIX: &[u8] = b".text.";

/// The names of a cubin's functions. One that cannot be parsed has none.
pub fn list_functions(cubin: &[u8]) -> Vec<&[u8]> {
    let Ok(elf) = ElfFile64::<LittleEndian>::parse(cubin) else { return Vec::new() };
    elf.sections().filter_map(|section| section.name_bytes().ok()?.strip_prefix(FUNCTION_SECTION_PREFIX)).collect()
}

/// The callees by caller. A function without callees has no entry.
#[derive(Default)]
pub struct CallGraph(BTreeMap<CString, BTreeSet<CString>>);

impl CallGraph {
    /// A cubin that cannot be parsed has no calls.
    pub fn parse(cubin: &[u8]) -> Self {
        let mut graph = Self::default();
        let Ok(elf) = ElfFile64::<LittleEndian>::parse(cubin) else { return graph };
        let get_function_name = |index: SectionIndex| {
            CString::new(elf.section_by_index(index).ok()?.name_bytes().ok()?.strip_prefix(FUNCTION_SECTION_PREFIX)?)
                .ok()
        };
        for section in elf.sections() {
            let Some(caller) = get_function_name(section.index()) else { continue };
            let targets = section.relocations().filter_map(|(_, relocation)| match relocation.target() {
                RelocationTarget::Symbol(index) => elf.symbol_by_index(index).ok()?.section_index(),
                _ => None,
            });
            let callees: BTreeSet<_> =
                targets.filter(|&index| index != section.index()).filter_map(get_function_name).collect();
            if !callees.is_empty() {
                graph.0.insert(caller, callees);
            }
        }
        graph
    }

    /// The functions that `kernel` calls, directly or through others.
    pub fn find_callees<'a>(&'a self, kernel: &'a CStr) -> BTreeSet<&'a CStr> {
        let mut reachable = BTreeSet::new();
        let mut stack: Vec<&CStr> = vec![kernel];
        while let Some(caller) = stack.pop() {
            let callees = self.0.get(caller).into_iter().flatten().map(CString::as_c_str);
            stack.extend(callees.filter(|&callee| callee != kernel && reachable.insert(callee)));
        }
        reachable
    }
}
