//! Whether overloads come independently of each other.
//!
//! A client with a small share of a quota cannot stop its overloads by slowing down, just as under a background.
//! But a quota is still empty right after a refusal, so it refuses the next call more often than others. This is a
//! sequential probability ratio test between the two.

use super::chain::Chain;

/// A quota refuses at least this share of the prompt calls that it would otherwise accept. That is the second
/// number if the test is *sharp*: so few calls fit into a refusal that ten clients' quota gains little meanwhile.
const DEPENDENCE: [f64; 2] = [0.2, 0.5];
const MOST_CALLS_IN_A_SHARP_REFUSAL: f64 = 0.11;
/// The bounds of the odds, so that it soon follows a change.
const ODDS: [f64; 2] = [-1.0, 6.0];
/// The odds from which independence is likely, and from which a sharp test proves it.
const LIKELY: f64 = 0.6;
const PROVEN: f64 = 3.0;
/// Under a quota, a few overloads that the next call survives add up over time. So the odds fade with each spaced
/// call, unless the share is so high that a quota would be slowing everybody down.
const FADING: f64 = 0.993;
const HIGH_SHARE: f64 = 0.12;
/// The weight of the last call in the share.
const SMOOTHING: f64 = 1.0 / 64.0;

#[derive(Debug, Default)]
pub(super) struct Independence {
    /// The share that is overloaded, of the calls that do not follow an overload.
    share: f64,
    /// The logarithm of the odds that prompt calls have that share too.
    odds: f64,
    is_sharp: bool,
}

impl Independence {
    pub(super) fn share(&self) -> f64 {
        self.share
    }

    pub(super) fn is_refuted(&self) -> bool {
        self.odds < 0.0
    }

    pub(super) fn is_likely(&self) -> bool {
        self.odds > LIKELY
    }

    pub(super) fn is_very_likely(&self) -> bool {
        self.odds >= PROVEN
    }

    pub(super) fn is_proven(&self) -> bool {
        self.is_sharp && self.is_very_likely()
    }

    /// The most that a background may be by this test alone, as a share of the calls.
    pub(super) fn most_background(&self) -> f64 {
        if self.is_sharp && self.is_likely() { 2.0 * self.share } else { 0.0 }
    }

    /// The client would have made so many `calls` in the time of this overload.
    pub(super) fn note_overload(&mut self, chain: Chain, calls: f64) {
        self.is_sharp = calls <= MOST_CALLS_IN_A_SHARP_REFUSAL;
        self.weigh(chain, true);
    }

    #[inline]
    pub(super) fn note_accepted(&mut self, chain: Chain, suspects_quota: bool) {
        self.weigh(chain, false);
        if suspects_quota && self.share < HIGH_SHARE {
            self.odds *= FADING;
        }
    }

    #[inline]
    fn weigh(&mut self, chain: Chain, is_overload: bool) {
        if chain.overloads == 0 {
            self.share += SMOOTHING * (f64::from(is_overload) - self.share);
        } else if chain.is_prompt {
            // Where most calls are overloaded, the backend is short of something.
            let (share, dependence) = (self.share.min(0.5), DEPENDENCE[usize::from(self.is_sharp)]);
            let ratio = match is_overload {
                true => share / (share + dependence * (1.0 - share)),
                false => 1.0 / (1.0 - dependence),
            };
            self.odds = (self.odds + ratio.ln()).clamp(ODDS[0], ODDS[1]);
        }
    }
}
