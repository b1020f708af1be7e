//! The syntax tree of `view!`, and its parser.

use syn::parse::{Parse, ParseStream};
use syn::{Attribute, Ident, LitStr, Token, Type, Visibility, braced, parenthesized, token};

mod keyword {
    syn::custom_keyword!(aggregate);
    syn::custom_keyword!(ascending);
    syn::custom_keyword!(by);
    syn::custom_keyword!(from);
    syn::custom_keyword!(group);
    syn::custom_keyword!(join);
    syn::custom_keyword!(order);
    syn::custom_keyword!(reorder);
    syn::custom_keyword!(reported);
    syn::custom_keyword!(select);
    syn::custom_keyword!(split);
    syn::custom_keyword!(with);
}

pub struct View {
    pub attributes: Vec<Attribute>,
    pub visibility: Visibility,
    pub static_name: Ident,
    pub is_reported: bool,
    pub name: LitStr,
    /// Variables, each with the function of the profile that computes it.
    pub bindings: Vec<(Ident, Ident)>,
    pub source: Source,
    pub child: Option<Source>,
    pub grouping: Option<Grouping>,
    pub columns: Vec<Column>,
    /// Each with whether it is ascending.
    pub order: Vec<(Expression, bool)>,
    pub reorder: Option<Ident>,
}

/// `variable: Type in rows`.
pub struct Source {
    pub variable: Ident,
    pub row_type: Type,
    pub rows: Expression,
}

pub struct Grouping {
    pub key_type: Ident,
    pub keys: Vec<Key>,
    pub totals_type: Ident,
    pub totals: Vec<Definition>,
}

#[expect(clippy::large_enum_variant, reason = "a view has only a few keys")]
pub enum Key {
    Field(Box<Definition>),
    Split { context: Expression, pc: Option<Expression>, callers: Option<Expression>, source_loop: Option<Expression> },
}

/// `name: Type = expression`.
pub struct Definition {
    pub attributes: Vec<Attribute>,
    pub name: Ident,
    pub value_type: Type,
    pub expression: Expression,
}

pub struct Column {
    pub name: Ident,
    pub expression: Expression,
}

pub enum Expression {
    /// `variable.field.field`.
    Path(Ident, Vec<Ident>),
    Call(Ident, Vec<Expression>),
}

impl Parse for View {
    fn parse(input: ParseStream) -> syn::Result<Self> {
        let attributes = input.call(Attribute::parse_outer)?;
        let visibility = input.parse()?;
        input.parse::<Token![static]>()?;
        let static_name = input.parse()?;
        input.parse::<Token![=]>()?;
        let is_reported = input.parse::<Option<keyword::reported>>()?.is_some();
        let name = input.parse()?;
        let mut bindings = Vec::new();
        while input.parse::<Option<keyword::with>>()?.is_some() {
            match input.parse()? {
                Column { name, expression: Expression::Call(function, _) } => bindings.push((name, function)),
                Column { name, .. } => return Err(syn::Error::new_spanned(name, "expected `name = f(profile)`")),
            }
        }
        input.parse::<keyword::from>()?;
        let source = input.parse()?;
        let child = input.parse::<Option<keyword::join>>()?.map(|_| input.parse()).transpose()?;
        let grouping = input.peek(keyword::group).then(|| input.parse()).transpose()?;
        input.parse::<keyword::select>()?;
        let columns = parse_braced_list(input)?;
        let order = if grouping.is_some() { parse_order(input)? } else { Vec::new() };
        let mut reorder = None;
        if grouping.is_some() && input.parse::<Option<keyword::reorder>>()?.is_some() {
            input.parse::<keyword::with>()?;
            reorder = Some(input.parse()?);
        }
        Ok(Self {
            attributes,
            visibility,
            static_name,
            is_reported,
            name,
            bindings,
            source,
            child,
            grouping,
            columns,
            order,
            reorder,
        })
    }
}

fn parse_order(input: ParseStream) -> syn::Result<Vec<(Expression, bool)>> {
    input.parse::<keyword::order>()?;
    input.parse::<keyword::by>()?;
    let mut order = Vec::new();
    while order.is_empty() || input.parse::<Option<Token![,]>>()?.is_some() {
        order.push((input.parse()?, input.parse::<Option<keyword::ascending>>()?.is_some()));
    }
    Ok(order)
}

fn parse_braced_list<T: Parse>(input: ParseStream) -> syn::Result<Vec<T>> {
    let content;
    braced!(content in input);
    Ok(content.parse_terminated(T::parse, Token![,])?.into_iter().collect())
}

fn parse_arguments(input: ParseStream) -> syn::Result<Vec<Expression>> {
    let content;
    parenthesized!(content in input);
    Ok(content.parse_terminated(Expression::parse, Token![,])?.into_iter().collect())
}

impl Parse for Source {
    fn parse(input: ParseStream) -> syn::Result<Self> {
        let variable = input.parse()?;
        input.parse::<Token![:]>()?;
        let row_type = input.parse()?;
        input.parse::<Token![in]>()?;
        Ok(Self { variable, row_type, rows: input.parse()? })
    }
}

impl Parse for Grouping {
    fn parse(input: ParseStream) -> syn::Result<Self> {
        input.parse::<keyword::group>()?;
        input.parse::<keyword::by>()?;
        let key_type = input.parse()?;
        let keys = parse_braced_list(input)?;
        input.parse::<keyword::aggregate>()?;
        Ok(Self { key_type, keys, totals_type: input.parse()?, totals: parse_braced_list(input)? })
    }
}

impl Parse for Key {
    fn parse(input: ParseStream) -> syn::Result<Self> {
        let Some(keyword) = input.parse::<Option<keyword::split>>()? else { return input.parse().map(Self::Field) };
        let mut arguments = parse_arguments(input)?.into_iter();
        match (arguments.next(), arguments.next(), arguments.next(), arguments.next(), arguments.next()) {
            (Some(context), pc, callers, source_loop, None) => Ok(Self::Split { context, pc, callers, source_loop }),
            _ => Err(syn::Error::new_spanned(keyword, "expected `split(context[, pc[, callers[, loop]]])`")),
        }
    }
}

impl Parse for Definition {
    fn parse(input: ParseStream) -> syn::Result<Self> {
        let attributes = input.call(Attribute::parse_outer)?;
        let name = input.parse()?;
        input.parse::<Token![:]>()?;
        let value_type = input.parse()?;
        input.parse::<Token![=]>()?;
        Ok(Self { attributes, name, value_type, expression: input.parse()? })
    }
}

impl Parse for Column {
    fn parse(input: ParseStream) -> syn::Result<Self> {
        if input.peek2(Token![=]) {
            let name = input.parse()?;
            input.parse::<Token![=]>()?;
            return Ok(Self { name, expression: input.parse()? });
        }
        let expression = input.parse()?;
        match &expression {
            Expression::Path(variable, fields) => {
                Ok(Self { name: fields.last().unwrap_or(variable).clone(), expression })
            }
            Expression::Call(function, _) => Err(syn::Error::new_spanned(function, "expected `name = f(..)`")),
        }
    }
}

impl Parse for Expression {
    fn parse(input: ParseStream) -> syn::Result<Self> {
        let name = input.parse()?;
        if input.peek(token::Paren) {
            return Ok(Self::Call(name, parse_arguments(input)?));
        }
        let mut fields = Vec::new();
        while input.parse::<Option<Token![.]>>()?.is_some() {
            fields.push(input.parse()?);
        }
        Ok(Self::Path(name, fields))
    }
}
