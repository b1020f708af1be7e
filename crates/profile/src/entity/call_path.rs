//! A node of the call tree of functions.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use crate::{Location, TreeNode};

/// A function, at its declaration. Its parent is its caller. Unlike a [`crate::Stack`] it includes library functions.
pub type CallPath = TreeNode<Arc<Location>>;

impl CallPath {
    /// The path without repeated calls of a function, other than the last call. It has the same set of functions.
    pub fn remove_recursion(&self) -> Self {
        let callers: Vec<&Arc<Location>> = self.iter().skip(1).map(|node| &**node).collect();
        let mut seen = FxHashSet::default();
        let mut kept: Vec<_> = callers.iter().rev().copied().filter(|&function| seen.insert(function)).collect();
        kept.pop_if(|caller| *caller == &**self);
        if kept.len() == callers.len() {
            return self.clone();
        }
        Self::new(Arc::clone(self), Self::from_path(kept.into_iter().cloned()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_path(functions: &str) -> CallPath {
        let build_location = |name: &str| Arc::new(Location { function: Some(name.into()), ..Location::default() });
        CallPath::from_path(functions.split(' ').map(build_location)).unwrap()
    }

    #[test]
    fn removing_recursion_keeps_every_function_and_the_last_call() {
        for (path, expected) in
            [("a b c", "a b c"), ("a b b b", "a b"), ("a b c b d", "a b c d"), ("a b c b c b", "a b c b")]
        {
            assert_eq!(build_path(path).remove_recursion(), build_path(expected));
            assert_eq!(build_path(expected).remove_recursion(), build_path(expected));
        }
    }
}
