//! A Kubernetes controller for kube-rs on keylane.

pub mod replicas;
