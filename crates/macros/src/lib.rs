//! The macros that declare tables and views. Their output compiles only inside `stridescope-profile`, whose tests
//! cover them. `tables/sample.rs` there is a short example of all of them.

mod aggregate;
mod record;
mod row;
mod sql_function;
mod view;

use proc_macro::TokenStream;
use syn::{Data, DeriveInput, Field, Ident, parse_macro_input};

/// Stores a struct with a column for each field. A nested record's columns are named `field_subfield`.
///
/// A `Vec` field with `#[child_table]` is stored in a table of its own.
#[proc_macro_derive(Record, attributes(child_table))]
pub fn derive_record(input: TokenStream) -> TokenStream {
    emit_tokens(record::expand_record(&parse_macro_input!(input)))
}

/// Declares how rows with equal keys merge. A field is a key unless it has one of these attributes.
///
/// | Attribute | Meaning |
/// |---|---|
/// | `#[measure(Sum)]` | Merges by that `MergeFunction`. |
/// | `#[measure(with = f)]` | Merges by `f(&mut total, &mut part)`, which runs first and gets the whole rows. |
/// | `#[extra_key(f)]`, on the struct | `f(&row)` is a further key. |
#[proc_macro_derive(Aggregate, attributes(measure, extra_key))]
pub fn derive_aggregate(input: TokenStream) -> TokenStream {
    emit_tokens(aggregate::expand_aggregate(&parse_macro_input!(input)))
}

/// Makes a record the row of a table. Filters use its `location` field, and ranks its `context` field.
///
/// `#[row(merge = Policy, views = [A, B])]` is required. Any other `method = f` implements that method of `Row`.
#[proc_macro_derive(Row, attributes(row))]
pub fn derive_row(input: TokenStream) -> TokenStream {
    emit_tokens(row::expand_row(&parse_macro_input!(input)))
}

/// Makes a function callable in a [`view!`]. The argument is the same function in SQL, with `{parameter}`s.
///
/// For an entity, `{parameter}` is its label, and `{parameter.column}` another column of its table.
#[proc_macro_attribute]
pub fn sql(template: TokenStream, function: TokenStream) -> TokenStream {
    emit_tokens(sql_function::expand_function(&parse_macro_input!(template), &parse_macro_input!(function)))
}

/// Declares a `static View`, from which both the Rust table and the SQL view follow. Clauses keep this order.
///
/// | Clause | Meaning |
/// |---|---|
/// | `static NAME = reported "name"` | Without `reported`, it is only an SQL view. |
/// | `with x = f(profile)` | Optional: a value that is computed once. |
/// | `from row: Type in field` | The rows of that field of `Profile`. |
/// | `from row: Type in f(profile, by)` | Rows that Rust computes. The file holds the view's values. |
/// | `join child: Type in row.field` | Optional: one row for each row of a child table. |
/// | `group by Key { name: Type = expression, .. }` | Optional. `split(context, pc, callers, loop)` is the key that `--by` adds. |
/// | `aggregate Totals { name: Type = row.measure, .. }` | With `group by`. `Sum(expression)` names the function. |
/// | `select { row.field, name = expression, .. }` | The columns. After `group by`, it sees keys and totals. |
/// | `order by expression, expression ascending` | With `group by`. Descending by default; keys break ties. |
/// | `reorder with f` | Optional: `f(&mut rows)` sorts the Rust table again. |
///
/// An expression is a field, a variable, `index(row)`, or a call of a [`macro@sql`] function.
#[proc_macro]
pub fn view(input: TokenStream) -> TokenStream {
    emit_tokens(view::expand_view(&parse_macro_input!(input)))
}

fn emit_tokens(tokens: syn::Result<proc_macro2::TokenStream>) -> TokenStream {
    tokens.unwrap_or_else(syn::Error::into_compile_error).into()
}

fn list_fields(input: &DeriveInput) -> syn::Result<Vec<(&Ident, &Field)>> {
    let fields = match &input.data {
        Data::Struct(data) => data.fields.iter().map(|field| Some((field.ident.as_ref()?, field))).collect(),
        _ => None,
    };
    fields.ok_or_else(|| syn::Error::new_spanned(&input.ident, "expected a struct with named fields"))
}

fn find_attribute<'a>(attributes: &'a [syn::Attribute], name: &str) -> Option<&'a syn::Attribute> {
    attributes.iter().find(|attribute| attribute.path().is_ident(name))
}

/// The associated constant that holds the `MergeFunction` of a measure.
fn format_merge_constant(field: &Ident) -> Ident {
    quote::format_ident!("MERGE_{}", field.to_string().to_uppercase(), span = field.span())
}
