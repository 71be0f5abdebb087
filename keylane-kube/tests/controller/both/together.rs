//! Two controllers under one election and one manager.

use keylane_kube::replicas::{Election, Fence, Replica};
use keylane_kube::{Manager, NotReconciled};

use super::*;

on_both!(controllers_lead_together_and_hand_over_together);

async fn log_term<K: Resource<DynamicType = ()>>(
    _: Arc<K>,
    log: Arc<Log>,
) -> anyhow::Result<Action> {
    log.push(format!("{} {}", K::kind(&()), Fence::current().unwrap().token()));
    Ok(Action::done())
}

async fn controllers_lead_together_and_hand_over_together(client: Client, namespace: &str) {
    let hosts = with_hosts(&client, namespace, 0).await;
    let (host, maps) = (create(&hosts, "a").await, Api::namespaced(client.clone(), namespace));
    maps.create(&PostParams::default(), &child_of(&host)).await.unwrap();
    let start = |identity: &str| {
        let replica = Replica::new(client.clone(), namespace).identity(identity);
        let election = Election::new(&replica.lease_duration(HOUR), "both");
        let (log, maps) =
            (Arc::new(Log::default()), Controller::builder(maps.clone(), Config::default()));
        let manager = Manager::new()
            .add(controller(&hosts).elected_by(&election).build().unwrap(), log_term, log.clone())
            .add(maps.elected_by(&election).build().unwrap(), log_term, log.clone());
        (log, election, manager.handles(), tokio::spawn(manager.run()))
    };
    let led_together = async |log: &Log, election: &Election| {
        eventually("both controllers have run", async || log.len() == 2).await;
        let token = election.elected().await.unwrap().token();
        assert_eq!(["Host", "ConfigMap"].map(|kind| log.count(&format!("{kind} {token}"))), [1, 1]);
    };

    let (first_log, first_election, first, first_task) = start("first");
    led_together(&first_log, &first_election).await;
    let (second_log, second_election, second, _second_task) = start("second");
    eventually("the standby is ready", async || second.iter().all(|it| it.health().is_ready()))
        .await;
    assert_eq!(first[1].health().to_string(), "synced, leading");
    assert_eq!(second[1].health().to_string(), "synced, standing by");
    assert_eq!(second[0].reconcile_now(&ObjectKey::of(&host)).await, Err(NotReconciled::NotOwned));

    first[0].shutdown();
    first_task.await.unwrap().unwrap();
    assert!(first_election.term().is_none() && !first[1].health().is_ready());
    led_together(&second_log, &second_election).await;
}
