//! Both example operators, under `explore`.

use std::time::Duration;

use keylane_kube::testing::explore;
use kube::Api;
use kube::api::{Patch, PatchParams};

use crate::app::{self, Settings};
use crate::host::{Host, Phase};
use crate::pool::{HostPool, HostPoolSpec};
use crate::upgrade::node::NodeExt;
use crate::upgrade::{self, backend::Backend};

const MINUTE: Duration = Duration::from_secs(60);

#[test]
fn host_operator_has_no_crash_or_staleness_bug() {
    let report = explore(|trial| async move {
        trial.mask("hosts", "/status/readyAt");
        trial.set_quiet_time(MINUTE);
        trial.start(async |client| {
            let (namespace, identity) = ("lab".into(), "operator".into());
            let settings =
                Settings { namespace, identity, limit: 1, provisioning_time: MINUTE / 6 };
            app::build(client, settings)?.0.run().await
        });
        let pools = Api::<HostPool>::namespaced(trial.client(), "lab");
        for size in [2, 1] {
            let pool =
                Patch::Apply(HostPool::new("web", HostPoolSpec { size, image: "v1".into() }));
            pools.patch("web", &PatchParams::apply("user"), &pool).await.unwrap();
            trial.settle().await;
            let hosts = Api::<Host>::all(trial.client()).list(&Default::default()).await.unwrap();
            assert_eq!(Vec::from_iter(hosts.iter().map(Host::phase)), vec![Phase::Ready; size]);
        }
    });
    let report = report.unwrap();
    assert!(report.trials == report.points && report.trials > 50, "{report}");
}

#[test]
fn node_upgrade_has_no_crash_or_staleness_bug() {
    let backend = |client| Backend {
        nodes: Api::all(client),
        version: "v2".into(),
        upgrade_time: Duration::ZERO,
    };
    let report = explore(|trial| async move {
        let user = backend(trial.client());
        for (name, zone) in [("a-1", "a"), ("a-2", "a"), ("b-1", "b")] {
            user.add_node(name, "pool", zone, false).await.unwrap();
        }
        trial.start(move |client| async move {
            let context = upgrade::Context::new(backend(client));
            let controller = upgrade::controller(&context, "pool")?.build()?;
            anyhow::Ok(controller.run(upgrade::reconcile, context).await?)
        });
        trial.settle().await;
        let nodes = user.nodes.list(&Default::default()).await.unwrap();
        assert!(nodes.iter().all(|node| node.phase("v2") == upgrade::node::Phase::Current));
    });
    let report = report.unwrap();
    assert!(report.trials == report.points && report.trials >= 30, "{report}");
}
