//! The backend, which counts what it is asked to do and trusts no controller to keep a cap.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use fastrand::Rng;
use tokio::time::{Instant, sleep};

use crate::sim::between;

const CALL_TIME: Duration = Duration::from_millis(50);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Tenant {
    Large,
    Medium,
    Small,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Host {
    pub tenant: Tenant,
    pub number: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Wanted,
    Provisioning,
    Ready,
}

/// A 429, with its `Retry-After`.
pub struct Busy(pub Duration);

/// The times of one host, from the start of the replay.
#[derive(Clone, Copy)]
pub struct Times {
    pub asked: Duration,
    /// From its start to its end.
    pub operation: Option<(Duration, Duration)>,
}

#[derive(Default)]
pub struct Records {
    pub hosts: BTreeMap<Host, Times>,
    pub calls: Vec<Duration>,
    pub refused: usize,
}

pub struct Cloud {
    pub start: Instant,
    /// An operation takes from half of this to all of it.
    longest_operation: Duration,
    /// From when to when it refuses every call.
    busy: (Duration, Duration),
    rng: Mutex<Rng>,
    pub records: Mutex<Records>,
}

impl Cloud {
    pub fn new(longest_operation: Duration, busy: (Duration, Duration), seed: u64) -> Self {
        let (rng, records) = (Rng::with_seed(seed).into(), Mutex::default());
        Self { start: Instant::now(), longest_operation, busy, rng, records }
    }

    pub fn ask_for(&self, host: Host) {
        let times = Times { asked: self.start.elapsed(), operation: None };
        self.records.lock().unwrap().hosts.insert(host, times);
    }

    /// Oldest first.
    pub fn list(&self, state: State) -> Vec<Host> {
        let (records, now) = (self.records.lock().unwrap(), self.start.elapsed());
        let mut hosts =
            Vec::from_iter(records.hosts.iter().filter(|(_, it)| it.state(now) == state));
        hosts.sort_by_key(|(_, times)| times.asked);
        hosts.into_iter().map(|(&host, _)| host).collect()
    }

    /// What a controller has in its own store, and so reads with no call.
    pub fn has_started(&self, host: Host) -> bool {
        self.records.lock().unwrap().hosts[&host].operation.is_some()
    }

    /// Starts the host's operation if it has none, and says how far that is.
    pub async fn provision(&self, host: Host) -> Result<State, Busy> {
        let answer = self.answer(host);
        sleep(CALL_TIME).await;
        answer
    }

    fn answer(&self, host: Host) -> Result<State, Busy> {
        let (mut records, now) = (self.records.lock().unwrap(), self.start.elapsed());
        records.calls.push(now);
        if (self.busy.0..self.busy.1).contains(&now) {
            records.refused += 1;
            return Err(Busy(self.busy.1 - now));
        }
        let (rng, longest) = (&mut self.rng.lock().unwrap(), self.longest_operation);
        let times = records.hosts.get_mut(&host).expect("somebody has asked for it");
        times.operation.get_or_insert_with(|| (now, now + between(rng, longest / 2, longest)));
        Ok(times.state(now))
    }
}

impl Times {
    pub fn state(&self, at: Duration) -> State {
        match self.operation {
            Some((_, end)) if end <= at => State::Ready,
            Some((start, _)) if start <= at => State::Provisioning,
            _ => State::Wanted,
        }
    }
}
