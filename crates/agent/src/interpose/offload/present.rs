//! libgomp's present table, run beside it. That tells what a construct copies, or would copy on a GPU.

use alloc::collections::BTreeMap;

use stridescope_protocol::message::OffloadOperation;

/// What a clause asks for one range.
#[derive(Clone, Copy, Default)]
pub struct Clause {
    pub start: u64,
    pub bytes: u64,
    pub to: bool,
    pub from: bool,
    /// It copies even if the range is present, or for an update, even if it is not.
    pub always: bool,
    /// It drops all references that `enter data` made.
    pub finalizes: bool,
}

/// What holds a mapping: a region, or `enter data`.
#[derive(Clone, Copy, PartialEq)]
pub enum ReferenceKind {
    Structured,
    Dynamic,
}

struct Mapping {
    end: u64,
    /// By [`ReferenceKind`].
    references: [u64; 2],
}

/// Is called for each operation, with the start and size of its range.
pub type Listener<'a> = &'a mut dyn FnMut(OffloadOperation, u64, u64);

#[derive(Default)]
pub struct Table(BTreeMap<u64, Mapping>);

impl Table {
    fn find_mapping(&mut self, clause: &Clause) -> Option<(u64, &mut Mapping)> {
        let (&start, mapping) = self.0.range_mut(..clause.start.saturating_add(clause.bytes)).next_back()?;
        (mapping.end > clause.start).then_some((start, mapping))
    }

    pub fn enter_data(&mut self, clauses: &[Clause], reference_kind: ReferenceKind, listener: Listener) {
        for clause in clauses {
            let is_new = self.find_mapping(clause).is_none();
            if is_new {
                self.0.insert(
                    clause.start,
                    Mapping { end: clause.start.saturating_add(clause.bytes), references: [0; 2] },
                );
                listener(OffloadOperation::Allocate, clause.start, clause.bytes);
            }
            self.find_mapping(clause)
                .into_iter()
                .for_each(|(_, mapping)| mapping.references[reference_kind as usize] += 1);
            if clause.to && (is_new || clause.always) {
                listener(OffloadOperation::ToDevice, clause.start, clause.bytes);
            }
        }
    }

    pub fn exit_data(&mut self, clauses: &[Clause], reference_kind: ReferenceKind, listener: Listener) {
        // Two clauses can name one range, so all references go before anything is copied.
        for clause in clauses {
            if let Some((_, Mapping { references, .. })) = self.find_mapping(clause) {
                let count = &mut references[reference_kind as usize];
                *count = if clause.finalizes { 0 } else { count.saturating_sub(1) };
            }
        }
        let is_released = |mapping: &Mapping| mapping.references == [0; 2];
        for clause in clauses.iter().filter(|clause| clause.from) {
            if self.find_mapping(clause).is_some_and(|(_, mapping)| is_released(mapping) || clause.always) {
                listener(OffloadOperation::ToHost, clause.start, clause.bytes);
            }
        }
        for clause in clauses {
            if let Some((start, _)) = self.find_mapping(clause).filter(|(_, mapping)| is_released(mapping)) {
                self.0.remove(&start);
                listener(OffloadOperation::Free, start, 0);
            }
        }
    }

    pub fn update_data(&mut self, clauses: &[Clause], listener: Listener) {
        for clause in clauses.iter().filter(|clause| clause.to || clause.from) {
            if clause.always || self.find_mapping(clause).is_some() {
                listener(
                    if clause.to { OffloadOperation::ToDevice } else { OffloadOperation::ToHost },
                    clause.start,
                    clause.bytes,
                );
            }
        }
    }
}
