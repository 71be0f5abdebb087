//! Keeps limits in step with the objects: through their events in `set`, and through `audit` where no
//! event tells.

mod audit;
mod local;
mod population;
mod rules;
mod set;

pub(super) use self::audit::Audit;
pub use self::rules::LimitRules;
pub(super) use self::set::{LimitSettings, Limits, SlotChange};
