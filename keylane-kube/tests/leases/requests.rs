//! Requests that hang, are throttled or keep failing.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use http::Response;
use keylane_kube::replicas::{ClusterLock, Error};
use keylane_kube::testing::{ApiServer, Fault, Verb};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use crate::election::candidate;
use crate::link::Link;
use crate::server::{Namespace, linked_replica};
use crate::{LEASE, limit, shards};

pub fn refusal(code: u16, message: &str) -> Response<Value> {
    let status = json!({"kind": "Status", "status": "Failure", "code": code, "message": message});
    Response::builder().status(code).body(status).unwrap()
}

#[tokio::test(start_paused = true)]
async fn any_one_request_that_is_never_answered_costs_no_hold() {
    for (nth, fault) in (0..60).flat_map(|nth| [(nth, Fault::Hang), (nth, Fault::HangReply)]) {
        let server = ApiServer::new();
        let namespace = Namespace::on(&server);
        namespace.create_host("host", "node").await;
        let (replica, link) = linked_replica(&server, "pod");
        link.set_round_trip(Duration::from_millis(500));
        let mut faults = (0..).map(move |n| (n == nth).then_some(fault));
        link.intercept(move |_| faults.next().flatten());

        let hold_everything = async {
            let mut leader = candidate(&namespace, replica.clone());
            let run = leader.next_run().await;
            let guard = ClusterLock::open(&replica, "vms").await.unwrap().lock("vm").await.unwrap();
            let shards = shards::join(replica.clone()).await;
            let claim = shards.claim("rack").unwrap();
            let limit = limit::open(replica, 1).await;
            limit.wait_for_slot("host").await.unwrap();
            assert!(limit.release("host").await.unwrap());
            sleep(2 * LEASE).await;
            [!run.was_cancelled(), guard.fence().is_held(), claim.fence().is_held()]
        };
        assert_eq!(timeout(4 * LEASE, hold_everything).await, Ok([true; 3]), "{fault:?} at {nth}");
        assert!(server.requests().iter().filter(|it| &*it.link == "pod").count() > 60);
        link.set_cut(true);
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_after_that_outlasts_the_deadline_is_obeyed() {
    let link = Link::new(&Namespace::on(&ApiServer::new()));
    let limit = limit::open(link.replica().lease_duration(LEASE), 1).await;
    let (start, writes) = (Instant::now(), Arc::new(Mutex::new(Vec::new())));
    let seen = writes.clone();
    link.answer_with(move |request| {
        seen.lock().extend((request.method() == "PUT").then(|| start.elapsed().as_secs()));
        let mut throttled = refusal(429, "too many requests");
        throttled.headers_mut().insert("Retry-After", 12.into());
        (request.method() == "PUT" && seen.lock().len() == 1).then_some(throttled)
    });
    limit::admit(&limit, "host").await;
    assert_eq!(*writes.lock(), [0, 12]);
}

#[tokio::test(start_paused = true)]
async fn a_review_that_could_not_be_evaluated_refuses_nothing() {
    let link = Link::new(&Namespace::on(&ApiServer::new()));
    let open_with = async |status: Value| {
        let review = json!({"metadata": {}, "spec": {}, "status": status});
        link.answer_with(move |request| {
            let is_review = request.uri().path().ends_with("selfsubjectaccessreviews");
            is_review.then(|| Response::new(review.clone()))
        });
        ClusterLock::open(&link.replica(), "vms").await
    };
    assert!(matches!(open_with(json!({"allowed": false})).await, Err(Error::Forbidden { .. })));
    open_with(json!({"allowed": false, "evaluationError": "webhook: timeout"})).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn requests_that_are_refused_for_good_are_made_a_few_times_a_minute() {
    let server = ApiServer::new();
    let names = ["limit", "shards", "election"];
    let replicas = names.map(|name| linked_replica(&server, name));
    let limit = limit::open(replicas[0].0.clone(), 1).await;
    let shards = shards::join(replicas[1].0.clone()).await;
    let _leader = candidate(&Namespace::on(&server), replicas[2].0.clone());
    sleep(LEASE).await;
    for (_, link) in &replicas {
        link.intercept(|_| Some(Fault::Refuse(403)));
        link.break_watches();
    }
    assert!(matches!(limit.adopt("host").await, Err(Error::Forbidden { .. })));
    sleep(Duration::from_secs(3600)).await;

    for (name, is_list) in names.into_iter().flat_map(|name| [(name, true), (name, false)]) {
        let refused =
            server.requests().into_iter().filter(|it| &*it.link == name && it.code == 403);
        let count = refused.filter(|it| (it.request.verb == Verb::List) == is_list).count();
        assert!((100..200).contains(&count), "{count} by {name}, lists: {is_list}");
    }
    replicas.iter().for_each(|(_, link)| link.intercept(|_| None));
    sleep(2 * LEASE).await;
    assert!(limit.holds("host") && shards.owns("rack"));
}

#[tokio::test(start_paused = true)]
async fn adoptions_from_an_outage_are_made_once_it_ends() {
    let server = ApiServer::new();
    let (replica, link) = linked_replica(&server, "pod");
    let limit = limit::open(replica, 1).await;
    link.set_cut(true);
    for _ in 0..10 {
        let outcomes = join_all(["a", "b"].map(|name| limit.adopt(name))).await;
        assert!(outcomes.iter().all(|it| matches!(it, Err(Error::TimedOut { .. }))));
    }
    link.set_cut(false);
    sleep(LEASE).await;
    assert_eq!(limit::slots(&Namespace::on(&server)).await, ["a", "b"]);
}
