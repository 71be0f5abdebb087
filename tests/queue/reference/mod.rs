//! Runs a real queue beside the reference model, and compares them after every operation.

mod accounts;
mod dependencies;
mod model;
mod ops;
mod order;
#[cfg(feature = "metrics")]
mod recorder;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::task::{Context, Poll, Wake};

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use keylane::{
    Action, AddOptions, Backoff, Item, Jitter, KeyState, KeyedNotify, Outcome, Rate, Refused,
    WorkQueue,
};
use tokio::sync::oneshot;

use self::accounts::Accounts;
use self::model::{BACKOFF, DEBOUNCE, MAX_ADVANCES, MAX_KEYS, Model, WINDOW};
use self::ops::{Add, Delay, End, Failures, KEYS, Key, Level, Subject, duration};
pub use self::ops::{Op, Setup};

pub fn check(setup: Setup, ops: Vec<Op>) {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.unwrap().block_on(tokio::task::unconstrained(async {
        let mut pair = Pair::new(setup);
        for op in ops.into_iter().chain([Op::Settle]) {
            pair.apply(op).await;
            if pair.model.may_have_lent_a_turn {
                return pair.queue.check_invariants();
            }
            pair.compare();
        }
    }));
}

struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

struct Task<T> {
    future: LocalBoxFuture<'static, T>,
    woken: Arc<Woken>,
}

impl<T> Task<T> {
    fn new(future: impl Future<Output = T> + 'static) -> Self {
        Self { future: future.boxed_local(), woken: Arc::new(Woken(true.into())) }
    }

    fn is_woken(&self) -> bool {
        self.woken.0.load(Ordering::Relaxed)
    }

    /// With a new waker each time, so that waking an old one does not count.
    fn poll(&mut self) -> Poll<T> {
        self.woken = Arc::new(Woken(false.into()));
        self.future.poll_unpin(&mut Context::from_waker(&self.woken.clone().into()))
    }
}

/// An item that stands aside until `end` is used.
struct Aside {
    key: Key,
    end: Option<oneshot::Sender<()>>,
    task: Task<Item<Key>>,
}

struct Pair {
    model: Model,
    accounts: Accounts,
    queue: WorkQueue<Key>,
    changes: KeyedNotify<Subject>,
    /// What the queue's group closure sees.
    group: Arc<AtomicU8>,
    #[cfg(feature = "metrics")]
    depth: Option<recorder::Depth>,
    items: Vec<Item<Key>>,
    asides: Vec<Aside>,
    getters: Vec<Task<Option<Item<Key>>>>,
    idlers: Vec<Task<()>>,
    /// What ends each key's latest future, and what that future or its output keeps alive.
    futures: BTreeMap<Key, (Option<oneshot::Sender<()>>, Arc<()>)>,
}

fn pick<T>(from: &mut Vec<T>, choice: u8) -> Option<T> {
    usize::from(choice).checked_rem(from.len()).map(|position| from.remove(position))
}

fn judged(action: Action, failures: Failures) -> Action {
    match failures {
        Failures::AsUsual => action,
        Failures::Keep => action.keep_failures(),
        Failures::Count => action.count_failure(),
    }
}

impl Pair {
    fn new(setup: Setup) -> Self {
        let group = Arc::new(AtomicU8::new(0));
        let mut builder = WorkQueue::builder()
            .concurrency(setup.concurrency())
            .jitter(Jitter::none())
            .backoff(Backoff::exponential(duration(BACKOFF.0), duration(BACKOFF.1)))
            .max_advances(MAX_ADVANCES);
        if setup.group_limit() > 0 {
            let group = group.clone();
            let group_of = move |_: &Key| setup.group(group.load(Ordering::Relaxed));
            builder = builder.group_by(group_of, setup.group_limit());
        }
        if setup.fair {
            let weight_of = move |tenant: &Option<u8>| setup.weight(tenant.unwrap());
            builder = builder.fair_by_weighted(move |&key| setup.tenant(key), weight_of);
        }
        if setup.debounced {
            builder = builder.debounce(duration(DEBOUNCE.0), duration(DEBOUNCE.1));
        }
        if setup.paced {
            builder = builder.rate(Rate::window(WINDOW.0 as u32, duration(WINDOW.1)));
        }
        if setup.bounded {
            builder = builder.max_keys(MAX_KEYS);
        }
        if setup.named {
            builder = builder.name("reference").keep_times();
        }
        #[cfg(feature = "metrics")]
        let depth = recorder::Depth::default();
        #[cfg(feature = "metrics")]
        let queue = metrics::with_local_recorder(&depth, || builder.build().unwrap());
        #[cfg(not(feature = "metrics"))]
        let queue = builder.build().unwrap();
        Self {
            #[cfg(feature = "metrics")]
            depth: setup.named.then_some(depth),
            model: Model::new(setup),
            accounts: Accounts::default(),
            queue,
            changes: KeyedNotify::new(),
            group,
            items: Vec::new(),
            asides: Vec::new(),
            getters: Vec::new(),
            idlers: Vec::new(),
            futures: BTreeMap::new(),
        }
    }

    async fn apply(&mut self, op: Op) {
        let queue = self.queue.clone();
        match op {
            Op::Add(key, add) => self.add(key, add),
            Op::AddTwo(adds) => adds.into_iter().for_each(|(key, add)| self.add(key, add)),
            Op::TryAdd(key, group) => self.try_add(key, group),
            Op::Reschedule(key, delay, group) => {
                self.group.store(group, Ordering::Relaxed);
                queue.reschedule(key, duration(delay.get()));
                self.model.reschedule(key, delay.get(), group);
            }
            Op::AddAndWait(key, group) => {
                self.group.store(group, Ordering::Relaxed);
                self.accounts.await_run(key, queue.add_and_wait(key));
                self.model.add(key, Add::plain(group), true);
            }
            Op::Remove(key) => {
                assert_eq!(queue.remove(&key), self.model.remove(key));
                self.accounts.remove(key);
            }
            Op::TryGet => self.accept(queue.try_get()),
            Op::NewGetter => self.poll_getter(Task::new(async move { queue.get().await })),
            Op::PollGetter(choice) => {
                pick(&mut self.getters, choice).into_iter().for_each(|task| self.poll_getter(task));
            }
            Op::DropGetter(choice) => drop(pick(&mut self.getters, choice)),
            Op::Settle => self.settle(),
            Op::Finish(choice, end, priority) => self.finish(choice, end, priority),
            Op::Churn(end, priority) => {
                for _ in 0..12 {
                    self.accept(queue.try_get());
                    self.resume_runs();
                    self.finish(0, end, priority);
                    if self.model.may_have_lent_a_turn {
                        return;
                    }
                    self.compare();
                }
            }
            Op::DropItem(choice) => {
                if let Some(item) = pick(&mut self.items, choice) {
                    self.model.finish(*item.key(), End::Retry(Delay(0)), None);
                    self.accounts.finish(*item.key(), Outcome::Cancelled, None);
                }
            }
            Op::StepAside(choice) => {
                pick(&mut self.items, choice).into_iter().for_each(|item| self.step_aside(item))
            }
            Op::EndAside(choice) => {
                self.wake_aside(choice);
                self.asides.pop().into_iter().for_each(|aside| self.poll_aside(aside));
            }
            Op::WakeAside(choice) => self.wake_aside(choice),
            Op::DropAside(choice) => {
                if let Some(aside) = pick(&mut self.asides, choice) {
                    self.model.finish(aside.key, End::Retry(Delay(0)), None);
                    self.accounts.finish(aside.key, Outcome::Cancelled, None);
                }
            }
            Op::Pause(choice) => {
                self.model.paused = choice < 64;
                if self.model.paused { queue.pause() } else { queue.resume() }
            }
            Op::EndFuture(key) => {
                if let Some(end) = self.futures.get_mut(&key).and_then(|future| future.0.take()) {
                    _ = end.send(());
                    self.model.end_future(key);
                    // The runtime polls a limited number of tasks before it comes back here.
                    for _ in 0..8 {
                        tokio::task::yield_now().await;
                    }
                }
            }
            Op::PassTime(time) => {
                self.model.pass_time(u64::from(time % 8));
                tokio::time::advance(duration(u64::from(time % 8))).await;
                if self.model.has_risen_runs() {
                    // A key that has come due lends its priority once the queue reads the clock.
                    self.assert_no_getter_oversleeps();
                    queue.stats();
                }
            }
            Op::SetConcurrency(concurrency) => {
                self.model.set_concurrency(usize::from(concurrency % 5 + 1));
                queue.set_concurrency(usize::from(concurrency % 5 + 1)).unwrap();
            }
            Op::AwaitIdle => self.await_idle(async move { queue.idle().await }),
            Op::DependOn(choice, subject) => {
                let Some(item) = pick(&mut self.items, choice) else { return };
                item.depend_on(&self.changes, subject);
                self.model.link(*item.key());
                if self.model.dependencies.depend_on(*item.key(), subject) {
                    self.model.add_missed(*item.key());
                    self.resume_runs();
                }
                self.items.push(item);
            }
            Op::Notify(subject) => {
                self.changes.notify(&subject);
                self.model
                    .dependencies
                    .notify(subject)
                    .into_iter()
                    .for_each(|key| self.expect_add(key));
            }
            Op::AskIfSuperseded(choice) => {
                let Some(item) = pick(&mut self.items, choice) else { return };
                self.model.link(*item.key());
                let has_heard = item.superseded().now_or_never().is_some();
                assert_eq!(has_heard, self.model.is_superseded(*item.key()));
                self.items.push(item);
            }
            Op::ShutDown(way @ 216..) => {
                self.model.shut_down(way >= 248);
                match way {
                    ..248 => self.await_idle(queue.drain()),
                    248..252 => self.await_idle(queue.abort()),
                    _ => queue.close(),
                }
            }
            Op::ShutDown(_) => {}
        }
    }

    fn add(&mut self, key: Key, add: Add) {
        let options =
            AddOptions::new().after(duration(add.delay.get())).priority(add.priority.get());
        let options = if add.is_resync { options.resync() } else { options };
        let options = if add.supersedes() { options.supersede() } else { options };
        self.group.store(add.group, Ordering::Relaxed);
        self.queue
            .add_with(key, if add.respects_backoff { options.respect_backoff() } else { options });
        self.model.add(key, add, false);
        self.resume_runs();
    }

    /// For an add that a notification has made.
    fn expect_add(&mut self, key: Key) {
        self.model.add(key, Add::plain(self.group.load(Ordering::Relaxed)), false);
        self.resume_runs();
    }

    fn try_add(&mut self, key: Key, group: u8) {
        self.group.store(group, Ordering::Relaxed);
        let expected = if self.model.shut_down {
            Err(Refused::ShutDown(key))
        } else if self.model.is_full_for(key) {
            Err(Refused::Full(key))
        } else {
            self.model.add(key, Add::plain(group), false);
            Ok(())
        };
        assert_eq!(self.queue.try_add(key), expected);
    }

    fn accept(&mut self, item: Option<Item<Key>>) {
        let taken = item.as_ref().map(|item| (*item.key(), item.failures()));
        assert_eq!(taken, self.model.start(taken.map(|(key, _)| key)));
        item.iter().for_each(|item| self.accounts.start(*item.key()));
        self.items.extend(item);
    }

    fn poll_getter(&mut self, mut getter: Task<Option<Item<Key>>>) {
        let polled = getter.poll();
        assert_eq!(matches!(polled, Poll::Ready(None)), self.model.is_exhausted());
        match polled {
            Poll::Ready(item) => self.accept(item),
            Poll::Pending => {
                self.accept(None);
                self.getters.push(getter);
            }
        }
        self.resume_runs();
    }

    fn step_aside(&mut self, mut item: Item<Key>) {
        let (key, (end, ended)) = (*item.key(), oneshot::channel());
        let task = Task::new(async move {
            _ = item.step_aside(ended).await;
            item
        });
        self.model.step_aside(key);
        self.poll_aside(Aside { key, end: Some(end), task });
    }

    fn poll_aside(&mut self, mut aside: Aside) {
        let polled = aside.task.poll();
        // A run that a raised priority has woken finds its future still pending.
        if aside.end.is_some() && !self.model.is_aside(aside.key) {
            self.model.step_aside(aside.key);
        }
        assert_eq!(polled.is_pending(), self.model.is_aside(aside.key));
        match polled {
            Poll::Ready(item) => self.items.push(item),
            Poll::Pending => self.asides.push(aside),
        }
    }

    fn resume_runs(&mut self) {
        let resumed =
            self.asides.iter().filter(|aside| aside.task.is_woken()).map(|aside| aside.key);
        self.model.resume_runs(!self.getters.is_empty(), &Vec::from_iter(resumed));
    }

    /// Ends the future of one of the items that stand aside, and moves it to the end of the list.
    fn wake_aside(&mut self, choice: u8) {
        let Some(mut aside) = pick(&mut self.asides, choice) else { return };
        if aside.end.take().is_some() {
            self.model.wake(aside.key);
        }
        self.asides.push(aside);
        self.resume_runs();
    }

    fn settle(&mut self) {
        let mut polls_left = 10 * self.getters.len();
        while let Some(position) = self.getters.iter().position(Task::is_woken) {
            polls_left = polls_left.checked_sub(1).expect("the getters keep waking each other");
            let getter = self.getters.remove(position);
            self.poll_getter(getter);
        }
        self.assert_no_getter_oversleeps();
    }

    fn assert_no_getter_oversleeps(&self) {
        let could_go_on = self.model.can_start() || self.model.is_exhausted();
        let is_served = self.getters.is_empty() || self.getters.iter().any(Task::is_woken);
        assert!(is_served || !could_go_on, "a wake-up was lost");
    }

    fn await_idle(&mut self, idle: impl Future<Output = ()> + 'static) {
        let mut idler = Task::new(idle);
        let polled = idler.poll();
        assert_eq!(polled.is_ready(), self.model.is_idle());
        self.idlers.extend(polled.is_pending().then_some(idler));
    }

    fn finish(&mut self, choice: u8, end: End, priority: Option<Level>) {
        let Some(item) = pick(&mut self.items, choice) else { return };
        let (key, priority) = (*item.key(), priority.map(Level::get));
        let action = match end {
            End::Done => Action::done(),
            End::GiveUp => Action::give_up(),
            End::Requeue(delay, how) => judged(Action::requeue_after(duration(delay.get())), how),
            End::Advance(delay, how) => judged(Action::advance_after(duration(delay.get())), how),
            End::Retry(delay) => Action::retry_after(duration(delay.get())),
            End::Wait(how) => {
                let ((end, ended), alive) = (oneshot::channel(), Arc::new(()));
                self.futures.insert(key, (Some(end), alive.clone()));
                judged(Action::wait_for(async move { (ended.await, alive) }), how)
            }
        };
        let reason = (choice % 3 == 0).then(|| format!("reason {choice}"));
        let action = reason.clone().into_iter().fold(action, Action::because);
        self.accounts.finish(key, action.outcome(), reason);
        item.finish(priority.into_iter().fold(action, Action::priority));
        self.model.finish(key, end, priority);
    }

    fn compare(&mut self) {
        self.resume_runs();
        // First, because any call on the queue would make up for a wake-up that was missed.
        self.assert_no_getter_oversleeps();
        for mut idler in std::mem::take(&mut self.idlers) {
            assert_eq!(idler.is_woken(), self.model.is_idle());
            assert_eq!(idler.poll().is_ready(), self.model.is_idle());
            self.idlers.extend((!self.model.is_idle()).then_some(idler));
        }
        for aside in &self.asides {
            assert_eq!(aside.task.is_woken(), !self.model.is_aside(aside.key));
        }
        for (&key, (_, alive)) in &self.futures {
            assert_eq!(Arc::strong_count(alive) == 2, self.model.holds_future(key), "{key:?}");
        }

        self.accounts.compare(&self.queue, &self.model);

        self.queue.check_invariants();
        let mut states = Vec::new();
        for key in (0..KEYS).map(Key) {
            let expected = self.model.status(key).map(|s| (s.0, s.1, s.2, s.3.map(duration)));
            let status = self.queue.status(&key);
            assert_eq!(
                status.map(|s| (s.state, s.priority, s.failures, s.due_in)),
                expected,
                "{key:?}"
            );
            states.extend(status.map(|status| status.state));
        }
        let stats = self.queue.stats();
        let counts = [KeyState::Ready, KeyState::Delayed, KeyState::Waiting, KeyState::Running]
            .map(|state| states.iter().filter(|&&other| other == state).count());
        assert_eq!([stats.ready, stats.delayed, stats.waiting, stats.running], counts);
        assert_eq!((stats.dependents, self.changes.len()), self.model.dependencies.sizes());
        let aside = self.asides.iter().filter(|aside| self.model.is_aside(aside.key)).count();
        assert_eq!((stats.aside, stats.paused), (aside, self.model.paused));
        assert_eq!((self.queue.len(), stats.closed), (states.len(), self.model.shut_down));
        #[cfg(feature = "metrics")]
        if let Some(depth) = &self.depth {
            let due = (0..KEYS).filter_map(|key| self.model.status(Key(key))?.3);
            assert_eq!(depth.get(), due.filter(|&time| time == 0).count() as f64);
        }
        let mut unfinished = self.queue.unfinished();
        unfinished.sort();
        assert_eq!(unfinished, self.model.unfinished());
    }
}
