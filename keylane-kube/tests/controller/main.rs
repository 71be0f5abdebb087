//! The controller, against a real API server. Run with `keylane-kube/test-cluster`.

#[path = "../support/mod.rs"]
mod support;

mod server_records;
