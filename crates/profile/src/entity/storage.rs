//! How each entity is stored.

use std::sync::Arc;

use crate::codec::{DerivedColumn, PathMapper, StoredEntity};
use crate::{
    CallPath, DataObject, LibraryFunction, Location, Loop, LoopAttributes, Module, ModuleFile, Name, ObjectAttributes,
    ObjectKind, Region, RegionKind, RegionLabel, Stack, StackFrame,
};

impl StoredEntity for Module {
    type Content = ModuleFile;
    type Variant = Option<Name>;

    const LABEL_COLUMN: &'static str = "path";

    fn from_content(content: ModuleFile, _: Option<Self>) -> Self {
        Self::new(content)
    }

    fn to_content(&self) -> ModuleFile {
        ModuleFile::clone(self)
    }

    fn get_variant(&self) -> Option<Name> {
        self.build_id.clone()
    }
}

impl StoredEntity for Arc<Location> {
    type Content = Location;
    type Variant = Option<Name>;

    const LABEL_COLUMN: &'static str = "file";

    fn from_content(content: Location, _: Option<Self>) -> Self {
        Self::new(content)
    }

    fn to_content(&self) -> Location {
        Location::clone(self)
    }

    fn get_variant(&self) -> Option<Name> {
        self.module.as_ref()?.get_variant()
    }

    fn remap_own_paths(location: &mut Location, mapper: &PathMapper) {
        location.file.iter_mut().for_each(|file| mapper.remap_name(file));
    }
}

impl StoredEntity for Stack {
    type Content = StackFrame;
    type Variant = ();

    const LABEL_COLUMN: &'static str = "callers";
    const DERIVED_COLUMN: Option<DerivedColumn<Self>> = Some(("callers", Self::format_callers));
    const HAS_PARENT: bool = true;

    fn from_content(content: StackFrame, parent: Option<Self>) -> Self {
        Self::new(content, parent)
    }

    fn to_content(&self) -> StackFrame {
        StackFrame::clone(self)
    }

    fn get_variant(&self) {}

    fn get_parent(&self) -> Option<&Self> {
        Self::get_parent(self)
    }
}

impl StoredEntity for CallPath {
    type Content = Arc<Location>;
    type Variant = ();

    const LABEL_COLUMN: &'static str = "location";
    const HAS_PARENT: bool = true;

    fn from_content(function: Arc<Location>, parent: Option<Self>) -> Self {
        Self::new(function, parent)
    }

    fn to_content(&self) -> Arc<Location> {
        Arc::clone(self)
    }

    fn get_variant(&self) {}

    fn get_parent(&self) -> Option<&Self> {
        Self::get_parent(self)
    }
}

impl StoredEntity for Region {
    type Content = RegionLabel;
    type Variant = RegionKind;

    const LABEL_COLUMN: &'static str = "name";
    const DERIVED_COLUMN: Option<DerivedColumn<Self>> = Some(("path", Self::format_path));
    const HAS_PARENT: bool = true;

    fn from_content(content: RegionLabel, parent: Option<Self>) -> Self {
        Self::new(content, parent)
    }

    fn to_content(&self) -> RegionLabel {
        RegionLabel::clone(self)
    }

    fn get_variant(&self) -> RegionKind {
        self.kind
    }

    fn get_parent(&self) -> Option<&Self> {
        Self::get_parent(self)
    }
}

impl StoredEntity for DataObject {
    type Content = ObjectAttributes;
    type Variant = (ObjectKind, bool);

    const LABEL_COLUMN: &'static str = "name";
    const DERIVED_COLUMN: Option<DerivedColumn<Self>> = Some(("name", |object| object.get_name().into()));

    fn from_content(content: ObjectAttributes, _: Option<Self>) -> Self {
        Self::new(content)
    }

    fn to_content(&self) -> ObjectAttributes {
        ObjectAttributes::clone(self)
    }

    fn get_variant(&self) -> (ObjectKind, bool) {
        (self.kind, self.is_inferred)
    }
}

impl StoredEntity for LibraryFunction {
    type Content = Name;
    type Variant = ();

    const LABEL_COLUMN: &'static str = "name";

    fn from_content(name: Name, _: Option<Self>) -> Self {
        name.into()
    }

    fn to_content(&self) -> Name {
        self.name.clone()
    }

    fn get_variant(&self) {}
}

impl StoredEntity for Loop {
    type Content = LoopAttributes;
    type Variant = Arc<Location>;

    const LABEL_COLUMN: &'static str = "name";
    const DERIVED_COLUMN: Option<DerivedColumn<Self>> = Some(("name", |source_loop| source_loop.get_name().into()));

    fn from_content(content: LoopAttributes, _: Option<Self>) -> Self {
        Self::new(content)
    }

    fn to_content(&self) -> LoopAttributes {
        LoopAttributes::clone(self)
    }

    fn get_variant(&self) -> Arc<Location> {
        self.location.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::Field;

    #[test]
    fn a_remapped_object_keeps_its_attributes() {
        let location = Arc::new(Location { file: Some("/build/src/a.c".into()), line: Some(7), ..Location::default() });
        let stack = Stack::new(location.clone().into(), None);
        let known = DataObject::new_allocation(ObjectKind::Heap, location, Some(stack));
        let mut objects = [known.to_inferred(), known, DataObject::new_global("/build/table")];
        let mut mapper = PathMapper::new("/build/", "/home/a");
        objects.iter_mut().for_each(|object| object.remap_paths(&mut mapper));
        let summaries = objects.each_ref().map(|object| (object.get_name(), object.is_inferred));
        assert_eq!(summaries, [("/home/a/src/a.c:7", true), ("/home/a/src/a.c:7", false), ("/build/table", false)]);
        assert_eq!(objects[0].stack.as_ref().unwrap().location.file.as_deref(), Some("/home/a/src/a.c"));
    }
}
