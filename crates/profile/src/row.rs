//! What a table's row type declares, and the operations on a whole profile that follow from it.

use std::sync::Arc;

use crate::aggregate::{Aggregate, aggregate_rows};
use crate::codec::{self, Encoder, PathMapper, Record, Sink, Source, StoredTable};
use crate::view::View;
use crate::{EntityPools, Location, Measurement};

/// `#[derive(Row)]` implements it.
pub(crate) trait Row: Record {
    type MergePolicy: MergePolicy<Self>;

    const VIEWS: &'static [&'static View];

    /// Rows without one pass every filter.
    fn get_location(&self) -> Option<&Arc<Location>> {
        None
    }

    /// A further location whose source text the profile must keep.
    fn get_secondary_location(&self) -> Option<&Arc<Location>> {
        None
    }

    fn set_process(&mut self, _process: Option<u32>) {}

    /// Runs before aggregation, and drops the parts of the key that a large job does not keep.
    fn generalize_key(&mut self) {}

    /// Runs after aggregation.
    fn normalize_totals(&mut self) {}

    /// Emits the row's amount of each per-line metric.
    fn emit_measurements<'a>(&'a self, _emit: &mut impl FnMut(Measurement<'a>)) {}
}

/// What happens to a table when profiles merge. The default is to concatenate the rows.
pub(crate) trait MergePolicy<R> {
    const IS_AGGREGATED: bool = false;

    fn append_rows(rows: &mut Vec<R>, other: Vec<R>) {
        rows.extend(other);
    }

    fn aggregate_rows(_rows: &mut Vec<R>) {}
    fn set_process(_rows: &mut [R], _process: Option<u32>) {}
    fn clear_exact_flags(_rows: &mut [R]) {}
}

/// Rows are concatenated, and in a large job those with equal keys are merged.
pub(crate) struct Aggregated;

/// Rows are concatenated, and never changed.
pub(crate) struct Concatenated;

/// Rows are dropped, as they must be computed again from the merged profile.
pub(crate) struct Recomputed;

impl<R: Row + Aggregate> MergePolicy<R> for Aggregated {
    const IS_AGGREGATED: bool = true;

    fn aggregate_rows(rows: &mut Vec<R>) {
        rows.iter_mut().for_each(R::generalize_key);
        aggregate_rows(rows);
        rows.iter_mut().for_each(R::normalize_totals);
    }

    fn set_process(rows: &mut [R], process: Option<u32>) {
        rows.iter_mut().for_each(|row| row.set_process(process));
    }

    fn clear_exact_flags(rows: &mut [R]) {
        rows.iter_mut().for_each(R::clear_exact_flags);
    }
}

impl<R> MergePolicy<R> for Concatenated {}

impl<R> MergePolicy<R> for Recomputed {
    fn append_rows(rows: &mut Vec<R>, _other: Vec<R>) {
        rows.clear();
    }
}

/// A stored field of `Profile`. The defaults are for one that has no locations or measures.
pub(crate) trait Collection: Sized {
    const VIEWS: &'static [&'static View];

    fn describe_tables(tables: &mut Vec<StoredTable>);
    fn write_tables<S: Sink>(&self, encoder: &mut Encoder, sink: &mut S) -> Result<(), S::Error>;
    fn read_tables<S: Source>(pools: &EntityPools, source: &mut S) -> Result<Self, S::Error>;
    fn append_rows(&mut self, other: Self);
    fn remap_paths(&mut self, mapper: &mut PathMapper);
    fn aggregate_rows(&mut self) {}
    fn set_process(&mut self, _process: Option<u32>) {}
    fn clear_exact_flags(&mut self) {}
    fn retain_locations(&mut self, _is_selected: impl Fn(&Location) -> bool) {}
    fn emit_measurements<'a>(&'a self, _emit: &mut impl FnMut(Measurement<'a>)) {}

    fn count_aggregated_rows(&self) -> usize {
        0
    }

    fn iter_locations(&self) -> impl Iterator<Item = &Arc<Location>> {
        std::iter::empty()
    }
}

impl<R: Row> Collection for Vec<R> {
    const VIEWS: &'static [&'static View] = R::VIEWS;

    fn describe_tables(tables: &mut Vec<StoredTable>) {
        codec::describe_table::<R>(tables);
    }

    fn write_tables<S: Sink>(&self, encoder: &mut Encoder, sink: &mut S) -> Result<(), S::Error> {
        codec::write_table(self, encoder, sink)
    }

    fn read_tables<S: Source>(pools: &EntityPools, source: &mut S) -> Result<Self, S::Error> {
        codec::read_table(pools, source)
    }

    fn append_rows(&mut self, other: Self) {
        R::MergePolicy::append_rows(self, other);
    }

    fn remap_paths(&mut self, mapper: &mut PathMapper) {
        self.iter_mut().for_each(|row| row.remap_paths(mapper));
    }

    fn aggregate_rows(&mut self) {
        R::MergePolicy::aggregate_rows(self);
    }

    fn set_process(&mut self, process: Option<u32>) {
        R::MergePolicy::set_process(self, process);
    }

    fn clear_exact_flags(&mut self) {
        R::MergePolicy::clear_exact_flags(self);
    }

    fn retain_locations(&mut self, is_selected: impl Fn(&Location) -> bool) {
        self.retain(|row| row.get_location().is_none_or(|location| is_selected(location)));
    }

    fn emit_measurements<'a>(&'a self, emit: &mut impl FnMut(Measurement<'a>)) {
        self.iter().for_each(|row| row.emit_measurements(emit));
    }

    fn count_aggregated_rows(&self) -> usize {
        if R::MergePolicy::IS_AGGREGATED { self.len() } else { 0 }
    }

    fn iter_locations(&self) -> impl Iterator<Item = &Arc<Location>> {
        self.iter().flat_map(|row| row.get_location().into_iter().chain(row.get_secondary_location()))
    }
}

/// Declares `Profile` from its tables, with each method that applies to all of them.
macro_rules! declare_tables {
    ($($(#[$doc:meta])* $table:ident: $type:ty,)*) => {
        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct Profile {
            $($(#[$doc])* pub $table: $type,)*
            /// Set by a filter, and never stored.
            pub unfiltered: Option<Box<Unfiltered>>,
        }

        const _: () = {
            use $crate::codec::{Encoder, PathMapper, Sink, Source, StoredTable};
            use $crate::row::Collection;
            use $crate::view::View;

            impl Profile {
                /// In the order of the tables.
                pub fn list_views() -> impl Iterator<Item = &'static View> {
                    [$(<$type>::VIEWS),*].into_iter().flatten().copied()
                }

                /// The tables that [`Self::write_tables`] writes.
                pub fn describe_tables() -> Vec<StoredTable> {
                    let mut tables = EntityPools::describe_tables();
                    $(<$type>::describe_tables(&mut tables);)*
                    tables
                }

                pub fn write_tables<S: Sink>(&self, sink: &mut S) -> Result<(), S::Error> {
                    let mut encoder = Encoder::default();
                    $(self.$table.write_tables(&mut encoder, sink)?;)*
                    EntityPools::write_tables(&mut encoder, sink)
                }

                pub fn read_tables<S: Source>(source: &mut S) -> Result<Self, S::Error> {
                    let pools = EntityPools::read_tables(source)?;
                    Ok(Self { $($table: Collection::read_tables(&pools, source)?,)* unfiltered: None })
                }

                /// The locations of all rows, with duplicates.
                pub fn iter_locations(&self) -> impl Iterator<Item = &Arc<Location>> {
                    let locations: [Box<dyn Iterator<Item = _>>; _] = [$(Box::new(self.$table.iter_locations()),)*];
                    locations.into_iter().flatten()
                }

                /// Calls `visit` with each amount that is positive and finite.
                pub fn visit_measurements<'a>(&'a self, mut visit: impl FnMut(Measurement<'a>)) {
                    let mut emit = |measurement: Measurement<'a>| {
                        if measurement.amount > 0.0 && measurement.amount.is_finite() {
                            visit(measurement);
                        }
                    };
                    $(self.$table.emit_measurements(&mut emit);)*
                }

                /// For partial data, whose counts are lower bounds.
                pub fn clear_exact_flags(&mut self) {
                    $(self.$table.clear_exact_flags();)*
                }

                /// Replaces the directory `old` with `new` at the start of each source path.
                pub fn remap_paths(&mut self, old: &str, new: &str) {
                    let mut mapper = PathMapper::new(old, new);
                    $(self.$table.remap_paths(&mut mapper);)*
                    for function in self.unfiltered.iter_mut().flat_map(|unfiltered| &mut unfiltered.selected_functions) {
                        *function = mapper.remap_entity(function);
                    }
                }

                fn append_rows(&mut self, other: Self) {
                    $(self.$table.append_rows(other.$table);)*
                }

                fn aggregate_rows(&mut self) {
                    $(self.$table.aggregate_rows();)*
                }

                fn set_process(&mut self, process: Option<u32>) {
                    $(self.$table.set_process(process);)*
                }

                fn retain_rows(&mut self, is_selected: impl Fn(&Location) -> bool) {
                    $(self.$table.retain_locations(&is_selected);)*
                }

                /// Of the tables that `aggregate_rows` can shrink.
                fn count_aggregated_rows(&self) -> usize {
                    0 $(+ self.$table.count_aggregated_rows())*
                }
            }
        };
    };
}
pub(crate) use declare_tables;
