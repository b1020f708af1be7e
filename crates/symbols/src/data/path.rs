//! Access paths such as `grid->cells[].flux`: finds them in a type, and formats them without a container's internals.

use std::rc::Rc;

use crate::dwarf::{Entries, EntryId, Language, Member, Shape, Type};

/// Bounds the recursion through members, which corrupt input can make cyclic.
const MAX_DEPTH: usize = 32;

/// Pointers are followed implicitly.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Member { name: Rc<str>, is_arrow: bool },
    Index,
}

/// A variable, or a part of it.
#[derive(Clone, Debug, PartialEq)]
pub struct Path {
    pub root: Rc<str>,
    pub steps: Vec<Step>,
}

impl Step {
    pub fn new_member(name: impl Into<Rc<str>>) -> Self {
        Self::Member { name: name.into(), is_arrow: false }
    }

    pub fn get_name(&self) -> Option<&str> {
        match self {
            Self::Member { name, .. } => Some(name),
            Self::Index => None,
        }
    }
}

impl Path {
    /// C++'s `this->` is left out.
    pub fn format(&self, language: Language) -> String {
        let is_implicit = &*self.root == "this" && language == Language::C;
        let mut text = if is_implicit { String::new() } else { self.root.to_string() };
        for step in &self.steps {
            match (step, language) {
                (Step::Index, Language::Fortran) => text += "(:)",
                (Step::Index, _) => text += "[]",
                (Step::Member { name, .. }, _) if text.is_empty() => text += name,
                (Step::Member { name, .. }, Language::Fortran) => text += &format!("%{name}"),
                (Step::Member { name, is_arrow: true }, Language::C) => text += &format!("->{name}"),
                (Step::Member { name, .. }, _) => text += &format!(".{name}"),
            }
        }
        text
    }

    pub fn get_last_member(&self) -> Option<&str> {
        self.steps.iter().rev().find_map(Step::get_name)
    }
}

/// Whether only a library or the compiler may use this name.
pub fn is_reserved_name(name: &str) -> bool {
    matches!(name.as_bytes(), [b'_', b'_' | b'A'..=b'Z', ..]) || matches!(name, "_data" | "_vptr")
}

/// Appends the steps to the pointer at `offset` in a value of type `id`, and returns that pointer's type.
pub fn find_pointer(entries: &Entries, id: EntryId, offset: u64, steps: &mut Vec<Step>) -> Option<Rc<Type>> {
    search_for_pointer(entries, id, offset, MAX_DEPTH, steps)
}

fn search_for_pointer(
    entries: &Entries,
    id: EntryId,
    offset: u64,
    depth: usize,
    steps: &mut Vec<Step>,
) -> Option<Rc<Type>> {
    let resolved = entries.get_type(id).filter(|_| depth > 0)?;
    match &resolved.shape {
        Shape::Pointer { .. } | Shape::Descriptor(_) => (offset == 0).then_some(resolved),
        &Shape::Array { element, .. } => {
            steps.push(Step::Index);
            search_for_pointer(entries, element?, offset.checked_rem(entries.get_size(element?)?)?, depth - 1, steps)
        }
        Shape::Record { members, .. } => {
            let step_count = steps.len();
            let is_candidate =
                |member: &&Member| entries.holds_pointer(member.type_id) && entries.contains_offset(member, offset);
            members.iter().filter(is_candidate).find_map(|member| {
                steps.truncate(step_count);
                steps.extend(member.name.clone().map(Step::new_member));
                search_for_pointer(entries, member.type_id, offset - member.offset, depth - 1, steps)
            })
        }
        Shape::Scalar | Shape::Alias(_) => None,
    }
}

/// The type that a pointer or a descriptor points to.
pub fn get_target(pointer: &Type) -> Option<EntryId> {
    match pointer.shape {
        Shape::Pointer { target, .. } | Shape::Descriptor(target) => target,
        _ => None,
    }
}

/// The member `name` of the record `id` or of its base classes, and the record that declares it.
pub fn find_member(entries: &Entries, id: EntryId, name: &str) -> Option<(Rc<Type>, EntryId)> {
    let mut records = vec![entries.get_type(id)?];
    for _ in 0..MAX_DEPTH {
        let record = records.pop()?;
        let Shape::Record { members, .. } = &record.shape else { continue };
        if let Some(member) = members.iter().find(|member| member.name.as_deref() == Some(name)) {
            return Some((record.clone(), member.type_id));
        }
        let bases = members.iter().filter(|member| member.name.is_none());
        records.extend(bases.filter_map(|base| entries.get_type(base.type_id)));
    }
    None
}

/// Whether `record` is a library's type, or a generic type with a single member that holds pointers.
fn is_container(entries: &Entries, record: &Type) -> bool {
    let Shape::Record { members, .. } = &record.shape else { return false };
    let is_generic = record.name.as_ref().is_some_and(|name| name.contains('<') || name.starts_with('&'));
    let holders: Vec<_> = members.iter().filter(|member| entries.holds_pointer(member.type_id)).collect();
    let is_internal = |member: &&Member| member.name.as_deref().is_none_or(is_reserved_name);
    is_generic && (holders.len() == 1 || holders.iter().all(is_internal))
}

/// Whether a variable of type `id` only refers to data that is elsewhere.
pub fn is_handle(entries: &Entries, id: EntryId) -> bool {
    entries.get_type(id).is_some_and(|resolved| match resolved.shape {
        Shape::Pointer { .. } | Shape::Descriptor(_) => true,
        _ => entries.holds_pointer(id) && is_container(entries, &resolved),
    })
}

fn has_name_prefix(record: &Type, prefixes: &[&str]) -> bool {
    record.name.as_ref().is_some_and(|name| prefixes.iter().any(|prefix| name.starts_with(prefix)))
}

/// Walks along the steps of a path, from its root's type.
pub struct PathWalker<'a> {
    entries: &'a Entries,
    current: EntryId,
    /// The steps that the user would write.
    pub visible_steps: Vec<Step>,
    /// The outermost container whose internals the walk is in.
    container: Option<Rc<Type>>,
    is_arrow: bool,
}

impl<'a> PathWalker<'a> {
    /// `None` if the type of the root has no such path.
    pub fn walk_steps(entries: &'a Entries, root_type: EntryId, steps: &[Step]) -> Option<Self> {
        let mut walker =
            Self { entries, current: root_type, visible_steps: Vec::new(), container: None, is_arrow: false };
        steps.iter().try_for_each(|step| walker.take_step(step))?;
        walker.skip_references();
        entries.holds_pointer(walker.current).then_some(walker)
    }

    /// Whether the path ends in a container, not in a plain pointer.
    pub fn is_at_container(&self) -> bool {
        self.entries.get_type(self.current).is_some_and(|end| matches!(end.shape, Shape::Record { .. }))
    }

    /// The type of the elements of the block that the path's end owns.
    pub fn find_element_type(mut self) -> Option<EntryId> {
        self.enter_block()?;
        let mut element = self.entries.strip_arrays(self.current);
        // A container's typedefs, such as `value_type`, mean nothing outside it.
        if self.container.is_some() {
            element = self.entries.get_type(element)?.id;
        }
        let is_internal = self.entries.get_type(element)?.name.as_deref().is_some_and(is_reserved_name);
        (!is_internal).then_some(element)
    }

    fn skip_references(&mut self) {
        for _ in 0..MAX_DEPTH {
            match self.entries.get_type(self.current).as_deref() {
                Some(&Type { shape: Shape::Pointer { target: Some(target), is_reference: true }, .. })
                    if self.entries.holds_pointer(target) =>
                {
                    self.current = target
                }
                _ => return,
            }
        }
    }

    fn take_step(&mut self, step: &Step) -> Option<()> {
        for _ in 0..MAX_DEPTH {
            self.skip_references();
            let resolved = self.entries.get_type(self.current)?;
            match (step, &resolved.shape) {
                (Step::Index, &Shape::Array { element, .. }) => {
                    self.current = element?;
                    self.push_index();
                    return Some(());
                }
                (Step::Member { name, .. }, _) if let Some(member) = find_member(self.entries, self.current, name) => {
                    self.enter_member(&resolved, name, member);
                    return Some(());
                }
                _ => {
                    self.enter_block()?;
                    let is_smart_pointer = |container: &Type| has_name_prefix(container, SMART_POINTERS);
                    let is_array = self
                        .container
                        .take()
                        .map_or(matches!(resolved.shape, Shape::Descriptor(_)), |found| !is_smart_pointer(&found));
                    self.is_arrow = true;
                    if is_array || *step == Step::Index {
                        self.push_index();
                    }
                    if *step == Step::Index {
                        return Some(());
                    }
                }
            }
        }
        None
    }

    fn push_index(&mut self) {
        self.is_arrow = false;
        self.visible_steps.push(Step::Index);
    }

    fn enter_member(&mut self, record: &Rc<Type>, name: &Rc<str>, (owner, member_type): (Rc<Type>, EntryId)) {
        if self.container.is_none() && (is_container(self.entries, &owner) || is_reserved_name(name)) {
            self.container = Some(record.clone());
        }
        if self.container.is_none() {
            self.visible_steps.push(Step::Member { name: name.clone(), is_arrow: std::mem::take(&mut self.is_arrow) });
        }
        self.current = member_type;
        // `Option<Grid>` and `std::array<Grid, 2>` hold the user's type by value.
        let get_id = |id| Some(self.entries.get_type(self.entries.strip_arrays(id))?.id);
        if let Some(&Type { shape: Shape::Record { parameter: Some(parameter), .. }, .. }) = self.container.as_deref()
            && get_id(parameter) == get_id(member_type)
        {
            self.container = None;
        }
    }

    /// Moves from a pointer, or from a container of one, to the elements that it points to.
    fn enter_block(&mut self) -> Option<()> {
        for _ in 0..MAX_DEPTH {
            let resolved = self.entries.get_type(self.current)?;
            let Shape::Record { members, .. } = &resolved.shape else {
                self.current = match self.container.as_deref() {
                    // Rust's collections erase the type of their pointer.
                    Some(vector @ &Type { shape: Shape::Record { parameter, .. }, .. })
                        if has_name_prefix(vector, &["Vec<", "VecDeque<"]) =>
                    {
                        parameter?
                    }
                    Some(table) if has_name_prefix(table, &["HashMap<", "HashSet<"]) => return None,
                    _ => get_target(&resolved)?,
                };
                return Some(());
            };
            if self.container.is_none() {
                let is_polymorphic = members.first()?.name.as_deref().is_some_and(is_reserved_name);
                self.container =
                    Some(resolved.clone()).filter(|found| is_polymorphic || is_container(self.entries, found));
                self.container.as_ref()?;
            }
            self.current = members.iter().find(|member| self.entries.holds_pointer(member.type_id))?.type_id;
        }
        None
    }
}

/// The containers of a single object. The last is gfortran's polymorphic variable.
const SMART_POINTERS: &[&str] = &["unique_ptr<", "shared_ptr<", "Arc<", "Rc<", "Option<", "__class_"];
