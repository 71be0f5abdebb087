//! Why a controller could not be built, or stopped.

use std::time::Duration;

use keylane::ConfigError;

use crate::Health;
use crate::replicas::DNS_LABEL;

/// Why a controller could not be built, or stopped before it was asked to.
///
/// A failed reconcile and a broken watch are not among these: both are logged and tried again.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting of the work queue cannot work.
    #[error(transparent)]
    Queue(#[from] ConfigError),
    /// [`resync_every`](crate::ControllerBuilder::resync_every) was given zero.
    #[error("invalid resync_every 0ns: it must be longer than zero")]
    ZeroResyncPeriod,
    /// [`trigger_limit`](crate::ControllerBuilder::trigger_limit) was given a burst of zero.
    #[error("invalid trigger_limit burst 0: it must be at least 1")]
    ZeroTriggerBurst,
    /// A [`cluster_limit`](crate::ControllerBuilder::cluster_limit) was given a limit that counts
    /// objects of another kind.
    #[error(
        "this ClusterLimit counts {other}, so it cannot count {kind} too: open one for each kind"
    )]
    #[non_exhaustive]
    ClusterLimitShared {
        /// The controller's kind, as `plural.group`.
        kind: String,
        /// The kind that uses the limit already.
        other: String,
    },
    /// A [`sharded`](crate::ControllerBuilder::sharded) controller was given a
    /// [`limit`](crate::ControllerBuilder::limit), with or without
    /// [`LimitRules`](crate::LimitRules).
    #[error(
        "a ProvisioningLimit cannot be sharded, because each replica would admit up to its caps: \
         use cluster_limit, or leader_election"
    )]
    ShardedLimitRules,
    /// The stream of a [`Source`](crate::Source) ended.
    #[error("the stream of watch events ended, so the store can no longer follow the server")]
    WatchEnded,
    /// The operating system refused
    /// [`shutdown_on_signal`](crate::ControllerBuilder::shutdown_on_signal).
    #[error("cannot listen for shutdown signals")]
    Signals(#[source] std::io::Error),
    /// [`leader_election`](crate::ControllerBuilder::leader_election) or
    /// [`sharded`](crate::ControllerBuilder::sharded) could not start.
    #[error(transparent)]
    Replicas(#[from] crate::replicas::Error),
    /// [`Source::in_namespaces`](crate::Source::in_namespaces) was given an empty list.
    #[error("the source of {kind} has no namespaces: to watch all, use Source::new")]
    #[non_exhaustive]
    NoNamespaces {
        /// The source's kind.
        kind: String,
    },
    /// [`Source::in_namespaces`](crate::Source::in_namespaces) was given a name that no namespace
    /// can have.
    #[error("invalid namespace {name:?} in the source of {kind}: {}", namespace_advice(.name))]
    #[non_exhaustive]
    InvalidNamespace {
        /// The source's kind.
        kind: String,
        /// The name as it was given.
        name: String,
    },
    /// A controller for [a stream](crate::Source::from_stream) was given a setting that has to ask
    /// the server.
    #[error(
        "a limit, or on_delete among replicas, has to ask the server about the objects: make their \
         Source from an Api, not from a stream"
    )]
    SourceWithoutApi,
    /// The stores of a [`Manager`](crate::Manager) did not fill within its
    /// [`sync_timeout`](crate::Manager::sync_timeout).
    #[error("the stores did not fill within {timeout:?}{}", list_health(.controllers))]
    #[non_exhaustive]
    NotSynced {
        /// The time that they had.
        timeout: Duration,
        /// The name and the health of each controller that was late.
        controllers: Vec<(String, Health)>,
    },
    /// The reconciler can read the store of a related [`Source`](crate::Source) whose client is not
    /// from [`track_writes`](crate::track_writes). It could then act twice on a cache that lacks
    /// its own writes: see [`fresh_caches`](crate::fresh_caches).
    #[error(
        "the reconciler can read the store of {kind}, which may lack its own writes: before making \
         any Api, add `let client = keylane_kube::track_writes(client);`"
    )]
    #[non_exhaustive]
    UntrackedClient {
        /// The source's kind.
        kind: String,
    },
}

fn namespace_advice(name: &str) -> String {
    match name {
        "" => "it is empty; to watch all namespaces, use Source::new".into(),
        _ if name.contains(',') => "it has a comma; give each name as an item of its own".into(),
        _ if name.trim() != name => "it has white space at an end; trim it".into(),
        _ => format!("it must {DNS_LABEL}"),
    }
}

fn list_health(controllers: &[(String, Health)]) -> String {
    controllers.iter().map(|(name, health)| format!(". {name}: {health}")).collect()
}
