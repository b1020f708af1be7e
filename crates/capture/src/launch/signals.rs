//! Forwards each signal that the collector receives to the program, once, and waits for the program's exit.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use libc::c_int;

use super::ExitInfo;

/// The time allowed for a signal to a whole process group or job to reach all its processes.
const GROUP_DELIVERY_DELAY: Duration = Duration::from_millis(10);

/// Only a witness that is stopped or traced takes this long to respond.
const WITNESS_TIMEOUT_MILLISECONDS: c_int = 2000;

const STOP_SIGNALS: [c_int; 3] = [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU];

pub fn create_signal_set(signals: impl IntoIterator<Item = c_int>) -> libc::sigset_t {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initialises the set.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        signals.into_iter().for_each(|signal| _ = libc::sigaddset(set.as_mut_ptr(), signal));
        set.assume_init()
    }
}

/// Blocks all signals in this thread and the threads that it creates, and returns the previous mask. A fault of the
/// collector's own still terminates it, and its own SIGPIPE or SIGXFSZ stays pending in the thread that caused it.
pub fn block_all_signals() -> libc::sigset_t {
    let mut previous_mask = create_signal_set([]);
    // SAFETY: both sets are initialised.
    unsafe { libc::pthread_sigmask(libc::SIG_BLOCK, &create_signal_set(1..=libc::SIGRTMAX()), &mut previous_mask) };
    previous_mask
}

/// A descriptor from which a process reads its own blocked signals.
pub fn open_signalfd() -> io::Result<File> {
    // SAFETY: the set is initialised.
    let descriptor = unsafe { libc::signalfd(-1, &create_signal_set(1..=libc::SIGRTMAX()), libc::SFD_CLOEXEC) };
    // SAFETY: the descriptor is new, and nothing else owns it.
    if descriptor < 0 { Err(io::Error::last_os_error()) } else { Ok(unsafe { File::from_raw_fd(descriptor) }) }
}

#[derive(Clone, Copy, PartialEq)]
struct Signal {
    number: c_int,
    code: c_int,
    sender_pid: u32,
    value: u64,
}

impl Signal {
    /// The next record of a signalfd, or `None` after the timeout. A timeout of -1 is infinite.
    fn read_next(source: &mut (impl Read + AsRawFd), timeout_milliseconds: c_int) -> Option<Self> {
        let mut request = libc::pollfd { fd: source.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: the kernel writes only into `request`.
        if unsafe { libc::poll(&mut request, 1, timeout_milliseconds) } <= 0 {
            return None;
        }
        let mut bytes = [0; size_of::<libc::signalfd_siginfo>()];
        source.read_exact(&mut bytes).ok()?;
        // SAFETY: the struct consists of integers, so any bytes are valid.
        let info: libc::signalfd_siginfo = unsafe { std::mem::transmute(bytes) };
        Some(Self {
            number: info.ssi_signo as c_int,
            code: info.ssi_code,
            sender_pid: info.ssi_pid,
            value: info.ssi_ptr,
        })
    }

    /// Whether the kernel sent it about the collector's own children or CPU time.
    fn is_for_collector(&self) -> bool {
        [libc::SIGCHLD, libc::SIGXCPU].contains(&self.number) && self.code > 0
    }

    fn is_cancelling(&self, earlier: Self) -> bool {
        let mut pairs = [(self.number, earlier.number), (earlier.number, self.number)].into_iter();
        pairs.any(|(first, second)| first == libc::SIGCONT && STOP_SIGNALS.contains(&second))
    }

    fn send_to(&self, pid: c_int) {
        let value = libc::sigval { sival_ptr: std::ptr::without_provenance_mut(self.value as usize) };
        // SAFETY: neither call dereferences a pointer.
        unsafe {
            if self.code != libc::SI_QUEUE || libc::sigqueue(pid, self.number, value) != 0 {
                libc::kill(pid, self.number);
            }
        }
    }
}

pub struct Supervisor {
    signalfd: File,
    witness: Option<Witness>,
    /// The signals that were received and are still to be forwarded.
    pending: VecDeque<Signal>,
    /// The signal that stopped the program, while it is stopped.
    program_stop_signal: Option<c_int>,
    /// Whether the collector has received a stop signal since the last SIGCONT.
    is_stop_requested: bool,
}

impl Supervisor {
    /// The calling thread must have all signals blocked, and the witness ends with it.
    pub fn new(signalfd: File) -> Self {
        Self {
            signalfd,
            witness: Witness::start(),
            pending: VecDeque::new(),
            program_stop_signal: None,
            is_stop_requested: false,
        }
    }

    pub fn wait_for_exit(mut self, program: c_int) -> Option<ExitInfo> {
        loop {
            // SAFETY: zero is valid for every field.
            let mut usage = unsafe { std::mem::zeroed::<libc::rusage>() };
            let mut status = 0;
            let flags = libc::WNOHANG | libc::WUNTRACED | libc::WCONTINUED;
            // SAFETY: `wait4` writes the status and the usage.
            match unsafe { libc::wait4(program, &mut status, flags, &mut usage) } {
                0 => self.process_signals(program),
                -1 => return None,
                _ if libc::WIFSTOPPED(status) => self.program_stop_signal = Some(libc::WSTOPSIG(status)),
                _ if libc::WIFCONTINUED(status) => self.program_stop_signal = None,
                _ => {
                    let to_seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
                    return Some(ExitInfo {
                        status: ExitStatus::from_raw(status),
                        time: Instant::now(),
                        cpu_seconds: to_seconds(usage.ru_utime) + to_seconds(usage.ru_stime),
                        faults: [usage.ru_minflt as u64, usage.ru_majflt as u64],
                    });
                }
            }
        }
    }

    /// Forwards the pending signals, or else waits for a signal.
    fn process_signals(&mut self, program: c_int) {
        if !self.pending.is_empty() {
            return self.forward_pending(program);
        }
        // A shell sees the job as stopped only if the collector stops. It stops only after the program, which may
        // ignore the signal. A program that was stopped directly will be continued directly, so the collector keeps running.
        match self.program_stop_signal.filter(|_| self.is_stop_requested) {
            Some(signal) if !self.receive_signals(0) => {
                self.is_stop_requested = false;
                stop_self(signal);
            }
            Some(_) => {}
            None => _ = self.receive_signals(-1),
        }
    }

    /// Returns whether there was any signal.
    fn receive_signals(&mut self, timeout_milliseconds: c_int) -> bool {
        let mut has_received = false;
        while let Some(signal) =
            Signal::read_next(&mut self.signalfd, if has_received { 0 } else { timeout_milliseconds })
        {
            has_received = true;
            self.pending.extend((!signal.is_for_collector()).then_some(signal));
        }
        has_received
    }

    fn forward_pending(&mut self, program: c_int) {
        std::thread::sleep(GROUP_DELIVERY_DELAY);
        self.witness.take_if(|witness| witness.collect_signals(&self.pending).is_none());
        // Those that arrived during the delay get a delay of their own.
        let batch = std::mem::take(&mut self.pending);
        self.receive_signals(0);
        for signal in batch {
            // As in the kernel, SIGCONT and a stop signal each discard the other if that has not been delivered.
            if self.pending.iter().any(|later| later.is_cancelling(signal)) {
                continue;
            }
            let is_stop = STOP_SIGNALS.contains(&signal.number);
            self.is_stop_requested = is_stop || self.is_stop_requested && signal.number != libc::SIGCONT;
            let was_for_group =
                self.witness.as_mut().map_or(signal.code == libc::SI_KERNEL, |witness| witness.take_signal(signal));
            // SAFETY: these take no pointers, and the program has not been reaped, so the pid is its own.
            if !was_for_group || unsafe { libc::getpgid(program) != libc::getpgrp() } {
                signal.send_to(program);
            }
        }
        if let Some(witness) = &mut self.witness {
            witness.received.retain(|signal| self.pending.contains(signal));
        }
    }
}

/// Returns once the process has been continued.
fn stop_self(signal: c_int) {
    let set = create_signal_set([signal]);
    // SAFETY: the set is initialised, and the default action runs no code.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &set, std::ptr::null_mut());
        libc::pthread_sigmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
    }
}

/// An idle process in the collector's group. Ctrl-C, `timeout` and batch systems signal the program too, and it must not get the
/// signal twice. A signal does not name its other recipients, but a group signal also reaches this process.
///
/// It is `cat` on a signalfd, and so reports each of its signals. A fork would match `pkill stridescope`.
struct Witness {
    process: Child,
    output: ChildStdout,
    received: Vec<Signal>,
}

impl Witness {
    fn start() -> Option<Self> {
        let mut cat = Command::new("/bin/cat");
        cat.arg0("signal-witness")
            .env_clear()
            .stdin(open_signalfd().ok()?)
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let parent = std::process::id() as c_int;
        // SAFETY: the closure calls only async-signal-safe functions.
        unsafe {
            cat.pre_exec(move || {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                if libc::getppid() != parent {
                    libc::_exit(0);
                }
                Ok(())
            })
        };
        let mut process = cat.spawn().ok()?;
        Some(Self { output: process.stdout.take()?, process, received: Vec::new() })
    }

    /// Reads all signals that it has received so far. `None` if it does not respond.
    fn collect_signals(&mut self, pending: &VecDeque<Signal>) -> Option<()> {
        let pid = self.process.id() as c_int;
        // SAFETY: `kill` takes no pointers, and the witness has not been reaped.
        unsafe {
            // SIGSTOP to the group can be followed by SIGCONT to the collector alone. A SIGCONT that the witness has
            // pending absorbs this one.
            if pending.iter().any(|signal| signal.number == libc::SIGCONT) {
                libc::kill(pid, libc::SIGCONT);
            }
            // The highest signal is dequeued last, so it serves as a barrier.
            libc::kill(pid, libc::SIGRTMAX());
        }
        loop {
            let signal = Signal::read_next(&mut self.output, WITNESS_TIMEOUT_MILLISECONDS)?;
            if signal.number == libc::SIGRTMAX() && signal.sender_pid == std::process::id() {
                return Some(());
            }
            self.received.push(signal);
        }
    }

    /// Real-time signals are queued, so each record matches one. Standard signals coalesce, so it matches any number.
    fn take_signal(&mut self, signal: Signal) -> bool {
        let Some(index) = self.received.iter().position(|received| *received == signal) else { return false };
        if signal.number >= libc::SIGRTMIN() {
            self.received.remove(index);
        }
        true
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
