//! The `KEY value` lines of the file that `GSNV_CONFIG_FILE` names.

use std::io::Read;
use std::path::{Path, PathBuf};

use crate::Error;

const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub struct Config {
    pub prefix: Option<PathBuf>,
    /// Warps are skipped after this many addresses of uncoalesced requests.
    pub max_addresses: Option<u64>,
    pub is_one_warp: bool,
    pub log_level: u8,
    pub trace_copy: Option<PathBuf>,
    pub kernels: Vec<String>,
    /// The settings as they were read.
    pub settings: Vec<(String, String)>,
    pub warnings: Vec<String>,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let mut bytes = Vec::new();
        let read = std::fs::File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
        let read = read.and_then(|read| {
            if read as u64 > MAX_FILE_BYTES {
                Err(std::io::Error::other("it is over the limit of 1 MiB"))
            } else {
                Ok(())
            }
        });
        read.map_err(|cause| Error::Unreadable { path: path.to_owned(), cause })?;
        let mut config = Self::default();
        for (number, line) in (1..).zip(
            String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').replace("\r\n", "\n").split(['\n', '\r']),
        ) {
            let line = line.split('#').next().unwrap_or_default().trim();
            let is_separator = |char: char| char.is_whitespace() || char == '=';
            let (key, value) = line.split_once(is_separator).unwrap_or((line, ""));
            let key = key.to_uppercase();
            let value = value.trim_start_matches(is_separator).trim_matches('"');
            match config.apply_setting(&key, value) {
                _ if line.is_empty() => {}
                Ok(()) => config.settings.push((key, value.to_owned())),
                Err(cause) => config.warnings.push(format!("{}:{number}: ignoring {line:?}: {cause}", path.display())),
            }
        }
        Ok(config)
    }

    fn apply_setting(&mut self, key: &str, value: &str) -> Result<(), &'static str> {
        let parse_number = || value.parse::<u64>().map_err(|_| "the value is not a non-negative integer");
        let get_text = || if value.is_empty() { Err("it has no value") } else { Ok(value) };
        match key {
            "GSNV_FILE_PREFIX" => self.prefix = Some(get_text()?.into()),
            "GSNV_MAX_TRACE_COUNT" => self.max_addresses = Some(parse_number()?),
            "GSNV_ONE_WARP_MODE" => self.is_one_warp = parse_number()? != 0,
            "GSNV_LOG_LEVEL" => self.log_level = parse_number()?.min(3) as u8,
            "GSNV_TRACE_OUT_FILE" => self.trace_copy = Some(get_text()?.into()),
            "GSNV_TARGET_KERNEL" => self.kernels.extend(get_text()?.split_whitespace().map(str::to_owned)),
            _ => return Err("unknown setting"),
        }
        Ok(())
    }
}
