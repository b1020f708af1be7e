//! `#[derive(Aggregate)]`.

use proc_macro2::TokenStream;
use quote::quote;
use syn::parse::{Parse, ParseStream};
use syn::{DeriveInput, Ident, Path, Token};

use crate::{find_attribute, format_merge_constant, list_fields};

syn::custom_keyword!(with);

enum Measure {
    /// A `MergeFunction` of the field alone.
    Field(Ident),
    /// A function of both rows.
    Row(Ident),
}

impl Parse for Measure {
    fn parse(input: ParseStream) -> syn::Result<Self> {
        if input.parse::<Option<with>>()?.is_none() {
            return input.parse().map(Self::Field);
        }
        input.parse::<Token![=]>()?;
        input.parse().map(Self::Row)
    }
}

pub fn expand_aggregate(input: &DeriveInput) -> syn::Result<TokenStream> {
    let record = &input.ident;
    let mut keys = Vec::new();
    let mut measures = Vec::new();
    let mut functions = Vec::new();
    let mut row_functions = Vec::new();
    for (name, field) in list_fields(input)? {
        match find_attribute(&field.attrs, "measure").map(|attribute| attribute.parse_args()).transpose()? {
            None => keys.push(name),
            Some(Measure::Field(function)) => {
                measures.push(name);
                functions.push(quote!(crate::aggregate::#function));
            }
            // One function can merge several fields.
            Some(Measure::Row(function)) if row_functions.contains(&function) => {}
            Some(Measure::Row(function)) => row_functions.push(function),
        }
    }
    let extra_key = find_attribute(&input.attrs, "extra_key").map(|attribute| attribute.parse_args::<Path>());
    let extra_key = Vec::from_iter(extra_key.transpose()?);
    let constants: Vec<_> = measures.iter().map(|field| format_merge_constant(field)).collect();
    Ok(quote! {
        impl #record {
            #(pub(crate) const #constants: #functions = #functions;)*
        }

        impl crate::aggregate::Aggregate for #record {
            fn hash_key(&self, _hasher: &mut impl std::hash::Hasher) {
                #(std::hash::Hash::hash(&self.#keys, _hasher);)*
                #(std::hash::Hash::hash(&#extra_key(self), _hasher);)*
            }

            fn has_equal_key(&self, _other: &Self) -> bool {
                true #(&& self.#keys == _other.#keys)* #(&& #extra_key(self) == #extra_key(_other))*
            }

            fn merge_measures(&mut self, part: &mut Self) {
                #(#row_functions(self, part);)*
                #(crate::aggregate::MergeFunction::merge_values(Self::#constants, &mut self.#measures, part.#measures);)*
            }

            fn clear_exact_flags(&mut self) {
                #(crate::aggregate::MergeFunction::clear_exact_flag(Self::#constants, &mut self.#measures);)*
            }
        }
    })
}
