//! The events that the user requests, by options or by TAU's variables.

use stridescope_profile::diagnostic::CounterDiagnostic;
use stridescope_protocol::counters::domain;

/// TAU's default, in events.
const TAU_PERIOD: u64 = 10_000;

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub counted: Vec<String>,
    pub sampled: Vec<(String, Option<u64>)>,
    /// A set of [`domain`] bits, or 0 for the default.
    pub domain: u32,
    /// The variable that `counted` or `sampled` came from. It may be meant for TAU, so an error in it stops no run.
    pub counted_variable: Option<&'static str>,
    pub sampled_variable: Option<&'static str>,
    /// About the variables that were ignored.
    pub diagnostics: Vec<CounterDiagnostic>,
}

impl Request {
    /// An option overrides the corresponding variable.
    pub fn new(
        counters: &[String],
        samples: &[String],
        domains: Option<&str>,
        read_variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, String> {
        let read_variable = |name: &str| read_variable(name).filter(|value| !value.trim().is_empty());
        let counted = match (counters, read_variable("TAU_METRICS")) {
            ([], Some(metrics)) => split_list(&metrics, if metrics.contains([',', '|']) { ",|" } else { ":" }),
            ([], None) => Vec::new(),
            _ => counters.iter().flat_map(|list| split_list(list, ",")).collect(),
        };
        let mut sampled = samples
            .iter()
            .flat_map(|list| split_list(list, ","))
            .map(|text| parse_sampled_event(&text))
            .collect::<Result<Vec<_>, _>>()?;
        let mut diagnostics = Vec::new();
        let mut ignore_variable = |name: &str, reason| {
            diagnostics.push(CounterDiagnostic::VariableIgnored { variable: name.to_owned(), reason })
        };
        // The timer is sampled anyway.
        if let Some(source) = read_variable("TAU_EBS_SOURCE")
            .filter(|source| samples.is_empty() && !["itimer", "time"].contains(&&*source.trim().to_lowercase()))
        {
            let period = read_variable("TAU_EBS_PERIOD")
                .and_then(|text| {
                    parse_period(text.trim()).map_err(|error| ignore_variable("TAU_EBS_PERIOD", error)).ok()
                })
                .unwrap_or(TAU_PERIOD);
            sampled.push((source.trim().to_owned(), Some(period)));
        }
        let domain = match (domains, read_variable("TAU_PAPI_DOMAIN")) {
            (Some(text), _) => parse_domains(text).map_err(|error| format!("--domain: {error}"))?,
            (None, Some(text)) if !counted.is_empty() || !sampled.is_empty() => {
                parse_domains(&text).map_err(|error| ignore_variable("TAU_PAPI_DOMAIN", error)).unwrap_or(0)
            }
            _ => 0,
        };
        Ok(Self {
            counted,
            sampled,
            domain,
            counted_variable: counters.is_empty().then_some("TAU_METRICS"),
            sampled_variable: samples.is_empty().then_some("TAU_EBS_SOURCE"),
            diagnostics,
        })
    }
}

/// A backslash escapes a separator, and a comma between perf's slashes is not a separator.
fn split_list(list: &str, separators: &str) -> Vec<String> {
    let mut names = vec![String::new()];
    let mut chars = list.chars();
    while let (Some(char), Some(name)) = (chars.next(), names.last_mut()) {
        match char {
            '\\' => name.extend(chars.next()),
            _ if separators.contains(char) && name.matches('/').count() % 2 == 0 => names.push(String::new()),
            _ => name.push(char),
        }
    }
    names.iter().map(|name| name.trim().to_owned()).filter(|name| !name.is_empty()).collect()
}

fn parse_sampled_event(text: &str) -> Result<(String, Option<u64>), String> {
    match text
        .rsplit_once(':')
        .filter(|(_, last)| last.is_empty() || last.starts_with(|char: char| char.is_ascii_digit() || char == '-'))
    {
        Some((name, last)) => {
            Ok((name.to_owned(), Some(parse_period(last).map_err(|error| format!("--sample {text}: {error}"))?)))
        }
        None => Ok((text.to_owned(), None)),
    }
}

fn parse_period(text: &str) -> Result<u64, String> {
    text.parse()
        .ok()
        .filter(|period| (1..=i32::MAX as u64).contains(period))
        .ok_or_else(|| format!("the period {text:?} is not a number from 1 to {}", i32::MAX))
}

fn parse_domains(text: &str) -> Result<u32, String> {
    let parse_name = |name: &String| match name.to_lowercase().trim_start_matches("papi_dom_") {
        "user" => Ok(domain::USER),
        "kernel" => Ok(domain::KERNEL),
        "supervisor" | "hypervisor" => Ok(domain::HYPERVISOR),
        "all" => Ok(domain::USER | domain::KERNEL | domain::HYPERVISOR),
        // Linux has no such domain.
        "other" => Ok(0),
        _ => Err(format!("{name} is not one of user, kernel, hypervisor and all, or PAPI's names for them")),
    };
    let bits = split_list(text, ":,|").iter().map(parse_name).try_fold(0, |bits, part| part.map(|part| bits | part))?;
    if bits == 0 { Err("it names no domain that Linux can count".to_owned()) } else { Ok(bits) }
}

/// A name without perf's `:u`, `:k` or `:h`, and the domain that those select.
pub fn split_modifiers(name: &str) -> (&str, Option<u32>) {
    let get_domain_bit = |char| {
        [('u', domain::USER), ('k', domain::KERNEL), ('h', domain::HYPERVISOR)]
            .into_iter()
            .find(|known| known.0 == char)
            .map(|known| known.1)
    };
    let parsed = name.rsplit_once(':').and_then(|(stem, letters)| {
        Some((stem, letters.chars().try_fold(0, |bits, char| Some(bits | get_domain_bit(char)?))?))
    });
    parsed.filter(|&(_, bits)| bits != 0).map_or((name, None), |(stem, bits)| (stem, Some(bits)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_tau_variables(variables: &[(&str, &str)]) -> Result<Request, String> {
        Request::new(&[], &[], None, |name| {
            variables.iter().find(|variable| variable.0 == name).map(|variable| variable.1.to_owned())
        })
    }

    #[test]
    fn taus_lists_split_as_tau_does() {
        let counted = |metrics| parse_tau_variables(&[("TAU_METRICS", metrics)]).unwrap().counted;
        assert_eq!(counted("TIME:PAPI_TOT_CYC:"), ["TIME", "PAPI_TOT_CYC"]);
        assert_eq!(counted("TIME, PAPI_NATIVE:perf::CYCLES|a\\,b"), ["TIME", "PAPI_NATIVE:perf::CYCLES", "a,b"]);
        assert_eq!(counted("cpu/event=1,umask=2/,cycles"), ["cpu/event=1,umask=2/", "cycles"]);
    }

    #[test]
    fn domains_and_periods_are_checked() {
        let request = parse_tau_variables(&[
            ("TAU_EBS_SOURCE", "PAPI_TOT_INS"),
            ("TAU_PAPI_DOMAIN", "PAPI_DOM_USER:PAPI_DOM_KERNEL"),
        ])
        .unwrap();
        assert_eq!((request.sampled, request.domain), (vec![("PAPI_TOT_INS".to_owned(), Some(10_000))], 3));
        for invalid in [("TAU_PAPI_DOMAIN", "PAPI_DOM_OTHER"), ("TAU_PAPI_DOMAIN", "USR"), ("TAU_EBS_PERIOD", "0")] {
            let diagnostics = parse_tau_variables(&[("TAU_EBS_SOURCE", "cycles"), invalid]).unwrap().diagnostics;
            assert!(
                matches!(&diagnostics[..], [CounterDiagnostic::VariableIgnored { variable, .. }] if variable == invalid.0)
            );
        }
        assert_eq!(
            [parse_sampled_event("perf::CS"), parse_sampled_event("cycles:u:5")],
            [Ok(("perf::CS".to_owned(), None)), Ok(("cycles:u".to_owned(), Some(5)))]
        );
    }
}
