//! What a write means for one watch: whether it will show there, and how to tell when it has.
//!
//! The cheapest proof is that the watch has reached the write's revision. That works only if the
//! write went to the watch's server, its version is a number, and the watch selects the object. In
//! the other cases the store has to show a certain state under the object's name, or the server is
//! asked.
//!
//! When in doubt this asks for more. A need that is too strong costs a request, and one that is too
//! weak lets a run act twice.

use kube::api::ObjectMeta;
use parking_lot::Mutex;

use super::needs::{Expected, Needs};
use crate::ObjectKey;
use crate::controller::source::View;
use crate::controller::watch::{Moment, ObjectVersion};
use crate::selector::Selector;
use crate::writes::{Effect, Write};

/// One watch whose store a controller's runs may read.
pub struct Cache {
    /// Its place among the controller's caches.
    pub index: usize,
    pub view: View,
    /// It has the objects that the controller reconciles.
    pub is_own: bool,
    /// It has related objects. A source can be both.
    pub is_related: bool,
    /// The writes that belong to no run. Any run may have caused them, through a task.
    pub unclaimed: Mutex<Needs>,
    /// The watch's label selector, or `None` if it has a syntax that is not understood here.
    labels: Option<Selector>,
    /// The same for its field selector. It is also `None` if it tests more than the name and the
    /// namespace.
    fields: Option<Selector>,
}

impl Cache {
    pub fn new(index: usize, view: View, is_own: bool) -> Self {
        let server = view.server.as_ref();
        let parse = |text: &Option<String>| Selector::parse(text.as_deref().unwrap_or_default());
        let is_of_names = |it: &Selector| {
            it.keys().all(|key| matches!(key, "metadata.name" | "metadata.namespace"))
        };
        let labels = server.and_then(|server| parse(&server.labels));
        let fields = server.and_then(|server| parse(&server.fields)).filter(is_of_names);
        Self {
            index,
            view,
            is_own,
            is_related: !is_own,
            unclaimed: Mutex::default(),
            labels,
            fields,
        }
    }

    pub fn is_of(&self, group: &str, plural: &str) -> bool {
        self.view.group == group && self.view.plural == plural
    }

    /// Adds to `needs` what the store has to show, to be past a write that it may show.
    pub fn record(&self, write: &Write<'_>, needs: &mut Needs) {
        let has_server = self.view.server.is_some();
        needs.since = Moment::now();
        if has_server && matches!(write.effect, Effect::Unanswered) {
            needs.expect_late_commit();
        }
        let Some(name) = write.name else {
            needs.everything = has_server.then_some(needs.since);
            return;
        };
        let uid = match write.effect {
            Effect::Stored(it) | Effect::Superseded(it) | Effect::Deleted(it) => it.uid.as_deref(),
            _ => None,
        };
        let key = ObjectKey::new(write.namespace, name, uid.unwrap_or_default());
        let stored = self.view.version_of(write.namespace, name);
        let is_certain = write.client.is_some_and(|client| self.view.watch.route.passes(client));
        if has_server && self.is_unseen(write, &key, stored.as_ref()) {
            self.record_unseen(write.effect, is_certain, needs);
        }
        if !has_server {
            self.record_for_stream(key, write.effect, stored, needs);
        } else if is_certain {
            self.record_certain(key, write.effect, stored, needs);
        } else {
            self.record_possible(key, write.effect, stored, needs);
        }
        needs.bound(&self.view);
    }

    /// Whether the write may have removed an object that a readable store has not shown yet. Such a
    /// store looks right now, but the watch may still bring the create, and a run could see the
    /// object before the delete arrives.
    fn is_unseen(
        &self,
        write: &Write<'_>,
        key: &ObjectKey,
        stored: Option<&ObjectVersion>,
    ) -> bool {
        let Some(before) = write.cached_before else { return false };
        let is_it = |other: &ObjectKey| key.uid().is_empty() || other == key;
        // An update of what another store has is routine, where selectors divide a kind among them.
        let counts = |index| index == self.index || matches!(write.effect, Effect::Stored(_));
        !before.iter().any(|(index, other)| counts(*index) && is_it(other))
            && !stored.is_some_and(|it| is_it(&it.key))
            && self.view.source.is_readable()
    }

    /// That the store lacks such an object proves nothing until it is past the object's arrival.
    fn record_unseen(&self, effect: Effect<'_>, is_certain: bool, needs: &mut Needs) {
        let last_state = match effect {
            Effect::Stored(object) if is_certain && self.selects(object) != Some(true) => {
                Some(object)
            }
            Effect::Deleted(object) | Effect::Superseded(object) => {
                let known = object.resource_version.is_some().then_some(object);
                if known.is_some_and(|it| self.selects(it) == Some(false)) {
                    return;
                }
                known
            }
            Effect::Unknown | Effect::Unanswered => None,
            Effect::Stored(_) | Effect::Exists | Effect::Missing => return,
        };
        match last_state
            .filter(|_| is_certain)
            .and_then(|it| Some((revision(it)?, self.selects(it))))
        {
            Some((revision, _)) if self.view.progress().reached() >= revision => {}
            Some((revision, Some(true))) => needs.revision = needs.revision.max(revision),
            _ => needs.everything = Some(needs.since),
        }
    }

    /// The write went through the watch's own client, so it went to the watch's server.
    fn record_certain(
        &self,
        key: ObjectKey,
        effect: Effect<'_>,
        stored: Option<ObjectVersion>,
        needs: &mut Needs,
    ) {
        let expected = match effect {
            Effect::Stored(object) => {
                let is_stored = stored.as_ref().is_some_and(|it| it.key == key);
                match (revision(object), self.selects(object)) {
                    (Some(revision), Some(true)) => return needs.reach(&key, revision),
                    // If it has left the selectors, the watch shows only that.
                    (Some(revision), selects) if is_stored || selects == Some(false) => {
                        Expected::NoneOlder(revision)
                    }
                    _ => Expected::Unknown { written: object.resource_version.clone() },
                }
            }
            Effect::Deleted(_) => Expected::GONE,
            Effect::Superseded(object) => revision(object)
                .map_or(Expected::UNKNOWN, |it| Expected::NoneOlder(it.saturating_add(1))),
            _ => return self.record_possible(key, effect, stored, needs),
        };
        // The store may have yet to show an earlier write to it, and no revision tells when it has.
        if needs.of(&key).is_some_and(Expected::is_unknown)
            && stored.is_none()
            && !expected.is_unknown()
        {
            needs.everything = Some(needs.since);
        }
        needs.expect(key, expected);
    }

    /// The write may have had no effect, or have gone to another cluster, whose versions mean
    /// nothing here. So the server is asked, unless the store has nothing to catch up with either
    /// way.
    fn record_possible(
        &self,
        key: ObjectKey,
        effect: Effect<'_>,
        stored: Option<ObjectVersion>,
        needs: &mut Needs,
    ) {
        let earlier = needs.of(&key);
        let is_absent = stored.is_none() && earlier.is_none() && needs.revision == 0;
        let (is_covered, written) = match effect {
            Effect::Stored(object) => {
                let is_awaited = revision(object).is_some_and(|revision| {
                    revision <= needs.revision || earlier == Some(&Expected::NoneOlder(revision))
                });
                let is_covered = is_awaited || is_absent && self.selects(object) == Some(false);
                (is_covered, object.resource_version.clone())
            }
            Effect::Deleted(_) | Effect::Superseded(_) | Effect::Missing => {
                (is_absent || earlier == Some(&Expected::GONE), None)
            }
            Effect::Exists => (stored.is_some() && earlier.is_none(), None),
            Effect::Unknown | Effect::Unanswered => (false, None),
        };
        if !is_covered {
            let written = written.filter(|_| earlier.is_none());
            needs.expect(key, Expected::Unknown { written });
        }
    }

    /// Nothing is known of what a stream selects. Only a UID in its store proves that it has the
    /// object.
    fn record_for_stream(
        &self,
        key: ObjectKey,
        effect: Effect<'_>,
        stored: Option<ObjectVersion>,
        needs: &mut Needs,
    ) {
        let is_stored = stored.is_some_and(|it| it.key == key);
        match effect {
            Effect::Stored(object) => match revision(object) {
                Some(revision) if is_stored => needs.expect(key, Expected::NoneOlder(revision)),
                Some(revision) if self.is_related => needs.reach(&key, revision),
                _ => {}
            },
            Effect::Deleted(_) => needs.expect(key, Expected::GONE),
            Effect::Superseded(object) => {
                if let Some(revision) = revision(object) {
                    needs.expect(key, Expected::NoneOlder(revision.saturating_add(1)));
                }
            }
            _ => {}
        }
    }

    /// Whether the watch selects `object`. `None` if its metadata does not tell.
    fn selects(&self, ObjectMeta { name, namespace, labels, .. }: &ObjectMeta) -> Option<bool> {
        let label = |key: &str| labels.as_ref()?.get(key).map(String::as_str);
        let field = |key: &str| if key == "metadata.name" { name } else { namespace }.as_deref();
        Some(self.labels.as_ref()?.matches(label) && self.fields.as_ref()?.matches(field))
    }
}

fn revision(object: &ObjectMeta) -> Option<u64> {
    object.resource_version.as_deref()?.parse().ok()
}
