//! Begins and ends regions in the calling thread's tree, whether or not they nest properly.

use stridescope_counters::read_time_stamp;
use stridescope_protocol::counters::{MAX_READING_WORDS, Reading};

use super::tree::{OpenRegion, Tree};
use super::{OVERLAPPING, RegionEnd, TreeGuard, names};

impl TreeGuard {
    /// Calls `apply` with a fresh reading, and returns its time stamp.
    #[inline]
    pub fn take_reading(&mut self, apply: impl FnOnce(&mut Tree, &[u64])) -> u64 {
        #[inline(never)]
        fn with_counters(guard: &TreeGuard) -> Reading {
            let mut reading = [0; MAX_READING_WORDS];
            guard.counters.read_groups(&guard.process.collector.session.counters, &mut reading);
            guard.tree.record_lost_groups(guard.counters.get_lost_groups());
            reading
        }
        if self.tree.reading_words == 1 {
            let now = read_time_stamp();
            apply(self.tree, &[now]);
            return now;
        }
        let reading = with_counters(self);
        let words = self.tree.reading_words;
        apply(self.tree, &reading[..words]);
        reading[0]
    }

    #[inline]
    pub fn begin_region(&mut self, name: &[u8], token: u64) {
        if self.tree.is_full() {
            self.end_down_to(1);
        }
        let Some(node) =
            self.tree.intern_name(self.process, name).and_then(|name| self.tree.get_node(self.process, name))
        else {
            return;
        };
        let outer = self.regions.context.get();
        let now = self.take_reading(|tree, reading| tree.push_region(OpenRegion { node, token, outer }, reading));
        self.regions.switch_context(outer.enter_region(node.name.region), now, self.process, self.slot);
    }

    #[inline]
    pub fn end_region(&mut self, region_end: RegionEnd) {
        let position = self.tree.open[1..].iter().rposition(|open| match region_end {
            RegionEnd::Name(name) => open.node.name.region.key == names::truncate_name(name),
            RegionEnd::Token(token) => open.token == token,
        });
        match (position.map(|position| position + 1), region_end) {
            (Some(position), _) if position + 1 == self.tree.open.len() => self.end_at(position),
            (Some(position), _) => self.end_inner(position),
            (None, RegionEnd::Name(name)) => self.end_unknown(names::truncate_name(name)),
            (None, RegionEnd::Token(_)) => {}
        }
    }

    /// Ends a region that is not the innermost.
    #[cold]
    fn end_inner(&mut self, position: usize) {
        for inner in (position + 1..self.tree.open.len()).rev() {
            if self.tree.open[inner].token != OVERLAPPING {
                self.tree.count_missing_end(inner);
                self.end_at(inner);
            }
        }
        self.end_at(position);
    }

    #[cold]
    fn end_unknown(&mut self, name: &[u8]) {
        let Some(name) = self.tree.intern_name(self.process, name) else { return };
        // Past the limit, many names are one region.
        match self.tree.open.iter().rposition(|open| core::ptr::eq(open.node.name, name)) {
            Some(position) => self.end_inner(position),
            None => self.tree.count_unmatched_end(self.process, name),
        }
    }

    #[inline]
    fn end_at(&mut self, position: usize) {
        let outer = self.tree.open[position].outer;
        let now = self.take_reading(|tree, reading| tree.remove_region(position, reading));
        let context = self.tree.open[position..].iter_mut().fold(outer, |outer, open| {
            open.outer = outer;
            outer.enter_region(open.node.name.region)
        });
        self.regions.switch_context(context, now, self.process, self.slot);
    }

    #[cold]
    fn end_down_to(&mut self, length: usize) {
        for position in (length..self.tree.open.len()).rev() {
            self.tree.count_missing_end(position);
            self.end_at(position);
        }
    }

    pub fn end_all(&mut self) {
        self.end_down_to(1);
        self.take_reading(|tree, reading| tree.remove_region(0, reading));
    }
}
