//! A waiter's place in a limit's line, and what it lacks.

use std::fmt;

use super::Cause;

/// Why a key has no slot of a [`ProvisioningLimit`](crate::ProvisioningLimit) yet.
///
/// It displays as one line:
///
/// ```text
/// number 14 of 980 in line for the limit "ironic", whose zone "eu-1" has 3 of 3 in use
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Holdup {
    /// [`Limit`](Cause::Limit), [`TooLarge`](Cause::TooLarge),
    /// [`FailureBudget`](Cause::FailureBudget) or [`CannotRun`](Cause::CannotRun).
    pub cause: Cause,
    /// The limit's name, if it has one.
    pub limit_name: Option<String>,
    /// The key's number in line, from 1, by priority, tenant's share and age. Keys in other scopes count
    /// too, so it may be served sooner.
    pub number: usize,
    /// How many are in line.
    pub waiting: usize,
    /// The scope that stops it, if it is a scope that does.
    pub scope: Option<ScopeUsage>,
    /// A clause that follows the limit's name.
    #[cfg_attr(feature = "serde", serde(rename = "detail"))]
    pub(crate) clause: String,
}

/// One scope, from [`scopes`](crate::ProvisioningLimit::scopes) or in a [`Holdup`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct ScopeUsage {
    /// Its kind, such as `"zone"`.
    pub kind: &'static str,
    /// Its name, such as `"eu-1"`.
    pub name: String,
    /// Its own cap or else its kind's, and `usize::MAX` if there is neither.
    pub limit: usize,
    /// The weight that is held or set aside in it.
    pub in_use: usize,
    /// How many waiting keys name it, whatever holds them up.
    pub waiting: usize,
}

impl Holdup {
    /// Whether the demand is larger than a cap, so that it waits until that cap is raised.
    pub fn is_too_large(&self) -> bool {
        self.cause == Cause::TooLarge
    }
}

impl fmt::Display for Holdup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "number {} of {} in line for the limit", self.number, self.waiting)?;
        if let Some(name) = &self.limit_name {
            write!(f, " {name:?}")?;
        }
        write!(f, ", {}", self.clause)
    }
}
