//! Single requests for Leases. Each has a time limit, and an error that names its verb.

use futures::StreamExt;
use futures::future::join_all;
use futures::stream::BoxStream;
use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec,
};
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::{
    DeleteParams, ListParams, ObjectList, PostParams, Preconditions, WatchEvent, WatchParams,
};
use kube::{Api, ResourceExt};

use super::Stored;
use crate::replicas::replica::Timing;
use crate::replicas::{Error, Replica};

/// How long the server keeps one watch open. A connection that died silently is noticed after it.
pub const WATCH_SECONDS: u32 = 60;

#[derive(Clone, Debug)]
pub struct Leases {
    api: Api<Lease>,
    namespace: String,
    pub timing: Timing,
}

impl Leases {
    pub fn new(replica: &Replica) -> Result<Self, Error> {
        let timing = replica.timing()?;
        let api = Api::namespaced(replica.client.clone(), &replica.namespace);
        Ok(Self { api, namespace: replica.namespace.clone(), timing })
    }

    /// Finds a missing permission at start-up, and not at the first failover.
    ///
    /// A review that cannot be had proves nothing; the requests themselves will tell.
    pub async fn check_permissions(&self, verbs: &[&'static str]) -> Result<(), Error> {
        let denied = join_all(verbs.iter().map(|verb| self.is_denied(verb))).await;
        match verbs.iter().zip(denied).find(|(_, denied)| *denied) {
            None => Ok(()),
            Some((verb, _)) => Err(Error::Forbidden {
                verb,
                namespace: self.namespace.clone(),
                reason: format!("bind this replica to a Role that grants {}", verbs.join(", ")),
            }),
        }
    }

    async fn is_denied(&self, verb: &str) -> bool {
        let resource_attributes = Some(ResourceAttributes {
            group: Some("coordination.k8s.io".into()),
            resource: Some("leases".into()),
            namespace: Some(self.namespace.clone()),
            verb: Some(verb.into()),
            ..Default::default()
        });
        let spec = SelfSubjectAccessReviewSpec { resource_attributes, ..Default::default() };
        let review = SelfSubjectAccessReview { spec, ..Default::default() };
        let reviews = Api::all(self.api.clone().into_client());
        let answer = self.send("create", reviews.create(&PostParams::default(), &review)).await;
        answer.is_ok_and(|review| review.status.is_some_and(|status| !status.allowed))
    }

    pub async fn get(&self, name: &str) -> Result<Option<Stored>, Error> {
        self.send("get", self.api.get_opt(name)).await?.map(Stored::new).transpose()
    }

    /// Creates `lease`, or replaces the version that it names. `None` if that is no longer there.
    ///
    /// `None` does not prove that the write was in vain: the client repeats some requests by
    /// itself, and the repeat then conflicts with the original.
    pub async fn swap(&self, lease: &Lease) -> Result<Option<Stored>, Error> {
        let params = PostParams::default();
        let written = if lease.metadata.resource_version.is_some() {
            // The server lets an update create a Lease. The UID in this one rules that out.
            let name = lease.name_any();
            self.send("update", unless(&[409], self.api.replace(&name, &params, lease))).await
        } else {
            self.send("create", unless(&[409], self.api.create(&params, lease))).await
        };
        written?.map(Stored::new).transpose()
    }

    /// Deletes just this version. False if it is no longer there.
    pub async fn delete(&self, stored: &Stored) -> Result<bool, Error> {
        let (uid, resource_version) = (stored.lease.uid(), stored.lease.resource_version());
        let params = DeleteParams::default().preconditions(Preconditions { uid, resource_version });
        let request = unless(&[404, 409], self.api.delete(stored.name(), &params));
        Ok(self.send("delete", request).await?.is_some())
    }

    pub async fn list(&self, selector: &str) -> Result<ObjectList<Lease>, Error> {
        self.send("list", self.api.list(&ListParams::default().labels(selector))).await
    }

    pub async fn watch(
        &self,
        selector: &str,
        after: u64,
    ) -> Result<BoxStream<'static, kube::Result<WatchEvent<Lease>>>, Error> {
        let params = WatchParams::default().labels(selector).timeout(WATCH_SECONDS);
        Ok(self.send("watch", self.api.watch(&params, &after.to_string())).await?.boxed())
    }

    pub fn error(&self, verb: &'static str, error: kube::Error) -> Error {
        Error::request(verb, &self.namespace, error)
    }

    async fn send<T>(
        &self,
        verb: &'static str,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, Error> {
        let after = self.timing.request_timeout();
        // Boxed, because a request is large and most of its callers spend their lives waiting.
        match tokio::time::timeout(after, Box::pin(request)).await {
            Ok(reply) => reply.map_err(|error| self.error(verb, error)),
            Err(_) => Err(Error::TimedOut { verb, namespace: self.namespace.clone(), after }),
        }
    }
}

/// Turns the status codes of a lost race into `None`.
async fn unless<T>(
    codes: &[u16],
    request: impl Future<Output = kube::Result<T>>,
) -> kube::Result<Option<T>> {
    match request.await {
        Err(kube::Error::Api(status)) if codes.contains(&status.code) => Ok(None),
        reply => reply.map(Some),
    }
}
