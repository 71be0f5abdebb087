//! Finds a missing permission at start-up, and not at the first failover.
//!
//! A review that cannot be had proves nothing; the requests themselves will tell.

use futures::future::join_all;
use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec,
    SelfSubjectRulesReview, SelfSubjectRulesReviewSpec,
};
use kube::api::PostParams;
use kube::{Api, Resource};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::format::{Family, Kind, LEADER_KEY};
use crate::replicas::timing::Timing;
use crate::replicas::{Error, Replica};

pub async fn check(replica: &Replica, family: &Family, timing: Timing) -> Result<(), Error> {
    let (reviews, verbs) = (Reviews { replica, family, timing }, family.kind.verbs());
    let missing = join_all(verbs.iter().map(|verb| reviews.is_missing(verb))).await;
    match verbs.iter().zip(missing).find(|(_, missing)| *missing) {
        None => Ok(()),
        Some((verb, _)) => Err(Error::Forbidden {
            verb,
            namespace: replica.namespace.clone(),
            reason: format!("bind this replica to a Role that grants {}", verbs.join(", ")),
        }),
    }
}

struct Reviews<'a> {
    replica: &'a Replica,
    family: &'a Family,
    timing: Timing,
}

impl Reviews<'_> {
    /// A Role may grant a verb for some `resourceNames` alone, if its requests name a Lease.
    async fn is_missing(&self, verb: &str) -> bool {
        if matches!(verb, "list" | "watch" | "create") {
            return self.is_denied(verb, None).await;
        }
        let name = match self.family.kind {
            Kind::Limit | Kind::Shards => self.family.lease_name(),
            Kind::Term => self.family.lease_name_for(LEADER_KEY),
            // The keys are not known yet, so it is enough that the Role names one.
            Kind::Lock if !self.is_denied(verb, None).await => return false,
            Kind::Lock => match self.a_lock_named_in_the_rules(verb).await {
                Some(name) => name,
                None => return true,
            },
        };
        self.is_denied(verb, Some(name)).await
    }

    async fn is_denied(&self, verb: &str, name: Option<String>) -> bool {
        let resource_attributes = Some(ResourceAttributes {
            group: Some("coordination.k8s.io".into()),
            resource: Some("leases".into()),
            namespace: Some(self.replica.namespace.clone()),
            verb: Some(verb.into()),
            name,
            ..Default::default()
        });
        let spec = SelfSubjectAccessReviewSpec { resource_attributes, ..Default::default() };
        let review = self.ask(SelfSubjectAccessReview { spec, ..Default::default() }).await;
        review.and_then(|review| review.status).is_some_and(|status| {
            // An authorizer that failed might have allowed it.
            let is_certain = status.evaluation_error.is_none_or(|error| error.is_empty());
            !status.allowed && is_certain
        })
    }

    async fn a_lock_named_in_the_rules(&self, verb: &str) -> Option<String> {
        let spec = SelfSubjectRulesReviewSpec { namespace: Some(self.replica.namespace.clone()) };
        let review = self.ask(SelfSubjectRulesReview { spec, ..Default::default() }).await?;
        let rules = review.status?.resource_rules.into_iter();
        let granting = rules.filter(|rule| rule.verbs.iter().any(|it| it == verb || it == "*"));
        let prefix = self.family.lease_name() + ".";
        granting.filter_map(|rule| rule.resource_names).flatten().find(|it| it.starts_with(&prefix))
    }

    async fn ask<R>(&self, review: R) -> Option<R>
    where
        R: Resource<DynamicType = ()> + Clone + std::fmt::Debug + Serialize + DeserializeOwned,
    {
        let (api, params) = (Api::all(self.replica.client.clone()), PostParams::default());
        timeout(self.timing.request_timeout(), api.create(&params, &review)).await.ok()?.ok()
    }
}
