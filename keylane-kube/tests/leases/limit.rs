use std::collections::BTreeSet;
use std::time::Duration;

use futures::future::join_all;
use futures::poll;
use k8s_openapi::api::coordination::v1::Lease;
use keylane::{Action, WorkQueue};
use keylane_kube::replicas::{ClusterLimit, ClusterTicket, Error, Replica};
use keylane_kube::testing::ApiServer;
use kube::ResourceExt;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use crate::link::Link;
use crate::server::{Namespace, linked_replica};
use crate::support::eventually;
use crate::{LONG, SHORT, in_time, leases, namespace, replica};

on_both_servers! {
    racing_replicas_fill_the_limit_and_never_pass_it,
    a_slot_outlives_its_replica_and_is_not_taken_twice,
    waiters_cost_one_request_in_all_and_are_called_in_order,
    replicas_with_waiters_take_turns,
    a_replica_that_died_in_line_is_passed_over,
    adopting_passes_the_limit_and_raising_it_calls_a_waiter,
    a_lost_or_repeated_reply_neither_leaks_a_slot_nor_takes_two,
    a_release_that_is_tried_again_spares_a_slot_taken_since,
    a_cancelled_admit_gives_back_the_slot_that_it_took_and_no_other,
    an_admit_that_ends_in_an_error_leaks_nothing,
    an_abandoned_write_cannot_land_later,
    a_stale_view_admits_nobody,
    a_listing_frees_only_what_was_not_asked_for_since,
    an_oversized_name_is_refused_and_harms_no_other,
    of_two_releases_that_race_one_is_told_that_it_freed_the_slot,
    try_admit_joins_no_line_and_overtakes_nobody,
}

pub async fn open(replica: Replica, limit: usize) -> ClusterLimit {
    ClusterLimit::open(&replica, "provisioning", limit).await.unwrap()
}

pub async fn admit(limit: &ClusterLimit, name: &str) {
    limit.admit(name).await.unwrap().expect("a slot is free");
}

pub async fn refuse(limit: &ClusterLimit, name: &str) -> ClusterTicket {
    limit.admit(name).await.unwrap().expect_err("no slot is free")
}

fn slots_in(lease: &Lease) -> Vec<String> {
    let data: Value = serde_json::from_str(&lease.annotations()["keylane/data"]).unwrap();
    data["slots"].as_object().unwrap().keys().cloned().collect()
}

pub async fn slots(namespace: &Namespace) -> Vec<String> {
    let leases = leases(namespace).await;
    slots_in(leases.iter().find(|lease| lease.name_any() == "provisioning.limit").unwrap())
}

pub async fn until_slots_are(namespace: &Namespace, names: &[&str]) {
    eventually(&format!("the slots are {names:?}"), async || slots(namespace).await == names).await;
}

async fn racing_replicas_fill_the_limit_and_never_pass_it() {
    let namespace = namespace().await;
    let limits = join_all([(); 3].map(|()| open(replica(&namespace), 5))).await;
    let provision = async |n: usize| {
        let name = format!("host-{n}");
        limits[n % 3].wait_for_slot(&name).await.unwrap();
        assert!(slots(&namespace).await.contains(&name));
        assert!(limits[(n + 1) % 3].release(&name).await.unwrap());
    };
    in_time(join_all((0..60).map(provision))).await;

    let mut history = namespace.history::<Lease>().await;
    history.retain(|write| write.object.name_any() == "provisioning.limit");
    assert_eq!(history.iter().map(|write| slots_in(&write.object).len()).max(), Some(5));
    assert!(slots(&namespace).await.is_empty());
}

async fn a_slot_outlives_its_replica_and_is_not_taken_twice() {
    let namespace = namespace().await;
    admit(&open(replica(&namespace), 2).await, "a").await;

    let successor = open(replica(&namespace), 2).await;
    assert!(successor.holds("a"));
    admit(&successor, "a").await;
    admit(&successor, "b").await;
    drop(refuse(&successor, "c").await);
    assert_eq!(successor.holders(), ["a", "b"]);
    assert!(successor.release("a").await.unwrap());
    assert!(!successor.release("a").await.unwrap());
    assert_eq!(slots(&namespace).await, ["b"]);
}

async fn waiters_cost_one_request_in_all_and_are_called_in_order() {
    let namespace = namespace().await;
    let other = open(replica(&namespace), 1).await;
    admit(&other, "holder").await;
    let link = Link::new(&namespace);
    let limit = open(link.replica(), 1).await;
    let before = link.requests();
    let mut tickets = Vec::new();
    for n in 0..100 {
        tickets.push(refuse(&limit, &format!("host-{n}")).await);
    }
    let mut asked_again = refuse(&limit, "host-1").await;
    assert_eq!(limit.waiting(), 100);

    other.release("holder").await.unwrap();
    let turn = in_time(&mut tickets[0]).await;
    assert_eq!(link.requests() - before, 1, "the replica joins the line, and then watches");
    assert!(poll!(&mut tickets[1]).is_pending());
    drop(refuse(&limit, "newcomer").await);

    // The first has changed its mind.
    drop(turn);
    let _turn = in_time(&mut asked_again).await;
    assert!(poll!(&mut tickets[2]).is_pending());
    admit(&limit, "host-1").await;
    assert_eq!(slots(&namespace).await, ["host-1"]);
}

async fn replicas_with_waiters_take_turns() {
    let namespace = namespace().await;
    let (a, b) = (open(replica(&namespace), 1).await, open(replica(&namespace), 1).await);
    admit(&a, "holder").await;
    let mut line = Vec::new();
    for (limit, name) in [(&a, "a1"), (&a, "a2"), (&a, "a3"), (&b, "b1"), (&b, "b2"), (&b, "b3")] {
        line.push((limit, name, refuse(limit, name).await));
    }
    let order = parking_lot::Mutex::new(Vec::new());
    let provision = async |(limit, name, _place): (&ClusterLimit, &'static str, _)| {
        limit.wait_for_slot(name).await.unwrap();
        order.lock().push(name);
        limit.release(name).await.unwrap();
    };
    a.release("holder").await.unwrap();
    in_time(join_all(line.into_iter().map(provision))).await;
    assert_eq!(order.into_inner(), ["a1", "b1", "a2", "b2", "a3", "b3"]);
}

async fn a_replica_that_died_in_line_is_passed_over() {
    let namespace = namespace().await;
    let limit = open(replica(&namespace).lease_duration(SHORT), 1).await;
    admit(&limit, "holder").await;
    let link = Link::new(&namespace);
    let _never_used = refuse(&open(link.replica(), 1).await, "first").await;
    link.set_cut(true);

    let start = Instant::now();
    limit.release("holder").await.unwrap();
    in_time(limit.wait_for_slot("second")).await.unwrap();
    // A fifth of the lease duration is promised. The rest is for the requests, on a busy machine.
    assert!((SHORT / 5..SHORT / 2).contains(&start.elapsed()), "{:?}", start.elapsed());
}

async fn adopting_passes_the_limit_and_raising_it_calls_a_waiter() {
    let namespace = namespace().await;
    let limit = open(replica(&namespace), 0).await;
    limit.adopt("a").await.unwrap();
    limit.adopt("b").await.unwrap();
    limit.set_limit(2);
    let ticket = refuse(&limit, "c").await;
    limit.set_limit(usize::MAX);
    let _turn = in_time(ticket).await;
    admit(&limit, "c").await;
    assert_eq!(limit.in_use(), 3);
}

async fn a_lost_or_repeated_reply_neither_leaks_a_slot_nor_takes_two() {
    let namespace = namespace().await;
    let link = Link::new(&namespace);
    let limit = open(link.replica(), 1).await;
    for fault in [Link::lose_next_reply, Link::repeat_next_write] {
        fault(&link);
        admit(&limit, "a").await;
        assert_eq!(slots(&namespace).await, ["a"]);
        fault(&link);
        assert!(limit.release("a").await.unwrap());
        assert!(link.faults_are_spent());
        assert!(slots(&namespace).await.is_empty());
    }
}

async fn a_release_that_is_tried_again_spares_a_slot_taken_since() {
    let namespace = namespace().await;
    let link = Link::new(&namespace);
    let (limit, other) = (open(link.replica(), 1).await, open(replica(&namespace), 1).await);
    admit(&limit, "a").await;
    let written = link.hold_next_reply();
    let take_again = async {
        let reply = written.await.unwrap();
        other.wait_for_slot("a").await.unwrap();
        reply.send(false).unwrap();
    };
    in_time(async { tokio::join!(limit.release("a"), take_again) }).await.0.unwrap();
    assert_eq!(slots(&namespace).await, ["a"]);
}

async fn a_cancelled_admit_gives_back_the_slot_that_it_took_and_no_other() {
    let namespace = namespace().await;
    let link = Link::new(&namespace);
    let limit = open(link.replica(), 9).await;
    admit(&limit, "holder").await;
    for (name, deliver) in [("holder", true), ("holder", false), ("a", true), ("b", false)] {
        let written = link.hold_next_reply();
        let reply = tokio::select! {
            _ = limit.admit(name) => unreachable!("the reply is held"),
            reply = written => reply.unwrap(),
        };
        assert!(slots(&namespace).await.iter().any(|slot| slot == name));
        reply.send(deliver).unwrap();
        // Answered after the cancelled call has been dealt with.
        limit.adopt("later").await.unwrap();
        limit.release("later").await.unwrap();
        assert_eq!(slots(&namespace).await, ["holder"]);
    }
}

async fn an_admit_that_ends_in_an_error_leaks_nothing() {
    let namespace = namespace().await;
    // A watch would tell it that the write took effect.
    let link = Link::blind(&namespace);
    let limit = open(link.replica().lease_duration(SHORT), 1).await;
    let written = link.hold_next_reply();
    let break_down = async {
        let reply = written.await.unwrap();
        link.set_cut(true);
        _ = reply.send(false);
    };
    let (refused, ()) = in_time(async { tokio::join!(limit.admit("a"), break_down) }).await;
    assert!(matches!(refused, Err(Error::Request { verb: "update", .. })), "{refused:?}");
    assert_eq!(slots(&namespace).await, ["a"]);
    link.set_cut(false);
    until_slots_are(&namespace, &[]).await;
}

async fn an_abandoned_write_cannot_land_later() {
    let namespace = namespace().await;
    let link = Link::new(&namespace);
    let limit = open(link.replica(), 1).await;
    let version = leases(&namespace).await[0].resource_version();
    let diverted = link.divert_next_write();
    let late = tokio::select! {
        biased;
        late = diverted => late.unwrap(),
        _ = limit.admit("a") => unreachable!("the write was diverted"),
    };
    let moved_on = async || leases(&namespace).await[0].resource_version() != version;
    eventually("the write is shut out", moved_on).await;
    assert_eq!(namespace.client.send(late).await.unwrap().status(), 409);
    assert!(slots(&namespace).await.is_empty());
}

async fn a_stale_view_admits_nobody() {
    let namespace = namespace().await;
    let other = open(replica(&namespace), 1).await;
    let blind = open(Link::blind(&namespace).replica(), 1).await;
    admit(&blind, "a").await;
    other.release("a").await.unwrap();
    other.wait_for_slot("b").await.unwrap();

    assert!(blind.holds("a"));
    drop(refuse(&blind, "a").await);
    assert_eq!(slots(&namespace).await, ["b"]);
}

async fn a_listing_frees_only_what_was_not_asked_for_since() {
    let namespace = namespace().await;
    let (limit, other) = (open(replica(&namespace), 9).await, open(replica(&namespace), 9).await);
    for name in ["listed", "vanished", "asked-again", "released"] {
        admit(&limit, name).await;
    }
    limit.begin_sync().finish(&BTreeSet::<String>::new(), LONG).await.unwrap();
    assert_eq!(slots(&namespace).await.len(), 4, "all are within the grace");

    let listing = limit.begin_sync();
    admit(&other, "asked-again").await;
    admit(&other, "new").await;
    other.release("released").await.unwrap();
    listing.finish(["listed", "released", "unknown"], Duration::ZERO).await.unwrap();
    assert_eq!(slots(&namespace).await, ["asked-again", "listed", "new", "unknown"]);
}

#[tokio::test(start_paused = true)]
async fn a_listing_does_not_bring_back_a_name_released_within_the_grace_or_since() {
    let namespace = Namespace::on(&ApiServer::new());
    let limit = open(replica(&namespace), 3).await;
    let use_once = async |name| {
        admit(&limit, name).await;
        limit.release(name).await.unwrap();
    };
    use_once("long-ago").await;
    sleep(SHORT).await;
    use_once("just-before").await;
    let listing = limit.begin_sync();
    use_once("meanwhile").await;
    listing.finish(["long-ago", "just-before", "meanwhile"], SHORT).await.unwrap();
    assert_eq!(slots(&namespace).await, ["long-ago"]);
}

#[tokio::test(start_paused = true)]
async fn a_listing_does_not_bring_back_a_name_that_another_replica_released() {
    let namespace = Namespace::on(&ApiServer::new());
    let (limit, other) = (open(replica(&namespace), 1).await, open(replica(&namespace), 1).await);
    admit(&other, "ended").await;
    sleep(SHORT).await;
    other.release("ended").await.unwrap();
    admit(&other, "next").await;
    sleep(SHORT / 2).await;
    limit.begin_sync().finish(["ended", "next"], SHORT).await.unwrap();
    assert!(!limit.try_admit("ended").await.unwrap(), "it starts anew, past the limit");
    assert_eq!(slots(&namespace).await, ["next"]);
}

#[tokio::test(start_paused = true)]
async fn a_slot_that_a_listing_freed_by_mistake_is_adopted_again() {
    for (is_same_replica, after) in [(true, Duration::ZERO), (false, SHORT + SHORT / 10)] {
        let namespace = Namespace::on(&ApiServer::new());
        let limit = open(replica(&namespace), 1).await;
        let other = open(replica(&namespace), 1).await;
        admit(&limit, "in-flight").await;
        sleep(SHORT).await;
        limit.begin_sync().finish(&BTreeSet::<String>::new(), SHORT).await.unwrap();
        assert_eq!(limit.in_use(), 0);
        sleep(after).await;
        let listing = if is_same_replica { limit.begin_sync() } else { other.begin_sync() };
        listing.finish(["in-flight"], SHORT).await.unwrap();
        assert_eq!(slots(&namespace).await, ["in-flight"]);
    }
}

#[tokio::test(start_paused = true)]
async fn the_slots_of_a_lease_that_was_deleted_are_adopted_again_at_once() {
    let namespace = Namespace::on(&ApiServer::new());
    let limit = open(replica(&namespace), 1).await;
    admit(&limit, "in-flight").await;
    namespace.api::<Lease>().delete("provisioning.limit", &Default::default()).await.unwrap();
    eventually("the limit sees the delete", async || limit.in_use() == 0).await;
    limit.begin_sync().finish(["in-flight"], LONG).await.unwrap();
    assert_eq!(slots(&namespace).await, ["in-flight"]);
}

#[tokio::test(start_paused = true)]
async fn a_listing_does_not_adopt_a_name_that_was_released_without_a_slot() {
    let namespace = Namespace::on(&ApiServer::new());
    let limit = open(replica(&namespace), 3).await;
    let listing = limit.begin_sync();
    assert!(!limit.release("ended").await.unwrap());
    listing.finish(["ended", "in-flight"], SHORT).await.unwrap();
    assert_eq!(slots(&namespace).await, ["in-flight"]);
}

#[tokio::test(start_paused = true)]
async fn a_listing_that_finishes_during_a_release_does_not_undo_it() {
    let server = ApiServer::new();
    let (replica, link) = crate::server::linked_replica(&server, "pod");
    link.set_round_trip(Duration::from_millis(100));
    let limit = ClusterLimit::open(&replica, "slots", 3).await.unwrap();
    let listing = limit.begin_sync();
    admit(&limit, "ended").await;
    let finish = async {
        sleep(Duration::from_millis(10)).await;
        listing.finish(["ended"], SHORT).await.unwrap();
    };
    let (was_freed, ()) = tokio::join!(limit.release("ended"), finish);
    assert_eq!((was_freed.unwrap(), limit.in_use()), (true, 0));
}

#[tokio::test(start_paused = true)]
async fn handlers_that_wait_for_a_slot_on_every_worker_let_its_holder_run() {
    let limit = open(replica(&Namespace::on(&ApiServer::new())), 1).await;
    let queue = WorkQueue::builder().concurrency(2).build().unwrap();
    (0..6).for_each(|host| queue.add(format!("host-{host}")));
    let provision = async |host: String, limit: ClusterLimit| {
        if limit.release(&host).await? {
            return Ok(Action::done());
        }
        limit.wait_for_slot(&host).await?;
        Ok::<_, Error>(Action::requeue_after(Duration::from_secs(60)))
    };
    tokio::spawn(queue.run_owned(move |host| provision(host, limit.clone())));
    tokio::time::timeout(LONG, queue.idle()).await.expect("the handlers are deadlocked");
}

async fn an_oversized_name_is_refused_and_harms_no_other() {
    let namespace = namespace().await;
    let (limit, huge) = (open(replica(&namespace), 2).await, "x".repeat(300_000));
    let (refused, ()) = tokio::join!(limit.admit(&huge), admit(&limit, "a"));
    let message = "invalid slot name of 300000 bytes: it must have at most 1024 bytes";
    assert_eq!(refused.unwrap_err().to_string(), message);
}

async fn of_two_releases_that_race_one_is_told_that_it_freed_the_slot() {
    let namespace = namespace().await;
    let links = [Link::new(&namespace), Link::new(&namespace)];
    let [a, b] = [open(links[0].replica(), 1).await, open(links[1].replica(), 1).await];
    let faults: [fn(&Link); 4] =
        [|_| {}, Link::lose_next_reply, Link::repeat_next_write, |it| drop(it.divert_next_write())];
    for fault in faults {
        a.wait_for_slot("host").await.unwrap();
        links.iter().for_each(fault);
        let freed = in_time(join_all([a.release("host"), b.release("host"), a.release("host")]));
        let freed = freed.await.into_iter().map(Result::unwrap);
        assert_eq!(freed.filter(|freed| *freed).count(), 1);
    }
}

async fn try_admit_joins_no_line_and_overtakes_nobody() {
    let namespace = namespace().await;
    let other = open(replica(&namespace), 1).await;
    // It has to ask the server to learn of a release.
    let limit = open(Link::blind(&namespace).replica(), 1).await;
    assert!(limit.try_admit("a").await.unwrap() && limit.try_admit("a").await.unwrap());
    let version = leases(&namespace).await[0].resource_version();
    assert!(!limit.try_admit("b").await.unwrap());
    assert_eq!((limit.waiting(), leases(&namespace).await[0].resource_version()), (0, version));

    for waiter in [&other, &limit] {
        let ticket = refuse(waiter, "waiter").await;
        limit.release("a").await.unwrap();
        assert!(!limit.try_admit("b").await.unwrap() && !other.try_admit("b").await.unwrap());
        drop(ticket);
        eventually("the line is empty", async || limit.try_admit("a").await.unwrap()).await;
    }
    other.release("a").await.unwrap();
    assert!(limit.try_admit("b").await.unwrap());
    assert_eq!(slots(&namespace).await, ["b"]);
}

#[tokio::test(start_paused = true)]
async fn a_holder_s_age_counts_from_its_first_admission() {
    let server = ApiServer::new();
    let limit = open(linked_replica(&server, "a").0, 9).await;
    let other = open(linked_replica(&server, "b").0, 9).await;
    for (limit, name) in [(&other, "old"), (&limit, "new"), (&limit, "old")] {
        admit(limit, name).await;
        sleep(Duration::from_secs(10)).await;
    }
    let ages = limit.holder_ages().into_iter().map(|holder| (holder.name, holder.age.as_secs()));
    assert_eq!(ages.collect::<Vec<_>>(), [("old".into(), 30), ("new".into(), 20)]);
}
