//! Does what one key is owed.

use std::pin::pin;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{BoxFuture, select};
use keylane::name_wait;
use keylane::{Action, AddOptions, step_aside};

use super::Object;
use super::give_ups;
use super::objects::Work;
use super::tracker::Tracker;
use crate::ObjectKey;

/// The reason of a run that called nothing of the user's, or was cut off with its ownership.
pub(super) const SKIPPED: &str = "skipped by keylane-kube";

/// The reason of a last run that succeeded.
pub(super) const DELETED: &str = "the object is gone, and has had its last run";

pub(super) type OnDelete<K> =
    Box<dyn Fn(Arc<K>) -> BoxFuture<'static, Result<(), String>> + Send + Sync>;

pub(super) struct Worker<K: Object, R> {
    pub tracker: Arc<Tracker<K>>,
    pub reconcile: R,
    pub on_delete: Option<OnDelete<K>>,
}

impl<K: Object, R, Fut> Worker<K, R>
where
    R: Fn(Arc<K>) -> Fut,
    Fut: Future<Output = Result<Action, String>>,
{
    pub async fn run(self: Arc<Self>, key: ObjectKey) -> Result<Action, String> {
        let tracker @ Tracker { own_writes, give_ups, objects, ownership, .. } = &*self.tracker;
        // Boxed, so that a controller that reports no writes does not carry room for it in each task.
        let until_cached = own_writes.wait(&key, objects).map(|shown| {
            step_aside(async {
                let may_start = async {
                    name_wait("the cache to show the last reconcile's writes", shown).await;
                    // To the queue this run has begun, so a pause would not hold it back.
                    name_wait("the end of a pause", tracker.until_not_paused()).await;
                };
                select(pin!(may_start), pin!(ownership.until_shutdown())).await;
            })
            .boxed()
        });
        if let Some(until_cached) = until_cached {
            until_cached.await;
        }
        match self.tracker.work_for(&key) {
            Some((Work::Reconcile(object), Some(hold))) => {
                let reconcile = give_ups::scope(async {
                    give_ups.begin_reconcile(&key);
                    let outcome = (self.reconcile)(object).await;
                    if give_ups.end_reconcile(&key) {
                        tracker.add_if_ours(key.clone(), AddOptions::new(), false);
                    }
                    outcome
                });
                let run = pin!(hold.run(own_writes.scope(&key, reconcile)));
                let outcome = match self.on_delete {
                    Some(_) => {
                        self.tracker.cancel_reconciles.run_until_cancelled(run).await.flatten()
                    }
                    None => run.await,
                };
                return outcome.unwrap_or_else(|| Ok(Action::done().because(SKIPPED)));
            }
            Some((Work::LastRun { object, duty, is_last_try }, _)) => {
                let made_here = is_last_try.then_some(false);
                let mut finish = Finish { tracker: &self.tracker, key: &key, made_here };
                finish.made_here = Some(match (&self.on_delete, &duty) {
                    (Some(on_delete), Some(duty)) => {
                        duty.discharge(async { on_delete(object).await }).await?
                    }
                    (Some(_), None) => false,
                    (None, _) => self.tracker.ownership.owns(&key),
                });
                if self.on_delete.is_some() && finish.made_here == Some(true) {
                    return Ok(Action::done().because(DELETED));
                }
            }
            _ => {}
        }
        Ok(Action::done().because(SKIPPED))
    }
}

/// Finishes a deleted object when its last run is over. A last try is over also if it fails, panics
/// or is cancelled, so that the next object of its name does not wait out a backoff.
struct Finish<'a, K: Object> {
    tracker: &'a Tracker<K>,
    key: &'a ObjectKey,
    /// `None` while it would be tried again.
    made_here: Option<bool>,
}

impl<K: Object> Drop for Finish<'_, K> {
    fn drop(&mut self) {
        if let Some(made_here) = self.made_here {
            self.tracker.finish_last_run(self.key, made_here);
        }
    }
}
