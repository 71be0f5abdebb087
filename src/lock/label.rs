//! Who holds a key and since when, for the holders that say so.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use crate::collections::wait_list::WaiterId;
use crate::explain::text::{Brief, cut};
use crate::time::{Clock, Tick};

/// What every guard and permit of the keyed locks can do. No other type can implement it.
pub trait KeyedGuard: Sealed + Sized {
    /// Says who holds the key, until the guard is dropped. The lock's `labels` and `lanes` then
    /// report this text, and the time since this call.
    ///
    /// Labelling a guard again changes its text and keeps its time. A guard of several keys labels
    /// them all. A text is cut at 512 bytes. Guards without a label pay nothing for this.
    ///
    /// Only a guard can have a label. So a holder without one may also be a future that was handed
    /// the key and is no longer polled, or a `lock_all` that waits for a later key.
    ///
    /// # Examples
    ///
    /// ```
    /// use keylane::{KeyedGuard, KeyedMutex};
    ///
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() {
    /// let vms = KeyedMutex::new();
    /// let _guard = vms.lock("vm-1").await.labelled("attach disk-7");
    /// # tokio::time::sleep(std::time::Duration::from_secs(200)).await;
    ///
    /// // Later, somebody who is tired of waiting:
    /// assert_eq!(vms.labels(&"vm-1")[0].to_string(), r#""attach disk-7" for 3m 20s"#);
    /// # }
    /// ```
    #[must_use = "the key is released as soon as the guard is dropped"]
    fn labelled(mut self, text: impl AsRef<str>) -> Self {
        self.set_label(Text(text.as_ref()));
        self
    }
}

/// It is `pub` only to bound a public trait. No path outside the crate leads to it.
pub trait Sealed {
    #[doc(hidden)]
    fn set_label(&mut self, text: Text<'_>);
}

/// Keeps `set_label` from being called through a bound, since only this module can make one.
#[derive(Clone, Copy)]
pub struct Text<'a>(&'a str);

/// Makes a [`KeyedGuard`] of a type whose claims are in `$field`, and gives it a plain `Debug`.
macro_rules! guard {
    ($name:ident <$($parameter:tt),+>, $field:tt) => {
        debug_as_name!($name<$($parameter),+>);
        $crate::lock::label::guard!(without Debug: $name<$($parameter),+>, $field);
    };
    (without Debug: $name:ident <$($parameter:tt),+>, $field:tt) => {
        impl<$($parameter),+> $crate::KeyedGuard for $name<$($parameter),+> {}

        impl<$($parameter),+> $crate::lock::label::Sealed for $name<$($parameter),+> {
            fn set_label(&mut self, text: $crate::lock::label::Text<'_>) {
                self.$field.set_label(text);
            }
        }
    };
}
pub(super) use guard;

/// One holder of a key, as it [`labelled`](KeyedGuard::labelled) itself.
///
/// It prints on one line, as `"attach disk-7" for 3m 20s`, with line breaks, escape codes and
/// quotes in the text escaped.
#[derive(Debug, Clone, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct HolderLabel {
    /// The text as it was given, or its first 512 bytes.
    pub text: String,
    /// The time since the guard was first labelled, by tokio's clock. A test that pauses that clock
    /// has to label and ask within its runtime.
    #[cfg_attr(feature = "serde", serde(with = "crate::explain::seconds"))]
    pub held_for: Duration,
}

impl fmt::Display for HolderLabel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{:?} for {}", self.text, Brief(self.held_for)))
    }
}

/// A label as a lane keeps it. It is made before the shard's mutex is taken.
pub(super) struct Label {
    text: String,
    since: Clock,
}

impl Label {
    pub(super) fn new(text: Text<'_>) -> Self {
        Self { text: cut(text.0), since: Clock::new() }
    }
}

/// The labels of one lane, by their holders' ids.
#[derive(Default)]
pub(super) struct Labels(BTreeMap<WaiterId, Label>);

impl Labels {
    /// Changes the text at `id`, or else adds the label.
    pub(super) fn set(&mut self, id: WaiterId, label: Label) {
        match self.0.get_mut(&id) {
            Some(earlier) => earlier.text = label.text,
            None => _ = self.0.insert(id, label),
        }
    }

    pub(super) fn remove(&mut self, id: WaiterId) {
        self.0.remove(&id);
    }

    pub(super) fn report(&self) -> Vec<HolderLabel> {
        let report = |Label { text, since }: &Label| HolderLabel {
            text: text.clone(),
            held_for: since.now().since(Tick::START),
        };
        let mut labels = Vec::from_iter(self.0.values());
        labels.sort_by_key(|label| label.since.start());
        // Each reads the clock. The oldest does so last, so that a delay cannot make it seem the newer.
        let mut reports = Vec::from_iter(labels.into_iter().rev().map(report));
        reports.reverse();
        reports
    }
}
