//! Changing the caps while waiters are in line, and reading what is in use.

use super::Scheduler;
use super::gate::Gate;
use crate::explain::ScopeUsage;
use crate::limit::provisioning::report::saturated;

impl Scheduler {
    pub(crate) fn limit_changed(&mut self, old: usize, new: usize) {
        self.lines.cap_changed(Gate::Whole, old, new);
    }

    pub(crate) fn set_scope_limit(&mut self, kind: &'static str, limit: usize) {
        let kind = self.lines.scopes.kind(kind);
        let old = std::mem::replace(&mut self.lines.scopes.kinds[kind].scope_limit, limit);
        if old == limit {
            return;
        }
        for scope in self.lines.scopes.of_kind(kind) {
            if self.lines.scopes.by_id[scope].own_limit.is_none() {
                self.lines.cap_changed(Gate::Scope(scope), old, limit);
            }
        }
    }

    pub(crate) fn set_limit_of(&mut self, kind: &'static str, name: &str, limit: Option<usize>) {
        let scopes = &mut self.lines.scopes;
        let kind = scopes.kind(kind);
        let (scope, default) = (scopes.find_or_add(kind, name), scopes.kinds[kind].scope_limit);
        let old = std::mem::replace(&mut scopes.by_id[scope].own_limit, limit);
        self.lines.cap_changed(
            Gate::Scope(scope),
            old.unwrap_or(default),
            limit.unwrap_or(default),
        );
        self.lines.scopes.remove_if_unused(scope);
    }

    pub(crate) fn set_active_scopes(&mut self, kind: &'static str, limit: usize) {
        let kind = self.lines.scopes.kind(kind);
        if std::mem::replace(&mut self.lines.scopes.kinds[kind].active_limit, limit) != limit {
            for scope in self.lines.scopes.of_kind(kind) {
                self.lines.restart_turn(scope);
            }
        }
    }

    pub(crate) fn in_use_of(&mut self, kind: &'static str, name: &str) -> usize {
        let scopes = &mut self.lines.scopes;
        let kind = scopes.kinds.iter().position(|known| known.name == kind);
        let scope = kind.and_then(|kind| scopes.find(kind, name));
        scope.map_or(0, |scope| saturated(scopes.by_id[scope].usage.weight))
    }

    pub(crate) fn scopes(&self) -> Vec<ScopeUsage> {
        self.lines.scopes.report()
    }

    /// Each kind in the order of its first use: its weight in use, waiters and active scopes.
    #[cfg(feature = "metrics")]
    pub(crate) fn kinds(&self) -> impl Iterator<Item = (&'static str, [usize; 3])> {
        self.lines.scopes.kinds.iter().map(|kind| {
            (kind.name, [saturated(kind.usage.weight), kind.usage.waiting(), kind.active])
        })
    }
}
