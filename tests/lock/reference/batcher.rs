//! Runs a real batcher beside a list of waiting items, on a paused clock.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;

use arbitrary::Arbitrary;
use futures::channel::oneshot;
use keylane::{BatchError, Batcher};
use tokio::runtime::Builder;

use super::Task;

const KEYS: u8 = 2;
/// How many seconds a call may hold up others, once its callers have left.
const GRACE_PERIOD: u64 = 60;

#[derive(Arbitrary, Debug)]
pub struct Setup {
    max_batch: u8,
    linger_seconds: u8,
}

#[derive(Arbitrary, Debug, Clone, Copy)]
pub enum Op {
    Submit {
        key: u8,
    },
    SubmitMany {
        key: u8,
        items: u8,
    },
    Cancel {
        caller: u8,
    },
    EndCall {
        key: u8,
        ending: Ending,
    },
    NextSecond,
    /// The callers of the key's running call leave.
    Desert {
        key: u8,
    },
    GracePeriodLessASecond,
}

#[derive(Arbitrary, Debug, Clone, Copy)]
pub enum Ending {
    Results,
    NoResults,
    Panic,
}

/// Items are numbered, and the result of an item is its number.
type Outcome = Result<usize, BatchError>;

/// A real call that is running, and the way to end it.
struct Call {
    items: Vec<usize>,
    end: oneshot::Sender<Ending>,
}

struct Waiting {
    key: u8,
    item: usize,
    due: u64,
}

struct Run<'a> {
    batcher: &'a Batcher<u8, usize, usize>,
    calls: Arc<Mutex<BTreeMap<u8, Call>>>,
    callers: BTreeMap<usize, Task<'a, Outcome>>,
    model: Model,
}

#[derive(Default)]
struct Model {
    max_batch: usize,
    linger: u64,
    now: u64,
    next_item: usize,
    waiting: Vec<Waiting>,
    running: BTreeMap<u8, Vec<usize>>,
    /// When each caller left.
    left_at: BTreeMap<usize, u64>,
    outcomes: BTreeMap<usize, Outcome>,
}

pub fn check(setup: Setup, ops: Vec<Op>) {
    let max_batch = usize::from(setup.max_batch % 4 + 1);
    let linger = u64::from(setup.linger_seconds % 4);
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let calls = Arc::<Mutex<BTreeMap<u8, Call>>>::default();
        let batcher = Batcher::with_linger(max_batch, Duration::from_secs(linger), {
            let calls = calls.clone();
            move |key, items| call(calls.clone(), key, items)
        });
        let model = Model { max_batch, linger, ..Model::default() };
        let batcher = batcher.unwrap();
        let mut run = Run { batcher: &batcher, calls, callers: BTreeMap::new(), model };
        for op in ops {
            run.apply(op).await;
            // Once for the timer, and once for the tasks that it wakes.
            tokio::task::yield_now().await;
            tokio::task::yield_now().await;
            run.model.start_calls();
            run.compare();
        }
    });
}

async fn call(calls: Arc<Mutex<BTreeMap<u8, Call>>>, key: u8, items: Vec<usize>) -> Vec<usize> {
    let (end, ended) = oneshot::channel();
    let last = calls.lock().unwrap().insert(key, Call { items: items.clone(), end });
    assert!(last.is_none_or(|last| last.end.is_canceled()), "a key has two calls at once");
    match ended.await {
        Ok(Ending::Results) => items,
        Ok(Ending::NoResults) | Err(oneshot::Canceled) => Vec::new(),
        // This skips the panic hook, which the fuzzer would take for a crash.
        Ok(Ending::Panic) => std::panic::resume_unwind(Box::new(())),
    }
}

impl Run<'_> {
    async fn apply(&mut self, op: Op) {
        match op {
            Op::Submit { key } => self.submit(key % KEYS),
            Op::SubmitMany { key, items } => (0..items % 6).for_each(|_| self.submit(key % KEYS)),
            Op::Cancel { caller } => {
                let Some(at) = usize::from(caller).checked_rem(self.callers.len()) else { return };
                self.cancel(*self.callers.keys().nth(at).unwrap());
            }
            Op::Desert { key } => {
                let batch = self.model.running.get(&(key % KEYS)).cloned();
                batch.into_iter().flatten().for_each(|item| self.cancel(item));
            }
            Op::EndCall { key, ending } => {
                let Some(call) = self.calls.lock().unwrap().remove(&(key % KEYS)) else { return };
                call.end.send(ending).unwrap();
                self.model.end_call(key % KEYS, ending);
            }
            Op::NextSecond => self.advance(1).await,
            Op::GracePeriodLessASecond => self.advance(GRACE_PERIOD - 1).await,
        }
    }

    async fn advance(&mut self, seconds: u64) {
        tokio::time::advance(Duration::from_secs(seconds)).await;
        self.model.now += seconds;
    }

    fn cancel(&mut self, item: usize) {
        self.callers.remove(&item);
        self.model.waiting.retain(|waiting| waiting.item != item);
        self.model.left_at.entry(item).or_insert(self.model.now);
    }

    fn submit(&mut self, key: u8) {
        let item = self.model.submit(key);
        let mut task = Task::new(self.batcher.submit(key, item));
        assert!(task.poll().is_pending());
        self.callers.insert(item, task);
    }

    fn compare(&mut self) {
        self.batcher.check_invariants();
        let mut calls = self.calls.lock().unwrap();
        calls.retain(|_, call| !call.end.is_canceled());
        let running =
            BTreeMap::from_iter(calls.iter().map(|(key, call)| (*key, call.items.clone())));
        assert_eq!(running, self.model.running);
        assert_eq!(self.batcher.len(), self.model.busy_keys());

        self.callers.retain(|item, task| {
            let expected = self.model.outcomes.remove(item).map_or(Poll::Pending, Poll::Ready);
            assert_eq!(task.is_woken(), expected.is_ready(), "whether caller {item} is woken");
            assert_eq!(task.poll(), expected);
            expected.is_pending()
        });
    }
}

impl Model {
    fn submit(&mut self, key: u8) -> usize {
        self.next_item += 1;
        self.waiting.push(Waiting { key, item: self.next_item, due: self.now + self.linger });
        self.next_item
    }

    fn start_calls(&mut self) {
        for key in 0..KEYS {
            let line = self.waiting.iter().filter(|waiting| waiting.key == key);
            let batch = Vec::from_iter(line.clone().map(|it| it.item).take(self.max_batch));
            let is_due = batch.len() == self.max_batch || line.clone().any(|it| it.due <= self.now);
            let is_long_gone =
                |item| self.left_at.get(item).is_some_and(|at| at + GRACE_PERIOD <= self.now);
            let is_deserted = self.running.get(&key).is_some_and(|it| it.iter().all(is_long_gone));
            if is_deserted && !batch.is_empty() {
                self.running.remove(&key);
            }
            if is_due && !self.running.contains_key(&key) {
                self.waiting.retain(|waiting| !batch.contains(&waiting.item));
                self.running.insert(key, batch);
            }
        }
    }

    fn end_call(&mut self, key: u8, ending: Ending) {
        let batch = self.running.remove(&key).unwrap();
        let outcome = |item| match ending {
            Ending::Results => Ok(item),
            Ending::NoResults => Err(BatchError::WrongCount { items: batch.len(), results: 0 }),
            Ending::Panic => Err(BatchError::Panicked { message: None }),
        };
        self.outcomes.extend(batch.iter().map(|&item| (item, outcome(item))));
    }

    fn busy_keys(&self) -> usize {
        let waits = |key| self.waiting.iter().any(|waiting| waiting.key == key);
        (0..KEYS).filter(|&key| self.running.contains_key(&key) || waits(key)).count()
    }
}
