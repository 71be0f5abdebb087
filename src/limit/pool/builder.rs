//! [`PoolBuilder`].

use std::fmt;
use std::marker::PhantomData;

use super::bounds::Bounds;
use super::handle::Pool;
use crate::ConfigError;

/// The settings of a new [`Pool`], from [`Pool::builder`]. All are in units of weight.
#[must_use = "a builder does nothing until it is built"]
pub struct PoolBuilder<K> {
    bounds: Bounds,
    keys: PhantomData<fn() -> K>,
}

impl<K> Pool<K> {
    /// The settings for a pool in which at most `max` weight is requested or running.
    pub fn builder(max: u64) -> PoolBuilder<K> {
        PoolBuilder::new(max)
    }
}

impl<K> PoolBuilder<K> {
    pub(super) fn new(max: u64) -> Self {
        Self { bounds: Bounds::up_to(max), keys: PhantomData }
    }

    /// The least that should be running, whatever the demand. The default is 0.
    pub fn min(mut self, min: u64) -> Self {
        self.bounds.min = min;
        self
    }

    /// The most that may exist in any phase, stopping too: what the backend has room for.
    ///
    /// By default it follows `max`, so a stopping member holds up a new one.
    pub fn quota(mut self, quota: u64) -> Self {
        self.bounds.quota = Some(quota);
        self
    }

    /// How much to start beyond the demand while the demand is not yet served. The default is 0.
    ///
    /// The first members to come up then serve it, and the stragglers are
    /// [surplus](Pool::surplus). Spares cost requests, so under a tight request budget they can
    /// lengthen the wait that they were meant to cut.
    ///
    /// Spares count against `max` and `quota`, so leave room for them.
    pub fn spare(mut self, spare: u64) -> Self {
        self.bounds.spare = spare;
        self
    }

    /// Builds an empty pool.
    ///
    /// # Errors
    ///
    /// If `min` is above `max`.
    pub fn build(self) -> Result<Pool<K>, ConfigError> {
        self.bounds.check_min(self.bounds.min)?;
        Ok(Pool::with_bounds(self.bounds))
    }
}

impl<K> Clone for PoolBuilder<K> {
    fn clone(&self) -> Self {
        Self { bounds: self.bounds, keys: PhantomData }
    }
}

impl<K> fmt::Debug for PoolBuilder<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Bounds { min, max, quota, spare } = &self.bounds;
        f.debug_struct("PoolBuilder")
            .field("min", min)
            .field("max", max)
            .field("quota", quota)
            .field("spare", spare)
            .finish()
    }
}
