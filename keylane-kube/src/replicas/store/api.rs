//! Single requests for Leases. Each has a deadline, and an error that names its verb.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::{
    DeleteParams, ListParams, ObjectList, PostParams, Preconditions, WatchEvent, WatchParams,
};
use kube::{Api, ResourceExt};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use super::format::{Family, Stored};
use super::retry_after::obeying_retry_after;
use crate::replicas::metrics::{Counter, REQUESTS};
use crate::replicas::timing::Timing;
use crate::replicas::{Error, LeaseFailures, LeaseUse, Replica};

/// How long the server keeps one watch open. A connection that died silently is noticed after it.
pub const WATCH_SECONDS: u32 = 60;

pub struct Leases {
    objects: Api<Lease>,
    /// Apart from `objects`, because the server throttles lists and watches while its cache warms
    /// up, and that must not hold up a renewal.
    collection: Api<Lease>,
    namespace: String,
    selector: String,
    pub timing: Timing,
    health: Mutex<Health>,
    pub failures: Arc<LeaseFailures>,
    /// A write has succeeded, after one that failed.
    pub recovered: Notify,
    /// By result: `ok`, `conflict`, `error` and `timeout`.
    counters: [Counter; 4],
}

#[derive(Default)]
struct Health {
    round_trip: Option<Duration>,
    is_failing: bool,
}

impl Leases {
    pub fn new(replica: &Replica, family: &Family, timing: Timing) -> Self {
        let api =
            || Api::namespaced(obeying_retry_after(replica.client.clone()), &replica.namespace);
        let counter = |result| {
            let labels =
                [("name", &*family.name), ("kind", family.kind.as_str()), ("result", result)];
            Counter::new(REQUESTS, &labels)
        };
        Self {
            objects: api(),
            collection: api(),
            namespace: replica.namespace.clone(),
            selector: family.selector(),
            timing,
            health: Mutex::default(),
            failures: replica.failures().clone(),
            recovered: Notify::new(),
            counters: ["ok", "conflict", "error", "timeout"].map(counter),
        }
    }

    /// How long a request has lately taken.
    pub fn round_trip(&self) -> Duration {
        self.health.lock().round_trip.unwrap_or_default()
    }

    pub async fn get(&self, name: &str) -> Result<Option<Stored>, Error> {
        let reply = self.send("get", self.objects.get_opt(name)).await;
        self.failures.record(LeaseUse::Get, reply.as_ref().err());
        reply?.map(Stored::new).transpose()
    }

    /// Creates `lease`, or replaces the version that it names. `None` if that is no longer there.
    ///
    /// `None` does not prove that the write was in vain: a proxy may have repeated the request, and
    /// the repeat then conflicts with the original.
    pub async fn swap(&self, lease: &Lease) -> Result<Option<Stored>, Error> {
        let params = PostParams::default();
        let written = if lease.metadata.resource_version.is_some() {
            // The server lets an update create a Lease. The UID in this one rules that out.
            let name = lease.name_any();
            unless(
                &[404, 409],
                self.send("update", self.objects.replace(&name, &params, lease)).await,
            )
        } else {
            unless(&[409], self.send("create", self.objects.create(&params, lease)).await)
        };
        match &written {
            Ok(Some(_)) => self.failures.record_commit(),
            other => self.failures.record(LeaseUse::Write, other.as_ref().err()),
        }
        let was_failing = std::mem::replace(&mut self.health.lock().is_failing, written.is_err());
        if was_failing && written.is_ok() {
            self.recovered.notify_waiters();
        }
        written?.map(Stored::new).transpose()
    }

    /// Deletes just this version. False if it is no longer there.
    pub async fn delete(&self, stored: &Stored) -> Result<bool, Error> {
        let (uid, resource_version) = (stored.lease.uid(), stored.lease.resource_version());
        let params = DeleteParams::default().preconditions(Preconditions { uid, resource_version });
        let reply = self.send("delete", self.objects.delete(stored.name(), &params)).await;
        Ok(unless(&[404, 409], reply)?.is_some())
    }

    pub async fn list(&self) -> Result<ObjectList<Lease>, Error> {
        let params = ListParams::default().labels(&self.selector);
        let reply = self.send("list", self.collection.list(&params)).await;
        // One that succeeds does not show that the watch will.
        reply.inspect_err(|error| self.failures.record(LeaseUse::Watch, Some(error)))
    }

    pub async fn watch(
        &self,
        after: u64,
    ) -> Result<BoxStream<'static, kube::Result<WatchEvent<Lease>>>, Error> {
        let params = WatchParams::default().labels(&self.selector).timeout(WATCH_SECONDS);
        let reply = self.send("watch", self.collection.watch(&params, &after.to_string())).await;
        self.failures.record(LeaseUse::Watch, reply.as_ref().err());
        Ok(reply?.boxed())
    }

    pub fn error(&self, verb: &'static str, error: kube::Error) -> Error {
        Error::request(verb, &self.namespace, error)
    }

    async fn send<T>(
        &self,
        verb: &'static str,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, Error> {
        let [ok, conflict, failed, timed_out] = &self.counters;
        let (sent, after) = (Instant::now(), self.timing.request_timeout());
        // Boxed, because a request is large and most of its callers spend their lives waiting.
        let Ok(reply) = timeout(after, Box::pin(request)).await else {
            timed_out.increment();
            return Err(Error::TimedOut { verb, namespace: self.namespace.clone(), after });
        };
        match reply.as_ref().map_err(status_code) {
            Ok(_) => ok.increment(),
            Err(Some(409)) => conflict.increment(),
            Err(_) => {
                failed.increment();
                return reply.map_err(|error| self.error(verb, error));
            }
        }
        self.record_round_trip(sent.elapsed());
        reply.map_err(|error| self.error(verb, error))
    }

    /// A moving average, which one request that was held up does not carry away.
    fn record_round_trip(&self, sample: Duration) {
        let round_trip = &mut self.health.lock().round_trip;
        let last = round_trip.unwrap_or(sample);
        *round_trip = Some((3 * last + sample.min(8 * last + Duration::from_millis(20))) / 4);
    }
}

fn status_code(error: &kube::Error) -> Option<u16> {
    if let kube::Error::Api(status) = error { Some(status.code) } else { None }
}

/// Turns the status codes of a lost race into `None`.
fn unless<T>(codes: &[u16], reply: Result<T, Error>) -> Result<Option<T>, Error> {
    let is_lost_race = |error| status_code(error).is_some_and(|code| codes.contains(&code));
    match &reply {
        Err(Error::Request { source, .. }) if is_lost_race(source) => Ok(None),
        _ => reply.map(Some),
    }
}
