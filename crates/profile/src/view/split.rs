//! The part of a view's key that `--by` chooses.

use super::{Dimension, DimensionSet, FieldKind, Scalar, Selectable, TreePath, Value, ValueType};
use crate::{CallPath, CallerChain, ExecutionContext, Loop, Stack};

/// A dimension that is not chosen is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Split<'a> {
    process: Option<u32>,
    thread: Option<u32>,
    region: Option<&'a str>,
    pc: Option<u64>,
    source_loop: Option<&'a Loop>,
    stack: Option<CallerChain<'a>>,
}

impl Dimension {
    pub(super) fn get_type(self) -> ValueType {
        match self {
            Self::Process | Self::Thread => ValueType::Integer,
            Self::Region | Self::Loop | Self::Stack => ValueType::Text,
            Self::Pc => ValueType::Address,
        }
    }
}

impl<'a> Split<'a> {
    pub(crate) fn new(dimensions: DimensionSet, context: &'a ExecutionContext, pc: Option<u64>) -> Self {
        Self {
            process: context.process.filter(|_| dimensions.contains(Dimension::Process)),
            thread: context.thread.filter(|_| dimensions.contains(Dimension::Thread)),
            region: context.get_region_name().filter(|_| dimensions.contains(Dimension::Region)),
            pc: pc.filter(|_| dimensions.contains(Dimension::Pc)),
            source_loop: None,
            stack: None,
        }
    }

    pub(crate) fn with_loop(self, dimensions: DimensionSet, source_loop: Option<&'a Loop>) -> Self {
        Self { source_loop: source_loop.filter(|_| dimensions.contains(Dimension::Loop)), ..self }
    }

    pub(crate) fn with_stack(self, dimensions: DimensionSet, callers: Option<&'a Stack>) -> Self {
        Self { stack: callers.filter(|_| dimensions.contains(Dimension::Stack)).map(CallerChain::Calls), ..self }
    }

    pub(crate) fn with_call_path(self, dimensions: DimensionSet, callers: Option<&'a CallPath>) -> Self {
        Self { stack: callers.filter(|_| dimensions.contains(Dimension::Stack)).map(CallerChain::Functions), ..self }
    }

    pub fn get_value(self, dimension: Dimension) -> Value<'a> {
        match dimension {
            Dimension::Process => self.process.to_value(),
            Dimension::Thread => self.thread.to_value(),
            Dimension::Region => self.region.to_value(),
            Dimension::Pc => self.pc.map_or(Value::Null, Value::Address),
            Dimension::Loop => self.source_loop.to_value(),
            Dimension::Stack => self.stack.map(TreePath::WholeStack).to_value(),
        }
    }
}

impl<'a> Selectable<'a> for Split<'a> {
    const KIND: FieldKind = FieldKind::Split;

    fn push_values(self, values: &mut Vec<Value<'a>>, dimensions: DimensionSet) {
        values.extend(dimensions.iter().map(|dimension| self.get_value(dimension)));
    }
}
