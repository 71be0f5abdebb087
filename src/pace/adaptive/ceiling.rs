//! Keeping below what the backend refuses, and leaving room for its other clients.
//!
//! A full backend refuses only the client that tries for more, since the others start a call as soon as
//! one of theirs ends. So a client that is refused gives up a share of its limit for a while. All take
//! free room one call at a time, and the largest give up the most, which evens out their shares.

/// How many calls a rise waits for after one was refused. That grows with each refusal, so a backend
/// at its capacity refuses about one call in a hundred.
const PATIENCE: [usize; 2] = [32, 560];
/// A rise up to this size is taken back at once if the call that it lets in is refused. That costs one
/// refusal, so the next waits only for this many calls times the square root of the limit.
const LARGEST_TRIAL: usize = 2;
const PATIENCE_AFTER_A_TRIAL: f64 = 64.0;
/// The share of its limit that a client gives up, and what is added to it if others take what it gives.
const RELEASE: f64 = 0.015;
const RELEASE_IF_SHARED: f64 = 0.12;
/// In calls. A newcomer gets nothing until somebody gives way, however small all their limits are.
const LEAST_RELEASE: f64 = 0.07;
/// The weight of the last trial in `sharing`.
const SMOOTHING: f64 = 0.2;

/// Once it has been lowered, it rises by steps that double for as long as it is not lowered again.
#[derive(Debug, Default)]
pub(super) struct Ceiling {
    limit: Option<usize>,
    /// The size of the last rise, or zero if it has been lowered since.
    step: usize,
    /// The calls accepted since the last rise, and how many the next waits for.
    accepted: usize,
    patience: usize,
    /// The serial of the first call that took the last room since then.
    trial: Option<u64>,
    /// The limit at which the backend was last found full, and how often of late that has moved.
    full_at: Option<usize>,
    sharing: f64,
    /// Shares of less than one call add up here.
    to_release: f64,
}

impl Ceiling {
    #[inline]
    pub(super) fn limit(&self) -> usize {
        self.limit.unwrap_or(usize::MAX)
    }

    /// Whether its last change was a rise.
    pub(super) fn has_risen(&self) -> bool {
        self.step > 0
    }

    /// For a call that takes the last room.
    pub(super) fn note_full(&mut self, serial: u64) {
        self.trial.get_or_insert(serial);
    }

    /// For a call during which the limit was reached. The ceiling goes once it is above `wanted`.
    pub(super) fn note_accepted(&mut self, wanted: usize) {
        let Some(limit) = self.limit.filter(|&limit| limit < wanted) else { return };
        self.accepted += 1;
        if self.accepted >= limit.max(self.patience) {
            self.step = (2 * self.step).max(1);
            (self.accepted, self.patience, self.trial) = (0, self.patience * 3 / 4, None);
            self.limit = Some(limit.saturating_add(self.step)).filter(|&limit| limit <= wanted);
        }
    }

    /// For a call that was refused. Returns whether it was the trial of a rise, which is then undone.
    pub(super) fn undo_trial(&mut self, serial: u64, min: usize) -> bool {
        let is_trial = self.trial == Some(serial) && (1..=LARGEST_TRIAL).contains(&self.step);
        let Some(limit) = self.limit.filter(|_| is_trial).map(|limit| limit - self.step) else {
            return false;
        };
        if self.step == 1 {
            let has_moved = self.full_at.replace(limit).is_some_and(|last| last != limit);
            self.sharing += SMOOTHING * (f64::from(has_moved) - self.sharing);
            let share = (RELEASE + RELEASE_IF_SHARED * self.sharing) * (limit - 1) as f64;
            self.to_release += if limit > 1 { share.max(LEAST_RELEASE) } else { 0.0 };
        }
        self.lower_to((limit - self.to_release as usize).max(min));
        self.to_release = self.to_release.fract();
        let patience = PATIENCE_AFTER_A_TRIAL * (limit as f64).sqrt();
        self.patience = self.patience.min(patience as usize);
        true
    }

    pub(super) fn lower_to(&mut self, limit: usize) {
        if std::mem::take(&mut self.step) > 0 {
            self.patience = (8 * self.patience).clamp(PATIENCE[0], PATIENCE[1]);
        }
        self.limit = Some(limit);
    }

    /// For when it takes over from the pacer. It waits, so that a quota that is still there shows at this limit.
    pub(super) fn resume_at(&mut self, limit: usize) {
        (self.limit, self.step, self.accepted, self.patience) = (Some(limit), 0, 0, PATIENCE[0]);
    }

    /// For when the overloads that lowered it turn out to have said nothing about the capacity.
    pub(super) fn skip_wait(&mut self) {
        (self.patience, self.sharing) = (0, 0.0);
    }
}
