//! What all shards of one limit share.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::backend::START;
use super::series::{Figures, Gauges, Series};
use crate::pace::adaptive::Adaptive;
use crate::sync::AtomicUsize;
use crate::time::Clock;

pub(super) struct Common {
    pub(super) bounds: Adaptive,
    /// The limit of a new backend.
    pub(super) first_limit: usize,
    pub(super) clock: Clock,
    pub(super) name: Option<Arc<str>>,
    pub(super) series: Series,
    gauges: Option<Gauges>,
    /// Zero or one. It guards no other data, so it orders no memory.
    has_seen_success: AtomicUsize,
}

impl Common {
    pub(super) fn new(bounds: Adaptive, name: Option<&str>) -> Self {
        Self {
            bounds,
            first_limit: bounds.clamp(START),
            clock: Clock::new(),
            name: name.map(Arc::from),
            series: Series::new(name),
            gauges: name.map(Gauges::new),
            has_seen_success: AtomicUsize::new(0),
        }
    }

    /// Until a caller has reported a success, a dropped permit may just as well be one.
    #[inline]
    pub(super) fn has_seen_success(&self) -> bool {
        self.has_seen_success.load(Relaxed) > 0
    }

    /// It writes only once, so that all cores keep their copy of the cache line.
    #[inline]
    pub(super) fn note_success(&self) {
        if !self.has_seen_success() {
            self.has_seen_success.store(1, Relaxed);
        }
    }

    #[inline]
    pub(super) fn has_gauges(&self) -> bool {
        self.gauges.is_some()
    }

    /// Changes one backend's part of the gauges. Call it under that backend's mutex.
    #[inline]
    pub(super) fn report(&self, from: Figures, to: Figures) {
        if let Some(gauges) = &self.gauges {
            gauges.change(from, to);
        }
    }

    #[inline]
    pub(super) fn figures_of_lone_call(&self) -> Figures {
        Figures::new(self.first_limit, 1, false)
    }
}
