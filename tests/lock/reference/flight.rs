//! Runs a real `SingleFlight` beside a list of its callers, and compares them after each step.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;

use arbitrary::Arbitrary;
use keylane::SingleFlight;

use super::{Hashing, Task};

const KEYS: u8 = 3;

#[derive(Arbitrary, Debug)]
pub enum Op {
    /// Makes a future, and polls it unless it is `lazy`.
    Run {
        key: u8,
        by_ref: bool,
        is_instant: bool,
        lazy: bool,
    },
    /// Polls a future, woken or not.
    Poll {
        caller: u8,
    },
    /// Lets a caller's own call end when it is polled, and polls the caller.
    End {
        caller: u8,
    },
    Drop {
        caller: u8,
    },
}

/// A call returns the id of the caller that brought it.
struct Caller<'a> {
    id: usize,
    key: u8,
    task: Task<'a, usize>,
    call: Rc<Call>,
    /// The step at which it was first polled.
    joined: Option<usize>,
    /// It was first in line at its last poll.
    leads: bool,
    /// It began its call as the oldest waiter.
    was_oldest: bool,
    shared: Option<usize>,
}

struct Call {
    may_end: Cell<bool>,
    was_polled: Cell<bool>,
}

struct Run<'a> {
    real: &'a SingleFlight<u8, usize, Hashing>,
    callers: Vec<Caller<'a>>,
    /// For each key, the ids of those without a result, of which the first has the call and the rest
    /// are in order of arrival.
    lines: BTreeMap<u8, Vec<usize>>,
    step: usize,
}

pub fn check(hashing: Hashing, ops: Vec<Op>) {
    let real = SingleFlight::with_hasher(hashing);
    let mut run = Run { real: &real, callers: Vec::new(), lines: BTreeMap::new(), step: 0 };
    for op in ops {
        run.step += 1;
        run.apply(op);
        run.compare();
    }
    drop(run);
    assert!(real.is_empty(), "a lane outlived its callers");
}

impl Run<'_> {
    fn apply(&mut self, op: Op) {
        let pick = |caller: u8| usize::from(caller).checked_rem(self.callers.len());
        match op {
            Op::Run { key, by_ref, is_instant, lazy } => {
                self.add(self.step, key % KEYS, by_ref, is_instant);
                if !lazy {
                    self.poll(self.callers.len() - 1);
                }
            }
            Op::Poll { caller } => pick(caller).into_iter().for_each(|at| self.poll(at)),
            Op::End { caller } => pick(caller).into_iter().for_each(|at| {
                self.callers[at].call.may_end.set(true);
                self.poll(at);
            }),
            Op::Drop { caller } => pick(caller).into_iter().for_each(|at| self.leave(at)),
        }
    }

    fn leave(&mut self, at: usize) {
        let Caller { id, key, was_oldest, .. } = self.callers.remove(at);
        if let Some(line) = self.lines.get_mut(&key) {
            line.retain(|&other| other != id);
            if was_oldest && !line.is_empty() {
                line.rotate_right(1);
            }
        }
        self.lines.retain(|_, line| !line.is_empty());
    }

    fn add(&mut self, id: usize, key: u8, by_ref: bool, is_instant: bool) {
        let call = Rc::new(Call { may_end: is_instant.into(), was_polled: false.into() });
        let (real, state) = (self.real, call.clone());
        let future = poll_fn(move |_| {
            state.was_polled.set(true);
            if state.may_end.get() { Poll::Ready(id) } else { Poll::Pending }
        });
        let task = Task::new(async move {
            if by_ref { real.run_ref(&key, future).await } else { real.run(key, future).await }
        });
        let (joined, leads, was_oldest, shared) = Default::default();
        self.callers.push(Caller { id, key, task, call, joined, leads, was_oldest, shared });
    }

    fn poll(&mut self, at: usize) {
        let Caller { id, key, joined, .. } = self.callers[at];
        if joined.is_none() {
            self.callers[at].joined = Some(self.step);
            self.lines.entry(key).or_default().push(id);
        }
        let line = self.lines.get(&key).map_or(&[][..], |line| line);
        let in_line = self.callers.iter().filter(|it| line.contains(&it.id));
        let is_oldest = joined.is_some() && joined == in_line.filter_map(|it| it.joined).min();

        let caller = &mut self.callers[at];
        if !caller.leads && line.first() == Some(&id) {
            (caller.leads, caller.was_oldest) = (true, is_oldest);
        }
        let ends = caller.leads && caller.call.may_end.get();
        let expected = caller.shared.or(ends.then_some(id));

        assert_eq!(caller.task.poll(), expected.map_or(Poll::Pending, Poll::Ready));
        assert_eq!(caller.call.was_polled.get(), caller.leads, "whether {id} made its call");
        if expected.is_some() {
            self.callers.remove(at);
        }
        if ends {
            let line = self.lines.remove(&key).expect("it leads that line");
            let followers = self.callers.iter_mut().filter(|it| line.contains(&it.id));
            followers.for_each(|follower| follower.shared = Some(id));
        }
    }

    fn compare(&self) {
        self.real.check_invariants();
        let lanes = self.real.lanes().into_iter().map(|it| (it.key, (it.holders, it.waiters)));
        let expected = self.lines.iter().map(|(&key, line)| (key, (1, line.len() - 1)));
        assert_eq!(BTreeMap::from_iter(lanes), BTreeMap::from_iter(expected));
        assert_eq!(self.real.len(), self.lines.len());

        // Whoever has a result or a call to begin has been woken, and nobody else.
        for Caller { id, key, task, leads, shared, .. } in &self.callers {
            let is_first = self.lines.get(key).is_some_and(|line| line[0] == *id);
            let could_go_on = shared.is_some() || (is_first && !leads);
            assert_eq!(task.is_woken(), could_go_on, "whether caller {id} is woken");
        }
    }
}
