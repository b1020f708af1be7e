//! Converts calling contexts to the profile's stacks.

use rustc_hash::{FxHashMap, FxHashSet};
use stridescope_profile::{Stack, StackFrame};

use crate::{CallTree, SiteId, Symbolizer};

/// In call tree nodes.
const INITIAL_THREAD_BUDGET: i64 = 64;

/// Converts call paths to stacks that share their nodes. Use a new one for each snapshot, as a site's line can change.
#[derive(Default)]
pub struct StackBuilder {
    /// By call, parent, and whether frames need a line.
    calls: FxHashMap<(SiteId, Option<Stack>, bool), Option<Stack>>,
    nodes: FxHashSet<Stack>,
}

/// Builds the stacks of one thread's rows that are not keyed by their context. It has a budget of its own, so that
/// taking a snapshot changes no later one.
pub struct BoundedStackBuilder {
    tree: CallTree,
    builder: StackBuilder,
}

impl Default for BoundedStackBuilder {
    fn default() -> Self {
        Self { tree: CallTree::with_budget(INITIAL_THREAD_BUDGET), builder: StackBuilder::default() }
    }
}

impl BoundedStackBuilder {
    /// As [`StackBuilder::build_callers`], for the next row. `calls` is `None` if its context is not known.
    pub fn build_callers(
        &mut self,
        site: SiteId,
        attributed: SiteId,
        calls: Option<&[SiteId]>,
        symbolizer: &Symbolizer,
    ) -> Option<Stack> {
        let path = self.tree.insert_row_path(calls)?;
        self.builder.build_callers(std::iter::once(site).chain(self.tree.list_calls(path)), attributed, symbolizer)
    }
}

impl StackBuilder {
    /// The calls in the user's code above the line of `attributed`. `sites` are an instruction and then its calls.
    pub fn build_callers(
        &mut self,
        sites: impl IntoIterator<Item = SiteId>,
        attributed: SiteId,
        symbolizer: &Symbolizer,
    ) -> Option<Stack> {
        // In a program that has lines, a caller without one is the compiler's start-up code.
        let needs_line = symbolizer.get_site(attributed).location.line.is_some();
        let sites: Vec<_> = sites.into_iter().filter(|&site| is_shown(site, symbolizer)).collect();
        let (own_site, calls) = sites.split_at_checked(symbolizer.is_user_code(attributed).into())?;
        let stack = self.build_calls(calls, needs_line, symbolizer);
        let inlined_calls = own_site.iter().flat_map(|&site| symbolizer.get_site(site).inlined_into.iter().rev());
        self.push_frames(stack, inlined_calls, needs_line)
    }

    /// All the frames in the user's code of `calls`, which are innermost first.
    pub fn build_stack(&mut self, calls: &[SiteId], symbolizer: &Symbolizer) -> Option<Stack> {
        self.build_calls(calls, false, symbolizer)
    }

    fn build_calls(&mut self, calls: &[SiteId], needs_line: bool, symbolizer: &Symbolizer) -> Option<Stack> {
        let mut stack = None;
        for &call in calls.iter().rev().filter(|&&call| is_shown(call, symbolizer)) {
            let key = (call, stack, needs_line);
            stack = self.calls.get(&key).cloned().unwrap_or_else(|| {
                let site = symbolizer.get_site(call);
                let frame = StackFrame { pc: site.pc, column: site.column, ..site.location.clone().into() };
                let child = self.push_frames(key.1.clone(), site.inlined_into.iter().rev().chain([&frame]), needs_line);
                self.calls.insert(key, child.clone());
                child
            });
        }
        stack
    }

    fn push_frames<'a>(
        &mut self,
        parent: Option<Stack>,
        frames: impl Iterator<Item = &'a StackFrame>,
        needs_line: bool,
    ) -> Option<Stack> {
        let is_kept =
            |frame: &&StackFrame| frame.location.line.is_some() || !needs_line || frame.location.is_truncation_marker();
        frames.filter(is_kept).fold(parent, |parent, frame| {
            let node = Stack::new(frame.clone(), parent);
            self.nodes.insert(node.clone());
            self.nodes.get(&node).cloned()
        })
    }
}

fn is_shown(site: SiteId, symbolizer: &Symbolizer) -> bool {
    symbolizer.is_user_code(site) || site == SiteId::TRUNCATED
}
