//! Detects a call that asks for its own key, and so would wait for itself.
//!
//! A `SingleFlight` and a `Batcher` make one call at a time for a key. While they poll one, it is recorded
//! here for the thread. A request that finds its key's call in the record was made from inside that call.
//! A request from a task that the call has spawned is not detected.

use std::cell::{Cell, RefCell};

use crate::collections::addressed_map::Address;

/// Identifies a call by the table that holds its key, and by the key's entry there.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct CallId {
    table: usize,
    entry: Address,
}

#[cfg(not(test))]
thread_local! {
    static INNERMOST: Cell<Option<CallId>> = const { Cell::new(None) };
    /// The calls around the innermost one. They are kept apart so that only nested calls allocate.
    static OUTER: RefCell<Vec<CallId>> = const { RefCell::new(Vec::new()) };
}
#[cfg(test)]
loom::thread_local! {
    static INNERMOST: Cell<Option<CallId>> = Cell::new(None);
    static OUTER: RefCell<Vec<CallId>> = RefCell::new(Vec::new());
}

impl CallId {
    #[inline(always)]
    pub(crate) fn new<T>(table: &T, entry: Address) -> Self {
        Self { table: std::ptr::from_ref(table).addr(), entry }
    }

    /// Records this call for as long as `poll` runs.
    #[inline(always)]
    pub(crate) fn enter<T>(self, poll: impl FnOnce() -> T) -> T {
        let entered = Entered { outer: INNERMOST.with(|call| call.replace(Some(self))) };
        if let Some(outer) = entered.outer {
            with_outer_calls(|calls| calls.push(outer));
        }
        poll()
    }

    /// Whether this thread is inside a poll of this call.
    #[inline]
    pub(crate) fn is_entered(self) -> bool {
        INNERMOST.with(Cell::get).is_some_and(|innermost| {
            innermost == self || with_outer_calls(|calls| calls.contains(&self)) == Some(true)
        })
    }
}

/// Restores the record, also after a panic.
struct Entered {
    outer: Option<CallId>,
}

impl Drop for Entered {
    #[inline(always)]
    fn drop(&mut self) {
        INNERMOST.with(|call| call.set(self.outer));
        if self.outer.is_some() {
            with_outer_calls(Vec::pop);
        }
    }
}

/// `None` while the thread's locals are being destroyed.
#[cold]
fn with_outer_calls<T>(change: impl FnOnce(&mut Vec<CallId>) -> T) -> Option<T> {
    OUTER.try_with(|calls| change(&mut calls.borrow_mut())).ok()
}
