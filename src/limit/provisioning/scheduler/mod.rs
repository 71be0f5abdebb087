//! Who gets the next slot. It is a state machine with no mutex and no clock, and it knows no keys.
//!
//! A step is any number of changes and then [`Scheduler::hand_out`]. After each step, no waiter could be
//! given a slot. A slot that was set aside is claimed only if it still fits all the caps.
//!
//! | File | Job |
//! |---|---|
//! | this one | Follows a waiter from the line to its slot |
//! | `handles` | What keeps a place: tickets, turns, and the link to a queue |
//! | `holders` | The slots that are held |
//! | `heirs` | The holders' runs, which inherit the waiters' priority |
//! | `settings`, `explain` | Changing the caps, and reading the state |
//! | `turns` | Which scopes may be active |
//! | `classes` | Keeps every waiter in the right lines |
//! | `gates` | How far one waiter gets |
//! | `blocked` | Paused queues and full groups |
//! | `waiter`, `roll`, `caps`, `line`, `sorted` | The data |

mod admission;
mod blocked;
mod caps;
mod classes;
mod explain;
mod gates;
mod handles;
mod heirs;
mod holders;
#[cfg(feature = "test-hooks")]
mod invariants;
mod line;
mod roll;
mod settings;
mod sorted;
mod state;
mod turns;
mod waiter;

pub(super) use self::admission::Answer;
pub(super) use self::caps::{Grant, ScopeId};
pub(super) use self::heirs::HeirId;
pub(super) use self::state::Scheduler;
pub(super) use self::waiter::{Handle, Request};
