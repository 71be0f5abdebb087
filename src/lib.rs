//! Concurrency primitives for controllers: programs that drive thousands of hosts, disks or VMs
//! towards a wanted state through a slow, rate-limited backend.
//!
//! This page shows a lock, then a whole small controller, and then how to choose among the rest. The
//! [`guide`] goes on with failures, restarts and tests.
//!
//! # A lock for each key
//!
//! A cloud often allows only one update of a VM at a time. One mutex for all VMs would make unrelated
//! VMs wait for each other. A [`KeyedMutex`] has a mutex for every key, and a key takes memory only while
//! it is held or awaited.
//!
//! ```
//! use std::time::Duration;
//! use keylane::KeyedMutex;
//! use tokio::time::{Instant, sleep};
//!
//! async fn attach_disk(vms: &KeyedMutex<String>, vm: &str) {
//!     let _guard = vms.lock_ref(vm).await; // Held until the end of the function.
//!     sleep(Duration::from_secs(60)).await; // The call to the cloud.
//! }
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() {
//! let (vms, start) = (KeyedMutex::new(), Instant::now());
//! tokio::join!(attach_disk(&vms, "vm-1"), attach_disk(&vms, "vm-1"), attach_disk(&vms, "vm-2"));
//!
//! // The two disks of vm-1 took turns, and vm-2 waited for neither.
//! assert_eq!(start.elapsed(), Duration::from_secs(120));
//! # }
//! ```
//!
//! # A small controller
//!
//! A controller does not act on each event. It adds the event's *key* to a [`WorkQueue`], which merges
//! repeated adds and never runs one key twice at once. For each key that is due, the queue calls your
//! *handler*. The handler looks at the object as it is now, takes one step, and returns an [`Action`] that
//! says what happens next. One such call is a *run*.
//!
//! This controller boots 100 hosts, of which at most 20 may be booting at once. A boot spans many runs, so
//! no guard can hold its place under that cap. A [`ProvisioningLimit`] keeps a *slot* under the host's key instead.
//!
//! ```
//! # #[cfg(not(all(feature = "queue", feature = "limit")))] fn main() {}
//! # #[cfg(all(feature = "queue", feature = "limit"))] fn main() { controller::main().unwrap() }
//! # #[cfg(all(feature = "queue", feature = "limit"))] mod controller {
//! use std::io;
//! use std::time::Duration;
//! use keylane::{Action, ProvisioningLimit, WorkQueue};
//!
//! # use tokio::time::Instant;
//! # #[derive(Clone, Default)]
//! # struct Cloud(std::sync::Arc<std::sync::Mutex<std::collections::HashMap<u32, Instant>>>);
//! # impl Cloud {
//! #     async fn state(&self, host: u32) -> io::Result<State> {
//! #         Ok(match self.0.lock().unwrap().get(&host) {
//! #             None => State::Off,
//! #             Some(began) if began.elapsed().as_secs() < 600 => State::Booting,
//! #             Some(_) => State::Ready,
//! #         })
//! #     }
//! #     async fn boot(&self, host: u32) -> io::Result<()> {
//! #         self.0.lock().unwrap().insert(host, Instant::now());
//! #         Ok(())
//! #     }
//! #     fn count_ready(&self) -> usize {
//! #         self.0.lock().unwrap().values().filter(|began| began.elapsed().as_secs() >= 600).count()
//! #     }
//! # }
//! enum State { Off, Booting, Ready }
//!
//! // `Cloud` is your own client. An `Err` runs the key again, after a backoff.
//! async fn reconcile(host: u32, cloud: Cloud, slots: ProvisioningLimit<u32>) -> io::Result<Action> {
//!     let look_again = Action::requeue_after(Duration::from_secs(10));
//!     match cloud.state(host).await? {
//!         State::Off => {
//!             if let Err(ticket) = slots.admit(host) {
//!                 // The key runs again when a slot is free. Meanwhile it takes no worker.
//!                 return Ok(Action::wait_for(ticket));
//!             }
//!             cloud.boot(host).await?;
//!             Ok(look_again)
//!         }
//!         State::Booting => Ok(look_again),
//!         State::Ready => {
//!             slots.release(&host);
//!             Ok(Action::done())
//!         }
//!     }
//! }
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # pub async fn main() -> Result<(), keylane::ConfigError> {
//! # let cloud = Cloud::default();
//! let queue = WorkQueue::builder().concurrency(8).build()?; // At most 8 runs at once.
//! let (client, slots) = (cloud.clone(), ProvisioningLimit::new(20));
//! tokio::spawn(queue.run_owned(move |host| reconcile(host, client.clone(), slots.clone())));
//!
//! // A real controller adds a key on every event, for as long as it lives.
//! (0..100).for_each(|host| queue.add(host));
//! queue.idle().await;
//! assert_eq!(cloud.count_ready(), 100);
//! # Ok(())
//! # }
//! # }
//! ```
//!
//! If a boot can fail, or the process can restart during one, follow the guide's
//! [recipe for a long operation](guide#a-long-operation). For a Kubernetes operator, the crate `keylane-kube`
//! feeds the queue from watches.
//!
//! # How to choose
//!
//! | You need | Take | Feature |
//! |---|---|---|
//! | One task at a time for each key | [`KeyedMutex`] | |
//! | Readers or a writer for each key, or `n` at a time | [`KeyedRwLock`], [`KeyedSemaphore`] | |
//! | A value for each key, locked across an `.await` | [`KeyedMap`] | |
//! | One call for all who ask about a key at once | [`SingleFlight`] | |
//! | To wait for another key's state, or to run again when it changes | [`KeyedNotify`] | |
//! | Many requests for one key in one backend call | [`Batcher`] | `batch` |
//! | To reconcile objects, with merging, priorities, tenants and backoff | [`WorkQueue`] | `queue` |
//! | To wait inside a handler, and leave its worker to other keys | [`step_aside`] | `queue` |
//! | To know why a key is stuck | [`WorkQueue::explain`] | `queue` |
//! | At most `n` long operations, in all and in each zone, also across a restart | [`ProvisioningLimit`] | `limit` |
//! | To know how many machines to start, and which to stop | [`Pool`] | `limit` |
//! | A concurrency that finds the backend's capacity | [`Adaptive`], [`AdaptiveLimit`] | `queue`, `limit` |
//! | To stay within request budgets | [`Throttle`] | `limit` |
//!
//! Where several would do, the guide compares them:
//!
//! - [`group_by`, a `KeyedSemaphore` or a scope](guide#capping-work-for-each-vm-zone-or-account)
//! - [The queue's `rate` or a `Throttle`](guide#staying-within-a-request-budget)
//! - [The ways to report a 429](guide#when-the-backend-answers-429)
//! - [`requeue_after`, `advance_after` or `retry_after`](guide#which-action-to-return)
//!
//! The features in the table are on by default. The feature `metrics` makes named queues and limits report
//! through the `metrics` crate. With `serde`, explanations and snapshots serialize, with durations as seconds.
//! The modules group the types by primitive, and every type can also be named from the root.
//!
//! # What holds throughout
//!
//! - Two keys never wait for each other because of a hash or a shard.
//! - Cancellation, a panic, a timeout and a shutdown lose no key, permit or wake-up.
//! - Memory follows the live keys, down as well as up.
//! - Time is `tokio::time`, so a test on a paused clock plays hours in milliseconds. No `Duration`
//!   is too large: one that is too far away means never.
//! - Only [`WorkQueue::run`], [`run_owned`](WorkQueue::run_owned), [`Action::wait_for`] and [`Batcher`] spawn tasks.
//! - A key's `Drop`, and a waker, may call back into the primitive. A key's `Eq` and `Clone` may not.

#![forbid(unsafe_code)]
#![cfg_attr(docsrs, feature(doc_cfg))]
// The overview links to every feature.
#![cfg_attr(
    not(all(feature = "queue", feature = "limit", feature = "batch")),
    allow(rustdoc::broken_intra_doc_links)
)]
// The shared modules serve every feature, and only the test hooks call the checks of invariants. A build
// with all of them finds dead code.
#![cfg_attr(
    not(all(feature = "queue", feature = "limit", feature = "batch", feature = "test-hooks")),
    allow(dead_code)
)]

#[macro_use]
mod macros;

#[cfg(feature = "batch")]
pub mod batch;
mod collections;
#[cfg_attr(not(any(feature = "queue", feature = "limit")), path = "context/absent.rs")]
mod context;
mod coop;
#[cfg(any(feature = "queue", feature = "limit", feature = "batch"))]
mod error;
mod explain;
mod hash;
#[cfg(feature = "limit")]
pub mod limit;
pub mod lock;
pub mod notify;
#[cfg(any(feature = "queue", feature = "limit"))]
pub mod pace;
#[cfg(feature = "queue")]
pub mod queue;
mod sync;
#[cfg(feature = "limit")]
pub mod throttle;
mod time;
#[cfg(feature = "limit")]
mod wait_queue;

#[cfg(feature = "batch")]
pub use batch::*;
#[cfg(any(feature = "queue", feature = "limit", feature = "batch"))]
pub use error::ConfigError;
pub use hash::{DefaultHashBuilder, DefaultHasher};
#[cfg(feature = "limit")]
pub use limit::*;
pub use lock::*;
pub use notify::*;
#[cfg(any(feature = "queue", feature = "limit"))]
pub use pace::*;
#[cfg(feature = "queue")]
pub use queue::*;
#[cfg(feature = "limit")]
pub use throttle::*;

#[cfg(all(doc, feature = "queue", feature = "limit"))]
#[doc = include_str!("../docs/guide.md")]
pub mod guide {}

/// The code of the other pages runs as doctests too.
#[cfg(all(doctest, feature = "queue", feature = "limit", feature = "batch"))]
mod pages {
    #[doc = include_str!("../README.md")]
    mod readme {}
    #[doc = include_str!("../docs/monitoring.md")]
    mod monitoring {}
    #[doc = include_str!("../docs/scenarios.md")]
    mod scenarios {}
}
