//! The envelope around everything that we store: names, labels and the format version.
//!
//! Other releases read and write the same Leases, so nothing here may change within a version.

use std::fmt::Write;
use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};
use tokio::time::Instant;

use crate::replicas::Error;
use crate::replicas::replica::{DNS_LABEL, is_dns_label};
use crate::replicas::timing::Timing;

const VERSION: &str = "1";
const VERSION_ANNOTATION: &str = "keylane/format";
const DATA_ANNOTATION: &str = "keylane/data";
/// What a replica can do without. The first release keeps it as it keeps any unrelated annotation.
const EXTRA_ANNOTATION: &str = "keylane/extra";
const NAME_LABEL: &str = "keylane/name";
const KIND_LABEL: &str = "keylane/kind";

/// The most that Kubernetes stores in one object's annotations, keys included.
const ANNOTATION_BYTES: usize = 256 * 1024;

/// The key of the lock that an elected leader holds.
pub const LEADER_KEY: &[u8] = b"leader";

/// What a Lease is for.
#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Lock,
    Limit,
    Shards,
    /// The lock that an elected leader holds.
    Term,
}

impl Kind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Lock => "lock",
            Self::Limit => "limit",
            Self::Shards => "shards",
            Self::Term => "term",
        }
    }

    /// The permissions that it takes.
    pub fn verbs(self) -> &'static [&'static str] {
        match self {
            Self::Lock | Self::Term => &["get", "list", "watch", "create", "update", "delete"],
            Self::Limit | Self::Shards => &["get", "list", "watch", "create", "update"],
        }
    }
}

/// The Leases of one lock, limit, set of shards or election.
#[derive(Clone, Debug)]
pub struct Family {
    /// Has no dot, so that no two families make the same Lease name.
    pub name: String,
    pub kind: Kind,
}

impl Family {
    pub fn new(name: &str, kind: Kind) -> Result<Self, Error> {
        if !is_dns_label(name) {
            return Err(Error::invalid("name", name, DNS_LABEL));
        }
        Ok(Self { name: name.to_owned(), kind })
    }

    /// The name of the one Lease of a limit or a set of shards, and the start of all other names.
    pub fn lease_name(&self) -> String {
        format!("{}.{}", self.name, self.kind.as_str())
    }

    pub fn lease_name_for(&self, key: &[u8]) -> String {
        let mut name = self.lease_name() + ".";
        for byte in Sha256::digest(key) {
            write!(name, "{byte:02x}").expect("a String takes any write");
        }
        name
    }

    pub fn selector(&self) -> String {
        format!("{NAME_LABEL}={},{KIND_LABEL}={}", self.name, self.kind.as_str())
    }

    /// The Lease that replaces `base`, whose identity and unrelated metadata it keeps.
    pub fn compose(&self, name: &str, base: Option<&Stored>, contents: Contents) -> Lease {
        let Contents { mut spec, data, extra } = contents;
        let mut metadata = base.map(|base| base.lease.metadata.clone()).unwrap_or_default();
        metadata.name = Some(name.to_owned());
        let labels = metadata.labels.get_or_insert_default();
        labels.insert(NAME_LABEL.into(), self.name.clone());
        labels.insert(KIND_LABEL.into(), self.kind.as_str().into());
        let annotations = metadata.annotations.get_or_insert_default();
        annotations.insert(VERSION_ANNOTATION.into(), VERSION.into());
        annotations.insert(DATA_ANNOTATION.into(), data);
        match extra {
            Some(extra) => annotations.insert(EXTRA_ANNOTATION.into(), extra),
            None => annotations.remove(EXTRA_ANNOTATION),
        };
        spec.renew_time = Some(renew_time_after(base));
        Lease { metadata, spec: Some(spec) }
    }

    /// Fails unless `stored` is in our version, and bears the labels that the watch selects.
    pub fn check(&self, stored: &Stored) -> Result<(), Error> {
        stored.check_version()?;
        let has = |label, value| stored.lease.labels().get(label).is_some_and(|it| it == value);
        if has(NAME_LABEL, &*self.name) && has(KIND_LABEL, self.kind.as_str()) {
            return Ok(());
        }
        Err(stored.malformed(format!("it lacks the labels {}", self.selector())))
    }
}

/// The time of day, for people. It differs from that in `base` even if the clock stands still,
/// because the server gives no new resource version to a write that changes nothing.
fn renew_time_after(base: Option<&Stored>) -> MicroTime {
    let last = base.and_then(|base| base.lease.spec.as_ref()?.renew_time.as_ref());
    let now = Timestamp::now();
    let is_same = last.is_some_and(|last| last.0.as_microsecond() == now.as_microsecond());
    MicroTime(now + SignedDuration::from_micros(is_same.into()))
}

/// What one write puts in a Lease.
pub struct Contents {
    spec: LeaseSpec,
    data: String,
    extra: Option<String>,
}

impl Contents {
    pub fn new(data: &impl Serialize) -> Self {
        Self { spec: LeaseSpec::default(), data: json(data), extra: None }
    }

    /// Fills in the standard fields of a Lease that has one holder.
    pub fn held_by(mut self, holder: &str, timing: Timing) -> Self {
        self.spec.holder_identity = Some(holder.to_owned());
        self.spec.lease_duration_seconds = Some(timing.lease_seconds() as i32);
        self
    }

    /// Adds the extra annotation, unless it has nothing to say.
    pub fn extra<T: Serialize + Default + PartialEq>(mut self, extra: &T) -> Self {
        self.extra = (*extra != T::default()).then(|| json(extra));
        self
    }
}

fn json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("our maps have only strings and numbers as keys")
}

/// One version of a Lease, as the server had it.
#[derive(Debug)]
pub struct Stored {
    pub lease: Lease,
    /// The resource version. It grows with every write to any Lease, so it outlives a delete.
    pub revision: u64,
    /// When this process first saw this version, which is after its writer sent it.
    pub seen: Instant,
}

impl Stored {
    pub fn new(mut lease: Lease) -> Result<Self, Error> {
        // The server keeps its own record when a write leaves this out.
        lease.metadata.managed_fields = None;
        let revision = parse_revision(&lease.name_any(), lease.resource_version())?;
        Ok(Self { lease, revision, seen: Instant::now() })
    }

    pub fn name(&self) -> &str {
        self.lease.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn uid(&self) -> &str {
        self.lease.metadata.uid.as_deref().unwrap_or_default()
    }

    pub fn holder(&self) -> Option<&str> {
        self.lease.spec.as_ref()?.holder_identity.as_deref()
    }

    /// When this version has stood for as long as its holder asked. No wall clock comes into it.
    pub fn expiry(&self) -> Instant {
        let seconds = self.lease.spec.as_ref().and_then(|spec| spec.lease_duration_seconds);
        self.seen + Duration::from_secs(seconds.unwrap_or(0).max(0) as u64)
    }

    pub fn data<T: DeserializeOwned>(&self) -> Result<T, Error> {
        self.check_version()?;
        serde_json::from_str(self.annotation(DATA_ANNOTATION)?)
            .map_err(|error| self.malformed(format!("in {DATA_ANNOTATION}: {error}")))
    }

    /// The extra annotation. One that is absent or unreadable reads as the default.
    pub fn extra<T: DeserializeOwned + Default>(&self) -> T {
        let json = self.lease.annotations().get(EXTRA_ANNOTATION);
        json.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
    }

    fn check_version(&self) -> Result<(), Error> {
        match self.annotation(VERSION_ANNOTATION)? {
            VERSION => Ok(()),
            other => {
                Err(Error::UnknownVersion { lease: self.name().into(), version: other.into() })
            }
        }
    }

    fn annotation(&self, key: &str) -> Result<&str, Error> {
        let value = self.lease.annotations().get(key).map(String::as_str);
        value.ok_or_else(|| self.malformed(format!("it lacks the annotation {key}")))
    }

    fn malformed(&self, reason: String) -> Error {
        Error::Malformed { lease: self.name().into(), reason }
    }
}

/// The bytes that are left in a Lease, for more data and for the extra annotation.
pub fn room_in(stored: Option<&Stored>) -> usize {
    let annotations = stored.into_iter().flat_map(|stored| stored.lease.annotations());
    let kept = annotations.filter(|(key, _)| *key != EXTRA_ANNOTATION);
    ANNOTATION_BYTES.saturating_sub(kept.map(|(key, value)| key.len() + value.len()).sum())
}

pub fn parse_revision(lease: &str, resource_version: Option<String>) -> Result<u64, Error> {
    let text = resource_version.unwrap_or_default();
    let number = text.parse::<i64>().ok().and_then(|number| u64::try_from(number).ok());
    number.ok_or_else(|| Error::Malformed {
        lease: lease.to_owned(),
        reason: format!("its resource version {text:?} is not a 63-bit number"),
    })
}
