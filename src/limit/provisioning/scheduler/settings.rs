//! Changing the caps while there are waiters.

use std::mem::replace;

use super::state::Scheduler;

impl Scheduler {
    pub(crate) fn set_limit(&mut self, limit: usize) {
        let old = replace(&mut self.classes.caps.whole.limit, limit);
        self.classes.mark_weights(old, limit);
        self.may_be_exceeded |= limit < old;
    }

    /// A new cap can change the order of a waiter's constraints, so it concerns every class in the
    /// scope.
    pub(crate) fn set_scope_limit(&mut self, kind: &'static str, limit: usize) {
        let kind = self.classes.caps.kind(kind);
        let old = replace(&mut self.classes.caps.kinds[kind].scope_limit, limit);
        if old != limit {
            let scopes = self.classes.caps.scopes_of(kind);
            scopes.into_iter().for_each(|scope| self.classes.mark_scope(scope));
        }
        self.may_be_exceeded |= limit < old;
    }

    pub(crate) fn set_limit_of(&mut self, kind: &'static str, name: &str, limit: Option<usize>) {
        let caps = &mut self.classes.caps;
        let kind = caps.kind(kind);
        let (scope, default) = (caps.find_or_add(kind, name), caps.kinds[kind].scope_limit);
        let old = replace(&mut caps.scopes[scope].own_limit, limit).unwrap_or(default);
        let new = limit.unwrap_or(default);
        if old != new {
            self.classes.mark_scope(scope);
        }
        self.may_be_exceeded |= new < old;
        self.classes.caps.remove_if_unused(scope);
    }

    pub(crate) fn set_active_scopes(&mut self, kind: &'static str, limit: usize) {
        let kind = self.classes.caps.kind(kind);
        self.may_be_exceeded |= limit < self.classes.caps.kinds[kind].active_limit;
        self.activations.set_limit(&mut self.classes, kind, limit);
    }

    pub(crate) fn set_failure_budget(&mut self, budget: usize) {
        self.failure_budget = budget;
        self.may_be_exceeded |= self.is_halted();
    }

    pub(crate) fn set_failures(&mut self, failures: usize) {
        self.failures = failures;
        self.may_be_exceeded |= self.is_halted();
    }
}
