//! The variables that a function maps repeatedly, and the one data region that would keep them on the device.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use stridescope_profile::{Cause, DataObject, Direction, Location, Name, OffloadApi, Profile, Transfer, get_file_name};

use super::directives::{Dialect, MapItem, MapType};
use super::is_array;
use super::variables::VariableList;

/// More than any advice lists.
const MAX_RANKED_VARIABLES: usize = 64;

pub struct Residency<'a>(FxHashMap<Scope<'a>, RemappedVariables<'a>>);

/// A change to the program.
pub struct Fix {
    pub cause: Cause,
    pub advice: String,
}

/// A file and a function.
type Scope<'a> = (&'a Option<Name>, &'a Option<Name>);

struct RemappedVariables<'a> {
    by_name: FxHashMap<Option<&'a str>, Variable<'a>>,
    /// In descending order of bytes.
    largest: Vec<MapItem<'a>>,
}

#[derive(Default)]
struct Variable<'a> {
    object: Option<&'a DataObject>,
    map_type: MapType,
    /// `None` if it is mapped only once.
    remapped_bytes: Option<u64>,
}

impl<'a> Residency<'a> {
    pub fn new(profile: &'a Profile) -> Self {
        let mut scopes = FxHashMap::<_, FxHashMap<_, Variable>>::default();
        let mut update_variable =
            |location: &'a Location, object: &'a Option<DataObject>, update: &dyn Fn(&mut Variable)| {
                let variables = scopes.entry(get_scope(location)).or_default();
                let variable = variables.entry(object.as_ref().map(DataObject::get_base_name)).or_default();
                variable.object = variable.object.or(object.as_ref());
                update(variable);
            };
        for row in profile.mappings.iter().filter(|row| is_array(row.all) && row.repeated.count > 0) {
            update_variable(&row.location, &row.variable, &|variable| variable.add_remapped_bytes(row.repeated.bytes));
        }
        for row in profile.transfers.iter().filter(|row| !row.is_metadata) {
            update_variable(&row.location, &row.variable, &|variable| {
                variable.map_type.to_device |= row.direction == Direction::ToDevice;
                variable.map_type.from_device |=
                    row.direction == Direction::ToHost && row.count != Some(row.kinds.round_trip.count);
                // Where allocations are not logged, a repeated copy may come with a repeated mapping.
                if profile.mappings.is_empty() && row.kinds.repeated.count > 0 {
                    variable.add_remapped_bytes(row.kinds.repeated.bytes);
                }
            });
        }
        Self(scopes.into_iter().map(|(scope, variables)| (scope, RemappedVariables::new(variables))).collect())
    }

    pub fn is_remapped(&self, location: &Location, variable: Option<&DataObject>) -> bool {
        let variables = self.0.get(&get_scope(location));
        variables.is_some_and(|variables| variables.by_name.contains_key(&variable.map(DataObject::get_base_name)))
    }

    pub fn advise_region_around_loop(&self, location: &Location, api: Option<OffloadApi>) -> Fix {
        advise_data_region(location, api, self.get_map_items(location), "the loop that reaches this line")
    }

    /// For `uploads` between consecutive kernels, outside any loop.
    pub fn advise_region_around_kernels(&self, location: &Location, uploads: &[&Transfer]) -> Fix {
        let mut items = self.get_map_items(location).to_vec();
        for variable in uploads.iter().map(|row| row.variable.as_ref()) {
            if !self.is_remapped(location, variable) {
                items.push((variable, MapType { to_device: true, from_device: true }));
            }
        }
        advise_data_region(location, uploads[0].api, &items, "the kernels before and after this line")
    }

    fn get_map_items<'b>(&'b self, location: &'b Location) -> &'b [MapItem<'b>] {
        let scopes: &FxHashMap<Scope<'b>, RemappedVariables<'b>> = &self.0;
        scopes.get(&get_scope(location)).map_or(&[], |variables| &variables.largest)
    }
}

impl<'a> RemappedVariables<'a> {
    fn new(mut by_name: FxHashMap<Option<&'a str>, Variable<'a>>) -> Self {
        by_name.retain(|_, variable| variable.remapped_bytes.is_some());
        let get_key = |variable: &Variable<'a>| (Reverse(variable.remapped_bytes), variable.object, variable.map_type);
        let mut ranked: Vec<_> = by_name.values().map(get_key).collect();
        if ranked.len() > MAX_RANKED_VARIABLES {
            ranked.select_nth_unstable(MAX_RANKED_VARIABLES);
            ranked.truncate(MAX_RANKED_VARIABLES);
        }
        ranked.sort_unstable();
        Self { by_name, largest: ranked.into_iter().map(|(_, object, map_type)| (object, map_type)).collect() }
    }
}

impl Variable<'_> {
    fn add_remapped_bytes(&mut self, bytes: u64) {
        self.remapped_bytes = Some(self.remapped_bytes.unwrap_or(0).saturating_add(bytes));
    }
}

fn get_scope(location: &Location) -> Scope<'_> {
    (&location.file, &location.function)
}

fn advise_data_region(location: &Location, api: Option<OffloadApi>, items: &[MapItem], extent: &str) -> Fix {
    let dialect = Dialect::new(api, location);
    let advice = format!(
        "Keep {} resident on the device: put {} around {extent}. If the host accesses an array section in between, \
         copy only that section with {}.",
        VariableList::from_iter(items.iter().map(|&(variable, _)| variable)),
        dialect.format_data_region(items),
        dialect.format_directive("target update", "update"),
    );
    let parts = [location.function.as_deref(), location.file.as_deref().map(get_file_name)];
    let scope = parts.into_iter().flatten().chain(["the program"]).take(2).collect::<Vec<_>>().join(" in ");
    let cause = Cause { kind: "a data region".into(), object: None, scope: Some(format!("for {scope}").into()) };
    Fix { cause, advice }
}
