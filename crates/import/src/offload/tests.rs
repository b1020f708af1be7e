//! A corrupt log causes no panic, and a truncated one has no partial copies.

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use super::*;

#[path = "../../../cli/tests/cli/log_writer.rs"]
mod log_writer;

const OTHER_LINES: &str = "Accelerator Kernel Timing data\na.c\n f NVIDIA devicenum=0\n 3: data region reached 2 times\n\
    3: data copyin transfers: 1,200\n device time(us): total=5 max=5\n 4: kernel launched 1 time\n grid: [1-8]  block: [2x2]\n\
    Present table dump for device[1]: x\nhost:0x40 device:0x70 size:9 presentcount:0+1 line:-1 name:a\n\
    map    dev:0x7 host:0x4 size:8 offset:0 (line:1 name:a)\nmapped host:0x4 (host:0x4 dev:0x7 line:1 name:b)\n\
    Launch configuration for f <<<(1,1,1),(8,1,1),0>>>\n Info: Launching kernel k\n  with 1 blocks and 1 threads in Generic mode\n";

fn read_log(lines: &[Vec<u8>]) -> Profile {
    let mut out = Vec::new();
    let mut profile = Profile::default();
    let mut log = Log::new(Some(Transcript::new(&mut out, None, &str::to_owned)));
    for (number, line) in lines.iter().enumerate() {
        log.log_state.may_be_truncated = number + 1 == lines.len();
        log.join_and_parse_line(line.trim_ascii_end());
    }
    log.finish(true, &mut profile);
    profile
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1500, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn corrupt_lines_cause_no_panic(
        edits in prop::collection::vec((any::<Index>(), any::<Index>(), 0usize..40, "[-0-9 :,=()\\[\\]x'<é]{0,3}|9{19}|f{16}"), 60),
    ) {
        let mut text = OTHER_LINES.as_bytes().to_vec();
        log_writer::DIALECTS.iter().for_each(|dialect| log_writer::write_log(&mut text, dialect, 1, 1).unwrap());
        let mut lines: Vec<_> = text.split(|&byte| byte == b'\n').map(<[u8]>::to_vec).collect();
        for (line, index, length, insert) in edits {
            let line = line.get_mut(&mut lines);
            let index = index.index(line.len() + 1);
            line.splice(index..(index + length * length / 16).min(line.len()), insert.bytes());
        }
        let profile = read_log(&lines);
        prop_assert!(profile.transfers.iter().all(|row| row.kinds.wasted.bytes <= row.bytes.unwrap_or(0) && row.kinds.duplicate.count == 0));
    }

    #[test]
    fn a_truncated_log_has_only_complete_copies(dialect in prop::sample::select(&log_writer::DIALECTS[..]), truncation_index in any::<Index>()) {
        let mut text = Vec::new();
        log_writer::write_log(&mut text, dialect, 2, 3).unwrap();
        let lines: Vec<_> = text[..truncation_index.index(text.len())].split(|&byte| byte == b'\n').map(<[u8]>::to_vec).collect();
        for row in read_log(&lines).transfers {
            prop_assert_eq!(row.bytes.map(|bytes| bytes % log_writer::ARRAY_BYTES), Some(0));
            prop_assert_eq!(row.get_wasted_bytes(), None);
        }
    }
}
