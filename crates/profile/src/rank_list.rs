//! A set of ranks, in the syntax of `--ranks`.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

/// Such as `0,4-7,64-4095:64`, where 64 is a stride.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct RankList(BTreeSet<u32>);

impl RankList {
    /// Above any real job's size.
    pub const MAX_RANKS: u32 = 1 << 24;

    pub fn iter(&self) -> impl Iterator<Item = u32> {
        self.0.iter().copied()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, rank: u32) -> bool {
        self.0.contains(&rank)
    }
}

impl FromIterator<u32> for RankList {
    fn from_iter<I: IntoIterator<Item = u32>>(ranks: I) -> Self {
        Self(ranks.into_iter().collect())
    }
}

impl FromStr for RankList {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse_number = |text: &str| text.trim().parse().ok().filter(|&number| number < Self::MAX_RANKS);
        let parse_range = |item: &str| {
            let (range, stride) = item.split_once(':').unwrap_or((item, "1"));
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let range = Some(parse_number(first)?..=parse_number(last)?).filter(|range| !range.is_empty())?;
            Some(range.step_by(parse_number(stride).filter(|&stride| stride > 0)? as usize))
        };
        let ranges = text.split(',').map(|item| {
            parse_range(item).ok_or_else(|| format!("{item:?} is not a rank, or a range such as 4-7 or 0-4095:64"))
        });
        let ranges = ranges.collect::<Result<Vec<_>, _>>()?;
        if ranges.iter().map(|range| range.size_hint().0).sum::<usize>() > Self::MAX_RANKS as usize {
            return Err(format!("the list exceeds the limit of {} ranks", Self::MAX_RANKS));
        }
        Ok(ranges.into_iter().flatten().collect())
    }
}

impl serde::Serialize for RankList {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> serde::Deserialize<'de> for RankList {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

impl RankList {
    /// In ascending order, as few as the list allows.
    pub fn to_ranges(&self) -> Vec<RankRange> {
        let mut ranges = Vec::new();
        let ranks = Vec::from_iter(self.iter());
        let mut rest = &ranks[..];
        while let [first, others @ ..] = rest {
            let stride = others.first().map_or(1, |second| second - first);
            let length = 1 + rest.array_windows().take_while(|[a, b]| b - a == stride).count();
            let length = if stride > 1 && length < 4 { 1 } else { length };
            ranges.push(RankRange { first: *first, last: rest[length - 1], stride });
            rest = &rest[length..];
        }
        ranges
    }
}

impl fmt::Display for RankList {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.to_ranges().iter().map(RankRange::to_string).collect::<Vec<_>>().join(","))
    }
}

/// One item of a [`RankList`].
pub struct RankRange {
    first: u32,
    last: u32,
    stride: u32,
}

impl fmt::Display for RankRange {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self { first, last, .. } if first == last => write!(formatter, "{first}"),
            Self { first, last, stride: 1 } => write!(formatter, "{first}-{last}"),
            Self { first, last, stride } => write!(formatter, "{first}-{last}:{stride}"),
        }
    }
}
