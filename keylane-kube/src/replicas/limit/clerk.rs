//! The one task that writes a limit's Lease for this replica.
//!
//! Each round puts all open requests into one compare-and-swap, and answers them only when that has
//! succeeded. Every request can be applied twice, so a write of unknown fate is simply made again.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until};

use super::Shared;
use super::ledger::{Change, Ledger, Stamp};
use super::line::Line;
use crate::replicas::Error;

pub type Reply = oneshot::Sender<Result<bool, Error>>;

pub enum Message {
    /// Joins the line, and is told whether the name has a slot.
    Ask {
        name: String,
        ticket: u64,
        call: oneshot::Sender<()>,
        reply: Reply,
    },
    /// Is told whether the change did anything.
    Change {
        name: String,
        change: Change,
        reply: Option<Reply>,
    },
    DropTicket {
        name: String,
        ticket: u64,
    },
    LeaveLine {
        name: String,
    },
    LimitChanged,
}

struct Ask {
    name: String,
    stamp: Stamp,
    reply: Reply,
    give_up: Instant,
    /// If the ledger shows our stamp, this ask made the slot, and nobody knows of it yet.
    made_slot: bool,
}

struct Pending {
    name: String,
    change: Change,
    stamp: Stamp,
    reply: Option<Reply>,
    give_up: Instant,
    applied: bool,
}

pub struct Clerk {
    shared: Arc<Shared>,
    serial: u64,
    line: Line,
    asks: Vec<Ask>,
    changes: Vec<Pending>,
    /// The revision that our last write was based on, with 0 for no Lease. While the Lease is still
    /// at that revision the write may be yet to land, and only another write can shut it out.
    last_base: Option<u64>,
    /// The replica that is first in line and leaves a slot unused, and when it loses its turn.
    dawdler: Option<(String, Instant)>,
}

impl Clerk {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self {
            shared,
            serial: 0,
            line: Line::default(),
            asks: Vec::new(),
            changes: Vec::new(),
            last_base: None,
            dawdler: None,
        }
    }

    /// Runs until every handle and ticket is gone, and what they asked for is done or has failed.
    pub async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<Message>) {
        let mut lease_changes = self.shared.mirror.changes();
        loop {
            let closed = inbox.is_closed();
            while let Ok(message) = inbox.try_recv() {
                self.receive(message);
            }
            lease_changes.mark_unchanged();
            match self.round().await {
                Ok(true) if closed => return,
                Ok(true) => {}
                Ok(false) => continue,
                Err(error) => {
                    tracing::warn!(%error, "could not update the limit");
                    self.fail(&error);
                    if closed && self.changes.iter().all(|it| it.give_up <= Instant::now()) {
                        return;
                    }
                    self.shared.mirror.timing().back_off().await;
                    continue;
                }
            }
            if !self.changes.is_empty() {
                continue;
            }
            let turn_ends = self.dawdler.as_ref().map_or_else(Instant::now, |(_, until)| *until);
            tokio::select! {
                message = inbox.recv() => if let Some(message) = message { self.receive(message) },
                _ = lease_changes.changed() => {}
                () = sleep_until(turn_ends), if self.dawdler.is_some() => {}
            }
        }
    }

    fn receive(&mut self, message: Message) {
        match message {
            Message::Ask { name, ticket, call, reply } => {
                self.line.join(&name, ticket, call);
                let (stamp, give_up) = self.next_stamp();
                self.asks.push(Ask { name, stamp, reply, give_up, made_slot: false });
            }
            Message::Change { name, change, reply } => self.enqueue(name, change, reply),
            Message::DropTicket { name, ticket } => self.line.drop_ticket(&name, ticket),
            Message::LeaveLine { name } => self.line.remove(&name),
            Message::LimitChanged => {}
        }
    }

    /// The stamp of a new request, and when to report that it keeps failing.
    fn next_stamp(&mut self) -> (Stamp, Instant) {
        self.serial += 1;
        let stamp = Stamp { by: self.shared.id.clone(), serial: self.serial };
        (stamp, Instant::now() + self.shared.mirror.timing().lease)
    }

    fn enqueue(&mut self, name: String, change: Change, reply: Option<Reply>) {
        let (stamp, give_up) = self.next_stamp();
        self.changes.push(Pending { name, change, stamp, reply, give_up, applied: false });
    }

    /// Answers an ask. A slot that it made, and that its caller will never hear of, is given back.
    fn answer(&mut self, ask: Ask, outcome: Result<bool, Error>) {
        let admitted = matches!(outcome, Ok(true));
        let heard = ask.reply.send(outcome).is_ok();
        if ask.made_slot && !(admitted && heard) {
            self.enqueue(ask.name, Change::Release(ask.stamp), None);
        }
    }

    /// Makes at most one write. False if another replica wrote first.
    async fn round(&mut self) -> Result<bool, Error> {
        for ask in self.asks.extract_if(.., |ask| ask.reply.is_closed()).collect::<Vec<_>>() {
            self.answer(ask, Ok(false));
        }
        let (base, before) = self.shared.mirror.document::<Ledger>()?;
        self.shared.publish(&before);

        let mut ledger = before.clone();
        for Pending { name, change, stamp, applied, .. } in &mut self.changes {
            *applied |= ledger.apply(name, change, stamp);
        }
        let called = self.deal(&mut ledger);
        let revision = Some(base.as_ref().map_or(0, |base| base.revision));
        if ledger != before || self.last_base == revision {
            self.last_base = revision;
            if self.shared.mirror.swap_document(base.as_deref(), &ledger).await?.is_none() {
                return Ok(false);
            }
            self.shared.publish(&ledger);
        }

        for name in called {
            self.line.call(&name);
        }
        for name in ledger.slots.keys() {
            self.line.remove(name);
        }
        self.shared.waiting.store(self.line.len(), Relaxed);
        for Pending { reply, applied, .. } in self.changes.drain(..) {
            _ = reply.map(|reply| reply.send(Ok(applied)));
        }
        for ask in std::mem::take(&mut self.asks) {
            let admitted = ledger.slots.contains_key(&ask.name);
            self.answer(ask, Ok(admitted));
        }
        Ok(true)
    }

    /// Deals this replica's share of the free slots to the front of its line. A name that is asking
    /// gets its slot. The others are returned, to be called, and nothing is written for them: so a
    /// waiter that has changed its mind, or died, leaves nothing behind.
    fn deal(&mut self, ledger: &mut Ledger) -> Vec<String> {
        let holding = ledger.slots.keys().filter(|name| self.line.contains(name)).count();
        let waiting = self.line.len() - holding;
        let free = self.shared.limit.load(Relaxed).saturating_sub(ledger.slots.len());
        self.pass_over_dawdler(ledger, free > 0 && waiting > 0);
        let share = if waiting > 0 { ledger.share_of(&self.shared.id, free) } else { 0 };
        let waiters = self.line.names().filter(|name| !ledger.slots.contains_key(*name));
        let mut due: HashSet<&str> = waiters.take(share).collect();

        let mut admitted = 0;
        for ask in &mut self.asks {
            match ledger.slots.get(&ask.name) {
                Some(stamp) => ask.made_slot &= *stamp == ask.stamp,
                None if due.remove(&*ask.name) => {
                    ask.made_slot = true;
                    admitted += 1;
                }
                None => continue,
            }
            // Also for a holder: our copy may be stale, and only a write proves that it is not.
            ledger.slots.insert(ask.name.clone(), ask.stamp.clone());
        }

        if admitted > 0 || waiting == 0 {
            ledger.leave_line(&self.shared.id);
            if waiting > admitted {
                ledger.line.push(self.shared.id.clone());
            }
        }
        due.into_iter().map(str::to_owned).collect()
    }

    /// Drops from the line a replica that leaves its turn unused. If it lives, it joins again.
    fn pass_over_dawdler(&mut self, ledger: &mut Ledger, slot_is_wanted: bool) {
        let first = ledger.line.first().filter(|first| slot_is_wanted && **first != self.shared.id);
        let Some(first) = first.cloned() else {
            self.dawdler = None;
            return;
        };
        match &self.dawdler {
            Some((dawdler, until)) if *dawdler == first => {
                if *until <= Instant::now() {
                    ledger.leave_line(&first);
                }
            }
            _ => {
                let patience = self.shared.mirror.timing().renew_every();
                self.dawdler = Some((first, Instant::now() + patience));
            }
        }
    }

    /// Tells the callers that have waited long enough. Changes are tried again all the same.
    fn fail(&mut self, error: &Error) {
        let now = Instant::now();
        let is_due = |give_up: Instant| !error.is_transient() || give_up <= now;
        for ask in self.asks.extract_if(.., |ask| is_due(ask.give_up)).collect::<Vec<_>>() {
            self.answer(ask, Err(error.clone()));
        }
        for pending in self.changes.iter_mut().filter(|pending| is_due(pending.give_up)) {
            _ = pending.reply.take().map(|reply| reply.send(Err(error.clone())));
        }
        if matches!(error, Error::UnknownVersion { .. } | Error::Malformed { .. }) {
            // No slot will come. Waiters ask again, and so hear why.
            self.line = Line::default();
            self.shared.waiting.store(0, Relaxed);
            self.changes.clear();
        }
    }
}
