//! The safety rules. One thread runs everything, so the referee sees all steps in their true order.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use k8s_openapi::api::core::v1::ConfigMap;
use keylane_kube::replicas::Fence;
use keylane_kube::testing::{ApiServer, Revision};
use kube::ResourceExt;
use parking_lot::Mutex;

use crate::job::Job;
use crate::log::{NOW, stamp};
use crate::scenario::{Mode, Scenario};

#[derive(Clone)]
pub struct Referee {
    records: Arc<Mutex<Records>>,
    server: ApiServer,
    mode: Mode,
}

#[derive(Default)]
pub struct Records {
    pub violations: Vec<String>,
    pub trace: Vec<String>,
    pub counts: BTreeMap<&'static str, u64>,
    /// The latest run on each name of a job or a tenant, and on each key of a lock.
    owners: BTreeMap<String, Owner>,
    /// By name and UID. The server's UIDs grow, so the objects of a name are in their order.
    lives: BTreeMap<String, BTreeMap<String, Life>>,
    pub sightings: Vec<Sighting>,
    /// The version that the last reconcile of each name saw.
    versions: BTreeMap<String, u64>,
}

/// What one reconcile saw when it began.
pub struct Sighting {
    stamp: String,
    pub name: String,
    pub uid: String,
    pub version: u64,
    /// The names of its children in a related store, if it reads one.
    pub cached_children: Option<BTreeSet<String>>,
    /// The truth at that moment.
    pub server_revision: u64,
}

impl fmt::Display for Sighting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} the reconcile of {} at {}", self.stamp, self.name, self.version)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Owner {
    run: usize,
    process: usize,
    token: u64,
}

#[derive(Default)]
struct Life {
    was_reconciled: bool,
    /// The process that began its last run.
    last_run_by: Option<usize>,
    last_run_succeeded: bool,
}

/// A reconcile, a last run or the work under a lock.
pub struct Run {
    referee: Referee,
    subject: String,
    owner: Owner,
}

impl Run {
    /// One owner: no run takes a step once another has begun on the same subject.
    pub fn step(&self) {
        let mut records = self.referee.records.lock();
        let (subject, ours, latest) = (&self.subject, self.owner, records.owners[&self.subject]);
        records.require(latest == ours, || format!("{subject}: {ours:?} went on after {latest:?}"));
    }

    /// No other run has it.
    pub fn number(&self) -> usize {
        self.owner.run
    }
}

impl Records {
    fn require(&mut self, holds: bool, violation: impl FnOnce() -> String) {
        if !holds {
            self.violations.push(format!("{} {}", stamp(), violation()));
        }
    }

    fn life(&mut self, job: &Job) -> &mut Life {
        self.lives.entry(job.name_any()).or_default().entry(job.uid().unwrap()).or_default()
    }
}

impl Referee {
    pub fn new(server: &ApiServer, mode: Mode) -> Self {
        Self { records: Arc::default(), server: server.clone(), mode }
    }

    pub fn record(&self, what: &'static str, details: impl fmt::Display) {
        tracing::debug!("{what} {details}");
        let mut records = self.records.lock();
        records.trace.push(format!("{} {what} {details}", stamp()));
        *records.counts.entry(what).or_default() += 1;
    }

    pub fn violation(&self, what: String) {
        self.records.lock().require(false, || what);
    }

    pub fn has_violations(&self) -> bool {
        !self.records.lock().violations.is_empty()
    }

    pub fn take_records(&self) -> Records {
        std::mem::take(&mut self.records.lock())
    }

    /// Tokens grow: they never fall, and they rise whenever the subject moves to another process.
    fn begin(&self, subject: String) -> Run {
        let mut records = self.records.lock();
        // With no Lease there is no fence, and the processes follow one another.
        let token = match Fence::current() {
            None if self.mode == Mode::Alone => NOW.get().1.unwrap() as u64,
            fence => fence.expect("every run has a fence").token(),
        };
        let owner = Owner { run: records.trace.len(), process: NOW.get().1.unwrap(), token };
        if let Some(last) = records.owners.insert(subject.clone(), owner) {
            let grew = token > last.token || token == last.token && owner.process == last.process;
            records.require(grew, || format!("{subject}: the token of {owner:?} after {last:?}"));
        }
        Run { referee: self.clone(), subject, owner }
    }

    pub fn lock(&self, key: String) -> Run {
        self.record("lock", &key);
        self.begin(key)
    }

    /// No reconcile sees an older version than the one before it did, on whichever replica.
    fn begin_reconcile(
        &self,
        object: &impl ResourceExt,
        cached_children: Option<BTreeSet<String>>,
    ) -> Run {
        let seen = Sighting {
            stamp: stamp(),
            name: object.name_any(),
            uid: object.uid().unwrap(),
            version: object.resource_version().unwrap().parse().unwrap(),
            cached_children,
            server_revision: self.server.revision(),
        };
        let run = self.begin(seen.name.clone());
        let mut records = self.records.lock();
        let last = records.versions.insert(seen.name.clone(), seen.version).unwrap_or(0);
        records.require(last <= seen.version, || {
            format!("{} went back from {last}", describe(object))
        });
        records.sightings.push(seen);
        run
    }

    pub fn tenant(&self, tenant: &ConfigMap, cached_secrets: Option<BTreeSet<String>>) -> Run {
        self.record("tenant", format_args!("{} {cached_secrets:?}", describe(tenant)));
        self.begin_reconcile(tenant, cached_secrets)
    }

    /// No object is reconciled once its last run has begun.
    pub fn reconcile(&self, job: &Job) -> Run {
        self.record("reconcile", describe(job));
        let run = self.begin_reconcile(job, None);
        let mut records = self.records.lock();
        let life = records.life(job);
        life.was_reconciled = true;
        let is_alive = life.last_run_by.is_none();
        records
            .require(is_alive, || format!("{} was reconciled after its last run", describe(job)));
        run
    }

    /// A last run comes on one process, until it succeeds, and before any successor's reconcile.
    pub fn last_run(&self, job: &Job) -> Run {
        self.record("last run", describe(job));
        let run = self.begin(job.name_any());
        let (mut records, process) = (self.records.lock(), run.owner.process);
        let life = records.life(job);
        let is_first =
            *life.last_run_by.get_or_insert(process) == process && !life.last_run_succeeded;
        records.require(is_first, || format!("{} had a second last run", describe(job)));
        let mut successors = records.lives[&job.name_any()].range(job.uid().unwrap()..).skip(1);
        let is_late = successors.any(|(_, life)| life.was_reconciled);
        records.require(!is_late, || {
            format!("{} had its last run after its successor", describe(job))
        });
        run
    }

    pub fn last_run_succeeded(&self, job: &Job) {
        self.records.lock().life(job).last_run_succeeded = true;
    }

    /// Only deleted objects have had a last run. With no faults and a successor to hand over to,
    /// all of them have.
    pub fn check_last_runs(&self, scenario: &Scenario) {
        let history = self.server.history::<Job>();
        let loses_none = scenario.is_calm && self.mode != Mode::Alone;
        let (mut records, mut existing) = (self.records.lock(), BTreeMap::new());
        for Revision { object: job, deleted, .. } in &history {
            existing.insert(job.uid(), job);
            if *deleted {
                existing.remove(&job.uid());
                let life = records.life(job);
                let is_lost = loses_none && life.was_reconciled && !life.last_run_succeeded;
                records.require(!is_lost, || format!("the last run of {} was lost", describe(job)));
            }
        }
        for job in existing.into_values() {
            let is_spared = records.life(job).last_run_by.is_none();
            records.require(is_spared, || format!("{} lives, and had a last run", describe(job)));
        }
    }
}

fn describe(object: &impl ResourceExt) -> String {
    let (uid, revision) = (object.uid().unwrap(), object.resource_version().unwrap());
    format!("{} #{} at {revision}", object.name_any(), uid.trim_start_matches(['0', '-']))
}
