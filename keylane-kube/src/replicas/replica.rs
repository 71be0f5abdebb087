//! Who this process is, where its Leases live, and how long they last.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use kube::Client;

use super::timing::Timing;
use super::{Error, LeaseFailures};

/// This process, as one of several that share Leases in a namespace.
///
/// It only holds settings. They are checked when a lock, a limit or a controller first uses them.
///
/// ```no_run
/// # fn example(client: kube::Client) {
/// use std::time::Duration;
/// use keylane_kube::replicas::Replica;
///
/// let replica = Replica::new(client, "operators").lease_duration(Duration::from_secs(30));
/// # }
/// ```
#[derive(Clone)]
pub struct Replica {
    pub(super) client: Client,
    pub(super) namespace: String,
    pub(super) identity: String,
    lease_duration: Duration,
    /// The next holder's suffix, if it is not to be random.
    next_suffix: Option<Arc<AtomicU64>>,
    /// Where the stores that are opened with this report.
    failures: Arc<LeaseFailures>,
}

impl Replica {
    /// A replica that keeps its Leases in `namespace`.
    pub fn new(client: Client, namespace: impl Into<String>) -> Self {
        let host = std::env::var("HOSTNAME").ok().filter(|host| !host.is_empty());
        let (namespace, lease_duration) = (namespace.into(), Duration::from_secs(15));
        Self {
            client,
            failures: Arc::new(LeaseFailures::new(&namespace, lease_duration)),
            namespace,
            identity: host.unwrap_or_else(|| "replica".to_owned()),
            lease_duration,
            next_suffix: None,
        }
    }

    /// Sets the name that people see in the Leases, of 1 to 253 bytes. The default is `$HOSTNAME`,
    /// which is a pod's name.
    ///
    /// It need not be unique: every use adds a random suffix.
    #[must_use]
    pub fn identity(mut self, identity: impl Into<String>) -> Self {
        self.identity = identity.into();
        self
    }

    /// Sets how long the others wait for this replica once it falls silent: whole seconds, from 2
    /// seconds to a day. The default is 15 seconds.
    ///
    /// The replica renews after a fifth of this time, and stops work if it could not for two
    /// thirds. Replicas need not agree on it, because it is stored with what each one holds.
    #[must_use]
    pub fn lease_duration(mut self, duration: Duration) -> Self {
        self.lease_duration = duration;
        self
    }

    /// Makes the holders' suffixes follow from `seed`, so that a simulation can be replayed. Two
    /// replicas with the same identity and seed do not exclude each other.
    #[cfg(feature = "testing")]
    #[doc(hidden)]
    #[must_use]
    pub fn seed_for_simulation(mut self, seed: u64) -> Self {
        self.next_suffix = Some(Arc::new(fastrand::Rng::with_seed(seed).u64(..).into()));
        self
    }

    /// A copy for one family of Leases, whose failures are then told from those of the others.
    pub(crate) fn with_own_failures(&self) -> Self {
        let failures = Arc::new(LeaseFailures::new(&self.namespace, self.lease_duration));
        Self { failures, ..self.clone() }
    }

    pub(crate) fn failures(&self) -> &Arc<LeaseFailures> {
        &self.failures
    }

    /// The lease duration as it was set, unchecked.
    pub(crate) fn lease(&self) -> Duration {
        self.lease_duration
    }

    /// Checks the settings, and returns the times that follow from them.
    pub(super) fn timing(&self) -> Result<Timing, Error> {
        if !is_dns_label(&self.namespace) {
            return Err(Error::invalid("namespace", &self.namespace, DNS_LABEL));
        }
        if !(1..=253).contains(&self.identity.len()) {
            return Err(Error::invalid("identity", &self.identity, "have 1 to 253 bytes"));
        }
        let lease = self.lease();
        if lease.subsec_nanos() != 0 || !(2..=86_400).contains(&lease.as_secs()) {
            let requirement = "be whole seconds, from 2 seconds to a day";
            return Err(Error::invalid("lease_duration", lease, requirement));
        }
        Ok(Timing { lease })
    }

    /// A name that no other holder has, had or will have, in this process or another.
    pub(super) fn new_holder(&self) -> String {
        let suffix = match &self.next_suffix {
            Some(next) => next.fetch_add(1, Relaxed),
            // Seeded by the operating system, so replicas that start in step still differ.
            None => RandomState::new().hash_one(()),
        };
        format!("{}/{suffix:016x}", self.identity)
    }
}

impl fmt::Debug for Replica {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replica")
            .field("namespace", &self.namespace)
            .field("identity", &self.identity)
            .field("lease_duration", &self.lease_duration)
            .finish_non_exhaustive()
    }
}

pub(crate) const DNS_LABEL: &str =
    "have 1 to 63 lower-case letters, digits and hyphens, with no hyphen at either end";

pub(crate) fn is_dns_label(name: &str) -> bool {
    (1..=63).contains(&name.len())
        && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
        && !name.starts_with('-')
        && !name.ends_with('-')
}
