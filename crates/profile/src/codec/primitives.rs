//! The fields that take one column and refer to no entity.

use std::borrow::Cow;

use super::{Cell, CellType, Decoder, Encoder, Field, PathMapper, StoredColumn, describe_mismatch};
use crate::NamedEnum;

/// Implements [`Field`] for types that take one column.
macro_rules! implement_fields {
    ($($($type:ty),+ as $cell_type:ident in $cell:ident: |$value:ident| $encode:expr, |$decoder:ident| $decode:expr;)*) => {$($(
        impl Field for $type {
            fn describe_columns(name: &str, columns: &mut Vec<StoredColumn>) {
                columns.push(StoredColumn::new(name, CellType::$cell_type));
            }

            #[inline]
            fn encode(&self, encoder: &mut Encoder) {
                let $value = self;
                encoder.push_cell(Cell::$cell($encode));
            }

            #[inline]
            fn decode($decoder: &mut Decoder) -> Result<Self, String> {
                $decode
            }
        }
    )+)*};
}

implement_fields! {
    i64 as Integer in Integer: |value| *value, |decoder| match decoder.take_cell() {
        Cell::Integer(integer) => Ok(*integer),
        other => Err(describe_mismatch("an integer", other)),
    };
    bool as Bool in Integer: |value| i64::from(*value), |decoder| decode_narrow_integer(decoder);
    i32, u32 as Integer in Integer: |value| i64::from(*value), |decoder| decode_narrow_integer(decoder);
    // SQLite's integers are signed, so a kernel address is stored as a negative one.
    u64 as Integer in Integer: |value| value.cast_signed(), |decoder| i64::decode(decoder).map(i64::cast_unsigned);
    f64 as Real in Real: |value| *value, |decoder| match decoder.take_cell() {
        Cell::Real(real) => Ok(*real),
        other => Err(describe_mismatch("a real number", other)),
    };
    String as Text in Text: |value| value.clone().into(), |decoder| decoder.take_text().map(str::to_owned);
    Vec<u64> as Blob in Blob: |value| value.iter().flat_map(|word| word.to_le_bytes()).collect(), |decoder| {
        match decoder.take_cell() {
            Cell::Blob(blob) => Ok(blob.as_chunks().0.iter().map(|&bytes| u64::from_le_bytes(bytes)).collect()),
            other => Err(describe_mismatch("a blob", other)),
        }
    };
}

#[inline]
fn decode_narrow_integer<T: TryFrom<i64>>(decoder: &mut Decoder) -> Result<T, String> {
    let integer = i64::decode(decoder)?;
    integer.try_into().map_err(|_| format!("{integer} is out of range for {}", std::any::type_name::<T>()))
}

impl<T: Field> Field for Option<T> {
    fn describe_columns(name: &str, columns: &mut Vec<StoredColumn>) {
        let index = columns.len();
        T::describe_columns(name, columns);
        assert_eq!(columns.len(), index + 1, "the optional field {name} must take one column");
        columns[index].is_nullable = true;
    }

    #[inline]
    fn encode(&self, encoder: &mut Encoder) {
        match self {
            Some(value) => value.encode(encoder),
            None => encoder.push_cell(Cell::Null),
        }
    }

    #[inline]
    fn decode(decoder: &mut Decoder) -> Result<Self, String> {
        if let Some(Cell::Null) = decoder.cells.get(decoder.consumed_count) {
            decoder.take_cell();
            return Ok(None);
        }
        T::decode(decoder).map(Some)
    }

    fn remap_paths(&mut self, mapper: &mut PathMapper) {
        if let Some(value) = self {
            value.remap_paths(mapper);
        }
    }
}

/// A type that is stored as text, and validated by parsing it.
pub(crate) trait TextField: std::str::FromStr<Err = String> {
    const CELL_TYPE: CellType = CellType::Text;

    fn to_text(&self) -> Cow<'static, str>;
}

impl<T: NamedEnum> TextField for T {
    const CELL_TYPE: CellType = CellType::Enum(T::NAMES);

    fn to_text(&self) -> Cow<'static, str> {
        self.get_name().into()
    }
}

impl<T: TextField> Field for T {
    fn describe_columns(name: &str, columns: &mut Vec<StoredColumn>) {
        columns.push(StoredColumn::new(name, T::CELL_TYPE));
    }

    fn encode(&self, encoder: &mut Encoder) {
        encoder.push_cell(Cell::Text(self.to_text()));
    }

    fn decode(decoder: &mut Decoder) -> Result<Self, String> {
        decoder.take_text()?.parse()
    }
}
