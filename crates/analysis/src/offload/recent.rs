//! A map that evicts its oldest entries, so that memory does not grow with the length of a run.

use std::hash::Hash;

use rustc_hash::FxHashMap;

/// An entry stays until at least this many others have been used.
const GENERATION_LENGTH: usize = 200_000;

pub struct RecentMap<K, V> {
    current: FxHashMap<K, V>,
    previous: FxHashMap<K, V>,
}

impl<K, V> Default for RecentMap<K, V> {
    fn default() -> Self {
        Self { current: FxHashMap::default(), previous: FxHashMap::default() }
    }
}

impl<K: Hash + Eq + Copy, V: Copy> RecentMap<K, V> {
    pub fn get(&self, key: &K) -> Option<V> {
        self.current.get(key).or_else(|| self.previous.get(key)).copied()
    }

    /// Returns the previous value.
    #[inline]
    pub fn replace(&mut self, key: K, value: V) -> Option<V> {
        if self.current.len() == GENERATION_LENGTH {
            std::mem::swap(&mut self.current, &mut self.previous);
            self.current.clear();
        }
        self.current.insert(key, value).or_else(|| self.previous.get(&key).copied())
    }
}
