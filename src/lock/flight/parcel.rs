//! What the callers of one call share. It is their lane's parcel.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use super::owned::OwnedCall;
use crate::lock::lane::Lane;
use crate::lock::table::{LaneTable, Slot};

pub(super) type Flights<K, V, S> = LaneTable<K, S, Flight<V>>;

pub(super) struct Flight<V> {
    pub(super) cell: Arc<Cell<V>>,
    /// `Some` while the lane's holder is an owned call, and no caller.
    pub(super) owned: Option<Arc<OwnedCall<V>>>,
}

pub(super) struct Cell<V> {
    pub(super) result: OnceLock<V>,
    /// Used only under the shard's mutex. It is here so that a `Flight` is no larger than a lane.
    is_forgotten: AtomicBool,
}

impl<V> Default for Flight<V> {
    fn default() -> Self {
        let cell = Cell { result: OnceLock::new(), is_forgotten: AtomicBool::new(false) };
        Self { cell: Arc::new(cell), owned: None }
    }
}

impl<V> Flight<V> {
    pub(super) fn of(lane: &mut Lane<Self>) -> &mut Self {
        lane.parcel().get_or_insert_default()
    }

    /// Whether a new caller joins this flight.
    #[inline(always)]
    pub(super) fn is_open(slot: &Slot<Self>) -> bool {
        let flight = slot.as_lane().and_then(Lane::peek_parcel);
        flight.is_none_or(|flight| !flight.cell.is_forgotten.load(Ordering::Relaxed))
    }

    pub(super) fn forget(&self) {
        self.cell.is_forgotten.store(true, Ordering::Relaxed);
    }
}
