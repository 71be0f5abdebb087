//! The names that wait for a slot on this replica, in the order in which they first asked.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::replicas::protocol::limit::Waiters;
use crate::shrink::Shrink;

#[derive(Default)]
pub struct WaitQueue {
    waiters: HashMap<String, Waiter>,
    order: BTreeMap<u64, String>,
    /// The names whose ticket resolved, and that did not ask again in time. They are served last
    /// until they do.
    absent: BTreeMap<u64, String>,
    last_sequence: u64,
}

struct Waiter {
    sequence: u64,
    /// When its tickets were resolved, if it has not asked since.
    called: Option<Instant>,
    /// The name waits as long as it has one of these. Dropping a sender resolves its ticket.
    tickets: Vec<(u64, Option<oneshot::Sender<()>>)>,
}

impl Waiters for WaitQueue {
    fn len(&self) -> usize {
        self.waiters.len()
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        self.order.values().chain(self.absent.values()).map(String::as_str)
    }

    fn contains(&self, name: &str) -> bool {
        self.waiters.contains_key(name)
    }
}

impl WaitQueue {
    /// A name that is in the wait queue already keeps its place.
    pub fn join(&mut self, name: &str, ticket: u64, call: oneshot::Sender<()>) {
        let waiter = self.waiters.entry(name.to_owned()).or_insert_with(|| {
            self.last_sequence += 1;
            self.order.insert(self.last_sequence, name.to_owned());
            Waiter { sequence: self.last_sequence, called: None, tickets: Vec::new() }
        });
        waiter.called = None;
        self.order.extend(self.absent.remove_entry(&waiter.sequence));
        waiter.tickets.push((ticket, Some(call)));
    }

    /// Resolves the name's tickets. It keeps its place. False if it was called already.
    pub fn call(&mut self, name: &str, now: Instant) -> bool {
        let Some(waiter) = self.waiters.get_mut(name) else { return false };
        waiter.called.get_or_insert(now);
        waiter.tickets.iter_mut().filter_map(|(_, call)| call.take()).count() > 0
    }

    /// Lets the others go ahead of those of `names` that were called `max_wait` ago, as their keys
    /// may be unable to run. Returns when to plan again: now if the order has changed.
    pub fn skip_absent(
        &mut self,
        names: &[String],
        max_wait: Duration,
        now: Instant,
    ) -> Option<Instant> {
        let skip = |name| {
            let Waiter { sequence, called, .. } = self.waiters.get(name)?;
            let due = called.filter(|_| self.order.contains_key(sequence))? + max_wait;
            if due <= now {
                self.absent.extend(self.order.remove_entry(sequence));
            }
            Some(due.max(now))
        };
        names.iter().filter_map(skip).min()
    }

    /// Resolves every ticket, in order.
    pub fn clear(&mut self) {
        self.order.append(&mut self.absent);
        while let Some((_, name)) = self.order.pop_first() {
            self.remove(&name);
        }
    }

    pub fn drop_ticket(&mut self, name: &str, ticket: u64) {
        let Some(waiter) = self.waiters.get_mut(name) else { return };
        waiter.tickets.retain(|(id, _)| *id != ticket);
        if waiter.tickets.is_empty() {
            self.remove(name);
        }
    }

    /// Resolves the name's tickets, and forgets it.
    pub fn remove(&mut self, name: &str) {
        if let Some(waiter) = self.waiters.remove(name) {
            self.order.remove(&waiter.sequence);
            self.absent.remove(&waiter.sequence);
            self.waiters.shrink_if_sparse();
        }
    }
}
