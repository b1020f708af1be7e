//! Reads the state of processes from `/proc`.

/// The fields of /proc/PID/stat after the name. It is empty if the process no longer exists.
pub(crate) struct ProcessStat(String);

impl ProcessStat {
    const STATE: usize = 3;
    const THREAD_COUNT: usize = 20;
    const START_TIME: usize = 22;
    const VIRTUAL_BYTES: usize = 23;
    const CODE_START: usize = 26;

    pub fn read(pid: u32) -> Self {
        // The name is in parentheses and can contain any bytes.
        let stat = std::fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
        Self(String::from_utf8_lossy(&stat).rsplit_once(") ").unwrap_or_default().1.to_owned())
    }

    /// In clock ticks since boot.
    pub fn get_start_time(&self) -> Option<u64> {
        self.get_field(Self::START_TIME)?.parse().ok()
    }

    /// Inside `exec` a process has an address space, but neither code nor an environment yet.
    pub fn may_be_in_exec(&self) -> bool {
        self.get_field(Self::VIRTUAL_BYTES).is_some_and(|bytes| bytes != "0")
            && (self.get_field(Self::CODE_START) == Some("0") || self.get_field(Self::STATE) == Some("R"))
    }

    /// `number` is that of proc_pid_stat(5).
    fn get_field(&self, number: usize) -> Option<&str> {
        self.0.split_whitespace().nth(number - Self::STATE)
    }
}

/// Whether process `pid` exists and is not a zombie.
pub(crate) fn is_running(pid: u32) -> bool {
    let stat = ProcessStat::read(pid);
    // A leader that has called `pthread_exit` is a zombie too.
    stat.get_field(ProcessStat::STATE)
        .is_some_and(|state| state != "Z" || stat.get_field(ProcessStat::THREAD_COUNT) != Some("1"))
}
