use std::sync::Arc;

use keylane::ProvisioningLimit;
use tokio::time::advance;
use tokio_test::task::spawn;
use tokio_test::{assert_pending, assert_ready};

use super::{full, holders, join};
use crate::support::secs;

#[test]
fn a_limit_of_zero_admits_nobody() {
    let limit = full(0);
    assert!(!limit.try_admit(1));
    assert!(limit.try_acquire().is_none());
    assert!(limit.admit(1).is_err());
}

#[test]
fn a_holder_that_asks_again_takes_no_second_slot() {
    let limit = full(1);
    let _waiter = join(&limit, 1);
    assert!(limit.admit(0).is_ok() && limit.try_admit(0));
    limit.adopt(0);
    assert_eq!(limit.in_use(), 1);
}

#[test]
fn a_waiter_that_asks_again_keeps_its_place() {
    let limit = full(1);
    let (first, second) = (join(&limit, 1), join(&limit, 2));
    let first_again = join(&limit, 1);
    drop(first);
    assert_eq!(limit.waiting(), 2);
    limit.release(&0);
    assert!(first_again.is_woken() && !second.is_woken());
}

#[test]
fn a_slot_is_set_aside_until_its_key_asks_again() {
    let limit = full(1);
    let mut tickets = [join(&limit, 1), join(&limit, 1)];
    limit.release(&0);
    assert!(tickets.iter().all(|ticket| ticket.is_woken()));
    assert_eq!((limit.in_use(), limit.waiting(), limit.holds(&1)), (1, 0, false));
    assert!(!limit.try_admit(2) && limit.try_acquire().is_none());

    let turn = assert_ready!(tickets[0].poll());
    assert!(limit.try_admit(1));
    drop((turn, tickets));
    assert_eq!((limit.in_use(), limit.holds(&1)), (1, true));
}

#[test]
fn an_unclaimed_slot_passes_on_with_the_last_ticket_or_turn() {
    let limit = full(1);
    let (mut ticket, other_ticket, next) = (join(&limit, 1), join(&limit, 1), join(&limit, 2));
    limit.release(&0);
    let turn = assert_ready!(ticket.poll());
    drop(other_ticket);
    assert!(!next.is_woken());
    drop(turn);
    assert!(next.is_woken(), "a ticket that has resolved keeps nothing");
    assert!(limit.admit(2).is_ok());
}

#[test]
fn a_key_loses_its_place_with_its_last_ticket() {
    let limit = full(1);
    let (first, second) = (join(&limit, 1), join(&limit, 2));
    drop(first);
    let first = join(&limit, 1);
    limit.release(&0);
    assert!(second.is_woken() && !first.is_woken());
}

#[test]
fn try_admit_neither_joins_the_line_nor_keeps_a_place() {
    let limit = full(1);
    let ticket = join(&limit, 1);
    assert!(!limit.try_admit(1) && !limit.try_admit(2));
    drop(ticket);
    assert_eq!(limit.waiting(), 0);
}

#[test]
fn releasing_a_waiter_resolves_its_tickets_and_frees_no_slot() {
    let limit = full(1);
    let (mut ticket, next) = (join(&limit, 1), join(&limit, 2));
    assert!(limit.release(&1));
    assert!(ticket.is_woken() && !next.is_woken());
    let stale_turn = assert_ready!(ticket.poll());

    let _again = join(&limit, 1);
    drop(stale_turn);
    assert_eq!((limit.in_use(), limit.waiting()), (1, 2));
}

#[test]
fn adopting_a_waiter_resolves_its_tickets() {
    let limit = full(1);
    let mut ticket = join(&limit, 1);
    limit.adopt(1);
    assert!(ticket.is_woken());
    drop(assert_ready!(ticket.poll()));
    assert_eq!((limit.in_use(), limit.waiting(), holders(&limit)), (2, 0, vec![0, 1]));
}

#[test]
fn adopting_a_key_uses_the_slot_that_was_set_aside_for_it() {
    let limit = full(1);
    let (_ticket, next) = (join(&limit, 1), join(&limit, 2));
    limit.release(&0);
    limit.adopt(1);
    assert_eq!((limit.in_use(), next.is_woken()), (1, false));
}

#[test]
fn a_lowered_limit_evicts_nobody_and_a_raised_one_admits_at_once() {
    let limit = full(10);
    let tickets: Vec<_> = (10..15).map(|key| join(&limit, key)).collect();
    let woken = || tickets.iter().map(|ticket| ticket.is_woken()).collect::<Vec<_>>();
    limit.set_limit(3);
    assert_eq!((limit.limit(), limit.in_use()), (3, 10));
    (0..7).for_each(|key| assert!(limit.release(&key)));
    assert_eq!(woken(), [false; 5]);
    limit.release(&7);
    assert_eq!(woken(), [true, false, false, false, false]);
    limit.set_limit(8);
    assert_eq!(woken(), [true; 5]);
}

#[test]
fn after_adoption_past_the_limit_nobody_enters_until_it_is_undercut() {
    let limit = ProvisioningLimit::new(20);
    (0..25).for_each(|key| limit.adopt(key));
    let ticket = join(&limit, 99);
    (0..5).for_each(|key| assert!(limit.release(&key)));
    assert!(!ticket.is_woken());
    limit.release(&5);
    assert!(ticket.is_woken());
    assert_eq!(limit.holders().len(), 19);
}

#[test]
fn wait_for_slot_returns_holding_and_leaves_nothing_when_cancelled() {
    let limit = full(1);
    let mut waits = [1, 2].map(|key| spawn(limit.wait_for_slot(key)));
    waits.iter_mut().for_each(|wait| assert_pending!(wait.poll()));
    let [cancelled, mut patient] = waits;
    limit.release(&0);
    drop(cancelled);
    assert!(patient.is_woken());
    assert_ready!(patient.poll());
    assert_eq!((limit.in_use(), holders(&limit)), (1, vec![2]));
}

#[test]
fn wait_for_slot_rejoins_the_line_when_its_key_is_released() {
    let limit = full(1);
    let mut wait = spawn(limit.wait_for_slot(1));
    assert_pending!(wait.poll());
    limit.release(&1);
    assert_pending!(wait.poll());
    limit.release(&0);
    assert_ready!(wait.poll());
    assert!(limit.holds(&1));
}

#[test]
fn a_ticket_wakes_the_task_that_polled_it_last() {
    let limit = full(1);
    let mut ticket = limit.admit(1).unwrap_err();
    let (mut old, mut new) = (spawn(()), spawn(()));
    for task in [&mut old, &mut new] {
        assert_pending!(task.enter(|cx, _| std::pin::Pin::new(&mut ticket).poll(cx)));
    }
    limit.release(&0);
    assert!(new.is_woken() && !old.is_woken());
}

#[tokio::test(start_paused = true)]
async fn holders_are_listed_oldest_first_and_never_expire() {
    let limit = ProvisioningLimit::new(2);
    limit.adopt("old");
    advance(secs(1_000_000)).await;
    limit.admit("new").unwrap();
    let _waiter = limit.admit("waiter");
    advance(secs(5)).await;
    limit.admit("old").unwrap();
    let ages: Vec<_> = limit.holders().into_iter().map(|it| (it.key, it.age)).collect();
    assert_eq!(ages, [("old", secs(1_000_005)), ("new", secs(5))]);
}

#[test]
fn string_keys_are_released_by_str() {
    let (owned, shared) = (ProvisioningLimit::new(1), ProvisioningLimit::new(1));
    owned.adopt(String::from("a"));
    shared.adopt(Arc::<str>::from("a"));
    assert!(owned.holds("a") && owned.release("a") && !owned.release("a"));
    assert!(shared.holds("a") && shared.release("a") && !shared.release("a"));
}

#[test]
fn a_ticket_prints_whether_its_key_still_waits() {
    let limit = full(1);
    let ticket = limit.admit(1).unwrap_err();
    assert_eq!(format!("{ticket:?}"), "Ticket { waiting: true, .. }");
    limit.release(&0);
    assert_eq!(format!("{ticket:?}"), "Ticket { waiting: false, .. }");
}
