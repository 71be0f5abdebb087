//! Reconciles that hang, and what `Health` says of progress.

use std::future::pending;

use keylane::{Adaptive, step_aside};
use keylane_kube::track_writes;

use super::*;
use crate::log::Outcome;

/// The first eight hosts take an hour.
async fn mostly_hang(host: Arc<Host>) -> Outcome {
    if host.name_any() < name(8) {
        sleep(HOUR).await;
    }
    Ok(Action::done())
}

#[tokio::test(start_paused = true)]
async fn reconciles_that_hang_are_named_and_cease_to_count_against_the_default_concurrency() {
    let (lab, log, warnings) =
        (Lab::with_hosts(20).await, Log::default(), Log::of_warnings("lab/a-hanger"));
    lab.create("a-hanger").await;
    let running = log.run(alone(&lab.link("a")), mostly_hang);
    sleep(29 * SECOND).await;
    assert_eq!(log.len(), 8);
    within(3 * SECOND, "the rest have run", || log.len() == 21).await;
    sleep(HOUR / 2).await;
    let health = running.handle.health();
    assert_eq!((health.long_runs, health.stalled_for, warnings.len()), (9, None, 1));
    assert!(health.is_ready() && health.is_live());

    sleep(HOUR).await;
    let stats = running.handle.stats();
    assert_eq!((stats.concurrency, stats.running, log.len()), (8, 0, 21));
}

/// Hosts that hang, and behind them `well` that do not.
async fn behind_hung(hung: usize, well: usize) -> (Lab, Log, Running) {
    let (lab, served) = (Lab::with_hosts(hung).await, Log::default());
    for number in 0..well {
        lab.create(&format!("well-{number}")).await;
    }
    let log = served.clone();
    let running = Log::default().run(alone(&lab.link("a")), move |host| {
        let log = log.clone();
        async move {
            if !host.name_any().starts_with("well") {
                pending::<()>().await;
            }
            log.push("");
            Ok(Action::done())
        }
    });
    (lab, served, running)
}

#[tokio::test(start_paused = true)]
async fn every_eight_reconciles_that_hang_delay_the_rest_of_a_list_by_one_round() {
    for (hung, well) in [(8, 500), (39, 9), (160, 9), (640, 9)] {
        let (_lab, served, running) = behind_hung(hung, well).await;
        let are_served = || {
            assert!(running.handle.health().is_live(), "a restart would begin the list again");
            served.len() == well
        };
        within(hung as u32 / 8 * 31 * SECOND, "the rest are served", are_served).await;
        sleep(62 * SECOND).await;
        assert_eq!(running.handle.stats().concurrency, hung + 8);
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_object_waits_one_round_however_many_listed_ones_hang() {
    let (lab, served, _running) = behind_hung(640, 0).await;
    sleep(SECOND).await;
    lab.create("well-new").await;
    within(31 * SECOND, "it is served", || served.len() == 1).await;
}

#[tokio::test(start_paused = true)]
async fn a_stall_that_outlasts_the_first_added_workers_shows_until_a_run_ends() {
    let (_lab, served, running) = behind_hung(24, 1).await;
    let health = || running.handle.health();
    within(35 * SECOND, "the stall shows", || health().stalled_for.is_some()).await;
    within(31 * SECOND, "it is not ready", || !health().is_ready()).await;
    within(31 * SECOND, "the last one is served", || served.len() == 1).await;
    assert!(health().is_ready() && health().stalled_for.is_none());
}

#[tokio::test(start_paused = true)]
async fn slow_reconciles_start_eight_in_a_round_before_and_after_the_first_success() {
    for seconds in [50_u32, 290] {
        let lab = Lab::with_hosts(400).await;
        let running = Log::default().run(alone(&lab.link("a")), move |_| async move {
            sleep(seconds * SECOND).await;
            Ok(Action::done())
        });
        for elapsed in 1..=600 {
            sleep(SECOND).await;
            let (stats, most) = (running.handle.stats(), 8 * seconds.div_ceil(30) as usize);
            assert!(stats.ready > 0 && stats.running <= most, "after {elapsed} s: {stats:?}");
            assert!(elapsed <= seconds || running.handle.health().is_ready());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn last_runs_that_hang_do_not_stop_the_rest_either() {
    let (lab, log) = (Lab::with_hosts(8).await, Log::default());
    let _running =
        log.run(alone(&lab.link("a")).on_delete(|_| pending::<anyhow::Result<()>>()), succeed);
    sleep(SECOND).await;
    for number in 0..8 {
        lab.delete(&name(number)).await;
    }
    lab.create("new").await;
    within(32 * SECOND, "a new host runs", || log.count("new") == 1).await;
}

#[tokio::test(start_paused = true)]
async fn a_concurrency_that_was_chosen_holds_and_its_stall_is_reported() {
    for way in ["builder", "adaptive", "handle"] {
        let (lab, log) = (Lab::with_hosts(9).await, Log::default());
        let warnings = Log::of_warnings("the controller is stalled");
        let builder = alone(&lab.link("a")).queue(|queue| match way {
            "builder" => queue.concurrency(8),
            "adaptive" => queue.adaptive(Adaptive::between(1, 8)),
            _ => queue,
        });
        let running = log.run(builder, mostly_hang);
        if way == "handle" {
            running.handle.set_concurrency(8).unwrap();
        }
        let health = || running.handle.health();
        within(32 * SECOND, "the stall shows", || health().stalled_for.is_some()).await;
        assert!(
            health().is_ready() && health().to_string().contains("stalled") && warnings.len() > 0
        );
        within(32 * SECOND, "it is not ready", || !health().is_ready()).await;
        assert!(health().is_live());
        sleep(600 * SECOND).await;
        assert!(!health().is_live() && log.len() == 8, "{way}");

        running.handle.pause();
        within(2 * SECOND, "a pause is no stall", || health().is_ready() && health().is_live())
            .await;
    }
}

#[tokio::test(start_paused = true)]
async fn time_aside_does_not_make_a_run_long() {
    let lab = Lab::with_hosts(40).await;
    let running = Log::default().run(alone(&lab.link("a")), async |_| {
        step_aside(sleep(100 * SECOND)).await;
        sleep(20 * SECOND).await;
        Ok(Action::done())
    });
    for _ in 0..250 {
        sleep(SECOND).await;
        assert_eq!((running.handle.stats().concurrency, running.handle.health().long_runs), (8, 0));
    }
    assert!(running.is_quiet());
}

#[tokio::test(start_paused = true)]
async fn a_cache_that_is_behind_shows_until_it_has_caught_up() {
    let lab = Lab::with_hosts(1).await;
    let link = lab.link("a");
    link.set_watch_lag(HOUR);
    let hosts = Api::namespaced(track_writes(link.client()), "lab");
    let slow = link.clone();
    let builder = Controller::builder(hosts.clone(), Default::default());
    let running = Log::default().run(builder, move |host| {
        let hosts = hosts.clone();
        fail_all(&slow, Verb::List, Fault::DelayReply(60 * SECOND));
        async move {
            if host.phase() == Phase::Ready {
                return Ok(Action::done());
            }
            set_phase(&hosts, &name(0), Phase::Ready).await?;
            Ok(Action::advance())
        }
    });
    let health = || running.handle.health();
    within(LEASE, "it shows", || health().to_string().contains("lab/hosts has been behind")).await;
    within(31 * SECOND, "it is not ready", || !health().is_ready()).await;
    within(31 * SECOND, "it is well", || health().to_string() == "synced, leading").await;
}

#[tokio::test(start_paused = true)]
async fn the_series_that_the_alerts_and_the_dashboard_read_follow_the_health() {
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _local = metrics::set_default_local_recorder(&recorder);
    let lab = Lab::with_hosts(2).await;
    let builder = alone(&lab.link("a")).queue(|queue| queue.name("lab").concurrency(1));
    let _running = Log::default().run(builder, mostly_hang);
    let value = |series: &str| {
        let (text, prefix) =
            (recorder.handle().render(), format!("{series}{{controller=\"lab\"}} "));
        let line = text.lines().find_map(|line| line.strip_prefix(&prefix));
        line.unwrap_or_else(|| panic!("no {series} in {text}")).parse::<f64>().unwrap()
    };
    let values = || ["ready", "live"].map(|it| value(&format!("keylane_controller_{it}")));
    sleep(2 * SECOND).await;
    assert_eq!(values(), [1.0, 1.0]);
    sleep(HOUR / 4).await;
    assert!(values() == [0.0, 0.0] && value("keylane_controller_stalled_seconds") > 890.0);

    for file in ["alerts.yml", "dashboard.json"] {
        let text =
            std::fs::read_to_string(format!("{}/../monitoring/{file}", env!("CARGO_MANIFEST_DIR")))
                .unwrap();
        let words = text.split(|it: char| !it.is_ascii_lowercase() && it != '_');
        assert_eq!(
            words.filter(|word| word.starts_with("keylane_controller_")).map(value).count(),
            6
        );
    }
}
