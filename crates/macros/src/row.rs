//! `#[derive(Row)]`.

use proc_macro2::TokenStream;
use quote::quote;
use syn::{DeriveInput, ExprArray, Ident, Path};

use crate::list_fields;

pub fn expand_row(input: &DeriveInput) -> syn::Result<TokenStream> {
    let record = &input.ident;
    let mut items = Vec::new();
    for attribute in input.attrs.iter().filter(|attribute| attribute.path().is_ident("row")) {
        attribute.parse_nested_meta(|option| {
            let name = option.path.require_ident()?;
            let value = option.value()?;
            items.push(match name.to_string().as_str() {
                "merge" => {
                    let policy: Ident = value.parse()?;
                    quote!(type MergePolicy = crate::row::#policy;)
                }
                "views" => {
                    let views = value.parse::<ExprArray>()?.elems.into_iter();
                    quote!(const VIEWS: &'static [&'static crate::view::View] = &[#(&#views),*];)
                }
                _ => expand_method(name, &value.parse()?)?,
            });
            Ok(())
        })?;
    }
    for (name, _) in list_fields(input)? {
        if name == "location" {
            items.push(quote! {
                fn get_location(&self) -> Option<&std::sync::Arc<crate::Location>> {
                    Some(&self.location)
                }
            });
        } else if name == "context" {
            items.push(quote! {
                fn set_process(&mut self, process: Option<u32>) {
                    self.context.process = process;
                }
            });
        }
    }
    Ok(quote!(impl crate::row::Row for #record { #(#items)* }))
}

fn expand_method(name: &Ident, function: &Path) -> syn::Result<TokenStream> {
    Ok(match name.to_string().as_str() {
        "generalize_key" | "normalize_totals" => quote!(fn #name(&mut self) { #function(self) }),
        "set_process" => quote!(fn #name(&mut self, process: Option<u32>) { #function(self, process) }),
        "get_location" | "get_secondary_location" => {
            quote!(fn #name(&self) -> Option<&std::sync::Arc<crate::Location>> { #function(self) })
        }
        "emit_measurements" => quote! {
            fn #name<'a>(&'a self, emit: &mut impl FnMut(crate::Measurement<'a>)) { #function(self, emit) }
        },
        _ => return Err(syn::Error::new_spanned(name, "expected `merge`, `views` or a method of `Row`")),
    })
}
