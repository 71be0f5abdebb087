//! The identity of one object.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use kube::Resource;
use kube::api::ObjectMeta;
use serde::ser::{Serialize, SerializeStruct, Serializer};

use crate::replicas::SlotName;

/// Names one object for its whole life: its namespace, its name and its UID.
///
/// Unlike kube's `ObjectRef`, it tells an object from one that is re-created under the same name,
/// so the second inherits neither the first one's backoff nor its slot in a
/// [`ProvisioningLimit`](keylane::ProvisioningLimit). A clone allocates nothing.
///
/// ```
/// use k8s_openapi::api::core::v1::Pod;
/// use keylane_kube::ObjectKey;
///
/// let mut pod = Pod::default();
/// pod.metadata.namespace = Some("shop".into());
/// pod.metadata.name = Some("web".into());
/// pod.metadata.uid = Some("first".into());
/// let first = ObjectKey::of(&pod);
/// assert_eq!(first.to_string(), "shop/web");
///
/// pod.metadata.uid = Some("second".into());
/// assert_ne!(ObjectKey::of(&pod), first);
/// ```
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectKey(Arc<Identity>);

#[derive(PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Identity {
    name: FullName,
    uid: Box<str>,
}

/// What an object shares with those that had its name before it.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct FullName {
    namespace: Option<Box<str>>,
    name: Box<str>,
}

impl FullName {
    pub fn new(namespace: Option<&str>, name: &str) -> Self {
        Self { namespace: namespace.map(Box::from), name: name.into() }
    }
}

/// `namespace/name`, or the name alone.
impl fmt::Debug for FullName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.namespace {
            Some(namespace) => write!(f, "{namespace}/{}", self.name),
            None => f.write_str(&self.name),
        }
    }
}

/// A key that equals any other of its name, for a map by name that allocates nothing for its keys.
#[derive(Clone, Eq)]
pub(crate) struct ByName(pub ObjectKey);

impl PartialEq for ByName {
    fn eq(&self, other: &Self) -> bool {
        self.0.full_name() == other.0.full_name()
    }
}

impl Hash for ByName {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.full_name().hash(state);
    }
}

impl ObjectKey {
    /// The key of `object`. For an `Arc`, write `ObjectKey::of(&*object)`.
    ///
    /// The server gives every object a name and a UID; where one is missing, it counts as empty.
    pub fn of(object: &impl Resource) -> Self {
        Self::of_metadata(object.meta())
    }

    pub(crate) fn of_metadata(meta: &ObjectMeta) -> Self {
        let (name, uid) = (meta.name.as_deref(), meta.uid.as_deref());
        Self::new(meta.namespace.as_deref(), name.unwrap_or_default(), uid.unwrap_or_default())
    }

    /// The inverse of [`slot_name`](SlotName::slot_name).
    pub(crate) fn from_slot_name(slot: &str) -> Option<Self> {
        let [namespace, name, uid] = slot.split('/').collect::<Vec<_>>().try_into().ok()?;
        Some(Self::new((!namespace.is_empty()).then_some(namespace), name, uid))
    }

    pub(crate) fn new(namespace: Option<&str>, name: &str, uid: &str) -> Self {
        Self(Arc::new(Identity { name: FullName::new(namespace, name), uid: uid.into() }))
    }

    /// The object's namespace, or `None` if it belongs to the whole cluster.
    pub fn namespace(&self) -> Option<&str> {
        self.0.name.namespace.as_deref()
    }

    /// The object's name.
    pub fn name(&self) -> &str {
        &self.0.name.name
    }

    /// The UID that the server gave the object.
    pub fn uid(&self) -> &str {
        &self.0.uid
    }

    /// A key that no object has, and no other object's stand-in.
    pub(crate) fn stand_in(&self) -> Self {
        Self::new(self.namespace(), self.name(), &format!("{} (stand-in)", self.uid()))
    }

    pub(crate) fn full_name(&self) -> &FullName {
        &self.0.name
    }

    /// Whether `object`, which has this key's name, is also the same incarnation.
    pub(crate) fn has_uid_of(&self, object: &impl Resource) -> bool {
        self.uid() == object.meta().uid.as_deref().unwrap_or_default()
    }
}

/// `namespace/name/uid`, with an empty namespace for an object of the whole cluster.
impl SlotName for ObjectKey {
    fn slot_name(&self) -> String {
        format!("{}/{}/{}", self.namespace().unwrap_or_default(), self.name(), self.uid())
    }
}

/// `namespace/name`, or the name alone.
impl fmt::Display for ObjectKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.full_name(), f)
    }
}

/// As its `namespace`, `name` and `uid`.
impl Serialize for ObjectKey {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_struct("ObjectKey", 3)?;
        fields.serialize_field("namespace", &self.namespace())?;
        fields.serialize_field("name", self.name())?;
        fields.serialize_field("uid", self.uid())?;
        fields.end()
    }
}

impl fmt::Debug for ObjectKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ObjectKey({self}, {})", self.uid())
    }
}
