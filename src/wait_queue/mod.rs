//! The queue in which callers wait for one key of a throttle, or one backend of an adaptive limit.
//!
//! Nothing is handed to a waiter. It takes its budget in its own poll, when its run has a worker and is
//! about to make the call. The wait queue only says who is next, and wakes that waiter.
//!
//! | File | Job |
//! |---|---|
//! | `waiter` | Who waits, and what it found at its last poll |
//! | `order` | Who is next |
//! | `followed` | The runs of which it has to hear when they lend a worker or get one |
//! | `usages` | Which tenant has had the least of the workers |
//! | `wait` | The poll of a waiter: the clock, its queue's pause, and its run's worker |
//! | `series` | What a named throttle or limit reports |

mod followed;
#[cfg(all(test, feature = "queue"))]
mod models;
mod order;
mod series;
mod usages;
mod wait;
mod waiter;

pub(crate) use order::{Deferred, WaitQueue};
pub(crate) use series::{Counter, Gauge, Reporter, WaitSeries, Waiting};
pub(crate) use wait::{Attempt, Permission, Step, Wait};
pub(crate) use waiter::{Registration, WaitState};
