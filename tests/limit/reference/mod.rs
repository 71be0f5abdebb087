//! The simplest obviously right version of each limit, run beside the real one.
//!
//! The fuzzer includes this module too, so it uses nothing else of the test binary.

mod meter;
mod pool;
mod provisioning;
mod throttle;

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use arbitrary::{Arbitrary, Unstructured};

#[derive(Arbitrary, Debug)]
pub enum Script {
    Limit(provisioning::Setup, Vec<provisioning::Op>),
    Pool(Vec<pool::Op>),
    Throttle(meter::RateSpec, Vec<throttle::Op>),
}

/// Panics at the first step at which the real limit differs from the reference.
pub fn check(script: Script) {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    // A spent budget would make a future yield where the reference expects an answer.
    runtime.block_on(tokio::task::unconstrained(async {
        match script {
            Script::Limit(setup, ops) => provisioning::check(setup, ops).await,
            Script::Pool(ops) => pool::check(ops).await,
            Script::Throttle(rate, ops) => throttle::check(rate, ops).await,
        }
    }));
}

/// A number under `N`. Small ranges make operations meet.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Under<const N: u8>(u8);

impl<const N: u8> Arbitrary<'_> for Under<N> {
    fn arbitrary(bytes: &mut Unstructured<'_>) -> arbitrary::Result<Self> {
        bytes.int_in_range(0..=N - 1).map(Self)
    }
}

impl<const N: u8> Under<N> {
    fn seconds(self) -> Duration {
        Duration::from_secs(self.0.into())
    }
}

/// One of the things in a list, whatever its length.
#[derive(Arbitrary, Debug, Clone, Copy)]
pub struct Pick(u8);

impl Pick {
    fn index<T>(self, list: &[T]) -> Option<usize> {
        usize::from(self.0).checked_rem(list.len())
    }

    fn take<T>(self, list: &mut Vec<T>) -> Option<T> {
        self.index(list).map(|index| list.remove(index))
    }
}

/// When an operation happened. Steps order those that share a time.
#[derive(Debug, Clone, Copy, Default)]
struct Moment {
    step: usize,
    time: Duration,
}

impl Moment {
    fn precedes(self, later: Self, margin: Duration) -> bool {
        self.step < later.step && self.time + margin <= later.time
    }
}

/// A future that is polled by hand, with a new waker each time so that a stale one is noticed.
struct Task<T> {
    future: Pin<Box<dyn Future<Output = T>>>,
    woken: Arc<Flag>,
}

struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

impl<T> Task<T> {
    /// It counts as woken until its first poll.
    fn new(future: impl Future<Output = T> + 'static) -> Self {
        Self { future: Box::pin(future), woken: Arc::new(Flag(true.into())) }
    }

    fn poll(&mut self) -> Poll<T> {
        self.woken = Arc::new(Flag(false.into()));
        self.future.as_mut().poll(&mut Context::from_waker(&Waker::from(self.woken.clone())))
    }

    fn is_woken(&self) -> bool {
        self.woken.0.load(Relaxed)
    }
}

/// The releases that a listing may still have to respect.
#[derive(Default)]
struct Releases {
    last: std::collections::BTreeMap<u8, Moment>,
    /// Those of keys that held or awaited something, in order.
    of_members: Vec<(u8, Moment)>,
    /// That of the last listing that finished.
    grace: Option<Duration>,
}

impl Releases {
    fn note(&mut self, key: u8, now: Moment, was_member: bool) {
        self.last.insert(key, now);
        self.of_members.extend(was_member.then_some((key, now)));
    }

    /// Keeps only those that bind this listing.
    fn finish(&mut self, began: Moment, grace: Duration) {
        self.last.retain(|_, at| !at.precedes(began, grace.min(self.grace.unwrap_or_default())));
        if self.grace.replace(grace).is_none() {
            let early = self.of_members.iter().rev().take(256);
            for &(key, at) in early.filter(|(_, at)| !at.precedes(began, grace)) {
                self.last.entry(key).or_insert(at);
            }
        }
    }

    fn contains(&self, key: u8) -> bool {
        self.last.contains_key(&key)
    }
}
