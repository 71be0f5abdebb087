//! `explore` finds each kind of fault, blames none that is not to blame, and says what it has covered.

mod tenants;

use std::future::{pending, ready};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures::{FutureExt, StreamExt};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use keylane_kube::replicas::Replica;
use keylane_kube::testing::{Trial, explore};
use keylane_kube::{Action, Controller, finalizer, track_writes};
use kube::runtime::{self, WatchStreamExt, controller, watcher};
use kube::{Client, ResourceExt};
use serde_json::json;
use tokio::time::{Instant, sleep};

use self::tenants::{api, create_and_delete, named, operator, provide, set_data};

const SECOND: Duration = Duration::from_secs(1);

async fn create(trial: &Trial, name: &str) {
    api::<ConfigMap>(&trial.client()).create(&Default::default(), &named(name)).await.unwrap();
}

/// Runs `reconcile` on plain kube-runtime.
async fn on_kube_runtime<F>(client: Client, reconcile: impl Fn(Arc<ConfigMap>, Client) -> F)
where
    F: Future<Output = kube::Result<controller::Action>> + Send + 'static,
{
    let retry = |_, _: &_, _| controller::Action::requeue(5 * SECOND);
    runtime::Controller::new(api(&client), Default::default())
        .run(|map, _| reconcile(map, client.clone()), retry, Arc::new(()))
        .count()
        .await;
}

#[test]
fn a_crash_between_two_writes_is_told_as_a_story_and_the_mended_operator_passes() {
    let explore_with = |is_careful| {
        explore(|trial| async move {
            trial.start(move |client| operator(client, is_careful));
            create_and_delete(&trial, 1).await;
        })
    };
    let failure = explore_with(false).unwrap_err();
    let story = failure.to_string();
    println!("{story}");
    assert!(story.starts_with("The fault: a crash just after the operator's create of secrets."));
    assert!(
        story.contains("secrets lab/shop-0-*****: 2 created and 0 deleted, in place of 1 created")
    );
    assert!(story.contains(failure.trial().unwrap()) && story.lines().count() <= 10);

    let report = explore_with(true).unwrap();
    assert_eq!((report.trials, report.not_reached), (report.points, 0), "{report}");
}

#[test]
fn the_value_from_the_story_replays_that_trial_alone() {
    let name = "a_crash_between_two_writes_is_told_as_a_story_and_the_mended_operator_passes";
    let run = |trial: &str| {
        let mut test = std::process::Command::new(std::env::current_exe().unwrap());
        let output =
            test.args([name, "--exact", "--nocapture"]).env("KEYLANE_TRIAL", trial).output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    };
    let story = run("");
    let trial = &story.split_once("KEYLANE_TRIAL=").unwrap().1[..8];
    let replay = run(trial);
    let (before, _) = replay.split_once("The fault: a crash just after").unwrap();
    assert_eq!(before.matches("process 1: create of secrets: 201").count(), 2, "{replay}");
}

#[test]
fn a_rerun_on_a_stale_cache_is_found_in_an_operator_on_kube_runtime() {
    let failure = explore(|trial| async move {
        // It names the Secret first, so no crash can make two. A stale cache can.
        trial.start(|client| {
            on_kube_runtime(client, async |map, client| {
                if map.data.is_none() {
                    let count =
                        api::<ConfigMap>(&client).get("shop").await?.data.map_or(0, |it| it.len());
                    set_data(&client, "shop", json!({count.to_string(): "made"})).await?;
                }
                Ok(controller::Action::requeue(30 * SECOND))
            })
        });
        create(&trial, "shop").await;
    });
    let story = failure.unwrap_err().to_string();
    assert!(
        story.contains("the watch of configmaps is held back") && story.contains("/data/1"),
        "{story}"
    );
}

fn is_500<T>(reply: kube::Result<T>) -> bool {
    matches!(reply, Err(kube::Error::Api(status)) if status.code == 500)
}

/// Deletes the Secret of each map whose delete it sees.
async fn by_events(client: Client, config: watcher::Config) {
    let mut events = watcher(api::<ConfigMap>(&client), config).default_backoff().boxed();
    while let Some(event) = events.next().await {
        let secrets = api::<Secret>(&client);
        match event {
            Ok(watcher::Event::Apply(map) | watcher::Event::InitApply(map)) => {
                let secret = named(&map.name_any());
                while is_500(secrets.create(&Default::default(), &secret).await) {}
            }
            Ok(watcher::Event::Delete(map)) => {
                while is_500(secrets.delete(&map.name_any(), &Default::default()).await) {}
            }
            _ => {}
        }
    }
}

#[test]
fn a_missed_delete_is_found() {
    let failure = explore(|trial| async move {
        trial.start(|client| by_events(client, Default::default()));
        create_and_delete(&trial, 1).await;
    });
    let story = failure.unwrap_err().to_string();
    assert!(story.contains("is down for 60s, from just before the user's delete"), "{story}");
    assert!(
        story.contains("1 created and 0 deleted, in place of 1 created and 1 deleted"),
        "{story}"
    );
}

#[test]
fn a_restart_on_a_stale_list_is_tried_only_if_the_operator_accepts_one() {
    let explore_with = |config: watcher::Config| {
        explore(|trial| {
            let config = config.clone();
            async move {
                trial.start(move |client| by_events(client, config.clone()));
                trial.settle().await;
                let tenants = api::<ConfigMap>(&trial.client());
                create(&trial, "shop").await;
                trial.settle().await;
                // The user cleans up, so no missed delete matters.
                let done = json!({"metadata": {"labels": {"done": "yes"}}});
                tenants
                    .patch("shop", &Default::default(), &kube::api::Patch::Merge(done))
                    .await
                    .unwrap();
                trial.settle().await;
                _ = api::<Secret>(&trial.client()).delete("shop", &Default::default()).await;
            }
        })
    };
    // kube sends `resourceVersion=0` only with a list that has no pages.
    let config = watcher::Config { page_size: None, ..Default::default() }.labels("!done");
    assert!(!explore_with(config.clone()).unwrap().to_string().contains("stale"));
    let story = explore_with(config.any_semantic()).unwrap_err().to_string();
    assert!(story.contains("on a stale list"), "{story}");
}

#[test]
fn a_crash_stops_spawned_tasks_and_keeps_destructors_from_the_server() {
    struct Farewell(Client);

    impl Drop for Farewell {
        fn drop(&mut self) {
            let client = self.0.clone();
            tokio::spawn(async move {
                api::<Secret>(&client).create(&Default::default(), &named("bye")).await
            });
        }
    }

    let crashes = AtomicUsize::new(0);
    let report = explore(|trial| async {
        let (trial, starts, beats) =
            (trial, Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
        let (own, own_starts, own_beats) = (trial.clone(), starts.clone(), beats.clone());
        trial.start(move |client| {
            let (trial, beats) = (own.clone(), own_beats.clone());
            own_starts.fetch_add(1, Relaxed);
            async move {
                let _farewell = Farewell(client);
                tokio::spawn(async move {
                    loop {
                        sleep(SECOND).await;
                        beats.fetch_add(1, Relaxed);
                    }
                });
                trial.crash_point().await;
                pending::<()>().await;
            }
        });
        let start = Instant::now();
        trial.settle().await;
        assert!(start.elapsed().as_secs().abs_diff(beats.load(Relaxed) as u64) <= 2);
        assert!(trial.server().history::<Secret>().is_empty());
        crashes.fetch_add(starts.load(Relaxed) - 1, Relaxed);
    });
    assert_eq!((report.unwrap().trials, crashes.into_inner()), (1, 1));
}

#[test]
fn a_leak_in_a_mock_backend_is_found_at_its_crash_point() {
    let failure = explore(|trial| async move {
        let (own, machines) = (trial.clone(), Arc::new(AtomicUsize::new(0)));
        let backend = machines.clone();
        trial.start(move |_| {
            let (trial, machines) = (own.clone(), backend.clone());
            async move {
                machines.fetch_add(1, Relaxed);
                trial.crash_point().await;
                pending::<()>().await;
            }
        });
        trial.settle().await;
        assert_eq!(machines.load(Relaxed), 1, "a machine has leaked");
    });
    let story = failure.unwrap_err().to_string();
    assert!(
        story.contains("the crash point at") && story.contains("a machine has leaked"),
        "{story}"
    );
}

#[test]
fn runs_that_differ_without_a_fault_say_where_until_that_is_masked() {
    let explore_with = |mask: &str| {
        explore(|trial| async move {
            trial.mask("configmaps", mask);
            trial.start(|client| {
                on_kube_runtime(client, async |map, client| {
                    if map.data.is_none() {
                        set_data(&client, "shop", json!({"token": fastrand::u64(..).to_string()}))
                            .await?;
                    }
                    Ok(controller::Action::await_change())
                })
            });
            create(&trial, "shop").await;
        })
    };
    let failure = explore_with("/data/other").unwrap_err();
    let story = failure.to_string();
    assert!(story.starts_with("Two runs without faults differ") && failure.trial().is_none());
    assert!(story.contains("configmaps lab/shop: /data/token is"), "{story}");
    explore_with("/data/*").unwrap();
}

#[test]
fn an_operator_that_requeues_and_stamps_the_time_settles_and_one_that_counts_does_not() {
    let explore_with = |value: fn(usize) -> String| {
        explore(|trial| async move {
            trial.set_quiet_time(60 * SECOND);
            trial.set_budget(3, 0);
            trial.start(move |client| async move {
                for run in 0.. {
                    _ = set_data(&client, "shop", json!({"last": value(run)})).await;
                    sleep(SECOND).await;
                }
            });
            create(&trial, "shop").await;
        })
    };
    explore_with(|run| format!("seen at 2026-01-01T00:00:00.{run}Z, in version 990990{run:06}"))
        .unwrap();
    let story = explore_with(|run| run.to_string()).unwrap_err().to_string();
    assert!(story.contains("never settles: configmaps lab/shop was written"), "{story}");
}

#[test]
fn a_large_scenario_is_sampled_and_the_report_says_so() {
    let report = explore(|trial| async move {
        trial.set_budget(10, 7);
        trial.start(|client| operator(client, true));
        create_and_delete(&trial, 10).await;
    });
    let report = report.unwrap();
    assert!(report.trials == 10 && report.points > 100 && report.to_string().contains("seed 7"));
}

#[test]
fn a_second_replica_takes_over_from_one_that_crashes() {
    let report = explore(|trial| async move {
        trial.set_quiet_time(60 * SECOND);
        for _ in 0..2 {
            trial.start(async |client| {
                let reconcile = async |tenant: Arc<ConfigMap>, client: Arc<Client>| {
                    provide(&tenant, &client, true).await.map(|()| Action::done())
                };
                let builder = Controller::builder(api(&client), Default::default());
                let controller =
                    builder.leader_election(&Replica::new(client.clone(), "lab"), "tenants");
                controller.build()?.run(reconcile, Arc::new(client)).await
            });
        }
        create(&trial, "shop").await;
    });
    assert_eq!(report.unwrap().not_reached, 0);
}

#[tokio::test]
async fn a_scenario_that_proves_nothing_fails_and_says_why() {
    let story = |scenario: fn(&Trial)| {
        let failure = explore(|trial| async move { scenario(&trial) }).unwrap_err();
        assert!(failure.trial().is_none());
        failure.to_string()
    };
    assert!(story(|trial| trial.start(|_| pending::<()>())).contains("nothing to explore"));
    assert!(story(|trial| trial.start(async |_| ())).contains("the operator returned"));
    assert!(story(|trial| trial.set_budget(0, 0)).contains("invalid budget 0"));
    assert!(explore(|_| pending()).unwrap_err().to_string().contains("the scenario hangs"));
}

#[test]
fn a_scenario_may_sleep_for_a_month_and_hangs_only_if_a_fault_makes_it_take_far_longer() {
    let explore_with = |retries: bool| {
        explore(|trial| async move {
            trial.start(move |client| async move {
                let (secrets, secret) = (api::<Secret>(&client), named("shop"));
                while secrets.get_opt("shop").await.unwrap().is_none() {
                    if secrets.create(&Default::default(), &secret).await.is_err() && !retries {
                        break;
                    }
                }
                pending::<()>().await;
            });
            sleep(30 * 24 * 3600 * SECOND).await;
            while api::<Secret>(&trial.client()).get_opt("shop").await.unwrap().is_none() {
                sleep(3600 * SECOND).await;
            }
        })
    };
    assert_eq!(explore_with(true).unwrap().trials, 4);
    let story = explore_with(false).unwrap_err().to_string();
    assert!(story.contains("answers 500") && story.contains("the scenario hangs"), "{story}");
}

/// Keeps a Secret for each map that it lists, once a second. If it `stops_at_errors`, it tries no Secret twice.
async fn by_polling(client: Client, stops_at_errors: bool) {
    let (mut tried, all) = (Vec::new(), Default::default());
    loop {
        let (maps, secrets) =
            (api::<ConfigMap>(&client).list(&all).await.unwrap(), api::<Secret>(&client));
        for name in maps.iter().map(|it| it.name_any()) {
            if !(stops_at_errors && tried.contains(&name)) {
                _ = secrets.create(&Default::default(), &named(&name)).await;
                tried.push(name);
            }
        }
        for name in secrets.list(&all).await.unwrap().iter().map(|it| it.name_any()) {
            if maps.iter().all(|it| it.name_any() != name) {
                _ = secrets.delete(&name, &Default::default()).await;
            }
        }
        sleep(SECOND).await;
    }
}

#[test]
fn a_state_that_is_missed_is_no_bug_and_an_error_that_is_ignored_is() {
    let explore_with = |stops_at_errors| {
        explore(|trial| async move {
            trial.set_quiet_time(5 * SECOND);
            trial.start(move |client| by_polling(client, stops_at_errors));
            create(&trial, "passing").await;
            sleep(5 * SECOND).await;
            api::<ConfigMap>(&trial.client()).delete("passing", &Default::default()).await.unwrap();
            create(&trial, "staying").await;
        })
    };
    explore_with(false).unwrap();
    assert!(explore_with(true).unwrap_err().to_string().contains("answers 500"));
}

#[test]
fn a_watch_that_breaks_loses_its_events_and_downtime_strikes_before_the_first_start() {
    let (relists, late_starts) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let report = explore(|trial| {
        let (relists, late_starts) = (relists.clone(), late_starts.clone());
        async move {
            let (own, start) = (trial.clone(), Instant::now());
            trial.start(move |client| {
                let (trial, relists) = (own.clone(), relists.clone());
                late_starts.fetch_add(
                    usize::from(start.elapsed() > 50 * SECOND && start.elapsed() < 62 * SECOND),
                    Relaxed,
                );
                async move {
                    trial.crash_point().await;
                    let events =
                        watcher(api::<ConfigMap>(&client), Default::default()).default_backoff();
                    let lists =
                        events.filter(|it| ready(matches!(it, Ok(watcher::Event::InitDone))));
                    lists.skip(1).map(|_| relists.fetch_add(1, Relaxed)).count().await
                }
            });
            create(&trial, "first").await;
            trial.settle().await;
            create(&trial, "second").await;
        }
    });
    report.unwrap();
    assert!(
        relists.load(Relaxed) >= 1 && late_starts.load(Relaxed) == 1,
        "{relists:?} {late_starts:?}"
    );
}

#[test]
fn neither_side_waits_for_the_other_after_a_long_sleep() {
    let report = explore(|trial| async move {
        let (ask, mut asked) =
            tokio::sync::mpsc::unbounded_channel::<tokio::sync::oneshot::Sender<()>>();
        tokio::spawn(async move {
            while let Some(answer) = asked.recv().await {
                _ = answer.send(());
            }
        });
        let own = trial.clone();
        trial.start(move |client| {
            let (trial, ask) = (own.clone(), ask.clone());
            async move {
                trial.crash_point().await;
                sleep(100 * SECOND).await;
                let (answer, answered) = tokio::sync::oneshot::channel();
                ask.send(answer).unwrap();
                tokio::time::timeout(SECOND / 10, answered).await.unwrap().unwrap();
                api::<ConfigMap>(&client).list(&Default::default()).await.unwrap();
                pending::<()>().await;
            }
        });
        sleep(250 * SECOND).await;
    });
    assert!(!report.unwrap().to_string().contains("panicked"));
}

#[test]
fn a_deleted_claim_goes_once_no_pod_uses_it() {
    use k8s_openapi::api::core::v1::{PersistentVolumeClaim as Claim, Pod};

    let report = explore(|trial| async move {
        let (client, own) = (trial.client(), trial.clone());
        trial.start(move |_| own.crash_point().then(|()| pending::<()>()));
        let (metadata, post) = (json!({"name": "data"}), Default::default());
        let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
        let claim = serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap();
        let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]);
        let spec = json!({"containers": [{"name": "db", "image": "db"}], "volumes": volumes});
        let pod = serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap();
        let (claims, pods) = (api::<Claim>(&client), api::<Pod>(&client));
        claims.create(&post, &claim).await.unwrap();
        pods.create(&post, &pod).await.unwrap();
        claims.delete("data", &Default::default()).await.unwrap();
        claims.get("data").await.unwrap();
        pods.delete("data", &Default::default()).await.unwrap();
        assert!(claims.get_opt("data").await.unwrap().is_none());
    });
    report.unwrap();
}

/// The write that adds the finalizer brings a second run. On a stale cache that one would choose a second name.
#[test]
fn a_finalizer_makes_no_second_child() {
    let reconcile = async |tenant: Arc<ConfigMap>, client: Arc<Client>| {
        finalizer(&api(&client), "example.com/tenant", tenant, async |event| {
            let (runtime::finalizer::Event::Apply(tenant), secrets) =
                (event, api::<Secret>(&client))
            else {
                return Ok(Action::done());
            };
            let name = match &tenant.data {
                Some(data) => data["secret"].clone(),
                None => format!("secret-{}", secrets.list(&Default::default()).await?.items.len()),
            };
            set_data(&client, "shop", json!({"secret": name})).await?;
            if secrets.get_opt(&name).await?.is_none() {
                secrets.create(&Default::default(), &named(&name)).await?;
            }
            Ok::<_, kube::Error>(Action::done())
        })
        .await
    };
    let report = explore(|trial| async move {
        trial.start(move |client| async move {
            let client = track_writes(client);
            let controller = Controller::builder(api(&client), Default::default()).build()?;
            controller.run(reconcile, Arc::new(client)).await
        });
        create(&trial, "shop").await;
    });
    report.unwrap();
}
