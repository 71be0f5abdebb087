//! One waiter, and the request that it comes from.

use std::task::Waker;

use super::caps::Needs;
use super::class_queue::ClassId;
use super::classes::Attributes;
use crate::Priority;
use crate::collections::wait_list::{WaitList, WaiterId, Wakeups};
use crate::context::{Cohort, RunLink, Status, Subscription};
use crate::limit::provisioning::demand::Demand;
use crate::pace::rank::{Rank, Standing};

/// A call that asks for a slot.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub(crate) demand: &'a Demand,
    /// The run that makes the call.
    pub(crate) run: Option<&'a RunLink>,
    /// The hash of the key, or `None` for a permit.
    pub(crate) key_hash: Option<u64>,
    /// Whether the caller waits if it is refused.
    pub(crate) waits: bool,
}

/// What a caller holds of a waiter.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Handle {
    /// A ticket or a permit's future, with the position of its waker once it has been polled.
    Pending(Option<WaiterId>),
    Turn,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Queued(ClassId),
    /// It keeps its rank, but is in no class until its key can run again.
    Dormant,
    /// Its demand is set aside, and counts as in use.
    Offered,
}

/// A waiter's link to its key's queue.
pub(super) struct Link {
    pub(super) subscription: Subscription,
    /// What the link last said, or `Running` if the key has asked since then.
    pub(super) status: Status,
    /// Whether the key was parked under an earlier link of this waiter.
    pub(super) parked_before: bool,
}

impl Link {
    pub(super) fn run(&self) -> &RunLink {
        self.subscription.link()
    }

    pub(super) fn cohort(&self) -> Cohort {
        self.run().origin().cohort
    }

    /// Whether the waiter outlasts its last handle.
    pub(super) fn keeps_waiter(&self) -> bool {
        (self.parked_before || self.run().has_parked()) && self.run().status() != Status::Gone
    }
}

/// What a waiter's rank comes from.
#[derive(Clone, Copy)]
pub(super) struct Precedence {
    /// That of its runs, or the default outside one.
    of_runs: Standing,
    own_priority: Option<Priority>,
}

impl Precedence {
    pub(super) fn new(request: &Request<'_>) -> Self {
        let mut of_runs = request.run.map(RunLink::standing).unwrap_or_default();
        // The keys of an initial list run at `Low`, and newcomers must not overtake them here.
        of_runs.priority = of_runs.priority.max(Priority::Normal);
        Self { of_runs, own_priority: request.demand.priority }
    }

    pub(super) fn with_demand(self, demand: &Demand) -> Self {
        Self { own_priority: demand.priority, ..self }
    }

    /// A later run can raise the priority, unless it has its own only from the end of a wait.
    pub(super) fn with_run(self, run: &RunLink) -> Self {
        let standing = run.standing();
        let raised = if run.origin().is_woken_by_wait { Priority::Low } else { standing.priority };
        let priority = self.of_runs.priority.max(raised);
        // A tenant's backlog differs from run to run, which must not cost the waiter its rank.
        let since = if standing.tenant == self.of_runs.tenant { self.of_runs } else { standing };
        Self { of_runs: Standing { priority, backlog: since.backlog, ..standing }, ..self }
    }

    pub(super) fn standing(self) -> Standing {
        Standing { priority: self.own_priority.unwrap_or(self.of_runs.priority), ..self.of_runs }
    }
}

pub(super) struct Waiter {
    pub(super) needs: Needs,
    pub(super) precedence: Precedence,
    /// Never an overdue one. While the waiter is waiting, its class knows whether it is overdue.
    pub(super) rank: Rank,
    pub(super) was_overdue: bool,
    pub(super) stage: Stage,
    /// `None` for a permit.
    pub(super) key_hash: Option<u64>,
    /// Its live handles.
    pub(super) pending: u32,
    pub(super) turns: u32,
    pub(super) wakers: WaitList<Waker>,
    pub(super) link: Option<Link>,
    /// The cohort in which its key is about to park. It is in that cohort's class already, which
    /// saves a move. No block may stop a running key, so it has none while any cohort is blocked.
    pub(super) expected_cohort: Option<Cohort>,
}

impl Waiter {
    pub(super) fn status(&self) -> Status {
        self.link.as_ref().map_or(Status::Running, |link| link.status)
    }

    pub(super) fn attributes(&self) -> Attributes {
        let Standing { priority, tenant, .. } = self.precedence.standing();
        Attributes { priority, tenant, cohort: self.cohort() }
    }

    /// The cohort of its class.
    pub(super) fn cohort(&self) -> Option<Cohort> {
        let parked = self.link.as_ref().filter(|link| link.status.has_run_ended());
        parked.map(Link::cohort).or(self.expected_cohort)
    }

    pub(super) fn is_linked_to(&self, run: &RunLink) -> bool {
        self.link.as_ref().is_some_and(|link| link.run().is(run))
    }

    pub(super) fn wake(&mut self, wakeups: &mut Wakeups) {
        while let Some(waker) = self.wakers.pop_front() {
            wakeups.push(waker);
        }
    }

    /// Its key is parked for a future that an offer would not wake.
    pub(super) fn cannot_be_woken(&self) -> bool {
        self.status() == Status::Parked && self.pending == 0
    }
}
