//! Restores the frame of a parallel region's outlined function that has tail-called a library function.
//!
//! ```text
//! memcpy  <  [main._omp_fn.1 has jumped, and left no frame]  <  libgomp  <  main, or the start of a worker thread
//! ```

use iced_x86::{FlowControl, Instruction};
use stridescope_profile::Runtime;
use stridescope_protocol::message::Frame;
use stridescope_symbols::{ElfModule, FileAddress, LoadedModule, SiteId, Symbolizer};

use crate::state::layout::ResolveAddress;

/// The OpenMP runtime's frame, if it has called a function of the program that left only library frames.
pub fn find_invoking_frame(frames: &[Frame], modules: &[LoadedModule], symbolizer: &mut Symbolizer) -> Option<Frame> {
    for (index, frame) in frames.iter().enumerate() {
        let id = symbolizer.resolve_address(modules, frame.code);
        let site = symbolizer.get_site(id);
        let module = symbolizer.get_module(site.module?);
        if symbolizer.is_user_code(id) {
            return None;
        }
        if module.runtime == Some(Runtime::OpenMp) {
            // The runtime calls the program through a pointer, and the C library through its PLT or GOT.
            let last_bytes = module.symbols.as_ref().ok()?.read_machine_code(FileAddress(site.pc?.checked_sub(2)?));
            let is_pointer_call = matches!(last_bytes, [_, 0xff, 0xd0..=0xd7, ..] | [0xff, 0x50..=0x57, ..]);
            return (index > 0 && is_pointer_call).then_some(*frame);
        }
    }
    None
}

/// Whether `instruction` is in one of GCC's outlined functions, and jumps to another module.
pub fn is_outlined_tail_call(instruction: &Instruction, pc: u64, symbols: &ElfModule) -> bool {
    let leaves_module = match instruction.flow_control() {
        // A PLT stub has no symbol.
        FlowControl::UnconditionalBranch => {
            let target = instruction.near_branch_target().wrapping_sub(instruction.ip()).wrapping_add(pc);
            symbols.find_function_start(FileAddress(target)).is_none()
        }
        FlowControl::IndirectBranch => instruction.is_ip_rel_memory_operand(),
        _ => false,
    };
    leaves_module && symbols.find_symbol(FileAddress(pc)).is_some_and(|name| name.contains("._omp_fn."))
}

/// The tail call of the region whose code is at `region_site`. If it has none, or several on different source lines,
/// the result is `region_site`.
pub fn find_tail_call_site(region_site: SiteId, symbolizer: &mut Symbolizer) -> SiteId {
    let site = symbolizer.get_site(region_site);
    let Some((module, pc)) = site.module.zip(site.pc) else { return region_site };
    let Ok(symbols) = &symbolizer.get_module(module).symbols else { return region_site };
    let mut jumps = symbols.decode_function(FileAddress(pc));
    jumps.retain(|instruction| is_outlined_tail_call(instruction, instruction.ip(), symbols));
    let sites: Vec<_> = jumps.iter().map(|jump| symbolizer.resolve_site(module, jump.ip())).collect();
    let is_unambiguous = |first: &SiteId| {
        sites.iter().all(|&site| symbolizer.get_site(site).location == symbolizer.get_site(*first).location)
    };
    sites
        .first()
        .copied()
        .filter(|first| symbolizer.is_user_code(*first) && is_unambiguous(first))
        .unwrap_or(region_site)
}
