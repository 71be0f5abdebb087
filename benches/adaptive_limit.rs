//! What a call through an `AdaptiveLimit` costs, beside a `DashMap` of tokio's semaphores.
//!
//! Each round acquires a permit for one of 1000 backends and releases it. Nobody has to wait. The peer
//! has a fixed limit, so it reads no clock, and it never frees a backend.

mod support;

use std::hint::black_box;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use dashmap::DashMap;
use foldhash::fast::RandomState as FoldHash;
use keylane::{Adaptive, AdaptiveLimit};
use tokio::sync::Semaphore;

use crate::support::{Timer, number, print_header, print_line, time_in_turns, time_on_threads};

const BACKENDS: usize = 1000;
/// Where an adaptive limit starts.
const PERMITS: usize = 8;

fn main() {
    println!("\n`AdaptiveLimit`: nanoseconds to acquire and release, on each thread\n");
    let columns = ["keylane", "`DashMap` of `Arc<Semaphore>`", "Speed", "of leaked ones", "Speed"];
    print_header("Work", columns.map(String::from));
    for (name, threads) in [("One thread", 1), ("Two threads", 2)] {
        print_row(&format!("{name}, backends below their limit"), threads, false);
        print_row(&format!("{name}, backends that have reached it before"), threads, true);
    }

    // A backend that is being measured needs two readings for each call.
    let (start, one_thread) = (tokio::time::Instant::now(), [vec![0]]);
    let clock = timer(&one_thread, move |_| _ = black_box(start.elapsed()));
    println!("\ntokio's clock alone takes {:.0} ns", time_in_turns([&*clock].into_iter())[0]);
}

fn print_row(name: &str, threads: usize, have_been_full: bool) {
    // Every thread visits every backend, in an order of its own.
    let orders = Vec::from_iter((0..threads as u64).map(|seed| {
        let mut keys = Vec::from_iter((0..BACKENDS).map(number));
        fastrand::Rng::with_seed(seed).shuffle(&mut keys);
        keys
    }));
    let limit = AdaptiveLimit::new(Adaptive::between(1, 512)).unwrap();
    let shared = DashMap::<u64, Arc<Semaphore>, FoldHash>::default();
    let leaked = DashMap::<u64, &'static Semaphore, FoldHash>::default();
    for &key in &orders[0] {
        shared.insert(key, Arc::new(Semaphore::new(PERMITS)));
        leaked.insert(key, Box::leak(Box::new(Semaphore::new(PERMITS))));
        if have_been_full {
            drop([(); PERMITS].map(|()| limit.try_acquire(key).unwrap()));
        }
    }
    assert_eq!(limit.len(), if have_been_full { BACKENDS } else { 0 });

    // The map's guard must not be held across an await, so the peer copies its semaphore out.
    let timers = [
        timer(&orders, |key| black_box(ready(limit.acquire(key))).succeeded()),
        timer(&orders, |key| {
            let semaphore = shared.get(&key).unwrap().clone();
            drop(black_box(ready(semaphore.acquire_owned())));
        }),
        timer(&orders, |key| {
            let semaphore = *leaked.get(&key).unwrap();
            drop(black_box(ready(semaphore.acquire())));
        }),
    ];
    let nanos = time_in_turns(timers.iter().map(|timer| &**timer as &Timer<'_>));
    let peers =
        nanos[1..].iter().flat_map(|it| [format!("{it:.0}"), format!("{:.2}×", it / nanos[0])]);
    print_line(name, [format!("{:.0}", nanos[0])].into_iter().chain(peers));
}

fn timer<'a>(orders: &'a [Vec<u64>], call: impl Fn(u64) + Sync + 'a) -> Box<Timer<'a>> {
    Box::new(move |rounds| {
        time_on_threads(orders, |keys| {
            keys.iter().cycle().take(rounds as usize).for_each(|&key| call(key))
        })
    })
}

fn ready<F: Future>(future: F) -> F::Output {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => panic!("every backend has room for both threads"),
    }
}
