//! The right to act on something, which runs out unless it is renewed.
//!
//! # Invariants
//!
//! - A fence that anybody has seen lost stays lost, even if a renewal succeeds later.
//! - Its watermarks change only while it is held, and are passed on only if it is given up while
//!   held. After a loss, work may have been cut off at any point.

use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::task::Poll;

use keylane::interruption;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::protocol::lock::LockExtra;

tokio::task_local! {
    static CURRENT: Fence;
}

/// One uninterrupted period of ownership of a lock, a shard or the leadership.
///
/// Once it is lost it stays lost. To hold the same thing again gives a new fence, with a greater
/// [token](Self::token). Clones share one period, and do not prolong it.
///
/// ```no_run
/// # async fn attach(token: u64) {}
/// # async fn example(fence: keylane_kube::replicas::Fence) {
/// match fence.run(attach(fence.token())).await {
///     Some(()) => println!("attached"),
///     None => println!("stopped: another replica may be at work"),
/// }
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Fence {
    period: Arc<Period>,
    watermark_name: Option<Arc<str>>,
}

#[derive(Debug)]
struct Period {
    token: u64,
    origin: u64,
    /// The clock is read under this mutex, so a fence that was seen to be lost is never prolonged.
    until: Mutex<Instant>,
    ended: CancellationToken,
    inherited: LockExtra,
    watermarks: Mutex<LockExtra>,
    /// What the period has left for another holder, once it has ended.
    passed_on: OnceLock<LockExtra>,
}

impl Fence {
    pub(super) fn new(token: u64, until: Instant, watermark: Option<u64>) -> Self {
        Self::inheriting(token, until, LockExtra { watermark, ..LockExtra::default() })
    }

    pub(super) fn inheriting(token: u64, until: Instant, inherited: LockExtra) -> Self {
        Self::with_origin(token, token, until, inherited)
    }

    /// The fence that follows this lost one, if no other replica has been the holder in between. So
    /// our watermarks still hold, and may be inherited ones that we have yet to act on.
    pub(super) fn regained(&self, token: u64, until: Instant) -> Self {
        Self::with_origin(token, self.origin(), until, self.period.watermarks.lock().clone())
    }

    fn with_origin(token: u64, origin: u64, until: Instant, inherited: LockExtra) -> Self {
        let (until, watermarks) = (Mutex::new(until), Mutex::new(inherited.clone()));
        let (ended, passed_on) = Default::default();
        let period =
            Arc::new(Period { token, origin, until, ended, inherited, watermarks, passed_on });
        Self { period, watermark_name: None }
    }

    /// The token of the first fence since which no other replica has been the holder.
    pub(crate) fn origin(&self) -> u64 {
        self.period.origin
    }

    /// The fence of the innermost [`run`](Self::run) around the caller.
    ///
    /// A controller with leader election or sharding runs each reconcile so. A spawned task does
    /// not inherit it: move a clone in.
    pub fn current() -> Option<Self> {
        CURRENT.try_with(Self::clone).ok()
    }

    /// A number greater than that of every earlier holder of the same thing.
    ///
    /// Send it with each write. A resource that refuses a token below the greatest it has seen is
    /// safe from a holder that was paused. The token always fits in an `i64`.
    pub fn token(&self) -> u64 {
        self.period.token
    }

    /// Whether it is too early for anyone else to have taken over.
    pub fn is_held(&self) -> bool {
        let until = self.period.until.lock();
        !self.period.ended.is_cancelled() && Instant::now() < *until
    }

    /// Ends once the hold was given up, or may be lost.
    ///
    /// That needs no word from the API server: it ends a third of the lease duration before anyone
    /// may take over.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses nothing.
    pub async fn lost(&self) {
        while self.is_held() {
            let until = *self.period.until.lock();
            _ = tokio::time::timeout_at(until, self.period.ended.cancelled()).await;
        }
    }

    /// Runs `work` while the hold lasts. If that ends first, drops `work` and returns `None`.
    ///
    /// The clock is read before every poll of `work`, so a process that wakes from a pause does not
    /// go past its next `.await`, even before its timers have caught up.
    pub async fn run<F: Future>(&self, work: F) -> Option<F::Output> {
        let mut work = pin!(CURRENT.scope(self.clone(), work));
        let mut lost = pin!(interruption(self.lost()));
        std::future::poll_fn(|cx| {
            if !self.is_held() || lost.as_mut().poll(cx).is_ready() {
                return Poll::Ready(None);
            }
            work.as_mut().poll(cx).map(Some)
        })
        .await
    }

    /// Moves the end to `until`, unless the period is over already.
    pub(super) fn prolong(&self, until: Instant) -> bool {
        let mut current = self.period.until.lock();
        let held = !self.period.ended.is_cancelled() && Instant::now() < *current;
        if held {
            *current = until;
        }
        held
    }

    /// The same period, with the watermark of this name in place of the only one.
    pub(crate) fn with_watermark_name(&self, name: Option<Arc<str>>) -> Self {
        Self { period: self.period.clone(), watermark_name: name }
    }

    /// The watermark that the holder just before this one left. `None` in any doubt.
    pub(crate) fn inherited_watermark(&self) -> Option<u64> {
        let LockExtra { watermark, watermarks } = &self.period.inherited;
        self.watermark_name.as_deref().map_or(*watermark, |name| watermarks.get(name).copied())
    }

    /// Sets the watermark for the next holder, which starts as the inherited one. It is passed on
    /// only if the hold is given up before it is lost.
    pub(crate) fn set_watermark(&self, new: Option<u64>) {
        self.edit_watermarks(|LockExtra { watermark, watermarks }| {
            match (self.watermark_name.as_deref(), new) {
                (None, _) => *watermark = new,
                (Some(name), None) => _ = watermarks.remove(name),
                (Some(name), Some(new)) => _ = watermarks.insert(name.to_owned(), new),
            }
        });
    }

    pub(super) fn edit_watermarks(&self, edit: impl FnOnce(&mut LockExtra)) {
        let mut watermarks = self.period.watermarks.lock();
        if self.is_held() {
            edit(&mut watermarks);
        }
    }

    /// Ends the period, and returns the watermarks to pass on. A later call returns the same.
    pub(super) fn end_with_watermarks(&self) -> LockExtra {
        let watermarks = self.period.watermarks.lock();
        let if_held = || if self.is_held() { watermarks.clone() } else { LockExtra::default() };
        let passed_on = self.period.passed_on.get_or_init(if_held);
        self.period.ended.cancel();
        passed_on.clone()
    }

    /// [`end_with_watermarks`](Self::end_with_watermarks), where there is only one.
    pub(super) fn end(&self) -> Option<u64> {
        self.end_with_watermarks().watermark
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[tokio::test(start_paused = true)]
    async fn a_prolonged_fence_is_lost_at_its_new_end() {
        let start = Instant::now();
        let fence = Fence::new(1, start + SECOND, None);
        tokio::join!(fence.lost(), async { assert!(fence.prolong(start + 5 * SECOND)) });
        assert_eq!(start.elapsed(), 5 * SECOND);
    }

    #[tokio::test(start_paused = true)]
    async fn a_late_renewal_does_not_revive_a_fence() {
        let fence = Fence::new(1, Instant::now() + SECOND, None);
        tokio::time::advance(SECOND).await;
        assert!(!fence.prolong(Instant::now() + SECOND));
        assert!(!fence.is_held());
    }

    #[tokio::test(start_paused = true)]
    async fn work_that_comes_due_during_a_pause_does_not_go_on() {
        let fence = Fence::new(1, Instant::now() + 2 * SECOND, None);
        let mut run = pin!(fence.run(tokio::time::sleep(SECOND)));
        assert!(futures::poll!(&mut run).is_pending());
        tokio::time::advance(3 * SECOND).await;
        assert_eq!(run.await, None);
    }

    #[tokio::test(start_paused = true)]
    async fn a_watermark_is_passed_on_only_by_a_fence_that_was_still_held() {
        let [given_up, lost] = [(); 2].map(|()| Fence::new(1, Instant::now() + SECOND, Some(5)));
        assert_eq!(given_up.inherited_watermark(), Some(5));
        given_up.set_watermark(Some(6));
        assert_eq!(given_up.end(), Some(6));
        tokio::time::advance(SECOND).await;
        given_up.set_watermark(Some(7));
        assert_eq!((given_up.end(), lost.end()), (Some(6), None));
    }

    #[tokio::test]
    async fn work_sees_the_fence_that_it_runs_under() {
        let fence = Fence::new(7, Instant::now() + 1000 * SECOND, None);
        assert_eq!(fence.run(async { Fence::current().unwrap().token() }).await, Some(7));
        assert!(Fence::current().is_none());
    }
}
