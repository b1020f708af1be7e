//! Estimates the dominant calling context of a block, so that its streams need not be split by whole stacks.

use stridescope_symbols::SiteId;

/// The lead that a context needs, as a fraction of all votes. It proves that the context has a majority.
const MIN_LEAD_FRACTION: f32 = 0.5;

/// A weighted Boyer-Moore vote on call paths, which are innermost first.
#[derive(Default)]
pub struct ContextVote {
    candidate: Box<[SiteId]>,
    lead: f32,
    total_weight: f32,
}

impl ContextVote {
    pub fn add_vote(&mut self, calls: &[SiteId], weight: f32) {
        self.total_weight += weight;
        if *self.candidate == *calls {
            self.lead += weight;
        } else if weight > self.lead {
            self.candidate = calls.into();
            self.lead = weight - self.lead;
        } else {
            self.lead -= weight;
        }
    }

    pub fn get_dominant_calls(&self) -> Option<&[SiteId]> {
        (self.lead > 0.0 && self.lead >= MIN_LEAD_FRACTION * self.total_weight).then_some(&self.candidate)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find_dominant_call(votes: &[(u32, f32)]) -> Option<u32> {
        let mut vote = ContextVote::default();
        votes.iter().for_each(|&(call, weight)| vote.add_vote(&[SiteId(call)], weight));
        vote.get_dominant_calls().map(|calls| calls[0].0)
    }

    #[test]
    fn the_context_with_most_of_the_weight_dominates() {
        assert_eq!(find_dominant_call(&[(1, 1.0), (2, 20.0), (1, 1.0), (3, 1.0)]), Some(2));
    }

    #[test]
    fn no_context_dominates_an_even_split() {
        assert_eq!(find_dominant_call(&[(1, 5.0), (2, 5.0), (3, 5.0)]), None);
        assert_eq!(find_dominant_call(&[]), None);
    }
}
