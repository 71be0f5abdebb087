//! `Throttle` beside governor's keyed limiter, as the table of `docs/performance.md`.

mod support;

use std::hash::{BuildHasher, Hash, RandomState};
use std::hint::black_box;
use std::num::NonZeroU32;
use std::time::Duration;

use foldhash::fast::RandomState as FoldHash;
use governor::clock::{Clock, MonotonicClock, QuantaClock, QuantaUpkeepClock};
use governor::{Quota, RateLimiter};
use keylane::{Rate, Throttle};
use tokio::runtime::Builder;

use crate::support::{
    Timer, node_name, number, print_header, print_line, time_in_turns, time_on_threads,
};

const KEYS: usize = 1000;
/// No bucket refills noticeably during a run, so its burst decides whether requests pass.
const PERIOD: Duration = Duration::from_secs(1);

fn main() {
    println!("\n`Throttle`: nanoseconds for a request\n");
    let columns = [
        "keylane",
        "governor",
        "with foldhash",
        "and the std clock",
        "or a clock thread",
        "over the std clock",
        "over the best",
    ];
    print_header("Work", columns.map(String::from));

    let numbers = |first: usize| Vec::from_iter((first..first + KEYS).map(number));
    let names = (0..KEYS).map(node_name).collect();
    let (ample, spent) = (NonZeroU32::MAX, NonZeroU32::MIN);
    Requests { threads: vec![numbers(0)], burst: ample }.print("`u64`, passes");
    let requests = Requests { threads: vec![numbers(0)], burst: ample };
    requests.print_beside_governor("`u64`, passes through `acquire`", requests.awaited());
    Requests { threads: vec![numbers(0)], burst: spent }.print("`u64`, refused");
    Requests::<String> { threads: vec![names], burst: ample }.print("`String`, passes");
    Requests { threads: vec![numbers(0), numbers(KEYS)], burst: ample }
        .print("Two threads, own keys");
    Requests { threads: vec![vec![0_u64]; 2], burst: ample }.print("Two threads, one key");

    // The floor under every row of ours: only this clock follows a test that pauses time.
    let (start, nothing) =
        (tokio::time::Instant::now(), Requests { threads: vec![vec![()]], burst: ample });
    let clock = nothing.timer(move |()| start.elapsed().is_zero());
    println!("\ntokio's clock alone takes {:.0} ns", time_in_turns([&*clock].into_iter())[0]);
}

struct Requests<K> {
    /// The keys that each thread asks for, in turn.
    threads: Vec<Vec<K>>,
    burst: NonZeroU32,
}

impl<K: Hash + Eq + Clone + Send + Sync> Requests<K> {
    fn throttle(&self) -> Throttle<K> {
        Throttle::new(Rate::bucket(1, PERIOD, self.burst.get())).unwrap()
    }

    fn print(&self, name: &str) {
        let throttle = self.throttle();
        self.print_beside_governor(
            name,
            self.timer(move |key| throttle.try_acquire_ref(key).is_ok()),
        );
    }

    /// In a task, which yields whenever tokio's cooperative budget is spent.
    fn awaited(&self) -> Box<Timer<'_>> {
        let throttle = self.throttle();
        Box::new(move |requests| {
            time_on_threads(&self.threads, |keys| {
                Builder::new_current_thread().build().unwrap().block_on(async {
                    for key in keys.iter().cycle().take(requests as usize) {
                        throttle.acquire(key.clone()).await;
                    }
                });
            })
        })
    }

    fn print_beside_governor(&self, name: &str, ours: Box<Timer<'_>>) {
        // A thread stores the time once a millisecond, and a request only loads it.
        let coarse = QuantaUpkeepClock::from_interval(Duration::from_millis(1)).unwrap();
        let timers = [
            ours,
            self.governor::<RandomState>(QuantaClock::default()),
            self.governor::<FoldHash>(QuantaClock::default()),
            // The clock that tokio reads, and so the one that `Throttle` pays for.
            self.governor::<FoldHash>(MonotonicClock),
            self.governor::<FoldHash>(coarse),
        ];
        let nanos = time_in_turns(timers.iter().map(|timer| &**timer as &Timer<'_>));
        let best = nanos[1..].iter().copied().fold(f64::INFINITY, f64::min);
        let speeds = [nanos[3], best].map(|peer| format!("{:.2}×", peer / nanos[0]));
        print_line(name, nanos.iter().map(|it| format!("{it:.0}")).chain(speeds));
    }

    fn governor<S: BuildHasher + Default + Clone + Send + Sync + 'static>(
        &self,
        clock: impl Clock + Sync + 'static,
    ) -> Box<Timer<'_>> {
        let quota = Quota::with_period(PERIOD).unwrap().allow_burst(self.burst);
        let limiter = RateLimiter::dashmap_with_clock_and_hasher(quota, clock, S::default());
        self.timer(move |key| limiter.check_key(key).is_ok())
    }

    fn timer<'a>(&'a self, ask: impl Fn(&K) -> bool + Sync + 'a) -> Box<Timer<'a>> {
        Box::new(move |requests| {
            time_on_threads(&self.threads, |keys| {
                for key in keys.iter().cycle().take(requests as usize) {
                    black_box(ask(key));
                }
            })
        })
    }
}
