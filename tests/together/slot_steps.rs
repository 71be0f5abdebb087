//! Two queues share one limit through any sequence of adds, pauses and full groups, checked after each step.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use arbitrary::Arbitrary;
use keylane::{Action, Demand, Priority, ProvisioningLimit, WorkQueue};
use proptest::collection::vec;
use tokio::sync::Notify;
use tokio::time::sleep;

use crate::support::{decoded, millis, seeded, sequences};

const KEYS: usize = 12;
const SLOTS_IN_A_ZONE: usize = 1;

#[derive(Arbitrary, Debug, Clone, Copy)]
struct Host {
    queue: bool,
    group: Option<bool>,
    zone: Option<bool>,
    is_urgent: bool,
    /// Where its runs stop until they are told to go on.
    stops_before_asking: bool,
    stops_after_asking: bool,
}

#[derive(Arbitrary, Debug)]
enum Step {
    Add(u8),
    GoOn([u8; 3]),
    Release([u8; 3]),
    Remove(u8),
    Pause(bool, bool),
    SetLimit(u8),
}

struct World {
    hosts: Vec<Host>,
    queues: [WorkQueue<usize>; 2],
    limit: ProvisioningLimit<usize>,
    go_on: [Notify; KEYS],
    running: Mutex<BTreeSet<usize>>,
    /// The running keys that have asked in their present run.
    asking: Mutex<BTreeSet<usize>>,
    has_refused_in_vain: AtomicBool,
}

impl World {
    fn queue_of(&self, key: usize) -> &WorkQueue<usize> {
        &self.queues[usize::from(self.hosts[key].queue)]
    }

    async fn reconcile(self: Arc<Self>, key: usize) -> Action {
        let host = self.hosts[key];
        self.running.lock().unwrap().insert(key);
        if host.stops_before_asking {
            self.go_on[key].notified().await;
        }
        let priority = if host.is_urgent { Priority::High } else { Priority::Normal };
        let mut demand = Demand::new().priority(priority);
        if let Some(zone) = host.zone {
            demand = demand.scope("zone", zone.to_string(), 1);
        }
        let has_room = self.has_room_for(key);
        let asked = self.limit.admit_with(key, demand);
        self.has_refused_in_vain.fetch_or(has_room && asked.is_err(), Relaxed);
        self.asking.lock().unwrap().insert(key);
        if host.stops_after_asking {
            self.go_on[key].notified().await;
        }
        self.running.lock().unwrap().remove(&key);
        self.asking.lock().unwrap().remove(&key);
        asked.map_or_else(Action::wait_for, |()| Action::done())
    }

    fn take(&self, step: Step) {
        let key = |any: u8| usize::from(any) % KEYS;
        match step {
            Step::Add(any) => self.queue_of(key(any)).add(key(any)),
            Step::GoOn(keys) => {
                keys.into_iter().for_each(|it| self.go_on[key(it)].notify_waiters())
            }
            Step::Release(keys) => {
                for key in keys.map(key).into_iter().filter(|key| self.limit.holds(key)) {
                    self.limit.release(&key);
                    self.queue_of(key).add(key);
                }
            }
            Step::Remove(any) => _ = self.queue_of(key(any)).remove(&key(any)),
            Step::Pause(queue, true) => self.queues[usize::from(queue)].pause(),
            Step::Pause(queue, false) => self.queues[usize::from(queue)].resume(),
            Step::SetLimit(limit) => self.limit.set_limit(usize::from(limit % 5)),
        }
    }

    fn could_use_a_slot(&self, key: usize) -> bool {
        let (host, running) = (self.hosts[key], self.running.lock().unwrap());
        if running.contains(&key) {
            return self.asking.lock().unwrap().contains(&key);
        }
        let shares_group = |other: &Host| (other.queue, other.group) == (host.queue, host.group);
        let is_group_full =
            host.group.is_some() && running.iter().any(|&other| shares_group(&self.hosts[other]));
        !is_group_full && !self.queue_of(key).stats().paused
    }

    fn has_room_for(&self, key: usize) -> bool {
        let in_use = |zone: bool| self.limit.in_use_of("zone", &zone.to_string());
        self.limit.in_use() < self.limit.limit()
            && self.hosts[key].zone.is_none_or(|zone| in_use(zone) < SLOTS_IN_A_ZONE)
    }

    fn check(&self) {
        assert!(!self.has_refused_in_vain.load(Relaxed), "a run was refused a free slot");
        self.limit.check_invariants();
        self.queues.iter().for_each(WorkQueue::check_invariants);
        for key in (0..KEYS).filter(|&key| self.could_use_a_slot(key) && self.has_room_for(key)) {
            if let Some(why) = self.limit.explain(&key) {
                panic!("key {key} could have a slot, and is {why}");
            }
        }
    }
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn play(hosts: Vec<Host>, steps: Vec<Step>) {
    let queues = [hosts.clone(), hosts.clone()].map(|hosts| {
        let builder = WorkQueue::builder().concurrency(KEYS);
        builder.group_by(move |&key: &usize| hosts[key].group, 1).build().unwrap()
    });
    let (go_on, running, asking, has_refused_in_vain) = Default::default();
    let limit = ProvisioningLimit::new(1);
    limit.set_scope_limit("zone", SLOTS_IN_A_ZONE);
    let world =
        Arc::new(World { hosts, queues, limit, go_on, running, asking, has_refused_in_vain });
    for queue in world.queues.clone() {
        let world = world.clone();
        tokio::spawn(async move { queue.run(|key| world.clone().reconcile(key)).await });
    }
    for step in (0..KEYS as u8).map(Step::Add).chain(steps) {
        world.take(step);
        sleep(millis(3)).await;
        world.check();
    }
}

proptest::proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn no_slot_idles_while_a_key_could_use_it(hosts in vec(decoded(), KEYS), steps in sequences(100)) {
        play(hosts, steps);
    }
}
