//! Leases as everything here uses them: written by compare-and-swap, read through a watch.

mod api;
mod format;
mod mirror;

pub(super) use format::{Family, Kind, Stored, held_by};
pub(super) use mirror::{Mirror, View};
