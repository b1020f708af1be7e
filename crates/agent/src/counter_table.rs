//! Adds records to the process's counter table.

use stridescope_protocol::counter_table::CACHE_LINE_WORDS;
use stridescope_protocol::message::Message;
use stridescope_protocol::session::Slot;

use crate::Process;

impl Process {
    /// Adds a record whose tail starts with `text` and continues with zeros. Signals must be blocked.
    pub fn add_table_record<M: Message>(&self, record: &M, text: &[u8], tail_bytes: usize) -> Option<*mut M> {
        let words = (1 + M::WORDS + tail_bytes.max(text.len()).div_ceil(8)).next_multiple_of(CACHE_LINE_WORDS) - 1;
        self.counter_table_slot.with_locked(|slot| {
            // SAFETY: the lock makes this thread the only writer.
            let reserve = |slot: &'static Slot| Some((slot, unsafe { slot.messages.reserve_without_wrap(words) }?));
            let (slot, body) = match slot.and_then(reserve) {
                Some(reservation) => reservation,
                None => reserve(slot.insert(self.collector.claim_slot(self.number, Slot::COUNTER_TABLE)?.1))?,
            };
            // SAFETY: all of it was reserved. It is zero already, but this takes its page faults while no counter runs.
            unsafe {
                body.write_bytes(0, words);
                body.cast::<u8>().copy_from_nonoverlapping(record.as_bytes().as_ptr(), size_of::<M>());
                body.add(M::WORDS).cast::<u8>().copy_from_nonoverlapping(text.as_ptr(), text.len());
                slot.messages.commit(M::KIND, words);
            }
            Some(body.cast())
        })
    }
}
