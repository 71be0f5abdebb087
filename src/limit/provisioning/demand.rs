//! What a key asks of a limit.

use crate::Priority;

/// What a key needs of a [`ProvisioningLimit`](crate::ProvisioningLimit): a weight against the
/// whole limit, a weight in each of its scopes, and a priority.
///
/// A *scope* is a part of the fleet with a cap of its own, such as the zone `"eu-1"`. Its *kind*,
/// here `"zone"`, is what [`set_scope_limit`](crate::ProvisioningLimit::set_scope_limit) caps.
///
/// ```
/// use keylane::{Demand, Priority};
///
/// let vcpus = 16;
/// let repair = Demand::new()
///     .scope("zone", "eu-1", 1)
///     .scope("region", "eu", vcpus)
///     .priority(Priority::High);
/// ```
///
/// A weight of 0 takes no room. It still waits its turn, and a cap of 0 still refuses it.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[must_use = "a demand does nothing until a key is admitted with it"]
pub struct Demand {
    /// Sorted by kind and name, each once.
    pub(super) scopes: Vec<(&'static str, String, usize)>,
    pub(super) weight: usize,
    pub(super) priority: Option<Priority>,
}

impl Demand {
    pub(super) const PLAIN: &'static Self = &Self::new();

    /// A weight of 1 against the whole limit, no scope, and the priority of the run that asks.
    pub const fn new() -> Self {
        Self { scopes: Vec::new(), weight: 1, priority: None }
    }

    /// Also needs `weight` in the scope of this kind and name.
    ///
    /// The order of the calls does not matter. The weights of a scope that is named twice add up.
    pub fn scope(mut self, kind: &'static str, name: impl Into<String>, weight: usize) -> Self {
        let name = name.into();
        match self.scopes.binary_search_by(|it| (it.0, &it.1).cmp(&(kind, &name))) {
            Ok(known) => self.scopes[known].2 = self.scopes[known].2.saturating_add(weight),
            Err(position) => self.scopes.insert(position, (kind, name, weight)),
        }
        self
    }

    /// Sets the weight against the whole limit.
    pub fn weight(mut self, weight: usize) -> Self {
        self.weight = weight;
        self
    }

    /// Sets the priority in the wait queue, in place of the run's. It takes no slot from a holder.
    pub fn priority(mut self, priority: Priority) -> Self {
        self.priority = Some(priority);
        self
    }

    /// `None` for the demand of a plain `admit`, which has a shorter path.
    pub(super) fn unless_plain(&self) -> Option<&Self> {
        Some(self).filter(|demand| **demand != Self::new())
    }
}

impl Default for Demand {
    fn default() -> Self {
        Self::new()
    }
}
