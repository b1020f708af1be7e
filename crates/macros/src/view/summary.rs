//! The key and totals structs of a view with `group by`, and their `Summary` implementation.

use proc_macro2::{TokenStream, TokenTree};
use quote::{ToTokens, quote};

use super::syntax::{Definition, Expression, Grouping, Key, Source, View};
use crate::format_merge_constant;

pub fn expand_summary(view: &View, grouping: &Grouping) -> syn::Result<TokenStream> {
    let static_name = &view.static_name;
    let Grouping { key_type, totals_type, .. } = grouping;
    let full_totals_type = expand_totals_type(grouping);
    let (key_fields, key_values): (Vec<_>, Vec<_>) = grouping.keys.iter().map(|key| expand_key(view, key)).unzip();
    let total_fields = grouping.totals.iter().map(expand_field);
    let total_names: Vec<_> = grouping.totals.iter().map(|total| &total.name).collect();
    let mut functions = Vec::new();
    let mut total_values = Vec::new();
    for total in &grouping.totals {
        let (function, argument) = resolve_total(view, total)?;
        functions.push(function);
        total_values.push(view.expand_rust(argument));
    }
    let bindings = view.expand_bindings();
    let loops = view.expand_loops(&quote! {
        add_row(Self { #(#key_values,)* }, #totals_type { #(#total_names: #total_values,)* });
    });
    let comparisons = view.order.iter().map(|(expression, is_ascending)| {
        let value = view.expand_rust(expression);
        let (first, second) = if *is_ascending { (quote!(left), quote!(right)) } else { (quote!(right), quote!(left)) };
        quote! {
            crate::view::SortKey::compare_keys(
                { let (key, totals) = #first; #value },
                { let (key, totals) = #second; #value },
            )
        }
    });
    let reorder = view.reorder.iter();
    let key_doc = format!("The key of a row of the `{}` view.", view.name.value());
    let totals_doc = format!("The totals of a row of the `{}` view.", view.name.value());
    Ok(quote! {
        #[doc = #key_doc]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct #key_type<'a> { #(#key_fields,)* }

        #[doc = #totals_doc]
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub struct #full_totals_type { #(#total_fields,)* }

        #[allow(unused_variables)]
        impl<'a> crate::view::Summary<'a> for #key_type<'a> {
            type Totals = #full_totals_type;

            fn project_rows(
                profile: &'a crate::Profile,
                by: &[crate::view::Dimension],
                mut add_row: impl FnMut(Self, Self::Totals),
            ) {
                let dimensions = #static_name.select_dimensions(by);
                #bindings
                #loops
            }

            fn merge_totals(totals: &mut Self::Totals, part: Self::Totals) {
                #(crate::aggregate::MergeFunction::merge_values(#functions, &mut totals.#total_names, part.#total_names);)*
            }

            fn compare_rows(left: &(Self, Self::Totals), right: &(Self, Self::Totals)) -> std::cmp::Ordering {
                std::cmp::Ordering::Equal #(.then_with(|| #comparisons))*
            }

            #(fn reorder_rows(rows: &mut Vec<(Self, Self::Totals)>) { #reorder(rows) })*
        }
    })
}

/// With a lifetime only if a field borrows.
pub fn expand_totals_type(grouping: &Grouping) -> TokenStream {
    let name = &grouping.totals_type;
    let has_lifetime = (grouping.totals.iter().flat_map(|total| total.value_type.to_token_stream()))
        .any(|token| matches!(token, TokenTree::Punct(punct) if punct.as_char() == '\''));
    if has_lifetime { quote!(#name<'a>) } else { quote!(#name) }
}

/// The `MergeFunction` of a total, and its argument.
pub fn resolve_total<'a>(view: &View, total: &'a Definition) -> syn::Result<(TokenStream, &'a Expression)> {
    match &total.expression {
        Expression::Call(function, arguments) if let [argument] = &arguments[..] => {
            Ok((quote!(crate::aggregate::#function), argument))
        }
        Expression::Path(variable, fields)
            if let Some(Source { row_type, .. }) = view.find_source(variable)
                && let [field] = &fields[..] =>
        {
            let constant = format_merge_constant(field);
            Ok((quote!(#row_type::#constant), &total.expression))
        }
        _ => Err(syn::Error::new_spanned(&total.name, "expected `row.measure` or `MergeFunction(expression)`")),
    }
}

/// The field's declaration, and its initializer.
fn expand_key(view: &View, key: &Key) -> (TokenStream, TokenStream) {
    match key {
        Key::Field(definition) => {
            let name = &definition.name;
            let value = view.expand_rust(&definition.expression);
            (expand_field(definition), quote!(#name: #value))
        }
        Key::Split { context, pc, callers, source_loop } => {
            let context = view.expand_rust(context);
            let pc = pc.as_ref().map_or(quote!(None), |pc| view.expand_rust(pc));
            let callers = callers.as_ref().map_or(quote!(None), |callers| view.expand_rust(callers));
            let source_loop = source_loop.as_ref().map_or(quote!(None), |source_loop| view.expand_rust(source_loop));
            (
                quote!(pub split: crate::view::Split<'a>),
                quote!(split: crate::view::Split::new(dimensions, #context, #pc).with_stack(dimensions, #callers).with_loop(dimensions, #source_loop)),
            )
        }
    }
}

fn expand_field(Definition { attributes, name, value_type, .. }: &Definition) -> TokenStream {
    quote!(#(#attributes)* pub #name: #value_type)
}
