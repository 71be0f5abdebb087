//! Finds out what a program has written, and tells the controllers whose caches may lack it.
//!
//! `layer` reads each write off a client, `intent` reads its request, and `report` takes it to its
//! observers. What a write means for a cache is for the controller's `freshness` to say.

mod intent;
mod layer;
mod report;

pub(crate) use intent::{Intent, Reach};
pub use layer::track_writes;
pub use report::wrote;
pub(crate) use report::{Cached, Effect, Observer, Route, Write, report, scope};
