//! Clients that each follow the rule, and one backend that they share.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::f64::consts::TAU;
use std::time::Duration;

use fastrand::Rng;

use crate::pace::adaptive::{Adaptive, Answer, Call, Tuner};
use crate::time::Tick;

const BOUNDS: Adaptive = Adaptive::between(1, 512);
const START: usize = 8;
/// A key that is refused runs again after so many others, unless the rule wants it sooner.
const BACKLOG: usize = 1000;

#[derive(Debug, Clone, Copy)]
pub struct Backend {
    pub capacity: usize,
    /// What is beyond the capacity is refused, or else queued.
    pub refuses: bool,
    pub mean_call: Duration,
    /// The calls are log-normal, with this standard deviation of the logarithm.
    pub tail: f64,
    /// The shares of calls that fail at once whatever the load: with an error, and as overloaded.
    pub broken: [f64; 2],
    /// The share of calls that are overloaded whatever the load, and not known to be so.
    pub background: f64,
    /// Their keys run again as those of refused calls do, and may then succeed.
    pub background_passes: bool,
    /// The share of runs that succeed without reaching the backend.
    pub no_ops: f64,
    pub no_op_time: Duration,
    /// The time of a refusal or an error, as a share of the mean call.
    pub refusal_share: f64,
    pub quota: Option<Quota>,
    /// The calls of a run that is no no-op. It ends with the first that is refused.
    pub calls_in_a_run: u8,
    /// The mean time that a run spends elsewhere before each call, as a share of the mean call.
    pub preparation: f64,
}

/// A token bucket in front of the backend. A call that finds it empty is refused.
#[derive(Debug, Clone, Copy)]
pub struct Quota {
    pub interval: Duration,
    pub burst: u32,
}

impl Backend {
    /// One that queues, and takes about a second for a call.
    pub fn serving(capacity: usize) -> Self {
        Self {
            capacity,
            refuses: false,
            mean_call: Duration::from_secs(1),
            tail: 0.3,
            broken: [0.0; 2],
            background: 0.0,
            background_passes: false,
            no_ops: 0.0,
            no_op_time: Duration::from_millis(5),
            refusal_share: 0.05,
            quota: None,
            calls_in_a_run: 1,
            preparation: 0.0,
        }
    }

    pub fn random(rng: &mut Rng) -> Self {
        let capacity = 400_f64.powf(rng.f64()).round() as usize;
        Self {
            refuses: rng.bool(),
            mean_call: Duration::from_millis(10).mul_f64(12_000_f64.powf(rng.f64())),
            tail: [0.0, 0.3, 0.6, 1.0][rng.usize(..4)],
            broken: [(); 2].map(|()| if rng.bool() { 0.0 } else { 0.2 * rng.f64() }),
            ..Self::serving(capacity)
        }
    }

    fn refusal_time(&self) -> Duration {
        self.mean_call.mul_f64(self.refusal_share)
    }

    fn call_time(&self, rng: &mut Rng) -> Duration {
        let normal = (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (TAU * rng.f64()).cos();
        self.mean_call.mul_f64((self.tail * normal - self.tail * self.tail / 2.0).exp())
    }
}

/// What a stretch of the simulation came to.
#[derive(Debug, Clone, Copy)]
pub struct Figures {
    /// The share of the backend's capacity that was in use.
    pub throughput: f64,
    pub refused: f64,
    /// How many calls were served, and how many refused.
    pub counts: (usize, usize),
    /// The mean time of a served call, against its time on an idle backend.
    pub slowdown: f64,
    /// The calls of the client that was served least, against an equal share.
    pub least_share: f64,
}

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    /// Its next call has yet to reach the backend.
    Preparing,
    Served,
    Refused,
    /// It ends with this answer, whatever the load.
    Other(Answer),
}

#[derive(Clone, Copy)]
struct Flight {
    client: usize,
    call: Call,
    fate: Fate,
    is_retry: bool,
    calls_left: u8,
}

/// A client's keys that have been overloaded.
#[derive(Default)]
struct Keys {
    runs: usize,
    /// For each, the run that it waits for, and whether it is sure to make a call.
    retries: VecDeque<(usize, bool)>,
}

pub struct Simulation {
    pub backend: Backend,
    /// The most calls that a client has to make at once.
    pub demand: usize,
    pub clients: Vec<Tuner>,
    /// The clients are queues. Otherwise they are limits, which know that each run is a call and no more.
    pub has_keys: bool,
    keys: Vec<Keys>,
    rng: Rng,
    now: Tick,
    flights: Vec<Flight>,
    unused: Vec<usize>,
    ends: BinaryHeap<Reverse<(Tick, u64, usize)>>,
    /// Calls that end at one moment do so in the order in which they were served.
    last_served: u64,
    serving: usize,
    queued: VecDeque<usize>,
    /// When the quota's bucket will be full.
    refilled_at: Tick,
}

impl Simulation {
    pub fn new(backend: Backend, clients: usize, rng: Rng) -> Self {
        let keys = (0..clients).map(|_| Keys::default()).collect();
        let clients = (0..clients).map(|_| Tuner::new(BOUNDS, START)).collect();
        let (demand, (now, flights, unused, ends, last_served, serving, queued)) =
            (usize::MAX, Default::default());
        Self {
            backend,
            demand,
            clients,
            has_keys: true,
            keys,
            rng,
            now,
            flights,
            unused,
            ends,
            last_served,
            serving,
            queued,
            refilled_at: Tick::START,
        }
    }

    pub fn add_client(&mut self) {
        self.clients.push(Tuner::new(BOUNDS, START));
        self.keys.push(Keys::default());
    }

    pub fn restart_client(&mut self, client: usize) {
        self.clients[client].restart_at(START);
        self.keys[client] = Keys::default();
    }

    /// Plays a resync of so many no-ops, and returns the limit that the first client has then.
    pub fn play_no_ops(&mut self, runs: usize) -> usize {
        let usual = std::mem::replace(&mut self.backend.no_ops, 1.0);
        for _ in 0..runs {
            self.begin_calls();
            self.now = self.ends.peek().unwrap().0.0;
            self.end_step();
        }
        self.backend.no_ops = usual;
        self.clients[0].limit()
    }

    pub fn play_calls(&mut self, calls: usize) -> Figures {
        self.play(|served, _| served >= calls)
    }

    pub fn play_seconds(&mut self, seconds: u64) -> Figures {
        let end = self.now.after(Duration::from_secs(seconds));
        self.play(|_, now| now >= end)
    }

    fn play(&mut self, is_over: impl Fn(usize, Tick) -> bool) -> Figures {
        let (start, mut shares) = (self.now, vec![0; self.clients.len()]);
        let (mut served, mut refused, mut time_served, mut time_queued) = (0, 0, 0.0, 0.0);
        while !is_over(served, self.now) {
            let next_probe = self.begin_calls();
            let next_end = self.ends.peek().map_or(Tick::NEVER, |&Reverse((end, ..))| end);
            let elapsed = next_end.min(next_probe).since(self.now).as_secs_f64();
            time_served += self.serving as f64 * elapsed;
            time_queued += self.queued.len() as f64 * elapsed;
            self.now = next_end.min(next_probe);
            if self.now == next_end {
                let Flight { client, fate, .. } = self.end_step();
                served += usize::from(fate == Fate::Served);
                shares[client] += usize::from(fate == Fate::Served);
                refused += usize::from(fate == Fate::Refused);
            }
        }
        let room = self.backend.capacity as f64 * self.now.since(start).as_secs_f64();
        Figures {
            throughput: time_served / room,
            refused: refused as f64 / (served + refused) as f64,
            counts: (served, refused),
            slowdown: 1.0 + time_queued / time_served,
            least_share: (shares.iter().min().unwrap() * shares.len()) as f64 / served as f64,
        }
    }

    /// Returns when a client that waits out an outage may go on.
    fn begin_calls(&mut self) -> Tick {
        let mut next_probe = Tick::NEVER;
        for client in 0..self.clients.len() {
            while self.clients[client].has_room() && self.clients[client].in_flight() < self.demand
            {
                if self.clients[client].next_start() > self.now {
                    next_probe = next_probe.min(self.clients[client].next_start());
                    break;
                }
                self.begin_call(client);
            }
        }
        while self.serving < self.backend.capacity {
            let Some(index) = self.queued.pop_front() else { break };
            self.serving += 1;
            let time = self.backend.call_time(&mut self.rng);
            self.end_after(time, index);
        }
        next_probe
    }

    fn begin_call(&mut self, client: usize) {
        let Backend { broken: [errors, overloads], background, no_ops, .. } = self.backend;
        let keys = &mut self.keys[client];
        keys.runs += 1;
        let is_due = keys.retries.front().is_some_and(|&(due, _)| due <= keys.runs);
        let retry = if is_due { keys.retries.pop_front() } else { None };
        let no_ops = if retry.is_some_and(|(_, calls)| calls) { 0.0 } else { no_ops };
        let fate = match self.rng.f64() {
            luck if luck < errors => Fate::Other(Answer::Failed),
            luck if luck < errors + overloads => Fate::Other(Answer::OverloadedAgain),
            luck if luck >= 1.0 - background => Fate::Other(Answer::Overloaded),
            luck if luck >= 1.0 - background - no_ops => Fate::Other(Answer::Served),
            _ => Fate::Preparing,
        };
        let (call, calls_left) =
            (self.clients[client].begin(self.now), self.backend.calls_in_a_run);
        let flight = Flight { client, call, fate, is_retry: retry.is_some(), calls_left };
        let index = self.unused.pop().unwrap_or(self.flights.len());
        match self.flights.get_mut(index) {
            Some(unused) => *unused = flight,
            None => self.flights.push(flight),
        }
        match fate {
            Fate::Preparing => self.prepare(index),
            Fate::Other(Answer::Served) => self.end_after(self.backend.no_op_time, index),
            _ => self.end_after(self.backend.refusal_time(), index),
        }
    }

    fn prepare(&mut self, index: usize) {
        self.flights[index].fate = Fate::Preparing;
        if self.backend.preparation == 0.0 {
            return self.reach_backend(index);
        }
        let share = self.backend.preparation * (0.5 + self.rng.f64());
        self.end_after(self.backend.mean_call.mul_f64(share), index);
    }

    fn reach_backend(&mut self, index: usize) {
        let is_full = self.serving + self.queued.len() >= self.backend.capacity;
        self.flights[index].calls_left -= 1;
        if (self.backend.refuses && is_full) || !self.take_token() {
            self.flights[index].fate = Fate::Refused;
            self.end_after(self.backend.refusal_time(), index);
        } else {
            self.flights[index].fate = Fate::Served;
            self.queued.push_back(index);
        }
    }

    fn take_token(&mut self) -> bool {
        let Some(Quota { interval, burst }) = self.backend.quota else { return true };
        let refilled_at = self.refilled_at.max(self.now).after(interval);
        let has_token = refilled_at.since(self.now) <= interval * burst;
        if has_token {
            self.refilled_at = refilled_at;
        }
        has_token
    }

    fn end_after(&mut self, time: Duration, index: usize) {
        self.last_served += 1;
        self.ends.push(Reverse((self.now.after(time), self.last_served, index)));
    }

    /// Returns the run as it was during the step that has ended.
    fn end_step(&mut self) -> Flight {
        let Reverse((.., index)) = self.ends.pop().unwrap();
        let flight = self.flights[index];
        self.serving -= usize::from(flight.fate == Fate::Served);
        match flight.fate {
            Fate::Preparing => self.reach_backend(index),
            Fate::Served if flight.calls_left > 0 => self.prepare(index),
            Fate::Served => self.end_run(index, Answer::Served),
            Fate::Refused => self.end_run(index, Answer::Overloaded),
            Fate::Other(answer) => self.end_run(index, answer),
        }
        flight
    }

    fn end_run(&mut self, index: usize, answer: Answer) {
        let flight = self.flights[index];
        self.unused.push(index);
        let (tuner, keys) = (&mut self.clients[flight.client], &mut self.keys[flight.client]);
        let reported = match answer {
            Answer::Served if !self.has_keys => Answer::ServedCall,
            Answer::Served if flight.is_retry => Answer::Recovered,
            Answer::Overloaded if flight.is_retry => Answer::OverloadedAgain,
            answer => answer,
        };
        tuner.end(flight.call, reported, self.now);
        let calls = flight.fate == Fate::Refused;
        if self.has_keys
            && answer == Answer::Overloaded
            && (calls || self.backend.background_passes)
        {
            if !flight.is_retry && tuner.wants_retry() {
                keys.retries.push_front((keys.runs + 2, calls));
            } else {
                keys.retries.push_back((keys.runs + BACKLOG, calls));
            }
        }
        assert_eq!(BOUNDS.clamp(tuner.limit()), tuner.limit());
    }
}
