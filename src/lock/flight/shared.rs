//! What the callers of one call share. It lives in their lane's hand-off slot.

use std::sync::{Arc, OnceLock};

use super::owned::OwnedCall;
use crate::lock::lane::Lane;
use crate::lock::table::LaneTable;

pub(super) type Flights<K, V, S> = LaneTable<K, S, Flight<V>>;

pub(super) struct Flight<V> {
    pub(super) result: Arc<OnceLock<V>>,
    /// `Some` while the lane's holder is an owned call, and no caller.
    pub(super) owned: Option<Arc<OwnedCall<V>>>,
}

impl<V> Flight<V> {
    pub(super) fn of(lane: &mut Lane<Self>) -> &mut Self {
        lane.handoff().get_or_insert_with(|| Self { result: Arc::default(), owned: None })
    }
}
