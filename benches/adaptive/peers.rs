//! The algorithms of the two peers, each in several forms.

use std::fmt::Debug;
use std::rc::Rc;
use std::time::Duration;

use congestion_limiter::aggregation::{Average, Percentile};
use congestion_limiter::limiter::{DefaultLimiter, Limiter, Outcome, Token};
use congestion_limiter::limits::{self, LimitAlgorithm, Windowed};
use tower_resilience_adaptive::{self as tower, ConcurrencyAlgorithm};

use crate::Algorithm;
use crate::load::Gate;
use crate::trial::{MOST, START, Trial};

/// Its samples cannot be made outside the crate, so this goes through its limiter.
impl<A: LimitAlgorithm + Sync + Debug> Gate for DefaultLimiter<A> {
    type Permit = Token;

    async fn try_enter(&mut self) -> Option<Token> {
        self.try_acquire().await
    }

    async fn leave(&mut self, token: Token, _: Duration, was_refused: bool) {
        let outcome = if was_refused { Outcome::Overload } else { Outcome::Success };
        let before = self.state().limit();
        if self.release(token, Some(outcome)).await < before {
            // It lowers its limit in a task of its own.
            tokio::task::yield_now().await;
        }
    }
}

/// Tells the algorithm what the crate's service would, and counts the calls in flight by reference.
struct Tower<A>(A, Rc<()>);

impl<A: ConcurrencyAlgorithm> Gate for Tower<A> {
    type Permit = Rc<()>;

    async fn try_enter(&mut self) -> Option<Self::Permit> {
        (self.in_flight() < self.0.limit()).then(|| self.1.clone())
    }

    async fn leave(&mut self, _permit: Self::Permit, latency: Duration, was_refused: bool) {
        if was_refused {
            self.0.record_failure();
        } else {
            self.0.record_success_with_load(latency, self.in_flight());
        }
    }
}

impl<A> Tower<A> {
    fn new(algorithm: A) -> Self {
        Self(algorithm, Rc::default())
    }

    fn in_flight(&self) -> usize {
        Rc::strong_count(&self.1) - 1
    }
}

fn windows<A: LimitAlgorithm + Send + Sync + Debug>(
    best: &[f64],
    make: impl Fn() -> A,
) -> Vec<Trial> {
    let mean = |samples| {
        let windowed = || Windowed::new(make(), Average::default()).with_min_samples(samples);
        Trial::of_peer(format!("mean of {samples}"), best, || {
            DefaultLimiter::new(windowed().with_max_window(Duration::from_millis(1)))
        })
    };
    let tail = || DefaultLimiter::new(Windowed::new(make(), Percentile::new(0.9)));
    vec![
        Trial::of_peer("each call".to_owned(), best, || DefaultLimiter::new(make())),
        mean(10),
        mean(100),
        Trial::of_peer("90th percentile".to_owned(), best, tail),
    ]
}

/// Each algorithm, with a trial of each of its forms. congestion-limiter's `Gradient` is missing,
/// because 0.1.0 panics at the first latency that is below its average.
pub fn all(best: &[f64]) -> Vec<Algorithm> {
    let aimd = |(millis, factor)| {
        Trial::of_peer(format!("over {millis} ms, times {factor}"), best, || {
            let bounded = tower::Aimd::builder().initial_limit(START).max_limit(MOST);
            let tuned =
                bounded.latency_threshold(Duration::from_millis(millis)).decrease_factor(factor);
            Tower::new(tuned.build().unwrap())
        })
    };
    let vegas = |alpha| {
        let make = || Tower::new(tower::Vegas::new(START, 1, MOST, alpha, 2 * alpha).unwrap());
        Trial::of_peer(format!("alpha {alpha}"), best, make)
    };
    let gradient = |(tolerance, smoothing)| {
        Trial::of_peer(format!("tolerance {tolerance}, smoothing {smoothing}"), best, || {
            let bounded = tower::Gradient2::builder().initial_limit(START).max_limit(MOST);
            Tower::new(bounded.rtt_tolerance(tolerance).smoothing(smoothing).build().unwrap())
        })
    };
    vec![
        ("congestion-limiter Aimd", windows(best, || limits::Aimd::new(START, 1..=MOST))),
        ("congestion-limiter Vegas", windows(best, || limits::Vegas::new(START, 1..=MOST))),
        (
            "tower Aimd",
            [(300, 0.9), (350, 0.9), (600, 0.9), (8000, 0.9), (8000, 0.5)].map(aimd).into(),
        ),
        ("tower Vegas", [3, 10, 30, 100, 300].map(vegas).into()),
        ("tower Gradient2", [(1.5, 0.2), (1.5, 0.02), (1.1, 0.02)].map(gradient).into()),
    ]
}
