//! A named span of a thread's execution.

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};

use stridescope_macros::Record;

use crate::{Location, Name, TreeNode, named_enum};

/// Samples record only their innermost region, so the region of an [`crate::ExecutionContext`] has no parent.
/// [`crate::Counter::parents`] has the whole path.
pub type Region = TreeNode<RegionLabel>;

named_enum!(RegionKind {
    /// From the API, an annotation library or an imported file.
    User = "user",
    /// An OpenMP parallel region.
    Parallel = "parallel",
    /// All of a thread's life.
    Thread = "thread",
});

/// Only `name` identifies it, as an imported file does not record the kind.
#[derive(Clone, Debug, Record)]
pub struct RegionLabel {
    pub name: Name,
    pub kind: RegionKind,
}

impl Region {
    pub const THREAD_NAME: &str = "[thread]";
    pub const PATH_SEPARATOR: &str = " => ";

    pub fn new_root(name: impl Into<Name>, kind: RegionKind) -> Self {
        Self::new(RegionLabel { name: name.into(), kind }, None)
    }

    pub fn new_user(name: impl Into<Name>) -> Self {
        Self::new_root(name, RegionKind::User)
    }

    pub fn new_parallel(directive: &Location) -> Self {
        Self::new_root(format!("parallel {}", directive.format_short_name()), RegionKind::Parallel)
    }

    pub fn new_thread() -> Self {
        Self::new_root(Self::THREAD_NAME, RegionKind::Thread)
    }

    pub fn get_name(&self) -> &str {
        &self.name
    }

    /// From the outermost region to this one.
    pub fn list_names(&self) -> Vec<&str> {
        let mut names: Vec<_> = self.iter().map(Self::get_name).collect();
        names.reverse();
        names
    }

    /// The value of the `parents` column, as in `solve => sweep`.
    pub fn format_path(&self) -> Name {
        self.list_names().join(Self::PATH_SEPARATOR).into()
    }
}

impl Hash for RegionLabel {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl PartialEq for RegionLabel {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for RegionLabel {}

impl Ord for RegionLabel {
    fn cmp(&self, other: &Self) -> Ordering {
        self.name.cmp(&other.name)
    }
}

impl PartialOrd for RegionLabel {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}
