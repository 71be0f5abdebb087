//! Loom models. Each runs under every interleaving, unless it states a bound on preemptions.
//!
//! A lost wake-up leaves a thread blocked for good, which loom reports as a deadlock.

mod parked;
mod pool;
mod provisioning;
mod queue;
mod runs;
mod scopes;
