//! What a replica does first, and what it keeps, when objects become its own.

use super::*;

fn refuse_leases(link: &Link, fault: Fault) {
    link.intercept(move |it| (it.resource == "leases").then_some(fault));
}

/// A replica whose last runs take five seconds.
fn slow_to_clean(role: Role, link: &Link, log: &Log) -> Running {
    let log = log.clone();
    let builder = role.builder(link).on_delete(move |host| {
        let log = log.clone();
        async move {
            sleep(5 * SECOND).await;
            log.push(host.name_any());
            anyhow::Ok(())
        }
    });
    Log::default().run(builder, succeed)
}

#[tokio::test(start_paused = true)]
async fn a_lone_replica_that_loses_its_lease_for_a_while_loses_no_last_run() {
    for role in ROLES {
        for fault in [Fault::Refuse(500), Fault::Hang, Fault::LoseReply] {
            for outage in [12, 20, 100] {
                let (lab, log) = (Lab::with_hosts(2).await, Log::default());
                let link = lab.link("a");
                let running = slow_to_clean(role, &link, &log);
                sleep(LEASE).await;
                refuse_leases(&link, fault);
                // The first is under way when the Lease is lost, and the second comes after that.
                sleep(6 * SECOND).await;
                lab.delete(&name(0)).await;
                sleep(5 * SECOND).await;
                assert!(!running.handle.health().leading || fault == Fault::LoseReply);
                lab.delete(&name(1)).await;
                sleep((outage - 11) * SECOND).await;
                link.intercept(|_| None);
                sleep(3 * LEASE).await;
                let counts = [0, 1].map(|number| log.count(&name(number)));
                assert_eq!(counts, [1, 1], "{role:?} after {outage} s of {fault:?}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_comes_back_after_another_owner_repeats_none_of_its_last_runs() {
    for role in ROLES {
        let (lab, log) = (Lab::with_hosts(20).await, Log::default());
        let link = lab.link("a");
        let _first = slow_to_clean(role, &link, &log);
        sleep(LEASE).await;
        refuse_leases(&link, Fault::Refuse(500));
        let second = slow_to_clean(role, &lab.link("b"), &log);
        sleep(2 * LEASE).await;
        for number in 0..20 {
            lab.delete(&name(number)).await;
        }
        sleep(2 * LEASE).await;
        shut_down(second).await;
        link.intercept(|_| None);
        sleep(4 * LEASE).await;
        assert_eq!(log.len(), 20, "{role:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn what_is_edited_or_created_during_a_failover_goes_ahead_of_the_rest() {
    for (role, was_standing_by) in ROLES.into_iter().flat_map(|role| [(role, false), (role, true)])
    {
        let (lab, log) = (Lab::with_hosts(2000).await, Log::default());
        let start = |link: &Link| {
            let log = log.clone();
            Log::default().run(role.builder(link), move |host| {
                if host.spec.image == "v2" || host.name_any().starts_with("new") {
                    log.push(host.name_any());
                }
                async {
                    sleep(SECOND).await;
                    Ok(Action::done())
                }
            })
        };
        let link = lab.link("a");
        let old = start(&link);
        sleep(SECOND).await;
        let early = was_standing_by.then(|| start(&lab.link("b")));
        sleep(LEASE).await;
        link.set_cut(true);
        drop(old);
        for number in 0..10 {
            lab.patch(&name(990 + number), json!({"spec": {"image": "v2"}})).await;
            lab.create(&format!("new-{number}")).await;
        }
        let _new = early.unwrap_or_else(|| start(&lab.link("b")));
        let what = format!("{role:?}, standing by: {was_standing_by}");
        within(30 * SECOND, &what, || log.len() >= 20).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_take_over_keeps_the_cached_objects_that_have_not_changed() {
    for lag in [Duration::ZERO, HOUR] {
        let (lab, log) = (Lab::with_hosts(10).await, Log::default());
        let leader = Log::default().run(Role::Election.builder(&lab.link("a")), succeed);
        sleep(SECOND).await;
        let link = lab.link("hosts");
        link.set_watch_lag(lag);
        let standby = log.run(Role::Election.on(alone(&link), &lab.link("b")), succeed);
        sleep(SECOND).await;
        let before = standby.store.state();
        set_phase(&lab.hosts, &name(0), Phase::Ready).await.unwrap();
        shut_down(leader).await;
        within(SECOND, "it leads", || log.len() == 10).await;
        let is_kept = |now: &&Arc<Host>| before.iter().any(|old| Arc::ptr_eq(old, now));
        assert_eq!(standby.store.state().iter().filter(is_kept).count(), 9);
    }
}

#[tokio::test(start_paused = true)]
async fn a_run_that_can_be_cut_off_with_its_lease_still_lends_its_worker() {
    for role in [None, Some(Role::Election), Some(Role::Shards)] {
        let (lab, log) = (Lab::with_hosts(6).await, Log::default());
        let link = lab.link("a");
        let wait = || keylane::step_aside(sleep(HOUR));
        let builder = role.map_or_else(|| alone(&link), |role| role.builder(&link));
        let builder = builder.queue(|queue| queue.concurrency(1));
        let builder = builder.on_delete(move |_| async move {
            wait().await;
            anyhow::Ok(())
        });
        let running = log.run(builder, move |host| async move {
            if host.name_any() < name(3) {
                wait().await;
            }
            Ok(Action::done())
        });
        sleep(LEASE).await;
        for number in 3..6 {
            lab.delete(&name(number)).await;
        }
        sleep(SECOND).await;
        assert_eq!((log.len(), running.handle.stats().aside), (6, 6), "{role:?}");
    }
}
