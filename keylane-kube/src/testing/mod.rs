//! Finds an operator's crash and staleness bugs, on a Kubernetes API server in memory.
//!
#![doc = include_str!("../../docs/testing.md")]

mod definitions;
mod discovery;
mod explore;
mod fields;
mod garbage;
mod json;
mod kinds;
mod link;
mod refusal;
mod request;
mod selector;
mod server;
mod state;
mod storage;
mod verbs;
mod view;
mod watch;

pub use self::explore::{Failure, Report, Trial, explore};
pub use self::link::{Fault, Link};
pub use self::request::{Request, Verb};
pub use self::server::{ApiServer, Revision};
pub use self::state::Answered;
