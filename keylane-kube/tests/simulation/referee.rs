//! The safety rules. One thread runs everything, so the referee sees all steps in their true order.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use keylane_kube::replicas::Fence;
use keylane_kube::testing::Revision;
use kube::ResourceExt;
use parking_lot::Mutex;

use crate::job::Job;
use crate::log::{NOW, stamp};
use crate::scenario::Scenario;

/// A reconcile waits 30 s for the writes of the last one, by a clock that may be a tenth fast.
const SURE_WAIT_FOR_WRITES: Duration = Duration::from_secs(26);

#[derive(Clone, Default)]
pub struct Referee(Arc<Mutex<Records>>);

#[derive(Default)]
pub struct Records {
    pub violations: Vec<String>,
    pub trace: Vec<String>,
    pub counts: BTreeMap<&'static str, u64>,
    /// The latest run on each name of a job or a tenant, and on each key of a lock.
    owners: BTreeMap<String, Owner>,
    /// By name and UID. The server's UIDs grow, so the objects of a name are in their order.
    lives: BTreeMap<String, BTreeMap<String, Life>>,
    /// The token under which each child was known to be created, and when.
    children: BTreeMap<String, (u64, Duration)>,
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
        let mut records = self.referee.0.lock();
        let (subject, ours, latest) = (&self.subject, self.owner, records.owners[&self.subject]);
        records.require(latest == ours, || format!("{subject}: {ours:?} went on after {latest:?}"));
    }

    /// No child is created twice: a new leader's cache has it, and its creator's next run waits for it.
    pub fn begin_to_create(&self, child: &str) {
        self.referee.note("create", child);
        let mut records = self.referee.0.lock();
        let may_be_unseen = records.children.get(child).is_none_or(|(token, at)| {
            *token == self.owner.token && NOW.get().0 >= *at + SURE_WAIT_FOR_WRITES
        });
        records.require(may_be_unseen, || format!("{child} was created a second time"));
    }

    pub fn created(&self, child: &str) {
        self.referee.0.lock().children.insert(child.to_owned(), (self.owner.token, NOW.get().0));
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
    pub fn note(&self, what: &'static str, details: impl std::fmt::Display) {
        tracing::debug!("{what} {details}");
        let mut records = self.0.lock();
        records.trace.push(format!("{} {what} {details}", stamp()));
        *records.counts.entry(what).or_default() += 1;
    }

    pub fn violation(&self, what: String) {
        self.0.lock().require(false, || what);
    }

    pub fn has_violations(&self) -> bool {
        !self.0.lock().violations.is_empty()
    }

    pub fn take_records(&self) -> Records {
        std::mem::take(&mut self.0.lock())
    }

    /// Tokens grow: they never fall, and they rise whenever the subject moves to another process.
    fn begin(&self, subject: String) -> Run {
        let mut records = self.0.lock();
        let token = Fence::current().expect("every run has a fence").token();
        let owner = Owner { run: records.trace.len(), process: NOW.get().1.unwrap(), token };
        if let Some(last) = records.owners.insert(subject.clone(), owner) {
            let grew = token > last.token || token == last.token && owner.process == last.process;
            records.require(grew, || format!("{subject}: the token of {owner:?} after {last:?}"));
        }
        Run { referee: self.clone(), subject, owner }
    }

    pub fn lock(&self, key: String) -> Run {
        self.note("lock", &key);
        self.begin(key)
    }

    pub fn tenant(&self, name: &str) -> Run {
        self.note("tenant", name);
        self.begin(name.to_owned())
    }

    /// No object is reconciled once its last run has begun.
    pub fn reconcile(&self, job: &Job) -> Run {
        self.note("reconcile", describe(job));
        let run = self.begin(job.name_any());
        let mut records = self.0.lock();
        let life = records.life(job);
        life.was_reconciled = true;
        let is_alive = life.last_run_by.is_none();
        records
            .require(is_alive, || format!("{} was reconciled after its last run", describe(job)));
        run
    }

    /// A last run comes on one process, until it succeeds, and before any successor's reconcile.
    pub fn last_run(&self, job: &Job) -> Run {
        self.note("last run", describe(job));
        let run = self.begin(job.name_any());
        let (mut records, process) = (self.0.lock(), run.owner.process);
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
        self.0.lock().life(job).last_run_succeeded = true;
    }

    /// The rules that only the server's own record can settle.
    pub fn check_history(&self, scenario: &Scenario, history: &[Revision<Job>]) {
        let mut records = self.0.lock();
        let (mut running, mut existing) = (BTreeSet::new(), BTreeMap::new());
        for Revision { number, object: job, deleted, .. } in history {
            if job.is_running() && !deleted {
                running.insert(job.uid());
            } else {
                running.remove(&job.uid());
            }
            let count = running.len();
            records
                .require(count <= scenario.limit, || format!("{count} ran at revision {number}"));

            existing.insert(job.uid(), job);
            if *deleted {
                existing.remove(&job.uid());
                let life = records.life(job);
                let is_lost = scenario.is_calm && life.was_reconciled && !life.last_run_succeeded;
                records.require(!is_lost, || format!("the last run of {} was lost", describe(job)));
            }
        }
        for job in existing.into_values() {
            let is_spared = records.life(job).last_run_by.is_none();
            records.require(is_spared, || format!("{} lives, and had a last run", describe(job)));
        }
    }
}

fn describe(job: &Job) -> String {
    let (uid, revision) = (job.uid().unwrap(), job.resource_version().unwrap());
    format!("{} #{} at {revision}", job.name_any(), uid.trim_start_matches(['0', '-']))
}
