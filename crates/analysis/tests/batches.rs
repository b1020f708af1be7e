//! How addresses are split into batches does not change what the detector finds.

use std::ops::Range;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use stridescope_analysis::{CodeFacts, Detector, Member, ObjectId, ObjectResolver};
use stridescope_profile::{AccessStream, Op};

/// Each MiB is an object.
struct MebibyteObjects;

impl ObjectResolver for MebibyteObjects {
    fn get_version(&self) -> u64 {
        0
    }

    fn find_object(&mut self, address: u64) -> (ObjectId, Range<u64>) {
        (ObjectId(2 + (address >> 20) as u32), address >> 20 << 20..((address >> 20) + 1) << 20)
    }
}

fn detect_streams(addresses: &[u64], batch_lengths: &[usize]) -> Vec<AccessStream> {
    let mut detector = Detector::default();
    let stream = detector.add_stream(vec![Member { site: 0, line: 0, op: Op::Load, offset: 0, bytes: 8 }]);
    let mut rest = addresses;
    let mut lengths = batch_lengths.iter().cycle();
    while !rest.is_empty() {
        let batch = rest.split_off(..rest.len().min(*lengths.next().unwrap())).unwrap();
        detector.add_addresses(stream, batch, 1.0, &mut MebibyteObjects);
    }
    let mut detect_streams = Vec::new();
    detector.emit_summaries(&|_| CodeFacts::default(), &mut |summary| detect_streams.push(summary.stream));
    detect_streams
}

fn generate_runs() -> impl Strategy<Value = Vec<u64>> {
    let run = (1u64 << 20..4 << 20, prop::sample::select(vec![0i64, 8, -8, 24, 4096]), 1i64..60);
    let run = run.prop_map(|(start, stride, count)| {
        (0..count).map(|index| start.wrapping_add_signed(index * stride)).collect::<Vec<_>>()
    });
    prop::collection::vec(run, 1..40).prop_map(|generate_runs| generate_runs.concat())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_split_gives_the_same_streams(addresses in generate_runs(), lengths in prop::collection::vec(1usize..50, 1..8)) {
        let unsplit = detect_streams(&addresses, &[usize::MAX]);
        prop_assert_eq!(unsplit.iter().map(AccessStream::sum_accesses).sum::<u64>(), addresses.len() as u64);
        prop_assert_eq!(detect_streams(&addresses, &lengths), unsplit);
    }
}
