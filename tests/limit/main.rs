//! The behaviour of `ProvisioningLimit`, `Pool` and `Throttle`.

#![cfg(feature = "limit")]

#[path = "../support/mod.rs"]
mod support;

mod adaptive;
mod against_reference;
#[cfg(feature = "metrics")]
mod budget_metrics;
mod cooperation;
mod foreign_code;
mod heap;
#[cfg(feature = "metrics")]
mod metrics;
mod pool;
mod provisioning;
mod reference;
mod send_sync;
mod throttle;
