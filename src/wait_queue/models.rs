//! Loom models of runs in a wait queue, at a throttle and at an adaptive limit. A lost wake-up
//! shows as a deadlock.
//!
//! The queue is a stand-in, so that a model can stall or suspend a run at any moment.

use std::future::poll_fn;
use std::num::NonZeroU32;
use std::pin::{Pin, pin};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use loom::future::block_on;
use loom::sync::atomic::AtomicBool;

use crate::collections::wait_list::Wakeups;
use crate::context::{Cohort, Origin, Queue, RunContext, RunLink, Status, WorkerState};
use crate::pace::rank::Standing;
use crate::sync::signal::{Listener, Signal};
use crate::sync::{beside, bounded_model, poll_once};
use crate::time::manual::advance;
use crate::{Adaptive, AdaptiveLimit, Priority, Rate, Throttle};

const PERIOD: Duration = Duration::from_millis(1);

/// One run, and its queue's pause.
struct Run {
    link: RunLink,
    is_paused: AtomicBool,
    resumed: Arc<Signal>,
}

impl Queue for Run {
    fn dependent(self: Arc<Self>, _: &RunLink) -> Option<Arc<crate::context::Dependent>> {
        None
    }

    fn link(self: Arc<Self>, _: NonZeroU32) -> RunLink {
        self.link.clone()
    }

    fn wake(&self, _: &RunLink) {}

    fn holds_calls_back(&self) -> bool {
        self.is_paused.load(SeqCst)
    }

    fn allow_call(&self, _: &RunLink) -> Result<(), Listener> {
        let resumed = self.resumed.next_firing();
        if self.holds_calls_back() { Err(resumed) } else { Ok(()) }
    }
}

impl Run {
    fn new(queue: u64, priority: Priority) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| {
            let origin = Origin {
                is_retry: false,
                began: Default::default(),
                usage: None,
                queue: Some(this.clone()),
                run: NonZeroU32::MIN,
                cohort: Cohort { queue, group: 0 },
                standing: Standing { priority, ..Standing::default() },
                is_woken_by_wait: false,
            };
            let link = RunLink::new(origin, Weak::new());
            Self { link, is_paused: AtomicBool::new(false), resumed: Arc::default() }
        })
    }

    fn poll<F: Future>(
        self: &Arc<Self>,
        future: Pin<&mut F>,
        cx: &mut Context<'_>,
    ) -> Poll<F::Output> {
        RunContext::of_run(self.clone(), NonZeroU32::MIN).enter(|| future.poll(cx))
    }

    fn join_queue<F: Future>(self: &Arc<Self>, future: Pin<&mut F>) {
        assert!(self.poll(future, &mut Context::from_waker(Waker::noop())).is_pending());
    }

    fn block_on<F: Future>(self: &Arc<Self>, future: F) -> F::Output {
        let mut future = pin!(future);
        block_on(poll_fn(|cx| self.poll(future.as_mut(), cx)))
    }

    fn stall(&self) {
        self.link.set_worker(WorkerState::Suspended, &mut Default::default());
        self.link.set_status(Status::Stalled, &mut Wakeups::default());
    }
}

#[derive(Default)]
struct IsWoken(AtomicBool);

impl Wake for IsWoken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

/// One token in each period, of which the first is spent.
fn spent_throttle() -> Throttle<u32> {
    let throttle = Throttle::new(Rate::window(1, PERIOD)).unwrap();
    throttle.try_acquire(0).unwrap();
    throttle
}

#[test]
fn a_run_that_stalls_as_another_joins_behind_it_passes_its_token_on() {
    // The second is of the same queue, or of another.
    for queue in [1, 2] {
        bounded_model(3, move || {
            let (throttle, first) = (spent_throttle(), Run::new(1, Priority::Normal));
            let mut stalled = pin!(throttle.acquire(0));
            first.join_queue(stalled.as_mut());
            advance(PERIOD);
            let stall = beside(&first, |first| first.stall());
            Run::new(queue, Priority::Normal).block_on(throttle.acquire(0));
            stall.join().unwrap();
            assert_eq!((throttle.explain(&0).waiting, throttle.explain(&0).remaining), (1, 0));
            throttle.check_invariants();
        });
    }
}

#[test]
fn a_run_that_stalls_as_it_becomes_first_passes_the_room_on() {
    bounded_model(2, || {
        let limit = AdaptiveLimit::new(Adaptive::between(1, 1)).unwrap();
        let (permit, run) = (limit.try_acquire(0).unwrap(), Run::new(1, Priority::Normal));
        let (mut cancelled, mut stalled) = (Box::pin(limit.acquire(0)), pin!(limit.acquire(0)));
        Run::new(2, Priority::Normal).join_queue(cancelled.as_mut());
        run.join_queue(stalled.as_mut());
        let mut last = pin!(limit.acquire(0));
        assert!(poll_once(last.as_mut()).is_pending());
        permit.succeeded();
        let is_woken = Arc::new(IsWoken::default());
        assert!(
            last.as_mut().poll(&mut Context::from_waker(&is_woken.clone().into())).is_pending()
        );

        let stall = beside(&run, |run| run.stall());
        drop(cancelled);
        stall.join().unwrap();
        assert!(is_woken.0.load(SeqCst));
        block_on(last).succeeded();
        assert_eq!(limit.explain(&0).waiting, 1);
    });
}

#[test]
fn a_run_that_is_held_by_a_pause_passes_its_token_on() {
    bounded_model(2, || {
        let (throttle, paused) = (spent_throttle(), Run::new(1, Priority::High));
        let mut held = pin!(throttle.acquire(0));
        paused.join_queue(held.as_mut());
        paused.is_paused.store(true, SeqCst);
        advance(PERIOD);
        let outside = beside(&throttle, |throttle| block_on(throttle.acquire(0)));
        paused.join_queue(held.as_mut());
        outside.join().unwrap();
    });
}

#[test]
fn a_held_run_that_lends_its_worker_as_the_next_is_polled_lets_that_one_pass() {
    bounded_model(3, || {
        let (throttle, held) = (spent_throttle(), Run::new(1, Priority::Normal));
        advance(PERIOD);
        held.is_paused.store(true, SeqCst);
        let mut first = pin!(throttle.acquire(0));
        held.join_queue(first.as_mut());
        let (second, mut behind) = (Run::new(1, Priority::Normal), pin!(throttle.acquire(0)));
        // It is in a pause too when it joins, or it would pass as a newcomer.
        second.is_paused.store(true, SeqCst);
        second.join_queue(behind.as_mut());
        second.is_paused.store(false, SeqCst);
        let lend = beside(&held, |held| held.stall());
        second.block_on(behind);
        lend.join().unwrap();
        throttle.check_invariants();
    });
}

#[test]
fn a_resume_reaches_a_run_that_is_just_being_held() {
    bounded_model(3, || {
        let (throttle, run) = (spent_throttle(), Run::new(1, Priority::Normal));
        advance(PERIOD);
        run.is_paused.store(true, SeqCst);
        let resume = beside(&run, |run| {
            run.is_paused.store(false, SeqCst);
            run.resumed.fire(&mut Wakeups::default());
        });
        run.block_on(throttle.acquire(0));
        assert!(!run.holds_calls_back() && throttle.try_acquire(0).is_err());
        resume.join().unwrap();
    });
}

#[test]
fn a_waiter_that_is_overtaken_by_one_that_cancels_gets_its_turn_back() {
    bounded_model(2, || {
        let throttle = spent_throttle();
        let low =
            beside(&throttle, |throttle| Run::new(1, Priority::Low).block_on(throttle.acquire(0)));
        let mut high = Box::pin(throttle.acquire(0));
        Run::new(2, Priority::High).join_queue(high.as_mut());
        advance(PERIOD);
        drop(high);
        low.join().unwrap();
    });
}
