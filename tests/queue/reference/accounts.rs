//! What the queue must say of its keys' runs: to those who await them, and to those who ask.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Poll;

use keylane::{Cause, KeyState, LastRun, NotRun, Outcome, WorkQueue};

use super::Task;
use super::model::Model;
use super::ops::{KEYS, Key};

type Answer = Result<LastRun, NotRun>;
type Ending = (Outcome, Option<String>);

#[derive(Debug, PartialEq)]
enum Stage {
    BeforeRun,
    InRun,
    Answered(Result<Ending, NotRun>),
}

#[derive(Default)]
pub struct Accounts {
    callers: Vec<(Key, Stage, Task<Answer>)>,
    last_runs: BTreeMap<Key, Ending>,
    /// The keys that were removed since they last started.
    removed: BTreeSet<Key>,
    /// The keys of which a caller was told that they will not run.
    left_behind: BTreeSet<Key>,
}

impl Accounts {
    pub fn await_run(&mut self, key: Key, run: impl Future<Output = Answer> + 'static) {
        self.callers.push((key, Stage::BeforeRun, Task::new(run)));
    }

    pub fn start(&mut self, key: Key) {
        assert!(!self.left_behind.contains(&key), "{key:?} ran after all");
        self.removed.remove(&key);
        self.advance(key, Stage::BeforeRun, || Stage::InRun);
    }

    pub fn finish(&mut self, key: Key, outcome: Outcome, reason: Option<String>) {
        self.advance(key, Stage::InRun, || Stage::Answered(Ok((outcome, reason.clone()))));
        if !self.removed.contains(&key) {
            self.last_runs.insert(key, (outcome, reason));
        }
    }

    pub fn remove(&mut self, key: Key) {
        self.advance(key, Stage::BeforeRun, || Stage::Answered(Err(NotRun::Removed)));
        self.last_runs.remove(&key);
        self.removed.insert(key);
    }

    fn advance(&mut self, key: Key, from: Stage, to: impl Fn() -> Stage) {
        let callers = self.callers.iter_mut().filter(|(of, stage, _)| *of == key && *stage == from);
        callers.for_each(|(_, stage, _)| *stage = to());
    }

    pub fn compare(&mut self, queue: &WorkQueue<Key>, model: &Model) {
        self.compare_answers(model);
        let mut causes = BTreeMap::new();
        for key in (0..KEYS).map(Key) {
            let gave_up = self.last_runs.get(&key).is_some_and(|it| it.0 == Outcome::GiveUp);
            let state = model.status(key).map(|it| it.0).or(gave_up.then_some(KeyState::GivenUp));
            let dependencies = model.dependencies.count_of(key);
            let only_depends = state.is_none() && dependencies > 0;
            let state = state.or(only_depends.then_some(KeyState::Waiting));
            let why = queue.explain(&key);
            assert_eq!(why.as_ref().map(|why| why.state), state, "{key:?}");
            assert_eq!(why.as_ref().map_or(0, |why| why.depends_on.len()), dependencies, "{key:?}");
            let Some(why) = why else {
                self.last_runs.remove(&key);
                continue;
            };
            let last_run = why.last_run.map(|run| (run.outcome, run.reason));
            assert_eq!(last_run.as_ref(), self.last_runs.get(&key), "{key:?}");
            if why.state != KeyState::GivenUp {
                *causes.entry(why.cause).or_insert(0) += 1;
            }
        }
        assert_eq!(causes.contains_key(&Cause::NotTaken), model.can_start(), "{causes:?}");
        assert_eq!(queue.snapshot().causes, causes);
    }

    fn compare_answers(&mut self, model: &Model) {
        self.callers.retain_mut(|(key, stage, task)| {
            let was_woken = task.is_woken();
            let Poll::Ready(answer) = task.poll() else {
                let may_start = *stage == Stage::BeforeRun && !model.is_exhausted();
                assert!(may_start || *stage == Stage::InRun, "{key:?} hangs at {stage:?}");
                return true;
            };
            assert!(was_woken, "a wake-up was lost");
            if *stage == Stage::BeforeRun && model.shut_down {
                *stage = Stage::Answered(Err(NotRun::ShutDown));
                self.left_behind.insert(*key);
            }
            assert_eq!(*stage, Stage::Answered(answer.map(|run| (run.outcome, run.reason))));
            false
        });
    }
}
