//! The few keys that stand out, from a scan that takes its mutex a part at a time.

use std::cmp::Reverse;

/// How many rows each list of a snapshot has.
pub(crate) const ROWS: usize = 10;

/// How many keys a snapshot looks at each time it takes a mutex.
#[cfg(not(test))]
pub(crate) const KEYS_PER_LOCK: usize = 256;
#[cfg(test)]
pub(crate) const KEYS_PER_LOCK: usize = 1;

/// The keys with the highest scores.
pub(crate) struct Shortlist<S, K> {
    rows: Vec<(S, K)>,
    /// The score to beat, once the list is full.
    lowest: Option<S>,
}

impl<S: Ord + Copy, K: Clone + Eq> Shortlist<S, K> {
    pub(crate) fn new() -> Self {
        Self { rows: Vec::new(), lowest: None }
    }

    /// It drops no key, so it may be called under a mutex.
    pub(crate) fn offer(&mut self, score: S, key: &K) {
        if self.lowest.is_none_or(|lowest| score > lowest) {
            self.rows.push((score, key.clone()));
        }
    }

    /// To be called between the parts, outside the mutex. A key that moved may have been offered twice.
    pub(crate) fn trim(&mut self) {
        let mut offered = std::mem::take(&mut self.rows);
        offered.sort_by_key(|&(score, _)| Reverse(score));
        for (score, key) in offered {
            if self.rows.len() < ROWS && self.rows.iter().all(|(_, kept)| *kept != key) {
                self.rows.push((score, key));
            }
        }
        self.lowest = self.rows.get(ROWS - 1).map(|&(score, _)| score);
    }

    /// The highest first.
    pub(crate) fn finish(mut self) -> impl Iterator<Item = (S, K)> {
        self.trim();
        self.rows.into_iter()
    }
}
