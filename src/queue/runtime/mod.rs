//! The state machine at work: its mutex, who is woken after each step, and the tasks of the runs.

mod back_off;
pub(super) mod dispatch;
mod driver;
mod get;
mod getters;
mod guard;
mod hooks;
mod item;
mod metrics;
mod reporting;
mod runner;
#[cfg(feature = "metrics")]
mod series;
mod shared;
mod sleeper;
mod task;
pub(super) mod workers;

pub use self::item::Item;
pub(super) use self::{get::Get, hooks::Hooks, metrics::Series, shared::Shared};
