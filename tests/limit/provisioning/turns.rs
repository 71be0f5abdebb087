//! One zone at a time.

use keylane::{Demand, Priority, ProvisioningLimit};

use super::{Waiters, zone};

fn one_zone_at_a_time(slots: usize) -> (ProvisioningLimit<u32>, Waiters) {
    let limit = ProvisioningLimit::new(slots);
    limit.set_active_scopes("zone", 1);
    let waiters = Waiters::new(&limit);
    (limit, waiters)
}

#[test]
fn a_zone_is_finished_at_full_width_before_the_next_though_their_keys_arrive_mixed() {
    for width in [1, 4] {
        let (limit, mut waiters) = one_zone_at_a_time(width);
        limit.set_scope_limit("region", 100);
        for key in 0..30 {
            waiters.ask(key, zone(["a", "b", "c"][key as usize % 3]).scope("region", "eu", 1));
        }
        let mut order = super::holders(&limit);
        assert_eq!(order.len(), width);
        for oldest in 0..30 {
            order.extend(waiters.release(order[oldest]));
        }
        assert_eq!(order, Vec::from_iter((0..3).flat_map(|zone| (zone..30).step_by(3))));
    }
}

#[test]
fn a_zone_whose_work_never_ends_makes_way() {
    let (_limit, mut waiters) = one_zone_at_a_time(2);
    (0..3).for_each(|key| waiters.ask(key, zone("a")));
    waiters.ask(99, zone("b"));
    let admitted = [0, 1, 2].map(|key| {
        let admitted = waiters.release(key);
        waiters.ask(10 + key, zone("a"));
        admitted
    });
    assert_eq!(admitted, [vec![2], vec![], vec![99]]);
}

#[test]
fn a_zone_goes_on_when_its_rival_gives_up() {
    let (limit, mut waiters) = one_zone_at_a_time(9);
    (0..2).for_each(|key| waiters.ask(key, zone("a")));
    waiters.ask(99, zone("b"));
    waiters.release(0);
    waiters.ask(2, zone("a"));
    let why = limit.explain(&99).unwrap().to_string();
    assert!(why.ends_with("whose cap on active zone scopes has 1 of 1 in use"), "{why}");
    assert_eq!(waiters.release(99), [2]);
}

#[test]
fn a_higher_priority_in_another_zone_ends_the_turn_and_one_in_no_zone_need_not() {
    let (_limit, mut waiters) = one_zone_at_a_time(2);
    (0..9).for_each(|key| waiters.ask(key, zone("a")));
    waiters.ask(98, Demand::new().priority(Priority::High));
    assert_eq!([0, 98].map(|key| waiters.release(key)), [[98], [2]]);
    waiters.ask(99, zone("b").priority(Priority::High));
    assert_eq!([1, 2, 99].map(|key| waiters.release(key)), [vec![], vec![99], vec![3, 4]]);
}

#[test]
fn a_low_priority_zone_gets_a_turn_beside_a_busy_one() {
    let (_limit, mut waiters) = one_zone_at_a_time(1);
    waiters.ask(0, zone("a"));
    waiters.ask(99, zone("b").priority(Priority::Low));
    let runs_before = (0..98).position(|key| {
        waiters.ask(key + 1, zone("a"));
        waiters.release(key) == [99]
    });
    assert!(runs_before.is_some_and(|runs| runs <= 20), "{runs_before:?}");
}

#[test]
fn after_adoption_in_two_zones_neither_grows_until_one_is_empty() {
    let (limit, mut waiters) = one_zone_at_a_time(9);
    limit.adopt_with(0, zone("a"));
    limit.adopt_with(1, zone("b"));
    waiters.ask(2, zone("a"));
    assert_eq!((limit.waiting(), waiters.release(1)), (1, vec![2]));
}

#[test]
fn a_demand_for_more_zones_than_may_be_active_is_too_large() {
    let (limit, mut waiters) = one_zone_at_a_time(9);
    waiters.ask(0, zone("a").scope("zone", "b", 1));
    assert!(limit.explain(&0).unwrap().is_too_large() && limit.try_admit_with(1, zone("a")));
    limit.set_active_scopes("zone", 2);
    assert_eq!(waiters.admitted(), [0]);
}

/// Releases the oldest holder until none is left, with `between` before each. Returns the admissions.
fn play_out(waiters: &mut Waiters, mut between: impl FnMut(&mut Waiters, u32)) -> Vec<u32> {
    let mut order = super::holders(&waiters.limit);
    order.extend(waiters.admitted());
    let mut oldest = 0;
    while let Some(&key) = order.get(oldest) {
        between(waiters, key);
        order.extend(waiters.admitted());
        order.extend(waiters.release(key));
        oldest += 1;
    }
    order
}

/// The scopes in the order of their turns.
fn turns(order: &[u32], scope_of: impl Fn(u32) -> Option<u32>) -> Vec<u32> {
    let mut scopes = Vec::from_iter(order.iter().filter_map(|&key| scope_of(key)));
    scopes.dedup();
    scopes
}

#[test]
fn a_zone_keeps_its_turn_while_keys_of_no_zone_have_the_slots() {
    for width in [1, 3] {
        let (_limit, mut waiters) = one_zone_at_a_time(width);
        let zone_of = |key: u32| Some(key % 4).filter(|&zone| zone < 3);
        for key in 0..400 {
            waiters.ask(key, zone_of(key).map_or(Demand::new(), |name| zone(&name.to_string())));
        }
        let order = play_out(&mut waiters, |_, _| {});
        assert_eq!((order.len(), turns(&order, zone_of)), (400, vec![0, 1, 2]));
    }
}

#[test]
fn two_zones_at_a_time_are_finished_before_two_more_begin() {
    for width in [1, 2, 5] {
        let limit = ProvisioningLimit::new(width);
        limit.set_active_scopes("zone", 2);
        let mut waiters = Waiters::new(&limit);
        (0..120).for_each(|key| waiters.ask(key, zone(&(key % 6).to_string())));
        let mut admitted = [0; 6];
        for key in play_out(&mut waiters, |_, _| {}) {
            admitted[key as usize % 6] += 1;
            let half_done = admitted.iter().filter(|keys| (1..20).contains(*keys)).count();
            assert!(half_done <= 2, "{admitted:?}");
        }
        assert_eq!(admitted, [20; 6]);
    }
}

#[test]
fn a_rollout_resumes_in_the_zone_in_which_it_was_halted() {
    let halts: [fn(&ProvisioningLimit<u32>, bool); 4] = [
        |limit, halts| limit.set_failure_budget(if halts { 0 } else { 1 }),
        |limit, halts| limit.set_limit(if halts { 0 } else { 2 }),
        |limit, halts| limit.set_scope_limit("zone", if halts { 0 } else { 2 }),
        |limit, halts| limit.set_active_scopes("zone", usize::from(!halts)),
    ];
    for halt in halts {
        let (limit, mut waiters) = one_zone_at_a_time(2);
        (0..30).for_each(|key| waiters.ask(key, zone(&(key % 3).to_string())));
        halt(&limit, true);
        assert_eq!([0, 3].map(|key| waiters.release(key).len()), [0, 0]);
        halt(&limit, false);
        assert_eq!(waiters.admitted(), [6, 9]);
    }
}

#[test]
fn a_zone_that_is_closed_by_itself_passes_the_turn_on() {
    let (limit, mut waiters) = one_zone_at_a_time(1);
    (0..4).for_each(|key| waiters.ask(key, zone(["a", "b"][key as usize % 2])));
    limit.set_limit_of("zone", "a", 0);
    assert_eq!(waiters.release(0), [1]);
}

#[test]
fn a_waiter_that_another_scope_stops_keeps_one_turn_and_not_all() {
    let limit = ProvisioningLimit::new(100);
    limit.set_active_scopes("zone", 5);
    limit.set_scope_limit("host", 1);
    let mut waiters = Waiters::new(&limit);
    waiters.ask(0, zone("0").scope("host", "h", 1));
    waiters.ask(1, zone("1").scope("host", "h", 1));
    (2..9).for_each(|key| waiters.ask(key, zone(&key.to_string())));
    assert_eq!(super::holders(&limit), [0, 2, 3, 4]);
    assert_eq!(waiters.release(0), [1, 5]);
}

#[test]
fn a_zone_is_finished_rack_by_rack_in_whichever_order_their_caps_were_set() {
    for kinds in [["zone", "rack"], ["rack", "zone"]] {
        let limit = ProvisioningLimit::new(2);
        kinds.into_iter().for_each(|kind| limit.set_active_scopes(kind, 1));
        let mut waiters = Waiters::new(&limit);
        for key in 0..60 {
            waiters.ask(key, zone(&(key % 3).to_string()).scope("rack", (key % 6).to_string(), 1));
        }
        let order = play_out(&mut waiters, |_, _| {});
        assert_eq!(turns(&order, |key| Some(key % 6)), [0, 3, 1, 4, 2, 5]);
    }
}

#[test]
fn repairs_in_the_active_zone_go_at_once_and_cost_it_no_turn() {
    let (_limit, mut waiters) = one_zone_at_a_time(1);
    (0..60).for_each(|key| waiters.ask(key, zone(&(key % 2).to_string())));
    let order = play_out(&mut waiters, |waiters, key| {
        if key < 50 && key % 2 == 0 {
            waiters.ask(100 + key, zone("0").priority(Priority::High));
        }
    });
    assert_eq!(turns(&order, |key| Some(key % 2)), [0, 1]);
    assert!(order[..50].chunks(2).all(|pair| pair[1] == 100 + pair[0]), "{order:?}");
}

/// A rack within a zone, a weight in a region that all zones share, and any priority.
fn random_demand(rng: &mut fastrand::Rng) -> Demand {
    let (name, priorities) = (rng.u8(..4), [Priority::Low, Priority::Normal, Priority::High]);
    let demand = Demand::new().weight(rng.usize(..=3)).priority(priorities[rng.usize(..3)]);
    let demand = demand.scope("region", (name % 2).to_string(), rng.usize(1..=8));
    match rng.u8(..8) {
        0 => demand,
        rack => demand.scope("zone", name.to_string(), 1).scope(
            "rack",
            format!("{name}/{}", rack % 2),
            1,
        ),
    }
}

#[test]
fn nobody_starves_under_any_mix_of_caps_and_turns_while_holders_keep_releasing() {
    const KEYS: u32 = 20;
    for seed in 0..8 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let limit = ProvisioningLimit::new(rng.usize(3..9));
        limit.set_scope_limit("region", rng.usize(8..20));
        for kind in ["rack", "zone"] {
            limit.set_scope_limit(kind, rng.usize(1..4));
            limit.set_active_scopes(kind, [1, 2, usize::MAX][rng.usize(..3)]);
        }
        let mut waiters = Waiters::new(&limit);
        let mut asked_at = [0; KEYS as usize];
        (0..KEYS).for_each(|key| waiters.ask(key, random_demand(&mut rng)));
        for release in 0..1000 {
            let holder = rng.choice(super::holders(&limit)).expect("nobody holds a slot");
            waiters.release(holder);
            // A stream of urgent work is what could starve the rest.
            let demand = random_demand(&mut rng);
            waiters.ask(holder, if holder < 5 { demand.priority(Priority::High) } else { demand });
            waiters.admitted();
            asked_at[holder as usize] = release;
            let waited = waiters.waiting.keys().map(|&key| release - asked_at[key as usize]).max();
            assert!(waited < Some(30 * KEYS), "seed {seed}: {waited:?} releases passed one waiter");
        }
    }
}

#[test]
fn a_cap_that_is_set_while_zones_wait_gives_the_first_turn_to_the_oldest_waiter() {
    let mut waiters = Waiters::new(&super::full(1));
    waiters.ask(1, zone("b"));
    waiters.ask(2, zone("a"));
    waiters.limit.set_active_scopes("zone", 1);
    assert_eq!(waiters.release(0), [1]);
}

#[test]
fn a_lowered_cap_ends_the_turns_that_began_last() {
    for first in 1..=8 {
        let mut waiters = Waiters::new(&super::full(1));
        waiters.limit.set_active_scopes("zone", 8);
        (first..=8).chain(1..first).for_each(|key| waiters.ask(key, zone(&key.to_string())));
        waiters.limit.set_active_scopes("zone", 1);
        assert_eq!(waiters.release(0), [first]);
    }
}

#[test]
fn a_release_closes_a_turn_to_newcomers_only_while_a_rival_waits() {
    let (_limit, mut waiters) = one_zone_at_a_time(1);
    (0..2).for_each(|key| waiters.ask(key, zone("a")));
    waiters.release(0);
    waiters.ask(99, zone("b"));
    waiters.ask(2, zone("a"));
    assert_eq!([1, 2].map(|key| waiters.release(key)), [[2], [99]]);
}

#[test]
fn a_slot_that_is_set_aside_and_not_claimed_closes_the_turn_as_a_release_does() {
    let (limit, mut waiters) = one_zone_at_a_time(1);
    (0..3).for_each(|key| waiters.ask(key, zone("a")));
    limit.release(&0);
    waiters.ask(99, zone("b"));
    waiters.waiting.remove(&1);
    waiters.ask(3, zone("a"));
    assert_eq!((waiters.admitted(), waiters.release(2)), (vec![2], vec![99]));
}

#[test]
fn a_free_turn_is_kept_for_an_older_waiter_that_needs_two() {
    let limit = ProvisioningLimit::new(9);
    limit.set_active_scopes("zone", 2);
    let mut waiters = Waiters::new(&limit);
    waiters.ask(0, zone("a"));
    waiters.ask(1, zone("b").scope("zone", "c", 1));
    waiters.ask(2, zone("d"));
    let why = limit.explain(&2).unwrap().to_string();
    assert!(why.ends_with("zone scopes keeps its room for a waiter that comes first"), "{why}");
    assert_eq!([0, 1].map(|key| waiters.release(key)), [[1], [2]]);
}
