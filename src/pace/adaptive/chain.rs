//! Which call takes the place of which.
//!
//! That tells the three causes of an overload apart. A backend at its capacity never refuses the call that takes
//! the place of one that it has just served, and a quota does. Both refuse the call that takes the place of a
//! refused one, and a background seldom does.

use std::time::Duration;

use crate::time::Tick;

/// A call takes another's place at once if it begins within this time of that one's end.
const AT_ONCE: Duration = Duration::from_millis(2);

/// What came before a call in its place.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Chain {
    /// The overloads in a row.
    pub(super) overloads: u8,
    /// A success came before them, and the place has not been empty since.
    pub(super) follows_success: bool,
    /// The call began at once after the last of them.
    pub(super) is_prompt: bool,
}

/// The chain that the next call goes on with. Of several, it keeps the longest.
#[derive(Debug, Default)]
pub(super) struct Vacancy {
    chain: Chain,
    since: Tick,
}

impl Vacancy {
    #[inline]
    pub(super) fn take(&mut self, now: Tick) -> Chain {
        let (chain, is_fresh) = (std::mem::take(&mut self.chain), now.since(self.since) <= AT_ONCE);
        if is_fresh { chain } else { Chain { overloads: chain.overloads, ..Chain::default() } }
    }

    #[inline]
    pub(super) fn note_success(&mut self, now: Tick) {
        self.offer(Chain { follows_success: true, ..Chain::default() }, now);
    }

    /// Returns the chain with this overload in it.
    pub(super) fn note_overload(&mut self, chain: Chain, now: Tick) -> Chain {
        let chain =
            Chain { overloads: chain.overloads.saturating_add(1), is_prompt: true, ..chain };
        self.offer(chain, now);
        chain
    }

    /// For a run that says nothing about the backend. If it has not `kept_place`, another call may have taken that.
    #[inline]
    pub(super) fn pass_on(&mut self, chain: Chain, kept_place: bool, now: Tick) {
        let follows_success = chain.follows_success && kept_place;
        if chain.overloads > 0 || follows_success {
            self.offer(Chain { follows_success, is_prompt: false, ..chain }, now);
        }
    }

    #[inline]
    fn offer(&mut self, chain: Chain, now: Tick) {
        if chain.overloads >= self.chain.overloads {
            *self = Self { chain, since: now };
        }
    }
}
