//! A size that follows a fleet.

use crate::ConfigError;

/// A share of a population, such as "10%, rounded up, at least 1, at most 10".
///
/// ```
/// use keylane::{ProvisioningLimit, Share};
///
/// let share = Share::percent(10)?.at_least(1).at_most(10);
/// assert_eq!([0, 31, 600].map(|nodes| share.of(nodes)), [1, 4, 10]);
///
/// # let (limit, nodes) = (ProvisioningLimit::<u32>::new(0), [(); 31]);
/// limit.set_limit(share.of(nodes.len())); // Again whenever the fleet changes.
/// # Ok::<(), keylane::ConfigError>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[must_use]
pub struct Share {
    percent: u32,
    rounds_up: bool,
    at_least: usize,
    at_most: usize,
}

impl Share {
    /// This many hundredths of the population, rounded up.
    ///
    /// # Errors
    ///
    /// If `percent` is over 100.
    pub fn percent(percent: u32) -> Result<Self, ConfigError> {
        if percent > 100 {
            return Err(ConfigError::new("percent", percent, "be at most 100"));
        }
        Ok(Self { percent, rounds_up: true, at_least: 0, at_most: usize::MAX })
    }

    /// Rounds down, so that a small population gives 0 unless [`at_least`](Self::at_least) is set.
    pub const fn rounded_down(mut self) -> Self {
        self.rounds_up = false;
        self
    }

    /// Gives at least `size`, even for an empty population. An earlier floor holds too.
    pub const fn at_least(mut self, size: usize) -> Self {
        if size > self.at_least {
            self.at_least = size;
        }
        self
    }

    /// Gives at most `size`, even if [`at_least`](Self::at_least) is larger. An earlier cap holds too.
    pub const fn at_most(mut self, size: usize) -> Self {
        if size < self.at_most {
            self.at_most = size;
        }
        self
    }

    /// The size for this population.
    pub fn of(self, population: usize) -> usize {
        let hundredths = population as u128 * u128::from(self.percent);
        let size = if self.rounds_up { hundredths.div_ceil(100) } else { hundredths / 100 };
        (size as usize).max(self.at_least).min(self.at_most)
    }
}
