//! Last runs around a hand-over.

use std::collections::BTreeSet;

use futures::StreamExt;
use keylane_kube::replicas::Election;
use kube::runtime::watcher::Event;
use tokio::time::sleep_until;

use super::stale_caches::with_opaque_versions;
use super::*;

/// What all replicas did, in order: `built UID` and `cleaned UID`.
#[derive(Clone, Default)]
struct Story(Log);

impl Story {
    /// A replica whose reconciles and last runs each take `time`.
    fn start(&self, builder: ControllerBuilder<Host>, time: Duration) -> Running {
        let (built, cleaned) = (self.0.clone(), self.0.clone());
        let builder = builder.on_delete(move |host| {
            let cleaned = cleaned.clone();
            async move {
                sleep(time).await;
                cleaned.push(format!("cleaned {}", host.uid().unwrap()));
                anyhow::Ok(())
            }
        });
        Log::default().run(builder, move |host| {
            built.push(format!("built {}", host.uid().unwrap()));
            async move {
                sleep(time).await;
                Ok(Action::done())
            }
        })
    }

    fn places(&self, what: &str, host: &Host) -> Vec<usize> {
        let (entries, wanted) = (self.0.entries(), format!("{what} {}", host.uid().unwrap()));
        (0..entries.len()).filter(|place| entries[*place] == wanted).collect()
    }

    fn cleaned(&self) -> Vec<String> {
        self.0.entries().into_iter().filter(|entry| entry.starts_with("cleaned")).collect()
    }

    /// The old object had one last run, after all its reconciles and before all of the new one's.
    fn assert_in_order(&self, old: &Host, new: &Host) {
        let [cleaned] = self.places("cleaned", old)[..] else { panic!("{:#?}", self.0.entries()) };
        assert!(self.places("built", old).iter().all(|built| *built < cleaned));
        assert!(self.places("built", new).first().is_some_and(|built| cleaned < *built));
    }
}

/// Returns each old host with its successor.
async fn recreate_all(lab: &Lab) -> Vec<(Host, Host)> {
    let mut pairs = Vec::new();
    for old in lab.hosts.list(&Default::default()).await.unwrap() {
        lab.delete(&old.name_any()).await;
        let new = lab.create(&old.name_any()).await;
        pairs.push((old, new));
    }
    pairs
}

/// Re-creates every host between the end of `old` and the start of the next replica.
async fn assert_no_last_run_is_lost_in_a_gap(lab: &Lab, story: &Story, role: Role, old: Running) {
    shut_down(old).await;
    let pairs = recreate_all(lab).await;
    let _new = story.start(role.builder(&lab.link("b")), SECOND);
    sleep(LEASE).await;
    pairs.iter().for_each(|(old, new)| story.assert_in_order(old, new));
}

#[tokio::test(start_paused = true)]
async fn a_busy_member_does_not_repeat_a_last_run_after_the_successor_was_built() {
    let (lab, story) = (Lab::with_hosts(20).await, Story::default());
    let a = story.start(Role::Shards.builder(&lab.link("a")), SECOND);
    let busy = Role::Shards.builder(&lab.link("b")).queue(|queue| queue.concurrency(1));
    let b = story.start(busy, 60 * SECOND);
    sleep(LEASE).await;
    let pairs = recreate_all(&lab).await;
    sleep(LEASE).await;
    shut_down(a).await;
    b.handle.set_concurrency(100).unwrap();
    sleep(12 * LEASE).await;
    pairs.iter().for_each(|(old, new)| story.assert_in_order(old, new));
}

#[tokio::test(start_paused = true)]
async fn a_replica_whose_watch_lags_repeats_no_last_run_and_revives_no_deleted_object() {
    for (role, crashes) in ROLES.into_iter().flat_map(|role| [(role, false), (role, true)]) {
        let (lab, story) = (Lab::with_hosts(20).await, Story::default());
        let (link, caught_up) = (lab.link("a"), Instant::now() + 6 * LEASE);
        let a = story.start(role.builder(&link), SECOND);
        sleep(LEASE).await;
        let other = lab.link("b");
        let lagging = source(&other).wrap(move |events| {
            events.then(move |event| async move {
                if matches!(event, Ok(Event::Delete(_))) {
                    sleep_until(caught_up).await;
                }
                event
            })
        });
        let _b = story.start(role.on(Controller::for_source(lagging), &other), SECOND);
        sleep(LEASE).await;
        let pairs = recreate_all(&lab).await;
        sleep(LEASE).await;
        if crashes {
            link.set_cut(true);
        } else {
            shut_down(a).await;
        }
        sleep(5 * LEASE).await;
        pairs.iter().for_each(|(old, new)| story.assert_in_order(old, new));
    }
}

#[tokio::test(start_paused = true)]
async fn a_rolling_restart_loses_no_last_run() {
    assert_no_last_run_is_lost_in_a_rolling_restart(2 * SECOND, source).await;
}

#[tokio::test(start_paused = true)]
async fn nor_does_it_with_versions_that_are_no_numbers() {
    for lag in [Duration::ZERO, SECOND] {
        assert_no_last_run_is_lost_in_a_rolling_restart(LEASE, |link| {
            link.set_watch_lag(lag);
            let hosts = Api::namespaced(with_opaque_versions(link.client()), "lab");
            Source::new(hosts, Default::default())
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn nor_with_a_list_of_namespaces() {
    assert_no_last_run_is_lost_in_a_rolling_restart(LEASE, |link| {
        Source::in_namespaces(hosts(link), Default::default(), ["elsewhere", "lab"]).unwrap()
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_digest_divides_the_last_runs_though_the_new_owners_watch_is_behind_the_old_ones() {
    for role in ROLES {
        let (lab, story) = (Lab::with_hosts(20).await, Story::default());
        let start = |lag| {
            let link = lab.link("hosts");
            link.set_watch_lag(lag);
            let hosts = Api::namespaced(with_opaque_versions(link.client()), "lab");
            let builder = Controller::builder(hosts, Default::default());
            story.start(role.on(builder, &lab.link("leases")), SECOND / 10)
        };
        let old = start(Duration::ZERO);
        sleep(SECOND).await;
        let _new = start(3 * SECOND);
        sleep(2 * LEASE).await;
        let mut pairs = Vec::new();
        for (number, host) in
            lab.hosts.list(&Default::default()).await.unwrap().into_iter().enumerate()
        {
            if number == 10 {
                sleep(SECOND).await;
                old.handle.shutdown();
            }
            lab.delete(&host.name_any()).await;
            pairs.push((lab.create(&host.name_any()).await, host));
        }
        sleep(2 * LEASE).await;
        pairs.iter().for_each(|(new, old)| story.assert_in_order(old, new));
    }
}

#[tokio::test(start_paused = true)]
async fn controllers_that_share_an_election_each_make_every_last_run_once() {
    let (lab, stories) = (Lab::with_hosts(60).await, [(); 2].map(|()| Story::default()));
    // The second controller's watch is behind, so their watermarks differ.
    let start = || {
        let (link, slow) = (lab.link(""), lab.link(""));
        slow.set_watch_lag(SECOND);
        let election = Election::new(&replica(&link), "hosts");
        let selected = watcher::Config::default().labels("watched");
        let builders = [alone(&link), Controller::builder(hosts(&slow), selected)];
        let builders =
            builders.map(|it| it.elected_by(&election).queue(|queue| queue.concurrency(32)));
        Vec::from_iter(stories.iter().zip(builders).map(|(story, it)| story.start(it, SECOND)))
    };
    let mut replicas = vec![start()];
    sleep(LEASE).await;
    for number in 0..60 {
        match number {
            5 | 30 => replicas.push(start()),
            15 | 45 => replicas[number / 30].iter().for_each(|it| it.handle.shutdown()),
            _ => {}
        }
        lab.delete(&name(number)).await;
        sleep(SECOND / 4).await;
    }
    sleep(2 * LEASE).await;
    for cleaned in stories.iter().map(Story::cleaned) {
        assert_eq!((cleaned.len(), BTreeSet::from_iter(&cleaned).len()), (60, 60));
    }
}

/// Three replicas are replaced, one in each `step`.
async fn assert_no_last_run_is_lost_in_a_rolling_restart(
    step: Duration,
    source: impl Fn(&Link) -> Source<Host>,
) {
    for role in ROLES {
        let (lab, story) = (Lab::with_hosts(150).await, Story::default());
        let start = || {
            let builder = role.on(Controller::for_source(source(&lab.link(""))), &lab.link(""));
            story.start(builder.queue(|queue| queue.concurrency(32)), 2 * SECOND)
        };
        let old = [start(), start(), start()];
        sleep(LEASE).await;
        let delete_all = async {
            for number in 0..150 {
                lab.delete(&name(number)).await;
                sleep(step / 20).await;
            }
        };
        // Each new replica starts while the last old one is still stopping.
        let restart = async {
            let mut new = Vec::new();
            for old in old {
                new.push(start());
                sleep(step * 3 / 4).await;
                tokio::spawn(shut_down(old));
                sleep(step / 4).await;
            }
            new
        };
        let _new = tokio::join!(delete_all, restart);
        sleep(2 * LEASE).await;
        let cleaned = story.cleaned();
        assert_eq!((cleaned.len(), BTreeSet::from_iter(&cleaned).len()), (150, 150), "{role:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_starts_after_the_last_has_stopped_makes_the_last_runs_of_the_gap() {
    for role in ROLES {
        let (lab, story) = (Lab::with_hosts(20).await, Story::default());
        let old = story.start(role.builder(&lab.link("a")), SECOND);
        sleep(LEASE).await;
        assert_no_last_run_is_lost_in_a_gap(&lab, &story, role, old).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_delete_that_only_a_relist_shows_gets_its_last_run_after_a_take_over() {
    for role in ROLES {
        let (lab, story) = (Lab::with_hosts(5).await, Story::default());
        let link = lab.link("a");
        let _running = story.start(role.builder(&link), SECOND);
        sleep(LEASE).await;
        link.set_watch_lag(HOUR);
        let pairs = recreate_all(&lab).await;
        lab.server.compact();
        link.set_watch_lag(Duration::ZERO);
        link.break_watches();
        sleep(LEASE).await;
        pairs.iter().for_each(|(old, new)| story.assert_in_order(old, new));
    }
}

#[tokio::test(start_paused = true)]
async fn a_delete_that_only_the_new_leaders_list_shows_gets_its_last_run() {
    let (lab, story) = (Lab::with_hosts(5).await, Story::default());
    let leader = story.start(Role::Election.builder(&lab.link("a")), SECOND);
    sleep(LEASE).await;
    let link = lab.link("b");
    let _standby = story.start(Role::Election.builder(&link), SECOND);
    sleep(LEASE).await;
    fail_next(&link, Verb::List, Fault::Delay(2 * SECOND));
    shut_down(leader).await;
    sleep(SECOND).await;
    let pairs = recreate_all(&lab).await;
    sleep(LEASE).await;
    pairs.iter().for_each(|(old, new)| story.assert_in_order(old, new));
}

#[tokio::test(start_paused = true)]
async fn a_hand_over_after_a_relist_and_no_event_loses_no_last_run() {
    for (role, is_wrapped) in ROLES.into_iter().flat_map(|role| [(role, false), (role, true)]) {
        let (lab, story) = (Lab::with_hosts(20).await, Story::default());
        let link = lab.link("a");
        let source = if is_wrapped { source(&link).wrap(|events| events) } else { source(&link) };
        let old = story.start(role.on(Controller::for_source(source), &link), SECOND);
        sleep(LEASE).await;
        lab.server.compact();
        link.break_watches();
        sleep(LEASE).await;
        assert_no_last_run_is_lost_in_a_gap(&lab, &story, role, old).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_last_try_does_not_keep_the_next_of_its_name_waiting() {
    let (lab, tries) = (Lab::with_hosts(1).await, Log::default());
    let tried = tries.clone();
    let builder = alone(&lab.link("a"))
        .queue(|queue| queue.backoff(keylane::Backoff::exponential(HOUR / 4, HOUR / 4)))
        .on_delete(move |_| {
            tried.push("try");
            async { Err("the backend is down") }
        });
    let running = Log::default().run(builder, succeed);
    sleep(SECOND).await;
    recreate_all(&lab).await;
    lab.delete(&name(0)).await;
    sleep(SECOND).await;
    let began = Instant::now();
    shut_down(running).await;
    assert_eq!((tries.len(), began.elapsed()), (3, Duration::ZERO));
}

#[tokio::test(start_paused = true)]
async fn a_last_run_that_still_fails_at_a_shutdown_has_one_more_try_and_is_logged_as_lost() {
    let warnings = Log::of_warnings("is lost");
    for role in [None, Some(Role::Election), Some(Role::Shards)] {
        for failure in ["error", "panic"] {
            let (lab, tries) = (Lab::with_hosts(0).await, Log::default());
            let (link, name) = (
                lab.link("a"),
                format!("{role:?}-{failure}").replace(['(', ')'], "").to_lowercase(),
            );
            let builder = role.map_or_else(|| alone(&link), |role| role.builder(&link));
            let tried = tries.clone();
            let builder = builder.on_delete(move |_| {
                tried.push("try");
                async move {
                    assert!(failure != "panic", "a panic that the test asked for");
                    Err("the backend is down")
                }
            });
            let running = Log::default().run(builder, succeed);
            lab.create(&name).await;
            sleep(LEASE).await;
            lab.delete(&name).await;
            sleep(LEASE).await;

            let is_lost = |line: &&String| line.contains(&name);
            let lost = || warnings.entries().iter().filter(is_lost).count();
            assert!(tries.take().len() > 1 && lost() == 0);
            shut_down(running).await;
            assert_eq!((tries.len(), lost()), (1, 1), "{name}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_makes_the_last_runs_that_wait_behind_reconciles_and_no_other_run() {
    let (lab, log) = (Lab::with_hosts(100).await, Log::default());
    let builder =
        alone(&lab.link("a")).queue(|queue| queue.concurrency(1)).on_delete(log.deletes());
    let running = log.run(builder, async |_| {
        sleep(HOUR / 2).await;
        Ok(Action::done())
    });
    sleep(SECOND).await;
    lab.delete(&name(7)).await;
    sleep(SECOND).await;
    shut_down(running).await;
    assert_eq!(log.take(), ["host-000", "deleted host-007"]);
}
