//! Unwinds the copy of the stack that a perf sample carries.

use rustc_hash::FxHashMap;
use stridescope_symbols::{ModuleId, Role, SiteId, Symbolizer};
use stridescope_x86::frame_rule::{FrameRule, read_rule};

use super::{Process, SharedState};
use crate::event::PerfSample;

const MAX_FRAMES: usize = 512;

pub struct CopiedStack {
    /// The instruction, then its calls.
    pub sites: Vec<SiteId>,
    /// The last frame and its stack pointer, if its callers lie beyond the copy.
    pub cut_at: Option<(SiteId, u64)>,
}

/// A cache of frame rules, by module and address.
#[derive(Default)]
pub struct FrameRules(FxHashMap<(ModuleId, u64), Option<FrameRule>>);

impl FrameRules {
    fn get_rule(&mut self, symbolizer: &Symbolizer, module: ModuleId, pc: u64) -> Option<FrameRule> {
        *self.0.entry((module, pc)).or_insert_with(|| {
            let (segment, start, header) = symbolizer.get_module(module).symbols.as_ref().ok()?.read_unwind_tables()?;
            read_rule(segment, start, header, pc)
        })
    }
}

/// The instruction, then the calls in the user's code. `None` for a sample of the agent's own work.
pub fn unwind_sample(sample: &PerfSample, process: &Process, shared: &mut SharedState) -> Option<Vec<SiteId>> {
    let mut sites = unwind_copy(sample, process, shared)?.sites;
    sites.extract_if(1.., |site| !shared.symbolizer.is_user_code(*site)).for_each(drop);
    Some(sites)
}

/// `None` for a sample of the agent's own work.
pub fn unwind_copy(
    sample: &PerfSample,
    Process { layout, heap, .. }: &Process,
    shared: &mut SharedState,
) -> Option<CopiedStack> {
    let find_module = |symbolizer: &Symbolizer, address| {
        layout.find_module(symbolizer, address).or_else(|| heap.find_module(address))
    };
    let read_stack_word = |address: u64| sample.stack.get((address.checked_sub(sample.rsp)? / 8) as usize).copied();
    let mut sites = vec![SiteId::UNKNOWN];
    let mut cut_at = None;
    let mut address = layout.get_original_address(sample.ip);
    let mut rsp = sample.rsp;
    let mut rbp = sample.rbp;
    for depth in 0..MAX_FRAMES {
        let Some(module) = find_module(&shared.symbolizer, address) else {
            return Some(CopiedStack { sites, cut_at: None });
        };
        let pc = address.wrapping_sub(module.bias);
        if layout.agent_module == Some(module.id) {
            // In outer frames the agent only wraps `malloc` or the OpenMP runtime.
            if depth == 0 || depth == 1 && shared.symbolizer.get_site(sites[0]).role == Role::Library {
                return None;
            }
        } else {
            let site = shared.symbolizer.resolve_site(module.id, pc);
            if depth == 0 {
                sites[0] = site;
            } else {
                sites.push(site);
            }
            cut_at = Some((site, rsp));
        }
        let Some(rule) = shared.frame_rules.get_rule(&shared.symbolizer, module.id, pc) else {
            return Some(CopiedStack { sites, cut_at: None });
        };
        let Some(caller) = rule.unwind_frame(rsp, rbp, read_stack_word) else { break };
        (address, rsp, rbp) = caller;
    }
    Some(CopiedStack { sites, cut_at })
}
