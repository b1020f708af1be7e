//! Events in perf's form `PMU/NAME/` or `PMU/event=0x3c,umask=1/`, which sysfs describes.

use std::path::Path;

use stridescope_protocol::counters::PerfEvent;

pub const PMU_DIRECTORY: &str = "/sys/bus/event_source/devices";

fn read_attribute(path: &Path) -> Option<String> {
    std::fs::read_to_string(path).ok().map(|text| text.trim().to_owned())
}

pub fn read_pmu_type(root: &Path, pmu: &str) -> Option<u32> {
    read_attribute(&root.join(pmu).join("type"))?.parse().ok()
}

pub fn parse_event(root: &Path, pmu: &str, terms: &str) -> Result<PerfEvent, String> {
    let kind = read_pmu_type(root, pmu).ok_or_else(|| format!("this machine has no PMU {pmu} in {PMU_DIRECTORY}"))?;
    let directory = root.join(pmu);
    let mut event = PerfEvent { kind, config: [0; 3] };
    let expanded: Vec<_> = terms
        .split(',')
        .map(|term| read_attribute(&directory.join("events").join(term)).unwrap_or_else(|| term.to_owned()))
        .collect();
    for term in expanded.iter().flat_map(|terms| terms.split(',')) {
        let (field, value) = term.split_once('=').unwrap_or((term, "1"));
        let number = value.strip_prefix("0x").map_or_else(|| value.parse(), |digits| u64::from_str_radix(digits, 16));
        let format = read_attribute(&directory.join("format").join(field)).unwrap_or_else(|| format!("{field}:0-63"));
        number
            .ok()
            .and_then(|number| set_field(&mut event, &format, number))
            .ok_or_else(|| format!("{pmu} has no event or field that matches {term}"))?;
    }
    Ok(event)
}

/// A format such as `config:0-7,32-35` gives the positions of a field's bits, from the least significant.
fn set_field(event: &mut PerfEvent, format: &str, mut value: u64) -> Option<()> {
    let (word, ranges) = format.split_once(':')?;
    let word = &mut event.config[["config", "config1", "config2"].iter().position(|&name| name == word)?];
    for range in ranges.split(',') {
        let (low, high) = range.split_once('-').unwrap_or((range, range));
        for bit in low.parse::<u8>().ok()?..=high.parse().ok()? {
            *word |= (value & 1).checked_shl(bit.into())?;
            value >>= 1;
        }
    }
    (value == 0).then_some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_are_encoded_by_their_formats() {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in [
            ("type", "4\n"),
            ("format/event", "config:0-7,32-35\n"),
            ("format/umask", "config:8-15"),
            ("format/edge", "config:18"),
            ("events/loads", "event=0x1c2,umask=3\n"),
        ] {
            let path = root.path().join("cpu").join(name);
            std::fs::create_dir_all(path.parent().unwrap()).and_then(|()| std::fs::write(path, text)).unwrap();
        }
        assert_eq!(
            parse_event(root.path(), "cpu", "loads,edge,config1=5"),
            Ok(PerfEvent { kind: 4, config: [0x1_0004_03c2, 5, 0] })
        );
        for (pmu, terms) in [("cpu", "umask=256"), ("cpu", "stores"), ("gpu", "loads")] {
            assert!(parse_event(root.path(), pmu, terms).is_err());
        }
    }
}
