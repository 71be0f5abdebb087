//! A third controller, with default settings, among whose objects everything goes wrong that has to stop
//! only itself. Those faults never heal, and each healthy gadget must still be served.
//!
//! | Fault | Where |
//! |---|---|
//! | A number that is too large for its field | Gadgets, in the first list and in events |
//! | A closure that panics | `group_by`, and a mapper |
//! | More reconciles that hang than there are workers | The gadgets called `hung-*` |
//! | A loop of triggers | The gadget called `looping` |
//! | A namespace that is forbidden | `closed` |
//! | A related kind that is not installed | Services |
//!
//! Each gadget has a follower, which copies its version and runs only because it depends on it. The gadget
//! called `gadget-slow` waits for ever at an odd version, until a new spec supersedes that run.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use k8s_openapi::api::core::v1::Service;
use keylane::{step_aside, superseded};
use keylane_kube::{Action, Controller, ControllerBuilder, Source};
use kube::api::{ApiResource, DeleteParams, DynamicObject, Patch, PatchParams, PostParams};
use kube::client::Body;
use kube::runtime::reflector::ObjectRef;
use kube::runtime::watcher;
use kube::{Api, Client, CustomResource, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use crate::job::NAMESPACE;
use crate::referee::Referee;
use crate::scenario::{Scenario, up_to};

/// The message of the panics that are meant to happen.
pub const PLANNED_PANIC: &str = "a closure meets a gadget that it cannot handle";

/// How long reconciles that hang may keep the default concurrency to themselves.
pub const HANG_BOUND: Duration = Duration::from_secs(31);

/// What the default seeds have to cover.
pub const NAMES: [&str; 5] = [
    "unparsable gadget",
    "panicking closure",
    "hung reconcile",
    "looping gadget",
    "superseded run",
];

const TOO_LARGE: u64 = 1 << 40;
const PANICS: u32 = 0;
const GADGETS: u8 = 6;
const SLOW: &str = "gadget-slow";

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize)]
#[kube(group = "keylane.example", version = "v1", kind = "Gadget", namespaced)]
#[kube(status = "GadgetStatus", schema = "disabled")]
pub struct GadgetSpec {
    version: u32,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct GadgetStatus {
    done: u32,
    runs: u32,
}

pub struct Context {
    gadgets: Api<Gadget>,
    source: Source<Gadget>,
    deadline: Duration,
    referee: Referee,
}

/// `client`, but with no permissions in one namespace, and on a server that lacks Services.
fn restricted(client: Client) -> Client {
    let send = move |request: http::Request<Body>| {
        let (client, path) = (client.clone(), request.uri().path());
        let code =
            path.ends_with("/services").then_some(404).or(path.contains("/closed/").then_some(403));
        async move {
            match code {
                Some(code) => {
                    Ok(http::Response::builder().status(code).body(Body::empty()).unwrap())
                }
                None => client.send(request).await,
            }
        }
    };
    Client::new(tower::service_fn(send), NAMESPACE)
}

pub fn controller(
    scenario: Scenario,
    client: Client,
    config: watcher::Config,
    referee: Referee,
    seed: u64,
) -> (ControllerBuilder<Gadget>, Arc<Context>) {
    fn check<T>(gadget: &Gadget) -> Option<T> {
        assert!(gadget.spec.version != PANICS, "{PLANNED_PANIC}");
        None
    }

    let client = restricted(client);
    let gadgets = Api::namespaced(client.clone(), NAMESPACE);
    let source = Source::in_namespaces(gadgets.clone(), config.clone(), [NAMESPACE, "closed"]);
    let source = source.unwrap();
    let builder = Controller::for_source(source.clone())
        .group_by(check::<u8>, 1)
        .watches(gadgets.clone(), config.clone(), |gadget| check(&gadget))
        .owns(Api::<Service>::all(client), config)
        .queue(|queue| queue.backoff(scenario.backoff()).seed(seed))
        .trigger_limit(5, scenario.lease / 3)
        .shutdown_timeout(scenario.lease);
    (builder, Arc::new(Context { gadgets, source, deadline: scenario.lease / 3, referee }))
}

pub async fn reconcile(gadget: Arc<Gadget>, context: Arc<Context>) -> anyhow::Result<Action> {
    let (name, status) = (gadget.name_any(), gadget.status.clone().unwrap_or_default());
    let wanted = match name.strip_prefix("follows-") {
        Some(other) => {
            let other = context.source.get(&ObjectRef::new(other).within(NAMESPACE));
            other.map_or(0, |other| other.spec.version)
        }
        None => gadget.spec.version,
    };
    if gadget.spec.version == PANICS {
        context.referee.violation(format!("{name} was reconciled with no group"));
    } else if name.starts_with("hung") {
        context.referee.record("hung reconcile", &name);
        pending::<()>().await;
    } else if name == "looping" {
        context.referee.record("looping gadget", "");
    } else if name == SLOW && wanted % 2 == 1 {
        tokio::select! {
            biased;
            () = superseded() => context.referee.record("superseded run", ""),
            () = step_aside(pending()) => {}
        }
        return Ok(Action::done());
    } else if status.done == wanted {
        return Ok(Action::done());
    }
    let status = Patch::Merge(json!({"status": {"done": wanted, "runs": status.runs + 1}}));
    let params = PatchParams::default();
    // The reply is not read as a gadget, since the user may have spoilt it meanwhile.
    let request = kube::core::Request::new(context.gadgets.resource_url());
    let request = request.patch_subresource("status", &name, &params, &status)?;
    timeout(context.deadline, context.gadgets.clone().into_client().request::<Value>(request))
        .await??;
    Ok(Action::done())
}

fn untyped(client: Client) -> Api<DynamicObject> {
    Api::namespaced_with(client, NAMESPACE, &ApiResource::erase::<Gadget>(&()))
}

/// Spoils, mends, edits and deletes gadgets for as long as the jobs are edited, and ends with a new one.
pub async fn use_gadgets(client: Client, scenario: Scenario, referee: Referee, mut rng: Rng) {
    let (gadgets, end) = (untyped(client), Instant::now() + scenario.duration);
    let set = async |name: &str, version: u64| {
        let spec = json!({"spec": {"version": version}});
        if gadgets.patch(name, &PatchParams::default(), &Patch::Merge(&spec)).await.is_err() {
            let gadget = DynamicObject::new(name, &ApiResource::erase::<Gadget>(&())).data(spec);
            gadgets.create(&PostParams::default(), &gadget).await.unwrap();
        }
    };
    for number in 0..rng.u8(..10) {
        set(&format!("hung-{number}"), 1).await;
    }
    set("looping", 1).await;
    set("never-read", TOO_LARGE).await;
    for number in 0..GADGETS {
        set(&format!("follows-gadget-{number}"), 1).await;
    }
    set(SLOW, 1).await;
    for version in (1..).take_while(|_| Instant::now() < end) {
        let name = format!("gadget-{}", rng.u8(..GADGETS));
        match rng.u8(..7) {
            0 => {
                referee.record("unparsable gadget", &name);
                set(&name, TOO_LARGE + version).await;
            }
            1 => {
                referee.record("panicking closure", &name);
                set(&name, PANICS.into()).await;
            }
            2 => _ = gadgets.delete(&name, &DeleteParams::default()).await,
            3 => set(SLOW, version).await,
            _ => set(&name, version).await,
        }
        sleep(up_to(scenario.lease / 4, &mut rng)).await;
    }
    set(SLOW, 2).await;
    set("gadget-last", 1).await;
}

/// The healthy gadgets that have yet to be served.
pub async fn unfinished(client: Client) -> Vec<String> {
    let all = untyped(client).list(&Default::default()).await.unwrap();
    let is_owed = |gadget: &&DynamicObject| {
        if let Some(other) = gadget.name_any().strip_prefix("follows-") {
            let other = all.iter().find(|it| it.name_any() == other);
            let version = other.map_or(0, |it| it.data["spec"]["version"].as_u64().unwrap());
            return version < TOO_LARGE
                && gadget.data["status"]["done"].as_u64().unwrap_or(0) != version;
        }
        let version = &gadget.data["spec"]["version"];
        gadget.name_any().starts_with("gadget")
            && version.as_u64().is_some_and(|it| it != u64::from(PANICS) && it < TOO_LARGE)
            && gadget.data["status"]["done"] != *version
    };
    all.iter().filter(is_owed).map(|it| format!("{} is {}", it.name_any(), it.data)).collect()
}
