//! Starts the program as a shell would, forwards signals to it, and waits for its exit.

mod limits;
mod signals;
mod survivors;

use std::ffi::{CString, OsStr, OsString};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver};
use std::time::Instant;

use libc::c_int;
use stridescope_protocol::session::SESSION_VARIABLE;

pub use self::limits::InheritedLimits;
pub use self::signals::create_signal_set;
use self::signals::{Supervisor, block_all_signals, open_signalfd};
pub use self::survivors::count_survivors;
use crate::session::Doorbell;
use crate::{Error, Options};

/// Names the library that the CUDA driver loads into each process.
pub const INJECTION_VARIABLE: &str = "CUDA_INJECTION64_PATH";

#[derive(Clone, Copy, Debug)]
pub struct ExitInfo {
    pub status: ExitStatus,
    pub time: Instant,
    /// User and system time, with that of the children that it waited for.
    pub cpu_seconds: f64,
    /// Minor and major page faults, likewise with those of its children.
    pub faults: [u64; 2],
}

/// Rust's start-up ignores SIGPIPE and opens any closed standard stream, so what was inherited is read before that.
static WAS_SIGPIPE_IGNORED: AtomicBool = AtomicBool::new(false);
static WAS_STREAM_CLOSED: [AtomicBool; 3] = [const { AtomicBool::new(false) }; 3];

#[used]
#[unsafe(link_section = ".init_array")]
static READ_INHERITED_STATE: extern "C" fn() = {
    extern "C" fn read_inherited_state() {
        // SAFETY: the handler is restored immediately, and no other thread exists yet.
        let handler = unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
        WAS_SIGPIPE_IGNORED.store(handler == libc::SIG_IGN, Relaxed);
        // SAFETY: as above.
        unsafe { libc::signal(libc::SIGPIPE, handler) };
        for (stream, was_closed) in (0..).zip(&WAS_STREAM_CLOSED) {
            // SAFETY: `F_GETFD` has no side effects.
            was_closed.store(unsafe { libc::fcntl(stream, libc::F_GETFD) } < 0, Relaxed);
        }
    }
    read_inherited_state
};

/// The file that a shell would run for this name.
pub fn find_program(name: &OsStr) -> Result<PathBuf, Error> {
    let not_found = |reason| Error::NotFound { program: name.into(), reason };
    let not_executable = |reason: &str| Error::NotExecutable { program: name.into(), reason: reason.to_owned() };
    let is_executable = |path: &Path| {
        // SAFETY: the path is NUL-terminated.
        path.is_file()
            && CString::new(path.as_os_str().as_bytes())
                .is_ok_and(|path| unsafe { libc::access(path.as_ptr(), libc::X_OK) } == 0)
    };
    if !name.as_bytes().contains(&b'/') {
        let search_path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
        let found = std::env::split_paths(&search_path)
            .map(|directory| Path::new(".").join(directory).join(name))
            .find(|path| is_executable(path));
        let is_in_current_directory = Path::new(name).is_file();
        return found.ok_or_else(|| {
            not_found(if is_in_current_directory {
                "not found in PATH; prefix it with ./ to run the file in the current directory"
            } else {
                "not found in PATH"
            })
        });
    }
    match Path::new(name).metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Err(not_found("no such file")),
        Err(error) => Err(not_executable(&error.to_string())),
        Ok(metadata) if metadata.is_dir() => Err(not_executable("it is a directory")),
        Ok(_) if !is_executable(name.as_ref()) => Err(not_executable("it is not executable (permission denied)")),
        Ok(_) => Ok(name.into()),
    }
}

/// Replaces this process with the program, without profiling it. Returns only if that fails.
pub fn exec_program(options: &Options) -> Error {
    let path = match find_program(&options.program) {
        Ok(path) => path,
        Err(error) => return error,
    };
    let mut command = Command::new(&path);
    // SAFETY: the closure only sets a signal's disposition.
    unsafe {
        command.pre_exec(|| {
            restore_sigpipe();
            Ok(())
        })
    };
    Error::NotExecutable {
        reason: command.arg0(&options.program).args(&options.arguments).exec().to_string(),
        program: path,
    }
}

fn restore_sigpipe() {
    // SAFETY: neither disposition runs any code.
    unsafe {
        libc::signal(libc::SIGPIPE, if WAS_SIGPIPE_IGNORED.load(Relaxed) { libc::SIG_IGN } else { libc::SIG_DFL })
    };
}

/// The environment that makes the program's processes load the agent and join the session.
pub struct AgentEnvironment<'a> {
    pub library: &'a Path,
    pub cuda_plug_in: Option<&'a Path>,
    /// The session variable's value.
    pub session: String,
}

pub struct Program<T> {
    pub pid: u32,
    pub exit_receiver: Receiver<ExitInfo>,
    /// The result of `prepare`.
    pub prepared: Option<T>,
}

/// Starts the program. `prepare` gets the pid of the new process before that calls `exec`.
pub fn start_program<T: Send + 'static>(
    path: &Path,
    options: &Options,
    agent_environment: Option<AgentEnvironment>,
    limits: InheritedLimits,
    doorbell: Doorbell,
    prepare: impl FnOnce(u32) -> T + Send + 'static,
) -> Result<Program<T>, Error> {
    let mut command = Command::new(path);
    command.arg0(&options.program).args(&options.arguments);
    // `Command::env` would sort the whole environment, which the program could observe.
    let inherited_preload = std::env::var_os("LD_PRELOAD");
    let session_variable = OsStr::from_bytes(SESSION_VARIABLE.to_bytes());
    if let Some(AgentEnvironment { library, cuda_plug_in, session }) = agent_environment {
        let mut preload = OsString::from(library);
        inherited_preload
            .iter()
            .filter(|libraries| !libraries.is_empty())
            .for_each(|libraries| preload.extend([":".as_ref(), libraries.as_os_str()]));
        // SAFETY: this process has no other thread yet, except idle ones of a GPU's driver.
        unsafe {
            std::env::set_var("LD_PRELOAD", preload);
            std::env::set_var(session_variable, session);
            cuda_plug_in.inspect(|path| std::env::set_var(INJECTION_VARIABLE, path));
        }
    }

    let inherited_mask = block_all_signals();
    let signalfd = open_signalfd().map_err(Error::map_setup("create a signalfd"))?;
    let (mut parent_socket, mut child_socket) = UnixStream::pair().map_err(Error::map_setup("create a socket"))?;
    let parent_descriptor = parent_socket.as_raw_fd();
    // SAFETY: the sets are initialised. The closure calls only async-signal-safe functions.
    unsafe {
        let sigchld_handler = libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        let sigxfsz_handler = libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
        command.pre_exec(move || {
            libc::signal(libc::SIGCHLD, sigchld_handler);
            libc::signal(libc::SIGXFSZ, sigxfsz_handler);
            restore_sigpipe();
            for (stream, _) in (0..).zip(&WAS_STREAM_CLOSED).filter(|(_, was_closed)| was_closed.load(Relaxed)) {
                libc::close(stream);
            }
            // With a copy of the parent's socket, the child would block indefinitely if this process were killed now.
            libc::close(parent_descriptor);
            if child_socket
                .write_all(&std::process::id().to_ne_bytes())
                .and_then(|()| child_socket.read_exact(&mut [0]))
                .is_err()
            {
                // The parent has exited, and `Command` aborts if it cannot report an error to it.
                libc::_exit(2);
            }
            limits.restore_limits();
            libc::pthread_sigmask(libc::SIG_SETMASK, &inherited_mask, std::ptr::null_mut());
            Ok(())
        });
    }
    let (prepared_sender, prepared) = mpsc::channel();
    let (spawned_sender, spawned) = mpsc::channel();
    let (exit_sender, exit_receiver) = mpsc::channel();
    let supervise = move || {
        let mut pid = [0; 4];
        let is_forked = parent_socket.read_exact(&mut pid).is_ok();
        // The witness must exist before the program can signal its own group.
        let supervisor = Supervisor::new(signalfd);
        let _ = prepared_sender.send(is_forked.then(|| prepare(u32::from_ne_bytes(pid))));
        let _ = parent_socket.write_all(&[0]);
        // If `exec` fails, `spawn` reaps the child itself.
        if let Some(exit) = spawned.recv().ok().and_then(|pid| supervisor.wait_for_exit(pid)) {
            let _ = exit_sender.send(exit);
        }
        drop(exit_sender);
        doorbell.notify_collector();
    };
    std::thread::Builder::new().spawn(supervise).map_err(Error::map_setup("create a thread"))?;
    let program = command.spawn();
    drop(command);
    let program = program.map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => {
            let mut first_line = Vec::new();
            let _ = File::open(path).and_then(|file| BufReader::new(file.take(256)).read_until(b'\n', &mut first_line));
            let reason = match first_line.ends_with(b"\r\n") {
                true => "its #! line ends in CRLF, so the interpreter is not found; convert it with dos2unix",
                false => "its interpreter or loader does not exist",
            };
            Error::NotFound { program: path.into(), reason }
        }
        _ => Error::NotExecutable { program: path.into(), reason: error.to_string() },
    })?;

    let _ = spawned_sender.send(program.id() as c_int);
    Ok(Program { pid: program.id(), exit_receiver, prepared: prepared.recv().ok().flatten() })
}
