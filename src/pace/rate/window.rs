//! A sliding window, kept as a log of what passed within it.

use std::collections::VecDeque;

use super::budget::Rate;
use crate::collections::shrink::smaller_capacity;
use crate::time::Tick;

#[derive(Debug, Clone, Default)]
pub(crate) struct Window {
    /// One record for each moment at which something passed, oldest first.
    log: VecDeque<Record>,
    /// All the weight that ever passed. It may wrap: only differences are used.
    total: u64,
}

#[derive(Debug, Clone, Copy)]
struct Record {
    at: Tick,
    /// The window's total before this moment, so that a heavy request needs no scan.
    total_before: u64,
}

impl Window {
    /// The earliest moment, from `now` on, at which the window holds at most `weight`.
    pub(super) fn spent_falls_to(&self, weight: u32, rate: &Rate, now: Tick) -> Tick {
        let must_expire = |record: &Record| self.spent_since(record) > weight.into();
        if !self.log.front().is_some_and(must_expire) {
            return now;
        }
        let last_to_expire = self.log[self.log.partition_point(must_expire) - 1];
        last_to_expire.at.after(rate.per).max(now)
    }

    pub(super) fn charge(&mut self, rate: &Rate, weight: u32, now: Tick) {
        self.forget_expired(rate, now);
        if weight > 0 && self.log.back().is_none_or(|last| last.at < now) {
            self.log.push_back(Record { at: now, total_before: self.total });
        }
        self.total = self.total.wrapping_add(weight.into());
    }

    pub(super) fn forget_expired(&mut self, rate: &Rate, now: Tick) {
        while self.log.front().is_some_and(|first| first.at.after(rate.per) <= now) {
            self.log.pop_front();
        }
        if let Some(capacity) = smaller_capacity(self.log.len(), self.log.capacity()) {
            self.log.shrink_to(capacity);
        }
    }

    /// All the weight in the log, expired or not.
    #[cfg(feature = "limit")]
    pub(super) fn spent(&self) -> u32 {
        let spent = self.log.front().map_or(0, |first| self.spent_since(first));
        u32::try_from(spent).unwrap_or(u32::MAX)
    }

    /// Forgets the oldest `weight` of what the log holds.
    #[cfg(feature = "limit")]
    pub(super) fn refund(&mut self, weight: u32) {
        let kept = u64::from(self.spent().saturating_sub(weight));
        while self.log.get(1).is_some_and(|next| self.spent_since(next) >= kept) {
            self.log.pop_front();
        }
        match self.log.front_mut() {
            Some(first) if kept > 0 => first.total_before = self.total.wrapping_sub(kept),
            _ => self.log.clear(),
        }
    }

    fn spent_since(&self, record: &Record) -> u64 {
        self.total.wrapping_sub(record.total_before)
    }
}
