//! The settings for running as one of several replicas.

use super::ControllerBuilder;
use crate::controller::object::Object;
use crate::controller::roles::Role;
use crate::replicas::{ClusterLimit, Election, Replica};

/// # Replicas
///
/// The [`replicas`](crate::replicas) module has the guide, and the permissions that these need. A
/// replica that cannot list or watch one of its sources steps down: see
/// [`hand_overs`](crate::hand_overs).
impl<K: Object> ControllerBuilder<K> {
    /// Reconciles only while this replica leads the election called `name`. It replaces
    /// [`sharded`](Self::sharded).
    ///
    /// Before its first reconcile, a new leader waits until its [stores](crate::fresh_caches) show
    /// all that the last one wrote, and brings each [`limit`](Self::limit) in line with them. A
    /// leader that may have lost its Lease cancels its reconciles and stands by again; one that
    /// shuts down hands over as soon as they have ended. Each reconcile finds its fencing token
    /// through [`Fence::current`](crate::replicas::Fence::current).
    ///
    /// Several controllers in one process need [`elected_by`](Self::elected_by). With this they
    /// would compete for the Lease, which is logged.
    pub fn leader_election(self, replica: &Replica, name: impl Into<String>) -> Self {
        self.elected_by(&Election::new(replica, name))
    }

    /// [`leader_election`](Self::leader_election), for an election that other controllers of this
    /// process share. They lead together, and stand by together.
    pub fn elected_by(mut self, election: &Election) -> Self {
        self.plan.role = Some(Role::Election(election.enter()));
        self
    }

    /// Divides the objects, by namespace and name, among the replicas that use `name`. It replaces
    /// [`leader_election`](Self::leader_election).
    ///
    /// An object moves only once its running reconcile has ended, or its replica has expired, and
    /// starts once the new owner's [stores](crate::fresh_caches) show what the old one wrote. A
    /// replica that may have expired cancels its reconciles, and joins again when it can. Each
    /// reconcile finds its fencing token through
    /// [`Fence::current`](crate::replicas::Fence::current).
    ///
    /// Every replica still caches all objects. Concurrency, rate and groups count within one
    /// replica. So would a [`limit`](Self::limit), which [`build`](Self::build) therefore refuses:
    /// use [`cluster_limit`](Self::cluster_limit).
    pub fn sharded(mut self, replica: &Replica, name: impl Into<String>) -> Self {
        self.plan.role =
            Some(Role::Shards { replica: replica.with_own_failures(), name: name.into() });
        self
    }

    /// [`limit`](Self::limit), for a limit that all replicas share. Use it with
    /// [`sharded`](Self::sharded).
    ///
    /// The reconciler only has to [`admit`](ClusterLimit::admit) an object under its
    /// [`ObjectKey`](crate::ObjectKey), and then write the state that puts it in flight, with the
    /// resource version that it decided on. A slot that another replica took is freed once the
    /// server confirms that its object is done or gone.
    ///
    /// A limit serves one kind of object, and [`build`](Self::build) refuses a second. Slots whose
    /// names are not object keys are left alone. A cluster limit is a plain count: scopes, weights
    /// and failures need [`limit_with`](Self::limit_with) and a leader.
    pub fn cluster_limit(
        mut self,
        limit: ClusterLimit,
        in_flight: impl Fn(&K) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.limits.track_cluster(limit, in_flight);
        self
    }
}
