//! The lock, and so the election.
//!
//! A key is locked while its Lease exists and has not expired. Every write names the version that
//! it replaces, so whoever takes over an expired Lease proves that it has stood still.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

/// What a lock's Lease stores, beside its standard fields.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LockData {
    /// The start of the key, for people: the Lease's name is a hash.
    pub key: String,
}

/// The extra annotation of a Lease that was vacated: the watermarks for the next holder.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LockExtra {
    #[serde(rename = "note", skip_serializing_if = "Option::is_none")]
    pub watermark: Option<u64>,
    /// By the name of their writer, where a term has several.
    #[serde(rename = "notes", skip_serializing_if = "BTreeMap::is_empty")]
    pub watermarks: BTreeMap<String, u64>,
}

#[derive(Clone, Copy, Debug)]
pub enum Goal<'a> {
    Take,
    Renew,
    Release(&'a LockExtra),
}

/// The state of a key's Lease.
#[derive(Clone, Copy, Debug)]
pub enum Found {
    Nothing,
    Ours,
    /// A vacant Lease has expired at first sight.
    Theirs {
        expiry: Instant,
    },
}

#[derive(Debug, PartialEq)]
pub enum LockWrite<'a> {
    /// Creates or replaces the Lease, with us as its holder.
    Hold,
    /// Replaces it with one that has watermarks and no holder.
    Vacate(&'a LockExtra),
    Delete,
}

/// `None` if there is nothing to write: the key is busy, lost or released already.
pub fn next_write(goal: Goal<'_>, found: Found, now: Instant) -> Option<LockWrite<'_>> {
    match (goal, found) {
        (Goal::Take, Found::Nothing) => Some(LockWrite::Hold),
        (Goal::Take, Found::Theirs { expiry }) => (expiry <= now).then_some(LockWrite::Hold),
        // After a lost reply it is ours since an unknown time. Writing gives a time to count from.
        (Goal::Take | Goal::Renew, Found::Ours) => Some(LockWrite::Hold),
        (Goal::Release(watermarks), Found::Ours) if *watermarks == LockExtra::default() => {
            Some(LockWrite::Delete)
        }
        (Goal::Release(watermarks), Found::Ours) => Some(LockWrite::Vacate(watermarks)),
        (Goal::Renew | Goal::Release(_), Found::Nothing | Found::Theirs { .. }) => None,
    }
}
