//! What some queues keep for every key, and others for none.

use super::entry::{Id, LabelIds, Stamps};
use super::ring::Ring;

/// Each ring gains and loses its values in step with the entries, so they have the same ids.
pub(super) struct Columns {
    pub(super) stamps: Option<Ring<Stamps>>,
    pub(super) labels: Option<Ring<LabelIds>>,
}

impl Columns {
    pub(super) fn new(keeps_times: bool, has_labels: bool) -> Option<Box<Self>> {
        let (stamps, labels) = (keeps_times.then(Ring::new), has_labels.then(Ring::new));
        (keeps_times || has_labels).then(|| Box::new(Self { stamps, labels }))
    }

    #[inline(never)]
    pub(super) fn push(&mut self, labels: LabelIds) {
        self.stamps.as_mut().map(|ring| ring.push(Stamps::default()));
        self.labels.as_mut().map(|ring| ring.push(labels));
    }

    #[inline(never)]
    pub(super) fn remove(&mut self, id: Id) {
        self.stamps.as_mut().map(|ring| ring.remove(id));
        self.labels.as_mut().map(|ring| ring.remove(id));
    }

    pub(super) fn check_len(&self, len: usize) {
        assert!(self.stamps.as_ref().is_none_or(|ring| ring.len() == len));
        assert!(self.labels.as_ref().is_none_or(|ring| ring.len() == len));
    }
}
