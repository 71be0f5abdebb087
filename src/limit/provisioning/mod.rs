//! A hard cap on operations in flight.
//!
//! The state has two parts, each behind a mutex. `names` maps each key to its slot or its waiter.
//! `slots` holds the scheduler, which knows no keys, so that permits and a queue's wakers can reach
//! it without the key's type.
//!
//! Invariants:
//!
//! - Mutexes are taken in this order: the keys, the scheduler, a run's link.
//! - Every change to the scheduler ends with a dispatch under the same hold of its mutex. So no caller
//!   sees a free slot that a waiter could have, and no wake-up is lost.
//! - Wakers are woken, and keys are dropped, only after both mutexes are released.
//!
//! | File | Job |
//! |---|---|
//! | `handle`, `scoped`, `snapshot` | The public methods |
//! | `demand`, `ticket`, `permit`, `listing`, `report` | The other public types |
//! | `names` | The keys that hold a slot, wait for one, or have failed |
//! | `runs` | The runs of a holder, which protect its slot from a listing |
//! | `slots`, `gauges` | The scheduler's mutex, and the metrics that are published under it |
//! | `scheduler` | Who gets the next slot |

mod demand;
mod gauges;
mod handle;
mod listing;
mod names;
mod permit;
mod report;
mod runs;
mod scheduler;
mod scoped;
mod slots;
mod snapshot;
mod ticket;

pub use self::demand::Demand;
pub use self::handle::ProvisioningLimit;
pub use self::listing::Listing;
pub use self::permit::{AcquirePermit, Permit};
pub use self::report::Holder;
pub use self::snapshot::{LimitSnapshot, WaitingKey};
pub use self::ticket::{Ticket, Turn};
