//! Finds out what a program has written, and tells the controllers whose caches may lack it.
//!
//! `layer` reads each write off a client, `intent` reads its request, and `report` takes it to its
//! observers. The controller's `freshness` decides what a write means for a cache. `refusals`
//! sends each request on, and tells an adaptive queue of those that the server refuses.
//!
//! A write is reported before its caller gets the reply, so a run cannot end with a write
//! unreported. One whose future is dropped is reported as unanswered.

mod intent;
mod layer;
mod refusals;
mod report;

pub(crate) use intent::{Intent, Reach};
pub use layer::track_writes;
pub use report::wrote;
pub(crate) use report::{Cached, Effect, Observer, Route, Write, report, scope};
