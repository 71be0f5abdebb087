//! Waiting within a run, without its worker.

use std::cell::Cell;
use std::future::poll_fn;
use std::panic::Location;
use std::pin::{Pin, pin};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker, ready};

use pin_project_lite::pin_project;

use super::bell::{Bell, Relay};
use super::shared::Shared;
use super::store::RunId;
use crate::collections::wait_list::WaiterId;
use crate::coop::Yield;
use crate::explain::blocker::{self, Blocker};

/// Awaits `future` in a handler of [`WorkQueue::run`](crate::WorkQueue::run), and lends the run's
/// worker to other keys while it is pending.
///
/// Use it for every wait within a run: a lock, a throttle, a permit, a batch. Otherwise the waiters
/// fill the workers, and keys that could run do not. For a wait between runs there is
/// [`Action::wait_for`](crate::Action::wait_for).
///
/// - The key still counts as running, and keeps its room in its group. A future that is ready at
///   once gives nothing up.
/// - The handler is polled only while it has a worker. Once `future` wakes it, it gets the next free
///   one, ahead of new keys, even while the queue is paused. So the concurrency holds, and a throttle
///   is charged at the moment of the call that it allows. If something else wakes it, such as another
///   branch of a `select!`, it is ahead of new keys only from when tokio polls its task. The same
///   goes for a run whose `future` keeps waking itself, so that it cannot shut other keys out.
/// - Time aside counts neither towards the [`timeout`](crate::WorkQueueBuilder::timeout), nor as
///   work in the metrics.
/// - [`close`](crate::WorkQueue::close) and [`abort`](crate::WorkQueue::abort) cancel a run that
///   stands aside, and keep its key in [`unfinished`](crate::WorkQueue::unfinished).
///   [`drain`](crate::WorkQueue::drain) waits for it.
/// - [`explain`](crate::WorkQueue::explain) gives the line of this call, and says which of this
///   crate's primitives `future` waits for.
///
/// Anywhere else, a task that the handler spawns too, it only awaits `future`. For an item from
/// `get` there is [`Item::step_aside`](crate::Item::step_aside).
///
/// # What it costs
///
/// - Each waiting key is a live task, and any number of them can be started.
/// - The queue's order ends where a run starts. Behind a throttle or a lock that most keys share, all
///   that are due start at once and then go first come, first served, whatever their priority or
///   tenant, and a pause does not stop them. To keep the order, use the queue's own
///   [`rate`](crate::WorkQueueBuilder::rate), or bound those that start with
///   [`group_by`](crate::WorkQueueBuilder::group_by).
/// - An [`adaptive`](crate::WorkQueueBuilder::adaptive) queue cannot hold back a run that stands aside,
///   nor a call that is made there. See [where it does badly](crate::Adaptive#where-it-does-badly).
/// - What the handler read before the wait may be stale after it.
/// - The whole run is aside while any such future is pending. A call in another branch of a `join!`
///   goes on meanwhile, outside the concurrency.
/// - Every handler that waits for the same thing has to step aside. One that does not keeps a worker
///   that the one ahead of it in line may need.
///
/// # Examples
///
/// ```
/// use std::sync::Arc;
/// use std::time::Duration;
/// use keylane::{Action, KeyedMutex, WorkQueue, step_aside};
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() {
/// let mut queue = WorkQueue::builder().concurrency(2).build().unwrap();
/// queue.extend([("vm-1", 0), ("vm-1", 1), ("vm-1", 2), ("vm-2", 0)]);
/// let (vms, start) = (Arc::new(KeyedMutex::new()), tokio::time::Instant::now());
///
/// let attach = |(vm, _disk)| {
///     let vms = vms.clone();
///     async move {
///         let _vm = step_aside(vms.lock(vm)).await;
///         // The disks that wait for vm-1 do not keep vm-2 waiting.
///         assert!(vm == "vm-1" || start.elapsed().is_zero());
///         tokio::time::sleep(Duration::from_secs(10)).await;
///         Action::done()
///     }
/// };
/// tokio::join!(queue.drain(), queue.run(attach));
/// assert!(queue.is_empty());
/// # }
/// ```
#[track_caller]
pub fn step_aside<F: IntoFuture>(future: F) -> impl Future<Output = F::Output> {
    StepAside { future: future.into_future(), at: Location::caller(), mark: None, relay: None }
}

/// Where a run stands aside, and for what.
#[derive(Clone)]
pub(super) struct Purpose {
    pub(super) at: &'static Location<'static>,
    pub(super) blocker: Option<Blocker>,
}

pin_project! {
    struct StepAside<F> {
        #[pin]
        future: F,
        at: &'static Location<'static>,
        mark: Option<Arc<Purpose>>,
        relay: Option<Arc<Relay>>,
    }
}

impl<F: Future> Future for StepAside<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        let relay = Marks::bell_of_this_handler().map(|bell| bell.relay(cx.waker(), this.relay));
        let cx = &mut Context::from_waker(relay.as_ref().unwrap_or(cx.waker()));
        let (polled, blocker) = blocker::listen(|| this.future.poll(cx));
        *this.mark = None;
        if polled.is_pending() {
            *this.mark = Marks::add_to_this_handler(Purpose { at: this.at, blocker });
        }
        polled
    }
}

#[cfg(not(test))]
thread_local!(static POLLED: Cell<Option<Marks>> = const { Cell::new(None) });
#[cfg(test)]
loom::thread_local!(static POLLED: Cell<Option<Marks>> = Cell::new(None));

/// A handler's pending [`step_aside`]s, each of which owns its mark. A flag set in each poll would
/// not do, since a `FuturesUnordered` polls only the futures that were woken.
#[derive(Default)]
pub(super) struct Marks(Option<Box<Pending>>);

/// Boxed, since it is moved twice at every poll of every handler.
#[derive(Default)]
struct Pending {
    marks: Vec<Weak<Purpose>>,
    bell: Arc<Bell>,
}

impl Marks {
    fn with_this_handler<R>(edit: impl FnOnce(&mut Pending) -> R) -> Option<R> {
        let edit = |polled: &Cell<Option<Marks>>| {
            let mut marks = polled.take()?;
            let result = edit(marks.0.get_or_insert_default());
            polled.set(Some(marks));
            Some(result)
        };
        POLLED.try_with(edit).ok()?
    }

    fn bell_of_this_handler() -> Option<Arc<Bell>> {
        Self::with_this_handler(|pending| pending.bell.clone())
    }

    fn add_to_this_handler(purpose: Purpose) -> Option<Arc<Purpose>> {
        Self::with_this_handler(|Pending { marks, .. }| {
            if marks.len() == marks.capacity() {
                marks.retain(|mark| mark.strong_count() > 0);
                // As much room again, so that the next pass is paid for.
                marks.reserve_exact(marks.len() + 1);
            }
            let mark = Arc::new(purpose);
            marks.push(Arc::downgrade(&mark));
            mark
        })
    }

    /// The purpose of the pending one which was polled last, and the bell that they all ring.
    pub(super) fn latest(&mut self) -> Option<(Purpose, Arc<Bell>)> {
        let Pending { marks, bell } = &mut **self.0.as_mut()?;
        loop {
            match marks.last()?.upgrade() {
                Some(purpose) => return Some((Purpose::clone(&purpose), bell.clone())),
                None => marks.pop(),
            };
        }
    }

    #[inline]
    pub(super) fn collect<R>(&mut self, poll: impl FnOnce() -> R) -> R {
        struct Restore<'a>(&'a mut Marks, Option<Marks>);

        impl Drop for Restore<'_> {
            #[inline]
            fn drop(&mut self) {
                *self.0 = POLLED.with(|polled| polled.replace(self.1.take())).unwrap_or_default();
            }
        }

        let outer = POLLED.with(|polled| polled.replace(Some(std::mem::take(self))));
        let _restore = Restore(self, outer);
        poll()
    }
}

/// A run's time without its worker.
pub(super) struct Absence<K> {
    shared: Arc<Shared<K>>,
    run: RunId,
    /// Armed until the run is next polled.
    bell: Option<Arc<Bell>>,
    /// Among the runs that wait for a worker.
    place: Option<WaiterId>,
    /// Whether the run goes on if this is dropped early, and so has to count again at once.
    outlived_by_run: bool,
}

impl<K> Absence<K> {
    pub(super) fn begin(
        shared: &Arc<Shared<K>>,
        run: RunId,
        (purpose, bell): (Purpose, Arc<Bell>),
        task: &Waker,
        outlived_by_run: bool,
    ) -> Self {
        let task = task.clone();
        let (absence, woken) = shared.step(|inner, now| {
            let woken = bell.arm(inner.state.step_aside(run, purpose, now), task);
            let (shared, bell) = (shared.clone(), Some(bell));
            (Self { shared, run, bell, place: None, outlived_by_run }, woken)
        });
        woken.into_iter().for_each(Waker::wake);
        absence
    }

    /// Ready once the run has a worker again.
    pub(super) fn poll_end(&mut self, cx: &Context<'_>) -> Poll<()> {
        let mut waker = Some(cx.waker().clone());
        let has_claim = self.disarm();
        let _stale_waker = self.shared.step(|inner, now| {
            if has_claim {
                inner.state.take_claim_back();
            }
            // A worker is free only if no other run waits for one.
            if !inner.state.is_aside(self.run) || inner.state.has_free_worker() {
                inner.state.return_to_work(self.run, now);
                self.outlived_by_run = false;
                return inner.returning.remove(self.place.take()?).map(|(_, waker)| waker);
            }
            let waker = waker.take()?;
            inner.is_attended = true;
            inner.state.await_worker(self.run);
            match self.place.and_then(|place| inner.returning.get_mut(place)) {
                Some((_, stored)) => return Some(std::mem::replace(stored, waker)),
                None => self.place = Some(inner.returning.push_back((self.run, waker))),
            }
            None
        });
        if self.place.is_some() { Poll::Pending } else { Poll::Ready(()) }
    }

    /// Says whether the run has claimed a worker.
    fn disarm(&mut self) -> bool {
        self.bell.take().is_some_and(|bell| bell.disarm())
    }
}

impl<K> Drop for Absence<K> {
    fn drop(&mut self) {
        let has_claim = self.disarm();
        if has_claim || self.place.is_some() || self.outlived_by_run {
            self.shared.step(|inner, now| {
                if has_claim {
                    inner.state.take_claim_back();
                }
                if self.outlived_by_run {
                    inner.state.return_to_work(self.run, now);
                }
                inner.returning.remove(self.place?)
            });
        }
    }
}

/// [`step_aside`] for an item, whose holder the queue does not poll.
pub(super) async fn step_item_aside<K, F: Future>(
    shared: &Arc<Shared<K>>,
    run: RunId,
    at: &'static Location<'static>,
    future: F,
) -> F::Output {
    let (mut future, mut absence) = (pin!(future), None::<Absence<K>>);
    let (mut budget, bell, mut last_relay) = (Yield::default(), Arc::<Bell>::default(), None);
    poll_fn(|cx| {
        if let Some(absence) = &mut absence {
            ready!(absence.poll_end(cx));
        }
        let relay = bell.relay(cx.waker(), &mut last_relay);
        let (polled, blocker) =
            blocker::listen(|| future.as_mut().poll(&mut Context::from_waker(&relay)));
        // With tokio's budget spent, the future may be ready, and only have yielded. The next poll tells.
        let waits = polled.is_pending() && !(budget.is_due() && budget.spend(cx).is_pending());
        let wait = (Purpose { at, blocker }, bell.clone());
        absence = waits.then(|| Absence::begin(shared, run, wait, cx.waker(), true));
        polled
    })
    .await
}
