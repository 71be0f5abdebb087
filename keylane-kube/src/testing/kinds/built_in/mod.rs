//! The built-in kinds that the server imitates, as kube-apiserver 1.34 serves them.
//!
//! The differential test has a sample of each, so a kind that is added here needs one there.

pub mod checks;
pub mod defaults;
pub mod encoding;
pub mod lifecycle;

use std::sync::{Arc, LazyLock};

use k8s_openapi::Resource;
use k8s_openapi::api::apps::v1 as apps;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::networking::v1 as networking;
use k8s_openapi::api::rbac::v1 as rbac;
use k8s_openapi::api::{autoscaling, batch, coordination, discovery, events, policy, storage};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::kind::Trait::{
    AnyFinalizer, CreatesOnUpdate, Generation, Global, NeedsVersion, ShowsDeleted, Status,
};
use super::kind::{Kind, KindId, Origin, Trait};

/// Whether the group belongs to Kubernetes itself, so that no kind in it can be assumed.
pub(in crate::testing) fn is_built_in_group(group: &str) -> bool {
    const GROUPS: &str = "admissionregistration apiextensions apiregistration authentication \
        authorization certificates coordination discovery events flowcontrol.apiserver \
        internal.apiserver networking node rbac.authorization resource scheduling storage \
        storagemigration";
    let is_listed = |name| GROUPS.split_whitespace().any(|it| it == name);
    !group.contains('.') || group.strip_suffix(".k8s.io").is_some_and(is_listed)
}

pub fn all() -> &'static [Arc<Kind>] {
    static ALL: LazyLock<Vec<Arc<Kind>>> = LazyLock::new(table);
    &ALL
}

/// Each row has the short names, the traits, and the fields that a selector may name.
fn table() -> Vec<Arc<Kind>> {
    const POD: &str = "spec.nodeName spec.restartPolicy spec.schedulerName spec.serviceAccountName \
        spec.hostNetwork=false status.phase status.podIP status.nominatedNodeName";
    let event = |object: &str, reporter: &str| {
        let fields =
            ["apiVersion", "fieldPath", "kind", "name", "namespace", "resourceVersion", "uid"];
        fields.map(|field| format!("{object}.{field} ")).concat() + "reason type " + reporter
    };
    let old_event = event("involvedObject", "reportingComponent");
    let new_event = event("regarding", "reportingController");
    vec![
        kind::<core::ConfigMap>("cm", &[], ""),
        kind::<core::Endpoints>("ep", &[CreatesOnUpdate], ""),
        kind::<core::Event>("ev", &[CreatesOnUpdate, AnyFinalizer], &old_event),
        kind::<core::Namespace>("ns", &[Global, Status, ShowsDeleted], "status.phase"),
        kind::<core::Node>("no", &[Global, Status], "spec.unschedulable=false"),
        kind::<core::PersistentVolume>("pv", &[Global, Status, ShowsDeleted], ""),
        kind::<core::PersistentVolumeClaim>("pvc", &[Status, ShowsDeleted], ""),
        kind::<core::Pod>("po", &[Status, Generation, ShowsDeleted], POD),
        kind::<core::ResourceQuota>("quota", &[Status, ShowsDeleted], ""),
        kind::<core::Secret>("", &[], "type"),
        kind::<core::Service>(
            "svc",
            &[Status, ShowsDeleted, CreatesOnUpdate],
            "spec.clusterIP spec.type",
        ),
        kind::<core::ServiceAccount>("sa", &[ShowsDeleted], ""),
        kind::<apps::ControllerRevision>("", &[], ""),
        kind::<apps::DaemonSet>("ds", &[Status, Generation], ""),
        kind::<apps::Deployment>("deploy", &[Status, Generation], ""),
        kind::<apps::ReplicaSet>("rs", &[Status, Generation], ""),
        kind::<apps::StatefulSet>("sts", &[Status, Generation], ""),
        kind::<autoscaling::v2::HorizontalPodAutoscaler>("hpa", &[Status], ""),
        kind::<batch::v1::CronJob>("cj", &[Status, Generation], ""),
        kind::<batch::v1::Job>("", &[Status, Generation], ""),
        kind::<coordination::v1::Lease>("", &[CreatesOnUpdate, NeedsVersion, AnyFinalizer], ""),
        kind::<discovery::v1::EndpointSlice>("", &[Generation], ""),
        kind::<events::v1::Event>("ev", &[CreatesOnUpdate], &new_event),
        kind::<networking::Ingress>("ing", &[Status, Generation], ""),
        kind::<networking::NetworkPolicy>("netpol", &[Generation], ""),
        kind::<policy::v1::PodDisruptionBudget>(
            "pdb",
            &[Status, Generation, NeedsVersion, AnyFinalizer],
            "",
        ),
        kind::<rbac::ClusterRole>("", &[Global, CreatesOnUpdate], ""),
        kind::<rbac::ClusterRoleBinding>("", &[Global, CreatesOnUpdate], ""),
        kind::<rbac::Role>("", &[CreatesOnUpdate], ""),
        kind::<rbac::RoleBinding>("", &[CreatesOnUpdate], ""),
        kind::<storage::v1::StorageClass>("sc", &[Global, ShowsDeleted], ""),
        kind::<CustomResourceDefinition>(
            "crd crds",
            &[Global, Status, Generation, NeedsVersion, AnyFinalizer],
            "",
        ),
    ]
}

fn kind<K>(short_names: &str, traits: &[Trait], selectable: &str) -> Arc<Kind>
where
    K: Resource + Serialize + DeserializeOwned,
{
    let selectable = selectable.split_whitespace().map(|it| it.split_once('=').unwrap_or((it, "")));
    Arc::new(Kind {
        id: KindId::new(K::GROUP, K::URL_PATH_SEGMENT),
        version: K::VERSION.to_owned(),
        name: K::KIND.to_owned(),
        singular: K::KIND.to_lowercase(),
        short_names: short_names.split_whitespace().map(str::to_owned).collect(),
        traits: traits.to_vec(),
        selectable: selectable.map(|(path, absent)| (path.to_owned(), absent.to_owned())).collect(),
        origin: Origin::BuiltIn(encoding::through::<K>),
    })
}
