//! Permissions and settings.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::rbac::v1::{Role, RoleBinding};
use keylane_kube::replicas::{ClusterLimit, ClusterLock, Error, Replica, Shards};
use kube::api::{DeleteParams, PostParams};
use kube::{Api, Client};
use serde_json::{from_value, json};

use crate::support::{Cluster, Namespace, eventually};
use crate::{LONG, namespace};

const LOCK_VERBS: [&str; 6] = ["get", "list", "watch", "create", "update", "delete"];

/// A replica of a new user of the test's server, who may do just `verbs` to Leases.
pub async fn replica_allowed_to(namespace: &Namespace, verbs: &[&str]) -> Replica {
    let user = verbs.join("-");
    let rule =
        json!({"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": verbs});
    let role = json!({"metadata": {"name": user}, "rules": [rule]});
    let binding = json!({
        "metadata": {"name": user},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": user},
        "subjects": [{"kind": "User", "name": user}],
    });
    let params = PostParams::default();
    namespace.api::<Role>().create(&params, &from_value(role).unwrap()).await.unwrap();
    namespace.api::<RoleBinding>().create(&params, &from_value(binding).unwrap()).await.unwrap();

    let mut config = Cluster::shared().await.config().await;
    config.auth_info.impersonate = Some(user);
    let client = Client::try_from(config).unwrap();
    let leases = Api::<Lease>::namespaced(client.clone(), &namespace.name);
    let in_force = async || {
        leases.get_opt("any").await.is_ok() || leases.list(&Default::default()).await.is_ok()
    };
    eventually("the Role is in force", in_force).await;
    Replica::new(client, &namespace.name).lease_duration(LONG)
}

#[tokio::test]
#[ignore = "needs test-cluster"]
async fn each_missing_permission_is_named_at_the_start() {
    let namespace = namespace().await;
    for missing in LOCK_VERBS {
        let others: Vec<_> = LOCK_VERBS.into_iter().filter(|verb| *verb != missing).collect();
        let replica = replica_allowed_to(&namespace, &others).await;
        let error = ClusterLock::open(&replica, "vms").await.unwrap_err();
        let start = format!("not allowed to {missing} leases.coordination.k8s.io in namespace");
        assert!(error.to_string().starts_with(&start), "{error}");
    }
}

#[tokio::test]
#[ignore = "needs test-cluster"]
async fn the_documented_permissions_are_enough() {
    let namespace = namespace().await;
    let replica = replica_allowed_to(&namespace, &LOCK_VERBS).await;
    let lock = ClusterLock::open(&replica, "vms").await.unwrap();
    lock.lock("vm").await.unwrap().unlock().await.unwrap();

    let replica = replica_allowed_to(&namespace, &LOCK_VERBS[..5]).await;
    let limit = ClusterLimit::open(&replica, "provisioning", 1).await.unwrap();
    limit.wait_for_slot("host").await.unwrap();
    assert!(limit.release("host").await.unwrap());
    Shards::join(&replica, "racks").await.unwrap().leave().await.unwrap();
}

#[tokio::test]
#[ignore = "needs test-cluster"]
async fn a_permission_that_is_taken_away_is_named_by_the_request() {
    let namespace = namespace().await;
    let replica = replica_allowed_to(&namespace, &LOCK_VERBS).await;
    let limit = ClusterLimit::open(&replica, "provisioning", 1).await.unwrap();
    let bindings = namespace.api::<RoleBinding>();
    bindings.delete(&LOCK_VERBS.join("-"), &DeleteParams::default()).await.unwrap();
    let refused =
        async || matches!(limit.admit("host").await, Err(Error::Forbidden { verb: "update", .. }));
    eventually("the update is refused", refused).await;
}

#[tokio::test]
#[ignore = "needs test-cluster"]
async fn a_missing_namespace_is_named() {
    let replica = Replica::new(Cluster::shared().await.client().await, "absent");
    let error = ClusterLimit::open(&replica, "provisioning", 1).await.unwrap_err();
    assert!(error.to_string().contains(r#"namespaces "absent" not found"#), "{error}");
}

#[tokio::test]
async fn settings_that_cannot_work_are_refused_before_any_request() {
    let no_server =
        tower::service_fn(async |_| -> Result<http::Response<String>, tower::BoxError> {
            panic!("a request was sent")
        });
    let client = Client::new(no_server, "operators");
    let good = || Replica::new(client.clone(), "operators");
    let long = "x".repeat(64);
    let cases = [
        (good(), "", "name"),
        (good(), "a.lock", "name"),
        (good(), "Upper", "name"),
        (good(), &long, "name"),
        (good().identity(""), "vms", "identity"),
        (good().lease_duration(Duration::ZERO), "vms", "lease_duration"),
        (good().lease_duration(Duration::from_millis(2500)), "vms", "lease_duration"),
        (good().lease_duration(Duration::MAX), "vms", "lease_duration"),
        (Replica::new(client.clone(), ""), "vms", "namespace"),
    ];
    for (replica, name, expected) in cases {
        let error = ClusterLock::open(&replica, name).await.unwrap_err();
        assert!(matches!(error, Error::Invalid { setting, .. } if setting == expected), "{error}");
    }
}
