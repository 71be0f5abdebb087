//! What the controller needs of any kind of object.

use std::fmt::Debug;
use std::hash::Hash;
use std::sync::Arc;

use kube::Resource;
use kube::api::ObjectMeta;
use kube::runtime::reflector::{ObjectRef, Store};
use serde::de::DeserializeOwned;

/// A kind of Kubernetes object that a [`Controller`](crate::Controller) can watch and cache.
///
/// This is only a short name for its bounds. The built-in kinds, derived custom resources and
/// `DynamicObject` all meet them.
pub trait Object:
    Resource<DynamicType: Eq + Hash + Clone + Send + Sync>
    + Clone
    + DeserializeOwned
    + Debug
    + Send
    + Sync
    + 'static
{
}

impl<K> Object for K where
    K: Resource<DynamicType: Eq + Hash + Clone + Send + Sync>
        + Clone
        + DeserializeOwned
        + Debug
        + Send
        + Sync
        + 'static
{
}

/// Its `resourceVersion`, if that is a number. An aggregated API server may use any text.
pub(super) fn revision_of(object: &impl Resource) -> Option<u64> {
    revision_in(object.meta())
}

pub(super) fn revision_in(meta: &ObjectMeta) -> Option<u64> {
    meta.resource_version.as_deref()?.parse().ok()
}

pub(super) fn find<K: Object>(
    store: &Store<K>,
    dyntype: &K::DynamicType,
    namespace: Option<&str>,
    name: &str,
) -> Option<Arc<K>> {
    let mut reference = ObjectRef::new_with(name, dyntype.clone());
    reference.namespace = namespace.map(str::to_owned);
    store.get(&reference)
}

/// A copy of what identifies and selects one version of an object. It leaves out the annotations
/// and the managed fields, which can be most of an object, and the finalizers and the owners.
pub(super) fn slim_metadata(meta: &ObjectMeta) -> ObjectMeta {
    ObjectMeta {
        namespace: meta.namespace.clone(),
        name: meta.name.clone(),
        uid: meta.uid.clone(),
        resource_version: meta.resource_version.clone(),
        generation: meta.generation,
        deletion_timestamp: meta.deletion_timestamp.clone(),
        labels: meta.labels.clone(),
        ..ObjectMeta::default()
    }
}
