//! A second controller, written in the obvious way, which is right only if no cache is ever behind.
//!
//! Each tenant, a ConfigMap, has one machine in the backend and one Secret, under a finalizer. The
//! reconciler makes a machine unless the tenant names one, and a Secret unless it finds one. Its
//! writes carry no version, and each Secret has a new name, so the server stops no duplicate.

use std::collections::BTreeSet;
use std::sync::Arc;

use fastrand::Rng;
use futures::StreamExt;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use keylane_kube::{Action, Controller, ControllerBuilder, Index, Source, finalizer, wrote};
use kube::api::{DeleteParams, ListParams, ObjectMeta, Patch, PatchParams, PostParams};
use kube::runtime::finalizer::{Error, Event};
use kube::runtime::watcher;
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use crate::backend::Backend;
use crate::job::{Job, NAMESPACE};
use crate::referee::{Referee, Run};
use crate::scenario::{Scenario, up_to};

const FINALIZER: &str = "keylane.example/tenant";

pub struct Context {
    scenario: Scenario,
    tenants: Api<ConfigMap>,
    secrets: Api<Secret>,
    /// Only a reconciler on a tracked client may read a related store.
    cached_secrets: Option<Index<Secret, String>>,
    backend: Backend,
    referee: Referee,
}

/// It has `jobs` only so that two controllers share a watch.
pub fn controller(
    scenario: Scenario,
    client: Client,
    config: watcher::Config,
    jobs: Source<Job>,
    backend: Backend,
    referee: Referee,
    seed: u64,
) -> (ControllerBuilder<ConfigMap>, Arc<Context>) {
    let (lease, secrets) = (scenario.lease, Api::namespaced(client.clone(), NAMESPACE));
    let tenants = Api::namespaced(client, NAMESPACE);
    let timeout = if scenario.is_impatient { lease / 4 } else { lease };
    let builder = Controller::builder(tenants.clone(), config.clone())
        .watches_source(jobs, |_| None)
        .queue(|queue| queue.timeout(timeout).backoff(scenario.backoff()).seed(seed));
    let (builder, cached_secrets) = if scenario.is_tracked {
        // New Secrets are always slow to show, so that a hand-over often finds one missing.
        let source = Source::new(secrets.clone(), config).wrap(move |events| {
            events.then(move |event| async move {
                if matches!(event, Ok(watcher::Event::Apply(_))) {
                    sleep(lease / 5).await;
                }
                event
            })
        });
        let index = source.index(|secret| [tenant_of(secret).to_owned()]);
        let builder = if seed.is_multiple_of(2) {
            builder.owns_source(source)
        } else {
            builder.reads(source)
        };
        (builder, Some(index))
    } else {
        (builder.owns(secrets.clone(), config), None)
    };
    (builder, Arc::new(Context { scenario, tenants, secrets, cached_secrets, backend, referee }))
}

pub fn machine_of(tenant: &ConfigMap) -> Option<&str> {
    tenant.data.as_ref()?.get("machine").map(String::as_str)
}

/// Its UID.
pub fn tenant_of(secret: &Secret) -> &str {
    &secret.owner_references()[0].uid
}

pub async fn reconcile(
    tenant: Arc<ConfigMap>,
    context: Arc<Context>,
) -> Result<Action, Error<kube::Error>> {
    let uid = tenant.uid().unwrap();
    let cached = context
        .cached_secrets
        .as_ref()
        .map(|index| BTreeSet::from_iter(index.get(&uid).iter().map(|secret| secret.name_any())));
    let run = context.referee.tenant(&tenant, cached.clone());
    finalizer(&context.tenants, FINALIZER, tenant, async |event| {
        let secrets = match cached {
            Some(cached) => cached,
            None => context.list_secrets(&uid).await?,
        };
        run.step();
        match event {
            Event::Apply(tenant) if machine_of(&tenant).is_none() => {
                context.make_machine(&tenant, &run).await?
            }
            Event::Apply(tenant) if secrets.is_empty() => {
                context.make_secret(&tenant, &run).await?
            }
            Event::Apply(_) => return Ok(Action::done()),
            Event::Cleanup(_) => {
                return context.clean_up(&uid, &secrets).await.map(|()| Action::done());
            }
        }
        Ok(Action::advance())
    })
    .await
}

impl Context {
    async fn list_secrets(&self, uid: &str) -> kube::Result<BTreeSet<String>> {
        let all = self.secrets.list(&ListParams::default()).await?;
        Ok(all.iter().filter(|secret| tenant_of(secret) == uid).map(Secret::name_any).collect())
    }

    async fn make_machine(&self, tenant: &ConfigMap, run: &Run) -> kube::Result<()> {
        let uid = tenant.uid().unwrap();
        let machine = self.backend.create(&uid);
        self.referee.record("machine", &machine);
        sleep(self.scenario.lease / 20).await;
        run.step();
        let patch = Patch::Merge(json!({"metadata": {"uid": uid}, "data": {"machine": machine}}));
        let written =
            self.tenants.patch(&tenant.name_any(), &PatchParams::default(), &patch).await?;
        if self.scenario.calls_wrote {
            wrote(&written);
        }
        Ok(())
    }

    async fn make_secret(&self, tenant: &ConfigMap, run: &Run) -> kube::Result<()> {
        let name = format!("secret-{}", run.number());
        self.referee.record("create", &name);
        let owner_references = Some(Vec::from_iter(tenant.controller_owner_ref(&())));
        let metadata = ObjectMeta { name: Some(name), owner_references, ..Default::default() };
        let secret = Secret { metadata, ..Default::default() };
        // Only a tracked client tells the controller of a write that the reconciler itself gives up on.
        let Scenario { is_impatient, is_tracked, lease, .. } = self.scenario;
        let patience = if is_impatient && is_tracked { lease / 15 } else { 2 * lease };
        let created = timeout(patience, self.secrets.create(&PostParams::default(), &secret))
            .await
            .map_err(|elapsed| kube::Error::Service(elapsed.into()))??;
        if self.scenario.calls_wrote {
            wrote(&created);
        }
        Ok(())
    }

    async fn clean_up(&self, uid: &str, secrets: &BTreeSet<String>) -> kube::Result<()> {
        self.referee.record("cleanup", uid);
        if !self.scenario.forgets_machines {
            self.backend.destroy_all(uid);
        }
        for name in secrets {
            match self.secrets.delete(name, &DeleteParams::default()).await {
                Err(kube::Error::Api(status)) if status.code == 404 => {}
                deleted => _ = deleted?,
            }
        }
        Ok(())
    }
}

/// Creates, edits and deletes tenants, and takes Secrets away, for as long as the jobs are edited.
pub async fn use_tenants(client: Client, scenario: Scenario, mut rng: Rng) {
    let secrets = Api::<Secret>::namespaced(client.clone(), NAMESPACE);
    let (tenants, end) = (Api::namespaced(client, NAMESPACE), Instant::now() + scenario.duration);
    while Instant::now() < end {
        let name = format!("tenant-{}", rng.u8(..5));
        match rng.u8(..8) {
            0 => {
                if let Some(secret) =
                    rng.choice(secrets.list(&ListParams::default()).await.unwrap().items)
                {
                    _ = secrets.delete(&secret.name_any(), &DeleteParams::default()).await;
                }
            }
            1 | 2 => {
                let edit = Patch::Merge(json!({"data": {"edit": rng.u32(..).to_string()}}));
                _ = tenants.patch(&name, &PatchParams::default(), &edit).await;
            }
            _ if tenants.delete(&name, &DeleteParams::default()).await.is_ok() => {}
            _ => {
                let metadata = ObjectMeta { name: Some(name), ..Default::default() };
                let tenant = ConfigMap { metadata, ..Default::default() };
                tenants.create(&PostParams::default(), &tenant).await.unwrap();
            }
        }
        sleep(up_to(scenario.lease / 5, &mut rng)).await;
    }
}

/// Nothing once no tenant is being deleted, each has its machine and its Secret, and nothing of
/// another is left.
pub async fn unfinished(client: Client, backend: &Backend) -> Vec<String> {
    let all = Default::default();
    let tenants = Api::<ConfigMap>::namespaced(client.clone(), NAMESPACE).list(&all).await.unwrap();
    let secrets = Api::<Secret>::namespaced(client, NAMESPACE).list(&all).await.unwrap();
    let machines = backend.existing();
    let lack = |tenant: &ConfigMap| {
        let lack = if tenant.metadata.deletion_timestamp.is_some() {
            "is terminating"
        } else if machine_of(tenant).is_none_or(|machine| !machines.contains_key(machine)) {
            "has no machine"
        } else if !secrets.iter().any(|secret| tenant_of(secret) == tenant.uid().unwrap()) {
            "has no Secret"
        } else {
            return None;
        };
        Some(format!("{} {lack}", tenant.name_any()))
    };
    let living = BTreeSet::from_iter(tenants.iter().filter_map(ResourceExt::uid));
    let children = secrets.iter().map(|secret| (secret.name_any(), tenant_of(secret).to_owned()));
    let leaked = children.chain(machines.clone()).filter(|(_, tenant)| !living.contains(tenant));
    let leaked = leaked.map(|(name, _)| format!("{name} has leaked"));
    tenants.iter().filter_map(lack).chain(leaked).collect()
}
