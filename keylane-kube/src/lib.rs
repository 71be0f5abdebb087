#![doc = include_str!("../docs/guide.md")]
#![forbid(unsafe_code)]

mod controller;
mod error;
mod finalizer;
mod key;
mod moment;
mod observable;
mod panics;
mod path;
pub mod replicas;
mod retry_after;
mod selector;
mod shrink;
#[cfg(feature = "testing")]
pub mod testing;
mod writes;

#[doc = include_str!("../docs/dependencies.md")]
pub mod dependencies {}
#[doc = include_str!("../docs/faults.md")]
pub mod faults {}
#[doc = include_str!("../docs/fresh-caches.md")]
pub mod fresh_caches {}
#[doc = include_str!("../docs/hand-overs.md")]
pub mod hand_overs {}
#[doc = include_str!("../docs/leases.md")]
pub mod leases {}
#[doc = include_str!("../docs/migration.md")]
pub mod migration {}
#[doc = include_str!("../docs/triggers.md")]
pub mod triggers {}
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
mod readme {}

pub use controller::{
    Controller, ControllerBuilder, FailingRequest, Handle, Health, Index, LimitRules, Manager,
    NotReconciled, Object, Source, with_error_policy,
};
pub use error::Error;
pub use finalizer::finalizer;
pub use key::ObjectKey;
/// The version of keylane that this crate's signatures name.
pub use keylane;
#[doc(no_inline)]
pub use keylane::{Action, Demand, ProvisioningLimit, Share};
pub use writes::{track_writes, wrote};
