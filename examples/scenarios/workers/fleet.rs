//! Workers that boot, run tasks and stop, with their provisioner and two ways to tear them down.

use std::collections::BTreeMap;
use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use keylane::{Action, Phase, Pool, WorkQueue};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout_at};

use super::{Books, Flags, first_phases};
use crate::sim::{Trace, between};

const PROVISION_EVERY: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Teardown {
    /// Each scan deletes one resource of every worker that was stopping when it began.
    Scanner,
    /// A stopping worker is a key, which advances as soon as a resource is gone.
    Queue,
}

#[derive(Clone)]
pub struct Log {
    pub pending: Trace,
    pub stopping: Trace,
    /// How long each finished stop took.
    pub stops: Vec<Duration>,
}

struct Fleet {
    flags: Flags,
    teardown: Teardown,
    pool: Pool<usize>,
    to_tear_down: WorkQueue<usize>,
    /// One permit for each pending task.
    tasks: Semaphore,
    state: Mutex<State>,
}

struct State {
    rng: Rng,
    busy: usize,
    stopping: BTreeMap<usize, Stop>,
    log: Log,
}

struct Stop {
    since: Instant,
    resources_left: u32,
}

pub async fn operate(flags: &Flags, books: Books, teardown: Teardown, seed: u64) -> Log {
    let log = Log { pending: Trace::start(), stopping: Trace::start(), stops: Vec::new() };
    let state = State { rng: Rng::with_seed(seed), busy: 0, stopping: BTreeMap::new(), log };
    let fleet = Arc::new(Fleet {
        flags: flags.clone(),
        teardown,
        pool: books.open(flags),
        to_tear_down: WorkQueue::new(),
        tasks: Semaphore::new(flags.demand as usize),
        state: Mutex::new(state),
    });
    for (worker, phase) in first_phases(flags).enumerate() {
        match phase {
            Phase::Requested => drop(tokio::spawn(fleet.clone().boot(worker))),
            Phase::Running => drop(tokio::spawn(fleet.clone().carry_on(worker))),
            _ => fleet.begin_stop(worker),
        }
    }
    tokio::select! {
        biased;
        () = fleet.tear_down() => {}
        () = fleet.submit_tasks() => {}
        () = fleet.provision(books) => {}
        () = sleep(flags.duration) => {}
    }
    fleet.state.lock().log.clone()
}

impl Fleet {
    async fn submit_tasks(&self) {
        loop {
            sleep(self.flags.task_every).await;
            self.tasks.add_permits(1);
        }
    }

    async fn provision(self: &Arc<Self>, books: Books) {
        let mut names = first_phases(&self.flags).count()..;
        // The paused clock moves only once the running workers have taken their first tasks.
        sleep(Duration::from_millis(1)).await;
        loop {
            let pending = self.tasks.available_permits();
            let demand = pending + self.state.lock().busy;
            for worker in names.by_ref().take(books.to_start(&self.pool, demand as u64) as usize) {
                self.pool.request(worker, 1).expect("the books found room");
                tokio::spawn(self.clone().boot(worker));
            }
            self.state.lock().log.pending.set(pending);
            sleep(PROVISION_EVERY).await;
        }
    }

    async fn boot(self: Arc<Self>, worker: usize) {
        sleep(self.flags.boot_time).await;
        self.pool.set_phase(&worker, Phase::Running);
        self.serve(worker, self.flags.lifetime, self.task_time()).await;
    }

    /// A worker that was running at the start is some way into its life, and into its task.
    async fn carry_on(self: Arc<Self>, worker: usize) {
        let [life_left, task_left] = [self.flags.lifetime, self.task_time()]
            .map(|whole| between(&mut self.state.lock().rng, Duration::ZERO, whole));
        self.serve(worker, life_left, task_left).await;
    }

    async fn serve(&self, worker: usize, lifetime: Duration, mut task_time: Duration) {
        let end = Instant::now() + lifetime;
        while Instant::now() < end {
            let Ok(Ok(task)) = timeout_at(end, self.tasks.acquire()).await else { break };
            task.forget();
            self.state.lock().busy += 1;
            sleep(task_time).await;
            self.state.lock().busy -= 1;
            task_time = self.task_time();
        }
        self.begin_stop(worker);
    }

    fn task_time(&self) -> Duration {
        let mean = self.flags.task_time;
        between(&mut self.state.lock().rng, mean / 2, mean * 3 / 2)
    }

    fn begin_stop(&self, worker: usize) {
        self.pool.set_phase(&worker, Phase::Stopping);
        let mut state = self.state.lock();
        let stop = Stop { since: Instant::now(), resources_left: self.flags.resources };
        state.stopping.insert(worker, stop);
        state.log.stopping.add(1);
        if self.teardown == Teardown::Queue {
            self.to_tear_down.add(worker);
        }
    }

    async fn tear_down(&self) {
        match self.teardown {
            Teardown::Scanner => loop {
                let listed: Vec<_> = self.state.lock().stopping.keys().copied().collect();
                listed.iter().for_each(|&worker| self.delete_resource(worker));
                sleep(self.flags.scan_time.max(self.flags.delete_time)).await;
                listed.iter().for_each(|&worker| _ = self.release_if_bare(worker));
            },
            Teardown::Queue => self.to_tear_down.run(|worker| ready(self.reconcile(worker))).await,
        }
    }

    fn reconcile(&self, worker: usize) -> Action {
        if self.release_if_bare(worker) {
            return Action::done();
        }
        self.delete_resource(worker);
        Action::advance_after(self.flags.delete_time)
    }

    fn delete_resource(&self, worker: usize) {
        self.state.lock().stopping.entry(worker).and_modify(|stop| stop.resources_left -= 1);
    }

    /// Takes the worker off the books if it has no resource left, and says whether it did.
    fn release_if_bare(&self, worker: usize) -> bool {
        let State { stopping, log, .. } = &mut *self.state.lock();
        let Stop { since, resources_left: 0 } = stopping[&worker] else { return false };
        stopping.remove(&worker);
        log.stopping.add(-1);
        log.stops.push(since.elapsed());
        self.pool.release(&worker)
    }
}
