//! What this replica's callers have asked of a limit, and not yet been told.

use std::collections::BTreeSet;

use tokio::sync::oneshot;
use tokio::time::Instant;

use super::holders::{Holders, Holding};
use super::wait_queue::WaitQueue;
use crate::replicas::Error;
use crate::replicas::protocol::ledger::{Change, Ledger, NoRoom, Stamp};
use crate::replicas::protocol::limit::{Admission, Ask, Edit, Plan, Wants};
use crate::replicas::timing::Timing;

pub type Reply = oneshot::Sender<Result<bool, Error>>;

pub enum Message {
    /// Is told whether the name has a slot. With a ticket, it joins the wait queue.
    Ask {
        name: String,
        is_start: bool,
        ticket: Option<(u64, oneshot::Sender<()>)>,
        reply: Reply,
    },
    /// Is told whether the changes did anything.
    Edit {
        changes: Vec<(String, Change)>,
        reply: Option<Reply>,
    },
    DropTicket {
        name: String,
        ticket: u64,
    },
    LeaveQueue {
        name: String,
    },
    LimitChanged,
}

struct OpenAsk {
    ask: Ask,
    reply: Reply,
    give_up: Instant,
    /// If the ledger shows our stamp, this ask made the slot, and nobody knows of it yet.
    made_slot: bool,
}

struct OpenEdit {
    edit: Edit,
    reply: Option<Reply>,
    give_up: Instant,
    /// The writes of unknown fate in which this release freed its slot.
    freed_in: Vec<u64>,
    /// One of those has turned out to be stored.
    freed: bool,
}

pub struct Requests {
    replica: String,
    timing: Timing,
    serial: u64,
    /// The size that new stamps are made for.
    pub limit: usize,
    pub wait_queue: WaitQueue,
    asks: Vec<OpenAsk>,
    edits: Vec<OpenEdit>,
}

impl Requests {
    pub fn new(replica: String, timing: Timing) -> Self {
        let (wait_queue, asks, edits) = Default::default();
        Self { replica, timing, serial: 0, limit: 0, wait_queue, asks, edits }
    }

    pub fn receive(&mut self, message: Message) {
        match message {
            Message::Ask { name, is_start, ticket, reply } => {
                if let Some((ticket, call)) = ticket {
                    self.wait_queue.join(&name, ticket, call);
                }
                let (stamp, give_up) = self.next_stamp();
                self.asks.push(OpenAsk {
                    ask: Ask { name, stamp, is_start },
                    reply,
                    give_up,
                    made_slot: false,
                });
            }
            Message::Edit { changes, reply } => self.add_edit(changes, reply),
            Message::DropTicket { name, ticket } => self.wait_queue.drop_ticket(&name, ticket),
            Message::LeaveQueue { name } => self.wait_queue.remove(&name),
            Message::LimitChanged => {}
        }
    }

    /// The stamp of a new request, and when to report that it keeps failing.
    fn next_stamp(&mut self) -> (Stamp, Instant) {
        self.serial += 1;
        let stamp = Stamp::new(&self.replica, self.serial, self.limit);
        (stamp, Instant::now() + self.timing.lease)
    }

    fn add_edit(&mut self, changes: Vec<(String, Change)>, reply: Option<Reply>) {
        let (stamp, give_up) = self.next_stamp();
        let edit = Edit { changes, stamp };
        self.edits.push(OpenEdit { edit, reply, give_up, freed_in: Vec::new(), freed: false });
    }

    pub fn has_edits(&self) -> bool {
        !self.edits.is_empty()
    }

    /// Whether an edit is left that has not yet failed for a whole lease duration.
    pub fn has_young_edits(&self) -> bool {
        self.edits.iter().any(|open| open.give_up > Instant::now())
    }

    /// Forgets the asks whose callers have gone away.
    pub fn drop_cancelled(&mut self) {
        self.answer_asks(|open| open.reply.is_closed().then_some(Ok(false)));
    }

    /// Drops each [`Change::ReleaseOwn`] of a slot that another replica had stamped before us. That
    /// replica may have admitted an operation that our store has yet to show, so only the audit may
    /// free the slot.
    pub fn spare_inherited(&mut self, holders: &Holders) {
        let is_inherited = |it: &Holding| it.was_stamped_by_other && it.stamp.is_by(&self.replica);
        self.edits.retain(|open| match &open.edit.changes[..] {
            [(name, Change::ReleaseOwn)] => !holders.get(name).is_some_and(is_inherited),
            _ => true,
        });
    }

    pub fn wants(&self, limit: usize, pass_over: bool) -> Wants<'_, WaitQueue> {
        let edits = self.edits.iter().map(|open| &open.edit).collect();
        let asks = self.asks.iter().map(|open| &open.ask).collect();
        Wants { replica: &self.replica, limit, waiters: &self.wait_queue, edits, asks, pass_over }
    }

    /// Learns that the write numbered `receipt` was stored.
    pub fn record_receipt(&mut self, receipt: u64) {
        for open in &mut self.edits {
            open.freed |= open.freed_in.contains(&receipt);
        }
    }

    /// Records what the write numbered `write` does if it is stored. True if it needs a receipt.
    pub fn record_write(&mut self, plan: &Plan, write: u64) -> bool {
        for (open, admission) in self.asks.iter_mut().zip(&plan.asks) {
            match admission {
                Ok(Admission::NewSlot) => open.made_slot = true,
                Ok(Admission::EarlierSlot) => open.made_slot = false,
                _ => {}
            }
        }
        let mut needs_receipt = false;
        for (open, applied) in self.edits.iter_mut().zip(&plan.edits) {
            let is_release = matches!(open.edit.changes[..], [(_, Change::Release(_))]);
            if is_release && open.reply.is_some() && *applied == Ok(true) {
                open.freed_in.push(write);
                needs_receipt = true;
            }
        }
        needs_receipt
    }

    /// Answers the asks that `plan` refuses, which need not wait for its write unless that takes a
    /// slot of the `stored` ledger from them.
    pub fn refuse(&mut self, plan: &Plan, stored: &Ledger) {
        let mut admissions = plan.asks.iter();
        self.answer_asks(|open| {
            let is_refused = admissions.next() == Some(&Ok(Admission::Refused));
            (is_refused && !stored.slots.contains_key(&open.ask.name)).then_some(Ok(false))
        });
    }

    /// Answers everything, now that the ledger of `plan` is the stored one.
    pub fn complete(&mut self, plan: &Plan, lease: &str) {
        let slots = plan.ledger.slots.len();
        let no_room = |wanted| Error::LeaseFull { lease: lease.to_owned(), slots, wanted };
        let mut unheard = None;
        for (open, applied) in self.edits.drain(..).zip(&plan.edits) {
            let adoptions = || open.edit.changes.iter().filter(|(_, it)| it.adopts()).count();
            let outcome = applied.map(|it| it || open.freed).map_err(|NoRoom| no_room(adoptions()));
            match open.reply {
                Some(reply) => _ = reply.send(outcome),
                None => unheard = outcome.err().or(unheard),
            }
        }
        if let Some(error) = unheard {
            tracing::warn!(%error, "some operations in flight are not counted");
        }
        let mut admissions = plan.asks.iter();
        self.answer_asks(|_| {
            Some(admissions.next()?.map(|it| it != Admission::Refused).map_err(|NoRoom| no_room(1)))
        });
    }

    /// Tells the callers that have waited long enough. Single changes are tried again all the same.
    pub fn fail(&mut self, error: &Error) {
        let now = Instant::now();
        let is_due = |give_up: Instant| !error.is_transient() || give_up <= now;
        self.answer_asks(|open| is_due(open.give_up).then(|| Err(error.clone())));
        self.edits.retain_mut(|open| {
            if !is_due(open.give_up) {
                return true;
            }
            _ = open.reply.take().map(|reply| reply.send(Err(error.clone())));
            // A sync is out of date by now. An adoption that the server refuses would have it
            // refuse every later write too.
            matches!(&open.edit.changes[..], [(_, it)] if !(it.adopts() && error.refuses_contents()))
        });
        if error.is_unreadable() {
            // No slot will come. Waiters ask again, and so hear why.
            self.wait_queue.clear();
            self.edits.clear();
        }
    }

    /// Of the changes that nobody waits for, drops those that a later one repeats or undoes. So an
    /// outage piles up only a few for each name.
    pub fn coalesce(&mut self) {
        let mut later = BTreeSet::new();
        self.edits.reverse();
        self.edits.retain(|open| {
            let ([(name, change)], None) = (&open.edit.changes[..], &open.reply) else {
                return true;
            };
            let is_undone = *change == Change::AdoptIfAbsent
                && later.contains(&(name.clone(), Change::ReleaseOwn));
            !is_undone && later.insert((name.clone(), change.clone()))
        });
        self.edits.reverse();
    }

    /// Answers each ask for which `outcome` has an answer. A slot that one made, and that its
    /// caller will never hear of, is given back.
    fn answer_asks(&mut self, mut outcome: impl FnMut(&OpenAsk) -> Option<Result<bool, Error>>) {
        for open in std::mem::take(&mut self.asks) {
            let Some(outcome) = outcome(&open) else {
                self.asks.push(open);
                continue;
            };
            let admitted = matches!(outcome, Ok(true));
            let heard = open.reply.send(outcome).is_ok();
            if open.made_slot && !(admitted && heard) {
                self.add_edit(vec![(open.ask.name, Change::Release(open.ask.stamp))], None);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn an_outage_piles_up_at_most_two_changes_for_a_name() {
        let mut requests = Requests::new("pod/1".into(), Timing { lease: Duration::from_secs(15) });
        let mut post = |name: &str, change| requests.add_edit(vec![(name.into(), change)], None);
        for _ in 0..1000 {
            post("flying", Change::AdoptIfAbsent);
            post("finished", Change::AdoptIfAbsent);
            post("finished", Change::ReleaseOwn);
            post("again", Change::ReleaseOwn);
            post("again", Change::AdoptIfAbsent);
        }
        requests.coalesce();
        let left = requests.edits.iter().map(|open| &open.edit.changes[0]);
        let left: Vec<_> = left.map(|(name, change)| (&**name, change.adopts())).collect();
        assert_eq!(
            left,
            [("flying", true), ("finished", false), ("again", false), ("again", true)]
        );
    }
}
