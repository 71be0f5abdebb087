//! The settings of a queue.

use std::fmt;
use std::hash::{BuildHasher, Hash};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tracing::Span;

use super::handle::WorkQueue;
use super::options::AddOptions;
use super::run_end::RunEnd;
use super::runtime::{Hooks, Series, Shared};
use super::settings::{Debounce, Settings};
use super::state::{Label, State};
use crate::{Adaptive, Backoff, ConfigError, DefaultHashBuilder, Jitter, Rate};

/// The settings of a [`WorkQueue`], from [`WorkQueue::builder`].
///
/// ```
/// use std::time::Duration;
/// use keylane::{Rate, WorkQueue};
///
/// #[derive(Clone, PartialEq, Eq, Hash)]
/// struct Disk { vm: u32, slot: u8 }
///
/// let queue = WorkQueue::builder()
///     .concurrency(32)
///     .group_by(|disk: &Disk| Some(disk.vm), 1)
///     .rate(Rate::window(100, Duration::from_secs(60)))
///     .timeout(Duration::from_secs(300))
///     .build()?;
/// queue.add(Disk { vm: 7, slot: 0 });
/// # Ok::<(), keylane::ConfigError>(())
/// ```
#[must_use]
pub struct WorkQueueBuilder<K> {
    settings: Settings,
    hooks: Hooks<K>,
    seed: Option<u64>,
    is_concurrency_chosen: bool,
    /// A setting that was given twice, where the second would have lifted the first's cap unnoticed.
    repeated: Option<&'static str>,
}

impl<K> WorkQueue<K> {
    /// A queue with the default settings, which [`WorkQueueBuilder`] lists.
    pub fn new() -> Self {
        Self::builder().assemble()
    }

    /// Starts from the default settings.
    pub fn builder() -> WorkQueueBuilder<K> {
        WorkQueueBuilder::default()
    }
}

impl<K> Default for WorkQueue<K> {
    fn default() -> Self {
        Self::new()
    }
}

impl<K> Default for WorkQueueBuilder<K> {
    fn default() -> Self {
        Self {
            settings: Settings::default(),
            hooks: Hooks {
                name: None,
                group_of: None,
                tenant_of: None,
                span_of: None,
                show_key: None,
                on_run_end: Vec::new(),
                on_notify: None,
                clone_key: OnceLock::new(),
            },
            seed: None,
            is_concurrency_chosen: false,
            repeated: None,
        }
    }
}

impl<K> WorkQueueBuilder<K> {
    /// The most items that are out at once, through `get` or `run`, apart from those that
    /// [stand aside](crate::step_aside). The default is 8, and
    /// `usize::MAX` is unbounded. [`WorkQueue::set_concurrency`] changes it later.
    pub fn concurrency(mut self, concurrency: usize) -> Self {
        self.settings.concurrency = concurrency;
        self.is_concurrency_chosen = true;
        self
    }

    /// Lets the concurrency find itself within `bounds`, starting from
    /// [`concurrency`](Self::concurrency). [`Adaptive`] describes the rule.
    ///
    /// Return [`Action::overloaded`](crate::Action::overloaded) when the backend refuses a call or is
    /// away. A [`timeout`](Self::timeout) counts as that too.
    ///
    /// ```
    /// use keylane::{Adaptive, WorkQueue};
    ///
    /// let queue = WorkQueue::<String>::builder().adaptive(Adaptive::between(1, 512)).build()?;
    /// assert_eq!(queue.stats().concurrency, 8);
    /// # Ok::<(), keylane::ConfigError>(())
    /// ```
    pub fn adaptive(mut self, bounds: Adaptive) -> Self {
        self.settings.adaptive = Some(bounds);
        self.is_concurrency_chosen = true;
        self
    }

    /// Whether neither [`concurrency`](Self::concurrency) nor [`adaptive`](Self::adaptive) has been
    /// called. It is for a library that lets its user configure a queue, and has a default of its own.
    ///
    /// ```
    /// let builder = keylane::WorkQueue::<String>::builder();
    /// assert!(builder.has_default_concurrency());
    /// assert!(!builder.concurrency(8).has_default_concurrency());
    /// ```
    pub fn has_default_concurrency(&self) -> bool {
        !self.is_concurrency_chosen
    }

    /// How long a key waits after a failure. The default doubles from 5 ms up to 1000 s.
    pub fn backoff(mut self, backoff: Backoff) -> Self {
        self.settings.backoff = backoff;
        self
    }

    /// What is added to each requeue and retry. The default is up to a tenth of the delay.
    pub fn jitter(mut self, jitter: Jitter) -> Self {
        self.settings.jitter = jitter;
        self
    }

    /// Makes jitter and spreading repeatable, for tests and simulations. The default is random.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = Some(seed);
        self
    }

    /// How many [`advance`](crate::Action::advance)s in a row keep a key's place. The next goes to
    /// the back of the line, so a key that never ends cannot shut others out. The default is 32.
    pub fn max_advances(mut self, max_advances: u32) -> Self {
        self.settings.max_advances = max_advances;
        self
    }

    /// Lets at most `limit` keys of one group run at once. A key whose group is `None` has no
    /// such limit.
    ///
    /// A key whose group is full holds no worker, delays no other key and keeps its place. Groups
    /// are compared exactly. `group_of` is called at each add, outside the queue's mutex, and a
    /// running key counts against the group that it started in. A key has one group, so a second call of
    /// this is an error: for a second cap, take a `KeyedSemaphore` in the handler.
    pub fn group_by<G, F>(mut self, group_of: F, limit: usize) -> Self
    where
        G: Hash + Eq + Send + 'static,
        F: Fn(&K) -> Option<G> + Send + Sync + 'static,
    {
        let hasher = DefaultHashBuilder::default();
        self.refuse_repeat("group_by", self.hooks.group_of.is_some());
        self.hooks.group_of = Some(Box::new(move |key| {
            group_of(key).map(|group| Label::new(hasher.hash_one(&group), group))
        }));
        self.settings.group_limit = limit;
        self
    }

    /// Within each priority, shares the workers' time equally among the tenants that have a key which
    /// could run, so that one with a backlog or with slow runs does not hold up the rest. A tenant's own
    /// keys go in their order.
    ///
    /// A run is charged while it has a worker and other keys wait. The next worker goes to the tenant that
    /// has had the least, and one that had no key in line saves nothing up. A run that hangs uses up its
    /// own tenant's share until the [`timeout`](Self::timeout) ends it. After some minutes one such
    /// tenant at a time gets a worker more. The tenants of runs also take
    /// turns at a `Throttle`, an `AdaptiveLimit` and a `ProvisioningLimit`. Behind the first two, the last
    /// free worker may idle for an eighth of a slow tenant's run, at most 10 s, so that a tenant with quick
    /// runs gets its share; that tenant is charged for it.
    ///
    /// `tenant_of` is called at each add, outside the queue's mutex. Tenants and
    /// [groups](Self::group_by) may overlap in any way. Where a tenant's key is overtaken by its
    /// newer ones because its group is busy, that group gives every other hand-out to such keys.
    ///
    /// ```
    /// use keylane::{Action, WorkQueue};
    ///
    /// let mut queue = WorkQueue::builder().fair_by(|&(team, _): &(char, u32)| team).build()?;
    /// queue.extend([('a', 1), ('a', 2), ('a', 3), ('b', 1)]);
    /// let items = Vec::from_iter(std::iter::from_fn(|| queue.try_get()));
    /// assert!(items.iter().map(|item| item.key()).eq(&[('a', 1), ('b', 1), ('a', 2), ('a', 3)]));
    /// # Ok::<(), keylane::ConfigError>(())
    /// ```
    pub fn fair_by<T, F>(self, tenant_of: F) -> Self
    where
        T: Hash + Eq + Send + 'static,
        F: Fn(&K) -> T + Send + Sync + 'static,
    {
        self.fair_by_weighted(tenant_of, |_| 1)
    }

    /// As [`fair_by`](Self::fair_by), with shares in proportion to the tenants' weights.
    ///
    /// `weight_of` is called at each add, and the latest answer holds. A weight of zero counts as one,
    /// since no tenant may starve.
    pub fn fair_by_weighted<T, F, W>(mut self, tenant_of: F, weight_of: W) -> Self
    where
        T: Hash + Eq + Send + 'static,
        F: Fn(&K) -> T + Send + Sync + 'static,
        W: Fn(&T) -> u32 + Send + Sync + 'static,
    {
        let hasher = DefaultHashBuilder::default();
        self.refuse_repeat("fair_by", self.hooks.tenant_of.is_some());
        self.hooks.tenant_of = Some(Box::new(move |key| {
            let tenant = tenant_of(key);
            let weight = weight_of(&tenant);
            (Label::new(hasher.hash_one(&tenant), tenant), weight)
        }));
        self
    }

    /// Holds an add back until its key has seen no add for `quiet`, but no longer than `max_wait`
    /// after the first.
    ///
    /// It applies to adds without a delay. It never postpones a key that is already due, nor a
    /// run that an action or a delayed add has asked for.
    pub fn debounce(mut self, quiet: Duration, max_wait: Duration) -> Self {
        self.settings.debounce = Some(Debounce { quiet, max_wait });
        self
    }

    /// Caps how fast keys are handed out. Adds are never charged, so a key that is added a
    /// thousand times costs one hand-out. A second call of this is an error: for several rates, take a
    /// `Throttle` in the handler.
    pub fn rate(mut self, rate: Rate) -> Self {
        self.refuse_repeat("rate", self.settings.rate.is_some());
        self.settings.rate = Some(rate);
        self
    }

    /// Makes [`WorkQueue::run`] cancel a handler this long after its key was handed out, which counts as
    /// [`Action::retry`](crate::Action::retry). Time for which it has [lent its worker](crate::step_aside) does not
    /// count. Items from `get` have no timeout.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = Some(timeout);
        self
    }

    /// Makes [`WorkQueue::try_add`] refuse a new key once the queue holds this many. The other
    /// adds must lose no event, and ignore it.
    pub fn max_keys(mut self, max_keys: usize) -> Self {
        self.settings.max_keys = max_keys;
        self
    }

    /// The queue's label in traces and metrics.
    ///
    /// With the feature `metrics`, a named queue reports to the recorder that is installed when
    /// it is built.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.hooks.name = Some(name.into());
        self
    }

    /// Makes the span that [`WorkQueue::run`] enters for each run, which can then show the key.
    /// The default is an `INFO` span named `run`, with the fields `queue` and `failures`.
    ///
    /// A log at level `WARN` leaves such spans out. [`show_key`](Self::show_key) works at every level.
    ///
    /// ```
    /// let builder = keylane::WorkQueue::<String>::builder()
    ///     .span(|host| tracing::info_span!("reconcile", %host));
    /// ```
    pub fn span<F>(mut self, span_of: F) -> Self
    where
        F: Fn(&K) -> Span + Send + Sync + 'static,
    {
        self.hooks.span_of = Some(Box::new(span_of));
        self
    }

    /// Says how to show a key: as the field `key` when an error, a panic, a timeout or a `give_up` is
    /// logged, and in a [snapshot](WorkQueue::snapshot)'s table.
    ///
    /// ```
    /// let builder = keylane::WorkQueue::<u32>::builder().show_key(|id| format!("host-{id}"));
    /// ```
    pub fn show_key<F>(mut self, show: F) -> Self
    where
        K: Clone,
        F: Fn(&K) -> String + Send + Sync + 'static,
    {
        self.hooks.show_key = Some(Box::new(show));
        self.hooks.clone_key.get_or_init(|| K::clone);
        self
    }

    /// Notes when each key came due, started and last ran, so that [`WorkQueue::explain`] can say for
    /// how long. That costs three readings of the clock for a run, and 24 bytes for a key.
    ///
    /// A queue that reports metrics or has an [`on_run_end`](Self::on_run_end) hook does so anyway.
    pub fn keep_times(mut self) -> Self {
        self.settings.keeps_times = true;
        self
    }

    /// Calls `hook` at the end of every run, whatever its outcome, to feed a metrics registry or to
    /// record events. Each call of this adds a hook.
    ///
    /// The hook runs outside the queue's mutex, just before the key is let go. So the calls for one key
    /// come in order, and a [`drain`](WorkQueue::drain) waits for them. It should be quick, since the
    /// run keeps its worker meanwhile. A panic in it is logged, and changes nothing.
    ///
    /// ```
    /// use keylane::{Action, WorkQueue};
    ///
    /// let (events, received) = std::sync::mpsc::channel();
    /// let queue = WorkQueue::builder()
    ///     .on_run_end(move |end| {
    ///         let _ = events.send(format!("{}: {:?}", end.key, end.outcome));
    ///     })
    ///     .build()?;
    /// queue.add("host-1");
    /// queue.try_get().unwrap().finish(Action::done());
    /// assert_eq!(received.recv().unwrap(), "host-1: Done");
    /// # Ok::<(), keylane::ConfigError>(())
    /// ```
    pub fn on_run_end<F>(mut self, hook: F) -> Self
    where
        K: Clone,
        F: Fn(&RunEnd<'_, K>) + Send + Sync + 'static,
    {
        self.hooks.on_run_end.push(Box::new(hook));
        self.hooks.clone_key.get_or_init(|| K::clone);
        self.keep_times()
    }

    /// Chooses how a key is added when something that it [depends on](crate::KeyedNotify::depend_on) is
    /// notified. The default is a plain [`add`](WorkQueue::add). With `None` it is not added.
    ///
    /// `hook` is called on the notifier's thread, within `notify` or `depend_on`, and under no mutex.
    ///
    /// ```
    /// use keylane::{AddOptions, Priority, WorkQueue};
    ///
    /// // A change that thousands of keys depend on must not hold up events.
    /// let background = AddOptions::new().priority(Priority::Low);
    /// let queue = WorkQueue::<u32>::builder().on_notify(move |_vm| Some(background)).build()?;
    /// # Ok::<(), keylane::ConfigError>(())
    /// ```
    pub fn on_notify<F>(mut self, hook: F) -> Self
    where
        K: Clone,
        F: Fn(&K) -> Option<AddOptions> + Send + Sync + 'static,
    {
        self.refuse_repeat("on_notify", self.hooks.on_notify.is_some());
        self.hooks.on_notify = Some(Box::new(hook));
        self.hooks.clone_key.get_or_init(|| K::clone);
        self
    }

    /// Makes the queue.
    ///
    /// # Errors
    ///
    /// If the concurrency, the group limit, `max_keys`, the timeout or the quiet period is zero, if
    /// `max_wait` is shorter than the quiet period, or if the [`Adaptive`], [`Backoff`], [`Jitter`] or [`Rate`] is
    /// invalid. Also if `group_by`, `fair_by`, `rate` or `on_notify` was called twice.
    pub fn build(self) -> Result<WorkQueue<K>, ConfigError> {
        if let Some(setting) = self.repeated {
            let requirement = "be set once, since a second would replace the first";
            return Err(ConfigError::new(setting, format_args!("(set twice)"), requirement));
        }
        self.settings.validate()?;
        Ok(self.assemble())
    }

    fn refuse_repeat(&mut self, setting: &'static str, is_set: bool) {
        self.repeated = self.repeated.or(is_set.then_some(setting));
    }

    fn assemble(mut self) -> WorkQueue<K> {
        self.settings.has_tenants = self.hooks.tenant_of.is_some();
        self.settings.has_labels = self.hooks.group_of.is_some() || self.settings.has_tenants;
        let seed = self.seed.unwrap_or_else(|| std::hash::RandomState::new().hash_one(0));
        let series = self.hooks.name.as_deref().and_then(Series::register);
        let state = State::new(self.settings, seed, series.is_some());
        let shared = Arc::new(Shared::new(state, self.hooks, self.settings.timeout, series));
        // Publishes the gauges that do not start at zero.
        shared.step(|_, _| ());
        WorkQueue { shared }
    }
}

impl<K> fmt::Debug for WorkQueueBuilder<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WorkQueueBuilder")
            .field("name", &self.hooks.name)
            .field("settings", &self.settings)
            .field("seed", &self.seed)
            .finish_non_exhaustive()
    }
}
