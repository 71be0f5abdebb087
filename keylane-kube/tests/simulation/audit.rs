//! The safety rules that only the server's own record can settle, once a simulation has ended.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use keylane_kube::testing::{ApiServer, Revision};
use kube::{Resource, ResourceExt};

use crate::backend::Backend;
use crate::job::Job;
use crate::referee::Sighting;
use crate::scenario::Scenario;
use crate::tenants::{machine_of, tenant_of};

/// Returns the violations.
pub fn audit(
    scenario: &Scenario,
    server: &ApiServer,
    backend: &Backend,
    sightings: &[Sighting],
) -> Vec<String> {
    let (jobs, tenants, secrets) = (server.history(), server.history(), server.history());
    let mut violations = Vec::from_iter(over_the_limit(scenario, &jobs));
    violations.extend(stale_objects(&jobs, sightings));
    violations.extend(stale_objects(&tenants, sightings));
    violations.extend(stale_stores(&secrets, sightings));
    violations.extend(second_secrets(&secrets));
    violations.extend(second_machines(scenario, &tenants, backend));
    violations
}

/// The user's link has no name.
fn is_by_a_replica<K>(write: &Revision<K>) -> bool {
    !write.link.is_empty()
}

fn over_the_limit(scenario: &Scenario, jobs: &[Revision<Job>]) -> Option<String> {
    let mut running = BTreeSet::new();
    jobs.iter().find_map(|Revision { number, object: job, deleted, .. }| {
        if job.is_running() && !deleted {
            running.insert(job.uid());
        } else {
            running.remove(&job.uid());
        }
        let count = running.len();
        (count > scenario.limit).then(|| format!("{count} ran at revision {number}"))
    })
}

/// A reconcile sees each write that any replica had made to its object by the time that it began,
/// whether or not the reply arrived.
fn stale_objects<K: Resource>(history: &[Revision<K>], sightings: &[Sighting]) -> Vec<String> {
    let mut writes = BTreeMap::<_, Vec<_>>::new();
    for write in history.iter().filter(|write| is_by_a_replica(write)) {
        writes.entry(write.object.name_any()).or_default().push(write);
    }
    let check = |seen: &Sighting| {
        let last =
            writes.get(&seen.name)?.iter().rfind(|write| write.number <= seen.server_revision)?;
        let Revision { number, link, .. } = last;
        (seen.version < *number).then(|| format!("{seen} is stale: {link} had written {number}"))
    };
    sightings.iter().filter_map(check).collect()
}

/// So does it see each Secret of its tenant that a replica had created or deleted.
fn stale_stores(secrets: &[Revision<Secret>], sightings: &[Sighting]) -> Vec<String> {
    let check = |seen: &Sighting| {
        let cached = seen.cached_children.as_ref()?;
        let earlier = secrets.iter().take_while(|write| write.number <= seen.server_revision);
        let own = earlier.filter(|write| tenant_of(&write.object) == seen.uid);
        let last_writes = BTreeMap::from_iter(own.map(|write| (write.object.name_any(), write)));
        let (name, Revision { number, link, .. }) = last_writes.iter().find(|(name, write)| {
            is_by_a_replica(write) && cached.contains(*name) == write.deleted
        })?;
        Some(format!("{seen} had a stale store, {cached:?}: {link} had written {name} at {number}"))
    };
    sightings.iter().filter_map(check).collect()
}

/// Not even a crash excuses this, because the next owner can see the first.
fn second_secrets(secrets: &[Revision<Secret>]) -> Option<String> {
    let mut tenants = BTreeSet::new();
    secrets.iter().find_map(|Revision { number, object: secret, deleted, .. }| {
        let tenant = tenant_of(secret);
        let is_second = if *deleted { !tenants.remove(tenant) } else { !tenants.insert(tenant) };
        is_second
            .then(|| format!("{} was its tenant's second Secret, at {number}", secret.name_any()))
    })
}

/// A tenant gets another machine only if a fault kept the last one's ID from the server.
fn second_machines(
    scenario: &Scenario,
    tenants: &[Revision<ConfigMap>],
    backend: &Backend,
) -> Vec<String> {
    let recorded =
        BTreeSet::from_iter(tenants.iter().filter_map(|write| machine_of(&write.object)));
    let check = |(tenant, machines): (String, Vec<String>)| {
        let (_, earlier) = machines.split_last()?;
        let is_excused = |machine: &String| !scenario.is_calm && !recorded.contains(&**machine);
        (!earlier.iter().all(is_excused)).then(|| format!("the tenant {tenant} got {machines:?}"))
    };
    backend.created().into_iter().filter_map(check).collect()
}
