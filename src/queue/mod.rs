//! A work queue: keys go in on every event, and come out merged, ordered and paced.

// From the bottom up: `store` holds the keys, `state` has the rules, `shared` puts them under a
// mutex, and `handle` is the public queue.
mod action;
mod aside;
mod bell;
mod builder;
mod event;
mod explanation;
mod get;
mod getters;
mod handle;
mod item;
mod metrics;
#[cfg(test)]
mod models;
mod options;
mod outcome;
mod parked;
mod reply;
mod run;
mod run_end;
mod settings;
mod shared;
mod shutdown;
mod signal;
mod snapshot;
mod state;
mod status;
mod store;
mod task;
mod tuning;
mod workers;

pub use action::{Action, IntoAction};
pub use aside::step_aside;
pub use builder::WorkQueueBuilder;
pub use explanation::{Explanation, LastRun};
pub use handle::WorkQueue;
pub use item::Item;
pub use options::{AddOptions, Refused};
pub use outcome::Outcome;
pub use reply::NotRun;
pub use run_end::RunEnd;
pub use snapshot::{ExplainedKey, QueueSnapshot};
pub use status::{KeyState, KeyStatus, QueueStats};

pub use crate::explain::{Cause, Holdup, ScopeUsage};
pub use crate::pace::Priority;
