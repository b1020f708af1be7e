//! Passes checkpoints to a writer thread, so that a slow or hung file system never stalls the draining of the rings.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// The delay before the first checkpoint. Each later interval is a quarter of the elapsed time.
pub const FIRST_CHECKPOINT_DELAY: Duration = Duration::from_secs(1);
const MAX_INTERVAL: Duration = Duration::from_secs(60);

/// The interval is at least this multiple of the time that the last checkpoint took to build or to write.
const BACKOFF_FACTOR: u32 = 40;

pub fn compute_interval(measured_time: Duration, build_time: Duration) -> Duration {
    (measured_time / 4).clamp(FIRST_CHECKPOINT_DELAY / 2, MAX_INTERVAL).max(build_time * BACKOFF_FACTOR)
}

/// Holds only the latest checkpoint that the writer has not taken.
pub struct CheckpointQueue<T> {
    state: Mutex<State<T>>,
    changed: Condvar,
}

struct State<T> {
    pending: Option<T>,
    is_closed: bool,
}

impl<T: Send> CheckpointQueue<T> {
    /// Runs `produce` on this thread and `write` on another. Returns once a write in progress has finished.
    pub fn run_with_writer<R>(mut write: impl FnMut(T) + Send, produce: impl FnOnce(&Self) -> R) -> R {
        let queue = Self { state: Mutex::new(State { pending: None, is_closed: false }), changed: Condvar::new() };
        std::thread::scope(|scope| {
            // Without a thread there are no checkpoints, and the final profile is still written.
            let _ = std::thread::Builder::new().spawn_scoped(scope, || queue.write_until_closed(&mut write));
            let _guard = CloseOnDrop(&queue);
            produce(&queue)
        })
    }

    pub fn submit_checkpoint(&self, checkpoint: T) {
        self.lock_state().pending = Some(checkpoint);
        self.changed.notify_one();
    }

    fn write_until_closed(&self, write: &mut impl FnMut(T)) {
        loop {
            let is_idle = |state: &mut State<T>| state.pending.is_none() && !state.is_closed;
            let mut state = self.changed.wait_while(self.lock_state(), is_idle).unwrap_or_else(PoisonError::into_inner);
            let Some(checkpoint) = state.pending.take().filter(|_| !state.is_closed) else { return };
            drop(state);
            let started = Instant::now();
            write(checkpoint);
            let backoff = (started.elapsed() * BACKOFF_FACTOR).min(MAX_INTERVAL);
            drop(self.changed.wait_timeout_while(self.lock_state(), backoff, |state| !state.is_closed));
        }
    }
}

impl<T> CheckpointQueue<T> {
    fn lock_state(&self) -> MutexGuard<'_, State<T>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Also ends the writer if the producer panics.
struct CloseOnDrop<'a, T>(&'a CheckpointQueue<T>);

impl<T> Drop for CloseOnDrop<'_, T> {
    fn drop(&mut self) {
        self.0.lock_state().is_closed = true;
        self.0.changed.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_blocked_writer_gets_only_the_latest_checkpoint() {
        let (written_sender, written) = mpsc::channel();
        let (resume, resumed) = mpsc::channel::<()>();
        let write = move |number: u32| {
            written_sender.send(number).unwrap();
            let _ = resumed.recv();
        };
        CheckpointQueue::run_with_writer(write, |queue| {
            queue.submit_checkpoint(1);
            assert_eq!(written.recv(), Ok(1));
            (2..=9).for_each(|number| queue.submit_checkpoint(number));
            drop(resume);
            assert_eq!(written.recv(), Ok(9));
        });
        assert!(written.recv().is_err());
    }
}
