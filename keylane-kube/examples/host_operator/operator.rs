//! Takes each host from `New` through `Provisioning` to `Ready`.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use keylane_kube::{Action, Controller, ControllerBuilder, ObjectKey, ProvisioningLimit, Source};
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};

use super::host::{Host, Phase};

pub struct Context {
    pub backend: Backend,
    pub limit: ProvisioningLimit<ObjectKey>,
}

pub fn controller(hosts: Source<Host>, context: &Context) -> ControllerBuilder<Host> {
    Controller::for_source(hosts).limit(context.limit.clone(), Host::is_provisioning)
}

/// Each write comes back as an event, and that event brings the next step.
pub async fn reconcile(host: Arc<Host>, context: Arc<Context>) -> kube::Result<Action> {
    let Context { backend, limit } = &*context;
    Ok(match host.phase() {
        Phase::New => match limit.admit(ObjectKey::of(&*host)) {
            Ok(()) => {
                backend.start(&host).await?;
                Action::done()
            }
            // The host holds no worker and no timer until its turn comes.
            Err(ticket) => Action::wait_for(ticket),
        },
        Phase::Provisioning => match backend.poll(&host).await? {
            Some(time_left) => Action::advance_after(time_left),
            None => Action::done(),
        },
        Phase::Ready => Action::done(),
    })
}

/// Stands in for a slow backend. It keeps its state in the hosts' status, so that provisioning
/// goes on while the operator is down.
pub struct Backend {
    pub hosts: Api<Host>,
    pub provisioning_time: Duration,
}

impl Backend {
    pub async fn start(&self, host: &Host) -> kube::Result<()> {
        let ready_at = (since_epoch() + self.provisioning_time).as_millis();
        self.write(host, json!({"phase": Phase::Provisioning, "readyAt": ready_at})).await
    }

    /// Marks the host ready if its time is up, or else says how much is left.
    pub async fn poll(&self, host: &Host) -> kube::Result<Option<Duration>> {
        let ready_at = host.status.as_ref().and_then(|status| status.ready_at).unwrap_or(0);
        let time_left = Duration::from_millis(ready_at).checked_sub(since_epoch());
        if time_left.is_none() {
            self.write(host, json!({"phase": Phase::Ready})).await?;
        }
        Ok(time_left)
    }

    /// With the resource version, the server refuses a write that was decided on a stale copy.
    async fn write(&self, host: &Host, status: Value) -> kube::Result<()> {
        let metadata = json!({"resourceVersion": host.resource_version()});
        let patch = Patch::Merge(json!({"metadata": metadata, "status": status}));
        self.hosts.patch_status(&host.name_any(), &PatchParams::default(), &patch).await?;
        Ok(())
    }
}

fn since_epoch() -> Duration {
    // In a test, tokio's clock may have been moved ahead.
    let ahead = tokio::time::Instant::now().into_std().duration_since(Instant::now());
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() + ahead
}
