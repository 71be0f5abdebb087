//! Keeping below what the backend refuses.

/// How many calls a rise waits for after one was refused. That grows with each refusal, so a backend
/// at its capacity refuses about one call in a hundred.
const PATIENCE: [usize; 2] = [32, 560];

/// Once it has been lowered, it rises by steps that double for as long as it is not lowered again.
#[derive(Debug, Default)]
pub(super) struct Ceiling {
    limit: Option<usize>,
    /// The size of the last rise, or zero if it has been lowered since.
    step: usize,
    /// The calls accepted since the last rise, and how many the next waits for.
    accepted: usize,
    patience: usize,
}

impl Ceiling {
    #[inline]
    pub(super) fn limit(&self) -> usize {
        self.limit.unwrap_or(usize::MAX)
    }

    /// For a call during which the limit was reached. The ceiling goes once it is above `wanted`.
    pub(super) fn note_accepted(&mut self, wanted: usize) {
        let Some(limit) = self.limit.filter(|&limit| limit <= wanted) else { return };
        self.accepted += 1;
        if self.accepted >= limit.max(self.patience) {
            self.step = (2 * self.step).max(1);
            (self.accepted, self.patience) = (0, self.patience * 3 / 4);
            self.limit = Some(limit.saturating_add(self.step)).filter(|&limit| limit <= wanted);
        }
    }

    pub(super) fn lower_to(&mut self, limit: usize) {
        if std::mem::take(&mut self.step) > 0 {
            self.patience = (8 * self.patience).clamp(PATIENCE[0], PATIENCE[1]);
        }
        self.limit = Some(limit);
    }

    /// For when the overloads that lowered it turn out to have said nothing about the capacity.
    pub(super) fn hurry(&mut self) {
        self.patience = 0;
    }
}
