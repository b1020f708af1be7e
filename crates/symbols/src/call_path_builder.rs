//! Converts a sample's instructions to a path of source functions.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use stridescope_profile::{CallPath, Location, Runtime};

use crate::{FileAddress, Role, SiteId, Symbolizer};

/// All paths share their nodes.
#[derive(Default)]
pub struct CallPathBuilder {
    /// The functions at each instruction, outermost first.
    site_frames: FxHashMap<SiteId, Box<[FunctionFrame]>>,
    functions: Vec<Arc<Location>>,
    function_indices: FxHashMap<Arc<Location>, usize>,
    /// Each with its function's index.
    nodes: Vec<(CallPath, usize)>,
    /// By parent and function.
    node_indices: FxHashMap<(Option<usize>, usize), usize>,
}

#[derive(Clone, Copy)]
struct FunctionFrame {
    function: usize,
    /// Whether it is the same call as a parent with an equal function, and not a recursive one.
    extends_parent: bool,
}

impl CallPathBuilder {
    /// `sites` are an instruction and then all its calls. The path omits the start-up code, and the OpenMP runtime's
    /// frames between a construct and its body.
    pub fn build_path(&mut self, sites: &[SiteId], symbolizer: &mut Symbolizer) -> Option<CallPath> {
        let is_own_code = |&site: &SiteId| symbolizer.get_site(site).role != Role::Library;
        let is_openmp = |&site: &SiteId| symbolizer.get_runtime(site) == Some(Runtime::OpenMp);
        let innermost_own = sites.iter().position(is_own_code).unwrap_or(sites.len());
        let root = (sites.iter().rposition(|site| is_own_code(site) || *site == SiteId::TRUNCATED))
            .or_else(|| sites.iter().rposition(is_openmp))
            .unwrap_or(sites.len());
        let shown = sites
            .iter()
            .enumerate()
            .filter(|&(index, site)| index <= root && (index < innermost_own || !is_openmp(site)));
        let shown: Vec<_> = shown.map(|(_, &site)| site).collect();
        let mut node = None;
        for &site in shown.iter().rev() {
            if !self.site_frames.contains_key(&site) {
                let frames = self.resolve_frames(site, symbolizer);
                self.site_frames.insert(site, frames);
            }
            for &FunctionFrame { function, extends_parent } in &self.site_frames[&site] {
                let parent = node.map(|index: usize| &self.nodes[index]);
                if extends_parent && parent.is_some_and(|&(_, parent_function)| parent_function == function) {
                    continue;
                }
                node = Some(*self.node_indices.entry((node, function)).or_insert_with(|| {
                    let parent = node.map(|index| self.nodes[index].0.clone());
                    self.nodes.push((CallPath::new(self.functions[function].clone(), parent), function));
                    self.nodes.len() - 1
                }));
            }
        }
        node.map(|index| self.nodes[index].0.clone())
    }

    /// The compiled function, and the user's functions that were inlined into it. Inlined library code is part of its
    /// caller, as it is in the table of source lines.
    fn resolve_frames(&mut self, id: SiteId, symbolizer: &mut Symbolizer) -> Box<[FunctionFrame]> {
        let site = symbolizer.get_site(id);
        let own_location = site.location.clone();
        let module = site.module.map(|module| symbolizer.get_module(module)).filter(|module| module.is_user_code);
        let Some((symbols, pc)) = module.and_then(|module| module.symbols.as_ref().ok()).zip(site.pc) else {
            return [self.intern_function(Location::clone(&own_location), id == SiteId::TRUNCATED)].into();
        };
        let chain = symbols.find_declarations(FileAddress(pc)).into_iter().rev().enumerate();
        let chain = chain.filter(|(depth, (frame, declared))| {
            // An instruction at line 0 has no file.
            let file = frame.file.clone().or_else(|| declared.file.clone());
            *depth == 0 || symbolizer.is_user_frame(&crate::Frame { file, ..frame.clone() })
        });
        let intern = |(_, (_, declared)): (_, (_, crate::declarations::Declaration))| {
            let module = own_location.module.clone();
            let location = Location { file: declared.file, line: declared.line, function: declared.function, module };
            self.intern_function(location, declared.is_outlined)
        };
        chain.map(intern).collect()
    }

    fn intern_function(&mut self, location: Location, is_continuation: bool) -> FunctionFrame {
        let extends_parent = is_continuation || location.is_nameless();
        let function = *self.function_indices.entry(Arc::new(location)).or_insert_with_key(|location| {
            self.functions.push(location.clone());
            self.functions.len() - 1
        });
        FunctionFrame { function, extends_parent }
    }
}
