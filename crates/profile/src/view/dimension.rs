//! The dimensions that `--by` can select.

use crate::named_enum;

named_enum!(
    /// What the rows of a view can be split by.
    Dimension {
        Process = "process",
        Thread = "thread",
        Region = "region",
        Pc = "pc",
        Loop = "loop",
        Stack = "stack",
    }
);

#[derive(Clone, Copy)]
pub(crate) struct DimensionSet(u8);

impl DimensionSet {
    pub const EMPTY: Self = Self(0);

    pub fn contains(self, dimension: Dimension) -> bool {
        self.0 & 1 << dimension as u8 != 0
    }

    pub fn iter(self) -> impl Iterator<Item = Dimension> {
        Dimension::ALL.iter().copied().filter(move |&dimension| self.contains(dimension))
    }
}

impl FromIterator<Dimension> for DimensionSet {
    fn from_iter<I: IntoIterator<Item = Dimension>>(dimensions: I) -> Self {
        Self(dimensions.into_iter().fold(0, |bits, dimension| bits | 1 << dimension as u8))
    }
}
