//! The names and locations of a process's regions.

use std::sync::Arc;

use stridescope_profile::{ExecutionContext, Location, Region};
use stridescope_protocol::message::{Frame, RegionNamed};
use stridescope_protocol::region::{MAX_REGIONS, RegionTag};
use stridescope_symbols::{LoadedModule, SiteId, Symbolizer};
use zerocopy::IntoBytes;

use super::layout::ResolveAddress;
use super::tail_call::find_tail_call_site;

#[derive(Default)]
pub struct Regions {
    /// By number, from 1.
    regions: Vec<RegionEntry>,
    /// The argument of `--only-region`.
    only_region: Option<String>,
}

pub struct RegionEntry {
    pub region: Region,
    pub location: Arc<Location>,
    /// For a parallel region in the user's code, the site of library calls that leave no frame of the region.
    tail_call_site: Option<SiteId>,
}

impl Regions {
    pub fn new(only: Option<String>) -> Self {
        Self { regions: Vec::new(), only_region: only }
    }

    /// Adds the next region, and returns its tag.
    pub fn add_region(
        &mut self,
        message: &RegionNamed,
        tail: &[u64],
        modules: &[LoadedModule],
        symbolizer: &mut Symbolizer,
    ) -> RegionTag {
        let (name, frames) = tail.split_at_checked((message.name_bytes as usize).div_ceil(8)).unwrap_or_default();
        let sites: Vec<_> =
            Frame::from_words(frames).iter().map(|frame| symbolizer.resolve_address(modules, frame.code)).collect();
        let site = sites.iter().find(|&&site| symbolizer.is_user_code(site)).or(sites.first());
        let location = site.map(|&site| symbolizer.get_site(site).location.clone()).unwrap_or_default();
        let is_parallel = message.is_parallel != 0;
        let region = match is_parallel {
            true => Region::new_parallel(&location),
            false => Region::new_user(String::from_utf8_lossy(
                name.as_bytes().get(..message.name_bytes as usize).unwrap_or_default(),
            )),
        };
        let is_selected = self.only_region.as_deref() == Some(region.get_name());
        let own_site = sites.first().copied().filter(|&site| is_parallel && symbolizer.is_user_code(site));
        // The next frame is the call of `GOMP_parallel` unless that is a tail call, and then in another function.
        if let Some(&call) = sites
            .get(1)
            .filter(|&&call| own_site.is_some() && is_outlined_from(&location, &symbolizer.get_site(call).location))
        {
            symbolizer.set_directive_line(call, &location);
        }
        let tail_call_site = own_site.map(|site| find_tail_call_site(site, symbolizer));
        self.regions.push(RegionEntry { region, location, tail_call_site });
        RegionTag::new(self.regions.len().min(MAX_REGIONS as usize) as u32, is_selected)
    }

    pub fn get_entry(&self, number: u64) -> Option<&RegionEntry> {
        self.regions.get((number as usize).checked_sub(1)?)
    }

    pub fn get_region(&self, number: u32) -> Option<Region> {
        self.get_entry(number.into()).map(|entry| entry.region.clone())
    }

    pub fn get_tail_call_site(&self, number: u64) -> Option<SiteId> {
        self.get_entry(number)?.tail_call_site
    }

    /// Under `--only-region`, all that happens outside it has no region.
    pub fn resolve_tag(&self, tag: RegionTag) -> Option<Region> {
        self.get_region(tag.get_region()).filter(|_| self.only_region.is_none() || tag.is_selected())
    }

    pub fn build_context(&self, context: &ExecutionContext, tag: RegionTag) -> ExecutionContext {
        ExecutionContext { region: self.resolve_tag(tag), ..context.clone() }
    }

    /// Whether further names share the last region.
    pub fn is_full(&self) -> bool {
        self.regions.len() >= MAX_REGIONS as usize
    }
}

/// An outlined function has the name of the function that it came from.
fn is_outlined_from(region: &Location, call: &Location) -> bool {
    region.line.is_some() && region.function == call.function
}
