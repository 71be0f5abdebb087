//! What the rules keep about runs and keys, beside the store's entries.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::discards::EndedLink;
use super::tombstones::TombstoneId;
use crate::Priority;
use crate::collections::wait_list::WaiterId;
use crate::context::{Dependent, Epoch, RunLink};
use crate::queue::reply::Reply;
use crate::queue::store::{
    DependentId, GroupId, Handle, LabelIds, PromotionId, Seq, TenantId, WaitId,
};
use crate::time::Tick;

#[derive(Clone, Copy)]
pub(super) struct Run {
    pub(super) priority: Priority,
    /// The sequence number that the key had, which `advance` takes again.
    pub(super) seq: Seq,
    /// The group that the run counts against, wherever the key goes meanwhile.
    pub(super) group: GroupId,
    /// The tenant that it is charged to, and at which priority.
    pub(super) tenant: TenantId,
    pub(super) level: Priority,
    /// The earliest time asked for during the run by a request that does not respect backoff.
    pub(super) forced_due: Tick,
    pub(super) began_in_backoff: bool,
    /// The next run has been asked for by resyncs, and by nothing else.
    pub(super) is_resynced: bool,
    /// It has a record in `State::links`.
    pub(super) is_linked: bool,
    pub(super) is_suspended: bool,
    pub(super) removed: bool,
    pub(super) is_superseded: bool,
    pub(super) owed_to_drain: bool,
    /// It has a reply in `State::replies_of_runs`.
    pub(super) is_awaited: bool,
    /// The run sees every change that was notified up to this.
    pub(super) epoch: Epoch,
    /// Both are set only if runs are timed.
    pub(super) began: Tick,
    /// The start time, plus the time spent suspended.
    pub(super) work_began: Tick,
}

impl Run {
    #[inline(always)]
    pub(super) fn new(
        priority: Priority,
        seq: Seq,
        labels: LabelIds,
        began_in_backoff: bool,
    ) -> Self {
        Self {
            priority,
            seq,
            group: labels.group,
            tenant: labels.tenant,
            level: priority,
            forced_due: Tick::NEVER,
            began_in_backoff,
            is_resynced: false,
            is_linked: false,
            is_suspended: false,
            removed: false,
            is_superseded: false,
            owed_to_drain: false,
            is_awaited: false,
            epoch: Epoch::current(),
            began: Tick::START,
            work_began: Tick::START,
        }
    }
}

/// A run that has met another primitive.
pub(super) struct Linked {
    pub(super) link: RunLink,
    pub(super) worker: Worker,
    /// It is not at work, and waits for a slot that only another key's run can free.
    pub(super) awaits_slot: bool,
    /// It is a tenant's, and is suspended at a throttle or an adaptive limit.
    pub(super) is_at_budget: bool,
    /// It has done anything but wait, so `close` lets it finish.
    pub(super) has_worked: bool,
    /// It has come back from a suspension before.
    pub(super) has_resumed: bool,
    /// It has kept its worker while it awaited a slot, for which no tenant is charged.
    pub(super) was_exempt: bool,
    /// If its wait has timed out, how many of its waits had ended by then.
    pub(super) timed_out_after: Option<u32>,
    /// Its place in `State::dormant`.
    pub(super) dormant: Option<WaiterId>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Worker {
    AtWork,
    Blocked,
    /// `woken` is its place among its tenant's runs that want a worker again.
    Suspended {
        since: Tick,
        woken: Option<WaiterId>,
    },
}

/// A `wait_for`, from the run that returned it until the key has neither its future nor a place in a
/// limit's wait queue.
pub(super) struct Wait {
    pub(super) key: Handle,
    pub(super) priority: Priority,
    /// Dropping it cancels the future, or drops its output. `None` after the next run or a shutdown.
    pub(super) future: Option<Box<dyn Send>>,
    /// Those of the runs in which the key last asked for each of its places. The last is that of its future.
    pub(super) links: Vec<EndedLink>,
    /// When the key began to wait. The next wait takes it over, unless this one is fulfilled.
    pub(super) since: Tick,
    pub(super) has_ended: bool,
    /// The future has ended, and a limit has not been told to take its slot back.
    pub(super) is_fulfilled: bool,
    pub(super) offer: Offer,
    /// When the key first found its group full.
    pub(super) blocked_since: Option<Tick>,
    /// How long the key may keep a slot while its group is full. Without this, a group that is always
    /// busy would make its keys lose every slot. It is twice the longest that the key has been held up.
    pub(super) grace: Duration,
    /// A key earns its grace by losing a slot, and has it once.
    pub(super) has_grace: bool,
}

/// Whether a limit may be keeping a slot for the key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Offer {
    /// The future is pending, or the key has no place. There is nothing to tell.
    Untracked,
    /// The key has no place and has yet to run. Its future's output may be a guard that blocked runs wait for.
    Output,
    /// The key runs, or the limit knows that it cannot.
    Settled,
    /// The key is due and this group has room. It is in `State::offers`.
    Open(GroupId),
    /// This group is full, and has the key in `State::grace_periods` until then.
    InGrace(GroupId, Tick),
    /// The limit has been told that this group is full. The key is in `State::blocked_offers`.
    Blocked(GroupId),
    /// The limit has been told of a pause. The key is in `State::paused_offers`.
    Paused,
}

/// Kept only while it has a reason, a reply, a slot or a dependent.
pub(super) struct Attachments {
    pub(super) key: Handle,
    pub(super) reason: Option<String>,
    pub(super) reply: Option<Reply>,
    /// Alive while the key holds a slot of a limit.
    pub(super) hold: Option<Weak<()>>,
    pub(super) dependent: Option<DependentId>,
}

impl Attachments {
    pub(super) fn is_empty(&self) -> bool {
        self.reason.is_none()
            && self.reply.is_none()
            && self.hold.is_none()
            && self.dependent.is_none()
    }
}

#[derive(Clone, Copy)]
pub(super) struct Promotion {
    pub(super) key: Handle,
    pub(super) at: Tick,
    pub(super) to: Priority,
}

/// Something to do at a time, for a key that may be queued and so can have no timer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Reminder {
    Promote(PromotionId),
    EndGrace(WaitId),
}

pub(super) struct DependentKey {
    pub(super) dependent: Arc<Dependent>,
    pub(super) home: Home,
}

/// Where the key of a dependent is stored.
#[derive(Clone, Copy)]
pub(super) enum Home {
    Entry(Handle),
    Tombstone(TombstoneId),
}
