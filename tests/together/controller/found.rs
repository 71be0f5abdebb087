//! Rare controllers, each shrunk from one of many thousands that were generated.

use keylane::Priority::{self, High, Low, Normal};

use super::object::{FanOut, Need, Object, Role, Shape, Slot, SlotWait};
use super::setup::{Disturbance, QueueSetup, Setup};

/// The endless keys come first.
fn check(setup: Setup, objects: &[Object]) {
    super::play(setup, objects.to_vec(), 1, |_, _| true);
}

fn queue(workers: u8, flags: u8) -> Setup {
    let queue = QueueSetup { workers: workers - 1, flags, ..QueueSetup::default() };
    Setup { queues: [queue, QueueSetup::default()], ..Setup::default() }
}

fn with_groups(mut setup: Setup) -> Setup {
    setup.queues[0].group_limit = 1;
    setup
}

/// It has two branches, which share a lock.
fn key(role: Role, priority: Priority) -> Object {
    let (fan_out, inner_fan_out) = (FanOut::Join, FanOut::Join);
    Object { role, priority, fan_out, inner_fan_out, lock: Some(0), call: 1, ..Object::default() }
}

fn busy(priority: Priority) -> Object {
    key(Role::RequeuesForEver, priority)
}

fn corrected(priority: Priority, need: Need) -> Object {
    Object { need: Some(need), corrected_at: Some(0), ..key(Role::Finite, priority) }
}

fn broken(priority: Priority) -> Object {
    Object { need: Some(Need::DependOn), ..key(Role::Breaks, priority) }
}

fn slot(wait: SlotWait, zone: usize) -> Option<Slot> {
    Some(Slot { wait, weight: 1, zone, states_priority: false, starts_slowly: false, ticks: 1 })
}

#[test]
fn a_run_with_two_waits_at_a_throttle_does_not_spin_in_a_pause() {
    let disturbances = [Some((4, Disturbance::Pause)), Some((1, Disturbance::Pause))];
    check(
        Setup { disturbances, ..queue(2, QueueSetup::FAIR | QueueSetup::WEIGHTED) },
        &[
            Object { weight: 1, ..busy(High) },
            Object { call: 2, ..key(Role::PollsForEver, High) },
            Object { tenant: 1, lock: Some(1), weight: 4, ..busy(High) },
        ],
    );
}

#[test]
fn a_fan_out_that_has_got_a_worker_back_passes_a_run_that_has_none() {
    let (fan_out, inner_fan_out) = (FanOut::JoinAll, FanOut::Unordered);
    check(
        queue(2, QueueSetup::KEEPS_WORKERS),
        &[
            Object { fan_out, inner_fan_out, lock: None, weight: 1, ..busy(Normal) },
            Object { lock: None, weight: 4, call: 5, ..busy(High) },
            Object { weight: 1, ..corrected(Low, Need::DependOn) },
        ],
    );
}

#[test]
fn after_a_pause_a_run_that_has_its_worker_passes_one_that_has_none() {
    let disturbances = [Some((6, Disturbance::TooManyRequests)), Some((21, Disturbance::Pause))];
    let sharing = |need| Object { shares_call: true, ..corrected(Low, need) };
    check(
        Setup { disturbances, ..queue(3, QueueSetup::KEEPS_WORKERS) },
        &[
            Object { lock: None, keeps_lost_wait: true, ..busy(Normal) },
            Object { fan_out: FanOut::None, weight: 4, ..busy(Low) },
            key(Role::PollsForEver, Low),
            Object { lock: Some(1), weight: 1, ..busy(Low) },
            Object { call: 2, ..sharing(Need::DependOn) },
            Object { shape: Shape::BesideToken, weight: 1, ..sharing(Need::InRun) },
        ],
    );
}

#[test]
fn a_hung_run_does_not_keep_its_tenants_key_from_the_slot_that_is_set_aside_for_it() {
    let of =
        |tenant, zone| Object { tenant, slot: slot(SlotWait::BareTicket, zone), ..broken(Low) };
    let hung = Object { tenant: 2, arrival: 2, ..key(Role::HangsForEver, High) };
    check(queue(1, QueueSetup::FAIR), &[hung, busy(High), of(0, 0), of(0, 0), of(2, 1), of(2, 1)]);
}

#[test]
fn another_queue_does_not_take_every_turn_of_a_priority_at_a_throttle() {
    check(
        Setup { uses_both_queues: true, ..Setup::default() },
        &[
            Object { lock: None, weight: 1, ..busy(Low) },
            Object { queue: 1, fan_out: FanOut::None, weight: 1, ..busy(Normal) },
            Object { queue: 1, lock: Some(1), weight: 1, ..broken(Low) },
        ],
    );
}

#[test]
fn a_low_key_does_not_begin_to_wait_anew_whenever_its_group_fills() {
    check(
        with_groups(Setup::default()),
        &[
            Object { group: Some(0), call: 5, ..busy(High) },
            Object { group: Some(2), submits: true, ..busy(Normal) },
            Object { group: Some(2), failures: 1, ..broken(Low) },
        ],
    );
}

#[test]
fn a_ticket_that_keeps_timing_out_beside_a_busy_group_gets_its_slot() {
    check(
        Setup { shares_limit: true, ..with_groups(Setup::default()) },
        &[
            Object { takes_permit: true, ..busy(Low) },
            Object { group: Some(2), weight: 4, ..busy(High) },
            Object { group: Some(2), slot: slot(SlotWait::TicketUnderTimeout, 0), ..broken(Low) },
        ],
    );
}

#[test]
fn a_crowd_that_only_its_heartbeats_wake_holds_up_no_run_that_can_go_on() {
    let (shape, slot) = (Shape::BesideHeartbeat, slot(SlotWait::BareTicket, 0));
    let waiter = Object { shape, slot, ..corrected(High, Need::InRun) };
    check(queue(1, QueueSetup::KEEPS_WORKERS), &[waiter; 40]);
}

#[test]
fn a_tenant_that_is_not_charged_for_its_waits_does_not_shut_out_the_run_that_they_are_for() {
    let needed = Object { submits: true, ..corrected(High, Need::DependOn) };
    let waiter =
        Object { tenant: 1, shape: Shape::BesideHeartbeat, ..corrected(High, Need::InRun) };
    let setup = queue(1, QueueSetup::FAIR | QueueSetup::KEEPS_WORKERS);
    check(setup, &[needed, waiter, waiter, waiter, waiter]);
}

#[test]
fn no_worker_is_kept_at_one_priority_for_a_run_that_waits_at_another() {
    let slowly = slot(SlotWait::BareTicket, 1).map(|slot| Slot { starts_slowly: true, ..slot });
    let low = key(Role::Breaks, Low);
    let slow = Object { tenant: 1, slot: slowly, lock: Some(1), weight: 4, call: 5, ..low };
    let quick = Object { slot: slot(SlotWait::BareTicket, 0), ..key(Role::Breaks, High) };
    let objects = [&[Object { tenant: 1, weight: 1, ..busy(Low) }][..], &[slow; 4], &[quick; 4]];
    check(Setup { slots: 1, has_zones: true, ..queue(1, QueueSetup::FAIR) }, &objects.concat());
}

#[test]
fn a_run_that_finds_its_budget_taken_whenever_it_is_the_overflow_run_gets_a_worker_of_its_own() {
    let adaptive = |object| Object { is_adaptive: true, ..object };
    check(
        Setup::default(),
        &[
            adaptive(Object { fan_out: FanOut::JoinAll, lock: None, ..busy(Normal) }),
            adaptive(Object { arrival: 1, ..broken(Low) }),
            corrected(Low, Need::InRun),
        ],
    );
}

#[test]
fn a_run_whose_waits_lie_on_either_side_of_another_tenants_does_not_spin_in_a_pause() {
    let plain = Object { call: 1, ..Object::default() };
    let joined = Object { fan_out: FanOut::Join, weight: 1, ..plain };
    let low = Object { group: Some(0), priority: Low, arrival: 4, ..joined };
    let (inner_fan_out, lock) = (FanOut::JoinAll, Some(0));
    let spinner = Object { calls_first: true, takes_permit: true, inner_fan_out, lock, ..low };
    let rival = Object { tenant: 1, arrival: 7, ..plain };
    let sharing = Object { shares_call: true, keeps_lost_wait: true, lock: Some(1), ..rival };
    let disturbances = [Some((0, Disturbance::CloseLimit)), Some((14, Disturbance::Pause))];
    check(
        Setup { disturbances, ..with_groups(queue(2, QueueSetup::FAIR | QueueSetup::WEIGHTED)) },
        &[
            Object { role: Role::PollsForEver, tenant: 2, priority: High, arrival: 1, ..joined },
            Object { group: Some(0), arrival: 7, call: 5, ..joined },
            Object { priority: Low, inner_fan_out: FanOut::Unordered, weight: 4, ..rival },
            Object { tenant: 2, corrected_at: Some(6), weight: 0, ..low },
            spinner,
            spinner,
            Object { arrival: 1, fan_out: FanOut::JoinAll, ..sharing },
        ],
    );
}

/// The second queue has groups, and permits share the limit with the named slots.
fn beside_a_busy_group() -> Setup {
    let mut setup = Setup { uses_both_queues: true, shares_limit: true, ..Setup::default() };
    setup.queues[1].group_limit = 1;
    setup
}

fn in_the_group(object: Object) -> Object {
    Object { queue: 1, group: Some(1), ..object }
}

fn impatient() -> Object {
    in_the_group(Object { slot: slot(SlotWait::TicketUnderTimeout, 0), ..key(Role::Breaks, Low) })
}

fn starting_slowly(ticks: u32) -> Object {
    let slot = slot(SlotWait::BareTicket, 0).map(|it| Slot { starts_slowly: true, ticks, ..it });
    Object { slot, ..key(Role::Breaks, Low) }
}

#[test]
fn tickets_that_time_out_together_beside_a_busy_group_get_their_slots() {
    let filler = Object { calls_first: true, fan_out: FanOut::None, lock: Some(1), ..busy(High) };
    let objects = [
        &[Object { takes_permit: true, weight: 4, ..busy(Low) }][..],
        &[in_the_group(Object { weight: 4, ..filler })],
        &[Object { arrival: 1, ..impatient() }; 2],
        &[Object { call: 5, ..starting_slowly(1) }; 4],
    ];
    check(beside_a_busy_group(), &objects.concat());
}

#[test]
fn a_key_whose_ticket_has_timed_out_leaves_its_groups_grace_to_one_that_has_a_slot() {
    let taker = Object { queue: 1, takes_permit: true, lock: Some(1), weight: 4, ..busy(Low) };
    let filler = Object { fan_out: FanOut::None, shares_call: true, weight: 4, ..busy(High) };
    let objects = [
        &[Object { fan_out: FanOut::JoinAll, ..taker }, in_the_group(filler)][..],
        &[impatient(); 4],
        &[Object { failures: 1, ..starting_slowly(3) }; 4],
        &[key(Role::Breaks, Low)],
    ];
    check(beside_a_busy_group(), &objects.concat());
}
