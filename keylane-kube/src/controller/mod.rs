//! The controller. A module imports only from the rows below its own.
//!
//! | Modules | Job |
//! |---|---|
//! | `builder`, `manager` | Put a controller together, or run several |
//! | `run` | Drives all that follows |
//! | `roles`, `shutdown`, `triggers`, `worker` | Gain and give up objects, stop, follow other kinds, and do what a key is owed |
//! | `handle`, `ingest` | Steer from outside, and turn events into changes of limits, store and queue |
//! | `dispatch` | Decides what goes into the queue, and at which priority |
//! | `causes`, `long_runs` | Tell news from echoes and slow loops, and keep runs that hang from stopping the rest |
//! | `freshness`, `last_runs`, `limits` | Keep runs off stale caches, divide deletes among replicas, and keep limits in step |
//! | `objects`, `ownership` | Which objects there are, and which are this replica's |
//! | `closures` | Confines a panic of the user's to its object |
//! | `source`, `watch` | The stores, and the watches that fill them |

mod builder;
mod causes;
mod closures;
mod dispatch;
mod failure;
mod freshness;
mod handle;
mod health;
mod ingest;
mod last_runs;
mod limits;
mod long_runs;
mod manager;
#[cfg(feature = "metrics")]
mod metrics;
mod object;
mod objects;
mod ownership;
mod roles;
mod run;
mod shutdown;
mod sleep;
mod source;
mod triggers;
mod watch;
mod watched;
mod worker;

pub use builder::ControllerBuilder;
pub use failure::with_error_policy;
pub use handle::{Handle, NotReconciled};
pub use health::{FailingRequest, Health};
pub use limits::LimitRules;
pub use manager::Manager;
pub use object::Object;
pub use run::Controller;
pub use source::{Index, Source};
