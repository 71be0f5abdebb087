//! The three priorities, and the rule that keeps any of them from starving.

/// Which of those that wait goes first.
///
/// No level starves: while it has somebody who could go, it is passed over at most 9 times in a row.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum Priority {
    /// Background work, such as an initial list or a resync.
    Low,
    /// Events.
    #[default]
    Normal,
    /// Work that others are waiting on, such as a key that was just given a slot.
    High,
}

impl Priority {
    /// In the order of `priority as usize`.
    pub(crate) const ALL: [Self; 3] = [Self::Low, Self::Normal, Self::High];

    /// The highest of the levels that are marked.
    #[inline]
    pub(crate) fn highest(levels: [bool; 3]) -> Option<Self> {
        Self::ALL.into_iter().rfind(|&level| levels[level as usize])
    }
}

/// The most times in a row that a level is passed over.
const PATIENCE: u8 = 9;

/// How many times in a row each level has been passed over. `waiting` says, for each level, whether
/// it has somebody who could go now.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct PassedOver([u8; 3]);

impl PassedOver {
    /// The level to serve next.
    #[inline]
    pub(crate) fn choose(self, waiting: [bool; 3]) -> Option<Priority> {
        self.overdue(waiting).or_else(|| Priority::highest(waiting))
    }

    /// The level that has to be served next for the bound to hold.
    #[inline]
    pub(crate) fn overdue(self, waiting: [bool; 3]) -> Option<Priority> {
        let [low, normal, _] =
            [0, 1, 2].map(|level| if waiting[level] { self.0[level] } else { 0 });
        if low >= PATIENCE {
            Some(Priority::Low)
        } else {
            // Two levels must not reach the bound together, as only one can be served.
            (normal >= PATIENCE || normal.min(low) >= PATIENCE - 1).then_some(Priority::Normal)
        }
    }

    /// Whether a level has been passed over more often than the bound allows.
    #[cfg(feature = "queue")]
    pub(crate) fn is_late(self, level: Priority) -> bool {
        self.0[level as usize] > PATIENCE
    }

    /// As `serve`, but a level that cannot go now keeps its count. Otherwise one whose group is often full
    /// would begin anew each time. It stays short of the bound, which two levels must not reach together.
    #[cfg(feature = "queue")]
    #[inline]
    pub(crate) fn serve_keeping_counts(&mut self, served: Priority, waiting: [bool; 3]) {
        for (times, is_waiting) in self.0.iter_mut().zip(waiting) {
            *times = if is_waiting { times.saturating_add(1) } else { (PATIENCE - 1).min(*times) };
        }
        self.0[served as usize] = 0;
    }

    #[inline]
    pub(crate) fn serve(&mut self, served: Priority, waiting: [bool; 3]) {
        for (level, times) in self.0.iter_mut().enumerate() {
            *times = if waiting[level] && level != served as usize {
                times.saturating_add(1)
            } else {
                0
            };
        }
    }
}
