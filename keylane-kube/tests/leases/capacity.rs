//! A limit at the size of its Lease.

use std::time::Duration;

use futures::future::join_all;
use keylane_kube::replicas::Error;

use crate::limit::{admit, open, refuse, slots};
use crate::link::Link;
use crate::requests::refusal;
use crate::{namespace, replica};

on_both_servers! {
    a_limit_of_2000_fills_and_turns_over,
    a_limit_that_is_larger_than_its_lease_works_while_its_holders_fit,
    a_sync_that_does_not_fit_fails_alone,
    an_admission_that_does_not_fit_fails_alone,
    an_adoption_that_the_server_refuses_harms_no_later_call,
}

const POD: &str = "host-operator-7d9c6b5f4-x2x7q";

/// As long as the slots of objects are.
fn names(count: usize) -> Vec<String> {
    let name = |n| format!("bare-metal-production/rack-17-host-{n:05}/{:036}", 0);
    (0..count).map(name).collect()
}

async fn a_limit_of_2000_fills_and_turns_over() {
    let namespace = namespace().await;
    let (limit, names) = (open(replica(&namespace).identity(POD), 2000).await, names(2001));
    join_all(names[..2000].iter().map(|name| admit(&limit, name))).await;
    drop(refuse(&limit, &names[2000]).await);
    assert!(limit.release(&names[0]).await.unwrap());
    admit(&limit, &names[2000]).await;
    assert_eq!(slots(&namespace).await, names[1..]);
}

async fn a_limit_that_is_larger_than_its_lease_works_while_its_holders_fit() {
    let namespace = namespace().await;
    for size in [2500, 1_000_000, usize::MAX] {
        let limit = open(replica(&namespace), size).await;
        admit(&limit, "host").await;
        assert!(limit.release("host").await.unwrap());
    }
}

async fn a_sync_that_does_not_fit_fails_alone() {
    let namespace = namespace().await;
    let (limit, names) = (open(replica(&namespace).identity(POD), 20).await, names(2000));
    admit(&limit, "before").await;
    let sync = limit.begin_sync().finish(&names, Duration::ZERO);
    let (synced, ()) = tokio::join!(sync, admit(&limit, "beside"));
    assert!(matches!(synced, Err(Error::LeaseFull { wanted: 2000, .. })), "{synced:?}");
    admit(&limit, "after").await;
    assert_eq!(slots(&namespace).await, ["after", "before", "beside"]);
}

async fn an_admission_that_does_not_fit_fails_alone() {
    let namespace = namespace().await;
    let limit = open(replica(&namespace), usize::MAX).await;
    let names: Vec<_> = (0..300).map(|n| format!("{n:01024}")).collect();
    let outcomes = join_all(names.iter().map(|name| limit.admit(name))).await;
    let admitted = outcomes.iter().take_while(|it| matches!(it, Ok(Ok(())))).count();
    assert!((200..300).contains(&admitted), "{admitted}");
    assert!(outcomes[admitted..].iter().all(|it| matches!(it, Err(Error::LeaseFull { .. }))));
    assert!(matches!(limit.adopt(&names[299]).await, Err(Error::LeaseFull { wanted: 1, .. })));

    admit(&open(replica(&namespace).identity("x".repeat(253)), 0).await, &names[1]).await;
    assert!(limit.release(&names[0]).await.unwrap() && limit.release(&names[1]).await.unwrap());
    admit(&limit, &names[299]).await;
}

async fn an_adoption_that_the_server_refuses_harms_no_later_call() {
    let namespace = namespace().await;
    let link = Link::new(&namespace);
    let limit = open(link.replica(), 1).await;
    let mut refusals = Some(refusal(422, "a policy forbids it"));
    link.answer_with(move |request| refusals.take_if(|_| request.method() == "PUT"));
    assert!(matches!(limit.adopt("refused").await, Err(Error::Request { .. })));
    admit(&limit, "next").await;
    assert_eq!(slots(&namespace).await, ["next"]);
}
