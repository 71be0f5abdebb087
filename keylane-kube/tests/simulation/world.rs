//! Steps the server and the replicas, restarts those that end, and brings about the incidents.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use fastrand::Rng;
use futures::future::OptionFuture;
use keylane_kube::testing::{Answered, ApiServer};
use kube::{Api, Client, ResourceExt};
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use crate::audit::audit;
use crate::backend::Backend;
use crate::job::{Job, NAMESPACE, use_jobs};
use crate::log::{NOW, PANICS};
use crate::process::{Process, paused_runtime};
use crate::referee::{Records, Referee};
use crate::scenario::{Mode, Scenario, up_to};
use crate::{faults, gadgets, tenants};

pub struct Report {
    pub scenario: Scenario,
    pub violations: Vec<String>,
    pub counts: BTreeMap<&'static str, u64>,
    pub settled_after: Duration,
    /// Every fault, run and request.
    pub trace: Vec<String>,
}

pub struct World {
    scenario: Scenario,
    rng: Rng,
    now: Duration,
    referee: Referee,
    backend: Backend,
    processes: Vec<Process>,
    started: usize,
    /// When the replacements of the processes that have died start.
    restarts: Vec<Duration>,
    /// The processes that a rolling restart has yet to stop, and when it stops the first.
    rollout: (VecDeque<usize>, Option<Duration>),
    server: ApiServer,
    client: Client,
    user: JoinHandle<()>,
    epoch: Instant,
    runtime: Runtime,
}

impl World {
    pub fn new(scenario: Scenario) -> Self {
        // The library draws its jitter from this thread's generator.
        fastrand::seed(scenario.seed);
        let (mut rng, runtime) = (Rng::with_seed(!scenario.seed), paused_runtime());
        let entered = runtime.enter();
        let (server, epoch) = (ApiServer::new(), Instant::now());
        let client = server.client();
        let jobs = use_jobs(Api::namespaced(client.clone(), NAMESPACE), scenario, rng.fork());
        let tenants = scenario
            .has_tenants
            .then(|| tenants::use_tenants(client.clone(), scenario, rng.fork()));
        let referee = Referee::new(&server, scenario.mode);
        let gadgets = scenario
            .has_gadgets
            .then(|| gadgets::use_gadgets(client.clone(), scenario, referee.clone(), rng.fork()));
        let (tenants, gadgets) = (OptionFuture::from(tenants), OptionFuture::from(gadgets));
        let user = tokio::spawn(async { _ = tokio::join!(jobs, tenants, gadgets) });
        drop(entered);
        Self {
            restarts: (0..scenario.replicas).map(|_| up_to(scenario.lease / 3, &mut rng)).collect(),
            scenario,
            rng,
            now: Duration::ZERO,
            referee,
            backend: Backend::default(),
            processes: Vec::new(),
            started: 0,
            rollout: Default::default(),
            server,
            client,
            user,
            epoch,
            runtime,
        }
    }

    pub fn run(mut self) -> Report {
        let Scenario { lease, replicas, is_calm, .. } = self.scenario;
        // About two incidents in each lease duration, and more in a large fleet.
        let ticks_between = 75 / (1 + replicas / 8);
        while !self.user.is_finished() && !self.referee.has_violations() {
            if self.rng.usize(..ticks_between) == 0 {
                if is_calm { self.begin_rollout() } else { self.incident() }
            }
            self.tick();
        }

        self.referee.record("calm", "from now on");
        self.rollout.0.truncate(usize::from(self.rollout.1.is_some()));
        for process in &mut self.processes {
            process.heal(lease);
            process.paused_until = Duration::ZERO;
        }
        let calm_since = self.now;
        while let Some(unfinished) = self.unfinished().filter(|_| !self.referee.has_violations()) {
            if self.now - calm_since > self.scenario.settling_bound() {
                self.referee.violation(format!("it has not settled: {unfinished}"));
            }
            (0..25).for_each(|_| self.tick());
        }
        if !self.referee.has_violations() {
            self.referee.check_last_runs(&self.scenario);
        }
        let settled_after = self.now - calm_since;
        self.report(settled_after)
    }

    fn tick(&mut self) {
        self.supervise();
        let Scenario { lease, is_calm, mode, .. } = self.scenario;
        self.rng.shuffle(&mut self.processes);
        self.processes.retain_mut(|process| {
            NOW.set((self.now, Some(process.number)));
            if process.heals_at.take_if(|time| *time <= self.now).is_some() {
                self.referee.record("healed", "");
                process.heal(lease);
            }
            let Some(outcome) = process.step(self.now) else { return true };
            self.referee
                .record("exit", outcome.as_ref().err().map_or(String::new(), ToString::to_string));
            if !process.is_stopping() {
                // Only a process that could not start may end by itself.
                if is_calm || outcome.is_ok() {
                    self.referee.violation(format!("it ended by itself: {outcome:?}"));
                }
                self.restarts.push(self.now + lease / 3);
            } else if mode == Mode::Alone {
                // With no Lease, nothing waits for a write of a run that was cut short in a shutdown.
                let late = if is_calm { Duration::ZERO } else { faults::LATE_COMMIT };
                self.restarts.push(self.now + late + lease / 30);
            }
            false
        });
        NOW.set((self.now, None));
        let tick = self.scenario.tick();
        self.runtime.block_on(async { tokio::time::sleep(tick).await });
        self.now += tick;
    }

    /// As a Deployment does: a new process first, and the next one while the old is still stopping.
    fn supervise(&mut self) {
        for _ in 0..self.restarts.extract_if(.., |time| *time <= self.now).count() {
            self.start_process();
        }
        let Some(&next) = self.rollout.0.front() else { return };
        let is_due = self.rollout.1.take_if(|time| *time <= self.now).is_some();
        match self.processes.iter().find(|process| process.number == next) {
            Some(old) if is_due => {
                self.referee.record("shutdown", format_args!("p{next}"));
                old.controls.shutdown.cancel();
                self.rollout.0.pop_front();
            }
            Some(_) if self.rollout.1.is_none() => {
                let lease = self.scenario.lease;
                self.rollout.1 = Some(self.now + lease / 4 + up_to(lease / 4, &mut self.rng));
                self.start_process();
            }
            Some(_) => {}
            None => {
                self.rollout.0.pop_front();
                self.rollout.1 = None;
            }
        }
    }

    fn start_process(&mut self) {
        let (number, referee) = (self.started, self.referee.clone());
        self.referee.record("start", format_args!("p{number}"));
        let process = Process::start(
            number,
            self.scenario,
            &self.server,
            self.backend.clone(),
            referee,
            &mut self.rng,
        );
        self.processes.push(process);
        self.started += 1;
    }

    fn begin_rollout(&mut self) {
        if self.scenario.mode == Mode::Alone {
            // With no Lease to keep two apart, the next one starts once this one has ended.
            for process in self.processes.iter().filter(|process| !process.is_stopping()) {
                self.referee.record("shutdown", format_args!("p{}", process.number));
                process.controls.shutdown.cancel();
            }
        } else if self.rollout.0.is_empty() {
            self.referee.record("rolling restart", "");
            let running = self.processes.iter().filter(|process| !process.is_stopping());
            self.rollout.0 = running.map(|process| process.number).collect();
        }
    }

    fn incident(&mut self) {
        if self.processes.is_empty() {
            return;
        }
        let (lease, victim) = (self.scenario.lease, self.rng.usize(..self.processes.len()));
        let until = self.now + up_to(5 * lease / 2, &mut self.rng);
        let process = &mut self.processes[victim];
        let details = format!("p{} until {until:?}", process.number);
        let what = match self.rng.u8(..16) {
            0 | 1 => {
                let killed = self.processes.swap_remove(victim);
                let is_replaced = killed.is_stopping() && self.scenario.mode != Mode::Alone;
                // What it has sent arrives before its successor starts.
                let arrived = until.max(self.now + faults::LATE_COMMIT) + lease / 30;
                self.restarts.extend((!is_replaced).then_some(arrived));
                "kill"
            }
            2 | 3 => {
                process.paused_until = until;
                "pause"
            }
            4 => return self.begin_rollout(),
            5 => {
                for process in &mut self.processes {
                    process.link.set_cut(true);
                    process.heals_at = Some(until);
                }
                "outage"
            }
            6 | 7 => {
                self.server.compact();
                self.processes.iter().for_each(|process| process.link.break_watches());
                "compaction"
            }
            _ => {
                process.heals_at = Some(until);
                faults::trouble(&process.link, self.scenario, &self.referee, &mut self.rng)
            }
        };
        self.referee.record(what, details);
        // A late write does the most harm if its object changes hands meanwhile.
        if what == faults::LATE_WRITES {
            self.begin_rollout();
        }
    }

    /// Liveness: every replica runs and is ready, one leads, every job and tenant is done, and no slot,
    /// waiter or key is left.
    fn unfinished(&self) -> Option<String> {
        let jobs = Api::<Job>::namespaced(self.client.clone(), NAMESPACE);
        let jobs = self.runtime.block_on(jobs.list(&Default::default())).unwrap();
        let jobs = jobs.iter().filter(|job| !job.is_done());
        let jobs = jobs.map(|job| format!("{} is {:?}", job.name_any(), job.status));
        let processes = self.processes.iter().filter_map(|process| {
            let unfinished = match process.controls.operator.get() {
                _ if process.is_stopping() => "is stopping".to_owned(),
                None => "is starting".to_owned(),
                Some(operator) => operator.unfinished().or_else(|| {
                    process.health().iter().find(|it| !it.is_ready()).map(|it| format!("is {it}"))
                })?,
            };
            Some(format!("p{} {unfinished}", process.number))
        });
        let restarts = self.restarts.iter().map(|_| "a process has yet to start".to_owned());
        let mut all: Vec<_> = jobs.chain(processes).chain(restarts).collect();
        all.extend(self.lack_of_leadership());
        if self.scenario.has_tenants {
            all.extend(
                self.runtime.block_on(tenants::unfinished(self.client.clone(), &self.backend)),
            );
        }
        if self.scenario.has_gadgets {
            all.extend(self.runtime.block_on(gadgets::unfinished(self.client.clone())));
        }
        (!all.is_empty()).then(|| all.join("\n"))
    }

    /// An election has one leader, with all its controllers. Shards have at least one.
    fn lack_of_leadership(&self) -> Option<String> {
        let leads = |process: &&Process| {
            let health = process.health();
            !health.is_empty() && health.iter().all(|it| it.leading)
        };
        let leaders = self.processes.iter().filter(leads).count();
        let is_led = if self.scenario.mode == Mode::Sharded { leaders > 0 } else { leaders == 1 };
        (!is_led).then(|| format!("{leaders} processes lead"))
    }

    fn report(self, settled_after: Duration) -> Report {
        let Records { mut violations, counts, mut trace, sightings, .. } =
            self.referee.take_records();
        violations.extend(audit(&self.scenario, &self.server, &self.backend, &sightings));
        violations.extend(PANICS.take());
        trace.extend(self.server.requests().iter().map(
            |Answered { request, link, code, at, .. }| {
                let (verb, name) =
                    (request.verb, request.name.as_ref().unwrap_or(&request.resource));
                format!("{:?} {link} {verb:?} {name} {code}", *at - self.epoch)
            },
        ));
        Report { scenario: self.scenario, violations, counts, settled_after, trace }
    }
}
