//! No step is taken twice on a stale cache.

use keylane_kube::{track_writes, wrote};
use kube::runtime::reflector::ObjectRef;

use super::*;

on_both!(
    two_hundred_hosts_of_five_steps_take_a_thousand,
    a_client_that_tracks_writes_needs_no_call,
    an_untracked_client_needs_no_call_either,
    a_child_is_created_once,
);

/// Returns how many steps were taken.
async fn step_all(hosts: Api<Host>, count: usize, report: fn(&Host)) -> usize {
    let (steps, api) = (Log::default(), hosts.clone());
    let taken = steps.clone();
    let running = Log::default().run(controller(&hosts), move |host| {
        let (hosts, taken) = (api.clone(), taken.clone());
        async move {
            // A loop on a stale cache would keep the paused clock, and so the watch, from moving.
            if count_of(&host) == 5 || taken.len() >= 50 * count {
                return Ok(Action::done());
            }
            taken.push("step");
            report(&count_up(&hosts, &host).await?);
            Ok(Action::advance())
        }
    });
    let finished = || running.store.state_filter(|host| count_of(host) == 5).len();
    eventually("all have finished", async || finished() == count && running.is_quiet()).await;
    steps.len()
}

async fn two_hundred_hosts_of_five_steps_take_a_thousand(client: Client, namespace: &str) {
    assert_eq!(step_all(with_hosts(&client, namespace, 200).await, 200, wrote).await, 1000);
}

async fn a_client_that_tracks_writes_needs_no_call(client: Client, namespace: &str) {
    let hosts = with_hosts(&track_writes(client), namespace, 20).await;
    assert_eq!(step_all(hosts, 20, |_| {}).await, 100);
}

async fn an_untracked_client_needs_no_call_either(client: Client, namespace: &str) {
    assert_eq!(step_all(with_hosts(&client, namespace, 20).await, 20, |_| {}).await, 100);
}

async fn a_child_is_created_once(client: Client, namespace: &str) {
    let (hosts, creates) = (with_hosts(&client, namespace, 20).await, Log::default());
    let maps = Api::<ConfigMap>::namespaced(track_writes(client), namespace);
    let children = Source::new(maps.clone(), Config::default());
    let (cache, tried) = (children.store(), creates.clone());
    let running =
        Log::default().run(controller(&hosts).owns_source(children.clone()), move |host| {
            let name = ObjectRef::new(&host.name_any()).within(&host.namespace().unwrap());
            let (maps, is_missing, tried) =
                (maps.clone(), cache.get(&name).is_none(), tried.clone());
            async move {
                if !is_missing {
                    return Ok(Action::done());
                }
                tried.push(host.name_any());
                maps.create(&PostParams::default(), &child_of(&host)).await?;
                Ok(Action::advance())
            }
        });
    eventually("all exist", async || children.store().len() == 20 && running.is_quiet()).await;
    assert_eq!(creates.len(), 20);
}
