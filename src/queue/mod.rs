//! The work queue: a pure state machine in [`state`], under a mutex in [`shared`], behind the
//! public [`WorkQueue`].

mod action;
mod builder;
mod get;
mod handle;
mod item;
mod metrics;
#[cfg(test)]
mod models;
mod options;
mod parked;
mod run;
mod shared;
mod shutdown;
mod signal;
mod state;
mod status;

pub use action::{Action, IntoAction};
pub use builder::WorkQueueBuilder;
pub use handle::WorkQueue;
pub use item::Item;
pub use options::{AddOptions, Priority, Refused};
pub use status::{KeyState, KeyStatus, QueueStats};
