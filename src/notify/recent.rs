//! The latest notifications, for a run that states a dependency after it has read the state.
//!
//! Nobody was subscribed when such a notification came, so it has to be found here. Only so many are kept.
//! Where they do not reach back to the start of the run, the answer is "perhaps", which costs one run.

use std::collections::VecDeque;

use crate::context::Epoch;

const KEPT: usize = if cfg!(test) { 1 } else { 256 };

#[derive(Default)]
pub(super) struct Recent {
    /// With the hashes of their keys, oldest first.
    notifications: VecDeque<(Epoch, u64)>,
    /// That of the latest one that is no longer kept.
    forgotten: Epoch,
}

impl Recent {
    pub(super) fn record(&mut self, hash: u64) {
        if self.notifications.len() == KEPT {
            self.forgotten = self.notifications.pop_front().map_or(self.forgotten, |it| it.0);
        }
        self.notifications.push_back((Epoch::advance(), hash));
    }

    pub(super) fn may_include(&self, hash: u64, since: Epoch) -> bool {
        let mut later = self.notifications.iter().rev().take_while(|it| it.0 > since);
        self.forgotten > since || later.any(|it| it.1 == hash)
    }
}
