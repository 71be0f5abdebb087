//! Counts the objects in each scope, for the sizes that are a share of them.

use std::collections::{BTreeMap, HashMap};

use crate::ObjectKey;
use crate::shrink::Shrink;

#[derive(Default)]
pub(super) struct Population {
    /// Remembered, because a delete may show an object in another state than it was counted in.
    scope_of: HashMap<ObjectKey, String>,
    /// Has no empty scope.
    counts: HashMap<String, usize>,
}

/// How many objects a scope had before an event, and has after it.
pub(super) struct Recount {
    pub before: usize,
    pub now: usize,
}

impl Population {
    /// Puts each object in a scope, or in none. Returns the scopes that objects entered or left.
    pub fn update<'a>(
        &mut self,
        objects: impl Iterator<Item = (&'a ObjectKey, Option<&'a String>)>,
    ) -> BTreeMap<String, Recount> {
        let mut recounts = BTreeMap::new();
        for (key, scope) in objects {
            if self.scope_of.get(key) == scope {
                continue;
            }
            if let Some(left) = self.scope_of.remove(key) {
                self.recount(&mut recounts, left).now -= 1;
            }
            if let Some(entered) = scope {
                self.scope_of.insert(key.clone(), entered.clone());
                self.recount(&mut recounts, entered.clone()).now += 1;
            }
        }
        for (scope, recount) in &recounts {
            match recount.now {
                0 => self.counts.remove(scope),
                count => self.counts.insert(scope.clone(), count),
            };
        }
        self.scope_of.shrink_if_sparse();
        self.counts.shrink_if_sparse();
        recounts
    }

    fn recount<'a>(
        &self,
        recounts: &'a mut BTreeMap<String, Recount>,
        scope: String,
    ) -> &'a mut Recount {
        let before = self.counts.get(&scope).copied().unwrap_or(0);
        recounts.entry(scope).or_insert(Recount { before, now: before })
    }
}
