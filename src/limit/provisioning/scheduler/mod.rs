//! Decides who gets the next slot. It is a state machine that runs under the limit's mutex. It reads no
//! clock and knows no keys.
//!
//! A *waiter* is a key or a permit that was refused. It has a *rank*: its priority, then its tenant's
//! share, then its age. It must pass several *constraints* at once: its scopes must be active, each
//! must have room, and so must the whole limit. Each constraint has a wait queue in rank order. A
//! waiter that passes them all gets an *offer*: its demand counts as in use, and it is woken to
//! claim the slot.
//!
//! A step is any number of changes, followed by [`Scheduler::dispatch`]. After each step:
//!
//! - No waiter could be given an offer.
//! - The weight in use is that of the holders and the offers. Only an adoption or a lowered cap takes
//!   it over a cap, and an offer is claimed only if it still fits.
//! - Waiters with the same demand, priority, tenant and cohort form one *class*, of which only the
//!   first is in any wait queue. So a step's cost does not grow with the length of a class.
//!
//! | File | Job |
//! |---|---|
//! | `admission` | Follows a waiter from its request to its slot |
//! | `handles` | What keeps a waiter alive: its tickets, and the link to its key's queue |
//! | `holders`, `heirs` | The slots that are held, and the runs that inherit the waiters' priority |
//! | `settings`, `explain`, `invariants` | Changing the caps, reading the state, and checking it |
//! | `activations` | Which scopes may have holders |
//! | `classes` | Keeps each class in the right wait queues |
//! | `constraints` | Which constraint stops one waiter |
//! | `nesting` | Which kinds of scope lie within which |
//! | `blocked` | Paused queues and full groups |
//! | `state`, `waiter`, `backlogs`, `caps`, `class_queue`, `sorted` | The data |

mod activations;
mod admission;
mod backlogs;
mod blocked;
mod caps;
mod class_queue;
mod classes;
mod constraints;
mod explain;
mod handles;
mod heirs;
mod holders;
#[cfg(feature = "test-hooks")]
mod invariants;
mod nesting;
mod settings;
mod sorted;
mod state;
mod waiter;

pub(super) use self::admission::Answer;
pub(super) use self::caps::{Grant, ScopeId};
pub(super) use self::heirs::HeirId;
pub(super) use self::state::Scheduler;
pub(super) use self::waiter::{Handle, Request};
