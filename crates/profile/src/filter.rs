//! Restricts a profile to some source locations.

use crate::{Location, Profile, SavingsModel, Unfiltered};

impl Profile {
    /// The findings that remain are those that the rules computed from all rows.
    pub fn retain_locations(&mut self, is_selected: impl Fn(&Location) -> bool) {
        if self.unfiltered.is_none() {
            self.unfiltered = Some(Box::new(Unfiltered {
                finding_count: self.findings.len(),
                selected_functions: self.list_called_functions(),
                coverage: self.compute_coverage(),
                wall_scale: SavingsModel::new(self).wall_scale,
            }));
        }
        self.unfiltered
            .iter_mut()
            .for_each(|unfiltered| unfiltered.selected_functions.retain(|function| is_selected(function)));
        self.retain_rows(is_selected);
    }
}
