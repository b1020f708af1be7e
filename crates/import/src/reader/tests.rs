//! The profile does not depend on how an input is chunked or compressed. Corruption causes no panic.

use std::io::{Seek, Write};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::observer::NoObserver;

/// An instruction's number, whether it stores, and an element's index.
type Accesses = [(u64, bool, u64)];

fn encode_record(kind: u16, size: u16, value: u64) -> Vec<u8> {
    [&kind.to_le_bytes()[..], &size.to_le_bytes(), &value.to_le_bytes()].concat()
}

fn encode_trace(format: Format, accesses: &Accesses) -> Vec<u8> {
    let encode_each = |encode: &dyn Fn(u64, bool, u64) -> Vec<u8>| -> Vec<u8> {
        accesses
            .iter()
            .flat_map(|&(site, stores, index)| encode(0x1000 + 16 * site, stores, 0x7000_0000 + 8 * index))
            .collect()
    };
    match format {
        Format::Drmemtrace => {
            let body = encode_each(&|pc, stores, address| {
                [encode_record(22, 4, address % 3), encode_record(10, 4, pc), encode_record(stores.into(), 8, address)]
                    .concat()
            });
            [encode_record(25, 0, 1), body, encode_record(26, 0, 0)].concat()
        }
        Format::Lackey => encode_each(&|pc, stores, address| {
            format!("I  {pc:08x},4\n {} {address:08x},8\n", if stores { 'S' } else { 'L' }).into()
        }),
        Format::Gmon => {
            let header = [
                &b"gmon\x01"[..],
                &[0; 15],
                &[3],
                &(accesses.len() as u32).to_le_bytes(),
                format!("{:\0<64}", "Region #1:Fetch SEGVs").as_bytes(),
            ]
            .concat();
            [header, encode_each(&|pc, _, _| [&pc.to_le_bytes()[..], &1u32.to_le_bytes()].concat())].concat()
        }
        Format::FaultText => encode_each(&|pc, stores, _| {
            format!("IP:{pc:#x} P:0 wr:{} f:{} w:0\n", u8::from(stores), u8::from(!stores)).into()
        }),
        Format::Nvbit => {
            let mut entry = [0; 120];
            entry[..12].copy_from_slice(b"ID_TO_OPCODE");
            let body = encode_each(&|pc, stores, address| {
                let words = [0, 0, 0, 0, u64::from(!stores) | u64::from(stores) << 32, 8 | u64::MAX << 32, pc];
                words
                    .into_iter()
                    .chain((0..32).map(|lane| address + lane * lane * 8))
                    .flat_map(u64::to_le_bytes)
                    .collect()
            });
            [[3, 1, accesses.len() as u64].map(u64::to_le_bytes).concat(), entry.into(), body].concat()
        }
        _ => {
            let start = format!(
                "-kernel name = k\n-accelsim tracer version = 3\n#BEGIN_TB\nwarp = 0\ninsts = {}\n",
                accesses.len()
            );
            let body = encode_each(&|pc, stores, address| {
                format!("{pc:x} 7 0 {} 1 R2 4 2 {address:#x} 8 -64\n", if stores { "STG.E" } else { "LDG.E" }).into()
            });
            [start.into(), body, b"#END_TB\n".into()].concat()
        }
    }
}

fn compress_gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn read_trace(bytes: &[u8], chunk_bytes: usize) -> Result<ImportedInput, Error> {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).and_then(|()| file.rewind()).unwrap();
    let input = Input::with_chunk_bytes(chunk_bytes, CountingFile { file, bytes: Default::default() });
    Reader::new(&Options::default()).read_opened(OpenedInput::detect_format("trace".into(), input)?, &mut NoObserver)
}

fn generate_traces(max_count: usize) -> impl Strategy<Value = (usize, Vec<u8>)> {
    let formats = prop::sample::select(vec![
        Format::Drmemtrace,
        Format::Lackey,
        Format::Nvbit,
        Format::AccelSim,
        Format::Gmon,
        Format::FaultText,
    ]);
    let accesses = prop::collection::vec((0u64..4, any::<bool>(), 0u64..5000), 1..max_count);
    (formats, accesses).prop_map(|(format, accesses)| {
        let lanes = match format {
            Format::Nvbit => 32,
            Format::AccelSim => 3,
            _ => 1,
        };
        (lanes * accesses.len(), encode_trace(format, &accesses))
    })
}

fn create_config(cases: u32) -> ProptestConfig {
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

proptest! {
    #![proptest_config(create_config(40))]

    // Long enough to extend past `PROBED_BYTES`.
    #[test]
    fn any_split_gives_the_same_profile((accesses, bytes) in generate_traces(20_000), chunk_bytes in 999usize..9000, split_index in any::<prop::sample::Index>()) {
        let unsplit = read_trace(&bytes, 1 << 20).unwrap();
        prop_assert!(unsplit.error.is_none());
        let faults = unsplit.profile.faults.iter().map(|row| row.count);
        prop_assert_eq!(unsplit.profile.streams.iter().map(|stream| stream.sum_accesses()).chain(faults).sum::<u64>(), accesses as u64);
        let (first, second) = bytes.split_at(split_index.index(bytes.len()));
        prop_assert!(read_trace(&[compress_gzip(first), compress_gzip(second)].concat(), chunk_bytes).unwrap().profile == unsplit.profile);
    }
}

proptest! {
    #![proptest_config(create_config(1500))]

    #[test]
    fn corruption_causes_no_panic((_, mut bytes) in generate_traces(30), is_compressed: bool, edits in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..12)) {
        if is_compressed {
            bytes = compress_gzip(&bytes);
        }
        for (index, value) in edits {
            let index = index.index(bytes.len());
            bytes[index] = if value % 3 == 0 { 0xff } else { value };
        }
        let error = read_trace(&bytes, 4096).map_or_else(Some, |imported| imported.error);
        prop_assert!(error.is_none_or(|error| error.to_string().starts_with("trace is ")));
    }

    #[test]
    fn a_truncated_stream_is_always_an_error((_, bytes) in generate_traces(30), split_index in any::<prop::sample::Index>()) {
        let compressed = compress_gzip(&bytes);
        prop_assert!(read_trace(&compressed[..split_index.index(compressed.len())], 4096).map_or(true, |imported| imported.error.is_some()));
    }
}
