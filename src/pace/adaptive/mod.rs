//! The rule of an adaptive concurrency. `docs/adaptive.md` describes it for users.
//!
//! [`Tuner`] is a pure state machine. It is told when each call begins, and when and how it ends. It
//! answers two questions: how many calls may be in flight, and when the next may start.
//!
//! | File | Job |
//! |---|---|
//! | `search` | Finds the *level*: the concurrency that keeps a short queue in the backend |
//! | `ceiling` | Keeps the concurrency below what the backend refuses |
//! | `pacer` | Keeps the rate below what a quota refuses |
//! | `probes` | Spaces the calls during an outage |
//! | `chain` | Follows which call takes the place of which, to tell a capacity from a quota |
//! | `tolerance`, `independence` | Forgive the overloads that do not depend on the load |
//! | `evidence` | Tells calls from no-ops, and counts overloads since the backend last answered |
//! | `retries` | Learns the time of a real call from the keys that were refused |
//! | `long_calls` | Notices an outage that slow no-ops would hide |
//!
//! Invariants:
//!
//! - The limit is the lower of the level and the ceiling, and always lies within the bounds.
//! - Only a call during which the limit was reached can raise it, so it does not drift while idle.
//! - Every call that begins is ended or paused exactly once.
//! - Nothing here reads a clock, draws a random number or runs user code. So it may run under a mutex,
//!   and a simulation repeats exactly.

mod bounds;
mod call;
mod ceiling;
mod chain;
mod evidence;
mod independence;
mod long_calls;
mod pacer;
mod probes;
mod retries;
mod search;
#[cfg(test)]
mod tests;
mod tolerance;
mod tuner;

pub use self::bounds::Adaptive;
pub(crate) use self::call::{Answer, Call};
pub(crate) use self::tuner::Tuner;
