//! Runs `ProvisioningLimit`, `Pool` and `Throttle` beside their reference models.

#![no_main]

#[path = "../../tests/limit/reference/mod.rs"]
mod reference;

libfuzzer_sys::fuzz_target!(|script: reference::Script| reference::check(script));
