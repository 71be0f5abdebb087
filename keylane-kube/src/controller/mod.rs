//! The controller.
//!
//! An event comes from a `watch`, and its `source` compares it with the store. `ingest` then
//! updates the limits and the store, and `dispatch` adds the object's key to the work queue. The
//! queue hands the key to a `worker`, which waits until the stores are fresh and calls the
//! reconciler.
//!
//! A module imports only from the rows below its own.
//!
//! | Modules | Job |
//! |---|---|
//! | `builder`, `manager` | Put a controller together, or run several |
//! | `run` | Drives all that follows |
//! | `roles`, `shutdown`, `triggers`, `worker` | Gain and give up objects, stop, follow other kinds, and run one key |
//! | `handle`, `ingest` | Steer from outside, and turn events into changes of limits, store and queue |
//! | `dispatch` | Decides what goes into the queue, and at which priority |
//! | `causes`, `long_runs` | Tell news from echoes and slow loops, and keep runs that hang from stopping the rest |
//! | `freshness`, `last_runs`, `limits` | Keep runs off stale caches, divide deletes among replicas, and keep limits in step |
//! | `objects`, `ownership` | Know which objects there are, and which are this replica's |
//! | `closures` | Confines a panic in user code to its object |
//! | `source`, `watch` | The stores, and the watches that fill them |
//!
//! # Terms
//!
//! | Term | Meaning |
//! |---|---|
//! | run | One call of the queue's handler: a reconcile, a last run, or one that is skipped |
//! | last run | The call of `on_delete` for a deleted object |
//! | revision | A `resourceVersion` that is a number |
//! | partition | The objects that move between replicas together: a shard, or all of them |
//! | in flight | Of an object: its operation is under way, so it counts against a limit |
//! | set aside | Of an object: it does not parse, or user code panics on it |
//! | out of reach | Of a watch: it is refused, or has failed for 10 s |
//! | left behind | Of a watch: it was out of reach, and the controller went on without it |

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
