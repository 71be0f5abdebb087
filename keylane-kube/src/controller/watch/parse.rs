//! Reads the objects of a list or a watch one by one, so that one which does not parse spoils no other.
//!
//! A reply is first split into raw objects, which cannot fail on any object's account. No error here
//! quotes a reply, since that would put other objects' content in the log.

use std::borrow::Cow;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};

use kube::api::ObjectMeta;
use kube::core::Status;
use kube::runtime::watcher;
use serde::de::{DeserializeOwned, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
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

    /// kube's events have no room for it. As an error it keeps its place among them, also on its way
    /// through a wrapper of the user's.
    pub fn into_error(self: Box<Self>) -> watcher::Error {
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

/// One page of a list.
#[derive(Deserialize)]
pub struct Page<T> {
    #[serde(default)]
    pub metadata: Metadata,
    pub items: Option<Vec<T>>,
}

/// One line of a watch.
#[derive(Deserialize)]
pub struct Line<'a> {
    #[serde(borrow)]
    pub r#type: Cow<'a, str>,
    #[serde(borrow)]
    pub object: RawObject<'a>,
}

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

/// The names and values of an object's fields, as slices of the reply.
pub struct RawObject<'a>(Vec<(&'a RawValue, &'a RawValue)>);

impl<'de: 'a, 'a> Deserialize<'de> for RawObject<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Fields;

        impl<'de> Visitor<'de> for Fields {
            type Value = RawObject<'de>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
                let fields = std::iter::from_fn(|| map.next_entry().transpose());
                fields.collect::<Result<_, _>>().map(RawObject)
            }
        }

        deserializer.deserialize_map(Fields)
    }
}

impl RawObject<'_> {
    /// Its whole text, within the `reply` that it was read from. Finding that from its fields spares a
    /// third pass over the reply.
    fn text<'r>(&self, reply: &'r str) -> &'r str {
        let (Some((first, _)), Some((_, last))) = (self.0.first(), self.0.last()) else {
            return "{}";
        };
        let offset = |part: &RawValue| part.get().as_ptr().addr() - reply.as_ptr().addr();
        let (start, end) = (offset(first), offset(last) + last.get().len());
        let (before, after) = (reply[..start].trim_end(), reply[end..].trim_start());
        &reply[before.len() - 1..reply.len() - after.len() + 1]
    }

    pub fn parse<T: DeserializeOwned>(&self, reply: &str) -> Parsed<T> {
        let text = self.text(reply);
        let parse = || serde_json::from_str(text).map_err(|error| locate::<T>(text, &error));
        catch("parsing it", parse).flatten().map_err(|cause| Unreadable::new(self.meta(), cause))
    }

    /// For the object of an error event.
    pub fn status(&self, reply: &str) -> Box<Status> {
        serde_json::from_str(self.text(reply)).unwrap_or_default()
    }

    /// As much of its metadata as can be read.
    pub fn meta(&self) -> ObjectMeta {
        let field = self.0.iter().find(|(name, _)| name.get() == "\"metadata\"");
        let text = field.map_or("{}", |(_, value)| value.get());
        serde_json::from_str(text).unwrap_or_else(|_| {
            let Metadata { namespace, name, uid, resource_version, .. } =
                serde_json::from_str(text).unwrap_or_default();
            let (name, uid) = (Some(name), Some(uid));
            ObjectMeta { namespace, name, uid, resource_version, ..ObjectMeta::default() }
        })
    }

    /// A hash of all its fields but the metadata and the status. The items of a list may lack the two
    /// that name their kind.
    pub fn content(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        for (name, value) in self.0.iter().map(|(name, value)| (name.get(), value.get())) {
            if !matches!(name, "\"apiVersion\"" | "\"kind\"" | "\"metadata\"" | "\"status\"") {
                (name, value).hash(&mut hasher);
            }
        }
        hasher.finish()
    }
}

/// Parses `text` again, to name the field that `error` is about. A line and a column would be of no use.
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
