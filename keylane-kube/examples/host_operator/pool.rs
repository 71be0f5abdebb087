//! The `HostPool` custom resource, and the controller that keeps its hosts in being.

use std::collections::HashSet;
use std::sync::Arc;

use keylane_kube::Action;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams};
use kube::runtime::events::EventType;
use kube::{CustomResource, Resource, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::app::App;
use super::host::{Host, HostSpec, Phase};

/// So that one reconcile of a large pool ends well within its timeout.
const WRITES_PER_RUN: usize = 50;

/// A number of hosts, which are named after the pool.
#[derive(CustomResource, Clone, Debug, Deserialize, JsonSchema, Serialize)]
#[kube(group = "keylane.example", version = "v1", kind = "HostPool", namespaced)]
#[kube(status = "HostPoolStatus")]
pub struct HostPoolSpec {
    /// How many hosts there should be.
    pub size: usize,
    /// The image for new hosts.
    pub image: String,
}

/// How far the pool has got.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
pub struct HostPoolStatus {
    /// How many of its hosts are ready.
    pub ready: usize,
}

/// It reads only the index, and so runs again when one of its hosts changes. The index shows all that the
/// last reconcile wrote, on this replica or the last leader, so no host is created or deleted twice.
pub async fn reconcile(pool: Arc<HostPool>, app: Arc<App>) -> kube::Result<Action> {
    if pool.metadata.deletion_timestamp.is_some() {
        return Ok(Action::done());
    }
    let (hosts, HostPoolSpec { size, image }) = (&app.provisioning.backend.hosts, &pool.spec);
    let name_of = |number: usize| format!("{}-{number:04}", pool.name_any());
    let own = app.hosts.get(&pool.uid().unwrap_or_default());
    let number_of = |host: &Host| host.name_any().rsplit('-').next()?.parse::<usize>().ok();
    let numbers: HashSet<_> = own.iter().filter_map(|host| number_of(host)).collect();
    let (wanted, mut surplus): (Vec<_>, Vec<_>) =
        own.iter().partition(|host| number_of(host) < Some(*size));
    surplus.retain(|host| host.metadata.deletion_timestamp.is_none());

    let missing: Vec<_> =
        (0..*size).filter(|it| !numbers.contains(it)).take(WRITES_PER_RUN).collect();
    for &number in &missing {
        let spec = HostSpec { node: format!("node-{}", number % 10), image: image.clone() };
        let mut host = Host::new(&name_of(number), spec);
        host.owner_references_mut().extend(pool.controller_owner_ref(&()));
        hosts.create(&PostParams::default(), &host).await?;
    }
    for host in surplus.iter().take(WRITES_PER_RUN) {
        hosts.delete(&host.name_any(), &DeleteParams::default()).await?;
    }
    if !missing.is_empty() || !surplus.is_empty() {
        return Ok(Action::advance().because("resizing"));
    }

    let ready = wanted.iter().filter(|host| host.phase() == Phase::Ready).count();
    if pool.status.as_ref().map(|status| status.ready) != Some(ready) {
        let status = Patch::Merge(json!({"status": HostPoolStatus { ready }}));
        app.pools.patch_status(&pool.name_any(), &PatchParams::default(), &status).await?;
        if ready == *size {
            app.publish(&*pool, EventType::Normal, "Ready", format!("{ready} hosts are ready"))
                .await;
        }
    }
    Ok(Action::done())
}
