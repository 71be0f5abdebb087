//! Runs a real lock beside the model, and compares them after each step.

mod model;
mod real;

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, Hasher};
use std::sync::Arc;
use std::task::Poll;

use arbitrary::Arbitrary;
use keylane::{KeyedMutex, KeyedRwLock, KeyedSemaphore};
use model::Model;
use real::{Guard, Real};

use super::Task;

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
        keys: [Option<u8>; 4],
    },
    TryTake {
        key: u8,
        size: u8,
        owned: bool,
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
    /// Holds this many other keys, to make the shards grow and shrink.
    Crowd {
        keys: u8,
    },
}

pub fn check(setup: Setup, ops: Vec<Op>) {
    let Setup { kind, hashing } = setup;
    let (real, permits_per_key) = match kind {
        Kind::Mutex => (Real::Mutex(Arc::new(KeyedMutex::with_hasher(hashing))), 1),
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
    drop(run);
    assert_eq!(real.inspect(), (0, Vec::new()), "a lane outlived its callers");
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
    Asking { task: Task<'a, Guard<'a>>, polled: bool, keys_left: BTreeSet<u8>, permits: usize },
    Holding(Guard<'a>),
}

impl<'a> Run<'a> {
    fn apply(&mut self, op: Op) {
        let pick = |caller: u8| usize::from(caller).checked_rem(self.callers.len());
        match op {
            Op::Take { key, size, form, lazy } => {
                let (key, permits) = (key % KEYS, self.permits(size));
                let at = self.add_future(self.real.take(key, permits, form), [key].into(), permits);
                if !lazy {
                    self.poll(at);
                }
            }
            Op::TakeAll { .. } if matches!(self.real, Real::RwLock(_)) => {}
            Op::TakeAll { keys } => {
                let keys = Vec::from_iter(keys.into_iter().flatten().map(|key| key % KEYS));
                let at = self.add_future(
                    self.real.take_all(keys.clone()),
                    keys.into_iter().collect(),
                    1,
                );
                self.poll(at);
            }
            Op::TryTake { key, size, owned } => {
                self.try_take(key % KEYS, self.permits(size), owned)
            }
            Op::Poll { caller } => pick(caller).into_iter().for_each(|at| self.poll(at)),
            Op::Drop { caller } => pick(caller).into_iter().for_each(|at| self.leave(at)),
            Op::DropOldest => pick(0).into_iter().for_each(|at| self.leave(at)),
            Op::Downgrade { caller } => pick(caller).into_iter().for_each(|at| self.downgrade(at)),
            Op::Crowd { keys } => {
                self.crowd.truncate(usize::from(keys % LARGEST_CROWD));
                for key in (KEYS..KEYS + keys % LARGEST_CROWD).skip(self.crowd.len()) {
                    self.crowd.push(self.real.try_take(key, 1, false).expect("a free key"));
                }
            }
        }
    }

    fn permits(&self, size: u8) -> usize {
        match self.real {
            Real::Mutex(_) => 1,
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
        keys_left: BTreeSet<u8>,
        permits: usize,
    ) -> usize {
        self.add(State::Asking { task: Task::new(future), polled: false, keys_left, permits })
    }

    fn try_take(&mut self, key: u8, permits: usize, owned: bool) {
        self.model.ask(self.next_id, key, permits);
        let guard = self.real.try_take(key, permits, owned);
        assert_eq!(guard.is_none(), self.model.waits(self.next_id), "whether a try is refused");
        match guard {
            Some(guard) => _ = self.add(State::Holding(guard)),
            None => self.model.leave(self.next_id),
        }
    }

    fn poll(&mut self, at: usize) {
        let Caller { id, state } = &mut self.callers[at];
        let State::Asking { task, polled, keys_left, permits } = state else { return };
        while !self.model.waits(*id) {
            let Some(key) = keys_left.pop_first() else { break };
            self.model.ask(*id, key, *permits);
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

    fn compare(&self) {
        let mut expected = self.model.lanes();
        expected.extend((KEYS..).take(self.crowd.len()).map(|key| (key, (1, 0))));
        let (len, lanes) = self.real.inspect();
        let lanes = lanes.into_iter().map(|lane| (lane.key, (lane.holders, lane.waiters)));
        assert_eq!(BTreeMap::from_iter(lanes), expected);
        assert_eq!(len, expected.len());

        for key in 0..KEYS {
            match self.real {
                Real::Mutex(it) => assert_eq!(it.is_locked(&key), expected.contains_key(&key)),
                Real::RwLock(it) => assert_eq!(it.is_locked(&key), expected.contains_key(&key)),
                Real::Semaphore(it) => {
                    assert_eq!(it.available_permits(&key), self.model.available(key));
                }
            }
        }

        // Whoever could go on has been woken, and nobody else.
        let waiters = self.model.waiters();
        for Caller { id, state } in &self.callers {
            if let State::Asking { task, polled: true, .. } = state {
                assert_eq!(task.is_woken(), !waiters.contains(id), "whether caller {id} is woken");
            }
        }
    }
}

/// How far apart the hashes of different keys are.
#[derive(Arbitrary, Debug, Clone, Copy)]
pub enum Hashing {
    Spread,
    SameShard,
    Same,
}

pub struct KeyHasher {
    hashing: Hashing,
    key: u64,
}

impl BuildHasher for Hashing {
    type Hasher = KeyHasher;

    fn build_hasher(&self) -> KeyHasher {
        KeyHasher { hashing: *self, key: 0 }
    }
}

impl Hasher for KeyHasher {
    fn write(&mut self, bytes: &[u8]) {
        self.key = bytes[0].into();
    }

    fn finish(&self) -> u64 {
        match self.hashing {
            Hashing::Spread => self.key.wrapping_mul(0x9e37_79b9_7f4a_7c15),
            Hashing::SameShard => self.key,
            Hashing::Same => 0,
        }
    }
}
