//! The names that wait for a slot on this replica, in the order in which they first asked.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::replicas::protocol::limit::Waiters;
use crate::shrink::Shrink;

#[derive(Default)]
pub struct Line {
    places: HashMap<String, Place>,
    order: BTreeMap<u64, String>,
    /// Those that were called and did not come. They are served last, until they ask again.
    absent: BTreeMap<u64, String>,
    arrivals: u64,
}

struct Place {
    arrival: u64,
    /// When it was called, if it has not asked since.
    called: Option<Instant>,
    /// The place lasts as long as one of these. Dropping a sender resolves its ticket.
    tickets: Vec<(u64, Option<oneshot::Sender<()>>)>,
}

impl Waiters for Line {
    fn len(&self) -> usize {
        self.places.len()
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        self.order.values().chain(self.absent.values()).map(String::as_str)
    }

    fn contains(&self, name: &str) -> bool {
        self.places.contains_key(name)
    }
}

impl Line {
    /// A name that is in line already keeps its place.
    pub fn join(&mut self, name: &str, ticket: u64, call: oneshot::Sender<()>) {
        let place = self.places.entry(name.to_owned()).or_insert_with(|| {
            self.arrivals += 1;
            self.order.insert(self.arrivals, name.to_owned());
            Place { arrival: self.arrivals, called: None, tickets: Vec::new() }
        });
        place.called = None;
        self.order.extend(self.absent.remove_entry(&place.arrival));
        place.tickets.push((ticket, Some(call)));
    }

    /// Resolves the name's tickets. It keeps its place. False if it was called already.
    pub fn call(&mut self, name: &str, now: Instant) -> bool {
        let Some(place) = self.places.get_mut(name) else { return false };
        place.called.get_or_insert(now);
        place.tickets.iter_mut().filter_map(|(_, call)| call.take()).count() > 0
    }

    /// Lets the others go ahead of those of `names` that were called `patience` ago, as their keys
    /// may be unable to run. Returns when to plan again: now if the order has changed.
    pub fn skip_absent(
        &mut self,
        names: &[String],
        patience: Duration,
        now: Instant,
    ) -> Option<Instant> {
        let skip = |name| {
            let Place { arrival, called, .. } = self.places.get(name)?;
            let due = called.filter(|_| self.order.contains_key(arrival))? + patience;
            if due <= now {
                self.absent.extend(self.order.remove_entry(arrival));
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
        let Some(place) = self.places.get_mut(name) else { return };
        place.tickets.retain(|(id, _)| *id != ticket);
        if place.tickets.is_empty() {
            self.remove(name);
        }
    }

    /// Resolves the name's tickets, and forgets it.
    pub fn remove(&mut self, name: &str) {
        if let Some(place) = self.places.remove(name) {
            self.order.remove(&place.arrival);
            self.absent.remove(&place.arrival);
            self.places.shrink_if_sparse();
        }
    }
}
