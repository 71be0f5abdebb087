//! What the log says of a failed reconcile, and what follows one.

use keylane_kube::{Manager, with_error_policy};
use kube::runtime::reflector::ObjectRef;

use super::*;

#[derive(Debug, thiserror::Error)]
#[error("cannot provision")]
struct CannotProvision(#[source] std::io::Error);

fn error() -> CannotProvision {
    CannotProvision(std::io::Error::other("the disk is full"))
}

async fn fail_locally(_: Arc<Host>, _: Arc<()>) -> Result<Action, Box<dyn std::error::Error>> {
    Err(error().into())
}

#[tokio::test(start_paused = true)]
async fn a_warning_names_the_object_and_the_causes_of_its_error() {
    for way in [
        "policy",
        "anyhow-policy",
        "boxed-policy",
        "manager",
        "anyhow",
        "io",
        "own",
        "local",
        "local-manager",
        "boxed",
    ] {
        let (lab, name) = (Lab::with_hosts(0).await, format!("logged-by-{way}"));
        let warnings = Log::of_warnings(&format!("Host lab/{name}"));
        lab.create(&name).await;
        let (controller, unit) = (alone(&lab.link("a")).build().unwrap(), Arc::new(()));
        let fail = async |_, _| Err(error());
        let task = match way {
            "policy" => tokio::spawn(
                controller.run(with_error_policy(fail, async |_, _, _| Action::retry()), unit),
            ),
            "anyhow-policy" => {
                let fail = async |_, _| Err(anyhow::Error::from(error()));
                let policy = async |_, error: anyhow::Error, _| {
                    assert!(error.is::<CannotProvision>());
                    Action::retry()
                };
                tokio::spawn(controller.run(with_error_policy(fail, policy), unit))
            }
            "boxed-policy" => {
                let fail = async |_, _| Err(tower::BoxError::from(error()));
                let reconcile = with_error_policy(fail, async |_, _, _| Action::retry());
                tokio::spawn(controller.run(reconcile, unit))
            }
            "io" => {
                tokio::spawn(controller.run(async |_, _| Err(std::io::Error::other(error())), unit))
            }
            "own" => tokio::spawn(controller.run(fail, unit)),
            "local" => tokio::spawn(controller.run(fail_locally, unit)),
            "local-manager" => {
                tokio::spawn(Manager::new().add(controller, fail_locally, unit).run())
            }
            "manager" => tokio::spawn(Manager::new().add(controller, fail, unit).run()),
            "anyhow" => {
                tokio::spawn(controller.run(async |_, _| Err(anyhow::Error::from(error())), unit))
            }
            _ => {
                tokio::spawn(controller.run(async |_, _| Err(tower::BoxError::from(error())), unit))
            }
        };
        sleep(SECOND).await;
        task.abort();
        let line = &warnings.take()[0];
        assert!(line.contains("cannot provision: the disk is full"), "{line}");
    }
}

/// Runs a controller that logs each reconcile and gives what `policy` says after each error.
fn with_policy<Fut: Future<Output = Result<Action, String>> + Send + 'static>(
    builder: ControllerBuilder<Host>,
    policy: fn() -> Action,
    reconcile: impl Fn(Arc<Host>, usize) -> Fut + Send + Sync + 'static,
) -> (Log, Running) {
    let (log, runs) = (Log::default(), Log::default());
    let counted = move |host: Arc<Host>, runs: Arc<Log>| {
        runs.push("");
        reconcile(host, runs.len())
    };
    let (reconcile, runs) =
        (with_error_policy(counted, move |_, _, _| std::future::ready(policy())), Arc::new(runs));
    let running = log.run(builder, move |host| {
        let run = reconcile(host, runs.clone());
        async { Ok(run.await?) }
    });
    (log, running)
}

#[tokio::test(start_paused = true)]
async fn an_object_that_triggers_itself_backs_off_though_its_policy_gives_up() {
    let wait = || Action::wait_for(std::future::pending::<()>());
    // The queue doubles the spacing from 10 ms to 10 s. A parked key has only the limit on triggers.
    for (policy, most) in [(Action::give_up as fn() -> _, 19), (Action::done, 19), (wait, 81)] {
        // Without a lag the event comes before the reconcile has ended.
        for (lag, writes_a_child) in [(0, false), (100, false), (0, true), (100, true)] {
            let lab = Lab::with_hosts(1).await;
            let (link, children) = (lab.link("a"), Api::namespaced(lab.server.client(), "other"));
            let child = Host::new(&name(0), HostSpec::default());
            children.create(&PostParams::default(), &child).await.unwrap();
            link.set_watch_lag(Duration::from_millis(lag));
            let parent = |child: Host| Some(ObjectRef::new(&child.name_any()).within("lab"));
            let watched = Api::namespaced(link.client(), "other");
            let builder = alone(&link).watches(watched, Default::default(), parent);
            let written = if writes_a_child { children } else { lab.hosts.clone() };
            let (log, _running) = with_policy(builder, policy, move |_, run| {
                let (written, status) = (written.clone(), json!({"status": {"failures": run}}));
                async move {
                    let (params, status) = (PatchParams::default(), Patch::Merge(status));
                    written.patch_status(&name(0), &params, &status).await.unwrap();
                    sleep(SECOND / 20).await;
                    Err("it cannot be mended".into())
                }
            });
            sleep(60 * SECOND).await;
            let runs = log.len();
            assert!((10..=most).contains(&runs), "{runs} runs");
            lab.patch(&name(0), json!({"spec": {"image": "v2"}})).await;
            // The queue spaces the runs of a key that keeps giving up, by at most 10 s.
            within(10 * SECOND, "a new spec runs", || log.len() > runs).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_loop_of_give_ups_is_spaced_by_the_users_own_backoff() {
    let lab = Lab::with_hosts(1).await;
    let (hosts, backoff) = (lab.hosts.clone(), keylane::Backoff::exponential(SECOND, 5 * SECOND));
    let builder = alone(&lab.link("a")).queue(|queue| queue.backoff(backoff));
    let (log, _running) = with_policy(builder, Action::give_up, move |_, run| {
        let (hosts, status) = (hosts.clone(), json!({"status": {"failures": run}}));
        async move {
            let (params, status) = (PatchParams::default(), Patch::Merge(status));
            hosts.patch_status(&name(0), &params, &status).await.unwrap();
            Err("it cannot be mended".into())
        }
    });
    sleep(1500 * SECOND).await;
    log.take();
    sleep(500 * SECOND).await;
    assert!((99..=101).contains(&log.len()), "{} runs", log.len());
}

#[tokio::test(start_paused = true)]
async fn an_object_that_was_given_up_and_is_in_no_loop_runs_at_each_trigger_and_at_no_other_time() {
    let lab = Lab::with_hosts(1).await;
    let (log, _running) =
        with_policy(alone(&lab.link("a")), Action::give_up, async |_, _| Err("not yet".into()));
    for round in 1..30 {
        sleep(31 * SECOND).await;
        assert_eq!(log.len(), round);
        lab.patch(&name(0), json!({"metadata": {"labels": {"round": round.to_string()}}})).await;
        within(SECOND / 10, "it runs", || log.len() > round).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_rest_ends_a_loop_of_give_ups_however_long_its_backoff_has_grown() {
    let lab = Lab::with_hosts(1).await;
    let hosts = lab.hosts.clone();
    let (log, _running) = with_policy(alone(&lab.link("a")), Action::give_up, move |_, run| {
        let (hosts, status) = (hosts.clone(), json!({"status": {"failures": run.min(20)}}));
        async move {
            let (params, status) = (PatchParams::default(), Patch::Merge(status));
            hosts.patch_status(&name(0), &params, &status).await.unwrap();
            Err("not yet".into())
        }
    });
    within(3 * HOUR, "the loop ends", || log.len() == 21).await;
    sleep(31 * SECOND).await;
    lab.patch(&name(0), json!({"metadata": {"labels": {"mended": "yes"}}})).await;
    within(SECOND, "it runs", || log.len() == 22).await;
}

#[tokio::test(start_paused = true)]
async fn a_reconcile_that_ends_a_loop_of_give_ups_has_its_triggers_at_once() {
    let lab = Lab::with_hosts(1).await;
    let hosts = lab.hosts.clone();
    let (log, _running) = with_policy(alone(&lab.link("a")), Action::give_up, move |_, run| {
        let (hosts, status) = (hosts.clone(), json!({"status": {"failures": run.min(15)}}));
        async move {
            hosts
                .patch_status(&name(0), &PatchParams::default(), &Patch::Merge(status))
                .await
                .unwrap();
            sleep(SECOND / 20).await;
            if run < 15 { Err("not yet".into()) } else { Ok(Action::done()) }
        }
    });
    within(HOUR, "it succeeds", || log.len() >= 15).await;
    within(SECOND, "its last write triggers it", || log.len() == 16).await;
}

#[tokio::test(start_paused = true)]
async fn a_delete_during_a_run_overrides_the_delay_that_it_returns() {
    let (lab, log) = (Lab::with_hosts(2).await, Log::default());
    lab.patch(&name(0), json!({"metadata": {"finalizers": ["keylane.example/a"]}})).await;
    let _running = log.run(alone(&lab.link("a")).on_delete(log.deletes()), async |_| {
        sleep(LEASE).await;
        Ok(Action::retry_after(HOUR))
    });
    sleep(SECOND).await;
    lab.delete(&name(0)).await;
    lab.delete(&name(1)).await;
    sleep(HOUR / 2).await;
    assert_eq!([log.count("host-000"), log.count("deleted host-001")], [2, 1]);
}
