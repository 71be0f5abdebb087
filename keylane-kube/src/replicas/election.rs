//! Leader election.
//!
//! `kube-lease-manager` decides who should lead. It compares wall clocks, writes without a
//! precondition and stays silent while the API server is away, so two replicas can both be told
//! that they lead. The one that it names therefore also takes a [`ClusterLock`], and leads only
//! while it has both. The lock gives a term its deadline and its fencing token.

use std::convert::Infallible;
use std::time::Duration;

use k8s_openapi::api::coordination::v1::LeaseSpec;
use kube_lease_manager::{LeaseCreateMode, LeaseManager, LeaseManagerBuilder, LeaseManagerError};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::lease::{Kind, Mirror, Stored, View};
use super::{ClusterLock, ClusterLockGuard, Error, Fence, Replica, joined};

/// A replica that stands for election until it resigns or is dropped.
pub(crate) struct Candidate {
    terms: watch::Receiver<Option<Fence>>,
    resign: DropGuard,
    campaign: JoinHandle<Result<(), Error>>,
}

impl Candidate {
    pub(crate) async fn stand(replica: &Replica, name: &str) -> Result<Self, Error> {
        let ballot = Mirror::open(replica, name, Kind::Election).await?;
        ballot.timing().persist(|| ballot.ensure_document::<Ballot>()).await?;
        let lock = ClusterLock::open_as(replica, name, Kind::Term).await?;
        let campaign =
            Campaign { id: replica.new_holder(), replica: replica.clone(), ballot, lock };
        let ((announce, terms), resign) = (watch::channel(None), CancellationToken::new());
        let campaign = tokio::spawn(campaign.run(announce, resign.clone()));
        Ok(Self { terms, resign: resign.drop_guard(), campaign })
    }

    pub(crate) fn terms(&self) -> Terms {
        Terms(self.terms.clone())
    }

    /// Lets another replica lead at once. The caller has stopped all work of the term.
    pub(crate) async fn resign(self) -> Result<(), Error> {
        drop(self.resign);
        joined(self.campaign).await
    }
}

/// The terms that a candidate wins.
pub(crate) struct Terms(watch::Receiver<Option<Fence>>);

impl Terms {
    /// Waits for the next one to begin.
    pub(crate) async fn next(&mut self) -> Fence {
        while self.0.changed().await.is_ok() {
            if let Some(term) = self.0.borrow_and_update().clone() {
                return term;
            }
        }
        std::future::pending().await
    }
}

/// The election's Lease has only its standard fields.
#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Ballot {}

struct Campaign {
    id: String,
    replica: Replica,
    ballot: Mirror,
    lock: ClusterLock,
}

impl Campaign {
    async fn run(
        self,
        announce: watch::Sender<Option<Fence>>,
        resign: CancellationToken,
    ) -> Result<(), Error> {
        let mut term = None;
        let campaign = async { tokio::join!(self.vote(), self.serve(&mut term, &announce)) };
        resign.run_until_cancelled(campaign).await;
        if let Some(term) = term {
            term.unlock().await?;
        }
        self.ballot.timing().persist(|| self.withdraw()).await
    }

    /// Holds the lock whenever the ballot names us.
    async fn serve(
        &self,
        term: &mut Option<ClusterLockGuard>,
        announce: &watch::Sender<Option<Fence>>,
    ) -> Infallible {
        let timing = self.ballot.timing();
        let names_us = |ballot: Option<&Stored>| ballot.is_some_and(|it| self.is_ours(it));
        loop {
            self.until(names_us).await;
            let locked = tokio::select! {
                locked = self.lock.lock("leader") => locked,
                () = self.until(|ballot| !names_us(ballot)) => continue,
            };
            let guard = match locked {
                Ok(guard) => term.insert(guard),
                Err(error) => {
                    tracing::error!(%error, "elected, but cannot begin the term");
                    timing.back_off().await;
                    continue;
                }
            };
            tracing::info!(token = guard.token(), "leading");
            announce.send_replace(Some(guard.fence().clone()));
            tokio::select! {
                () = guard.lost() => {}
                () = self.until(|ballot| !names_us(ballot)) => {}
            }
            tracing::warn!(token = guard.token(), "no longer leading");
            // The lock stays taken for a margin more, in which the handlers stop.
            guard.fence().end();
            tokio::time::sleep(timing.margin()).await;
            *term = None;
        }
    }

    /// Runs the library, and starts it afresh whenever the ballot is vacated: it does not watch, so
    /// it would sleep out the Lease of a leader that has resigned.
    async fn vote(&self) -> Infallible {
        let timing = self.ballot.timing();
        let is_filled = |ballot: Option<&Stored>| ballot.and_then(Stored::holder).is_some();
        loop {
            let vacated = async {
                self.until(is_filled).await;
                self.until(|ballot| !is_filled(ballot)).await;
            };
            let outcome = tokio::select! {
                biased;
                () = self.until(|it| it.is_some_and(|it| it.data::<Ballot>().is_err())) => {
                    self.ballot.document::<Ballot>().map(drop)
                }
                () = vacated => Ok(()),
                failed = self.vacate_when_silent() => failed,
                failed = self.manage() => failed,
            };
            if let Err(error) = outcome {
                tracing::warn!(%error, "could not take part in the election");
                timing.back_off().await;
            }
        }
    }

    async fn manage(&self) -> Result<(), Error> {
        let timing = self.ballot.timing();
        self.ballot.ensure_document::<Ballot>().await?;
        // The library's requests have no time limit, and it does nothing between calls.
        let Ok(manager) = timeout(timing.request_timeout(), self.manager()).await else {
            return Ok(());
        };
        let manager = manager.map_err(|error| self.translate("get", error))?;
        loop {
            if let Ok(Err(error)) = timeout(timing.lease, manager.changed()).await {
                return Err(self.translate("get or patch", error));
            }
        }
    }

    async fn manager(&self) -> Result<LeaseManager, LeaseManagerError> {
        let seconds = u64::from(self.ballot.timing().lease_seconds());
        LeaseManagerBuilder::new(self.replica.client.clone(), self.ballot.family().lease_name())
            .with_namespace(&self.replica.namespace)
            .with_create_mode(LeaseCreateMode::UseExistent)
            .with_identity(&self.id)
            .with_duration(seconds)
            .with_grace(seconds * 2 / 3)
            .build()
            .await
    }

    fn translate(&self, verb: &'static str, error: LeaseManagerError) -> Error {
        match error {
            LeaseManagerError::KubeError(error) => self.ballot.error(verb, error),
            other => self.ballot.error(verb, kube::Error::Service(other.into())),
        }
    }

    /// The library would wait for a dead leader as long as that one's wall clock was ahead of ours.
    async fn vacate_when_silent(&self) -> Result<(), Error> {
        loop {
            let (ballot, Ballot {}) = self.ballot.document()?;
            // A second late, so as not to race the library where the clocks agree.
            let overdue = |ballot: &Stored| ballot.expiry() + Duration::from_secs(1);
            match ballot.filter(|ballot| ballot.holder().is_some()) {
                Some(ballot) if overdue(&ballot) <= Instant::now() => self.vacate(&ballot).await?,
                Some(ballot) => sleep_until(overdue(&ballot)).await,
                None => self.until(|ballot| ballot.and_then(Stored::holder).is_some()).await,
            }
        }
    }

    /// The library's own release would clear the ballot whoever held it by then.
    async fn withdraw(&self) -> Result<(), Error> {
        let name = self.ballot.family().lease_name();
        while let Some(ballot) = self.ballot.fetch(&name).await?.filter(|it| self.is_ours(it)) {
            self.vacate(&ballot).await?;
        }
        Ok(())
    }

    async fn vacate(&self, ballot: &Stored) -> Result<(), Error> {
        let lease_transitions = ballot.lease.spec.as_ref().and_then(|spec| spec.lease_transitions);
        let vacant = LeaseSpec { lease_transitions, ..LeaseSpec::default() };
        if self.ballot.swap(ballot.name(), Some(ballot), vacant, &Ballot {}).await?.is_none() {
            self.ballot.fetch(ballot.name()).await?;
        }
        Ok(())
    }

    fn is_ours(&self, ballot: &Stored) -> bool {
        ballot.holder() == Some(&self.id) && ballot.data::<Ballot>().is_ok()
    }

    async fn until(&self, holds: impl Fn(Option<&Stored>) -> bool) {
        let name = self.ballot.family().lease_name();
        let holds = |view: &View| holds(view.get(&name).map(|ballot| &**ballot));
        _ = self.ballot.changes().wait_for(holds).await;
    }
}
