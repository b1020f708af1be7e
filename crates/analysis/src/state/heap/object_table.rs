//! The data objects of a run: the arrays of each allocating line and variable, and the globals.

mod declarations;

use std::cell::RefCell;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use stridescope_profile::{DataObject, Location, ObjectAttributes, ObjectKind};
use stridescope_symbols::{AllocationNamer, DataType, ModuleId, SiteId, StackBuilder, Symbolizer};

pub use self::declarations::AccessQuery;
use self::declarations::Declarations;
use crate::ObjectId;

/// The cache of allocation stacks is emptied when it has this many.
const MAX_CACHED_STACKS: usize = 1 << 14;

/// A module's memory that no symbol covers, such as its constants.
pub const ANONYMOUS_DATA: ObjectId = ObjectId(2);
pub const THREAD_LOCAL: ObjectId = ObjectId(3);

pub struct ObjectTable {
    entries: Vec<ObjectEntry>,
    ids: FxHashMap<DataObject, ObjectId>,
    /// By allocating location. Several can have one source line, and so one object.
    line_ids: FxHashMap<Option<Arc<Location>>, ObjectId>,
    stack_ids: FxHashMap<Box<[SiteId]>, BlockOwner>,
    global_ids: FxHashMap<String, ObjectId>,
    namer: AllocationNamer,
    /// Filled as rows are built.
    declarations: RefCell<Declarations>,
}

#[derive(Default)]
struct ObjectEntry {
    object: Option<DataObject>,
    /// For a heap object. `None` if it is unknown, or if its blocks differ.
    data_type: Option<DataType>,
    /// For a global: its module, and its address in the module's file.
    symbol: Option<(ModuleId, u64)>,
}

#[derive(Clone, Copy, PartialEq)]
pub struct BlockOwner {
    pub object: ObjectId,
    /// The object of its allocating line, whatever the variable.
    pub line_object: ObjectId,
}

impl From<ObjectId> for BlockOwner {
    fn from(object: ObjectId) -> Self {
        Self { object, line_object: object }
    }
}

impl Default for ObjectTable {
    fn default() -> Self {
        let kinds = [None, Some(ObjectKind::Stack), None, Some(ObjectKind::ThreadLocal)];
        let build_entry =
            |kind: Option<_>| ObjectEntry { object: kind.map(DataObject::new_anonymous), ..ObjectEntry::default() };
        Self {
            entries: kinds.map(build_entry).into(),
            ids: FxHashMap::default(),
            line_ids: FxHashMap::default(),
            stack_ids: FxHashMap::default(),
            global_ids: FxHashMap::default(),
            namer: AllocationNamer::default(),
            declarations: RefCell::default(),
        }
    }
}

impl ObjectTable {
    pub fn get_object(&self, id: ObjectId) -> Option<DataObject> {
        self.get_entry(id).object.clone()
    }

    /// Whether a block has no variable because naming reached its work limit.
    pub fn has_skipped_names(&self) -> bool {
        self.namer.is_exhausted
    }

    fn get_entry(&self, id: ObjectId) -> &ObjectEntry {
        &self.entries[id.0 as usize]
    }

    fn find_id(&self, object: &DataObject) -> Option<ObjectId> {
        self.ids.get(object).copied()
    }

    pub(super) fn insert_global(&mut self, name: String, symbol: (ModuleId, u64)) -> ObjectId {
        self.global_ids.get(&name).copied().unwrap_or_else(|| {
            let id = self.insert_object(DataObject::new_global(name.as_str()), None);
            self.entries[id.0 as usize].symbol = Some(symbol);
            *self.global_ids.entry(name).or_insert(id)
        })
    }

    /// The object of a block of `bytes` that the calls of `stack` allocated.
    pub fn intern_allocation(&mut self, symbolizer: &Symbolizer, stack: &[SiteId], bytes: u64) -> BlockOwner {
        if let Some(&owner) = self.stack_ids.get(stack) {
            if owner.object != owner.line_object {
                self.declarations.get_mut().origins.mark_repeated(owner.object.0);
            }
            return owner;
        }
        // The loader allocates the thread-local storage of a `dlopen`ed library on first use.
        if stack.iter().any(|&site| symbolizer.get_site(site).location.function.as_deref() == Some("__tls_get_addr")) {
            return THREAD_LOCAL.into();
        }
        let line_object = self.intern_line(symbolizer, stack);
        let mut owner = BlockOwner::from(line_object);
        if let Some(name) = self.namer.name_allocation(symbolizer, stack, bytes) {
            let attributes = ObjectAttributes {
                location: self.get_object(line_object).and_then(|object| object.location.clone()),
                stack: StackBuilder::default().build_stack(stack, symbolizer),
                variable: Some(name.variable),
                declaration: Some(name.location),
                ..ObjectAttributes::new(ObjectKind::Heap)
            };
            owner.object = self.insert_object(DataObject::new(attributes), name.data_type);
            self.declarations.get_mut().origins.add_calls(name.calls, owner.object.0);
            // One line of a template allocates several types.
            let known_type = &mut self.entries[owner.object.0 as usize].data_type;
            known_type.take_if(|known| name.data_type.is_some_and(|other| !known.is_equivalent(other, symbolizer)));
        }
        if self.stack_ids.len() == MAX_CACHED_STACKS {
            self.stack_ids.clear();
        }
        // A later, larger block from this stack may still be named.
        if owner.object != line_object || !self.namer.is_exhausted {
            self.stack_ids.insert(stack.into(), owner);
        }
        owner
    }

    /// Identifies an allocation by the user's innermost line that is not a wrapper of `malloc`.
    fn intern_line(&mut self, symbolizer: &Symbolizer, stack: &[SiteId]) -> ObjectId {
        let list_locations = || symbolizer.list_user_locations(stack.iter().copied());
        let location = list_locations()
            .find(|location| !location.function.as_deref().is_some_and(is_allocator))
            .or_else(|| list_locations().next())
            .cloned();
        self.line_ids.get(&location).copied().unwrap_or_else(|| {
            let stack = StackBuilder::default().build_stack(stack, symbolizer);
            let attributes =
                ObjectAttributes { location: location.clone(), stack, ..ObjectAttributes::new(ObjectKind::Heap) };
            let id = self.insert_object(DataObject::new(attributes), None);
            *self.line_ids.entry(location).or_insert(id)
        })
    }

    fn insert_object(&mut self, object: DataObject, data_type: Option<DataType>) -> ObjectId {
        *self.ids.entry(object).or_insert_with_key(|object| {
            self.entries.push(ObjectEntry { object: Some(object.clone()), data_type, symbol: None });
            ObjectId(self.entries.len() as u32 - 1)
        })
    }
}

/// `xmalloc` and `Allocate<T>` would give all arrays one name. `allocate_grids` would not.
pub fn is_allocator(function: &str) -> bool {
    let name = if function.ends_with('>') { function.split('<').next().unwrap_or(function) } else { function };
    let name = name.rsplit("::").next().unwrap_or(name).to_ascii_lowercase();
    ["alloc", "allocate"].iter().any(|end| name.ends_with(end))
        || ["malloc", "calloc", "realloc", "memalign", "operator new"].iter().any(|part| name.contains(part))
}

#[cfg(test)]
mod tests {
    use super::is_allocator;

    #[test]
    fn only_plain_wrappers_count_as_allocators() {
        for name in ["xmalloc", "Allocate<double>", "pool::aligned_alloc", "operator new[]", "PetscMallocA"] {
            assert!(is_allocator(name), "{name}");
        }
        for name in [
            "main",
            "allocate_grids",
            "Domain::AllocateNodePersistent",
            "fill<std::allocator<int> >",
            "Grid<Alloc>::init",
        ] {
            assert!(!is_allocator(name), "{name}");
        }
    }
}
