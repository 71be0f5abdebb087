//! The rule against simulated backends, with no runtime in between. `docs/adaptive.md` states the
//! bounds.

mod simulation;

use std::time::Duration;

use fastrand::Rng;

use self::simulation::{Backend, Figures, Quota, Simulation};

fn millis(time: u64) -> Duration {
    Duration::from_millis(time)
}

fn alone(backend: Backend, seed: u64) -> Simulation {
    Simulation::new(backend, 1, Rng::with_seed(seed))
}

/// Gives it some calls to settle, and measures as many again.
fn settled(simulation: &mut Simulation) -> Figures {
    let calls = 5000 + 20 * simulation.backend.capacity;
    simulation.play_calls(calls);
    simulation.play_calls(calls)
}

fn assert_settles_on_random_backends(count: u64) {
    for seed in 0..count {
        let mut rng = Rng::with_seed(seed);
        let backend = Backend::random(&mut rng);
        let mut simulation = Simulation::new(backend, 1, rng);
        let trickle = |simulation: &mut Simulation, calls| {
            simulation.demand = 1;
            simulation.play_calls(calls);
            simulation.demand = usize::MAX;
            simulation.clients[0].limit()
        };
        assert_eq!(trickle(&mut simulation, 500), 8, "it drifted in a trickle on {backend:?}");

        let figures @ Figures { throughput, refused, slowdown, .. } = settled(&mut simulation);
        let is_good = throughput >= 0.7 && refused <= 0.05 && slowdown <= 3.0;
        assert!(is_good, "seed {seed}: {figures:?} on {backend:?}");

        // A limit of 1 would be the bottleneck of the trickle too.
        let limit = trickle(&mut simulation, 2 * 512);
        assert!(trickle(&mut simulation, 500) == limit || limit == 1, "it drifted on {backend:?}");
    }
}

#[test]
fn it_settles_on_random_backends_after_a_trickle_and_a_burst() {
    assert_settles_on_random_backends(200);
}

#[test]
#[ignore = "it plays 30 million calls: run it with --release"]
fn it_settles_on_2000_random_backends() {
    assert_settles_on_random_backends(2000);
}

#[test]
fn long_tails_do_not_keep_it_low() {
    for seed in 0..40 {
        let figures = settled(&mut alone(Backend { tail: 1.5, ..Backend::serving(300) }, seed));
        assert!(figures.throughput > 0.7 && figures.slowdown <= 3.0, "seed {seed}: {figures:?}");
    }
}

#[test]
fn a_backend_that_slows_down_while_it_ramps_up_is_not_taken_to_be_full() {
    for (seed, second) in (0..).zip([4, 8, 12]) {
        let mut simulation = alone(Backend::serving(100), seed);
        simulation.play_seconds(second);
        simulation.backend.mean_call *= 3;
        let figures = settled(&mut simulation);
        assert!(figures.throughput >= 0.85, "after {second} s: {figures:?}");
    }
}

#[test]
fn a_stretch_of_no_ops_does_not_raise_it() {
    let mut simulation = alone(Backend::serving(32), 0);
    simulation.play_seconds(600);
    simulation.backend.no_ops = 1.0;
    simulation.play_seconds(60);
    assert!(simulation.clients[0].limit() <= 2 * 32);
}

/// A no-op that reads an object from a server, say, beside calls of some seconds.
#[test]
fn slow_no_ops_do_not_hide_a_queue() {
    let cases = [(1, 2), (1, 30), (2, 64), (6, 9)].into_iter().flat_map(|it| [(it, 60), (it, 150)]);
    for (seed, ((clients, capacity), no_op)) in (0..).zip(cases) {
        let backend = Backend {
            no_ops: 0.9,
            no_op_time: millis(no_op),
            mean_call: millis(4000),
            ..Backend::serving(capacity)
        };
        let mut simulation = Simulation::new(backend, clients, Rng::with_seed(seed));
        simulation.play_seconds(5400);
        let figures = simulation.play_seconds(1800);
        let is_good = figures.slowdown <= 3.0 && figures.throughput >= 0.8;
        assert!(is_good, "{clients} clients: {figures:?} on {backend:?}");
    }
}

#[test]
fn a_drain_does_not_keep_the_limit_low_through_a_stretch_of_no_ops() {
    let mut simulation = alone(Backend::serving(32), 0);
    simulation.play_seconds(600);
    while simulation.clients[0].limit() >= 32 {
        simulation.play_calls(1);
    }
    let limit = simulation.play_no_ops(50_000);
    assert!(limit >= 32, "{limit}");
}

#[test]
fn a_slower_backend_is_found_among_very_many_no_ops() {
    let backend = Backend { no_ops: 0.998, no_op_time: millis(1), ..Backend::serving(8) };
    let mut simulation = alone(backend, 0);
    simulation.play_calls(1000);
    simulation.backend.mean_call *= 2;
    simulation.play_calls(2000);
    let figures = simulation.play_calls(1000);
    assert!(figures.throughput >= 0.7 && figures.slowdown <= 3.0, "{figures:?}");
}

/// The calls take a time that is drawn anew each minute, or twice as long in every other one.
#[test]
fn a_latency_that_swings_whatever_the_load_does_not_keep_it_low() {
    for seed in 0..6 {
        let (mut simulation, mut rng) = (alone(Backend::serving(40), seed), Rng::with_seed(seed));
        let throughputs = (0..40_u32).map(|minute| {
            let doublings = if seed % 2 == 0 { rng.f64() } else { (minute % 2).into() };
            simulation.backend.mean_call = Duration::from_secs_f64(doublings.exp2());
            simulation.play_seconds(60).throughput
        });
        let throughput = throughputs.sum::<f64>() / 40.0;
        assert!(throughput >= 0.7, "seed {seed}: {throughput}");
    }
}

/// What happens to some clients in their first hour. It begins with one, on the backend that it ends on.
type History = fn(&mut Simulation, usize);

fn start_together(simulation: &mut Simulation, clients: usize) {
    (1..clients).for_each(|_| simulation.add_client());
    simulation.play_seconds(3600);
}

fn come_one_by_one(simulation: &mut Simulation, clients: usize) {
    for _ in 1..clients {
        simulation.play_seconds(3600 / (clients as u64 - 1));
        simulation.add_client();
    }
}

fn restart_three_times(simulation: &mut Simulation, clients: usize) {
    (1..clients).for_each(|_| simulation.add_client());
    for turn in 0..3 * clients {
        simulation.play_seconds(1200 / clients as u64);
        simulation.restart_client(turn % clients);
    }
}

/// They spend some seconds on a backend with so many times the capacity and the time of a call.
fn move_from(simulation: &mut Simulation, clients: usize, factors: (usize, f64), seconds: u64) {
    (1..clients).for_each(|_| simulation.add_client());
    let last = simulation.backend;
    let (capacity, mean_call) = (factors.0 * last.capacity, last.mean_call.mul_f64(factors.1));
    simulation.backend = Backend { capacity, mean_call, ..last };
    simulation.play_seconds(seconds);
    simulation.backend = last;
    simulation.play_seconds(3600 - seconds);
}

/// Plays two hours, of which the last half hour counts. The backends queue and refuse in turn, and
/// serve from one call for each client to 100 in all. The first two have ten clients and a capacity of ten.
fn assert_clients_share(history: History) {
    for seed in 0..16 {
        let mut rng = Rng::with_seed(seed);
        let clients = if seed < 2 { 10 } else { rng.usize(2..=10) };
        let most_each = if seed < 2 { 1.0 } else { 100.0 / clients as f64 };
        let capacity = (clients as f64 * most_each.powf(rng.f64().powi(2))).round() as usize;
        let tail = [1.0, 0.0, 1.0, 0.5][seed as usize / 2 % 4];
        let backend = Backend { refuses: seed % 2 == 1, tail, ..Backend::serving(capacity) };
        let mut simulation = Simulation::new(backend, 1, rng);
        history(&mut simulation, clients);
        simulation.play_seconds(1800);
        let figures = simulation.play_seconds(1800);
        let Figures { throughput, refused, slowdown, least_share, .. } = figures;
        let is_good = slowdown <= 3.0 && throughput >= 0.85 && refused <= 0.05;
        assert!(
            is_good && least_share >= 1.0 / 3.0,
            "{clients} clients: {figures:?} on {backend:?}"
        );
    }
}

#[test]
fn clients_that_start_together_share_a_backend() {
    assert_clients_share(start_together);
}

#[test]
fn clients_that_come_one_by_one_get_their_share() {
    assert_clients_share(come_one_by_one);
}

#[test]
fn clients_that_restart_do_not_add_queue_to_queue() {
    assert_clients_share(restart_three_times);
}

#[test]
fn clients_follow_a_backend_that_shrinks_and_slows_down() {
    assert_clients_share(|simulation, clients| move_from(simulation, clients, (3, 0.5), 300));
}

/// The latency stays as it was, but now seven eighths of it are spent in the queue.
#[test]
fn clients_find_a_queue_that_came_with_no_change_of_the_latency() {
    assert_clients_share(|simulation, clients| move_from(simulation, clients, (8, 8.0), 1800));
}

/// Each run makes up to four calls, and spends up to half as long elsewhere.
#[test]
fn runs_of_several_calls_share_a_backend_that_queues() {
    for seed in 0..12 {
        let mut rng = Rng::with_seed(seed);
        let clients = rng.usize(2..=10);
        let backend = Backend {
            calls_in_a_run: rng.u8(2..=4),
            preparation: 0.5 * rng.f64(),
            ..Backend::serving(rng.usize(clients..=100))
        };
        let mut simulation = Simulation::new(backend, 1, rng);
        [start_together, come_one_by_one][seed as usize % 2](&mut simulation, clients);
        simulation.play_seconds(1800);
        let figures @ Figures { throughput, slowdown, least_share, .. } =
            simulation.play_seconds(1800);
        let is_good = slowdown <= 3.0 && throughput >= 0.85 && least_share >= 1.0 / 3.0;
        assert!(is_good, "{clients} clients: {figures:?} on {backend:?}");
    }
}

/// With no keys to tell them apart, as for an `AdaptiveLimit`.
#[test]
fn overloads_that_come_whatever_the_load_do_not_bring_it_down() {
    for share in [0.03, 0.05, 0.1, 0.3] {
        for (seed, (capacity, refuses)) in
            (0..).zip([4, 16, 64, 200].into_iter().flat_map(|it| [(it, false), (it, true)]))
        {
            let mean_call = Duration::from_millis(200);
            let backend =
                Backend { refuses, mean_call, background: share, ..Backend::serving(capacity) };
            let mut simulation = alone(backend, seed);
            simulation.play_calls(10_000);
            let during = simulation.play_calls(20_000);
            simulation.backend.background = 0.0;
            simulation.play_calls(10_000);
            let after = simulation.play_calls(10_000);
            let most = if share <= 0.1 { 0.04 } else { 0.09 };
            assert!(during.throughput >= 0.8 && during.refused <= most, "{share}: {during:?}");
            assert!(after.throughput >= 0.95 && after.refused <= 0.03, "after {share}: {after:?}");
        }
    }
}

/// At its capacity each backend serves 100 calls an hour, and at a limit of 8 the largest serves 12.
#[test]
fn a_hundred_calls_an_hour_are_enough_to_settle_in_half_a_day() {
    for (seed, (capacity, tail)) in
        (0..).zip([1, 2, 4, 16, 64].into_iter().flat_map(|it| [(it, 0.3), (it, 0.6), (it, 1.0)]))
    {
        let mean_call = Duration::from_secs(36 * capacity as u64);
        let backend = Backend { mean_call, tail, ..Backend::serving(capacity) };
        let mut simulation = alone(backend, seed);
        simulation.play_seconds(12 * 3600);
        let figures = simulation.play_seconds(12 * 3600);
        assert!(figures.throughput >= 0.7 && figures.slowdown <= 3.0, "{figures:?} on {backend:?}");
    }
}

#[test]
fn a_resync_of_no_ops_at_the_start_does_not_prepare_a_burst() {
    for (runs, time) in [(100_000, 1), (10_000, 5), (2000, 10), (2000, 49)] {
        let mut simulation = alone(Backend { no_op_time: millis(time), ..Backend::serving(16) }, 0);
        let limit = simulation.play_no_ops(runs);
        assert!(limit <= 32, "{limit} after {runs} no-ops of {time} ms");
    }
}

#[test]
fn a_limit_that_no_ops_have_raised_is_given_up_when_calls_come() {
    for (seed, time) in (0..).zip([5, 10, 20, 40]) {
        let backend = Backend { no_op_time: millis(time), ..Backend::serving(16) };
        let mut simulation = alone(backend, seed);
        assert_eq!(simulation.play_no_ops(100_000), 512);
        simulation.play_calls(2 * 512);
        let figures = simulation.play_calls(5000);
        assert!(figures.throughput >= 0.7 && figures.slowdown <= 3.0, "{time} ms: {figures:?}");
    }
}

/// One at a time, it would make five calls a second.
fn under_quota(interval: u64, burst: u32, refusal_share: f64) -> Simulation {
    let quota = Some(Quota { interval: millis(interval), burst });
    alone(
        Backend { quota, refusal_share, mean_call: millis(200), ..Backend::serving(16) },
        interval,
    )
}

#[test]
fn calls_are_spaced_under_a_quota_that_one_at_a_time_exceeds() {
    for interval in [400, 1000, 2000] {
        for (burst, refusal_share) in
            [1, 5, 50].into_iter().flat_map(|it| [(it, 0.0), (it, 0.005), (it, 0.05), (it, 0.5)])
        {
            let mut simulation = under_quota(interval, burst, refusal_share);
            simulation.play_calls(1000);
            let Figures { counts: (served, _), refused, .. } =
                simulation.play_seconds(5 * interval);
            let is_good = served as f64 >= 0.7 * 5000.0 && refused <= 0.05;
            assert!(is_good, "{served} served, {refused} refused on {:?}", simulation.backend);
        }
    }
}

#[test]
fn clients_that_share_a_small_quota_space_their_calls() {
    for clients in [2, 3, 5] {
        for (interval, burst) in [(260, 5), (260, 50), (400, 10), (700, 10)] {
            let mut simulation = under_quota(interval, burst, 0.05);
            (1..clients).for_each(|_| simulation.add_client());
            simulation.play_calls(3000 * clients);
            let figures = simulation.play_seconds(30 * interval);
            let Figures { counts: (served, _), refused, least_share, .. } = figures;
            assert!(
                served as f64 >= 0.85 * 30_000.0 && refused <= 0.05 && least_share >= 1.0 / 3.0,
                "{clients} clients: {figures:?} on {:?}",
                simulation.backend
            );
        }
    }
}

/// A quota's bucket holds at least what it gains in a quarter of a second, and a refusal takes 10 or 50 ms. The
/// clients are queues or limits, and start together or one by one.
#[test]
fn up_to_ten_clients_share_a_quota() {
    let quotas = [(25, 50), (50, 10), (100, 100), (260, 5), (1000, 10)];
    let cases = [2, 3, 5, 10].into_iter().flat_map(|clients| quotas.map(|quota| (clients, quota)));
    for (case, (clients, (interval, burst))) in cases.enumerate() {
        let mut simulation = under_quota(
            interval,
            burst,
            if interval >= 100 && case % 3 == 0 { 0.25 } else { 0.05 },
        );
        simulation.backend.capacity = 400;
        simulation.has_keys = case % 4 != 3;
        for _ in 1..clients {
            simulation.play_calls(case % 2 * 1000);
            simulation.add_client();
        }
        simulation.play_calls(2000 * clients);
        let calls = 6000 * clients as u64;
        let figures = simulation.play_seconds(calls * interval / 1000);
        let Figures { counts: (served, _), refused, least_share, .. } = figures;
        assert!(
            served as f64 >= 0.85 * calls as f64 && refused <= 0.05 && least_share >= 1.0 / 3.0,
            "{clients} clients: {figures:?} on {:?}",
            simulation.backend
        );
    }
}

#[test]
fn a_quota_of_a_few_calls_a_minute_is_no_outage() {
    let mut simulation = under_quota(15_000, 5, 0.05);
    simulation.play_calls(1000);
    let Figures { counts: (served, _), refused, .. } = simulation.play_seconds(15_000);
    assert!(served >= 850 && refused <= 0.05, "{served} served, {refused} refused");
}

#[test]
fn a_background_neither_widens_the_spacing_under_a_quota_nor_keeps_it() {
    for background in [0.03, 0.1, 0.3] {
        for interval in [260, 400, 1000] {
            let mut simulation = under_quota(interval, 10, 0.05);
            simulation.backend.background = background;
            simulation.play_calls(1000);
            let Figures { counts: (served, _), refused, .. } =
                simulation.play_seconds(10 * interval);
            let is_good = served >= 7000 && refused <= 0.05;
            assert!(is_good, "{served} served, {refused} refused on {:?}", simulation.backend);
            simulation.backend.quota = None;
            simulation.play_calls(1000);
            assert!(!simulation.clients[0].spaces_calls(), "{background} after {interval} ms");
        }
    }
}

/// One call too many is refused again and again while the others last.
#[test]
fn a_small_capacity_with_a_background_is_no_quota() {
    for (seed, capacity) in (0..8).zip([2, 4].into_iter().cycle()) {
        let backend = Backend { refuses: true, background: 0.3, ..Backend::serving(capacity) };
        let mut simulation = alone(Backend { mean_call: millis(200), ..backend }, seed);
        simulation.play_calls(10_000);
        let figures = simulation.play_calls(20_000);
        assert!(figures.throughput >= 0.8, "seed {seed}: {figures:?}");
    }
}

#[test]
fn a_background_of_nearly_half_the_calls_is_no_quota() {
    for (seed, background) in (0..6).zip([0.35, 0.4, 0.45].into_iter().cycle()) {
        let backend = Backend { background, mean_call: millis(200), ..Backend::serving(32) };
        let mut simulation = alone(backend, seed);
        simulation.play_calls(10_000);
        let figures = simulation.play_calls(20_000);
        assert!(figures.throughput >= 0.8, "{background}: {figures:?}");
    }
}

#[test]
fn spacing_ends_within_a_thousand_calls_once_the_quota_is_lifted() {
    let mut simulation = under_quota(1000, 5, 0.05);
    simulation.play_calls(1000);
    assert!(simulation.clients[0].spaces_calls());
    simulation.backend.quota = None;
    simulation.play_calls(1000);
    assert!(!simulation.clients[0].spaces_calls());
    assert!(settled(&mut simulation).throughput >= 0.85);
}

#[test]
fn no_ops_do_not_wait_for_a_quota() {
    let mut simulation = under_quota(1000, 5, 0.05);
    simulation.play_calls(1000);
    simulation.backend.no_ops = 0.9;
    let Figures { counts: (served, _), refused, .. } = simulation.play_seconds(1000);
    assert!(served >= 700 && refused <= 0.05, "{served} served, {refused} refused");
}

/// Like a quota, it lets a call through now and then.
#[test]
fn a_backend_that_refused_most_calls_at_random_is_back_at_speed_in_20_seconds() {
    for (seed, background) in (0..30).zip([0.5, 0.7, 0.9].into_iter().cycle()) {
        let mut simulation =
            alone(Backend { mean_call: millis(200), ..Backend::serving(64) }, seed);
        simulation.play_calls(5000);
        simulation.backend.background = background;
        simulation.play_seconds(300);
        simulation.backend.background = 0.0;
        let is_back = (0..20).any(|_| simulation.play_seconds(1).throughput >= 0.85);
        assert!(is_back, "seed {seed}, after {background}");
    }
}

/// The refusals take 1 ms, so every no-op is slower than they are.
#[test]
fn slow_no_ops_do_not_hide_an_outage() {
    let cases = [(200, 5), (200, 15), (2000, 20), (2000, 60), (2000, 150)];
    for (seed, (call, no_op)) in (0..).zip(cases) {
        for (no_ops, most_calls) in [(0.5, 300), (0.9, 1500)] {
            let backend = Backend {
                no_ops,
                no_op_time: millis(no_op),
                mean_call: millis(call),
                refusal_share: 1.0 / call as f64,
                refuses: true,
                ..Backend::serving(64)
            };
            let mut simulation = alone(backend, seed);
            simulation.play_calls(5000);
            simulation.backend.capacity = 0;
            let (_, calls) = simulation.play_seconds(600).counts;
            simulation.backend.capacity = 64;
            let after = settled(&mut simulation);
            assert!(
                calls <= most_calls && after.throughput >= 0.8,
                "{calls}, {after:?}, {backend:?}"
            );
        }
    }
}

/// The refusals take 1 ms, and a no-op up to 30% of a call.
#[test]
fn nine_slow_no_ops_for_each_call_hide_neither_a_full_backend_nor_an_outage() {
    let times = [(200, 10), (200, 30), (200, 60), (2000, 100), (2000, 400)];
    for (seed, (call, no_op)) in (0..).zip(times) {
        let backend = Backend {
            no_ops: 0.9,
            no_op_time: millis(no_op),
            mean_call: millis(call),
            refusal_share: 1.0 / call as f64,
            refuses: true,
            ..Backend::serving(64)
        };
        let mut simulation = alone(backend, seed);
        let figures = settled(&mut simulation);
        assert!(figures.throughput >= 0.8 && figures.refused <= 0.05, "{figures:?} on {backend:?}");
        simulation.backend.capacity = 0;
        let (_, calls) = simulation.play_seconds(600).counts;
        assert!(calls <= 1500, "{calls} calls to {backend:?}");
    }
}

#[test]
fn no_ops_do_not_hide_an_outage_that_was_there_from_the_start() {
    for (seed, (no_ops, time)) in (0..).zip([(0.5, 1), (0.9, 1), (0.9, 5), (0.9, 40), (0.97, 5)]) {
        let backend = Backend { no_ops, no_op_time: millis(time), ..Backend::serving(0) };
        let mut simulation =
            alone(Backend { refuses: true, refusal_share: 0.002, ..backend }, seed);
        let (_, calls) = simulation.play_seconds(600).counts;
        simulation.backend.capacity = 64;
        let after = settled(&mut simulation);
        let is_good = calls <= 1500 && after.throughput >= 0.8 && after.refused <= 0.05;
        assert!(is_good, "{calls} calls, then {after:?} on {backend:?}");
    }
}

/// No call is longer than a no-op may be, but the keys that were refused get through.
#[test]
fn a_fast_backend_with_a_background_from_the_start_is_no_outage() {
    for (seed, background) in (0..).zip([0.03, 0.1, 0.3]) {
        let backend = Backend { background, background_passes: true, ..Backend::serving(16) };
        let figures = settled(&mut alone(Backend { mean_call: millis(20), ..backend }, seed));
        assert!(figures.throughput >= 0.8, "{background}: {figures:?}");
    }
}

#[test]
fn calls_that_get_faster_beside_broken_objects_are_no_outage() {
    for (seed, background) in (0..).zip([0.03, 0.1, 0.3]) {
        let mut simulation = alone(Backend { background, ..Backend::serving(16) }, seed);
        simulation.play_calls(10_000);
        simulation.backend.mean_call /= 10;
        let figures = simulation.play_calls(10_000);
        assert!(figures.throughput >= 0.7, "{background}: {figures:?}");
    }
}

#[test]
fn as_many_clients_as_the_capacity_keep_the_queue_short() {
    for (seed, clients) in (0..24).zip([2, 3, 5, 10].into_iter().cycle()) {
        let tail = [0.3, 1.0][seed as usize / 4 % 2];
        let mut simulation = alone(Backend { tail, ..Backend::serving(clients) }, seed);
        [start_together, come_one_by_one, restart_three_times][seed as usize / 8](
            &mut simulation,
            clients,
        );
        simulation.play_seconds(1800);
        let figures = simulation.play_seconds(1800);
        assert!(figures.slowdown <= 3.0 && figures.throughput >= 0.85, "seed {seed}: {figures:?}");
    }
}

/// The short runs are calls too, such as polls beside creations. Returns the share of the next ten minutes
/// in which the limit was under 4.
fn share_stalled(times: (u64, u64), long: f64, background: f64, long_calls_stop: bool) -> f64 {
    let stalled = (0..8).map(|seed| {
        let backend = Backend {
            mean_call: millis(times.0),
            no_op_time: millis(times.1),
            no_ops: 1.0 - long - background,
            background,
            refusal_share: 10.0 / times.0 as f64,
            ..Backend::serving(16)
        };
        let mut simulation = alone(backend, seed);
        simulation.play_seconds(300);
        simulation.backend.no_ops += if long_calls_stop { long } else { 0.0 };
        simulation.demand = 8;
        let is_stalled = |_: &u32| {
            simulation.play_seconds(2);
            simulation.clients[0].limit() < 4
        };
        (0..300).filter(is_stalled).count()
    });
    stalled.max().unwrap() as f64 / 300.0
}

/// Beside a background it promises 80% of the throughput.
#[test]
fn overloads_that_go_on_when_long_calls_stop_or_are_rare_are_no_outage() {
    for times in [(2000, 200), (2000, 40), (10_000, 100)] {
        for (long, background, stop) in
            [(0.1, 0.1, true), (0.05, 0.03, true), (0.3, 0.3, true), (0.01, 0.05, false)]
        {
            let stalled = share_stalled(times, long, background, stop);
            assert!(stalled <= 0.2, "{stalled} with {times:?}, {long} long and {background}");
        }
    }
}

#[test]
fn a_background_with_long_tails_is_no_outage() {
    for (seed, capacity) in (0..20).zip([16, 64].into_iter().cycle()) {
        let backend = Backend { tail: 1.5, background: 0.3, ..Backend::serving(capacity) };
        let mut simulation = alone(Backend { mean_call: millis(200), ..backend }, seed);
        simulation.play_calls(10_000);
        let figures = simulation.play_calls(20_000);
        assert!(figures.throughput >= 0.7, "seed {seed}: {figures:?}");
    }
}

/// The overloads begin just as the long calls stop. That looks like an outage, until a refused key gets through.
#[test]
fn long_calls_that_stop_beside_as_many_passing_overloads_are_no_outage() {
    for (seed, time) in (0..6).zip([20, 100, 300].into_iter().cycle()) {
        let backend = Backend { no_ops: 0.4, no_op_time: millis(time), ..Backend::serving(16) };
        let mut simulation =
            alone(Backend { background_passes: true, refusal_share: 0.01, ..backend }, seed);
        simulation.play_calls(5000);
        (simulation.backend.no_ops, simulation.backend.background) = (0.6, 0.4);
        simulation.demand = 8;
        // The shortest runs may be no-ops even so, and it takes 25 minutes to trust them.
        simulation.play_seconds(if time < 50 { 1500 } else { 60 });
        let is_stalled = |_: &u32| {
            simulation.play_seconds(1);
            simulation.clients[0].is_in_outage()
        };
        let stalled = (0..120).filter(is_stalled).count();
        assert!(stalled <= 120 / 5, "{stalled} s, with runs of {time} ms");
    }
}

/// The same, but no refused key ever gets through. It must not stay an outage even so.
#[test]
fn long_calls_that_stop_beside_as_many_overloads_slow_it_for_two_hours_at_most() {
    let backend = Backend { no_ops: 0.4, no_op_time: millis(100), ..Backend::serving(16) };
    let mut simulation = alone(backend, 0);
    simulation.play_calls(5000);
    (simulation.backend.no_ops, simulation.backend.background) = (0.6, 0.4);
    simulation.play_seconds(600);
    assert!(simulation.clients[0].is_in_outage());
    let has_ended = (0..110).any(|_| {
        simulation.play_seconds(60);
        simulation.clients[0].limit() > 1
    });
    assert!(has_ended);
}

/// Each newcomer takes the queue of the others for its floor.
#[test]
fn ten_clients_on_a_capacity_of_ten_find_the_floor_after_many_restarts() {
    for seed in 0..20 {
        let mut simulation = alone(Backend::serving(10), seed);
        restart_three_times(&mut simulation, 10);
        simulation.play_seconds(1800);
        let figures = simulation.play_seconds(1800);
        assert!(figures.slowdown <= 3.0 && figures.throughput >= 0.85, "seed {seed}: {figures:?}");
    }
}
