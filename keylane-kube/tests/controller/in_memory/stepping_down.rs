//! A replica that cannot do the work lets another.

use std::collections::BTreeSet;
use std::future::pending;

use keylane_kube::replicas::{ClusterLimit, Fence};
use keylane_kube::track_writes;
use keylane_kube::{ObjectKey, Source};

use super::*;

const FAILURES: [Fault; 4] = [Fault::Refuse(403), Fault::Refuse(429), Fault::Reset, Fault::Hang];

fn distinct(log: &Log) -> usize {
    BTreeSet::from_iter(log.entries()).len()
}

#[tokio::test(start_paused = true)]
async fn a_leader_that_cannot_list_steps_down_and_stands_again_once_it_can() {
    for fault in FAILURES {
        let (lab, [a, b]) = (Lab::with_hosts(3).await, [(); 2].map(|()| Log::default()));
        let link = lab.link("a");
        fail_all(&link, Verb::List, fault);
        let _leader = a.run(Role::Election.builder(&link), succeed);
        sleep(SECOND).await;
        let standby = b.run(Role::Election.builder(&lab.link("b")), succeed);
        sleep(LEASE / 2).await;
        assert_eq!(b.len(), 0, "the other one leads");
        within(LEASE * 3 / 2 - SECOND, "the standby leads", || b.len() == 3).await;

        link.intercept(|_| None);
        sleep(8 * LEASE).await;
        assert_eq!(a.len(), 0);
        shut_down(standby).await;
        within(SECOND, "the first leads", || a.len() == 3).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_cannot_watch_steps_down_even_if_its_reconciles_hang() {
    for (role, fault) in ROLES.into_iter().flat_map(|role| FAILURES.map(|fault| (role, fault))) {
        let (lab, [a, b]) = (Lab::with_hosts(20).await, [(); 2].map(|()| Log::default()));
        let link = lab.link("a");
        let blind = a.run(role.builder(&link), |_| pending());
        sleep(SECOND).await;
        let _other = b.run(role.builder(&lab.link("b")), succeed);
        sleep(LEASE).await;
        fail_all(&link, Verb::Watch, fault);
        link.break_watches();
        within(2 * LEASE, "the other has every host", || distinct(&b) == 20).await;
        assert_eq!(blind.handle.stats().running, 0);

        a.take();
        sleep(5 * LEASE).await;
        assert_eq!(a.len(), 0, "it stays away");
    }
}

#[tokio::test(start_paused = true)]
async fn being_told_to_list_between_two_failures_does_not_delay_stepping_down() {
    for role in ROLES {
        let (lab, [a, b]) = (Lab::with_hosts(20).await, [(); 2].map(|()| Log::default()));
        let link = lab.link("a");
        let _blind = a.run(role.builder(&link), succeed);
        sleep(SECOND).await;
        let _other = b.run(role.builder(&lab.link("b")), succeed);
        sleep(LEASE).await;
        let start = Instant::now();
        link.intercept(move |it| match (it.verb, &*it.resource) {
            (Verb::Watch, "hosts") => (start.elapsed() < LEASE / 2).then_some(Fault::Reset),
            (Verb::List, "hosts") if start.elapsed() < LEASE => Some(Fault::Refuse(500)),
            (Verb::List, "hosts") => Some(Fault::Hang),
            _ => None,
        });
        link.break_watches();
        lab.add_two_and_compact().await;
        within(2 * LEASE, "the other has every host", || distinct(&b) == 22).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_replica_whose_related_source_fails_steps_down_until_it_works() {
    for (role, fault) in ROLES.into_iter().flat_map(|role| FAILURES.map(|fault| (role, fault))) {
        let (lab, [a, b]) = (Lab::with_hosts(20).await, [(); 2].map(|()| Log::default()));
        let link = lab.link("related");
        let related = Api::<Host>::namespaced(track_writes(link.client()), "lab");
        let related = Source::new(related, Default::default());
        let _read = related.store();
        let blind = a.run(role.builder(&lab.link("a")).owns_source(related), succeed);
        sleep(SECOND).await;
        let other = b.run(role.builder(&lab.link("b")), succeed);
        sleep(LEASE).await;
        fail_all(&link, Verb::Watch, fault);
        link.break_watches();
        within(2 * LEASE, "the other has every host", || distinct(&b) == 20).await;

        shut_down(other).await;
        a.take();
        sleep(5 * LEASE).await;
        assert!(a.len() == 0 && !blind.handle.health().leading, "it stays away");
        link.intercept(|_| None);
        within(5 * LEASE, "it is back", || distinct(&a) == 20).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_member_that_cannot_watch_does_not_keep_the_slots_of_a_cluster_limit() {
    let lab = Lab::with_hosts(40).await;
    let member = async |link: &Link| {
        let (limit, hosts) =
            (ClusterLimit::open(&replica(link), "slots", 4).await.unwrap(), hosts(link));
        let builder =
            Role::Shards.builder(link).cluster_limit(limit.clone(), Host::is_provisioning);
        Log::default().run(builder, move |host| {
            let (limit, hosts) = (limit.clone(), hosts.clone());
            async move {
                let next = match host.phase() {
                    Phase::New => match limit.admit(&ObjectKey::of(&*host)).await? {
                        Ok(()) => Phase::Provisioning,
                        Err(ticket) => return Ok(Action::wait_for(ticket)),
                    },
                    Phase::Provisioning | Phase::Ready => Phase::Ready,
                };
                set_phase(&hosts, &host.name_any(), next).await?;
                Ok(Action::done())
            }
        })
    };
    let link = lab.link("a");
    fail_all(&link, Verb::Watch, Fault::Refuse(403));
    let (_blind, other) = (member(&link).await, member(&lab.link("b")).await);
    let ready = || other.store.state_filter(|host| host.phase() == Phase::Ready).len();
    within(2 * LEASE, "every host is ready", || ready() == 40).await;
}

#[tokio::test(start_paused = true)]
async fn one_failed_watch_request_deposes_nobody() {
    for (role, fault) in ROLES.into_iter().flat_map(|role| FAILURES.map(|fault| (role, fault))) {
        let (lab, tokens) = (Lab::with_hosts(1).await, Log::default());
        let (link, seen) = (lab.link("a"), tokens.clone());
        let _running = Log::default().run(role.builder(&link), move |host| {
            seen.push(Fence::current().unwrap().token().to_string());
            succeed(host)
        });
        for round in 0..3 {
            sleep(LEASE).await;
            fail_next(&link, Verb::Watch, fault);
            link.break_watches();
            sleep(LEASE).await;
            lab.patch(&name(0), json!({"spec": {"image": round.to_string()}})).await;
        }
        sleep(SECOND).await;
        assert_eq!((tokens.len(), distinct(&tokens)), (4, 1), "{role:?} {fault:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_stepped_down_is_back_as_soon_as_its_watch_works() {
    for role in ROLES {
        let (lab, log) = (Lab::with_hosts(1).await, Log::default());
        let link = lab.link("a");
        let _running = log.run(role.builder(&link), succeed);
        sleep(LEASE).await;
        fail_all(&link, Verb::Watch, Fault::Reset);
        link.break_watches();
        sleep(LEASE * 2 / 3 + SECOND / 2).await;
        link.intercept(|_| None);
        log.take();
        let is_watching = |it: &keylane_kube::testing::Answered| {
            it.request.verb == Verb::Watch && it.request.resource == "hosts"
        };
        let watches = || lab.server.requests().into_iter().filter(is_watching).count();
        let before = watches();
        within(4 * LEASE, "it watches", || watches() > before).await;
        within(3 * SECOND, "it has taken the host over again", || log.len() == 1).await;
    }
}

#[tokio::test(start_paused = true)]
async fn work_resumes_within_two_lease_durations_of_the_end_of_an_outage() {
    for role in ROLES {
        for fault in [Fault::Reset, Fault::Hang, Fault::Refuse(502)] {
            for outage in (1..8).map(|step| step * step * 13 * SECOND) {
                let (lab, log) = (Lab::with_hosts(1).await, Log::default());
                let link = lab.link("a");
                let _running = log.run(role.builder(&link).on_delete(log.deletes()), succeed);
                sleep(LEASE).await;
                link.intercept(move |_| Some(fault));
                link.break_watches();
                sleep(outage).await;
                // A server that has restarted cannot resume a watch.
                lab.server.compact();
                log.take();
                link.intercept(|_| None);
                let what = format!("{role:?} after {outage:?} of {fault:?}");
                within(2 * LEASE, &what, || log.len() > 0).await;
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_list_that_takes_several_lease_durations_still_gets_a_leader() {
    let (lab, log) = (Lab::with_hosts(3).await, Log::default());
    let link = lab.link("a");
    fail_all(&link, Verb::List, Fault::DelayReply(3 * LEASE));
    let _running = log.run(Role::Election.builder(&link).on_delete(log.deletes()), succeed);
    within(20 * LEASE, "it leads", || log.len() == 3).await;
}

#[tokio::test(start_paused = true)]
async fn long_reconciles_hold_up_no_other_object_of_their_shards_when_a_member_joins() {
    let (lab, log) = (Lab::with_hosts(200).await, Log::default());
    let start = |link| {
        let builder = Role::Shards.builder(&lab.link(link)).queue(|queue| queue.concurrency(100));
        let log = log.clone();
        Log::default().run(builder, move |host| {
            log.push(format!("{} {}", host.name_any(), host.spec.image));
            async move {
                if host.name_any() < name(64) {
                    sleep(HOUR).await;
                }
                Ok(Action::done())
            }
        })
    };
    let _a = start("a");
    sleep(LEASE).await;
    let _b = start("b");
    for image in ["v2", "v3"] {
        sleep(SECOND).await;
        for number in 64..200 {
            lab.patch(&name(number), json!({"spec": {"image": image}})).await;
        }
        let ran =
            || BTreeSet::from_iter(log.entries()).iter().filter(|it| it.ends_with(image)).count();
        within(LEASE / 3, "every other host has run", || ran() == 200 - 64).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_timeout_hands_over_from_a_reconcile_that_hangs() {
    for (role, is_tracked) in ROLES.into_iter().flat_map(|role| [(role, true), (role, false)]) {
        let (lab, log) = (Lab::with_hosts(1).await, Log::default());
        let link = lab.link("a");
        let client = if is_tracked { track_writes(link.client()) } else { link.client() };
        let builder = Controller::builder(Api::namespaced(client, "lab"), Default::default());
        let builder = role.on(builder, &link).shutdown_timeout(20 * SECOND);
        let mut stuck = Log::default().run(builder, |_| pending());
        sleep(LEASE).await;
        let _next = log.run(role.builder(&lab.link("b")), succeed);
        sleep(LEASE).await;
        stuck.handle.shutdown();
        // Only a tracked client knows that the reconcile was in the middle of no write.
        sleep(if is_tracked { 19 } else { 24 } * SECOND).await;
        assert!(log.len() == 0 && !stuck.task.is_finished());
        within(2 * SECOND, "the next one has the host", || log.len() == 1).await;
        (&mut stuck.task).await.unwrap().unwrap();
    }
}
