//! The rule against random backends, with no runtime in between.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::time::Duration;

use fastrand::Rng;

use super::{Adaptive, Answer, Call, Tuner};
use crate::time::Tick;

#[derive(Debug, Clone, Copy)]
struct Backend {
    capacity: usize,
    /// What is beyond the capacity is refused, or else queued.
    refuses: bool,
    mean_call: Duration,
    /// The calls are log-normal, with this standard deviation of the logarithm.
    tail: f64,
    /// The shares of calls that fail at once whatever the load: with an error, and as overloaded.
    broken: [f64; 2],
}

impl Backend {
    fn random(rng: &mut Rng) -> Self {
        Self {
            capacity: 400_f64.powf(rng.f64()).round() as usize,
            refuses: rng.bool(),
            mean_call: Duration::from_millis(10).mul_f64(12_000_f64.powf(rng.f64())),
            tail: [0.0, 0.3, 0.6, 1.0][rng.usize(..4)],
            broken: [(); 2].map(|()| if rng.bool() { 0.0 } else { 0.2 * rng.f64() }),
        }
    }

    fn call_time(&self, rng: &mut Rng) -> Duration {
        let normal = (0..12).map(|_| rng.f64()).sum::<f64>() - 6.0;
        self.mean_call.mul_f64((self.tail * normal - self.tail * self.tail / 2.0).exp())
    }
}

/// What some calls came to.
#[derive(Debug)]
struct Figures {
    /// Of the most that the backend can serve.
    throughput: f64,
    refused: f64,
    /// On average, over the capacity.
    inside: f64,
}

struct Simulation {
    backend: Backend,
    /// The share of calls that are overloaded whatever the load, and not known to be so.
    background: f64,
    tuner: Tuner,
    rng: Rng,
    now: Tick,
    calls: Vec<(Call, Answer, bool)>,
    ends: BinaryHeap<Reverse<(Tick, usize)>>,
    serving: usize,
    queued: VecDeque<usize>,
}

impl Simulation {
    fn new(backend: Backend, rng: Rng) -> Self {
        let (tuner, (now, calls, ends, queued)) =
            (Tuner::new(Adaptive::between(1, 512), 8), Default::default());
        Self { backend, background: 0.0, tuner, rng, now, calls, ends, serving: 0, queued }
    }

    fn begin(&mut self) {
        let (luck, [errors, overloads]) = (self.rng.f64(), self.backend.broken);
        let is_background = luck >= 1.0 - self.background;
        let answer = if is_background {
            Answer::Overloaded
        } else if luck < errors {
            Answer::Failed
        } else if luck < errors + overloads {
            Answer::OverloadedAgain
        } else if self.backend.refuses && self.serving + self.queued.len() >= self.backend.capacity
        {
            Answer::Overloaded
        } else {
            Answer::Served
        };
        match answer {
            Answer::Served => self.queued.push_back(self.calls.len()),
            _ => self
                .ends
                .push(Reverse((self.now.after(self.backend.mean_call / 20), self.calls.len()))),
        }
        self.calls.push((self.tuner.begin(self.now), answer, is_background));
    }

    /// Goes on until `calls` have been served, with at most `demand` in flight.
    fn play(&mut self, calls: usize, demand: usize) -> Figures {
        let (start, mut served, mut refused, mut time_inside) = (self.now, 0, 0, 0.0);
        while served < calls {
            if self.ends.is_empty() && self.queued.is_empty() {
                self.now = self.now.max(self.tuner.next_start());
            }
            while self.tuner.has_room()
                && self.tuner.in_flight() < demand
                && self.tuner.next_start() <= self.now
            {
                self.begin();
            }
            while self.serving < self.backend.capacity && !self.queued.is_empty() {
                self.serving += 1;
                let end = self.now.after(self.backend.call_time(&mut self.rng));
                self.ends.extend(self.queued.pop_front().map(|call| Reverse((end, call))));
            }
            let Reverse((end, call)) = self.ends.pop().unwrap();
            time_inside +=
                (self.serving + self.queued.len()) as f64 * end.since(self.now).as_secs_f64();
            let (call, answer, is_background) = self.calls[call];
            self.now = end;
            self.tuner.end(call, answer, end);
            served += usize::from(answer == Answer::Served);
            self.serving -= usize::from(answer == Answer::Served);
            refused += usize::from(answer == Answer::Overloaded && !is_background);
            assert!((1..=512).contains(&self.tuner.limit()));
        }
        let room = self.backend.capacity as f64 * self.now.since(start).as_secs_f64();
        Figures {
            throughput: served as f64 * self.backend.mean_call.as_secs_f64() / room,
            refused: refused as f64 / (served + refused) as f64,
            inside: time_inside / room,
        }
    }
}

/// `docs/adaptive.md` states these bounds.
#[test]
fn it_settles_on_random_backends_after_a_trickle_and_a_burst() {
    let mut unsettled = Vec::new();
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let backend = Backend::random(&mut rng);
        let mut simulation = Simulation::new(backend, rng);
        simulation.play(500, 1);
        assert_eq!(simulation.tuner.limit(), 8, "it drifted in a trickle on {backend:?}");

        let calls = 5000 + 20 * backend.capacity;
        simulation.play(calls, usize::MAX);
        let figures = simulation.play(calls, usize::MAX);
        let Figures { throughput, refused, inside } = figures;
        assert!(
            throughput >= 0.25 && refused <= 0.05 && inside <= 8.0,
            "{figures:?} on {backend:?}"
        );
        if throughput < 0.8 || inside > 2.5 {
            unsettled.push(backend);
        }

        // A limit of 1 would be the bottleneck of the trickle too.
        simulation.play(2 * 512, 1);
        let limit = simulation.tuner.limit();
        simulation.play(500, 1);
        assert!(simulation.tuner.limit() == limit || limit == 1, "it drifted on {backend:?}");
    }
    assert!(unsettled.len() <= 5, "{unsettled:#?}");
}

/// With no keys to tell them apart, as for an `AdaptiveLimit`. `docs/adaptive.md` states these bounds.
#[test]
fn overloads_that_come_whatever_the_load_do_not_bring_it_down() {
    for share in [0.03, 0.05, 0.1, 0.3] {
        for (seed, (capacity, refuses)) in
            (0..).zip([4, 16, 64, 200].into_iter().flat_map(|it| [(it, false), (it, true)]))
        {
            let mean_call = Duration::from_millis(200);
            let backend = Backend { capacity, refuses, mean_call, tail: 0.3, broken: [0.0; 2] };
            let mut simulation = Simulation::new(backend, Rng::with_seed(seed));
            simulation.background = share;
            simulation.play(10_000, usize::MAX);
            let during = simulation.play(20_000, usize::MAX);
            simulation.background = 0.0;
            simulation.play(10_000, usize::MAX);
            let after = simulation.play(10_000, usize::MAX);
            let most = if share <= 0.1 { 0.04 } else { 0.09 };
            assert!(during.throughput >= 0.8 && during.refused <= most, "{share}: {during:?}");
            assert!(after.throughput >= 0.95 && after.refused <= 0.03, "after {share}: {after:?}");
        }
    }
}
