//! A second controller for the managed scenarios. Each tenant, a ConfigMap, has one Secret, which its
//! reconciler creates if the cache lacks it, and deletes under a finalizer.

use std::collections::BTreeSet;
use std::sync::Arc;

use fastrand::Rng;
use futures::StreamExt;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use keylane_kube::replicas::Election;
use keylane_kube::{Action, Controller, Source, finalizer, wrote};
use kube::api::{DeleteParams, ObjectMeta, PostParams};
use kube::runtime::finalizer::{Error, Event};
use kube::runtime::reflector::{ObjectRef, Store};
use kube::runtime::watcher;
use kube::{Api, Client, Resource, ResourceExt};
use tokio::time::{Instant, sleep};

use crate::job::{Job, NAMESPACE};
use crate::referee::Referee;
use crate::scenario::{Scenario, up_to};

const FINALIZER: &str = "keylane.example/secret";

pub struct Context {
    tenants: Api<ConfigMap>,
    secrets: Api<Secret>,
    cached_secrets: Store<Secret>,
    referee: Referee,
}

/// It has `jobs` only so that two controllers share a watch.
pub fn controller(
    scenario: Scenario,
    client: Client,
    config: watcher::Config,
    jobs: Source<Job>,
    election: &Election,
    referee: Referee,
    rng: &mut Rng,
) -> anyhow::Result<(Controller<ConfigMap>, Arc<Context>)> {
    let (lease, secrets) = (scenario.lease, Api::namespaced(client.clone(), NAMESPACE));
    let tenants = Api::namespaced(client, NAMESPACE);
    // New Secrets are always slow to show, so that a hand-over often finds one missing.
    let source = Source::new(secrets.clone(), config.clone()).wrap(move |events| {
        events.then(move |event| async move {
            if matches!(event, Ok(watcher::Event::Apply(_))) {
                sleep(lease / 5).await;
            }
            event
        })
    });
    let cached_secrets = source.store();
    let controller = Controller::builder(tenants.clone(), config)
        .owns_source(source)
        .watches_source(jobs, |_| None)
        .queue(|queue| queue.timeout(lease).backoff(scenario.backoff()).seed(rng.u64(..)))
        .elected_by(election)
        .build()?;
    Ok((controller, Arc::new(Context { tenants, secrets, cached_secrets, referee })))
}

pub async fn reconcile(
    tenant: Arc<ConfigMap>,
    context: Arc<Context>,
) -> Result<Action, Error<kube::Error>> {
    let Context { tenants, secrets, cached_secrets, referee } = &*context;
    let (run, name) = (referee.tenant(&tenant.name_any()), secret_name(&tenant));
    finalizer(tenants, FINALIZER, tenant, async |event| {
        run.step();
        match event {
            Event::Apply(_)
                if cached_secrets.get(&ObjectRef::new(&name).within(NAMESPACE)).is_some() =>
            {
                Ok(Action::done())
            }
            Event::Apply(tenant) => {
                run.begin_to_create(&name);
                let owner_references = Some(Vec::from_iter(tenant.controller_owner_ref(&())));
                let metadata =
                    ObjectMeta { name: Some(name.clone()), owner_references, ..Default::default() };
                let secret = Secret { metadata, ..Default::default() };
                wrote(&secrets.create(&PostParams::default(), &secret).await?);
                run.created(&name);
                Ok(Action::advance())
            }
            Event::Cleanup(_) => {
                referee.note("cleanup", &name);
                match secrets.delete(&name, &DeleteParams::default()).await {
                    Err(kube::Error::Api(status)) if status.code == 404 => Ok(Action::done()),
                    deleted => deleted.map(|_| Action::done()),
                }
            }
        }
    })
    .await
}

fn secret_name(tenant: &ConfigMap) -> String {
    format!("of-{}", tenant.uid().unwrap())
}

/// Creates tenants and deletes them, for as long as the jobs are edited.
pub async fn use_tenants(client: Client, scenario: Scenario, mut rng: Rng) {
    let (tenants, end) = (Api::namespaced(client, NAMESPACE), Instant::now() + scenario.duration);
    while Instant::now() < end {
        let name = format!("tenant-{}", rng.u8(..5));
        if tenants.delete(&name, &DeleteParams::default()).await.is_err() {
            let metadata = ObjectMeta { name: Some(name), ..Default::default() };
            let tenant = ConfigMap { metadata, ..Default::default() };
            tenants.create(&PostParams::default(), &tenant).await.unwrap();
        }
        sleep(up_to(scenario.lease / 4, &mut rng)).await;
    }
}

/// Nothing once no tenant is being deleted, each has its Secret, and no other Secret is left.
pub async fn unfinished(client: Client) -> Vec<String> {
    let all = Default::default();
    let tenants = Api::<ConfigMap>::namespaced(client.clone(), NAMESPACE).list(&all).await.unwrap();
    let secrets = Api::<Secret>::namespaced(client, NAMESPACE).list(&all).await.unwrap();
    let wanted: BTreeSet<_> = tenants.iter().map(secret_name).collect();
    let found: BTreeSet<_> = secrets.iter().map(ResourceExt::name_any).collect();
    let terminating = tenants.iter().filter(|it| it.metadata.deletion_timestamp.is_some());
    terminating
        .map(|tenant| format!("{} is terminating", tenant.name_any()))
        .chain(wanted.difference(&found).map(|name| format!("{name} is missing")))
        .chain(found.difference(&wanted).map(|name| format!("{name} has outlived its tenant")))
        .collect()
}
