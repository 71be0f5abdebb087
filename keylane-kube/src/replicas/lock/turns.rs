//! The order in which replicas get a key that several of them want. Safety does not depend on it.
//!
//! Left to race for a free key, the nearest replica always wins. So a waiter that has been passed over
//! takes a *ticket*, and its replica posts that in its side Lease. Nobody tries for a key while another
//! replica has posted an older ticket for it.
//!
//! A ticket is the newest revision that its replica has seen. Whoever has seen a post takes a greater
//! one, so a waiter is overtaken only until its post arrives.
//!
//! A ticket is posted only while its waiter is being polled. `try_lock` never overtakes a ticket, so one that
//! nobody will use would keep it from a free key for ever.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::replicas::store::{SideLeases, Store, Stored};

/// Only this many of a replica's tickets are posted, the oldest, so that the post stays small.
const MOST_POSTED: usize = 256;

/// Tickets, by the name of the key's Lease.
type Tickets = BTreeMap<String, Ticket>;
/// A ticket and its replica. They are served in their natural order.
pub type Place = (u64, String);

#[derive(Clone, Copy)]
struct Ticket {
    number: u64,
    /// When its waiter was last known to be polled.
    polled: Instant,
}

/// What a side Lease of a lock stores.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Post {
    tickets: BTreeMap<String, u64>,
}

#[derive(Default)]
pub struct Turns {
    /// How this handle and its clones are known in the side Leases.
    id: String,
    ours: watch::Sender<Tickets>,
    /// The other replicas' places for each key, in order.
    theirs: watch::Sender<BTreeMap<String, Vec<Place>>>,
}

impl Turns {
    /// Starts the task that writes and reads the posts. It ends after the `Turns` are dropped.
    pub fn start(store: &Arc<Store>, id: String) -> Self {
        let turns = Self { id: id.clone(), ..Self::default() };
        let (store, ours, theirs) = (store.clone(), turns.ours.subscribe(), turns.theirs.clone());
        tokio::spawn(async move {
            tokio::select! {
                biased;
                () = post(&store, &id, ours) => {}
                () = read(&store, &id, &theirs) => {}
            }
        });
        turns
    }

    /// Only one caller at a time may wait for a key.
    pub fn waiter<'a>(&'a self, lease: &'a str) -> Waiter<'a> {
        Waiter { turns: self, lease, ticket: None }
    }

    /// Keeps the ticket for a key posted, if there is one, for as long as this is polled.
    pub async fn keep_posted(&self, store: &Store, lease: &str) -> ! {
        loop {
            sleep(store.timing.renew_every()).await;
            let had_lapsed = |ticket: &mut Ticket| {
                mem::replace(&mut ticket.polled, Instant::now()).elapsed() >= store.timing.lease
            };
            self.ours.send_if_modified(|ours| ours.get_mut(lease).is_some_and(had_lapsed));
        }
    }
}

/// One caller's wait for a key. Dropping it withdraws its ticket.
pub struct Waiter<'a> {
    turns: &'a Turns,
    lease: &'a str,
    ticket: Option<u64>,
}

impl Waiter<'_> {
    /// It keeps the ticket that it has.
    pub fn take_ticket(&mut self, store: &Store) {
        let number = *self.ticket.get_or_insert_with(|| store.newest_revision(self.lease));
        self.turns.ours.send_if_modified(|ours| {
            let is_new = !self.has_ticket_in(ours);
            if is_new {
                ours.insert(self.lease.to_owned(), Ticket { number, polled: Instant::now() });
            }
            is_new
        });
    }

    fn has_ticket_in(&self, ours: &Tickets) -> bool {
        ours.get(self.lease).is_some_and(|it| Some(it.number) == self.ticket)
    }

    /// The other replicas that come first.
    pub fn ahead(&self) -> Vec<Place> {
        let is_ahead = |(ticket, by): &&Place| {
            self.ticket.is_none_or(|ours| (*ticket, by) < (ours, &self.turns.id))
        };
        let theirs = self.turns.theirs.borrow();
        theirs.get(self.lease).into_iter().flatten().take_while(is_ahead).cloned().collect()
    }

    /// Waits until nobody is ahead, or those who are have left the key free for too long.
    pub async fn wait_for_turn(&mut self, store: &Store) {
        let mut changes = self.turns.theirs.subscribe();
        while !self.ahead().is_empty() {
            self.take_ticket(store);
            if store.is_held(self.lease) {
                store.vacated(self.lease).await;
            }
            let ahead = self.ahead();
            let moved_up = async {
                while !ahead.is_empty() && self.ahead().first() == ahead.first() {
                    _ = changes.changed().await;
                }
            };
            // The first may be dead, or no longer polled. The second then passes it before the third does.
            let patience = store.timing.renew_every() * ahead.len() as u32;
            if timeout(patience, moved_up).await.is_err() && !store.is_held(self.lease) {
                return;
            }
        }
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        if self.ticket.is_some() {
            // The next caller for the key may have taken its own already.
            self.turns.ours.send_if_modified(|ours| {
                self.has_ticket_in(ours) && ours.remove(self.lease).is_some()
            });
        }
    }
}

/// Whether a Lease is a side Lease of a lock, in the format that we know.
pub fn is_post(stored: &Stored) -> bool {
    stored.data::<Post>().is_ok()
}

/// Keeps this replica's post in step with its tickets, and renews it while it has any.
async fn post(store: &Store, id: &str, mut ours: watch::Receiver<Tickets>) {
    let mut side_leases = SideLeases::new(id.to_owned());
    let mut may_show_tickets = false;
    loop {
        let is_dropped = tokio::select! {
            biased;
            changed = ours.changed() => changed.is_err(),
            () = sleep(store.timing.renew_every()), if may_show_tickets => false,
        };
        if is_dropped {
            return side_leases.delete_ours(store).await;
        }
        let mut tickets = Vec::from_iter(ours.borrow_and_update().clone());
        tickets.retain(|(_, ticket)| ticket.polled.elapsed() < store.timing.lease);
        tickets.sort_by_key(|(_, ticket)| ticket.number);
        let oldest = tickets.into_iter().take(MOST_POSTED);
        let post = Post { tickets: oldest.map(|(lease, ticket)| (lease, ticket.number)).collect() };
        let has_tickets = !post.tickets.is_empty();
        if has_tickets || may_show_tickets {
            // A post that cannot be withdrawn expires.
            let has_failed = side_leases.can_post() && !side_leases.post(store, &post).await;
            may_show_tickets = has_tickets || has_failed;
        }
    }
}

/// Keeps `theirs` in step with the other replicas' posts, for ever.
async fn read(store: &Store, id: &str, theirs: &watch::Sender<BTreeMap<String, Vec<Place>>>) {
    let mut side_leases = SideLeases::<Post>::new(id.to_owned());
    loop {
        let mut places = BTreeMap::<_, Vec<_>>::new();
        for post in side_leases.read(store).into_iter().filter(|post| post.by != id) {
            for (lease, &ticket) in &post.body.tickets {
                places.entry(lease.clone()).or_default().push((ticket, post.by.clone()));
            }
        }
        places.values_mut().for_each(|places| places.sort());
        let may_expire = !places.is_empty();
        theirs.send_replace(places);
        tokio::select! {
            biased;
            () = store.side_lease_changed() => {}
            () = sleep(store.timing.renew_every()), if may_expire => {}
        }
    }
}
