//! What the queue knows about one key.
//!
//! Every key has a small [`Entry`]. Its [`Activity`] says what the key is doing now, and its [`Location`] where
//! the request for its next run waits. The two are independent, since a key can be added while it runs.

use std::num::NonZeroU32;
use std::time::Duration;

pub(crate) use super::ring::Id;
use super::ring::Ring;
use super::slab::SlabId;
use crate::Priority;
use crate::queue::outcome::Outcome;
use crate::time::Tick;

/// Names an entry for as long as it has an [`Extra`]. Unlike an [`Id`], it stays the same when the entry moves.
pub(crate) type Handle = u32;
pub(crate) type RunId = SlabId;
pub(crate) type WaitId = u32;
pub(crate) type PromotionId = u32;
pub(crate) type DependentId = NonZeroU32;

/// A *label* is a group or a tenant.
pub(crate) type LabelId = u32;
pub(crate) type GroupId = LabelId;
pub(crate) type TenantId = LabelId;
/// The group or the tenant of a key that has none.
pub(crate) const NO_LABEL: LabelId = 0;

/// A sequence number: the order in which keys came due. No two keys have the same.
pub(crate) type Seq = u64;
pub(crate) const NO_SEQ: Seq = 0;

pub(super) type Entries<K> = Ring<Entry<K>>;

/// What a key is doing now.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Activity {
    /// Neither running nor parked.
    Resting,
    /// The end of a future will ask for its next run.
    Parked,
    Running,
}

/// Where the request for a key's next run is kept. A running or parked key can have one too.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Location {
    /// No run has been asked for.
    Nowhere,
    Timer,
    /// Due, but in no wait queue: the key still runs, or came due after the queue shut down.
    Held,
    /// In the linked list of a wait queue, where a key goes that is newer than all the others.
    Listed,
    /// In the sorted map of a wait queue, where a key goes that keeps an older position.
    Sorted,
}

impl Location {
    pub(crate) const QUEUED: [Self; 2] = [Self::Listed, Self::Sorted];

    #[inline]
    pub(crate) fn is_due(self) -> bool {
        !matches!(self, Self::Nowhere | Self::Timer)
    }
}

/// 24 bytes beside the key. Whatever most keys do not need is in [`Extra`].
pub(crate) struct Entry<K> {
    pub(crate) key: K,
    /// Taken on coming due. A key on a timer has one only if it is advancing.
    pub(crate) seq: Seq,
    pub(crate) hash: u32,
    /// By location: a listed key's predecessor, a sorted key's wait queue, or the position of a timer.
    pub(super) first_link: u32,
    /// A listed key's successor, or the run of a running key, which is never listed.
    pub(super) second_link: u32,
    /// Of the next run. Meaningless while the location is `Nowhere`.
    pub(crate) priority: Priority,
    pub(super) location: Location,
    pub(super) activity: Activity,
    /// The lowest bit says whether it has an extra. The rest hold the last outcome plus one.
    flags: u8,
}

impl<K> Entry<K> {
    #[inline]
    pub(crate) fn new(key: K, hash: u32) -> Self {
        Self {
            key,
            seq: NO_SEQ,
            hash,
            first_link: 0,
            second_link: 0,
            priority: Priority::Normal,
            location: Location::Nowhere,
            activity: Activity::Resting,
            flags: 0,
        }
    }

    #[inline]
    pub(crate) fn location(&self) -> Location {
        self.location
    }

    #[inline]
    pub(crate) fn activity(&self) -> Activity {
        self.activity
    }

    #[inline]
    pub(crate) fn has_extra(&self) -> bool {
        self.flags & 1 != 0
    }

    #[inline]
    pub(super) fn set_has_extra(&mut self, has_extra: bool) {
        self.flags = self.flags & !1 | u8::from(has_extra);
    }

    pub(crate) fn last_outcome(&self) -> Option<Outcome> {
        Some(Outcome::ALL[usize::from(self.flags >> 1).checked_sub(1)?])
    }

    #[inline]
    pub(crate) fn set_last_outcome(&mut self, outcome: Option<Outcome>) {
        self.flags = self.flags & 1 | outcome.map_or(0, |outcome| (outcome as u8 + 1) << 1);
    }

    #[inline]
    pub(crate) fn run(&self) -> Option<RunId> {
        RunId::new(self.second_link).filter(|_| self.activity == Activity::Running)
    }
}

/// The times of an entry, in a queue that keeps them.
#[derive(Clone, Copy, Default)]
pub(crate) struct Stamps {
    /// When the key came due, or was delayed by anything but the end of a run.
    pub(crate) since: Tick,
    pub(crate) last_run_ended: Tick,
}

/// The group and the tenant of an entry, in a queue that has either.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct LabelIds {
    pub(crate) group: GroupId,
    pub(crate) tenant: TenantId,
}

/// The state that only some keys have. The others read as [`Extra::NONE`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Extra {
    pub(crate) failures: Failures,
    /// How many runs in a row have kept the key's sequence number.
    pub(crate) advances: u32,
    /// While adds are being debounced, the latest that they may push the timer to.
    pub(crate) debounce_limit: Option<Tick>,
    /// The future that the key is parked for.
    pub(crate) wait: Option<WaitId>,
    /// A rise of its priority at a later time.
    pub(crate) promotion: Option<PromotionId>,
    /// Its reason, its slot, its dependencies, and whoever awaits its next run.
    pub(crate) attachments: Option<NonZeroU32>,
}

impl Extra {
    pub(crate) const NONE: Self = Self {
        failures: Failures::NONE,
        advances: 0,
        debounce_limit: None,
        wait: None,
        promotion: None,
        attachments: None,
    };
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Failures {
    pub(crate) count: u32,
    /// The failures that lengthen the backoff: those of runs that had waited it out.
    pub(crate) backoff_steps: u16,
    pub(crate) was_overloaded: bool,
    pub(crate) backoff_ends: Tick,
    /// Set by `retry_after`: nothing runs the key sooner.
    pub(crate) not_before: Tick,
    pub(crate) spacing: Spacing,
}

/// The widest that the runs of a failing key are spaced while adds keep asking for them.
pub(crate) const LONGEST_SPACING: Duration = Duration::from_secs(10);

/// An add cuts a backoff short, so a stream of adds could make a key that fails or gives up run without
/// pause. This keeps such runs further and further apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Spacing {
    /// No add runs the key sooner, unless its caller awaits the run.
    pub(crate) until: Tick,
    /// How many runs in a row an add has brought forward, and that have failed or given up.
    pub(crate) streak: u8,
    /// An add has asked for the next run sooner than it would have come.
    pub(crate) is_hurried: bool,
}

impl Spacing {
    pub(crate) const NONE: Self = Self { until: Tick::START, streak: 0, is_hurried: false };
}

impl Failures {
    pub(crate) const NONE: Self = Self {
        count: 0,
        backoff_steps: 0,
        was_overloaded: false,
        backoff_ends: Tick::START,
        not_before: Tick::START,
        spacing: Spacing::NONE,
    };

    /// Whether `count` may be lower than the key's real run of failures, because a superseding add or a give-up
    /// has reset it.
    pub(crate) fn is_reset(&self) -> bool {
        self.count < u32::from(self.spacing.streak).max(1)
    }
}
