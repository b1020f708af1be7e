//! An executable or shared library.

use stridescope_macros::Record;

use crate::{Entity, Handle, Name};

/// Two builds at one path are the same module, so that their rows merge and can be compared.
pub type Module = Handle<ModuleFile>;

#[derive(Clone, Debug, Record)]
pub struct ModuleFile {
    /// Or a pseudo-path, such as `[vdso]`.
    pub path: Name,
    /// In lowercase hexadecimal, as `readelf -n` prints it.
    pub build_id: Option<Name>,
}

impl Entity for ModuleFile {
    type Key<'a> = &'a str;

    fn get_key(&self) -> &str {
        &self.path
    }

    fn format_name(&self) -> Name {
        self.path.clone()
    }
}

/// A module of which only the path is known.
impl<P: Into<Name>> From<P> for Module {
    fn from(path: P) -> Self {
        Self::new(ModuleFile { path: path.into(), build_id: None })
    }
}
