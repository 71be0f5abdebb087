//! The tenants in one wait queue, by how much of their work queue's workers they have had.

use std::collections::{BTreeMap, BTreeSet};

use crate::Priority;
use crate::context::SharedUsage;
use crate::pace::rank::TenantKey;

/// A tenant's key in the order is brought up to date only when it comes to the front. That is
/// enough, since a stale key is too low.
#[derive(Default)]
pub(super) struct Usages {
    /// Each with its key in `uninvited`.
    of_tenant: BTreeMap<(Priority, TenantKey), (SharedUsage, u64)>,
    /// By priority, queue, usage and id, those that have not been invited since they were last polled.
    uninvited: BTreeSet<(Priority, u64, u64, u32)>,
}

impl Usages {
    /// Makes the tenant one that can be invited.
    pub(super) fn insert(&mut self, priority: Priority, tenant: TenantKey, usage: &SharedUsage) {
        let new = || (usage.clone(), usage.get(priority));
        let (_, key) = self.of_tenant.entry((priority, tenant)).or_insert_with(new);
        self.uninvited.insert((priority, tenant.queue, *key, tenant.id));
    }

    pub(super) fn remove(&mut self, priority: Priority, tenant: TenantKey) {
        if let Some((_, key)) = self.of_tenant.remove(&(priority, tenant)) {
            self.uninvited.remove(&(priority, tenant.queue, key, tenant.id));
        }
    }

    /// The tenant of the same queue that has had the least, if that is less than `rival` has had.
    pub(super) fn invite_next(
        &mut self,
        priority: Priority,
        rival: TenantKey,
    ) -> Option<TenantKey> {
        let (queue, most) = (rival.queue, self.of_tenant.get(&(priority, rival))?.0.get(priority));
        loop {
            let all = (priority, queue, 0, 0)..(priority, queue, most, 0);
            let first @ (.., id) = *self.uninvited.range(all).next()?;
            self.uninvited.remove(&first);
            let (usage, key) = self.of_tenant.get_mut(&(priority, TenantKey { queue, id }))?;
            if std::mem::replace(key, usage.get(priority)) >= *key {
                return Some(TenantKey { queue, id });
            }
            self.uninvited.insert((priority, queue, *key, id));
        }
    }
}
