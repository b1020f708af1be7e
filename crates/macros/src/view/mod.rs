//! `view!`: each expression becomes both Rust code and a node of a `Query`.

mod summary;
mod syntax;

use proc_macro2::TokenStream;
use quote::quote;
use syn::Ident;

pub use self::syntax::View;
use self::syntax::{Expression, Key, Source};

pub fn expand_view(view: &View) -> syn::Result<TokenStream> {
    let View { attributes, visibility, static_name, is_reported, name, .. } = view;
    let summary = view.grouping.as_ref().map(|grouping| summary::expand_summary(view, grouping)).transpose()?;
    let column_names = view.columns.iter().map(|column| syn::ext::IdentExt::unraw(&column.name).to_string());
    let values: Vec<_> = view.columns.iter().map(|column| view.expand_rust(&column.expression)).collect();
    let has_split = view.columns.iter().any(|column| column.name == "split")
        || view.grouping.iter().flat_map(|grouping| &grouping.keys).any(|key| matches!(key, Key::Split { .. }));
    let query = view.expand_query()?;

    let push_row = quote! {
        let mut values = Vec::with_capacity(column_count);
        #(crate::view::Selectable::push_values(#values, &mut values, dimensions);)*
        rows.push(values);
    };
    let bindings = view.expand_bindings();
    let (parameter_names, parameter_types, fill_rows) = match &view.grouping {
        None => {
            let sources = || std::iter::once(&view.source).chain(&view.child);
            let get_type = |Source { row_type, .. }: &Source| {
                if view.is_computed() { quote!(#row_type) } else { quote!(&'a #row_type) }
            };
            let names = sources().map(|source| &source.variable);
            (quote!(#(#names,)*), sources().map(get_type).collect(), view.expand_loops(&push_row))
        }
        Some(grouping) => {
            let key_type = &grouping.key_type;
            let totals_type = summary::expand_totals_type(grouping);
            let fill_rows = quote!(for (key, totals) in profile.summarize::<#key_type>(by) { #push_row });
            (quote!(key, totals,), vec![quote!(#key_type<'a>), totals_type], fill_rows)
        }
    };
    let variables = view.bindings.iter().map(|(variable, _)| variable);
    let functions = view.bindings.iter().map(|(_, function)| function);
    let parameters = quote! {
        (profile, row_index, #parameter_names): (&'a crate::Profile, u64, #(#parameter_types,)*)
    };
    let binding_values = quote!(#(let #variables = #functions(profile);)*);
    Ok(quote! {
        #summary

        #(#attributes)*
        #[allow(unused_variables)]
        #visibility static #static_name: crate::view::View = {
            // The closures are never called. They give the types of the expressions.
            fn list_fields<'a>(_: &'a ()) -> Vec<crate::view::ViewField> {
                vec![#(crate::view::ViewField::new(#column_names, |#parameters| { #binding_values #values }),)*]
            }

            fn build_rows<'a>(
                profile: &'a crate::Profile,
                by: &[crate::view::Dimension],
            ) -> Vec<Vec<crate::view::Value<'a>>> {
                let dimensions = #static_name.select_dimensions(by);
                let column_count = #static_name.list_columns(by).len();
                let mut rows = Vec::new();
                #bindings
                #fill_rows
                rows
            }

            crate::view::View {
                name: #name,
                is_reported: #is_reported,
                has_split: #has_split,
                list_fields: || list_fields(&()),
                build_query: || #query,
                build_rows,
            }
        };
    })
}

impl View {
    fn is_computed(&self) -> bool {
        matches!(self.source.rows, Expression::Call(..))
    }

    fn is_key(&self, variable: &Ident) -> bool {
        self.grouping.iter().flat_map(|grouping| &grouping.keys).any(|key| match key {
            Key::Field(definition) => definition.name == *variable,
            Key::Split { .. } => variable == "split",
        })
    }

    fn is_total(&self, variable: &Ident) -> bool {
        self.grouping.iter().flat_map(|grouping| &grouping.totals).any(|total| total.name == *variable)
    }

    fn find_source(&self, variable: &Ident) -> Option<&Source> {
        std::iter::once(&self.source).chain(&self.child).find(|source| source.variable == *variable)
    }

    fn expand_bindings(&self) -> TokenStream {
        self.bindings.iter().map(|(variable, function)| quote!(let #variable = #function(profile);)).collect()
    }

    /// Runs `body` for each source row.
    fn expand_loops(&self, body: &TokenStream) -> TokenStream {
        let variable = &self.source.variable;
        let rows = match &self.source.rows {
            Expression::Path(field, _) => quote!(&profile.#field),
            Expression::Call(function, _) => quote!(#function(profile, by)),
        };
        let body = match &self.child {
            Some(Source { variable: child, rows: Expression::Path(parent, fields), .. }) => {
                quote!(for #child in &#parent #(.#fields)* { #body })
            }
            _ => body.clone(),
        };
        quote!(for (row_index, #variable) in (0u64..).zip(#rows) { #body })
    }

    fn expand_rust(&self, expression: &Expression) -> TokenStream {
        match expression {
            Expression::Call(function, _) if function == "index" => quote!(row_index),
            Expression::Call(function, arguments) => {
                let arguments = arguments.iter().map(|argument| self.expand_rust(argument));
                quote!(#function(#(#arguments),*))
            }
            Expression::Path(variable, fields) if self.find_source(variable).is_some() && !self.is_computed() => {
                quote!(crate::view::Project::project_value(&(*#variable) #(.#fields)*))
            }
            Expression::Path(variable, _) if self.is_key(variable) => quote!(key.#variable),
            Expression::Path(variable, _) if self.is_total(variable) => quote!(totals.#variable),
            Expression::Path(variable, fields) => quote!(#variable #(.#fields)*),
        }
    }

    fn expand_sql(&self, expression: &Expression) -> TokenStream {
        let node = quote!(crate::view::Expression);
        match expression {
            Expression::Call(function, _) if function == "index" => quote!(#node::RowIndex),
            Expression::Call(function, arguments) => {
                let arguments = arguments.iter().map(|argument| self.expand_sql(argument));
                quote!(#node::Call { template: #function::SQL, arguments: vec![#(#arguments),*] })
            }
            Expression::Path(variable, fields) => {
                if let Some(Source { row_type, .. }) = self.find_source(variable) {
                    let name = fields.iter().map(Ident::to_string).collect::<Vec<_>>().join("_");
                    quote!(#node::Column { table: <#row_type as crate::codec::Record>::TABLE_NAME, name: #name })
                } else if let Some((_, function)) = self.bindings.iter().find(|(name, _)| name == variable) {
                    quote!(#node::Call { template: #function::SQL, arguments: Vec::new() })
                } else {
                    quote!(#node::Variable(stringify!(#variable)))
                }
            }
        }
    }

    fn expand_query(&self) -> syn::Result<TokenStream> {
        if self.is_computed() {
            return Ok(quote!(None));
        }
        let expand_table = |Source { row_type, .. }: &Source| quote!(<#row_type as crate::codec::Record>::TABLE_NAME);
        let table = expand_table(&self.source);
        let child_table = self.child.as_ref().map(expand_table).map_or(quote!(None), |name| quote!(Some(#name)));
        let mut keys = Vec::new();
        let mut totals = Vec::new();
        if let Some(grouping) = &self.grouping {
            for key in &grouping.keys {
                if let Key::Field(definition) = key {
                    let name = definition.name.to_string();
                    let expression = self.expand_sql(&definition.expression);
                    keys.push(quote!((#name, #expression)));
                }
            }
            for total in &grouping.totals {
                let name = total.name.to_string();
                let (function, argument) = summary::resolve_total(self, total)?;
                let argument = self.expand_sql(argument);
                totals.push(quote!((#name, crate::aggregate::SqlAggregate::get_template(#function), #argument)));
            }
        }
        let selection = self.columns.iter().map(|column| self.expand_sql(&column.expression));
        let order = self.order.iter().map(|(expression, is_ascending)| {
            let expression = self.expand_sql(expression);
            quote!((#expression, #is_ascending))
        });
        Ok(quote! {
            Some(crate::view::Query {
                table: #table,
                child_table: #child_table,
                keys: vec![#(#keys),*],
                totals: vec![#(#totals),*],
                selection: vec![#(#selection),*],
                order: vec![#(#order),*],
            })
        })
    }
}
