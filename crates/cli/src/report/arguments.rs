//! The options of `report`, `diff` and `explain`.

use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum};
use stridescope_profile::tables::{Dimension, View};
use stridescope_profile::{MAX_PATTERN_LENGTH, RuleDescription};
use stridescope_rules::{describe_rules, find_rule};

use crate::fail_on::FailOnArguments;
use crate::profiles::ViewArguments;

/// A parser for one of the profile's named enums, which lists its values in the help.
macro_rules! build_enum_parser {
    ($type:ty) => {
        PossibleValuesParser::new(<$type>::ALL.iter().map(|value| value.get_name()))
            .try_map(|name| name.parse::<$type>())
    };
}

fn build_table_parser() -> impl TypedValueParser<Value = &'static View> {
    PossibleValuesParser::new(View::list_reported().map(|view| view.name)).try_map(|name| name.parse::<&View>())
}

#[derive(Args)]
pub struct ReportArguments {
    #[arg(long, value_enum, default_value_t = Format::Text)]
    pub format: Format,
    /// Print just this table [default: the summary as text, all as JSON, access as CSV]
    #[arg(long, value_name = "NAME", value_parser = build_table_parser())]
    pub table: Option<&'static View>,
    /// Also group rows by these keys, separated by commas
    #[arg(long, value_delimiter = ',', value_parser = build_enum_parser!(Dimension))]
    pub by: Vec<Dimension>,
    /// The maximum number of indices in a Spatter pattern [default: 4096 if irregular, 8 if strided]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=MAX_PATTERN_LENGTH as i64))]
    pub pattern_length: Option<u16>,
    #[command(flatten)]
    pub view: ViewArguments,
    #[command(flatten)]
    pub fail_on_check: FailOnArguments,
    /// In SARIF, list accepted findings as suppressed results; GitHub would open alerts for them
    #[arg(long)]
    pub keep_accepted: bool,
    /// Write to this file instead of standard output; for tau, to this directory
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Profiles, or directories of them; several are merged
    #[arg(value_name = "PROFILE", required = true)]
    pub profiles: Vec<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Text,
    Source,
    Html,
    Json,
    Csv,
    Spatter,
    Tau,
    Pprof,
    Folded,
    Sarif,
}

#[derive(Args)]
pub struct DiffArguments {
    #[arg(long, value_enum, default_value_t = DiffFormat::Text)]
    pub format: DiffFormat,
    #[command(flatten)]
    pub view: ViewArguments,
    #[command(flatten)]
    pub fail_on_check: FailOnArguments,
    /// Write to this file instead of standard output
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// The earlier profile, or a directory of them
    pub old: PathBuf,
    /// The later profile
    pub new: PathBuf,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum DiffFormat {
    Text,
    Html,
    Json,
}

#[derive(Args)]
pub struct ExplainArguments {
    #[arg(value_parser = PossibleValuesParser::new(describe_rules().iter().map(|rule| rule.name)).try_map(|name| find_rule(&name)))]
    pub rule: Option<RuleDescription>,
}
