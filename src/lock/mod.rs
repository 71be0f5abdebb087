//! Keyed locks.
