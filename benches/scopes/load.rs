//! A limit with a steady crowd of waiters, ten to a zone unless the zones take turns.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::task::{Context, Wake, Waker};

use keylane::{Demand, ProvisioningLimit, Ticket};

#[derive(Clone, Copy)]
pub enum Bottleneck {
    /// 5 in all, and 3 to a zone.
    Whole,
    /// 1 to a zone, and no other cap.
    Zones,
    /// 1 in all, and one of three zones at a time. Each key has a host of its own, and a fourth no zone.
    Turns,
}

pub struct Crowd {
    limit: ProvisioningLimit<usize>,
    keys: Vec<Key>,
    holders: VecDeque<usize>,
    woken: Receiver<usize>,
}

struct Key {
    demand: Demand,
    waker: Waker,
    ticket: Option<Ticket<usize>>,
}

struct Report(usize, Sender<usize>);

impl Wake for Report {
    fn wake(self: Arc<Self>) {
        // The crowd may be gone already.
        let _ = self.1.send(self.0);
    }
}

impl Crowd {
    pub fn new(waiters: usize, bottleneck: Bottleneck) -> Self {
        let zones = waiters / 10;
        let (in_all, in_zone) = match bottleneck {
            Bottleneck::Whole => (5, 3),
            Bottleneck::Zones => (zones, 1),
            Bottleneck::Turns => (1, usize::MAX),
        };
        let limit = ProvisioningLimit::new(in_all);
        limit.set_scope_limit("zone", in_zone);
        let zone = |number| Demand::new().scope("zone", format!("zone-{number}"), 1);
        let demand = |key: usize| match bottleneck {
            Bottleneck::Turns if key % 4 == 3 => Demand::new(),
            Bottleneck::Turns => zone(key % 4).scope("host", key.to_string(), 1),
            _ => zone(key % zones),
        };
        if let Bottleneck::Turns = bottleneck {
            limit.set_active_scopes("zone", 1);
            limit.set_scope_limit("host", 1);
        }
        let (sender, woken) = channel();
        let key = |key: usize| Key {
            demand: demand(key),
            waker: Arc::new(Report(key, sender.clone())).into(),
            ticket: None,
        };
        let keys = (0..waiters + in_all).map(key).collect();
        let mut crowd = Self { limit, keys, holders: VecDeque::new(), woken };
        (0..crowd.keys.len()).for_each(|key| crowd.ask(key));
        assert_eq!(crowd.limit.waiting(), waiters);
        crowd
    }

    fn ask(&mut self, key: usize) {
        let Key { demand, waker, ticket } = &mut self.keys[key];
        *ticket = self.limit.admit_with(key, demand.clone()).err();
        match ticket {
            Some(ticket) => {
                assert!(Pin::new(ticket).poll(&mut Context::from_waker(waker)).is_pending())
            }
            None => self.holders.push_back(key),
        }
    }

    /// The oldest holder releases, the next waiter claims its slot, and the first joins the line.
    pub fn turn_over(&mut self) {
        let oldest = self.holders.pop_front().expect("somebody holds a slot");
        self.limit.release(&oldest);
        let next = self.woken.try_recv().expect("the slot was passed on");
        self.ask(next);
        self.ask(oldest);
    }
}
