//! The `Host` custom resource.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{Patch, PatchParams};
use kube::runtime::wait::{await_condition, conditions};
use kube::{Api, Client, CustomResource, CustomResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A machine that should run an image.
#[derive(CustomResource, Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
#[kube(group = "keylane.example", version = "v1", kind = "Host", namespaced)]
#[kube(status = "HostStatus", derive = "Default")]
pub struct HostSpec {
    /// The node that the host is attached to.
    pub node: String,
    /// The image to provision it with.
    pub image: String,
}

/// What the operator has done so far.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct HostStatus {
    /// The step that the host has reached.
    pub phase: Phase,
    /// When the backend will have finished provisioning, in milliseconds since the Unix epoch.
    pub ready_at: Option<u64>,
    /// How many attempts have failed.
    pub failures: u32,
    /// The replica that wrote this status, where several run.
    pub writer: Option<String>,
    /// That replica's fencing token.
    pub fencing_token: Option<u64>,
}

/// The steps in a host's life.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum Phase {
    #[default]
    New,
    Provisioning,
    Ready,
}

impl Host {
    /// The host's phase; `New` until it has a status.
    pub fn phase(&self) -> Phase {
        self.status.as_ref().map_or(Phase::New, |status| status.phase)
    }

    /// Whether the host loads the backend, and so counts against the limit.
    pub fn is_provisioning(&self) -> bool {
        self.phase() == Phase::Provisioning
    }
}

/// Installs a resource's definition, and waits until the server accepts such objects.
pub async fn install<K: CustomResourceExt>(client: Client) -> anyhow::Result<()> {
    let definitions = Api::<CustomResourceDefinition>::all(client);
    let params = PatchParams::apply("host-operator").force();
    definitions.patch(K::crd_name(), &params, &Patch::Apply(K::crd())).await?;
    await_condition(definitions, K::crd_name(), conditions::is_crd_established()).await?;
    Ok(())
}
