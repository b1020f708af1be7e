//! Reads the files of earlier format versions into the current model. A file is never modified.

pub mod v1;
