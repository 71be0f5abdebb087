//! A work queue: keys go in on every event, and come out merged, ordered and paced.
//!
//! ```
//! use keylane::{Action, WorkQueue};
//!
//! let queue = WorkQueue::new();
//! ["vm-1", "vm-2", "vm-1"].into_iter().for_each(|vm| queue.add(vm));
//! assert_eq!(queue.len(), 2); // The two adds of vm-1 have merged.
//!
//! let item = queue.try_get().unwrap(); // `run` does this for a handler.
//! assert_eq!(*item.key(), "vm-1");
//! item.finish(Action::done());
//! ```

// Imports point downwards: `builder` and `handle` are the public queue, `runtime` has the mutex and the
// tasks, `state` the rules and `store` the keys. The other files are data types, which any of those use.
mod action;
mod aside;
mod builder;
mod explanation;
mod handle;
#[cfg(test)]
mod models;
mod options;
mod outcome;
mod parked;
mod reply;
mod run_end;
mod runtime;
mod settings;
mod snapshot;
mod state;
mod status;
mod store;
mod superseded;

pub use action::{Action, IntoAction};
pub use aside::{interruption, step_aside};
pub use builder::WorkQueueBuilder;
pub use explanation::{Explanation, LastRun};
pub use handle::WorkQueue;
pub use options::{AddOptions, Refused};
pub use outcome::Outcome;
pub use reply::NotRun;
pub use run_end::RunEnd;
pub use runtime::Item;
pub use snapshot::{ExplainedKey, QueueSnapshot};
pub use status::{KeyState, KeyStatus, QueueStats};
pub use superseded::superseded;

pub use crate::context::name_wait;
pub use crate::explain::{Cause, Holdup, ScopeUsage};
pub use crate::pace::Priority;
