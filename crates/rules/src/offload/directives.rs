//! Formats clauses and directives in the user's language and API.

use std::collections::BTreeMap;

use stridescope_profile::{DataObject, Location, OffloadApi};

use super::variables::format_clause_argument;

const MAX_CLAUSE_VARIABLES: usize = 12;

/// The directions in which a variable must be copied.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct MapType {
    pub to_device: bool,
    pub from_device: bool,
}

/// A variable in a data clause.
pub type MapItem<'a> = (Option<&'a DataObject>, MapType);

#[derive(Clone, Copy)]
pub struct Dialect {
    api: Option<OffloadApi>,
    is_fortran: bool,
}

impl Dialect {
    pub fn new(api: Option<OffloadApi>, location: &Location) -> Self {
        let extension =
            location.file.as_deref().and_then(|file| file.rsplit_once('.')).map_or("", |(_, extension)| extension);
        Self { api, is_fortran: extension.starts_with(['f', 'F']) }
    }

    pub fn format_directive(self, openmp: &str, openacc: &str) -> String {
        self.format_for_api(|api| self.add_sentinel(api, openmp, openacc))
    }

    pub fn format_clauses(self, items: &[MapItem]) -> String {
        self.format_for_api(|api| format_map_clauses(api, items))
    }

    pub fn format_data_region(self, items: &[MapItem]) -> String {
        self.format_for_api(|api| {
            format!("{} {}", self.add_sentinel(api, "target data", "data"), format_map_clauses(api, items))
        })
    }

    /// Quotes the code for the program's API, or for both APIs if the log does not show which.
    fn format_for_api(self, format_code: impl Fn(OffloadApi) -> String) -> String {
        match self.api {
            Some(api) => format!("`{}`", format_code(api)),
            None => format!("`{}` or `{}`", format_code(OffloadApi::OpenAcc), format_code(OffloadApi::OpenMp)),
        }
    }

    fn add_sentinel(self, api: OffloadApi, openmp: &str, openacc: &str) -> String {
        let sentinel = if self.is_fortran { "!$" } else { "#pragma " };
        if api == OffloadApi::OpenMp { format!("{sentinel}omp {openmp}") } else { format!("{sentinel}acc {openacc}") }
    }

    /// The worksharing loop construct of OpenMP.
    pub fn get_loop_keyword(self) -> &'static str {
        if self.is_fortran { "do" } else { "for" }
    }
}

fn format_map_clauses(api: OffloadApi, items: &[MapItem]) -> String {
    let mut lists = BTreeMap::<_, Vec<_>>::new();
    for (variable, map_type) in items.iter().take(MAX_CLAUSE_VARIABLES) {
        lists.entry(map_type).or_default().push(format_clause_argument(*variable));
    }
    let format_clause = |(map_type, names): (&MapType, Vec<String>)| {
        let (openmp, openacc) = match (map_type.to_device, map_type.from_device) {
            (true, true) => ("tofrom", "copy"),
            (true, false) => ("to", "copyin"),
            (false, true) => ("from", "copyout"),
            (false, false) => ("alloc", "create"),
        };
        let names = names.join(", ");
        if api == OffloadApi::OpenMp { format!("map({openmp}: {names})") } else { format!("{openacc}({names})") }
    };
    let ellipsis = (items.len() > MAX_CLAUSE_VARIABLES).then(|| "...".to_owned());
    lists.into_iter().map(format_clause).chain(ellipsis).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use stridescope_profile::ObjectKind;

    use super::*;

    #[test]
    fn clauses_are_truncated_after_twelve_variables() {
        let variable = DataObject::new_named("a");
        let items = [(Some(&variable), MapType::default()); 13];
        let clause = format!("create({})", ["a"; 12].join(", "));
        assert_eq!(format_map_clauses(OffloadApi::OpenAcc, &items[..12]), clause);
        assert_eq!(format_map_clauses(OffloadApi::OpenAcc, &items), format!("{clause} ..."));
    }

    #[test]
    fn a_variable_without_a_name_has_a_placeholder() {
        let map_type = MapType { to_device: true, from_device: false };
        let location = Location { file: Some("/src/app.c".into()), line: Some(7), ..Location::default() };
        let variables = [
            Some(DataObject::new_named("u[0:n]")),
            Some(DataObject::new_allocation(ObjectKind::Heap, location.into(), None)),
            Some(DataObject::new_anonymous(ObjectKind::Stack)),
            None,
        ];
        let items = variables.each_ref().map(|variable| (variable.as_ref(), map_type));
        assert_eq!(format_map_clauses(OffloadApi::OpenMp, &items), "map(to: u[0:n], <array from app.c:7>, ..., ...)");
    }
}
