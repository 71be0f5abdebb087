//! The other tests trust the server's records, so these show that we read them right.

use kube::api::{DeleteParams, Patch, PatchParams};
use serde_json::json;

use crate::support::{Cluster, Host, eventually, peak_provisioning};

#[tokio::test]
#[ignore = "needs test-cluster"]
async fn records_hold_every_write_and_request_of_one_namespace() {
    let cluster = Cluster::shared().await;
    let (namespace, other) = (cluster.namespace("records").await, cluster.namespace("other").await);
    let hosts = namespace.hosts();
    let start = async |name| {
        let patch = Patch::Merge(json!({"status": {"phase": "Provisioning"}}));
        hosts.patch_status(name, &PatchParams::default(), &patch).await.unwrap();
    };
    namespace.create_hosts(3, |_| "node".into()).await;
    other.create_host("host-0000", "node").await;
    start("host-0000").await;
    start("host-0001").await;
    hosts.delete("host-0000", &DeleteParams::default()).await.unwrap();
    start("host-0002").await;

    let history = namespace.history::<Host>().await;
    assert_eq!(history.len(), 7);
    assert!(history[5].deleted);
    assert_eq!(peak_provisioning(&history), 2);
    let patches = || namespace.requests().iter().filter(|request| request.verb == "patch").count();
    eventually("three patches are logged", async || patches() == 3).await;
}
