//! The backend's own count of what the handlers are doing. Nothing here asks keylane.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use tokio::time::Instant;

use super::setup::{PATIENCE, Shutdown, TENANTS, TICK};

/// Something that has a cap, or that a run can wait for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Resource {
    /// Of a queue.
    Group(usize, u8),
    Lock(u8),
    Throttle,
    Slots,
    Zone(usize),
    Permits,
    AdaptiveCalls,
    SharedCall,
    Batch,
    /// The end of another key's work.
    Dependency,
}

/// What a handler has begun to await, and not finished.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pending {
    Call,
    /// The call, which counts as one too, is a `SingleFlight`'s, and all that its `step_aside` holds.
    SharedCall,
    /// A timer, a token or a `FuturesUnordered` outside `step_aside`, which a queue has to take for a call.
    Unknown,
    PlainWait,
    Aside,
    /// What a plain wait or a `step_aside` is for.
    For(Resource),
}

/// A run that is alive. Its counts change only while it is polled.
#[derive(Debug)]
pub struct Run {
    pub queue: usize,
    pending: BTreeMap<Pending, u32>,
    began: Instant,
    last_poll: Instant,
    /// Whether it has made a call, passed the throttle or submitted to a batch.
    pub has_worked: bool,
    pub has_seemed_to_work: bool,
    /// Whether it has waited on keylane without lending its worker.
    pub has_blocked: bool,
    /// Each budget that another run passed while this one waited there. It may then keep its worker, or a
    /// queue that is always busy would never get a turn.
    pub overtaken_at: BTreeSet<Resource>,
    /// The least and the most time for which it can have had a worker.
    pub time_at_work: (Duration, Duration),
}

impl Run {
    pub fn new(queue: usize) -> Self {
        Self {
            queue,
            pending: BTreeMap::new(),
            began: Instant::now(),
            last_poll: Instant::now(),
            has_worked: false,
            has_seemed_to_work: false,
            has_blocked: false,
            overtaken_at: BTreeSet::new(),
            time_at_work: Default::default(),
        }
    }

    pub fn has(&self, pending: Pending) -> bool {
        self.pending.get(&pending).is_some_and(|&count| count > 0)
    }

    pub fn count(&mut self, pending: Pending) -> &mut u32 {
        self.pending.entry(pending).or_default()
    }

    /// It waits for nothing but `step_aside`.
    pub fn must_lend(&self) -> bool {
        let keeps = [Pending::Call, Pending::Unknown, Pending::PlainWait];
        let keeps_turn = self.overtaken_at.iter().any(|&budget| self.has(Pending::For(budget)));
        self.has(Pending::Aside)
            && !keeps_turn
            && !keeps.into_iter().any(|pending| self.has(pending))
    }

    /// A plain wait is neither this nor `must_lend`, since the run above the concurrency has to give way.
    pub fn must_keep(&self) -> bool {
        self.has(Pending::Call)
            || (self.has(Pending::Unknown) && self.began.elapsed() < PATIENCE * TICK)
    }

    fn count_time(&mut self) {
        let elapsed = std::mem::replace(&mut self.last_poll, Instant::now()).elapsed();
        self.time_at_work.0 += elapsed * u32::from(self.must_keep());
        self.time_at_work.1 += elapsed * u32::from(!self.must_lend());
    }

    pub fn end_poll(&mut self) {
        // Whoever makes a shared call is not waiting for it.
        let waits = *self.count(Pending::Aside) + *self.count(Pending::PlainWait);
        let shared_calls = *self.count(Pending::For(Resource::SharedCall));
        let only_calls = self.has(Pending::SharedCall) && waits == 1 && shared_calls == 1;
        self.has_blocked |= waits > 0 && !only_calls && !self.must_lend();
        self.has_seemed_to_work |= self.has(Pending::Unknown);
    }
}

#[derive(Debug, Default, Clone, Copy)]
pub struct Progress {
    pub runs: u32,
    pub polls: u32,
    /// The calls, waits and timers that its runs have begun.
    pub awaits: u32,
    pub failed: u32,
    /// Runs that an outage, a timeout, a parked timer, a dependency or a wrong spec cost it.
    pub runs_lost: u32,
    pub has_timed_out: bool,
    pub is_corrected: bool,
    pub times_parked: u32,
    /// Whether it has asked for a slot, and has not been admitted since.
    pub is_in_line: bool,
    pub operation_ends: Option<Instant>,
    /// When it got all that it had to wait for, as a count of the keys that did so before it.
    pub served_as: Option<usize>,
    pub is_done: bool,
}

#[derive(Debug, Default)]
pub struct QueueBooks {
    pub hand_outs: Window,
    pub is_paused: bool,
    /// Whether it may have taken its backend to be away.
    pub has_seen_overload: bool,
    pub shutdown: Option<Shutdown>,
    pub has_ended: bool,
    /// The keys that have a call in flight.
    pub at_work: Vec<usize>,
    pub tenants: [TenantBooks; TENANTS as usize],
}

#[derive(Debug, Default)]
pub struct TenantBooks {
    /// When one of its runs was last polled or ended, and so may have given up a worker.
    pub last_seen: Option<Instant>,
    /// The most time that any of its runs can have been at work.
    pub longest_run: Duration,
}

#[derive(Debug, Default)]
pub struct Books {
    pub keys: Vec<Progress>,
    pub runs: BTreeMap<usize, Run>,
    pub queues: [QueueBooks; 2],
    in_use: BTreeMap<Resource, usize>,
    pub keys_served: usize,
    /// How many calls and waits on keylane the keys that can finish have begun.
    pub steps: u64,
    pub broken: usize,
    pub is_limit_closed: bool,
    pub is_backend_away: bool,
    pub refused_calls: u32,
    pub throttle_passes: Window,
    pub throttle_opens: Option<Instant>,
    /// A panic in a handler would only be retried.
    pub violations: Vec<String>,
}

impl Books {
    pub fn run(&mut self, key: usize) -> &mut Run {
        self.runs.get_mut(&key).expect("the key is running")
    }

    /// To be called before a poll, and at the run's end.
    pub fn count_time(&mut self, key: usize, tenant: u8) {
        let run = self.run(key);
        run.count_time();
        let (queue, at_work) = (run.queue, run.time_at_work.1);
        let tenant = &mut self.queues[queue].tenants[usize::from(tenant)];
        tenant.last_seen = Some(Instant::now());
        tenant.longest_run = tenant.longest_run.max(at_work);
    }

    pub fn in_use(&self, resource: Resource) -> usize {
        self.in_use.get(&resource).copied().unwrap_or(0)
    }

    pub fn take(&mut self, resource: Resource, amount: usize, cap: usize) {
        *self.in_use.entry(resource).or_default() += amount;
        self.ensure(self.in_use(resource) <= cap, || {
            format!("{resource:?} passed its cap of {cap}")
        });
    }

    pub fn give_back(&mut self, resource: Resource, amount: usize) {
        *self.in_use.entry(resource).or_default() -= amount;
    }

    pub fn note_served(&mut self, key: usize) {
        if self.keys[key].served_as.is_none() {
            self.keys[key].served_as = Some(self.keys_served);
            self.keys_served += 1;
        }
    }

    pub fn is_throttle_paused(&self) -> bool {
        self.throttle_opens.is_some_and(|opens| Instant::now() < opens)
    }

    pub fn ensure(&mut self, holds: bool, violation: impl FnOnce() -> String) {
        self.violations.extend((!holds).then(violation));
    }
}

/// The recent events under a rate.
#[derive(Debug, Default)]
pub struct Window(VecDeque<Instant>);

impl Window {
    pub fn add(&mut self, amount: u32, ticks: u32) {
        self.0.retain(|event| event.elapsed() < ticks * TICK);
        self.0.extend((0..amount).map(|_| Instant::now()));
    }

    pub fn count(&self, ticks: u32) -> u32 {
        self.0.iter().filter(|event| event.elapsed() < ticks * TICK).count() as u32
    }
}
