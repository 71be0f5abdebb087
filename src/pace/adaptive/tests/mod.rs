//! The rule against simulated backends, with no runtime in between. `docs/adaptive.md` states the
//! bounds.

mod simulation;

use std::time::Duration;

use fastrand::Rng;

use self::simulation::{Backend, Figures, Simulation};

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
        let Figures { throughput, refused, slowdown, least_share } = figures;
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
