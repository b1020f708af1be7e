//! An immutable value with a link to its parent. No operation recurses, as a file can hold a chain of any length.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use rustc_hash::FxBuildHasher;

/// Two nodes are equal if their paths to the root are, even if they belong to different profiles.
pub struct TreeNode<T>(Arc<Link<T>>);

struct Link<T> {
    value: T,
    parent: Option<TreeNode<T>>,
    /// Of `value` and of all ancestors.
    hash: u64,
}

impl<T: Hash> TreeNode<T> {
    pub fn new(value: T, parent: Option<Self>) -> Self {
        let hash = FxBuildHasher.hash_one((&value, &parent));
        Self(Arc::new(Link { value, parent, hash }))
    }

    /// The node of the last of `values`, which start at the root.
    pub fn from_path(values: impl IntoIterator<Item = T>) -> Option<Self> {
        values.into_iter().fold(None, |parent, value| Some(Self::new(value, parent)))
    }
}

impl<T> TreeNode<T> {
    pub fn get_parent(&self) -> Option<&Self> {
        self.0.parent.as_ref()
    }

    /// This node, then its parent, and so on to the root.
    pub fn iter(&self) -> impl Iterator<Item = &Self> + Clone {
        std::iter::successors(Some(self), |node| node.get_parent())
    }

    /// Identifies this allocation, among equal nodes, while it is alive.
    pub fn as_ptr(&self) -> *const () {
        Arc::as_ptr(&self.0).cast()
    }
}

impl<T> Drop for Link<T> {
    fn drop(&mut self) {
        let mut next = self.parent.take();
        while let Some(mut link) = next.and_then(|node| Arc::into_inner(node.0)) {
            next = link.parent.take();
        }
    }
}

impl<T> Clone for TreeNode<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Deref for TreeNode<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0.value
    }
}

impl<T> Hash for TreeNode<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.0.hash);
    }
}

impl<T: PartialEq> PartialEq for TreeNode<T> {
    fn eq(&self, other: &Self) -> bool {
        let mut pairs = self.iter().zip(other.iter()).take_while(|(a, b)| !Arc::ptr_eq(&a.0, &b.0));
        pairs.all(|(a, b)| {
            a.0.hash == b.0.hash && a.0.parent.is_some() == b.0.parent.is_some() && a.0.value == b.0.value
        })
    }
}

impl<T: Eq> Eq for TreeNode<T> {}

impl<T: Ord> Ord for TreeNode<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        if Arc::ptr_eq(&self.0, &other.0) {
            return Ordering::Equal;
        }
        self.iter().map(Deref::deref).cmp(other.iter().map(Deref::deref))
    }
}

impl<T: Ord> PartialOrd for TreeNode<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T: fmt::Debug> fmt::Debug for TreeNode<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_list().entries(self.iter().map(Deref::deref)).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_are_equal_if_their_whole_paths_are() {
        let build_node = |path: &[u32]| TreeNode::from_path(path.iter().copied()).unwrap();
        assert_eq!(build_node(&[1, 2, 3]), build_node(&[1, 2, 3]));
        assert_ne!(build_node(&[1, 2, 3]), build_node(&[0, 2, 3]));
        assert_ne!(build_node(&[1, 2, 3]), build_node(&[2, 3]));
        assert!(build_node(&[2, 3]) < build_node(&[1, 2, 3]));
    }

    #[test]
    fn a_long_chain_does_not_overflow_the_stack() {
        let chain = TreeNode::from_path(0..200_000).unwrap();
        let copy = TreeNode::from_path(0..200_000).unwrap();
        assert!(copy == chain && copy.cmp(&chain).is_eq());
    }
}
