//! Runs a real `SingleFlight` beside a list of its callers, and compares them after each step.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Poll;

use arbitrary::Arbitrary;
use futures::task::AtomicWaker;
use keylane::SingleFlight;

use super::{Hashing, Task};

const KEYS: u8 = 3;

#[derive(Arbitrary, Debug)]
pub enum Op {
    /// Makes a future, and polls it unless it is `lazy`.
    Run {
        key: u8,
        form: Form,
        is_instant: bool,
        lazy: bool,
    },
    /// Polls a future, woken or not.
    Poll {
        caller: u8,
    },
    /// Lets the owned call that a caller shares end, or else its own call, and polls the caller.
    End {
        caller: u8,
    },
    Drop {
        caller: u8,
    },
    /// Mostly of a key that nobody uses, or few lines would form.
    Forget {
        key: u8,
    },
}

#[derive(Arbitrary, Debug, Clone, Copy, PartialEq)]
pub enum Form {
    ByValue,
    ByRef,
    Owned,
}

struct Caller<'a> {
    id: usize,
    key: u8,
    form: Form,
    task: Task<'a, usize>,
    call: Arc<Call>,
    /// The step at which it last joined a line.
    joined: Option<usize>,
    /// It was first in line at one of its polls.
    has_called: bool,
    /// It makes its call itself, and began it as the oldest waiter.
    was_oldest: bool,
    shared: Option<usize>,
}

/// It returns the id of the caller that brought it.
#[derive(Default)]
struct Call {
    id: usize,
    may_end: AtomicBool,
    was_polled: AtomicBool,
    waker: AtomicWaker,
}

#[derive(Default)]
struct Flight {
    key: u8,
    /// The ids of those without a result, in order of arrival. Unless the call is owned, the first has it.
    line: Vec<usize>,
    owned: Option<Arc<Call>>,
    is_forgotten: bool,
}

struct Run<'a> {
    real: &'a SingleFlight<u8, usize, Hashing>,
    callers: Vec<Caller<'a>>,
    flights: Vec<Flight>,
    step: usize,
}

pub fn check(hashing: Hashing, ops: Vec<Op>) {
    let real = SingleFlight::with_hasher(hashing);
    let mut run = Run { real: &real, callers: Vec::new(), flights: Vec::new(), step: 0 };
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
            Op::Run { key, form, is_instant, lazy } => {
                self.add(self.step, key % KEYS, form, is_instant);
                if !lazy {
                    self.poll(self.callers.len() - 1);
                }
            }
            Op::Poll { caller } => pick(caller).into_iter().for_each(|at| self.poll(at)),
            Op::End { caller } => pick(caller).into_iter().for_each(|at| self.end(at)),
            Op::Drop { caller } => pick(caller).into_iter().for_each(|at| self.leave(at)),
            Op::Forget { key } => {
                let key = key % (4 * KEYS);
                self.real.forget(&key);
                self.flights.iter_mut().for_each(|it| it.is_forgotten |= it.key == key);
            }
        }
    }

    fn flight_of(&self, id: usize) -> Option<usize> {
        self.flights.iter().position(|flight| flight.line.contains(&id))
    }

    fn end(&mut self, at: usize) {
        let flight = self.flight_of(self.callers[at].id).map(|flight| &self.flights[flight]);
        let call = flight.and_then(|it| it.owned.as_ref()).unwrap_or(&self.callers[at].call);
        call.may_end.store(true, Relaxed);
        call.waker.wake();
        self.poll(at);
    }

    fn leave(&mut self, at: usize) {
        let Caller { id, was_oldest, .. } = self.callers.remove(at);
        let Some(flight) = self.flight_of(id) else { return };
        let line = &mut self.flights[flight].line;
        line.retain(|&other| other != id);
        if line.is_empty() {
            let call = self.flights.remove(flight).owned;
            assert!(
                call.is_none_or(|it| Arc::strong_count(&it) == 1),
                "a call outlived its callers"
            );
        } else if was_oldest {
            line.rotate_right(1);
        }
    }

    fn add(&mut self, id: usize, key: u8, form: Form, is_instant: bool) {
        let call = Arc::new(Call { id, may_end: is_instant.into(), ..Call::default() });
        let (real, state) = (self.real, call.clone());
        let future = poll_fn(move |cx| {
            state.was_polled.store(true, Relaxed);
            state.waker.register(cx.waker());
            if state.may_end.load(Relaxed) { Poll::Ready(id) } else { Poll::Pending }
        });
        let task = Task::new(async move {
            match form {
                Form::ByValue => real.run(key, future).await,
                Form::ByRef => real.run_ref(&key, future).await,
                Form::Owned => real.run_owned(key, future).await,
            }
        });
        let (joined, has_called, was_oldest, shared) = Default::default();
        self.callers.push(Caller {
            id,
            key,
            form,
            task,
            call,
            joined,
            has_called,
            was_oldest,
            shared,
        });
    }

    fn join(&mut self, id: usize, key: u8) {
        match self.flights.iter_mut().find(|it| it.key == key && !it.is_forgotten) {
            Some(flight) => flight.line.push(id),
            None => self.flights.push(Flight { key, line: vec![id], ..Flight::default() }),
        }
    }

    /// The call that a poll of this caller drives.
    fn drive(&mut self, at: usize, flight: usize) -> Option<Arc<Call>> {
        let Flight { line, owned, .. } = &mut self.flights[flight];
        let in_line = self.callers.iter().filter(|it| line.contains(&it.id));
        let (oldest, caller) = (in_line.filter_map(|it| it.joined).min(), &mut self.callers[at]);
        if owned.is_some() || line[0] != caller.id {
            return owned.clone();
        }
        if caller.form == Form::Owned {
            (*owned, caller.joined) = (Some(caller.call.clone()), Some(self.step));
            line.rotate_left(1);
        } else if !caller.has_called {
            caller.was_oldest = caller.joined == oldest && oldest != Some(self.step);
        }
        caller.has_called = true;
        Some(caller.call.clone())
    }

    fn poll(&mut self, at: usize) {
        let Caller { id, key, joined, .. } = self.callers[at];
        if joined.is_none() {
            self.callers[at].joined = Some(self.step);
            self.join(id, key);
        }
        let flight = self.flight_of(id);
        let call = flight.and_then(|flight| self.drive(at, flight));
        let result = call.filter(|call| call.may_end.load(Relaxed)).map(|call| call.id);

        let caller = &mut self.callers[at];
        let expected = caller.shared.or(result);
        assert_eq!(caller.task.poll(), expected.map_or(Poll::Pending, Poll::Ready));
        assert_eq!(
            caller.call.was_polled.load(Relaxed),
            caller.has_called,
            "whether {id} made its call"
        );
        if expected.is_some() {
            self.callers.remove(at);
        }
        if let Some(flight) = result.and(flight) {
            let line = self.flights.remove(flight).line;
            let followers = self.callers.iter_mut().filter(|it| line.contains(&it.id));
            followers.for_each(|follower| follower.shared = result);
        }
    }

    fn compare(&self) {
        self.real.check_invariants();
        let lanes = self.real.lanes().into_iter().map(|it| (it.key, it.holders, it.waiters));
        let waiters = |it: &Flight| it.line.len() - usize::from(it.owned.is_none());
        let expected = self.flights.iter().map(|it| (it.key, 1, waiters(it)));
        let [mut lanes, mut expected] = [Vec::from_iter(lanes), Vec::from_iter(expected)];
        lanes.sort();
        expected.sort();
        assert_eq!(lanes, expected);
        assert_eq!(self.real.len(), self.flights.len());

        // Whoever has a result or a call to begin has been woken, and nobody else. Those who share an
        // owned call are also woken to take it over.
        for Caller { id, task, has_called, shared, .. } in &self.callers {
            let flight = self.flight_of(*id).map(|flight| &self.flights[flight]);
            if flight.is_none_or(|flight| flight.owned.is_none()) {
                let is_first = flight.is_some_and(|flight| flight.line[0] == *id);
                let could_go_on = shared.is_some() || (is_first && !has_called);
                assert_eq!(task.is_woken(), could_go_on, "whether caller {id} is woken");
            }
        }
    }
}
