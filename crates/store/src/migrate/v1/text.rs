//! Converts the display text that format version 1 stored into entities. No other code parses that text.
//!
//! Each entity renders to the text that it came from.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use stridescope_profile::{
    DataObject, LibraryFunction, Location, Module, NEAREST_CALLER_COUNT, Name, ObjectKind, Region, RegionKind,
    RegionLabel, Spread, Stack, StackFrame, get_file_name,
};

/// Parses each distinct text of one profile once.
#[derive(Default)]
pub struct TextParser {
    /// By function and base name: a location in the only such file, or `None` if there are several.
    files: FxHashMap<(Name, String), Option<Arc<Location>>>,
    stacks: FxHashMap<Name, Option<Stack>>,
    modules: FxHashMap<Name, Module>,
    library_functions: FxHashMap<Name, LibraryFunction>,
    objects: FxHashMap<Name, DataObject>,
    regions: FxHashMap<Name, Region>,
    region_paths: FxHashMap<Name, Option<Region>>,
}

impl TextParser {
    /// Version 1 has the kind of a region only in the rows that measure it.
    pub fn new(parallel_region_names: impl IntoIterator<Item = Name>) -> Self {
        let build_entry = |name: Name| (name.clone(), Region::new_root(name, RegionKind::Parallel));
        Self { regions: parallel_region_names.into_iter().map(build_entry).collect(), ..Self::default() }
    }

    /// `locations` supply the directories that `callers` left out.
    pub fn add_locations(&mut self, locations: &[Arc<Location>]) {
        for location in locations {
            let Some((function, path)) = location.function.as_ref().zip(location.file.as_ref()) else { continue };
            let key = (function.clone(), get_file_name(path).to_owned());
            let known = self.files.entry(key).or_insert_with(|| Some(location.clone()));
            known.take_if(|known| known.file != location.file);
        }
    }

    pub fn parse_module(&mut self, path: &Name) -> Option<Module> {
        Some(self.modules.entry(path.clone()).or_insert_with(|| path.clone().into()).clone())
    }

    pub fn parse_library_function(&mut self, name: &Name) -> Option<LibraryFunction> {
        Some(self.library_functions.entry(name.clone()).or_insert_with(|| name.clone().into()).clone())
    }

    pub fn parse_object(&mut self, text: &Name) -> Option<DataObject> {
        Some(self.objects.entry(text.clone()).or_insert_with(|| parse_object_name(text)).clone())
    }

    pub fn parse_region(&mut self, name: &Name) -> Option<Region> {
        let build_region = || match &**name {
            Region::THREAD_NAME => Region::new_thread(),
            _ => Region::new_user(name.clone()),
        };
        Some(self.regions.entry(name.clone()).or_insert_with(build_region).clone())
    }

    /// For `solve => sweep`.
    pub fn parse_region_path(&mut self, text: &Name) -> Option<Region> {
        if let Some(region) = self.region_paths.get(text) {
            return region.clone();
        }
        let regions = text.split(Region::PATH_SEPARATOR).filter_map(|name| self.parse_region(&name.into()));
        let region = Region::from_path(regions.map(|region| RegionLabel::clone(&region)));
        self.region_paths.insert(text.clone(), region.clone());
        region
    }

    /// For `sweep (solver.c:9) < main (solver.c:44)`.
    pub fn parse_callers(&mut self, text: &Name) -> Option<Stack> {
        if let Some(stack) = self.stacks.get(text) {
            return stack.clone();
        }
        let parse_frame = |caller| StackFrame::from(Arc::new(self.parse_caller(caller)));
        let frames: Vec<_> = text.splitn(NEAREST_CALLER_COUNT, " < ").map(parse_frame).collect();
        let stack = Stack::from_path(frames.into_iter().rev());
        self.stacks.insert(text.clone(), stack.clone());
        stack
    }

    fn parse_caller(&self, text: &str) -> Location {
        let parse_call = || {
            let (function, position) = text.strip_suffix(')')?.rsplit_once(" (")?;
            let (file, line) = split_line(position).filter(|&(file, _)| file == get_file_name(file))?;
            let function = Name::from(function);
            let sibling = self.files.get(&(function.clone(), file.to_owned())).and_then(Option::as_deref);
            let in_file =
                sibling.cloned().unwrap_or_else(|| Location { file: Some(file.into()), ..Location::default() });
            Some(Location { line: Some(line), function: Some(function), ..in_file })
        };
        parse_call().unwrap_or_else(|| Location { function: Some(text.into()), ..Location::default() })
    }
}

/// The object that the `metric` of a spread names, if any.
pub fn parse_first_touch_metric(metric: &str) -> Option<DataObject> {
    metric.strip_prefix(Spread::FIRST_TOUCH_PREFIX).map(parse_object_name)
}

/// The text does not distinguish device allocations from others, or globals from other variables. Neither
/// affects an object's identity.
pub fn parse_object_name(text: &str) -> DataObject {
    let build_allocation = |location| DataObject::new_allocation(ObjectKind::Heap, Arc::new(location), None);
    let bracketed = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    if let Some((file, line)) = split_line(text) {
        build_allocation(Location { file: Some(file.into()), line: Some(line), ..Location::default() })
    } else if let Some(function) = bracketed.and_then(|inner| inner.strip_prefix("allocated in ")) {
        build_allocation(Location { function: Some(function.into()), ..Location::default() })
    } else if let Some(kind) = bracketed.and_then(|inner| inner.parse().ok()) {
        DataObject::new_anonymous(kind)
    } else {
        DataObject::new_global(text)
    }
}

/// For `file:line`, where the line has the digits that formatting it gives.
fn split_line(text: &str) -> Option<(&str, u32)> {
    let (file, digits) = text.rsplit_once(':')?;
    Some((file, digits.parse().ok().filter(|line: &u32| line.to_string() == digits)?))
}

#[cfg(test)]
mod tests {
    use stridescope_profile::ObjectKey;

    use super::*;

    #[test]
    fn callers_render_to_their_original_text() {
        for text in [
            "sweep (solver.c:9) < main (solver.c:44)",
            "a.c:3 < libsolver.so < operator< (set.cpp:7)",
            "f<(1) < (2)> (a.cpp:1) < g (a.cpp:2) < h (a.cpp:3)",
            "f (a.c:007) < g (dir/a.c:1) < (anonymous namespace)::h",
            " < ",
            "",
        ] {
            assert_eq!(&*TextParser::default().parse_callers(&text.into()).unwrap().format_callers(), text);
        }
    }

    #[test]
    fn objects_get_their_keys_and_render_to_their_original_text() {
        for (text, key) in [
            ("/src/a:b.c:24", ObjectKey::AllocatedAt { file: "/src/a:b.c", line: 24 }),
            ("[allocated in operator[]]", ObjectKey::AllocatedIn { function: "operator[]" }),
            ("[stack]", ObjectKey::Anonymous(ObjectKind::Stack)),
            ("[thread-local]", ObjectKey::Anonymous(ObjectKind::ThreadLocal)),
            ("[heap]", ObjectKey::Anonymous(ObjectKind::Heap)),
            ("[shared]", ObjectKey::Anonymous(ObjectKind::Shared)),
            ("mesh::table", ObjectKey::Variable("mesh::table")),
            ("a.c:+1", ObjectKey::Variable("a.c:+1")),
            ("[other]", ObjectKey::Variable("[other]")),
        ] {
            let object = parse_object_name(text);
            assert_eq!((object.get_key(), object.get_name()), (key, text));
        }
    }

    #[test]
    fn a_region_path_has_the_kinds_of_its_regions() {
        let text = Name::from("parallel setup => parallel a.c:3 => ");
        let region = TextParser::new(["parallel a.c:3".into()]).parse_region_path(&text).unwrap();
        let kinds: Vec<_> = region.iter().map(|region| region.kind).collect();
        assert_eq!(kinds, [RegionKind::User, RegionKind::Parallel, RegionKind::User]);
        assert_eq!(region.format_path(), text);
    }

    #[test]
    fn a_caller_gets_the_path_of_its_function_unless_that_is_ambiguous() {
        let locations = [("sweep", "/lib/a.c"), ("init", "/lib/a.c"), ("init", "/app/a.c")].map(|(function, file)| {
            Arc::new(Location { function: Some(function.into()), file: Some(file.into()), ..Location::default() })
        });
        let mut parser = TextParser::default();
        parser.add_locations(&locations);
        let stack = parser.parse_callers(&"sweep (a.c:9) < init (a.c:4)".into()).unwrap();
        let positions: Vec<_> =
            stack.iter().map(|frame| (frame.location.file.as_deref(), frame.location.line)).collect();
        assert_eq!(positions, [(Some("/lib/a.c"), Some(9)), (Some("a.c"), Some(4))]);
    }
}
