//! Lets a source hold objects whose kind is known only from the path of their `Api`.

use std::borrow::Cow;
use std::sync::Arc;

use kube::Resource;
use kube::api::ObjectMeta;
use serde::Deserialize;

use crate::path::ResourcePath;

/// A store needs its kind's dynamic type, which an `Api<K>` does not give back.
#[derive(Clone, Debug, Deserialize)]
#[serde(transparent)]
pub struct AnyKind<K>(pub K);

/// The group and the plural. The store has a clone of this with each key.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct KindPath(Arc<(String, String)>);

impl KindPath {
    pub fn new(path: &str) -> Self {
        let (group, plural) =
            ResourcePath::parse(path).map_or(("", path), |it| (it.group, it.plural));
        Self(Arc::new((group.to_owned(), plural.to_owned())))
    }
}

impl<K: Resource> Resource for AnyKind<K> {
    type DynamicType = KindPath;
    type Scope = K::Scope;

    /// Only for messages.
    fn kind(path: &KindPath) -> Cow<'_, str> {
        Self::plural(path)
    }

    fn group(path: &KindPath) -> Cow<'_, str> {
        Cow::Borrowed(&path.0.0)
    }

    fn version(_: &KindPath) -> Cow<'_, str> {
        "".into()
    }

    fn plural(path: &KindPath) -> Cow<'_, str> {
        Cow::Borrowed(&path.0.1)
    }

    fn metadata_api() -> bool {
        K::metadata_api()
    }

    fn meta(&self) -> &ObjectMeta {
        self.0.meta()
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.0.meta_mut()
    }
}
