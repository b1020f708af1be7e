//! The loop statements that enclose a function's instructions in the source, through inlined calls.

use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use stridescope_profile::{Location, Name};
use stridescope_symbols::{FileAddress, ModuleId, Role, SiteId, SourceLoops, Symbolizer};

/// By path. `None` for a file that cannot be read.
pub type SourceCache = FxHashMap<Name, Option<Rc<SourceLoops>>>;

/// A line, after the lines of the calls that it is inlined through.
pub type InlinePath = Vec<Arc<Location>>;

/// One node for each loop statement in each inlined copy of its function.
#[derive(Default)]
pub struct Scopes {
    pub nodes: Vec<Scope>,
    indices: FxHashMap<(Vec<*const Location>, usize), usize>,
    /// By [`stridescope_symbols::Site::line`].
    positions: FxHashMap<u32, Position>,
}

pub struct Scope {
    pub parent: Option<usize>,
    pub path: InlinePath,
    pub depth_on_line: u32,
    pub is_worksharing: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Position {
    /// The innermost loop that contains the line.
    pub scope: Option<usize>,
    /// The innermost loop whose initialization, condition or increment contains it.
    pub controlled: Option<usize>,
    pub has_source: bool,
    pub is_fortran: bool,
    pub is_array_statement: bool,
}

/// Whether the code at `pc` is the body of an OpenMP construct.
pub fn is_outlined_function(module: ModuleId, pc: u64, symbolizer: &Symbolizer) -> bool {
    let name =
        symbolizer.get_module(module).symbols.as_ref().ok().and_then(|symbols| symbols.find_symbol(FileAddress(pc)));
    name.is_some_and(|name| name.contains("._omp_fn.") || name.contains("omp_outlined"))
}

/// Empty unless `site` has a line in the user's code.
pub fn get_inline_path(site: SiteId, symbolizer: &Symbolizer) -> InlinePath {
    let site = symbolizer.get_site(site);
    let calls = site.inlined_into.iter().rev().map(|call| &call.location);
    let has_line = |location: &&Arc<Location>| site.role == Role::User && location.line.is_some();
    let mut path: InlinePath = calls.chain([&site.location]).take_while(has_line).cloned().collect();
    // LLVM inlines a parallel region's function into a wrapper, and leaves some of its instructions outside it.
    let is_outlined =
        || site.module.zip(site.pc).is_some_and(|(module, pc)| is_outlined_function(module, pc, symbolizer));
    if matches!(&path[..], [outer, inner, ..] if outer.function == inner.function) && is_outlined() {
        path.remove(0);
    }
    path
}

impl Scopes {
    pub fn locate_site(&mut self, site: SiteId, sources: &mut SourceCache, symbolizer: &Symbolizer) -> Position {
        let line_id = symbolizer.get_site(site).line;
        if let Some(&position) = self.positions.get(&line_id) {
            return position;
        }
        let path = get_inline_path(site, symbolizer);
        let mut position = Position::default();
        for (depth, location) in path.iter().enumerate() {
            let Some((file, line)) = location.file.as_ref().zip(location.line) else { break };
            let read_source = || symbolizer.read_source_loops(site, file).map(Rc::new);
            let Some(source) = sources.entry(file.clone()).or_insert_with(read_source) else { continue };
            position.has_source = true;
            position.is_fortran = source.is_fortran;
            position.is_array_statement = source.is_array_statement(line);
            for index in Vec::from_iter(source.list_enclosing(line)).into_iter().rev() {
                let statement = &source.loops[index];
                let key = (path[..depth].iter().map(Arc::as_ptr).collect(), index);
                let scope = *self.indices.entry(key).or_insert(self.nodes.len());
                if scope == self.nodes.len() {
                    let own = Arc::new(Location { line: Some(statement.line), ..Location::clone(location) });
                    let ancestors = std::iter::successors(statement.parent, |&outer| source.loops[outer].parent);
                    self.nodes.push(Scope {
                        parent: position.scope,
                        path: path[..depth].iter().cloned().chain([own]).collect(),
                        depth_on_line: ancestors.filter(|&outer| source.loops[outer].line == statement.line).count()
                            as u32,
                        is_worksharing: statement.is_worksharing,
                    });
                }
                position.scope = Some(scope);
                if statement.control_lines.contains(&line) {
                    position.controlled = Some(scope);
                }
            }
        }
        self.positions.insert(line_id, position);
        position
    }

    /// `scope` and those that contain it, innermost first.
    pub fn list_ancestors(&self, scope: Option<usize>) -> impl Iterator<Item = usize> {
        std::iter::successors(scope, |&scope| self.nodes[scope].parent)
    }

    pub fn contains(&self, outer: usize, inner: Option<usize>) -> bool {
        self.list_ancestors(inner).any(|scope| scope == outer)
    }
}
