//! A limit with rules, among replicas and with selectors.

use keylane_kube::{Demand, Error, LimitRules, ObjectKey, ProvisioningLimit, Share};

use super::*;

fn rules() -> LimitRules<Host> {
    LimitRules::new(Host::is_provisioning)
        .demand(|host| Demand::new().scope("zone", &host.spec.node, 1))
        .failed(|host| host.labels().contains_key("failed"))
        .share(Share::percent(50).unwrap())
}

async fn mark_failed(lab: &Lab, number: usize) {
    lab.patch(&name(number), json!({"metadata": {"labels": {"failed": "yes"}}})).await;
}

#[tokio::test(start_paused = true)]
async fn a_new_leader_has_the_demands_failures_and_size_before_its_first_reconcile() {
    let lab = Lab::with_hosts(4).await;
    let leader = Log::default().run(Role::Election.builder(&lab.link("a")), succeed);
    sleep(SECOND).await;
    mark_failed(&lab, 2).await;

    let (link, limit, seen) = (lab.link("b"), ProvisioningLimit::new(0), Log::default());
    limit.set_failure_budget(2);
    let builder = Role::Election.builder(&link).limit_with(limit.clone(), rules());
    let states = seen.clone();
    let _standby = Log::default().run(builder, move |host| {
        let (size, in_zone) = (limit.limit(), limit.in_use_of("zone", "east"));
        states.push(format!("{in_zone} of {size}, halted: {}", limit.is_halted()));
        succeed(host)
    });
    sleep(SECOND).await;

    // The standby's watch shows none of this in time.
    link.set_watch_lag(LEASE / 5);
    mark_failed(&lab, 3).await;
    lab.patch(&name(1), json!({"spec": {"node": "east"}})).await;
    set_phase(&lab.hosts, &name(1), Phase::Provisioning).await.unwrap();
    lab.create(&name(4)).await;
    shut_down(leader).await;
    within(2 * LEASE, "the standby leads", || seen.len() >= 5).await;
    assert_eq!(seen.count("1 of 3, halted: true"), seen.len(), "{:?}", seen.entries());
}

#[tokio::test(start_paused = true)]
async fn an_object_that_leaves_the_selector_no_longer_counts_as_failed_or_towards_a_share() {
    let (lab, limit) = (Lab::with_hosts(3).await, ProvisioningLimit::new(0));
    let watched = watcher::Config::default().labels("watched=yes");
    let builder = Controller::builder(hosts(&lab.link("a")), watched);
    let _running = Log::default().run(builder.limit_with(limit.clone(), rules()), succeed);
    mark_failed(&lab, 0).await;
    sleep(SECOND).await;
    let key = ObjectKey::of(&lab.hosts.get(&name(0)).await.unwrap());
    assert_eq!((limit.failed(), limit.limit()), (vec![key], 2));

    lab.patch(&name(0), json!({"metadata": {"labels": {"watched": null}}})).await;
    sleep(SECOND).await;
    assert_eq!((limit.failed(), limit.limit()), (vec![], 1));
}

#[tokio::test(start_paused = true)]
async fn the_audit_takes_back_the_unused_slot_of_a_retry_and_leaves_its_failure() {
    let (lab, limit) = (Lab::with_hosts(4).await, ProvisioningLimit::new(0));
    mark_failed(&lab, 0).await;
    set_phase(&lab.hosts, &name(1), Phase::Provisioning).await.unwrap();
    let builder = alone(&lab.link("a")).limit_with(limit.clone(), rules());
    let _running = Log::default().run(builder, succeed);
    sleep(SECOND).await;
    let key = ObjectKey::of(&lab.hosts.get(&name(0)).await.unwrap());
    assert!(limit.try_admit(key.clone()));

    within(30 * SECOND, "the slot is free", || !limit.holds(&key)).await;
    assert_eq!((limit.failed(), limit.in_use_of("zone", "")), (vec![key], 1));
}

#[tokio::test(start_paused = true)]
async fn sharding_refuses_a_limit_that_each_replica_would_have_for_itself() {
    let link = Lab::with_hosts(0).await.link("a");
    let build =
        |rules| Role::Shards.builder(&link).limit_with(ProvisioningLimit::new(1), rules).build();
    let plain = || LimitRules::new(Host::is_provisioning);
    let half = Share::percent(50).unwrap();
    for rules in [
        plain(),
        plain().demand(|_| Demand::new()),
        plain().failed(|_| false),
        plain().share(half),
        plain().scope_share("zone", half, |_| None),
    ] {
        assert!(matches!(build(rules), Err(Error::ShardedLimitRules)));
    }
}
