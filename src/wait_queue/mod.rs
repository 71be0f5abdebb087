//! The line in which callers wait for one key of a throttle, or one backend of an adaptive limit.
//!
//! Nothing is handed to a waiter. It takes its budget in its own poll, when its run has a worker and is
//! about to make the call. The line only says whose turn it is, and wakes that waiter.
//!
//! | File | Job |
//! |---|---|
//! | `waiter` | Who waits, and what it found at its last poll |
//! | `order` | Whose turn it is |
//! | `usages` | Which tenant is owed a worker most |
//! | `wait` | The poll of a waiter: the clock, its queue's pause, and its run's worker |
//! | `series` | What a named throttle or limit reports |

#[cfg(all(test, feature = "queue"))]
mod models;
mod order;
mod series;
mod usages;
mod wait;
mod waiter;

pub(crate) use order::{Leftovers, Line};
pub(crate) use series::{Counter, Gauge, Reporter, WaitSeries, Waiting};
pub(crate) use wait::{Attempt, Gate, Step, Wait};
pub(crate) use waiter::{Seat, Stance};
