//! The run context: all that joins the queue to the other primitives.
//!
//! While a queue polls a handler or a parked future, it sets one context for the thread. Through it a
//! primitive learns whose call it serves, and says what that run is waiting for. Outside a run there is
//! none, and every function here leaves its caller as it is.
//!
//! | File | Job |
//! |---|---|
//! | `link` | What a queue and the primitives both know of one run |
//! | `relay` | The wakers by which a queue tells a wait from a call |
//! | `current` | The thread's context, and how a queue polls in it |
//! | `waits` | What a primitive calls when it has to wait |
//! | `gate` | How a budget obeys a queue's pause and outage |
//! | `dependent` | What a key depends on, and how a notification reaches it |
//! | `inheritance` | How a run that is in somebody's way gets that one's priority and turn |
//! | `takeover` | How a run gets the lock or the permit that its key was parked on |

mod current;
mod dependent;
mod gate;
mod inheritance;
mod link;
#[cfg(all(test, feature = "queue"))]
mod models;
mod relay;
mod takeover;
mod waits;

#[cfg_attr(not(all(feature = "queue", feature = "limit")), allow(unused_imports))]
pub(crate) use {
    current::{
        RunContext, Successor, Waits, adaptive_run, holds_up_reply, is_set, note_work, run_link,
    },
    dependent::{Dependency, Dependent, Dependents, Epoch},
    gate::CallGate,
    inheritance::{Heirs, LockClaims},
    link::{
        Cohort, Hold, Origin, Queue, RunLink, SharedUsage, Status, Subscription, WaitSite,
        WorkerState,
    },
    takeover::{
        follows_parked_future, hand_over, note_permit, successor, take_over, take_permit_over,
    },
    waits::{Aside, Call, keep_worker, poll_passive, poll_wait},
};

#[cfg(feature = "queue")]
pub use waits::name_wait;
