//! A controller whose keys each take a slot, keep it for a while over two runs, and release it.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use keylane::{Action, Demand, Jitter, ProvisioningLimit, WorkQueue, WorkQueueBuilder, step_aside};
use tokio::time::{sleep, timeout};

use crate::support::secs;

/// How a key waits for its slot.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Wait {
    Ticket,
    /// The same, with items from `get`.
    TicketOfItem,
    /// The turn is dropped at once.
    Select,
    /// The ticket is dropped after each 70 s.
    Timeout,
    Aside,
}

pub const WAITS: [Wait; 5] =
    [Wait::Ticket, Wait::TicketOfItem, Wait::Select, Wait::Timeout, Wait::Aside];

#[derive(Default)]
struct Log {
    runs: usize,
    admitted: Vec<u32>,
    done: BTreeSet<u32>,
}

#[derive(Clone)]
pub struct Fleet {
    pub queue: WorkQueue<u32>,
    pub limit: ProvisioningLimit<u32>,
    wait: Wait,
    takes: Duration,
    demand: fn(u32) -> Demand,
    log: Arc<Mutex<Log>>,
}

impl Fleet {
    pub fn start(
        builder: WorkQueueBuilder<u32>,
        limit: &ProvisioningLimit<u32>,
        wait: Wait,
        takes: Duration,
        demand: fn(u32) -> Demand,
    ) -> Self {
        let queue = builder.jitter(Jitter::none()).build().unwrap();
        let fleet = Self { queue, limit: limit.clone(), wait, takes, demand, log: Arc::default() };
        let own = fleet.clone();
        tokio::spawn(async move {
            if wait != Wait::TicketOfItem {
                return own.queue.run(|key| own.clone().reconcile(key)).await;
            }
            while let Some(item) = own.queue.get().await {
                let action = own.clone().reconcile(*item.key()).await;
                item.finish(action);
            }
        });
        fleet
    }

    async fn reconcile(self, key: u32) -> Action {
        self.log.lock().unwrap().runs += 1;
        if self.limit.holds(&key) {
            self.finish(key);
            return Action::done();
        }
        let demand = (self.demand)(key);
        if self.wait == Wait::Aside {
            step_aside(self.limit.wait_for_slot_with(key, demand.clone())).await;
        }
        let Err(ticket) = self.limit.admit_with(key, demand) else {
            self.log.lock().unwrap().admitted.push(key);
            return Action::requeue_after(self.takes);
        };
        match self.wait {
            Wait::Select => Action::wait_for(async move {
                tokio::select! {
                    _ = ticket => {}
                    () = sleep(secs(1_000_000)) => {}
                }
            }),
            Wait::Timeout => Action::wait_for(timeout(secs(70), ticket)),
            _ => Action::wait_for(ticket),
        }
    }

    pub fn finish(&self, key: u32) {
        self.limit.release(&key);
        self.log.lock().unwrap().done.insert(key);
    }

    /// Adds the keys, and lets them ask.
    pub async fn add(&self, keys: impl IntoIterator<Item = u32>) {
        (&self.queue).extend(keys);
        sleep(secs(1)).await;
    }

    pub fn runs(&self) -> usize {
        self.log.lock().unwrap().runs
    }

    pub fn done(&self) -> usize {
        self.log.lock().unwrap().done.len()
    }

    pub fn admitted(&self) -> Vec<u32> {
        self.limit.check_invariants();
        self.log.lock().unwrap().admitted.clone()
    }
}

pub fn plain(_key: u32) -> Demand {
    Demand::new()
}

pub fn zone(name: u32) -> Demand {
    Demand::new().scope("zone", name.to_string(), 1)
}

/// For a handler's futures to use, which cannot borrow from the test.
pub fn shared<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}
