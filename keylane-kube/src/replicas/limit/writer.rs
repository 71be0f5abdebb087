//! The one task that writes a limit's Lease for this replica.
//!
//! Each round puts all open requests into one compare-and-swap. Nobody is admitted before that has
//! succeeded.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep_until};

use super::requests::{Message, Requests};
use super::shared::Shared;
use crate::replicas::Error;
use crate::replicas::metrics::{Gauge, LIMIT_HOLDERS, LIMIT_SIZE, LIMIT_WAITERS};
use crate::replicas::protocol::ledger::{Ledger, LedgerExtra};
use crate::replicas::protocol::limit::{Plan, Waiters, plan};
use crate::replicas::protocol::pacing::{Decision, Pacer, PacerInput, Reservation};
use crate::replicas::store::{Contents, SideLeases, Stored, room_in};

/// One version of the Lease, parsed. No Lease reads as an empty ledger.
#[derive(Default)]
struct Version {
    stored: Option<Arc<Stored>>,
    ledger: Ledger,
    extra: LedgerExtra,
}

impl Version {
    fn revision(&self) -> u64 {
        self.stored.as_ref().map_or(0, |stored| stored.revision)
    }
}

/// What follows a round.
enum Next {
    Round,
    /// A write has to wait until then, unless something changes.
    HoldBack(Instant),
    /// There is nothing to write, until something changes or then.
    Idle(Option<Instant>),
}

pub struct LeaseWriter {
    shared: Arc<Shared>,
    version: Version,
    requests: Requests,
    pacer: Pacer,
    side_leases: SideLeases<Reservation>,
    /// Numbers our writes, for their receipts.
    writes: u64,
    /// The revision that our last write was based on. While the Lease is still at that revision the
    /// write may be yet to land, and only another write can shut it out.
    last_base: Option<u64>,
    /// How long the next write waits for the waiters that were called, so that they share it.
    gather_until: Instant,
    gauges: [Gauge; 3],
}

impl LeaseWriter {
    /// Creates the Lease if there is none.
    pub(super) async fn open(shared: Arc<Shared>) -> Result<Self, Error> {
        let (store, id) = (&shared.store, &shared.id);
        let create = async || {
            while store.document().is_none() {
                store.swap_document(None, Contents::new(&Ledger::default())).await?;
            }
            Ok(())
        };
        store.timing.persist(create).await?;
        let gauge = |series| Gauge::new(series, &store.family.name);
        let mut writer = Self {
            version: Version::default(),
            requests: Requests::new(id.clone(), store.timing),
            pacer: Pacer::new(id.clone(), store.timing),
            side_leases: SideLeases::new(id.clone()),
            writes: 0,
            last_base: None,
            gather_until: Instant::now(),
            gauges: [LIMIT_SIZE, LIMIT_HOLDERS, LIMIT_WAITERS].map(gauge),
            shared,
        };
        writer.read()?;
        writer.report();
        Ok(writer)
    }

    /// Runs until every handle and ticket is gone, and what they asked for is done or has failed.
    pub async fn run(mut self, mut inbox: UnboundedReceiver<Message>) {
        let mut failures = 0u32;
        loop {
            let closed = inbox.is_closed();
            self.requests.limit = self.shared.limit.load(Relaxed);
            while let Ok(message) = inbox.try_recv() {
                self.requests.receive(message);
            }
            let next = match self.round().await {
                Ok(next) => next,
                Err(error) => {
                    tracing::warn!(%error, "could not update the limit");
                    self.requests.fail(&error);
                    self.requests.coalesce();
                    self.report();
                    if closed && !self.requests.has_young_edits() {
                        return;
                    }
                    self.pause_after(&error, failures, &mut inbox).await;
                    failures = failures.saturating_add(1);
                    continue;
                }
            };
            failures = 0;
            self.report();
            let (until, is_held_back) = match next {
                Next::Round => continue,
                Next::HoldBack(until) => (Some(until), true),
                Next::Idle(_) if self.requests.has_edits() => continue,
                Next::Idle(_) if closed => return,
                Next::Idle(until) => (until, false),
            };
            let store = &self.shared.store;
            tokio::select! {
                biased;
                message = inbox.recv(), if !closed => {
                    message.into_iter().for_each(|message| self.requests.receive(message));
                }
                () = store.document_changed() => {}
                () = store.side_lease_changed(), if is_held_back => {}
                () = sleep_until(until.unwrap_or_else(Instant::now)), if until.is_some() => {}
            }
        }
    }

    /// The pause after a lasting error grows long, so a new caller or a new version cuts it short.
    async fn pause_after(
        &mut self,
        error: &Error,
        failures: u32,
        inbox: &mut UnboundedReceiver<Message>,
    ) {
        let (store, is_lasting) = (&self.shared.store, !error.is_transient());
        store.failures().record_if_unreadable(error);
        let until = Instant::now() + store.timing.pause_after(error, failures);
        loop {
            let message = tokio::select! {
                biased;
                () = sleep_until(until) => return,
                () = store.document_changed(), if error.is_unreadable() => return,
                Some(message) = inbox.recv(), if is_lasting => message,
            };
            let has_caller =
                matches!(message, Message::Ask { .. } | Message::Edit { reply: Some(_), .. });
            self.requests.receive(message);
            if has_caller {
                return;
            }
        }
    }

    /// Makes at most one write.
    async fn round(&mut self) -> Result<Next, Error> {
        self.requests.drop_cancelled();
        self.read()?;
        self.requests.spare_inherited(&self.shared.holders.lock());
        let (now, limit) = (Instant::now(), self.shared.limit.load(Relaxed));
        let Version { stored, ledger, .. } = &self.version;
        let free = limit.saturating_sub(ledger.slots.len());
        self.pacer.observe(ledger, free, now);
        let pass_over_at = self.pacer.pass_over_at(ledger);
        let wants = self.requests.wants(limit, pass_over_at.is_some_and(|at| at <= now));
        let plan = plan(ledger, room_in(stored.as_deref()), &wants);
        let round_trip = self.shared.store.round_trip();
        for name in &plan.due {
            if self.requests.wait_queue.call(name, now) {
                self.gather_until = now + round_trip / 2;
            }
        }

        let is_in_doubt = self.last_base == Some(self.version.revision());
        if plan.ledger == *ledger && !is_in_doubt {
            self.complete(&plan);
            let max_wait = self.shared.store.timing.renew_every();
            let skip_at = self.requests.wait_queue.skip_absent(&plan.due, max_wait, now);
            return Ok(Next::Idle(
                pass_over_at.filter(|at| *at > now).into_iter().chain(skip_at).min(),
            ));
        }
        let is_gathering = now < self.gather_until && !plan.due.is_empty();
        let decision = if is_gathering {
            Decision::WaitUntil(self.gather_until)
        } else {
            self.next_decision(free, now)
        };
        match decision {
            Decision::Write { served } => {
                if self.write(&plan, served).await? {
                    // Before the callers go on, so that they find their slots in `holders`.
                    self.shared.publish(&plan.ledger);
                    self.complete(&plan);
                } else {
                    self.pacer.lost_race(round_trip, fastrand::f64(), Instant::now());
                }
            }
            Decision::Ask => {
                let round_trip_millis = round_trip.as_millis() as u32;
                self.side_leases.post(&self.shared.store, &Reservation { round_trip_millis }).await;
            }
            Decision::WaitUntil(until) => {
                self.shared.waiting.store(self.requests.wait_queue.len(), Relaxed);
                // A ticket promises a place in the wait queue, so a refusal waits for the write
                // that puts this replica there.
                let is_queued = |ledger: &Ledger| ledger.wait_queue.contains(&self.shared.id);
                if is_queued(&self.version.ledger) || !is_queued(&plan.ledger) {
                    self.requests.refuse(&plan, &self.version.ledger);
                }
                return Ok(Next::HoldBack(until));
            }
        }
        Ok(Next::Round)
    }

    /// Records the newest version that is known.
    fn read(&mut self) -> Result<(), Error> {
        let stored = self.shared.store.document();
        if stored.as_ref().map_or(0, |stored| stored.revision) == self.version.revision() {
            return Ok(());
        }
        let ledger = stored.as_ref().map(|stored| stored.data()).transpose()?.unwrap_or_default();
        let extra: LedgerExtra = stored.as_ref().map(|stored| stored.extra()).unwrap_or_default();
        // The slots of a Lease that was deleted were not released, and have to be adopted again.
        if stored.as_deref().map(Stored::uid) == self.version.stored.as_deref().map(Stored::uid) {
            self.shared.record_releases_by_others(&ledger);
        }
        self.shared.publish(&ledger);
        if let Some(receipt) = extra.receipt_of(&self.shared.id) {
            self.requests.record_receipt(receipt);
        }
        self.version = Version { stored, ledger, extra };
        Ok(())
    }

    fn next_decision(&mut self, free: usize, now: Instant) -> Decision {
        let (store, version) = (&self.shared.store, &self.version);
        let can_ask = self.side_leases.can_post();
        let input = PacerInput {
            ledger: &version.ledger,
            seen: version.stored.as_ref().map_or(now, |stored| stored.seen),
            free,
            // A greater one was copied from another cluster.
            served: Some(version.extra.last_served)
                .filter(|it| *it < version.revision())
                .unwrap_or(0),
            requests: &self.side_leases.read(store),
            can_ask,
            round_trip: store.round_trip(),
        };
        self.pacer.next(&input, now)
    }

    /// False if another replica wrote first.
    async fn write(&mut self, plan: &Plan, served: u64) -> Result<bool, Error> {
        let mut extra = self.version.extra.clone();
        extra.last_served = served;
        self.writes += 1;
        if self.requests.record_write(plan, self.writes) {
            extra.add_receipt(&self.shared.id, self.writes);
        }
        extra.kinds.extend(self.shared.kind.get().cloned());
        if plan.ledger.slots.is_empty() {
            extra.kinds.clear();
        }
        self.last_base = Some(self.version.revision());
        let contents = Contents::new(&plan.ledger).extra(&extra);
        self.shared.store.swap_document(self.version.stored.as_deref(), contents).await
    }

    fn complete(&mut self, plan: &Plan) {
        self.pacer.finished();
        for name in plan.ledger.slots.keys() {
            self.requests.wait_queue.remove(name);
        }
        self.shared.waiting.store(self.requests.wait_queue.len(), Relaxed);
        self.requests.complete(plan, &self.shared.store.family.lease_name());
    }

    fn report(&mut self) {
        let waiting = self.requests.wait_queue.len();
        self.shared.waiting.store(waiting, Relaxed);
        let values = [self.shared.limit.load(Relaxed), self.version.ledger.slots.len(), waiting];
        self.gauges.iter_mut().zip(values).for_each(|(gauge, value)| gauge.set(value));
    }
}
