//! `LIBOMPTARGET_KERNEL_TRACE`, from AMD. It duplicates the events of `LIBOMPTARGET_INFO`, and its calls go
//! to another stream, out of order. So they go to the process's fallback model.

use rustc_hash::FxHashMap;
use stridescope_analysis::offload::{CopyEvent, Shape, Span, Subject};
use stridescope_profile::{Direction, OffloadApi};

use super::event::{Addresses, LogEvent};
use super::process::{LogState, Process};
use super::{LineStatus, Rank};
use crate::text::{find_between, parse_decimal, parse_hex, split_last, split_leading_decimal, split_once};

pub const MARKERS: &[&str] = &["DEVID:", "Call "];

#[derive(Default)]
pub struct State {
    /// The host address of each allocation, by device and address there.
    host_addresses: FxHashMap<(u32, u64), u64>,
}

pub fn parse_message(rank: &mut Rank, log_state: &mut LogState, text: &[u8], _: &[u8]) -> LineStatus {
    match text.strip_prefix(b"DEVID:") {
        Some(rest) if split_once(rest, "SGN:").is_some() => parse_launch(rank, log_state, rest).into(),
        Some(_) => LineStatus::Unrelated,
        None => parse_call(rank, log_state, text["Call".len()..].trim_ascii_start()),
    }
}

fn parse_launch(rank: &mut Rank, log_state: &mut LogState, text: &[u8]) -> Option<()> {
    let (device, _) = split_leading_decimal(text)?;
    let (grid, rest) = split_leading_decimal(find_between(text, "teamsXthrds:(", b')')?)?;
    let (block, _) = split_leading_decimal(rest.strip_prefix(b"X")?)?;
    let name = split_last(text, b' ')?.1.strip_prefix(b"n:")?;
    if log_state.may_be_truncated && super::sites::parse_kernel_location(name).is_none() {
        return None;
    }
    if !rank.llvm.logs_launch_lines {
        let trip_count = find_between(text, "tripcount:", b' ').and_then(parse_decimal);
        let subject = rank.llvm.resolve_kernel(log_state, device, name)?;
        rank.process.api = Some(OffloadApi::OpenMp);
        rank.process.add_launch(log_state, subject, Shape { grid: Some(grid), block: Some(block), trip_count });
    }
    Some(())
}

/// `__tgt_rtl_data_submit_async:  309us  0 (  0, 0x15143d420000, 0x7ffc56260f90,  819200, ...)`.
fn parse_call(rank: &mut Rank, log_state: &mut LogState, text: &[u8]) -> LineStatus {
    let Some((name, rest)) = split_once(text, ":") else {
        return if text.starts_with(b"__tgt_rtl_") { LineStatus::Malformed } else { LineStatus::Unrelated };
    };
    let name = name.strip_prefix(b"__tgt_rtl_").unwrap_or(name);
    let name = name.strip_suffix(b"_async").unwrap_or(name);
    let timed =
        split_leading_decimal::<u64>(rest).filter(|(_, rest)| rest.starts_with(b"us ") || rest.starts_with(b"ms "));
    let is_event = matches!(
        name,
        b"data_submit"
            | b"data_retrieve"
            | b"data_exchange"
            | b"data_alloc"
            | b"data_delete"
            | b"launch_kernel"
            | b"launch_kernel_sync"
            | b"run_target_team_region"
            | b"run_target_region"
    );
    match timed {
        Some((time, rest)) if is_event => {
            // Old releases write "ms" after what seem to be microseconds.
            let seconds = rest.starts_with(b"us").then_some(time as f64 * 1e-6);
            // Events that the other stream has are not written again.
            let is_duplicate = if name.starts_with(b"data") {
                rank.process.model.has_transfers()
            } else {
                rank.process.model.has_launches()
            };
            let transcript = log_state.transcript.take_if(|_| is_duplicate);
            let parsed = rank.amd.parse_event(rank.process.get_fallback(), log_state, name, &rest[2..], seconds);
            log_state.transcript = log_state.transcript.take().or(transcript);
            parsed.into()
        }
        Some(_) if !name.contains(&b' ') && rest.ends_with(b")") => LineStatus::Parsed,
        None if is_event => LineStatus::Malformed,
        _ => LineStatus::Unrelated,
    }
}

impl State {
    fn parse_event(
        &mut self,
        process: &mut Process,
        log_state: &mut LogState,
        name: &[u8],
        text: &[u8],
        seconds: Option<f64>,
    ) -> Option<()> {
        let (result, arguments) = split_once(text.strip_suffix(b")")?, "(")?;
        let mut arguments = arguments.split(|&byte| byte == b',').map(<[u8]>::trim_ascii);
        let [device, first, second, third, fourth] = std::array::from_fn(|_| arguments.next().unwrap_or_default());
        process.api = Some(OffloadApi::OpenMp);
        let subject = Subject { device: parse_decimal(device)?, ..Subject::default() };
        let (direction, host, device, bytes) = match name {
            b"data_submit" => (Direction::ToDevice, Some(parse_hex(second)?), parse_hex(first), third),
            b"data_retrieve" => (Direction::ToHost, Some(parse_hex(first)?), parse_hex(second), third),
            b"data_exchange" => {
                process.model.mark_device_used(subject.device);
                (Direction::DeviceToDevice, None, None, fourth)
            }
            b"data_alloc" => {
                let bytes = parse_decimal(first)?;
                let address = parse_hex(result.trim_ascii())?;
                let start = parse_hex(second).filter(|&host| host != 0).unwrap_or(address);
                self.host_addresses.insert((subject.device, address), start);
                process.add_mapping(
                    log_state,
                    subject,
                    Span { start, bytes },
                    Addresses { host: Some(start), device: Some(address) },
                );
                return Some(());
            }
            b"data_delete" => {
                let start = self.host_addresses.remove(&(subject.device, parse_hex(first)?));
                start.into_iter().for_each(|start| process.remove_mapping(log_state, subject.device, start));
                return Some(());
            }
            _ => {
                process.ends_with_upload = false;
                process.model.add_launch(subject, Shape::default(), 1, seconds);
                log_state.emit_event(|| LogEvent::Launch { kernel: subject.label, shape: Shape::default() });
                return Some(());
            }
        };
        let mut copy = CopyEvent { bytes: Some(parse_decimal(bytes)?), seconds, ..CopyEvent::new(subject, direction) };
        // A pointer is attached from a buffer of the runtime's.
        copy.is_metadata = copy.bytes == Some(8)
            && host.is_some_and(|host| process.model.find_mapping(subject.device, host).is_none());
        process.add_copy(log_state, copy, Addresses { host, device });
        Some(())
    }
}
