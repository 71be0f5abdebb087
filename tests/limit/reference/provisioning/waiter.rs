//! A waiter of the reference, and the lines that it stands in.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use keylane::Priority;

pub const PRIORITIES: [Priority; 3] = [Priority::Low, Priority::Normal, Priority::High];

pub type Kind = &'static str;
/// A kind and a name.
pub type Scope = (Kind, u8);
pub const WHOLE: Scope = ("", 0);

/// The line for a kind's turns goes by a name that no scope has.
pub fn turn_of(kind: Kind) -> Scope {
    (kind, u8::MAX)
}

#[derive(Debug, Clone, PartialEq)]
pub struct Needs {
    /// Sorted, and then the whole limit.
    pub weights: Vec<(Scope, usize)>,
    pub priority: Priority,
}

impl Needs {
    pub fn plain() -> Self {
        Self { weights: vec![(WHOLE, 1)], priority: Priority::Normal }
    }

    pub fn scope_of(&self, kind: Kind) -> Option<Scope> {
        self.weights.iter().map(|it| it.0).find(|scope| scope.0 == kind)
    }
}

/// One stay in the line, named by the step at which it began.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Place {
    pub step: usize,
    pub key: Option<u8>,
}

#[derive(Clone)]
pub struct Waiter {
    pub place: Place,
    pub needs: Needs,
    pub overdue: bool,
}

impl Waiter {
    pub fn rank(&self) -> impl Ord + use<> {
        ((!self.overdue).then_some(Reverse(self.needs.priority)), self.place.step)
    }

    /// The order in which waiters are numbered, and offers are kept.
    pub fn seniority(&self) -> impl Ord + use<> {
        (Reverse(self.needs.priority), self.place.step)
    }
}

/// How far everybody gets. A waiter is given by its index in the line, and the best comes first.
#[derive(Default)]
pub struct Walk {
    pub standing: BTreeMap<Scope, Vec<usize>>,
    /// The priorities of the waiters that each scope's turn lets in.
    pub keepers: BTreeMap<Scope, Vec<Priority>>,
    pub next: Option<usize>,
}

impl Walk {
    pub fn at(&self, gate: Scope) -> &[usize] {
        self.standing.get(&gate).map_or(&[], Vec::as_slice)
    }
}
