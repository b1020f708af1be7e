//! Resolves positions in objects to the source's variables and fields, as rows are built.

use std::ops::Range;

use rustc_hash::FxHashMap;
use stridescope_profile::{DataObject, Name, Object, ObjectKind, Op};
use stridescope_symbols::{
    DataType, DeclaredVariable, FileAddress, LoadedModule, ModuleId, OriginFinder, SiteId, Symbolizer, VariableFinder,
    VariableKey,
};
use stridescope_x86::plan::{Address, Origin};

use super::ObjectTable;
use crate::{Anchor, DataName, ObjectId, Position};

/// A longer range of shared bytes may span fields that the instruction does not access.
const MAX_NAMED_BYTES: u64 = 8;

#[derive(Default)]
pub struct Declarations {
    finder: VariableFinder,
    pub origins: OriginFinder,
    /// For the heap objects whose variable is untyped: the type of the first typed access.
    accessed_types: FxHashMap<ObjectId, DataType>,
    /// By the containing object and the variable's key.
    objects: FxHashMap<(ObjectId, VariableKey), DataObject>,
    variables: FxHashMap<DataObject, DeclaredVariable>,
    fields: FxHashMap<(DataType, i64, u64), Option<Name>>,
}

/// An instruction's accesses to one object.
#[derive(Clone, Copy)]
pub struct AccessQuery<'a> {
    pub symbolizer: &'a Symbolizer,
    /// The executable, which has the only thread-local variables whose addresses are known.
    pub program: Option<ModuleId>,
    pub site: SiteId,
    pub object: ObjectId,
    pub bytes: u16,
}

impl ObjectTable {
    /// The names that all of `positions` agree on. The accesses are `displacement` bytes from each.
    pub fn name_stream(&self, query: AccessQuery, positions: &[Position], displacement: i64) -> DataName {
        let displace =
            |position: &Position| Position { offset: position.offset.wrapping_add(displacement), ..*position };
        let mut names = positions.iter().map(|position| self.name_position(query, displace(position)));
        let mut common = names.next().unwrap_or_default();
        while (common.variable.is_some() || common.field.is_some())
            && let Some(name) = names.next()
        {
            if name.variable != common.variable {
                return DataName::default();
            }
            common.field.take_if(|field| name.field.as_ref() != Some(field));
        }
        common
    }

    /// The object of an access to untracked memory, as far as the code of its function and of that one's callers shows it.
    pub fn infer_origin(&self, symbolizer: &Symbolizer, site: SiteId, op: Op) -> Option<DataObject> {
        let number = self.declarations.borrow_mut().origins.find_object(symbolizer, site, op)?;
        Some(self.get_object(ObjectId(number))?.to_inferred())
    }

    /// For an operand whose address is a constant, or at a constant offset from the stack or thread pointer.
    /// `module` is the one at a constant address.
    pub fn name_fixed_operand(&self, query: AccessQuery, address: &Address, module: Option<LoadedModule>) -> DataName {
        let position = match address.origin {
            Origin::Stack => {
                let found = self.declarations.borrow_mut().finder.find_slot(query.symbolizer, query.site);
                return self.name_variable(query, found);
            }
            Origin::ThreadPointer => Position { anchor: Anchor::ThreadPointer, offset: address.displacement as i64 },
            Origin::Zero => {
                let symbol = self.get_entry(query.object).symbol;
                let Some((module, (_, start))) = module.zip(symbol) else {
                    return DataName::default();
                };
                let offset = address.displacement.wrapping_sub(module.bias).wrapping_sub(start);
                Position { anchor: Anchor::Block, offset: offset as i64 }
            }
        };
        self.name_position(query, position)
    }

    /// The fields in a short range of `bytes` from the start of a heap block or a global.
    pub fn name_bytes(
        &self,
        symbolizer: &Symbolizer,
        site: SiteId,
        object: ObjectId,
        bytes: Range<u64>,
    ) -> Option<Name> {
        let byte_count = bytes.end.checked_sub(bytes.start).filter(|&count| count <= MAX_NAMED_BYTES)?;
        let query = AccessQuery { symbolizer, program: None, site, object, bytes: byte_count as u16 };
        self.name_position(query, Position { anchor: Anchor::Block, offset: bytes.start as i64 }).field
    }

    /// Sets the type of `row`, and the declaration of a global.
    pub fn describe_row(&self, symbolizer: &Symbolizer, row: &mut Object) {
        let declarations = self.declarations.borrow();
        let variable = declarations.variables.get(&row.object);
        let heap_type = || {
            let id = self.find_id(&row.object)?;
            self.get_entry(id).data_type.or(declarations.accessed_types.get(&id).copied())
        };
        let data_type = variable.map_or_else(heap_type, |variable| variable.data_type);
        row.type_name = data_type.and_then(|data_type| data_type.format_name(symbolizer)).map(Name::from);
        if let Some(location) = variable.and_then(|variable| variable.find_location(symbolizer)) {
            row.location = location;
        }
    }

    /// The size of a variable that is not on the heap, if a row has named it.
    pub fn find_declared_size(&self, symbolizer: &Symbolizer, object: &DataObject) -> Option<u64> {
        let measure_symbol = || {
            let (module, start) = self.get_entry(self.find_id(object)?).symbol?;
            let (_, range) = symbolizer.get_module(module).symbols.as_ref().ok()?.find_global(FileAddress(start));
            symbolizer.get_module(module).is_user_code.then_some(range.end - range.start)
        };
        measure_symbol().or_else(|| self.declarations.borrow().variables.get(object)?.size_bytes)
    }

    fn name_position(&self, query: AccessQuery, Position { anchor, offset }: Position) -> DataName {
        let AccessQuery { symbolizer, site, .. } = query;
        let entry = self.get_entry(query.object);
        let find_local = |scope, reference: Option<u32>| {
            self.declarations.borrow_mut().finder.find_local(symbolizer, scope, reference.map(SiteId), offset)
        };
        let found = match (anchor, entry.symbol) {
            (Anchor::Block, None) => {
                let declared = entry.data_type.filter(|data_type| !data_type.is_byte(symbolizer));
                let field = self.find_field(query, declared.or_else(|| self.find_accessed_type(query, offset)), offset);
                return DataName { variable: None, field };
            }
            (Anchor::Block, Some((module, start))) => {
                symbolizer.find_global_variable(module, start.wrapping_add_signed(offset), site)
            }
            (Anchor::Caller(call), _) => find_local(SiteId(call), Some(call)),
            (Anchor::OwnFrame(reference), _) => find_local(site, reference),
            (Anchor::ThreadPointer, _) => query
                .program
                .and_then(|program| symbolizer.find_thread_local(program, offset.wrapping_neg() as u64, site)),
        };
        self.name_variable(query, found)
    }

    /// The type of the access's own pointer, if an array of that type from the block's start has the access at `offset`.
    fn find_accessed_type(&self, query: AccessQuery, offset: i64) -> Option<DataType> {
        let AccessQuery { symbolizer, site, object, .. } = query;
        self.get_entry(object).object.as_ref().filter(|object| object.kind == ObjectKind::Heap)?;
        let Declarations { origins, accessed_types, .. } = &mut *self.declarations.borrow_mut();
        let (data_type, inner_offset) = origins.find_type(symbolizer, site)?;
        let is_aligned =
            data_type.reduce_offset(symbolizer, offset) == data_type.reduce_offset(symbolizer, inner_offset);
        if is_aligned && !data_type.is_byte(symbolizer) {
            accessed_types.entry(object).or_insert(data_type);
        }
        is_aligned.then_some(data_type)
    }

    /// `found` has a variable in the query's object, and the offset in it.
    fn name_variable(&self, query: AccessQuery, found: Option<(DeclaredVariable, u64)>) -> DataName {
        let Some(((variable, offset), container)) = found.zip(self.get_object(query.object)) else {
            return DataName::default();
        };
        let field = self.find_field(query, variable.data_type, offset as i64);
        let Declarations { objects, variables, .. } = &mut *self.declarations.borrow_mut();
        let object = objects.entry((query.object, variable.get_key())).or_insert_with(|| {
            // One symbol holds all the variables of a Fortran common block.
            let is_whole = container.variable.as_ref() == Some(&variable.name);
            let object = if is_whole {
                container
            } else {
                container.to_named(&variable.name, variable.find_location(query.symbolizer))
            };
            variables.entry(object.clone()).or_insert(variable);
            object
        });
        DataName { variable: Some(object.clone()).filter(|object| object.get_distinct_variable().is_some()), field }
    }

    fn find_field(&self, query: AccessQuery, data_type: Option<DataType>, offset: i64) -> Option<Name> {
        let data_type = data_type.filter(|data_type| data_type.has_fields(query.symbolizer))?;
        let offset = data_type.reduce_offset(query.symbolizer, offset);
        let list_fields = || {
            let fields = data_type.list_fields(query.symbolizer, offset, query.bytes.into());
            (!fields.is_empty()).then(|| fields.join(", ").into())
        };
        let key = (data_type, offset, query.bytes.into());
        self.declarations.borrow_mut().fields.entry(key).or_insert_with(list_fields).clone()
    }
}
