//! Runs a real lock beside the model, and compares them after each step.

mod model;
mod real;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Poll;

use arbitrary::Arbitrary;
use keylane::{KeyedMap, KeyedMutex, KeyedRwLock, KeyedSemaphore};
use model::Model;
use real::{Guard, Real};

use super::{Hashing, Task};

/// Callers compete for the keys below this. The crowd holds keys above it.
const KEYS: u8 = 3;
const LARGEST_CROWD: u8 = 48;
/// What a writer takes in the model: more than there will ever be readers.
const WRITE: usize = 1 << 20;

#[derive(Arbitrary, Debug)]
pub struct Setup {
    kind: Kind,
    hashing: Hashing,
}

#[derive(Arbitrary, Debug, Clone, Copy)]
enum Kind {
    Mutex,
    Map,
    RwLock,
    Semaphore { permits: u8 },
}

#[derive(Arbitrary, Debug, Clone, Copy)]
pub enum Form {
    ByValue,
    ByRef,
    Owned,
}

#[derive(Arbitrary, Debug)]
pub enum Op {
    /// Makes a future, and polls it unless it is `lazy`.
    Take {
        key: u8,
        size: u8,
        form: Form,
        lazy: bool,
    },
    TakeAll {
        keys: [Option<(u8, u8)>; 4],
        owned: bool,
    },
    TryTake {
        key: u8,
        size: u8,
        form: Form,
    },
    /// Polls a future, woken or not.
    Poll {
        caller: u8,
    },
    /// Drops a future or a guard.
    Drop {
        caller: u8,
    },
    /// Drops the oldest, which keeps the lines moving.
    DropOldest,
    Downgrade {
        caller: u8,
    },
    /// Changes the value that a map's guard holds.
    Set {
        caller: u8,
        value: Option<u8>,
    },
    Label {
        caller: u8,
        text: u8,
    },
    /// Holds this many other keys, to make the shards grow and shrink.
    Crowd {
        keys: u8,
    },
}

pub fn check(setup: Setup, ops: Vec<Op>) {
    let Setup { kind, hashing } = setup;
    let (real, permits_per_key) = match kind {
        Kind::Mutex => (Real::Mutex(Arc::new(KeyedMutex::with_hasher(hashing))), 1),
        Kind::Map => (Real::Map(Arc::new(KeyedMap::with_hasher(hashing))), 1),
        Kind::RwLock => (Real::RwLock(Arc::new(KeyedRwLock::with_hasher(hashing))), WRITE),
        Kind::Semaphore { permits } => {
            let permits = usize::from(permits % 5 + 1);
            (Real::Semaphore(Arc::new(KeyedSemaphore::with_hasher(permits, hashing))), permits)
        }
    };
    let model = Model::new(permits_per_key);
    let mut run = Run { real: &real, model, callers: Vec::new(), crowd: Vec::new(), next_id: 0 };
    for op in ops {
        run.apply(op);
        run.compare();
    }
    let values = std::mem::take(&mut run.model.values);
    drop(run);
    assert_eq!(real.inspect(), (values.len(), Vec::new()), "a lane outlived its callers");
    assert_eq!(real.values(), values);
}

struct Run<'a> {
    real: &'a Real,
    model: Model,
    callers: Vec<Caller<'a>>,
    crowd: Vec<Guard<'a>>,
    next_id: usize,
}

struct Caller<'a> {
    id: usize,
    state: State<'a>,
}

enum State<'a> {
    Asking { task: Task<'a, Guard<'a>>, polled: bool, permits_left: BTreeMap<u8, usize> },
    Holding(Guard<'a>),
}

impl<'a> Run<'a> {
    fn apply(&mut self, op: Op) {
        let pick = |caller: u8| usize::from(caller).checked_rem(self.callers.len());
        match op {
            Op::Take { key, size, form, lazy } => {
                let (key, permits) = (key % KEYS, self.permits(size));
                let at =
                    self.add_future(self.real.take(key, permits, form), [(key, permits)].into());
                if !lazy {
                    self.poll(at);
                }
            }
            Op::TakeAll { .. } if matches!(self.real, Real::Map(_)) => {}
            Op::TakeAll { keys, owned } => {
                let is_rwlock = matches!(self.real, Real::RwLock(_));
                let request =
                    |(key, size)| (key % KEYS, if is_rwlock { self.permits(size) } else { 1 });
                let requests = Vec::from_iter(keys.into_iter().flatten().map(request));
                let mut largest = BTreeMap::new();
                for &(key, permits) in &requests {
                    largest.insert(key, permits.max(largest.get(&key).copied().unwrap_or(0)));
                }
                let at = self.add_future(self.real.take_all(requests, owned), largest);
                self.poll(at);
            }
            Op::TryTake { key, size, form } => self.try_take(key % KEYS, self.permits(size), form),
            Op::Set { caller, value } => {
                pick(caller).into_iter().for_each(|at| self.set(at, value))
            }
            Op::Label { caller, text } => {
                pick(caller).into_iter().for_each(|at| self.label(at, text))
            }
            Op::Poll { caller } => pick(caller).into_iter().for_each(|at| self.poll(at)),
            Op::Drop { caller } => pick(caller).into_iter().for_each(|at| self.leave(at)),
            Op::DropOldest => pick(0).into_iter().for_each(|at| self.leave(at)),
            Op::Downgrade { caller } => pick(caller).into_iter().for_each(|at| self.downgrade(at)),
            Op::Crowd { keys } => {
                self.crowd.truncate(usize::from(keys % LARGEST_CROWD));
                for key in (KEYS..KEYS + keys % LARGEST_CROWD).skip(self.crowd.len()) {
                    self.crowd.push(self.real.try_take(key, 1, Form::ByValue).expect("a free key"));
                }
            }
        }
    }

    fn permits(&self, size: u8) -> usize {
        match self.real {
            Real::Mutex(_) | Real::Map(_) => 1,
            Real::RwLock(_) => [WRITE, 1, 1][usize::from(size % 3)],
            Real::Semaphore(it) => usize::from(size) % (it.permits_per_key() + 1),
        }
    }

    fn add(&mut self, state: State<'a>) -> usize {
        self.callers.push(Caller { id: self.next_id, state });
        self.next_id += 1;
        self.callers.len() - 1
    }

    fn add_future(
        &mut self,
        future: impl Future<Output = Guard<'a>> + 'a,
        permits_left: BTreeMap<u8, usize>,
    ) -> usize {
        self.add(State::Asking { task: Task::new(future), polled: false, permits_left })
    }

    fn try_take(&mut self, key: u8, permits: usize, form: Form) {
        self.model.ask(self.next_id, key, permits);
        let guard = self.real.try_take(key, permits, form);
        assert_eq!(guard.is_none(), self.model.waits(self.next_id), "whether a try is refused");
        match guard {
            Some(guard) => _ = self.add(State::Holding(guard)),
            None => self.model.leave(self.next_id),
        }
    }

    fn poll(&mut self, at: usize) {
        let Caller { id, state } = &mut self.callers[at];
        let State::Asking { task, polled, permits_left } = state else { return };
        while !self.model.waits(*id) {
            let Some((key, permits)) = permits_left.pop_first() else { break };
            self.model.ask(*id, key, permits);
        }
        *polled = true;
        let outcome = task.poll();
        assert_eq!(outcome.is_pending(), self.model.waits(*id), "whether caller {id} waits");
        if let Poll::Ready(guard) = outcome {
            *state = State::Holding(guard);
        }
    }

    fn leave(&mut self, at: usize) {
        self.model.leave(self.callers.remove(at).id);
    }

    fn downgrade(&mut self, at: usize) {
        let Caller { id, mut state } = self.callers.remove(at);
        if let State::Holding(guard) = state {
            let (guard, was_writing) = guard.downgrade();
            state = State::Holding(guard);
            if was_writing {
                self.model.downgrade(id);
            }
        }
        self.callers.insert(at, Caller { id, state });
    }

    fn set(&mut self, at: usize, value: Option<u8>) {
        if let Caller { id, state: State::Holding(guard) } = &mut self.callers[at] {
            if let Some(held) = guard.value() {
                *held = value.map(Box::new);
                self.model.set(*id, value);
            }
        }
    }

    fn label(&mut self, at: usize, text: u8) {
        let Caller { id, mut state } = self.callers.remove(at);
        if let State::Holding(guard) = state {
            state = State::Holding(guard.labelled(&text.to_string()));
            self.model.label(id, text.to_string());
        }
        self.callers.insert(at, Caller { id, state });
    }

    fn compare(&mut self) {
        let mut expected = self.model.lanes();
        expected.extend((KEYS..).take(self.crowd.len()).map(|key| (key, (1, 0))));
        let (len, lanes) = self.real.inspect();
        for lane in &lanes {
            let labels = Vec::from_iter(lane.labels.iter().map(|label| &*label.text));
            assert_eq!(labels, self.model.labels(lane.key));
        }
        let lanes = lanes.into_iter().map(|lane| (lane.key, (lane.holders, lane.waiters)));
        assert_eq!(BTreeMap::from_iter(lanes), expected);
        let idle = self.model.values.keys().filter(|key| !expected.contains_key(key));
        assert_eq!(len, expected.len() + idle.count());

        for key in 0..KEYS {
            match self.real {
                Real::Mutex(it) => assert_eq!(it.is_locked(&key), expected.contains_key(&key)),
                Real::Map(it) => assert_eq!(it.is_locked(&key), expected.contains_key(&key)),
                Real::RwLock(it) => assert_eq!(it.is_locked(&key), expected.contains_key(&key)),
                Real::Semaphore(it) => {
                    assert_eq!(it.available_permits(&key), self.model.available(key));
                }
            }
        }

        let waiters = self.model.waiters();
        for Caller { id, state } in &mut self.callers {
            match state {
                // Whoever could go on has been woken, and nobody else.
                State::Asking { task, polled, .. } => {
                    let could_go_on = *polled && !waiters.contains(id);
                    assert_eq!(task.is_woken(), could_go_on, "whether caller {id} is woken");
                }
                State::Holding(guard) => {
                    let value = guard.value().and_then(|value| value.as_deref().copied());
                    assert_eq!(value, self.model.value(*id), "the value of caller {id}");
                }
            }
        }
    }
}
