//! What each replica runs: an operator written as the docs advise, which tells the referee of every
//! step that it takes.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Context as _;
use fastrand::Rng;
use keylane_kube::replicas::{ClusterLimit, ClusterLock, Election, Replica};
use keylane_kube::{
    Action, Controller, ControllerBuilder, Handle, Health, Manager, Object, ObjectKey,
    ProvisioningLimit, Source, track_writes, wrote,
};
use kube::api::{Patch, PatchParams};
use kube::runtime::watcher;
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::backend::Backend;
use crate::job::{Job, NAMESPACE};
use crate::referee::{Referee, Run};
use crate::scenario::{Mode, Scenario, up_to};
use crate::{gadgets, tenants};

enum Limit {
    Local(ProvisioningLimit<ObjectKey>),
    Cluster(ClusterLimit),
}

pub struct Operator {
    scenario: Scenario,
    jobs: Api<Job>,
    limit: Limit,
    locks: Option<ClusterLock>,
    handles: OnceLock<Vec<Handle>>,
    referee: Referee,
    rng: Mutex<Rng>,
}

/// How the world reaches into one process.
#[derive(Default)]
pub struct Controls {
    pub shutdown: CancellationToken,
    pub operator: OnceLock<Arc<Operator>>,
}

pub async fn main(
    scenario: Scenario,
    client: Client,
    backend: Backend,
    referee: Referee,
    controls: Arc<Controls>,
    mut rng: Rng,
) -> anyhow::Result<()> {
    let Scenario { lease, .. } = scenario;
    let client = if scenario.is_tracked { track_writes(client) } else { client };
    let replica = Replica::new(client.clone(), NAMESPACE)
        .lease_duration(lease)
        .seed_for_simulation(rng.u64(..));
    let jobs = Api::namespaced(client.clone(), NAMESPACE);
    let config = watcher::Config::default().page_size(rng.u32(3..20));
    let config = match (scenario.allows_stale_lists, rng.bool()) {
        (true, true) => config.any_semantic(),
        (true, false) => config.streaming_lists(),
        (false, _) => config,
    };
    let (source, backoff) = (Source::new(jobs.clone(), config.clone()), scenario.backoff());
    let election = Election::new(&replica, "jobs");
    let mut builder = Controller::for_source(source.clone())
        .queue(|queue| queue.concurrency(scenario.concurrency).backoff(backoff).seed(rng.u64(..)))
        .slot_grace(lease / 2)
        .graceful_shutdown_on(controls.shutdown.clone().cancelled_owned());
    if !scenario.is_calm {
        builder = builder.shutdown_timeout(lease);
    }

    let limit = if scenario.has_cluster_limit {
        let limit = ClusterLimit::open(&replica, "jobs", scenario.limit).await?;
        builder = builder.cluster_limit(limit.clone(), Job::is_running);
        Limit::Cluster(limit)
    } else {
        let limit = ProvisioningLimit::new(scenario.limit);
        builder = builder.limit(limit.clone(), Job::is_running);
        Limit::Local(limit)
    };
    let locks = match scenario.has_locks {
        true => Some(ClusterLock::open(&replica, "racks").await?),
        false => None,
    };
    let gadgets = scenario.has_gadgets.then(|| {
        let (builder, context) = gadgets::controller(
            scenario,
            client.clone(),
            config.clone(),
            referee.clone(),
            rng.u64(..),
        );
        in_mode(builder, scenario.mode, &replica, &election, "gadgets")
            .build()
            .map(|it| (it, context))
    });
    let tenants = scenario.has_tenants.then(|| {
        let (referee, seed) = (referee.clone(), rng.u64(..));
        let (builder, context) =
            tenants::controller(scenario, client, config, source, backend, referee, seed);
        in_mode(builder, scenario.mode, &replica, &election, "tenants")
            .build()
            .map(|it| (it, context))
    });
    let (handles, rng) = (OnceLock::new(), Mutex::new(rng));
    let operator = Arc::new(Operator { scenario, jobs, limit, locks, handles, referee, rng });
    if scenario.has_last_runs {
        let operator = operator.clone();
        builder = builder.on_delete(move |job| last_run(job, operator.clone()));
    }
    let controller = in_mode(builder, scenario.mode, &replica, &election, "jobs").build()?;
    controls.operator.get_or_init(|| operator.clone());
    if tenants.is_none() && gadgets.is_none() {
        operator.handles.get_or_init(|| vec![controller.handle()]);
        return Ok(controller.run(reconcile, operator).await?);
    }
    let mut manager = Manager::new().add(controller, reconcile, operator.clone());
    if let Some((tenants, context)) = tenants.transpose()? {
        manager = manager.add(tenants, tenants::reconcile, context);
    }
    if let Some((gadgets, context)) = gadgets.transpose()? {
        manager = manager.add(gadgets, gadgets::reconcile, context);
    }
    operator.handles.get_or_init(|| manager.handles());
    Ok(manager.run().await?)
}

/// The controllers of a process share one election, and each has shards of its own.
fn in_mode<K: Object<DynamicType = ()>>(
    builder: ControllerBuilder<K>,
    mode: Mode,
    replica: &Replica,
    election: &Election,
    name: &str,
) -> ControllerBuilder<K> {
    match mode {
        Mode::Alone => builder,
        Mode::Elected => builder.elected_by(election),
        Mode::Sharded => builder.sharded(replica, name),
    }
}

async fn reconcile(job: Arc<Job>, operator: Arc<Operator>) -> anyhow::Result<Action> {
    let (run, key) = (operator.referee.reconcile(&job), ObjectKey::of(&*job));
    if !job.is_done() && (!job.is_running() || operator.scenario.asks_again) {
        let refusal = match &operator.limit {
            Limit::Local(limit) => limit.admit(key).err().map(Action::wait_for),
            Limit::Cluster(limit) => limit.admit(&key).await?.err().map(Action::wait_for),
        };
        if let Some(wait) = refusal {
            return Ok(wait);
        }
    }
    if job.is_running() {
        match &operator.locks {
            None => operator.work(&[&run]).await,
            Some(locks) => {
                let rack = format!("rack-{}", job.name_any().bytes().last().unwrap() % 2);
                let guard = locks.lock(&rack).await?;
                let work = async { operator.work(&[&run, &operator.referee.lock(rack)]).await };
                guard.fence().run(work).await.context("the lock was lost")?;
            }
        }
        operator.write(&job, json!({"running": false, "done": job.spec.version})).await?;
    } else if !job.is_done() {
        run.step();
        operator.write(&job, json!({"running": true})).await?;
    }
    run.step();
    Ok(Action::done())
}

async fn last_run(job: Arc<Job>, operator: Arc<Operator>) -> anyhow::Result<()> {
    let run = operator.referee.last_run(&job);
    operator.work(&[&run]).await;
    anyhow::ensure!(operator.scenario.is_calm || operator.rng.lock().u8(..5) > 0, "it failed");
    operator.referee.last_run_succeeded(&job);
    Ok(())
}

impl Operator {
    /// Mostly short, and now and then longer than a Lease lasts.
    async fn work(&self, runs: &[&Run]) {
        let lease = self.scenario.lease;
        let pause = up_to(lease / 15, &mut self.rng.lock());
        let steps = if self.rng.lock().u8(..25) == 0 { 25 } else { 3 };
        for _ in 0..steps {
            sleep(pause).await;
            runs.iter().for_each(|run| run.step());
        }
    }

    async fn write(&self, job: &Job, status: Value) -> anyhow::Result<()> {
        let metadata = json!({"resourceVersion": job.resource_version()});
        let patch = Patch::Merge(json!({"metadata": metadata, "status": status}));
        let deadline: Duration = self.scenario.lease / 3;
        let (name, params) = (job.name_any(), PatchParams::default());
        let written = timeout(deadline, self.jobs.patch_status(&name, &params, &patch)).await??;
        if self.scenario.calls_wrote {
            wrote(&written);
        }
        Ok(())
    }

    pub fn health(&self) -> impl Iterator<Item = Health> {
        self.handles.get().into_iter().flatten().map(Handle::health)
    }

    /// What this replica still has in its queues or its limit.
    pub fn unfinished(&self) -> Option<String> {
        let (slots, waiters) = match &self.limit {
            Limit::Local(limit) => (limit.in_use(), limit.waiting()),
            Limit::Cluster(limit) => (limit.in_use(), limit.waiting()),
        };
        // Some gadgets never leave their queue.
        let handles = self.handles.get()?.iter().filter(|handle| handle.name() != "gadget");
        let stats: Vec<_> = handles.map(Handle::stats).collect();
        let keys: usize =
            stats.iter().map(|it| it.ready + it.delayed + it.waiting + it.running).sum();
        (slots + waiters + keys > 0).then(|| format!("{slots} slots, {waiters} waiters, {stats:?}"))
    }
}
