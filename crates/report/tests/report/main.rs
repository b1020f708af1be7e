//! Tests of the output formats, on profiles that are built by hand.

mod number_formats;
