//! What the queue knows about one key.

use super::groups::GroupId;
use super::{RunId, WaitId};
use crate::queue::{KeyState, Priority};
use crate::time::Tick;

/// Names an entry in [`Keys`](super::keys::Keys). It can change when another key leaves.
pub(super) type Id = u32;
pub(super) const NO_ID: Id = Id::MAX;

/// The order in which keys came due. No two keys hold the same place.
pub(super) type Place = u64;
pub(super) const NO_PLACE: Place = 0;

/// What a key is doing now.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Activity {
    Resting,
    /// The end of a future will ask for its next run.
    Parked,
    Running,
}

/// Where the request for a key's next run is kept. A running or parked key can have one too.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Spot {
    /// No run has been asked for.
    Nowhere,
    Timer,
    /// Due, but in no line: the key still runs, or came due after the queue shut down.
    Held,
    /// In line, in the list of keys that arrived in the order of their places.
    Listed,
    /// In line, among the keys that arrived with an older place.
    Sorted,
    /// In line, in its group.
    Grouped,
}

impl Spot {
    pub(super) const IN_LINE: [Self; 3] = [Self::Listed, Self::Sorted, Self::Grouped];

    #[inline]
    pub(super) fn is_due(self) -> bool {
        !matches!(self, Self::Nowhere | Self::Timer)
    }
}

/// 24 bytes beside the key. Whatever most keys do not need is in [`Extra`].
pub(super) struct Entry<K> {
    pub(super) key: K,
    /// Taken on coming due. A key on a timer has one only if it is advancing.
    pub(super) place: Place,
    pub(super) hash: u32,
    /// A listed key is neither on a timer nor running, so its links double as those two numbers.
    links: [u32; 2],
    /// Of the next run. Meaningless while the spot is `Nowhere`.
    pub(super) priority: Priority,
    pub(super) spot: Spot,
    pub(super) activity: Activity,
    pub(super) has_extra: bool,
}

impl<K> Entry<K> {
    #[inline]
    pub(super) fn new(key: K, hash: u32) -> Self {
        Self {
            key,
            place: NO_PLACE,
            hash,
            links: [NO_ID; 2],
            priority: Priority::Normal,
            spot: Spot::Nowhere,
            activity: Activity::Resting,
            has_extra: false,
        }
    }

    pub(super) fn state(&self) -> KeyState {
        match self.activity {
            Activity::Running => KeyState::Running,
            _ if self.spot.is_due() => KeyState::Ready,
            Activity::Parked => KeyState::Waiting,
            Activity::Resting => KeyState::Delayed,
        }
    }

    /// The keys before and after a listed key.
    #[inline]
    pub(super) fn neighbours(&self) -> [Id; 2] {
        self.links
    }

    #[inline]
    pub(super) fn set_previous(&mut self, id: Id) {
        self.links[0] = id;
    }

    #[inline]
    pub(super) fn set_next(&mut self, id: Id) {
        self.links[1] = id;
    }

    #[inline]
    pub(super) fn timer_position(&self) -> usize {
        self.links[0] as usize
    }

    #[inline]
    pub(super) fn set_timer_position(&mut self, position: usize) {
        // There are no more timers than keys, and those are counted by an `Id`.
        self.links[0] = position as u32;
    }

    #[inline]
    pub(super) fn run(&self) -> Option<RunId> {
        RunId::new(self.links[1]).filter(|_| self.activity == Activity::Running)
    }

    #[inline]
    pub(super) fn set_run(&mut self, run: RunId) {
        self.links[1] = run.get();
    }
}

/// The state that only some keys have. The others read as [`Extra::NONE`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Extra {
    pub(super) failures: Failures,
    /// How many runs in a row have kept the key's place.
    pub(super) advances: u32,
    /// While adds are being debounced, the latest that they may push the timer to.
    pub(super) debounce_limit: Option<Tick>,
    pub(super) group: Option<GroupId>,
    pub(super) wait: Option<WaitId>,
}

impl Extra {
    pub(super) const NONE: Self = Self {
        failures: Failures::NONE,
        advances: 0,
        debounce_limit: None,
        group: None,
        wait: None,
    };
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Failures {
    pub(super) count: u32,
    /// The failures that lengthen the backoff: those of runs that had waited it out.
    pub(super) backoff_steps: u32,
    pub(super) backoff_ends: Tick,
    /// Set by `retry_after`: nothing runs the key sooner.
    pub(super) not_before: Tick,
}

impl Failures {
    pub(super) const NONE: Self =
        Self { count: 0, backoff_steps: 0, backoff_ends: Tick::START, not_before: Tick::START };
}
