//! Puts the operator together: two controllers under one election, on one watch of the hosts.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use keylane_kube::replicas::{Election, Replica};
use keylane_kube::{
    Action, Controller, Index, Manager, ProvisioningLimit, Source, finalizer, track_writes,
    with_error_policy,
};
use kube::runtime::events::{Event, EventType, Recorder, Reporter};
use kube::runtime::finalizer::{Error as FinalizerError, Event as Stage};
use kube::runtime::reflector::Store;
use kube::runtime::{predicates, watcher::Config};
use kube::{Api, Client, Resource, ResourceExt};

use super::host::Host;
use super::operator::{self, Backend, Context};
use super::pool::{self, HostPool};

const NAME: &str = "host-operator";
const FINALIZER: &str = "keylane.example/release";

pub struct Settings {
    pub namespace: String,
    /// This replica's name, in the Lease and in Events.
    pub identity: String,
    pub limit: usize,
    pub provisioning_time: Duration,
}

/// What both reconcilers work with.
pub struct App {
    pub provisioning: Arc<Context>,
    /// By the UID of their pool.
    pub hosts: Index<Host, String>,
    pub pools: Api<HostPool>,
    recorder: Recorder,
}

/// Also returns the cache of the hosts.
pub fn build(
    client: Client,
    settings: Settings,
) -> Result<(Manager, Store<Host>), keylane_kube::Error> {
    let Settings { namespace, identity, limit, provisioning_time } = settings;
    let client = track_writes(client);
    let (hosts, pools) =
        (Api::namespaced(client.clone(), &namespace), Api::namespaced(client.clone(), &namespace));
    let election =
        Election::new(&Replica::new(client.clone(), namespace).identity(&identity), NAME);
    let host_source = Source::new(hosts.clone(), Config::default());
    let limit = ProvisioningLimit::named("provisioning", limit);
    let provisioning = Arc::new(Context { backend: Backend { hosts, provisioning_time }, limit });

    let host_controller = operator::controller(host_source.clone(), &provisioning)
        .group_by(|host| Some(host.spec.node.clone()), 1)
        .queue(|queue| queue.name("hosts").timeout(Duration::from_secs(30)))
        .resync_every(Duration::from_secs(600))
        .elected_by(&election)
        .build()?;
    let pool_source =
        Source::new(pools.clone(), Config::default()).predicate(predicates::generation);
    let pool_controller = Controller::for_source(pool_source)
        .reads(host_source.clone())
        .queue(|queue| queue.name("pools").timeout(Duration::from_secs(30)))
        .elected_by(&election)
        .build()?;

    let app = Arc::new(App {
        provisioning,
        hosts: host_source
            .index(|host| Vec::from_iter(host.owner_references().iter().map(|it| it.uid.clone()))),
        pools,
        recorder: Recorder::new(
            client,
            Reporter { controller: NAME.into(), instance: Some(identity) },
        ),
    });
    let manager = Manager::new()
        .add(host_controller, with_error_policy(reconcile_host, report_error), app.clone())
        .add(pool_controller, with_error_policy(pool::reconcile, report_error), app)
        .shutdown_timeout(Duration::from_secs(20));
    Ok((manager, host_source.store()))
}

async fn reconcile_host(
    host: Arc<Host>,
    app: Arc<App>,
) -> Result<Action, FinalizerError<kube::Error>> {
    let backend = &app.provisioning.backend;
    finalizer(&backend.hosts, FINALIZER, host, async |stage| match stage {
        Stage::Apply(host) => operator::reconcile(host, app.provisioning.clone()).await,
        // The backend cannot be interrupted, so the host stays and keeps its slot until that ends.
        Stage::Cleanup(host) if host.is_provisioning() => {
            let time_left = backend.poll(&host).await?.unwrap_or_default();
            Ok(Action::advance_after(time_left).because("waiting for the backend"))
        }
        Stage::Cleanup(host) => {
            println!("{} was deleted", host.name_any());
            app.publish(&*host, EventType::Normal, "Released", "the machine is free again".into())
                .await;
            Ok(Action::done())
        }
    })
    .await
}

/// Shows the error on its object, where `kubectl describe` finds it.
async fn report_error<K: Resource<DynamicType = ()>>(
    object: Arc<K>,
    error: impl Error,
    app: Arc<App>,
) -> Action {
    app.publish(&*object, EventType::Warning, "Failed", error.to_string()).await;
    Action::retry()
}

impl App {
    /// An Event is a courtesy, so one that is refused fails nothing.
    pub async fn publish(
        &self,
        object: &impl Resource<DynamicType = ()>,
        type_: EventType,
        reason: &str,
        mut note: String,
    ) {
        // The server refuses a longer one.
        note.truncate(note.floor_char_boundary(1024));
        let event = Event {
            type_,
            reason: reason.into(),
            note: Some(note),
            action: "Reconcile".into(),
            secondary: None,
        };
        if let Err(error) = self.recorder.publish(&event, &object.object_ref(&())).await {
            tracing::warn!(%error, "cannot record an Event");
        }
    }
}
