//! A shared, immutable entity that is identified by a part of its fields.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use rustc_hash::FxBuildHasher;

use crate::Name;

pub trait Entity {
    /// What is equal for one entity in all processes, runs and format versions.
    type Key<'a>: Hash + Ord
    where
        Self: 'a;

    fn get_key(&self) -> Self::Key<'_>;

    /// What tables show. It depends on the key alone, but need not show all of it.
    fn format_name(&self) -> Name;
}

/// Handles are equal if their keys are, and sort by name.
pub struct Handle<T>(Arc<Entry<T>>);

struct Entry<T> {
    entity: T,
    name: Name,
    key_hash: u64,
}

impl<T: Entity> Handle<T> {
    pub fn new(entity: T) -> Self {
        let name = entity.format_name();
        let key_hash = FxBuildHasher.hash_one(entity.get_key());
        Self(Arc::new(Entry { entity, name, key_hash }))
    }
}

impl<T> Handle<T> {
    pub fn get_name(&self) -> &str {
        &self.0.name
    }

    /// Identifies this allocation, among equal handles, while it is alive.
    pub fn as_ptr(&self) -> *const () {
        Arc::as_ptr(&self.0).cast()
    }
}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Deref for Handle<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0.entity
    }
}

impl<T> Hash for Handle<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.0.key_hash);
    }
}

impl<T: Entity> PartialEq for Handle<T> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0.key_hash == other.0.key_hash && self.get_key() == other.get_key()
    }
}

impl<T: Entity> Eq for Handle<T> {}

impl<T: Entity> Ord for Handle<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        if Arc::ptr_eq(&self.0, &other.0) {
            return Ordering::Equal;
        }
        self.0.name.cmp(&other.0.name).then_with(|| self.get_key().cmp(&other.get_key()))
    }
}

impl<T: Entity> PartialOrd for Handle<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> fmt::Display for Handle<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(&self.0.name)
    }
}

impl<T: fmt::Debug> fmt::Debug for Handle<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.entity.fmt(formatter)
    }
}
