//! One run: the ways in which users write a wait or a call, and the rules that hold for each.
//!
//! Whatever a handler awaits is entered in the books, so they know whether it has to keep its worker or
//! to lend it, without asking the queue.

use std::future::{pending, poll_fn, ready};
use std::mem::replace;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::Poll;

use futures::future::{BoxFuture, join_all};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use keylane::{Item, interruption, step_aside, superseded};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::books::{self, Pending, Resource};
use super::object::{FanOut, Object, Role, Shape};
use super::setup::{RATE, Shutdown, TICK, TIMEOUT};
use super::world::{NEVER_FREE, World};

/// How many ticks a timer beside a wait takes.
pub const SHORT_TIMER: u32 = 2;
/// A run that is polled this often while the clock stands still is spinning.
const POLLS_OF_A_SPIN: u32 = 10_000;

pub struct Run {
    pub world: Arc<World>,
    pub key: usize,
    pub object: Object,
    /// For a key from `get`. It is taken out while it steps aside.
    pub item: Mutex<Option<Item<usize>>>,
}

/// Counts something as pending until it is dropped.
#[must_use]
pub struct Entry<'a>(&'a Run, Pending);

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        let (Run { key, object, .. }, mut books) = (self.0, self.0.world.books());
        *books.run(*key).count(self.1) -= 1;
        if !books.run(*key).has(Pending::Call) {
            books.queues[object.queue].at_work.retain(|other| other != key);
        }
    }
}

/// Stands for a cancellation token that nobody cancels.
pub async fn token() {
    Notify::new().notified().await;
}

/// Runs the branches of a fan-out side by side, and says whether all of them returned true.
pub async fn fan_out<F>(fan_out: FanOut, branch: impl Fn() -> F) -> bool
where
    F: Future<Output = bool>,
{
    let branches = || (0..3).map(|_| branch());
    let results = match fan_out {
        FanOut::None => vec![branch().await],
        FanOut::Join => <[bool; 2]>::from(tokio::join!(branch(), branch())).into(),
        FanOut::JoinAll => join_all(branches()).await,
        FanOut::Unordered => FuturesUnordered::from_iter(branches()).collect().await,
    };
    !results.contains(&false)
}

impl Run {
    /// To be called at the hand-out, from which the queue's rate counts.
    pub fn new(world: Arc<World>, key: usize, item: Option<Item<usize>>) -> Self {
        let (mut object, mut books) = (world.objects[key], world.books());
        books.keys[key].runs += 1;
        let queue = &mut books.queues[object.queue];
        queue.hand_outs.add(1, RATE.1);
        let keeps_rate = queue.hand_outs.count(RATE.1) <= RATE.0;
        books.ensure(keeps_rate || !world.settings_of(key).is_paced(), || {
            "the rate was passed".into()
        });
        if books.keys[key].has_timed_out {
            // Waits that keep the worker count towards the timeout, so they might never get through.
            (object.shape, object.fan_out) = (Shape::Aside, FanOut::None);
            object.inner_fan_out = FanOut::None;
        }
        drop(books);
        Self { world, key, object, item: Mutex::new(item) }
    }

    /// Polls the handler, and judges how it ends.
    pub async fn watch<T>(&self, handler: impl Future<Output = T>) -> T {
        /// Is dropped after the handler, which takes its entries out of the books.
        struct Alive<'a>(&'a Run);

        impl Drop for Alive<'_> {
            fn drop(&mut self) {
                let Run { world, key, object, .. } = self.0;
                let mut books = world.books();
                books.runs.remove(key);
                let is_gone = matches!(object.role, Role::RemovedAt(_)) && books.keys[*key].is_done;
                drop(books);
                if is_gone {
                    // It may have been admitted after its removal.
                    drop(world.finish(*key));
                }
            }
        }

        /// Is dropped before the handler, and so sees what that was waiting for.
        struct End<'a> {
            run: &'a Run,
            is_cancelled: bool,
        }

        impl Drop for End<'_> {
            fn drop(&mut self) {
                self.run.judge_end(self.is_cancelled);
            }
        }

        let (world, key) = (&*self.world, self.key);
        let earlier = world.books().runs.insert(key, books::Run::new(self.object.queue));
        world.books().ensure(earlier.is_none(), || format!("key {key} ran twice at once"));
        let _alive = Alive(self);
        let _group = world.group_of(key).map(|(group, limit)| world.enter(group, limit));
        let mut handler = pin!(handler);
        let mut end = End { run: self, is_cancelled: false };
        let (mut instant, mut polls) = (Instant::now(), 0);
        poll_fn(|cx| {
            polls = if replace(&mut instant, Instant::now()) == instant { polls + 1 } else { 0 };
            if polls > POLLS_OF_A_SPIN {
                // The paused clock moves only once this stops.
                world.books().ensure(false, || format!("key {key} spins"));
                return Poll::Pending;
            }
            world.books().keys[key].polls += 1;
            world.books().count_time(key, self.object.tenant);
            end.is_cancelled = false;
            let polled = handler.as_mut().poll(cx);
            end.is_cancelled = polled.is_pending();
            world.books().run(key).end_poll();
            polled
        })
        .await
    }

    fn judge_end(&self, is_cancelled: bool) {
        let (key, mut books) = (self.key, self.world.books());
        let shutdown = books.queues[self.object.queue].shutdown;
        books.count_time(key, self.object.tenant);
        let (run, times_out) = (books.run(key), self.world.settings_of(key).times_out());
        let (least, most) = run.time_at_work;
        let has_timed_out = is_cancelled && times_out && most >= TIMEOUT * TICK;
        let awaits = |resource| run.has(Pending::For(resource)) && !run.has(Pending::Call);
        let awaits_a_run = awaits(Resource::Slots) || awaits(Resource::Dependency);
        let may_be_cut = match shutdown {
            None => false,
            Some(Shutdown::Drain) => awaits_a_run,
            Some(Shutdown::Close) => awaits_a_run || !run.has_worked,
            Some(Shutdown::Abort) => true,
        };
        let run = format!("key {key}, {run:?}");
        books.ensure(!is_cancelled || has_timed_out || may_be_cut, || {
            format!("a run was cut, at the shutdown {shutdown:?}: {run}")
        });
        books.ensure(!times_out || least <= TIMEOUT * TICK, || format!("no timeout: {run}"));
        if has_timed_out {
            books.keys[key].has_timed_out = true;
            books.keys[key].runs_lost += 1;
            books.queues[self.object.queue].has_seen_overload = true;
        }
    }

    pub fn begin(&self, pending: Pending) -> Entry<'_> {
        let mut books = self.world.books();
        *books.run(self.key).count(pending) += 1;
        books.keys[self.key].awaits += u32::from(pending != Pending::Aside);
        let is_step = matches!(pending, Pending::Call | Pending::For(_));
        books.steps += u64::from(is_step && !self.object.role.is_endless());
        Entry(self, pending)
    }

    pub async fn during<T>(&self, pending: Pending, future: impl Future<Output = T>) -> T {
        let _entry = self.begin(pending);
        future.await
    }

    /// Counts the run as at work for as long as `call` takes.
    pub async fn call(&self, call: impl Future<Output = ()>) {
        let _call = self.begin(Pending::Call);
        self.check_concurrency();
        call.await;
    }

    fn check_concurrency(&self) {
        let (key, queue, mut books) = (self.key, self.object.queue, self.world.books());
        books.run(key).has_worked = true;
        if !books.queues[queue].at_work.contains(&key) {
            books.queues[queue].at_work.push(key);
        }
        // The last of them to get a worker got it while all the others waited on keylane.
        let (at_work, cap) = (books.queues[queue].at_work.clone(), self.world.concurrency[queue]);
        let blocked = at_work.iter().filter(|key| books.runs[key].has_blocked).count();
        books.ensure(at_work.len() <= cap + usize::from(blocked >= cap), || {
            format!("keys {at_work:?} are at work at a concurrency of {cap}; {blocked} had blocked")
        });
    }

    /// `step_aside`, as a handler or an item's holder writes it.
    pub async fn aside<T>(&self, future: impl Future<Output = T>) -> T {
        /// Puts the item back, also if the wait is dropped.
        struct Borrowed<'a>(&'a Run, Option<Item<usize>>);

        impl Drop for Borrowed<'_> {
            fn drop(&mut self) {
                *self.0.item.lock().unwrap() = self.1.take();
            }
        }

        let _aside = self.begin(Pending::Aside);
        let mut borrowed = Borrowed(self, self.item.lock().unwrap().take());
        match &mut borrowed.1 {
            Some(item) => item.step_aside(future).await,
            None => step_aside(future).await,
        }
    }

    /// Stands aside for a lock that is never free, until a new intent comes.
    pub async fn wait_until_superseded(&self) {
        let of_item = self.item.lock().unwrap().as_ref().map(Item::superseded);
        match of_item {
            Some(superseded) => self.aside(superseded).await,
            None => beside(superseded(), self.aside(self.world.locks.lock(NEVER_FREE))).await,
        }
    }

    pub fn depend_on(&self, needed: usize) {
        match &*self.item.lock().unwrap() {
            Some(item) => item.depend_on(&self.world.done, needed),
            None => self.world.done.depend_on(needed),
        }
    }

    /// Waits in the object's shape. A shape with a timeout gives up once, and then asks again without.
    pub async fn wait<'a, T>(&'a self, wait: impl Fn() -> BoxFuture<'a, T>) -> T {
        let timer = SHORT_TIMER * TICK;
        let first_try = match self.object.shape {
            Shape::Aside => None,
            Shape::Plain => Some(self.during(Pending::PlainWait, wait()).await),
            Shape::TimeoutInside => self.aside(timeout(timer, wait())).await.ok(),
            Shape::TimeoutOutside => {
                self.during(Pending::Unknown, timeout(timer, self.aside(wait()))).await.ok()
            }
            Shape::SelectInside => Some(self.aside(beside(wait(), token())).await),
            Shape::BesideToken => {
                Some(self.during(Pending::Unknown, beside(self.aside(wait()), token())).await)
            }
            Shape::BesideInterruption => {
                Some(beside(self.aside(wait()), interruption(token())).await)
            }
            Shape::BesideClosed => {
                Some(beside(self.aside(wait()), self.world.queue_of(self.key).closed()).await)
            }
            Shape::BesideHeartbeat => {
                let heartbeat = async {
                    loop {
                        self.during(Pending::Unknown, sleep(timer)).await;
                    }
                };
                Some(beside(self.aside(wait()), heartbeat).await)
            }
        };
        match first_try {
            Some(output) => output,
            None => self.aside(wait()).await,
        }
    }

    /// As `wait`, for several of the same at once.
    pub async fn wait_for_several<'a>(&'a self, wait: impl Fn() -> BoxFuture<'a, ()> + Sync) {
        let (inner, wait) = (self.object.inner_fan_out, &wait);
        let is_unknown = inner == FanOut::Unordered && self.object.shape == Shape::Plain;
        let _set = is_unknown.then(|| self.begin(Pending::Unknown));
        self.wait(|| fan_out(inner, move || wait().map(|()| true)).boxed()).await;
    }

    /// Awaits `work` while a `step_aside` that has been polled, and never ends, is still alive.
    pub async fn after_lost_select<T>(&self, work: impl Future<Output = T>) -> T {
        let mut lost = pin!(self.aside(self.world.locks.lock(NEVER_FREE)));
        tokio::select! {
            biased;
            _ = &mut lost => unreachable!("the lock is never free"),
            () = ready(()) => work.await,
        }
    }
}

/// Awaits `future` in a `select!` with `other`, and goes on waiting if that ends.
pub async fn beside<T, U>(future: impl Future<Output = T>, other: impl Future<Output = U>) -> T {
    tokio::select! {
        biased;
        output = future => output,
        () = other.then(|_| pending()) => unreachable!(),
    }
}
