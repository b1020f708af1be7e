//! Interns entities: each distinct one is stored once, and rows hold its id.

use std::hash::Hash;

use rustc_hash::FxHashMap;

use super::tables::decode_row;
use super::{
    Cell, CellType, Decoder, Encoder, Field, ID_COLUMN, PARENT_COLUMN, PathMapper, Sink, Source, StoredColumn,
    StoredTable,
};
use crate::{EntityPools, Name};

/// A handle that is cheap to clone. To be a [`Field`], it must also be listed in `declare_entities!`.
pub(crate) trait StoredEntity: Clone + Eq + Hash {
    /// The columns of its table.
    type Content: Field;

    /// The attributes that equality ignores and a file must keep. Each variant of an entity gets its own id.
    type Variant: Eq + Hash;

    /// The column of its table that views show.
    const LABEL_COLUMN: &'static str;

    /// A column that is stored only for views, with the function that computes it.
    const DERIVED_COLUMN: Option<DerivedColumn<Self>> = None;

    /// Whether it is a node of a tree, whose table has a parent column.
    const HAS_PARENT: bool = false;

    fn from_content(content: Self::Content, parent: Option<Self>) -> Self;
    fn to_content(&self) -> Self::Content;
    fn get_variant(&self) -> Self::Variant;

    fn get_parent(&self) -> Option<&Self> {
        None
    }

    /// Applies `mapper` to the paths that `content` holds itself, as opposed to through other entities.
    fn remap_own_paths(_content: &mut Self::Content, _mapper: &PathMapper) {}
}

pub(crate) type DerivedColumn<E> = (&'static str, fn(&E) -> Name);

/// `declare_entities!` implements it.
pub(crate) trait Pooled: StoredEntity {
    const TABLE_NAME: &'static str;

    fn get_pool(pools: &EntityPools) -> &Pool<Self>;
    fn get_pool_mut(pools: &mut EntityPools) -> &mut Pool<Self>;
}

/// The entities of one type that have been read, written or remapped. A parent precedes its children.
pub(crate) struct Pool<E: StoredEntity> {
    /// By id. For a [`PathMapper`], these are the replacements.
    entities: Vec<E>,
    /// Empty while reading.
    ids: FxHashMap<(E, E::Variant), usize>,
    /// By id, while writing. A node that is only an ancestor needs no derived column.
    is_referenced: Vec<bool>,
}

/// Declares `EntityPools`. Each entity is listed with its table's name, after the entities that it refers to.
macro_rules! declare_entities {
    ($($table:ident: $type:ty,)*) => {
        #[derive(Default)]
        pub(crate) struct EntityPools {
            $($table: $crate::codec::Pool<$type>,)*
        }

        $(
            impl $crate::codec::Pooled for $type {
                const TABLE_NAME: &'static str = stringify!($table);

                fn get_pool(pools: &EntityPools) -> &$crate::codec::Pool<Self> {
                    &pools.$table
                }

                fn get_pool_mut(pools: &mut EntityPools) -> &mut $crate::codec::Pool<Self> {
                    &mut pools.$table
                }
            }

            impl $crate::codec::Field for $type {
                fn describe_columns(name: &str, columns: &mut Vec<$crate::codec::StoredColumn>) {
                    columns.push($crate::codec::Pool::<Self>::describe_reference(name));
                }

                fn encode(&self, encoder: &mut $crate::codec::Encoder) {
                    encoder.push_entity(self);
                }

                #[inline]
                fn decode(decoder: &mut $crate::codec::Decoder) -> Result<Self, String> {
                    decoder.take_entity()
                }

                fn remap_paths(&mut self, mapper: &mut $crate::codec::PathMapper) {
                    *self = mapper.remap_entity(self);
                }
            }
        )*

        impl EntityPools {
            fn describe_tables() -> Vec<$crate::codec::StoredTable> {
                vec![$($crate::codec::Pool::<$type>::describe_table(),)*]
            }

            /// In reverse order, as encoding an entity interns those that it refers to.
            fn write_tables<S: $crate::codec::Sink>(
                encoder: &mut $crate::codec::Encoder,
                sink: &mut S,
            ) -> Result<(), S::Error> {
                let writers = [$($crate::codec::Pool::<$type>::write_table::<S>,)*];
                writers.iter().rev().try_for_each(|write_table| write_table(encoder, sink))
            }

            fn read_tables<S: $crate::codec::Source>(source: &mut S) -> Result<Self, S::Error> {
                let mut pools = Self::default();
                $($crate::codec::Pool::<$type>::read_table(&mut pools, source)?;)*
                Ok(pools)
            }
        }
    };
}
pub(crate) use declare_entities;

impl<E: StoredEntity> Default for Pool<E> {
    fn default() -> Self {
        Self { entities: Vec::new(), ids: FxHashMap::default(), is_referenced: Vec::new() }
    }
}

impl<E: Pooled> Pool<E> {
    fn find_id(&self, entity: &E) -> Option<usize> {
        self.ids.get(&(entity.clone(), entity.get_variant())).copied()
    }

    /// `entity` and its ancestors that have no id yet, the root first.
    fn list_missing<'a>(&self, entity: &'a E) -> Vec<&'a E> {
        let ancestry = std::iter::successors(Some(entity), |node| node.get_parent());
        let mut missing: Vec<_> = ancestry.take_while(|node| self.find_id(node).is_none()).collect();
        missing.reverse();
        missing
    }

    fn insert_entity(&mut self, key: &E, entity: E) {
        self.ids.insert((key.clone(), key.get_variant()), self.entities.len());
        self.entities.push(entity);
    }

    pub fn describe_reference(name: &str) -> StoredColumn {
        StoredColumn::new(name, CellType::Reference { table: E::TABLE_NAME, label_column: E::LABEL_COLUMN })
    }

    pub fn describe_table() -> StoredTable {
        let mut columns = vec![StoredColumn::new(ID_COLUMN, CellType::Id)];
        if E::HAS_PARENT {
            columns.push(StoredColumn { is_nullable: true, ..Self::describe_reference(PARENT_COLUMN) });
        }
        E::Content::describe_columns("", &mut columns);
        // The content of a string is a single unnamed value, which is also its label.
        if let Some(column) = columns.last_mut().filter(|column| column.name.is_empty()) {
            column.name = E::LABEL_COLUMN.to_owned();
        }
        if let Some((name, _)) = E::DERIVED_COLUMN {
            Option::<Name>::describe_columns(name, &mut columns);
        }
        StoredTable { name: E::TABLE_NAME, columns }
    }

    pub fn write_table<S: Sink>(encoder: &mut Encoder, sink: &mut S) -> Result<(), S::Error> {
        let pool = std::mem::take(E::get_pool_mut(&mut encoder.pools));
        sink.begin_table(E::TABLE_NAME)?;
        for (id, entity) in pool.entities.iter().enumerate() {
            (id as i64).encode(encoder);
            if E::HAS_PARENT {
                entity.get_parent().and_then(|parent| pool.find_id(parent)).map(|id| id as i64).encode(encoder);
            }
            entity.to_content().encode(encoder);
            if let Some((_, compute_text)) = E::DERIVED_COLUMN {
                pool.is_referenced[id].then(|| compute_text(entity)).encode(encoder);
            }
            encoder.flush_row(sink)?;
        }
        Ok(())
    }

    pub fn read_table<S: Source>(pools: &mut EntityPools, source: &mut S) -> Result<(), S::Error>
    where
        E: Field,
    {
        source.read_rows(E::TABLE_NAME, &mut |cells| {
            let entity = decode_row(cells, pools, |decoder| {
                decoder.check_id(E::get_pool(decoder.pools).entities.len())?;
                let parent = if E::HAS_PARENT { Option::<E>::decode(decoder)? } else { None };
                Ok(E::from_content(Field::decode(decoder)?, parent))
            })?;
            E::get_pool_mut(pools).entities.push(entity);
            Ok(())
        })
    }
}

impl Encoder {
    pub fn push_entity<E: Pooled>(&mut self, entity: &E) {
        let pool = E::get_pool_mut(&mut self.pools);
        let id = pool.find_id(entity).unwrap_or_else(|| {
            for node in pool.list_missing(entity) {
                pool.insert_entity(node, node.clone());
                pool.is_referenced.push(false);
            }
            pool.entities.len() - 1
        });
        pool.is_referenced[id] = true;
        self.push_cell(Cell::Integer(id as i64));
    }
}

impl Decoder<'_> {
    #[inline]
    pub fn take_entity<E: Pooled>(&mut self) -> Result<E, String> {
        let entities = &E::get_pool(self.pools).entities;
        Ok(entities[self.take_reference(E::TABLE_NAME, entities.len())?].clone())
    }
}

impl PathMapper<'_> {
    /// Equal entities get the same replacement, so they stay shared.
    pub fn remap_entity<E: Pooled>(&mut self, entity: &E) -> E {
        let get_replacement = |pools: &EntityPools, original: &E| {
            let pool = E::get_pool(pools);
            pool.entities[pool.ids[&(original.clone(), original.get_variant())]].clone()
        };
        for node in E::get_pool(&self.pools).list_missing(entity) {
            let mut content = node.to_content();
            content.remap_paths(self);
            E::remap_own_paths(&mut content, self);
            let parent = node.get_parent().map(|parent| get_replacement(&self.pools, parent));
            E::get_pool_mut(&mut self.pools).insert_entity(node, E::from_content(content, parent));
        }
        get_replacement(&self.pools, entity)
    }
}

impl StoredEntity for Name {
    type Content = String;
    type Variant = ();

    const LABEL_COLUMN: &'static str = "text";

    fn get_variant(&self) {}

    fn from_content(text: String, _: Option<Self>) -> Self {
        text.into()
    }

    fn to_content(&self) -> String {
        self.to_string()
    }
}
