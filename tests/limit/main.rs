//! The behaviour of `ProvisioningLimit`, `Pool` and `Throttle`.

#![cfg(feature = "limit")]

#[path = "../support/mod.rs"]
mod support;

mod pool;
mod provisioning;
mod throttle;
