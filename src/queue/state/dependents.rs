//! Keys that depend on something, in the queue or out of it.
//!
//! A key's dependent is named by its attachments while it has an entry, and by its tombstone while it has none. Each
//! dependent in turn knows which of the two is its `home`, so a notification needs neither a hash nor an `Eq`.

use std::sync::{Arc, Weak};

use super::State;
use super::labels::Labels;
use super::now::Now;
use super::records::{DependentKey, Home};
use super::tombstones::{Tombstone, TombstoneId};
use crate::context::{Dependent, Dependents, RunLink};
use crate::queue::options::AddOptions;
use crate::queue::outcome::{Terms, Verdict};
use crate::queue::store::{DependentId, Entry, Id};

const HOUSED: &str = "a tombstone stays while it has a dependent";

impl<K> State<K> {
    /// The dependent of a run's key, which is made now if it has none. `None` once the run has ended, or its
    /// key has been removed.
    pub(crate) fn dependent_of_run(
        &mut self,
        link: &RunLink,
        queue: Weak<dyn Dependents>,
    ) -> Option<Arc<Dependent>> {
        let (id, run) = self.keys.run(self.run_of(link)?);
        if run.removed {
            return None;
        }
        if let Some(known) = self.dependent_of(id) {
            return Some(self.dependent(known));
        }
        let name = DependentId::new(self.dependents.unused_id(1)).expect("it is at least 1");
        let (dependent, home) = (Dependent::new(queue, name), Home::Entry(self.keys.handle(id)));
        self.dependents.get_or_insert(name.get(), || DependentKey { dependent, home });
        self.set_dependent(id, Some(name));
        Some(self.dependent(name))
    }

    pub(super) fn dependent(&self, name: DependentId) -> Arc<Dependent> {
        self.dependents[name.get()].dependent.clone()
    }

    /// The dependents that have no entry.
    pub(crate) fn resting_dependents(&self) -> impl Iterator<Item = TombstoneId> {
        self.dependents.iter().filter_map(|(_, known)| match known.home {
            Home::Tombstone(tombstone) => Some(tombstone),
            Home::Entry(_) => None,
        })
    }

    /// Its name may be another's by now.
    fn home_of(&self, dependent: &Dependent) -> Option<Home> {
        let known = self.dependents.get(dependent.id.get())?;
        std::ptr::eq(&*known.dependent, dependent).then_some(known.home)
    }

    pub(crate) fn key_of(&self, dependent: &Dependent) -> Option<&K> {
        Some(match self.home_of(dependent)? {
            Home::Entry(handle) => &self.keys[self.keys.resolve(handle)].key,
            Home::Tombstone(tombstone) => &self.tombstones.get(tombstone)?.key,
        })
    }

    pub(crate) fn add_dependent(
        &mut self,
        dependent: &Dependent,
        labels: Option<&mut Labels>,
        options: AddOptions,
        now: &mut Now<'_>,
    ) {
        let Some(home) = self.home_of(dependent) else { return };
        let labels = labels.map(|labels| self.order.register(labels));
        let id = match home {
            Home::Entry(handle) => {
                let id = self.keys.resolve(handle);
                labels.into_iter().for_each(|labels| self.relabel(id, labels));
                id
            }
            Home::Tombstone(tombstone) => {
                let Tombstone { key, hash, memory } =
                    self.tombstones.remove(tombstone).expect(HOUSED);
                let id = self.keys.insert(Entry::new(key, hash), labels.unwrap_or_default());
                self.restart_clock(id, now);
                self.recall(id, memory, now);
                id
            }
        };
        self.add(id, options, false, now);
        self.update_link(id, now);
    }

    /// For the end of a run.
    #[inline]
    pub(super) fn settle_dependencies(&mut self, id: Id, terms: Terms) {
        let Some(name) = self.dependent_of(id) else { return };
        let dependent = self.dependent(name);
        let stale = dependent.end_run(terms.verdict == Verdict::Failure || terms.has_error);
        if !stale.is_empty() {
            self.discards.push(Box::new(stale));
        }
        if dependent.is_empty() {
            self.set_dependent(id, None);
            self.discard_dependent(name);
        }
    }

    /// A running key's dependent stays until the run ends, since the run may be about to use it.
    pub(crate) fn release_dependent(&mut self, dependent: &Dependent) {
        match self.home_of(dependent).filter(|_| dependent.is_empty()) {
            Some(Home::Entry(handle)) if self.keys[self.keys.resolve(handle)].run().is_none() => {
                self.set_dependent(self.keys.resolve(handle), None);
            }
            Some(Home::Tombstone(tombstone)) => {
                self.tombstones.end_dependence(tombstone, &mut self.discards);
            }
            _ => return,
        }
        self.discard_dependent(dependent.id);
    }

    pub(super) fn attach_to_entry(&mut self, name: DependentId, id: Id) {
        self.dependents[name.get()].home = Home::Entry(self.keys.handle(id));
        self.set_dependent(id, Some(name));
    }

    pub(super) fn attach_to_tombstone(&mut self, name: DependentId, tombstone: TombstoneId) {
        self.dependents[name.get()].home = Home::Tombstone(tombstone);
    }

    pub(super) fn discard_dependent(&mut self, name: DependentId) {
        let known = self.dependents.remove(name.get()).expect("a dependent is discarded once");
        self.discards.push(Box::new(known.dependent));
    }

    pub(super) fn check_dependents(&self) {
        for (name, DependentKey { home, .. }) in self.dependents.iter() {
            let named = match *home {
                Home::Entry(handle) => self.dependent_of(self.keys.resolve(handle)),
                Home::Tombstone(it) => self.tombstones.get(it).and_then(|it| it.memory.dependent),
            };
            assert_eq!(named, DependentId::new(name), "a dependent has lost its key");
        }
    }
}
