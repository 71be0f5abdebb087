//! Why each object runs, and what follows from that.
//!
//! - An event is news unless it is an *echo*, which the object's own reconcile has caused. News
//!   cuts a backoff short. `echoes` tells the two apart.
//! - News of an object's spec supersedes its run. That cannot wait for the run's end, so it is in
//!   doubt only while the run has a write to the object in flight.
//! - The echo of a run at low priority is low too. Otherwise the first objects of a list would run
//!   again and again, ahead of those that have never run.
//! - An object whose runs keep being triggered is in a loop, and its triggers are delayed. They are
//!   never dropped, since nothing tells the last real change from the loop's.
//! - The trigger shows in the run's span and in `explain`.

mod echoes;
mod trigger;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use self::echoes::{InDoubt, Requests, Written};
pub(super) use self::trigger::Trigger;
use super::source::ObjectEvent;
use crate::ObjectKey;
use crate::path::ResourcePath;
use crate::shrink::Shrink;
use crate::writes::{Cached, Effect, Observer, Write};

/// How often old records are dropped. A write is remembered for one to two such periods, and an
/// echo that comes later is taken for news.
const CLEAN_UP_EVERY: Duration = Duration::from_secs(60);

/// How long after a run a change of its object's status may still be that run's, on an untracked
/// client.
const ECHO_WINDOW: Duration = Duration::from_secs(10);

/// How many runs an object gets from triggers: `burst` at once, and then one in each `period`.
#[derive(Clone, Copy)]
pub(super) struct TriggerLimit {
    pub burst: u32,
    pub period: Duration,
}

impl Default for TriggerLimit {
    fn default() -> Self {
        Self { burst: 50, period: Duration::from_secs(2) }
    }
}

pub(super) struct Causes {
    pub kind: Arc<str>,
    limit: TriggerLimit,
    /// The group and the plural of each kind whose events can trigger.
    watched: BTreeSet<(String, String)>,
    /// Times are counted from this, so that none can overflow.
    epoch: Instant,
    inner: Mutex<Inner>,
}

#[derive(Default)]
struct Inner {
    objects: HashMap<ObjectKey, Record>,
    written: Written,
}

#[derive(Default)]
struct Record {
    /// The trigger of its next run. Of several, the one that matters most.
    next: Option<Trigger>,
    run: Option<Box<Run>>,
    /// What its last run asked the server to write.
    requests: Requests,
    /// When its token bucket for triggers is full again.
    refilled_at: Duration,
    /// When the `advance` that its last run returned is due.
    advances_at: Option<Duration>,
    /// Its loop has been logged.
    is_slowed: bool,
    /// Its latest run had low priority.
    ran_low: bool,
    /// On an untracked client, until when a change of its status counts as the echo of that run.
    guesses_low_until: Duration,
}

impl Record {
    /// Whether it has something that the next run needs.
    fn is_for_next_run(&self) -> bool {
        self.next.is_some() || self.advances_at.is_some() || !self.requests.is_empty()
    }

    /// Whether a recent run still bears on how a trigger is queued.
    fn has_recent_run(&self, now: Duration) -> bool {
        now < self.refilled_at.max(self.guesses_low_until)
    }
}

#[derive(Default)]
struct Run {
    trigger: Option<Trigger>,
    requests: Requests,
    in_doubt: InDoubt,
    /// How many of its writes to its own object have yet to be answered.
    writes_in_flight: usize,
}

/// How a trigger goes into the queue.
pub(super) struct AddPolicy {
    pub cuts_backoff: bool,
    pub supersedes: bool,
    pub delay: Duration,
    pub is_low: bool,
}

impl AddPolicy {
    fn new(key: &ObjectKey, trigger: &Trigger, delay: Duration) -> Self {
        let supersedes = trigger.supersedes(key);
        Self { cuts_backoff: trigger.cuts_backoff(), supersedes, delay, is_low: false }
    }
}

impl Causes {
    pub fn new(kind: Arc<str>, limit: TriggerLimit, watched: BTreeSet<(String, String)>) -> Self {
        Self { kind, limit, watched, epoch: Instant::now(), inner: Mutex::default() }
    }

    /// Records a trigger of `key`, and returns how it is to be queued.
    pub fn record(&self, key: &ObjectKey, trigger: &Trigger) -> AddPolicy {
        let mut inner = self.inner.lock();
        let Inner { objects, written } = &mut *inner;
        let record = objects.entry(key.clone()).or_default();
        // What only looks like an echo may be somebody else's change of a status.
        let may_be_low = match trigger {
            Trigger::Echo(guess) => {
                guess.object == *key && self.epoch.elapsed() < record.guesses_low_until
            }
            _ => true,
        };
        // An event can overtake the reply to the write that caused it. So one that comes during a
        // run is queued as an echo, and `end_run` queues it again as news if no write has explained
        // it.
        let trigger = match (trigger, &mut record.run) {
            (Trigger::News(event), _) if written.explain(key, event) => {
                Trigger::Echo(event.clone())
            }
            (Trigger::News(event), Some(run))
                if !event.is_listed && (run.writes_in_flight > 0 || !event.supersedes(key)) =>
            {
                match run.in_doubt.add(event) {
                    true => Trigger::Echo(event.clone()),
                    false => trigger.clone(),
                }
            }
            _ => trigger.clone(),
        };
        let delay = if trigger.may_loop() { self.delay(record) } else { Duration::ZERO };
        let is_low = record.ran_low && matches!(trigger, Trigger::Echo(_)) && may_be_low;
        let policy = AddPolicy { is_low, ..AddPolicy::new(key, &trigger, delay) };
        let begins_loop = !delay.is_zero() && !std::mem::replace(&mut record.is_slowed, true);
        let to_log = begins_loop.then(|| record.next.as_ref().unwrap_or(&trigger).to_string());
        let rank = |it: &Trigger| (it.cuts_backoff(), it.may_loop());
        if record.next.as_ref().is_none_or(|earlier| rank(earlier) <= rank(&trigger)) {
            record.next = Some(trigger);
        }
        drop(inner);
        if let Some(trigger) = to_log {
            let (kind, period) = (&*self.kind, self.limit.period);
            let message = "an object keeps being triggered, and is slowed to one such run in";
            tracing::warn!(kind, object = %key, trigger, "{message} {period:?}");
        }
        policy
    }

    /// Records that an event which was in doubt is news.
    fn record_news(&self, key: &ObjectKey, record: &mut Record, event: ObjectEvent) -> AddPolicy {
        let delay = self.delay(record);
        AddPolicy::new(key, record.next.insert(Trigger::News(event)), delay)
    }

    /// How long a trigger has to wait for a token.
    fn delay(&self, record: &Record) -> Duration {
        let TriggerLimit { burst, period } = self.limit;
        let allowed_at = record.refilled_at.saturating_sub(period.saturating_mul(burst - 1));
        allowed_at.saturating_sub(self.epoch.elapsed())
    }

    /// Records that a reconcile of `key` begins. Returns its trigger, unless its last action asked
    /// for it.
    pub fn begin_run(&self, key: &ObjectKey, is_low: bool, is_tracked: bool) -> Option<Trigger> {
        let (mut inner, now) = (self.inner.lock(), self.epoch.elapsed());
        let record = inner.objects.entry(key.clone()).or_default();
        record.ran_low = is_low;
        let is_advance = record.advances_at.take().is_some_and(|due| due <= now);
        let trigger = record.next.take().filter(|_| !is_advance);
        // Not twice in a row, or an object whose status somebody else keeps changing would stay
        // low.
        let guesses_low = is_low && !is_tracked && !matches!(trigger, Some(Trigger::Echo(_)));
        record.guesses_low_until = if guesses_low { Duration::MAX } else { Duration::ZERO };
        if trigger.as_ref().is_some_and(Trigger::may_loop) {
            let TriggerLimit { burst, period } = self.limit;
            // Its own timer may start runs faster than that, which must not leave it owing tokens.
            let latest = now.saturating_add(period.saturating_mul(burst));
            record.refilled_at = record.refilled_at.max(now).saturating_add(period).min(latest);
        }
        record.run = Some(Box::new(Run { trigger: trigger.clone(), ..Run::default() }));
        trigger
    }

    /// Records that it has ended, perhaps with an `advance` after some delay. If a trigger from
    /// during the run has turned out to be news, returns its terms.
    pub fn end_run(&self, key: &ObjectKey, advance: Option<Duration>) -> Option<AddPolicy> {
        let (mut inner, now) = (self.inner.lock(), self.epoch.elapsed());
        let record = inner.objects.get_mut(key)?;
        record.advances_at = advance.map(|delay| now.saturating_add(delay));
        let Run { requests, in_doubt, .. } = *record.run.take()?;
        record.requests = requests;
        record.guesses_low_until = record.guesses_low_until.min(now + ECHO_WINDOW);
        if let Some(event) = in_doubt.into_news(key) {
            return Some(self.record_news(key, record, event));
        }
        if !record.is_for_next_run() && !record.has_recent_run(now) {
            inner.objects.remove(key);
        }
        None
    }

    /// What has triggered the present or else the next run of `key`, in words.
    pub fn explain(&self, key: &ObjectKey) -> Option<String> {
        let inner = self.inner.lock();
        let record = inner.objects.get(key)?;
        let trigger = record.run.as_ref().map_or(&record.next, |run| &run.trigger).as_ref()?;
        let mut text = format!("triggered by {trigger}");
        if trigger.may_loop() && record.is_slowed && !self.delay(record).is_zero() {
            text += &format!(", in a loop that is slowed to one run in {:?}", self.limit.period);
        }
        Some(text)
    }

    /// Observes the writes of one reconcile of `key`. It calls `add` if they turn out not to
    /// explain a new spec.
    pub fn observer(
        self: &Arc<Self>,
        key: &ObjectKey,
        add: impl Fn(&ObjectKey, AddPolicy) + Send + Sync + 'static,
    ) -> Arc<dyn Observer> {
        Arc::new(RunObserver { causes: self.clone(), key: key.clone(), add })
    }

    /// Forgets old writes, and the objects that are at rest and not `is_queued`.
    pub async fn clean_up(&self, is_queued: impl Fn(&ObjectKey) -> bool) {
        loop {
            sleep(CLEAN_UP_EVERY).await;
            let (Inner { objects, written }, now) = (&mut *self.inner.lock(), self.epoch.elapsed());
            written.age();
            objects.retain(|key, record| {
                record.is_slowed &= now < record.refilled_at;
                record.run.is_some()
                    || record.has_recent_run(now)
                    || record.is_for_next_run() && is_queued(key)
            });
            objects.shrink_if_sparse();
        }
    }
}

struct RunObserver<F> {
    causes: Arc<Causes>,
    key: ObjectKey,
    add: F,
}

impl<F: Fn(&ObjectKey, AddPolicy) + Send + Sync> Observer for RunObserver<F> {
    fn follows(&self, group: &str, plural: &str) -> bool {
        self.causes.watched.iter().any(|watched| (&*watched.0, &*watched.1) == (group, plural))
    }

    fn cached(&self, _: &ResourcePath<'_>) -> Cached {
        Cached::new()
    }

    fn record_in_flight(&self, path: &ResourcePath<'_>, is_in_flight: bool) {
        let Self { causes, key, add } = self;
        if path.name != Some(key.name()) {
            return;
        }
        let mut inner = causes.inner.lock();
        let Some(record) = inner.objects.get_mut(key) else { return };
        let Some(run) = &mut record.run else { return };
        // Saturating, because a write that began in an earlier run may end in this one.
        run.writes_in_flight =
            run.writes_in_flight.saturating_add_signed(if is_in_flight { 1 } else { -1 });
        if run.writes_in_flight == 0
            && let Some(event) = run.in_doubt.take_new_intent(key)
        {
            let policy = causes.record_news(key, record, event);
            drop(inner);
            add(key, policy);
        }
    }

    fn observe(&self, write: &Write<'_>) {
        let Self { causes, key, .. } = self;
        let Inner { objects, written } = &mut *causes.inner.lock();
        let Some(Record { run: Some(run), requests, .. }) = objects.get_mut(key) else { return };
        if let (Effect::Stored(object), Some(intent)) = (write.effect, write.intent)
            && run.requests.add(requests, intent, object)
        {
            return;
        }
        written.add(key, write, &mut run.in_doubt);
    }
}
