//! Controllers that share an election or a manager.

use std::collections::BTreeSet;
use std::future::pending;

use keylane_kube::replicas::Election;
use keylane_kube::{Error, Manager, Source};

use super::*;
use crate::log::Outcome;

async fn log_name(host: Arc<Host>, log: Arc<Log>) -> Outcome {
    log.push(host.name_any());
    Ok(Action::done())
}

#[tokio::test(start_paused = true)]
async fn two_controllers_that_stand_apart_in_one_election_are_warned() {
    let (lab, warnings) = (Lab::with_hosts(1).await, Log::of_warnings("stood-"));
    let (link, [apart, shared]) = (lab.link("a"), [(); 2].map(|()| Log::default()));
    let election = Election::new(&replica(&link), "stood-together");
    let _running = [(); 2].map(|()| {
        let alone_in_election = alone(&link).leader_election(&replica(&link), "stood-apart");
        (
            apart.run(alone_in_election, succeed),
            shared.run(alone(&link).elected_by(&election), succeed),
        )
    });
    sleep(LEASE).await;
    assert_eq!((apart.len(), shared.len()), (1, 2));
    let [warning] = &warnings.take()[..] else { panic!("not one warning") };
    assert!(warning.contains("stood-apart") && warning.contains("elected_by"), "{warning}");
}

#[tokio::test(start_paused = true)]
async fn if_one_controller_cannot_work_all_of_its_election_step_down() {
    for lacks_a_related_store in [false, true] {
        let (lab, [a, b]) = (Lab::with_hosts(1).await, [(); 2].map(|()| Log::default()));
        let (link, blind) = (lab.link("a"), lab.link("blind"));
        fail_all(&blind, Verb::List, Fault::Refuse(403));
        let failing = match lacks_a_related_store {
            true => {
                let related = Api::<Host>::all(keylane_kube::track_writes(blind.client()));
                let related = Source::new(related, Default::default());
                let _read = related.store();
                alone(&link).owns_source(related)
            }
            false => alone(&blind),
        };
        let election = Election::new(&replica(&link), "hosts");
        let _first = [alone(&link), failing].map(|it| a.run(it.elected_by(&election), succeed));
        sleep(SECOND).await;
        assert_eq!(a.take().len(), 1);
        let standby = b.run(Role::Election.builder(&lab.link("b")), succeed);
        within(2 * LEASE, "the standby leads", || b.len() == 1).await;

        shut_down(standby).await;
        sleep(4 * LEASE).await;
        assert!(a.len() == 0 && election.term().is_none(), "neither stands alone");
        blind.intercept(|_| None);
        within(8 * LEASE, "both lead again", || a.len() == 2).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_shared_lease_is_given_up_only_when_the_last_reconcile_has_ended() {
    let (lab, next) = (Lab::with_hosts(1).await, Log::default());
    let link = lab.link("a");
    let election = Election::new(&replica(&link), "hosts");
    let quick = Log::default().run(alone(&link).elected_by(&election), succeed);
    let slow = Log::default().run(alone(&link).elected_by(&election), async |_| {
        sleep(4 * LEASE).await;
        Ok(Action::done())
    });
    sleep(SECOND).await;
    let _standby = next.run(Role::Election.builder(&lab.link("b")), succeed);
    slow.handle.shutdown();
    shut_down(quick).await;
    sleep(3 * LEASE).await;
    assert_eq!(next.len(), 0);
    within(LEASE, "the standby leads", || next.len() == 1).await;
}

#[tokio::test(start_paused = true)]
async fn a_wait_to_be_elected_ends_when_no_controller_is_left_to_stand() {
    let lab = Lab::with_hosts(0).await;
    let link = lab.link("a");
    let election = Election::new(&replica(&link), "hosts");
    let elected = || tokio::time::timeout(HOUR, election.elected());
    assert!(elected().await.is_err(), "a controller may be still to come");
    drop(alone(&link).elected_by(&election));
    assert!(elected().await.unwrap().is_none(), "its controller never ran");

    let _leader = Log::default().run(Role::Election.builder(&lab.link("b")), succeed);
    sleep(SECOND).await;
    let [first, second] =
        [(); 2].map(|()| Log::default().run(alone(&link).elected_by(&election), succeed));
    shut_down(first).await;
    assert!(elected().await.is_err(), "one still stands by");
    let (term, ()) = tokio::join!(elected(), shut_down(second));
    assert!(term.unwrap().is_none());
}

/// With one watermark for both, the quick watch's would make the next leader skip or repeat the slow one's.
#[tokio::test(start_paused = true)]
async fn controllers_that_share_a_term_repeat_no_last_run() {
    let (lab, logs) = (Lab::with_hosts(10).await, [(); 2].map(|()| Log::default()));
    let start = |lags: [Duration; 2]| {
        let election = Election::new(&replica(&lab.link("leases")), "hosts");
        [0, 1].map(|index| {
            let link = lab.link("");
            link.set_watch_lag(lags[index]);
            Log::default()
                .run(alone(&link).elected_by(&election).on_delete(logs[index].deletes()), succeed)
        })
    };
    let first = start([Duration::ZERO, 5 * SECOND]);
    sleep(LEASE).await;
    let _second = start([Duration::ZERO; 2]);
    sleep(LEASE).await;
    for number in 0..8 {
        lab.delete(&name(number)).await;
        sleep(SECOND).await;
    }
    sleep(SECOND / 2).await;
    for running in first {
        shut_down(running).await;
    }
    sleep(LEASE).await;
    lab.delete(&name(9)).await;
    sleep(LEASE).await;
    assert_eq!(logs[0].len(), 9);
    for log in logs {
        assert_eq!(BTreeSet::from_iter(log.entries()).len(), log.len());
        assert_eq!(log.count("deleted host-009"), 1);
    }
}

fn manage(builders: [ControllerBuilder<Host>; 2], log: &Log) -> Manager {
    let add = |manager: Manager, builder: ControllerBuilder<Host>| {
        manager.add(builder.build().unwrap(), log_name, Arc::new(log.clone()))
    };
    builders.into_iter().fold(Manager::new(), add)
}

#[tokio::test(start_paused = true)]
async fn under_a_manager_nothing_is_reconciled_until_every_store_has_filled() {
    let (lab, log) = (Lab::with_hosts(1).await, Log::default());
    let slow = lab.link("slow");
    fail_next(&slow, Verb::List, Fault::DelayReply(60 * SECOND));
    let task = tokio::spawn(manage([alone(&lab.link("a")), alone(&slow)], &log).run());
    sleep(59 * SECOND).await;
    assert_eq!(log.len(), 0);
    within(2 * SECOND, "both run", || log.len() == 2).await;

    task.abort();
    sleep(SECOND).await;
    lab.create("late").await;
    sleep(SECOND).await;
    assert_eq!(log.len(), 2, "dropping the manager stops them");
}

#[tokio::test(start_paused = true)]
async fn a_store_that_does_not_fill_in_two_minutes_is_an_error_that_names_the_cause() {
    let (lab, log, start) = (Lab::with_hosts(1).await, Log::default(), Instant::now());
    let blind = lab.link("blind");
    fail_all(&blind, Verb::List, Fault::Refuse(403));
    let builders = [alone(&lab.link("a")), alone(&blind).queue(|queue| queue.name("blind"))];
    let error = manage(builders, &log).run().await.unwrap_err();
    assert_eq!((start.elapsed().as_secs(), log.len()), (120, 0));
    let text = error.to_string();
    let Error::NotSynced { controllers, .. } = &error else { panic!("{text}") };
    let [(name, health)] = &controllers[..] else { panic!("{text}") };
    assert_eq!((&**name, health.synced, health.failing_requests.len()), ("blind", false, 1));
    assert!(text.contains("blind: not synced") && text.contains("/namespaces/lab/hosts"), "{text}");
    assert!(text.contains("Forbidden"), "{text}");
}

#[tokio::test(start_paused = true)]
async fn one_controllers_error_stops_all() {
    let lab = Lab::with_hosts(1).await;
    let link = lab.link("a");
    let builders = [alone(&link), alone(&link).leader_election(&replica(&link), "No Label")];
    assert!(matches!(manage(builders, &Log::default()).run().await, Err(Error::Replicas(_))));
    Manager::new().run().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_managers_shutdown_has_one_deadline() {
    let (lab, start) = (Lab::with_hosts(1).await, Instant::now());
    let hanging = alone(&lab.link("a")).build().unwrap();
    let manager = manage([alone(&lab.link("b")), alone(&lab.link("c"))], &Log::default())
        .add(hanging, |_, _| pending::<Outcome>(), Arc::new(()))
        .graceful_shutdown_on(sleep(HOUR))
        .shutdown_timeout(20 * SECOND);
    manager.run().await.unwrap();
    assert_eq!(start.elapsed().as_secs(), 3620);
}

#[tokio::test(start_paused = true)]
async fn a_controller_that_cannot_resign_holds_up_no_source_that_it_shares() {
    let (lab, log) = (Lab::with_hosts(0).await, Log::default());
    let link = lab.link("a");
    let source = keylane_kube::Source::new(hosts(&link), Default::default());
    let leaving = Role::Election.builder(&link).watches_source(source.clone(), |_| None);
    let leaving = Log::default().run(leaving, succeed);
    sleep(SECOND).await;
    let _staying = log.run(Controller::for_source(source), succeed);
    sleep(SECOND).await;

    link.intercept(|it| (it.resource == "leases").then_some(Fault::Refuse(503)));
    leaving.handle.shutdown();
    sleep(SECOND).await;
    lab.create("new").await;
    within(SECOND, "the other sees it", || log.count("new") == 1).await;
}
