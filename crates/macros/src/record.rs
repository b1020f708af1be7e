//! `#[derive(Record)]`.

use proc_macro2::TokenStream;
use quote::quote;
use syn::DeriveInput;

use crate::{find_attribute, list_fields};

pub fn expand_record(input: &DeriveInput) -> syn::Result<TokenStream> {
    let record = &input.ident;
    let table_name = format!("{}_rows", convert_to_snake_case(&record.to_string()));
    let (children, columns): (Vec<_>, Vec<_>) =
        list_fields(input)?.into_iter().partition(|(_, field)| find_attribute(&field.attrs, "child_table").is_some());
    let (fields, types): (Vec<_>, Vec<_>) = columns.iter().map(|&(name, field)| (name, &field.ty)).unzip();
    let children: Vec<_> = children.iter().map(|(name, _)| name).collect();
    let has_children = !children.is_empty();
    Ok(quote! {
        impl crate::codec::Field for #record {
            fn describe_columns(name: &str, columns: &mut Vec<crate::codec::StoredColumn>) {
                #(<#types>::describe_columns(&crate::codec::join_names(name, stringify!(#fields)), columns);)*
            }

            fn encode(&self, encoder: &mut crate::codec::Encoder) {
                #(self.#fields.encode(encoder);)*
            }

            fn decode(decoder: &mut crate::codec::Decoder) -> Result<Self, String> {
                Ok(Self { #(#fields: crate::codec::Field::decode(decoder)?,)* #(#children: Vec::new(),)* })
            }

            fn remap_paths(&mut self, mapper: &mut crate::codec::PathMapper) {
                #(self.#fields.remap_paths(mapper);)*
                #(self.#children.iter_mut().for_each(|child| child.remap_paths(mapper));)*
            }
        }

        impl crate::codec::Record for #record {
            const TABLE_NAME: &'static str = #table_name;
            const HAS_CHILD_TABLES: bool = #has_children;

            fn visit_child_tables<V: crate::codec::ChildVisitor<Self>>(_visitor: &mut V) -> Result<(), V::Error> {
                #(_visitor.visit_table(|row| &row.#children, |row| &mut row.#children)?;)*
                Ok(())
            }
        }
    })
}

fn convert_to_snake_case(name: &str) -> String {
    let mut converted = String::new();
    for character in name.chars() {
        if character.is_ascii_uppercase() && !converted.is_empty() {
            converted.push('_');
        }
        converted.push(character.to_ascii_lowercase());
    }
    converted
}
