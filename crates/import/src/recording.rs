//! Raw recordings of `stridescope run --save-raw`.

use stridescope_analysis::recording::{MAGIC, PREFIX_BYTES, Prefix, Record, Replay, VERSION};
use stridescope_profile::Profile;

use crate::input::{Input, InputError};

pub fn has_magic(start: &[u8]) -> bool {
    start.starts_with(MAGIC)
}

/// There is no profile if the input ends before its settings.
pub fn replay_recording(input: &mut Input) -> (Option<Profile>, Result<(), InputError>) {
    let mut replay = None;
    let result = read_records(input, &mut replay);
    (replay.map(Replay::build_profile), result)
}

fn read_records(input: &mut Input, replay: &mut Option<Replay>) -> Result<(), InputError> {
    input.consume(MAGIC.len());
    let version = [read_array(input)?, read_array(input)?].map(u32::from_le_bytes);
    if version != VERSION {
        let [found, expected] = [version, VERSION].map(|[records, messages]| format!("{records}.{messages}"));
        return Err(input.create_error(format!(
            "it has recording format {found}, and this stridescope reads only {expected}; import it with the \
             stridescope that recorded it"
        )));
    }
    let mut body = Vec::new();
    loop {
        let record_start = input.create_error("");
        let create_record_error = |cause: String| InputError { cause, ..record_start.clone() };
        let prefix = Prefix::parse(&read_array::<PREFIX_BYTES>(input)?);
        read_bytes(input, prefix.get_body_bytes(), &mut body)?;
        match (prefix.decode(&body).map_err(create_record_error)?, &mut *replay) {
            ((Record::Settings(settings), _), None) => *replay = Some(Replay::new(*settings)),
            ((Record::End, _), Some(replay)) => {
                replay.add_record(Record::End, &[]);
                let has_more = !input.peek(1).is_empty();
                return if has_more {
                    Err(input.create_error("data follows the last record"))
                } else {
                    input.check_end()
                };
            }
            ((Record::Settings(_), _), Some(_)) | (_, None) => {
                return Err(create_record_error("the settings must be the first record".to_owned()));
            }
            ((record, payload), Some(replay)) => replay.add_record(record, payload),
        }
    }
}

fn read_array<const N: usize>(input: &mut Input) -> Result<[u8; N], InputError> {
    let Some(&bytes) = input.peek(N).first_chunk() else { return Err(describe_truncation(input)) };
    input.consume(N);
    Ok(bytes)
}

/// `bytes` grows only with the input, as `count` may be corrupt.
fn read_bytes(input: &mut Input, count: usize, bytes: &mut Vec<u8>) -> Result<(), InputError> {
    bytes.clear();
    while bytes.len() < count {
        let available = input.peek(1);
        let chunk_bytes = available.len().min(count - bytes.len());
        if chunk_bytes == 0 {
            return Err(describe_truncation(input));
        }
        bytes.extend_from_slice(&available[..chunk_bytes]);
        input.consume(chunk_bytes);
    }
    Ok(())
}

fn describe_truncation(input: &Input) -> InputError {
    input
        .get_read_error()
        .unwrap_or_else(|| input.create_error("the recording is truncated: its last record is missing"))
}
