//! Keeps limits in step with the objects: through their events in `set`, and through `audit` where
//! no event tells.
//!
//! # Invariants
//!
//! - An object that the store shows in flight has a slot, from before any reconcile can see that
//!   state.
//! - Within one event or list, all that takes room comes before all that frees it.
//! - A slot is freed only if an event shows that its operation has ended, or the server confirms
//!   that it is not in use. A stale store alone frees none.

mod audit;
mod local;
mod population;
mod rules;
mod set;

pub(super) use self::audit::Audit;
pub use self::rules::LimitRules;
pub(super) use self::set::{LimitSettings, Limits, SlotChange};
