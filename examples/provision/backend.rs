//! A slow, unreliable backend, which checks for itself what the controller promises.

use std::collections::HashSet;
use std::fmt;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use tokio::time::{Instant, sleep};

const HOSTS_PER_CHASSIS: u32 = 4;
/// It refuses a call beyond this many at once.
const MOST_CALLS: usize = 48;
const CALL_MILLIS: std::ops::Range<u64> = 5..15;
const PROVISIONING_MILLIS: std::ops::Range<u64> = 200..400;
/// As many calls again take effect and lose their reply.
const REFUSED_SHARE: f64 = 0.02;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Host(u32);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Chassis(u32);

impl Host {
    pub fn chassis(self) -> Chassis {
        Chassis(self.0 / HOSTS_PER_CHASSIS)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    New,
    Registered,
    Provisioning,
    Ready,
}

#[derive(Debug)]
pub enum BackendError {
    TooManyCalls,
    Failed(&'static str),
}

impl fmt::Display for BackendError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::TooManyCalls => "the backend has too many calls",
            Self::Failed(reason) => reason,
        })
    }
}

/// What the backend has seen.
#[derive(Debug, Clone, Default)]
pub struct Tally {
    pub peak_in_flight: usize,
    pub failed_calls: usize,
    pub violations: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Activity {
    Reconciling(Host),
    Calling(Chassis),
}

#[derive(Default)]
struct Records {
    states: Vec<State>,
    /// The hosts that are provisioning, and when each will be ready.
    in_flight: Vec<(Instant, Host)>,
    /// The hosts that refuse every start.
    broken: HashSet<Host>,
    ready_at: Vec<Instant>,
    under_way: HashSet<Activity>,
    tally: Tally,
}

pub struct Backend {
    hosts: u32,
    limit: usize,
    records: Mutex<Records>,
}

/// An activity that must be the only one of its kind until this is dropped.
pub struct Exclusive<'a>(&'a Backend, Activity);

impl Drop for Exclusive<'_> {
    fn drop(&mut self) {
        self.0.records().under_way.remove(&self.1);
    }
}

impl Backend {
    pub fn new(hosts: u32, limit: usize) -> Self {
        let records = Records { states: vec![State::New; hosts as usize], ..Records::default() };
        Self { hosts, limit, records: Mutex::new(records) }
    }

    pub fn hosts(&self) -> impl Iterator<Item = Host> {
        (0..self.hosts).map(Host)
    }

    pub async fn list_provisioning(&self) -> Vec<Host> {
        sleep(Duration::from_millis(CALL_MILLIS.end)).await;
        self.records().in_flight.iter().map(|&(_, host)| host).collect()
    }

    pub async fn state(&self, host: Host) -> Result<State, BackendError> {
        self.call(host, |records| records.states[host.0 as usize]).await
    }

    pub async fn register(&self, host: Host) -> Result<(), BackendError> {
        self.call(host, |records| records.states[host.0 as usize] = State::Registered).await
    }

    pub async fn start_provisioning(&self, host: Host) -> Result<(), BackendError> {
        self.call(host, |records| {
            if records.broken.contains(&host) {
                return Err(BackendError::Failed("the host does not power on"));
            }
            let time = Duration::from_millis(fastrand::u64(PROVISIONING_MILLIS));
            records.states[host.0 as usize] = State::Provisioning;
            records.in_flight.push((Instant::now() + time, host));
            let (in_flight, tally) = (records.in_flight.len(), &mut records.tally);
            tally.peak_in_flight = tally.peak_in_flight.max(in_flight);
            if in_flight > self.limit {
                tally.violations.push(format!("{in_flight} hosts provision at once"));
            }
            Ok(())
        })
        .await?
    }

    #[cfg(test)]
    pub fn break_host(&self, host: Host) {
        self.records().broken.insert(host);
    }

    /// A reconcile holds this from start to end, so that the backend can see an overlap.
    pub fn audit_reconcile(&self, host: Host) -> Exclusive<'_> {
        self.begin(Activity::Reconciling(host))
    }

    pub fn ready(&self) -> usize {
        self.records().ready_at.len()
    }

    /// When this many hosts were ready.
    pub fn time_of(&self, ready: usize) -> Option<Instant> {
        self.records().ready_at.get(ready.checked_sub(1)?).copied()
    }

    pub fn tally(&self) -> Tally {
        self.records().tally.clone()
    }

    async fn call<T>(
        &self,
        host: Host,
        effect: impl FnOnce(&mut Records) -> T,
    ) -> Result<T, BackendError> {
        let _call = self.begin(Activity::Calling(host.chassis()));
        let is_call = |activity: &&Activity| matches!(activity, Activity::Calling(_));
        let is_one_too_many = self.records().under_way.iter().filter(is_call).count() > MOST_CALLS;
        sleep(Duration::from_millis(fastrand::u64(CALL_MILLIS))).await;
        let (mut records, luck) = (self.records(), fastrand::f64());
        let reply = (luck >= REFUSED_SHARE && !is_one_too_many).then(|| effect(&mut records));
        let result = match reply {
            None if is_one_too_many => Err(BackendError::TooManyCalls),
            None => Err(BackendError::Failed("the chassis is busy")),
            Some(_) if luck < 2.0 * REFUSED_SHARE => {
                Err(BackendError::Failed("the reply was lost"))
            }
            Some(reply) => Ok(reply),
        };
        records.tally.failed_calls += usize::from(result.is_err());
        result
    }

    fn begin(&self, activity: Activity) -> Exclusive<'_> {
        let mut records = self.records();
        if !records.under_way.insert(activity) {
            records.tally.violations.push(format!("{activity:?} twice at once"));
        }
        Exclusive(self, activity)
    }

    /// The records, brought up to the present.
    fn records(&self) -> MutexGuard<'_, Records> {
        let mut guard = self.records.lock().expect("the backend does not panic");
        let records = &mut *guard;
        records.in_flight.sort_by_key(|&(ready_at, _)| ready_at);
        let now = Instant::now();
        let finished = records.in_flight.partition_point(|&(ready_at, _)| ready_at <= now);
        for (ready_at, host) in records.in_flight.drain(..finished) {
            records.states[host.0 as usize] = State::Ready;
            records.ready_at.push(ready_at);
        }
        guard
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn each_broken_promise_is_a_violation() {
        let backend = Backend::new(8, 1);
        drop([backend.audit_reconcile(Host(0)), backend.audit_reconcile(Host(0))]);
        _ = tokio::join!(backend.state(Host(1)), backend.state(Host(2)));
        while backend.tally().peak_in_flight < 2 {
            _ = backend.start_provisioning(Host(3)).await;
        }
        assert_eq!(
            backend.tally().violations,
            [
                "Reconciling(Host(0)) twice at once",
                "Calling(Chassis(0)) twice at once",
                "2 hosts provision at once",
            ]
        );
    }
}
