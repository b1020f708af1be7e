//! Extends a block's name by one function of the user's code, which may be inlined.

use std::rc::Rc;
use std::sync::Arc;

use stridescope_profile::Location;

use super::source_text::SourceText;
use super::{AllocationName, FrameTrace};
use crate::data::bindings::Candidate;
use crate::data::path::{Path, PathWalker, Step, find_member, get_target};
use crate::data::statement::{Escape, Target};
use crate::data::{AllocatingCall, DataType};
use crate::dwarf::{Entries, EntryId, Instance, Language, Shape, Variable};
use crate::sources::{detect_language, read_built_source};
use crate::{FileAddress, ModuleId, Symbolizer};

/// A block's name in the scope of one function.
#[derive(Clone)]
pub struct PartialName {
    /// With the members of containers. Its root is empty for a function's unnamed result.
    path: Path,
    /// As the user would write it.
    visible_path: Path,
    language: Language,
    location: Arc<Location>,
    data_type: Option<DataType>,
    /// The nodes of a list or a tree are one object, whichever links they are stored in.
    pub is_linked_node: bool,
    is_global: bool,
}

pub struct Level<'a> {
    pub symbolizer: &'a Symbolizer,
    pub module: ModuleId,
    pub pc: u64,
    pub entries: Option<&'a Entries>,
    pub location: &'a Arc<Location>,
    pub trace: &'a FrameTrace,
    /// In the inline chain, from the outermost.
    pub index: usize,
}

/// A name in the scope of this level, with its root's variable.
type Named = (PartialName, Option<Rc<Variable>>);

impl PartialName {
    pub fn new_untyped(path: Path, location: Arc<Location>) -> Self {
        let language = location.file.as_deref().map_or(Language::C, detect_language);
        Self {
            visible_path: path.clone(),
            path,
            language,
            location,
            data_type: None,
            is_linked_node: false,
            is_global: false,
        }
    }

    pub fn into_name(self, calls: Vec<AllocatingCall>) -> Option<AllocationName> {
        let mut path = self.visible_path;
        // A container whose owner is not known.
        if path.steps.is_empty() && matches!(&*path.root, "this" | "self") {
            path.steps.extend(self.path.steps.into_iter().take(1));
        }
        let variable = Some(path.format(self.language)).filter(|text| !text.is_empty())?;
        Some(AllocationName { variable: variable.into(), location: self.location, data_type: self.data_type, calls })
    }
}

impl Level<'_> {
    /// `inner` is the name in the callee, and `escape` how the block leaves that. Returns both for this function.
    pub fn extend_name(
        &self,
        inner: Option<PartialName>,
        escape: Option<Escape>,
        sources: &mut SourceText,
    ) -> (Option<PartialName>, Option<Escape>) {
        let file = self.location.file.clone().unwrap_or_default();
        let has_text = sources.load_file(&file, || self.read_file(&file));
        let position = (file, self.location.line.unwrap_or(0), self.trace.frames[self.index].column);
        let target = escape.and_then(|escape| sources.find_target(&position, escape));
        let target = target.as_deref();
        let inner_steps = inner.as_ref().map_or(&[][..], |inner| &inner.path.steps);
        let named = match target {
            Some(Target::Path(path, is_address)) => (self.find_candidate(std::slice::from_ref(path)))
                .or_else(|| self.resolve_path(append_steps(path, *is_address, inner_steps), false))
                .or_else(|| self.find_best_candidate()),
            Some(Target::List(paths)) => {
                let number = sources.count_earlier_calls(
                    &position,
                    self.get_instance().map_or(0, |found| Rc::as_ptr(found).addr()),
                    self.pc,
                );
                self.find_candidate(paths).or_else(|| self.resolve_path(paths[number % paths.len()].clone(), false))
            }
            Some(Target::Initialized(name)) => {
                let path = Path { root: name.as_str().into(), steps: Vec::new() };
                (self.find_candidate(std::slice::from_ref(&path)).or_else(|| self.find_best_candidate()))
                    .or_else(|| self.resolve_path(append_steps(&path, true, inner_steps), true))
            }
            Some(Target::Result(_)) => None,
            None => self.find_best_candidate().or_else(|| {
                let is_result = matches!(escape, Some(Escape::Result | Escape::Unknown)) && !has_text;
                self.resolve_path(append_steps(&self.find_declared().filter(|_| is_result)?, true, inner_steps), true)
            }),
        };
        let Some((mut name, variable)) = named else {
            return match target {
                Some(Target::Result(Some(member))) => {
                    let path = Path { root: "".into(), steps: [std::slice::from_ref(member), inner_steps].concat() };
                    (Some(PartialName::new_untyped(path, self.location.clone())), Some(Escape::Result))
                }
                // A library's block may still be in its result or its object.
                Some(Target::Result(None)) => (inner, Some(Escape::Result)),
                _ => (inner, escape.filter(|_| self.returns_block()).map(|_| Escape::Result)),
            };
        };
        if let Some(inner) = inner {
            // Any other pointer to a global's block is an alias.
            if inner.is_global && escape.is_none() {
                return (Some(inner), None);
            }
            let last_member = inner.visible_path.get_last_member();
            if last_member.is_some() && last_member == name.visible_path.get_last_member()
                || escape.is_none() && inner.visible_path == name.visible_path
            {
                name.location = inner.location;
            }
            // The allocator's own pointer has the block's layout, unless it is untyped.
            name.data_type = name.data_type.or(inner.data_type);
        }
        let mut is_returned =
            || self.returns_block() || self.may_return() && sources.is_returned(&position, &name.path.root);
        let escape = variable.and_then(|variable| self.find_parameter(&variable, &name));
        let escape = escape.or_else(|| is_returned().then_some(Escape::Result));
        (Some(name), escape)
    }

    fn get_instance(&self) -> Option<&Rc<Instance>> {
        self.trace.instances.get(self.index)
    }

    fn list_variables(&self) -> impl DoubleEndedIterator<Item = &Rc<Variable>> {
        self.get_instance().into_iter().flat_map(|instance| &instance.variables)
    }

    fn may_return(&self) -> bool {
        let returns_pointer = |(instance, entries): (&Rc<Instance>, &Entries)| {
            instance.result_type.is_some_and(|result| entries.holds_pointer(result))
        };
        self.get_instance().zip(self.entries).is_none_or(returns_pointer)
    }

    /// Whether the machine code returns the block. A `void` function may leave it in `rax` by chance.
    fn returns_block(&self) -> bool {
        self.index == 0 && self.may_return() && self.trace.holders.iter().any(|holder| holder.is_result())
    }

    fn find_parameter(&self, variable: &Variable, name: &PartialName) -> Option<Escape> {
        if variable.is_receiver() && name.language != Language::Fortran {
            return Some(Escape::Receiver);
        }
        let declared = self.entries?.get_type(variable.type_id)?;
        let is_reference = matches!(declared.shape, Shape::Pointer { is_reference: true, .. });
        let is_indirect = matches!(declared.shape, Shape::Pointer { .. }) && !name.path.steps.is_empty();
        let is_visible = is_reference || is_indirect || name.language == Language::Fortran;
        let is_earlier = |other: &&Rc<Variable>| {
            other.is_parameter
                && other.order < variable.order
                && (!other.is_receiver() || name.language == Language::Fortran)
        };
        (variable.is_parameter && is_visible)
            .then(|| Escape::Parameter(self.list_variables().filter(is_earlier).count()))
    }

    fn read_file(&self, file: &str) -> Option<String> {
        let symbols = self.symbolizer.get_module(self.module).symbols.as_ref().ok()?;
        read_built_source(&self.symbolizer.files, file, symbols.get_source_build(FileAddress(self.pc), file))
    }

    fn list_candidates(&self) -> impl Iterator<Item = &Candidate> {
        self.trace.candidates.iter().filter(|candidate| candidate.level.is_none_or(|level| level == self.index))
    }

    /// The first candidate that is one of `paths`, or a part of one.
    fn find_candidate(&self, paths: &[Path]) -> Option<Named> {
        let is_part = |candidate: &Candidate, path: &Path| {
            let root = Some(&*candidate.variable.name).filter(|&root| root != "this" || &*path.root == "this");
            let mut names = root.into_iter().chain(candidate.steps.iter().filter_map(Step::get_name));
            // The text skips the members of containers.
            names.next() == Some(&path.root)
                && path.steps.iter().filter_map(Step::get_name).all(|name| names.any(|other| other == name))
        };
        let mut matches = self.list_candidates().filter(|candidate| paths.iter().any(|path| is_part(candidate, path)));
        matches.find_map(|candidate| self.convert_candidate(candidate))
    }

    /// Aliases come after the variable that the statement declares, and after what it stores to.
    fn find_best_candidate(&self) -> Option<Named> {
        let is_declared_later =
            |candidate: &Candidate| candidate.level.is_some() && candidate.variable.line > self.location.line;
        let mut candidates: Vec<_> = self.list_candidates().filter(|candidate| !is_declared_later(candidate)).collect();
        candidates.sort_by_key(|candidate| (candidate.variable.line != self.location.line, candidate.value.is_indexed));
        candidates.into_iter().find_map(|candidate| self.convert_candidate(candidate))
    }

    fn convert_candidate(&self, candidate: &Candidate) -> Option<Named> {
        let variable = &candidate.variable;
        let path = Path { root: variable.name.clone(), steps: candidate.steps.clone() };
        let mut name = match candidate.is_storage {
            true => self.build_name(path.clone(), path.steps, Some(self.entries?.strip_arrays(variable.type_id))),
            false => self.walk_path(path, variable.type_id)?,
        };
        let first_offset = (!candidate.value.is_indexed).then_some(candidate.value.offset);
        name.data_type = name.data_type.map(|data_type| DataType { first_offset, ..data_type });
        name.is_global = candidate.level.is_none();
        Some((name, Some(variable.clone())))
    }

    /// The only variable that can own a block and is declared on this line.
    fn find_declared(&self) -> Option<Path> {
        let entries = self.entries?;
        let mut declared = self.list_variables().filter(|variable| {
            !variable.is_parameter && variable.line == self.location.line && entries.holds_pointer(variable.type_id)
        });
        let variable = declared.next().filter(|_| declared.next().is_none())?;
        Some(Path { root: variable.name.clone(), steps: Vec::new() })
    }

    /// Checks a path from the text against the variables in scope. One that is not among them, such as a global, is
    /// accepted without a type unless `must_be_local`.
    fn resolve_path(&self, mut path: Path, must_be_local: bool) -> Option<Named> {
        let same_name = self.list_variables().filter(|variable| variable.name == path.root);
        let rank = |variable: &&Rc<Variable>| (variable.line == self.location.line, variable.is_in_scope(self.pc));
        let mut variable = same_name.max_by_key(rank);
        if variable.is_none()
            && let Some((receiver, entries)) =
                self.list_variables().find(|found| &*found.name == "this").zip(self.entries)
            && let Some(class) = entries.get_type(receiver.type_id).and_then(|pointer| get_target(&pointer))
            && find_member(entries, class, &path.root).is_some()
        {
            path.steps.insert(0, Step::new_member(std::mem::replace(&mut path.root, receiver.name.clone())));
            variable = Some(receiver);
        }
        match variable {
            Some(variable) => Some((self.walk_path(path, variable.type_id)?, Some(variable.clone()))),
            None if must_be_local => None,
            None => {
                let is_global = self.list_variables().next().is_some();
                Some((PartialName { is_global, ..PartialName::new_untyped(path, self.location.clone()) }, None))
            }
        }
    }

    fn walk_path(&self, path: Path, root_type: EntryId) -> Option<PartialName> {
        let walker = PathWalker::walk_steps(self.entries?, root_type, &path.steps)?;
        let visible_steps = walker.visible_steps.clone();
        // Without the path within a nested container, the block may belong to any of its levels.
        let is_at_container = walker.is_at_container();
        let is_certain = |&element: &EntryId| {
            !is_at_container || self.entries.is_some_and(|entries| !entries.holds_pointer(element))
        };
        Some(self.build_name(path, visible_steps, walker.find_element_type().filter(is_certain)))
    }

    fn build_name(&self, path: Path, visible_steps: Vec<Step>, element: Option<EntryId>) -> PartialName {
        PartialName {
            visible_path: Path { root: path.root.clone(), steps: visible_steps },
            data_type: element.map(|element| DataType { module: self.module, element, first_offset: Some(0) }),
            is_linked_node: element.zip(self.entries).is_some_and(|(element, entries)| is_linked(entries, element)),
            ..PartialName::new_untyped(path, self.location.clone())
        }
    }
}

/// Replaces the root of the callee's path, which has `inner_steps`, by the caller's `path`. If the callee got the
/// address of `path`, its first step only dereferences that.
fn append_steps(path: &Path, is_address: bool, inner_steps: &[Step]) -> Path {
    let mut steps = inner_steps.to_vec();
    match steps.first_mut().filter(|_| is_address) {
        Some(Step::Member { is_arrow, .. }) => *is_arrow = false,
        Some(Step::Index) => _ = steps.remove(0),
        None => {}
    }
    Path { root: path.root.clone(), steps: [path.steps.clone(), steps].concat() }
}

/// Whether the record `id` has a pointer to its own type.
fn is_linked(entries: &Entries, id: EntryId) -> bool {
    let Some(record) = entries.get_type(id) else { return false };
    let Shape::Record { members, .. } = &record.shape else { return false };
    let get_pointee =
        |member_type| entries.get_type(get_target(&*entries.get_type(entries.strip_arrays(member_type))?)?);
    members.iter().any(|member| get_pointee(member.type_id).is_some_and(|pointee| pointee.id == record.id))
}
