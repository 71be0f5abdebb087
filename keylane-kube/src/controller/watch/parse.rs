//! The text of one object, and what can be known of one that does not parse.
//!
//! No error here quotes a reply, since that would put other objects' content in the log.

use kube::api::ObjectMeta;
use kube::core::Status;
use kube::runtime::watcher;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use crate::ObjectKey;
use crate::panics::{catch, one_line};

/// One version of an object, of which only the metadata can be used.
#[derive(Debug, thiserror::Error)]
#[error("{key} is set aside: {cause}")]
pub struct Unreadable {
    pub key: ObjectKey,
    pub meta: ObjectMeta,
    pub cause: String,
    /// It came with the event of its delete.
    pub is_deleted: bool,
}

impl Unreadable {
    pub fn new(meta: ObjectMeta, cause: String) -> Box<Self> {
        Box::new(Self { key: ObjectKey::of_metadata(&meta), meta, cause, is_deleted: false })
    }

    /// kube's events have no room for it. As an error it keeps its place among them, also on its
    /// way through a user's wrapper.
    pub fn into_error(mut self: Box<Self>, is_deleted: bool) -> watcher::Error {
        self.is_deleted = is_deleted;
        watcher::Error::WatchFailed(kube::Error::Service(self))
    }

    pub fn from_error(error: watcher::Error) -> Result<Box<Self>, watcher::Error> {
        match error {
            watcher::Error::WatchFailed(kube::Error::Service(inner)) => inner
                .downcast()
                .map_err(|other| watcher::Error::WatchFailed(kube::Error::Service(other))),
            other => Err(other),
        }
    }
}

pub type Parsed<T> = Result<T, Box<Unreadable>>;

/// Not `ObjectMeta`, whose annotations and managed fields can be most of an object.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub namespace: Option<String>,
    pub name: String,
    pub uid: String,
    pub resource_version: Option<String>,
    pub r#continue: Option<String>,
}

/// The text of one object, which is valid JSON.
#[derive(Clone, Copy, Deserialize)]
#[serde(from = "&'a RawValue", bound(deserialize = "'de: 'a"))]
pub struct RawObject<'a>(pub(super) &'a str);

impl<'a> From<&'a RawValue> for RawObject<'a> {
    fn from(value: &'a RawValue) -> Self {
        Self(value.get())
    }
}

/// An object of which only the metadata is read.
#[derive(Deserialize)]
pub struct WithMetadata<M> {
    pub metadata: M,
}

impl RawObject<'_> {
    pub fn parse<T: DeserializeOwned>(self) -> Parsed<T> {
        let parse = || serde_json::from_str(self.0).map_err(|error| locate::<T>(self.0, &error));
        catch("parsing it", parse).flatten().map_err(|cause| Unreadable::new(self.meta(), cause))
    }

    /// For the object of an error event.
    pub fn status(self) -> Box<Status> {
        serde_json::from_str(self.0).unwrap_or_default()
    }

    /// As much of its metadata as can be read.
    pub fn meta(self) -> ObjectMeta {
        self.metadata().unwrap_or_else(|| {
            let Metadata { namespace, name, uid, resource_version, .. } =
                self.metadata().unwrap_or_default();
            let (name, uid) = (Some(name), Some(uid));
            ObjectMeta { namespace, name, uid, resource_version, ..ObjectMeta::default() }
        })
    }

    fn metadata<M: DeserializeOwned>(self) -> Option<M> {
        serde_json::from_str(self.0).ok().map(|it: WithMetadata<M>| it.metadata)
    }
}

/// Parses `text` again, to name the field that `error` is about. A line and a column would be of no
/// use.
fn locate<T: DeserializeOwned>(text: &str, error: &serde_json::Error) -> String {
    let message = error.to_string();
    let message = one_line(message.rsplit_once(" at line ").map_or(&message, |(start, _)| start));
    let mut deserializer = serde_json::Deserializer::from_str(text);
    match serde_path_to_error::deserialize::<_, T>(&mut deserializer) {
        Err(located) if located.path().iter().len() > 0 => {
            format!("{} does not parse: {message}", one_line(&located.path().to_string()))
        }
        _ => format!("it does not parse: {message}"),
    }
}
