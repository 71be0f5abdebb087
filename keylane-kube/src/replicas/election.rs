//! Leader election: whoever holds one key of a [`ClusterLock`] leads.
//!
//! The controllers of one process share one `Candidate`, whose task tries for the lock again and
//! again. Each controller has a `Candidacy`, which is its share in that.
//!
//! # Invariants
//!
//! - An election has at most one candidate at a time. The next starts only after the last has
//!   resigned.
//! - The lock is released only once every controller has resigned, and so has stopped its work.
//! - While any controller is unavailable, none stands.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::lock::LastTerm;
use super::metrics::{Gauge, LEADING};
use super::protocol::lock::{LockData, LockExtra};
use super::store::{Kind, LEADER_KEY, Store};
use super::task::joined;
use super::timing::Timing;
use super::{ClusterLock, ClusterLockGuard, Error, Fence, LeaseFailures, Replica};
use crate::observable::Observable;

/// This replica's part in one leader election. Clones share it, and controllers that are
/// [`elected_by`](crate::ControllerBuilder::elected_by) it lead together, on one Lease.
///
/// ```no_run
/// # use k8s_openapi::api::core::v1::{Node, Pod};
/// # use keylane_kube::ControllerBuilder;
/// # fn example(client: kube::Client, pods: ControllerBuilder<Pod>, nodes: ControllerBuilder<Node>) {
/// use keylane_kube::replicas::{Election, Replica};
///
/// let election = Election::new(&Replica::new(client, "operators"), "my-operator");
/// let (pods, nodes) = (pods.elected_by(&election), nodes.elected_by(&election));
/// # }
/// ```
///
/// The replica stands while any of those controllers runs, and resigns when the last has ended. If
/// one of them has to [step down](crate::hand_overs), all do. A
/// [`Manager`](crate::Manager) also starts and stops them together.
#[derive(Clone)]
pub struct Election(Arc<Shared>);

struct Shared {
    replica: Replica,
    name: String,
    /// Locked while a candidate stands or resigns, so that there is one at a time.
    candidate: tokio::sync::Mutex<Weak<Candidate>>,
    latest_term: Arc<Observable<Option<Fence>>>,
    /// It outlives a candidate, as when the replica steps down during an outage.
    last_term: LastTerm,
    /// How many controllers have the election. `None` until the first.
    participants: Observable<Option<usize>>,
    /// How many of the controllers cannot work at present.
    unavailable: Observable<usize>,
    watermark_writers: Arc<Mutex<WatermarkWriters>>,
}

/// The name of each controller that has needed a watermark.
#[derive(Default)]
struct WatermarkWriters(Vec<Arc<str>>);

impl WatermarkWriters {
    /// Keeps the watermarks that just one controller has kept up to date. Any other may be from
    /// before a last run that was made in this term, or before a successor that was built in it.
    fn drop_stale(&self, LockExtra { watermark, watermarks }: &mut LockExtra) {
        let are_named = self.0.len() > 1;
        watermark.take_if(|_| self.0.len() != 1);
        watermarks
            .retain(|name, _| are_named && self.0.iter().filter(|it| ***it == **name).count() == 1);
    }
}

impl Election {
    /// The election called `name`, which is a DNS label. Nothing is checked or sent until a
    /// controller runs.
    pub fn new(replica: &Replica, name: impl Into<String>) -> Self {
        let (candidate, latest_term, last_term, participants, unavailable, watermark_writers) =
            Default::default();
        let (replica, name) = (replica.with_own_failures(), name.into());
        let shared = Shared {
            replica,
            name,
            candidate,
            latest_term,
            last_term,
            participants,
            unavailable,
            watermark_writers,
        };
        Self(Arc::new(shared))
    }

    /// The present term, if this replica leads.
    pub fn term(&self) -> Option<Fence> {
        self.0.latest_term.get().filter(Fence::is_held)
    }

    /// Waits until this replica leads, for work of the leader that is no reconcile.
    ///
    /// It is the controllers that stand for election, so this waits for the first
    /// [`elected_by`](crate::ControllerBuilder::elected_by) too, and is `None` once all have ended
    /// or were dropped. To lead without a controller, hold a [`ClusterLock`].
    ///
    /// ```no_run
    /// # async fn collect_garbage_for_ever() {}
    /// # async fn example(election: keylane_kube::replicas::Election) {
    /// while let Some(term) = election.elected().await {
    ///     term.run(collect_garbage_for_ever()).await;
    /// }
    /// # }
    /// ```
    ///
    /// A shutdown does not wait for that work: it is cancelled as the term ends.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses nothing.
    pub async fn elected(&self) -> Option<Fence> {
        tokio::select! {
            biased;
            () = self.0.participants.until(|participants| participants == Some(0)) => None,
            term = self.until_term() => Some(term),
        }
    }

    async fn until_term(&self) -> Fence {
        loop {
            let changed = self.0.latest_term.changed();
            if let Some(term) = self.term() {
                return term;
            }
            changed.await;
        }
    }

    pub(crate) fn enter(&self) -> Participation {
        self.0.participants.modify(|participants| *participants.get_or_insert(0) += 1);
        Participation { election: self.clone() }
    }

    pub(crate) fn replica(&self) -> &Replica {
        &self.0.replica
    }

    pub(crate) fn add_watermark_writer(&self, name: Arc<str>) {
        self.0.watermark_writers.lock().0.push(name);
    }

    pub(crate) fn has_several_watermark_writers(&self) -> bool {
        self.0.watermark_writers.lock().0.len() > 1
    }

    /// Makes the other controllers step down, and keeps them from standing until the result is
    /// dropped.
    pub(crate) fn unavailable(&self) -> Unavailable<'_> {
        self.0.unavailable.modify(|unavailable| *unavailable += 1);
        Unavailable(self)
    }

    pub(crate) async fn until_any_unavailable(&self) {
        self.0.unavailable.until(|unavailable| unavailable > 0).await;
    }

    /// Waits until every controller is available, and then joins the candidate or starts one.
    pub(crate) async fn stand(&self) -> Result<Candidacy, Error> {
        self.0.unavailable.until(|unavailable| unavailable == 0).await;
        let mut standing = self.0.candidate.lock().await;
        let candidate = match standing.upgrade() {
            Some(candidate) => candidate,
            None => Arc::new(Candidate::stand(&self.0).await?),
        };
        *standing = Arc::downgrade(&candidate);
        Ok(Candidacy { election: self.clone(), candidate })
    }
}

impl fmt::Debug for Election {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Election")
            .field("name", &self.0.name)
            .field("replica", &self.0.replica)
            .field("leading", &self.term().is_some())
            .finish()
    }
}

/// A controller that stands in the election, or will.
pub(crate) struct Participation {
    pub election: Election,
}

impl Drop for Participation {
    fn drop(&mut self) {
        self.election
            .0
            .participants
            .modify(|participants| *participants = participants.map(|count| count - 1));
    }
}

pub(crate) struct Unavailable<'a>(&'a Election);

impl Drop for Unavailable<'_> {
    fn drop(&mut self) {
        self.0.0.unavailable.modify(|unavailable| *unavailable -= 1);
    }
}

/// One controller's share in the candidate.
pub(crate) struct Candidacy {
    election: Election,
    candidate: Arc<Candidate>,
}

impl Candidacy {
    pub(crate) async fn elected(&self) -> Fence {
        self.election.until_term().await
    }

    /// The last to resign lets another replica lead at once. The caller has stopped all its work of
    /// the term.
    pub(crate) async fn resign(self) -> Result<(), Error> {
        let _standing = self.election.0.candidate.lock().await;
        let Some(candidate) = Arc::into_inner(self.candidate) else { return Ok(()) };
        drop(candidate.resign);
        joined(candidate.campaign).await
    }
}

/// A replica that stands for election until it resigns or is dropped.
struct Candidate {
    resign: DropGuard,
    campaign: JoinHandle<Result<(), Error>>,
    _counted: CandidateCount,
}

impl Candidate {
    async fn stand(
        Shared { replica, name, latest_term, last_term, watermark_writers, .. }: &Shared,
    ) -> Result<Self, Error> {
        let store = Store::open(replica, name, Kind::Term).await?;
        let (timing, lease) = (store.timing, store.family.lease_name_for(LEADER_KEY));
        if let Some(stored) = timing.persist(|| store.fetch(&lease)).await? {
            stored.data::<LockData>()?;
        }
        let resign = CancellationToken::new();
        let campaign = Campaign {
            lock: ClusterLock::over(replica, store, Some(last_term.clone())),
            timing,
            failures: replica.failures().clone(),
            latest_term: latest_term.clone(),
            watermark_writers: watermark_writers.clone(),
            term: None,
            leading: Gauge::new(LEADING, name),
        };
        let campaign = tokio::spawn(campaign.run(resign.clone()));
        Ok(Self {
            resign: resign.drop_guard(),
            campaign,
            _counted: CandidateCount::count(replica, name),
        })
    }
}

/// The candidates of this process, counted by namespace, election and identity.
static CANDIDATES: Mutex<BTreeMap<[String; 3], usize>> = Mutex::new(BTreeMap::new());

struct CandidateCount([String; 3]);

impl CandidateCount {
    fn count(replica: &Replica, name: &str) -> Self {
        let key = [&*replica.namespace, name, &*replica.identity].map(str::to_owned);
        let count = *CANDIDATES.lock().entry(key.clone()).and_modify(|it| *it += 1).or_insert(1);
        if count > 1 {
            tracing::warn!(
                election = name,
                "this process stands twice in one election, so only one of those controllers can run \
                 at a time: to lead together, give them one Election through elected_by"
            );
        }
        Self(key)
    }
}

impl Drop for CandidateCount {
    fn drop(&mut self) {
        CANDIDATES.lock().retain(|key, count| {
            *count -= usize::from(*key == self.0);
            *count > 0
        });
    }
}

struct Campaign {
    lock: ClusterLock,
    timing: Timing,
    failures: Arc<LeaseFailures>,
    latest_term: Arc<Observable<Option<Fence>>>,
    watermark_writers: Arc<Mutex<WatermarkWriters>>,
    term: Option<ClusterLockGuard>,
    leading: Gauge,
}

impl Campaign {
    async fn run(mut self, resign: CancellationToken) -> Result<(), Error> {
        resign.run_until_cancelled(self.win_terms()).await;
        self.leading.set(0);
        if let Some(term) = self.term {
            term.fence()
                .edit_watermarks(|watermarks| self.watermark_writers.lock().drop_stale(watermarks));
            return term.unlock().await;
        }
        // An attempt that is under way may still win, and then unlocks. The process should not exit
        // before that, or the others have to wait for the Lease to expire.
        _ = timeout(self.timing.request_timeout(), self.lock.idle(LEADER_KEY)).await;
        Ok(())
    }

    async fn win_terms(&mut self) {
        let mut failures = 0u32;
        loop {
            let term = match self.lock.lock(LEADER_KEY).await {
                Ok(guard) => self.term.insert(guard),
                Err(error) => {
                    tracing::warn!(%error, "could not take part in the election");
                    self.failures.record_if_unreadable(&error);
                    sleep(self.timing.pause_after(&error, failures)).await;
                    failures = failures.saturating_add(1);
                    continue;
                }
            };
            failures = 0;
            tracing::info!(token = term.token(), "leading");
            self.leading.set(1);
            self.latest_term.set(Some(term.fence().clone()));

            term.lost().await;
            tracing::warn!(token = term.token(), "no longer leading");
            self.leading.set(0);
            // The lock stays taken for a margin more, in which the handlers stop.
            sleep(self.timing.margin()).await;
            self.term = None;
        }
    }
}
