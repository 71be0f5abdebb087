//! Which objects have read what of a source, and so run again when that changes.
//!
//! No change is missed: a read depends first and looks second, and a change is stored first and
//! notified second. The dependencies themselves are the queue's, so each run replaces those of the
//! last.

use std::borrow::Borrow;
use std::fmt::{self, Debug};
use std::future::poll_fn;
use std::hash::{Hash, Hasher};
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::task::Poll;

use keylane::KeyedNotify;

use super::batch::Batch;
use super::change::{Cause, ListKind};
use super::event::ObjectEvent;
use super::publisher::{Listener, Staged};
use super::status::FeedStatus;
use crate::controller::object::Object;
use crate::key::FullName;
use crate::panics::catch;

tokio::task_local! {
    static READER: Option<Arc<Reader>>;
    static NOTICE: Notice;
}

/// A controller's run, as the sources that it reads see it.
pub struct Reader {
    /// Those that the controller was given, beginning with its own.
    sources: Arc<[Arc<FeedStatus>]>,
    /// No change brings a deleted object back, so its last run depends on nothing.
    is_last_run: bool,
    /// Why a read has got an answer that may be wrong.
    fault: OnceLock<String>,
}

impl Reader {
    pub fn new(sources: Arc<[Arc<FeedStatus>]>, is_last_run: bool) -> Arc<Self> {
        Arc::new(Self { sources, is_last_run, fault: OnceLock::new() })
    }

    /// Polls `run` no more once a read has failed, so that it sends no request on the strength of
    /// that one. An unwind from the read would stop it sooner, but poisons mutexes, and may abort
    /// the process.
    pub async fn run<T>(
        self: Arc<Self>,
        run: impl Future<Output = Result<T, String>>,
    ) -> Result<T, String> {
        let mut run = pin!(READER.scope(Some(self.clone()), run));
        poll_fn(|cx| {
            let polled = run.as_mut().poll(cx);
            self.fault.get().map_or(polled, |fault| Poll::Ready(Err(fault.clone())))
        })
        .await
    }

    /// For a closure of a controller's, which another controller's reconcile may have set off.
    pub fn outside<T>(closure: impl FnOnce() -> T) -> T {
        READER.sync_scope(None, closure)
    }

    /// Fails the run that calls this, if any.
    pub(super) fn fail(cause: String) {
        _ = READER.try_with(|reader| reader.as_ref().map(|it| it.fault.set(cause)));
    }
}

/// Why a source asks a queue to add a reader.
#[derive(Clone)]
pub enum Notice {
    Change(ObjectEvent),
    /// There was a change earlier in the reader's run. It has yet to look, so it will see that.
    EarlierChange,
}

impl Notice {
    /// For the queue's hook. `None` if the notification is not a source's.
    pub fn present() -> Option<Self> {
        NOTICE.try_with(Self::clone).ok()
    }
}

/// Those who have read a source by one kind of value: a name, or that of an index.
pub struct Readers<V> {
    pub(super) source: Arc<FeedStatus>,
    pub(super) kind: Arc<str>,
    /// What `explain` puts before a value.
    label: Arc<str>,
    notify: KeyedNotify<Subject<V>>,
}

impl<V: Hash + Eq + Clone + Debug + Send + 'static> Readers<V> {
    pub(super) fn new(source: Arc<FeedStatus>, label: &str) -> Self {
        let (kind, label) = (source.kind.as_str().into(), label.into());
        Self { source, kind, label, notify: KeyedNotify::new() }
    }

    /// Has the reconcile that calls this, if any, run again when one of `values` changes.
    #[track_caller]
    pub(super) fn add<I: IntoIterator<Item = V>>(&self, values: impl FnOnce() -> I) {
        let kind = &self.kind;
        let Ok(Some(reader)) = READER.try_with(Option::clone) else {
            let advice = "give it to one, such as with `.reads(source.clone())`";
            assert!(self.source.is_given(), "no controller fills this Source of {kind}: {advice}");
            return;
        };
        let Reader { sources, is_last_run, .. } = &*reader;
        assert!(
            sources.iter().any(|given| Arc::ptr_eq(given, &self.source)),
            "the controller of {} reads a Source of {kind} that it was not given: add \
             `.reads(source.clone())` to its builder",
            sources[0].kind
        );
        if !is_last_run {
            for value in values() {
                let subject = Subject { label: self.label.clone(), value };
                NOTICE.sync_scope(Notice::EarlierChange, || self.notify.depend_on(subject));
            }
        }
    }

    /// Call it once the change can be read.
    pub(super) fn notify(&self, value: &V, event: &ObjectEvent) {
        if self.notify.is_empty() {
            return;
        }
        let notify =
            || NOTICE.sync_scope(Notice::Change(event.clone()), || self.notify.notify(value));
        if let Err(cause) = catch("a closure of the queue", notify) {
            tracing::warn!(kind = &*self.kind, object = %event.object, cause, "a reader misses a change");
        }
    }
}

impl<K: Object> Listener<K> for Readers<FullName> {
    fn stage(&self, batch: &Batch<K>) -> Box<dyn Staged + '_> {
        // No reconcile comes before the first list.
        let may_be_read = self.source.has_handles() && batch.cause != Cause::List(ListKind::First);
        let mut events = Vec::new();
        if may_be_read {
            // A read of one that could never be parsed has failed, and now would not.
            events.extend_from_slice(&batch.events().gone_unread);
            events.extend(batch.store_events().map(|(event, _)| event.clone()));
        }
        Box::new(Changes { readers: self, events })
    }
}

struct Changes<'a> {
    readers: &'a Readers<FullName>,
    events: Vec<ObjectEvent>,
}

impl Staged for Changes<'_> {
    fn enqueue(&self) {
        self.events.iter().for_each(|event| self.readers.notify(event.object.full_name(), event));
    }
}

/// A value that prints with its kind. It compares and hashes as the value alone.
#[derive(Clone)]
struct Subject<V> {
    label: Arc<str>,
    value: V,
}

impl<V> Borrow<V> for Subject<V> {
    fn borrow(&self) -> &V {
        &self.value
    }
}

impl<V: PartialEq> PartialEq for Subject<V> {
    fn eq(&self, other: &Self) -> bool {
        self.value == other.value
    }
}

impl<V: Eq> Eq for Subject<V> {}

impl<V: Hash> Hash for Subject<V> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.value.hash(state);
    }
}

impl<V: Debug> Debug for Subject<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.label, self.value)
    }
}
