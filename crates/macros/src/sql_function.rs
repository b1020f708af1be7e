//! `#[sql]`.

use proc_macro2::TokenStream;
use quote::quote;
use syn::{FnArg, ItemFn, LitStr, Pat};

/// The template goes into a module with the function's name, so that one `use` imports both.
pub fn expand_function(template: &LitStr, function: &ItemFn) -> syn::Result<TokenStream> {
    let mut text = template.value();
    for (index, parameter) in function.sig.inputs.iter().enumerate() {
        if let FnArg::Typed(parameter) = parameter
            && let Pat::Ident(pattern) = &*parameter.pat
        {
            for delimiter in ['}', '.'] {
                text = text.replace(&format!("{{{}{delimiter}", pattern.ident), &format!("{{{index}{delimiter}"));
            }
        }
    }
    if text.split('{').skip(1).any(|placeholder| !placeholder.starts_with(|first: char| first.is_ascii_digit())) {
        return Err(syn::Error::new_spanned(template, "a placeholder is not a parameter of the function"));
    }
    let visibility = &function.vis;
    let name = &function.sig.ident;
    Ok(quote! {
        #function

        #visibility mod #name {
            pub const SQL: &str = #text;
        }
    })
}
