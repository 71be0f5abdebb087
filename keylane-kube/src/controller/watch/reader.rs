//! Reads a page of a list, or a line of a watch, in one pass, whichever of its objects do not
//! parse.
//!
//! serde cannot go on after an error, and to split a reply into raw objects first makes a list a
//! third slower. So this steps from value to value, and has serde read each from where it begins.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::marker::PhantomData;

use serde::de::{DeserializeOwned, DeserializeSeed, Error as _, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, forward_to_deserialize_any};
use serde_json::Error;

use super::parse::{Metadata, Parsed, RawObject};
use crate::panics::catch;

/// A hash of the text of an object's fields other than its metadata and its status, if that is
/// known.
pub type Content = Option<u64>;

/// Gives `visit` each object of `page`, and returns the metadata of the list.
pub fn read_page<T: DeserializeOwned>(
    page: &str,
    mut visit: impl FnMut(Parsed<T>, Content),
) -> kube::Result<Metadata> {
    let (mut metadata, mut is_list) = (Metadata::default(), false);
    read_fields(page, |name, cursor| {
        is_list |= name == "items";
        match name {
            "kind" => cursor.value().map(|kind: String| is_list |= kind.ends_with("List")),
            "metadata" => cursor.value().map(|value| metadata = value),
            "items" if cursor.peek() == Some('[') => cursor.sequence('[', ']', |cursor| {
                cursor.object().map(|(parsed, content)| visit(parsed, content))
            }),
            "items" => cursor.value::<()>(),
            _ => cursor.value::<IgnoredAny>().map(drop),
        }
    })?;
    // To take a `Table` or a `Status` for an empty list would make every object look deleted.
    is_list.then_some(metadata).ok_or_else(|| kube::Error::Service("the reply is no list".into()))
}

/// One line of a watch.
pub enum Line<'a, T> {
    Change {
        object: Parsed<T>,
        content: Content,
        is_delete: bool,
    },
    Bookmark(RawObject<'a>),
    Error(RawObject<'a>),
    /// An event of an unknown type, or the half of a line that a broken connection leaves.
    Nothing,
}

pub fn read_line<T: DeserializeOwned>(line: &str) -> kube::Result<Line<'_, T>> {
    let is_change = |r#type: &str| matches!(r#type, "ADDED" | "MODIFIED" | "DELETED");
    let (mut r#type, mut parsed, mut text) = (None::<String>, None, None);
    let read = read_fields(line, |name, cursor| match name {
        "type" => cursor.value().map(|value| r#type = value),
        // The type comes first, unless a proxy has sorted the fields.
        "object" if r#type.as_deref().is_some_and(is_change) => {
            cursor.object().map(|object| parsed = Some(object))
        }
        "object" => cursor.raw_object().map(|object| text = Some(object)),
        _ => cursor.value::<IgnoredAny>().map(drop),
    });
    if read.is_err() && serde_json::from_str::<IgnoredAny>(line).is_err_and(|it| it.is_eof()) {
        return Ok(Line::Nothing);
    }
    read?;
    let line_of = |r#type: String| match &*r#type {
        "BOOKMARK" => text.map(Line::Bookmark),
        "ERROR" => text.map(Line::Error),
        other if is_change(other) => {
            let (object, content) = parsed.or_else(|| Cursor(text?.0).object())?;
            Some(Line::Change { object, content, is_delete: other == "DELETED" })
        }
        _ => text.map(|_| Line::Nothing),
    };
    r#type.and_then(line_of).ok_or_else(|| malformed_at(line.len()))
}

/// Has `read_value` read the value of each field of `text`, which is one JSON object.
fn read_fields<'a>(
    text: &'a str,
    mut read_value: impl FnMut(&str, &mut Cursor<'a>) -> Option<()>,
) -> kube::Result<()> {
    let mut cursor = Cursor(text);
    let read = cursor.sequence('{', '}', |cursor| {
        let name: String = cursor.value()?;
        cursor.skip(':')?;
        read_value(&name, cursor)
    });
    let read = read.filter(|()| cursor.peek().is_none());
    read.ok_or_else(|| malformed_at(text.len() - cursor.0.len()))
}

/// serde's message may quote the reply, so this gives only the place.
fn malformed_at(position: usize) -> kube::Error {
    kube::Error::Service(format!("the reply is malformed at byte {position}").into())
}

/// The text that is left. A value that cannot be read is not taken off it.
struct Cursor<'a>(&'a str);

impl<'a> Cursor<'a> {
    fn peek(&mut self) -> Option<char> {
        self.0 = self.0.trim_ascii_start();
        self.0.chars().next()
    }

    fn skip(&mut self, sign: char) -> Option<()> {
        self.0 = self.0.trim_ascii_start().strip_prefix(sign)?;
        Some(())
    }

    fn value<T: Deserialize<'a>>(&mut self) -> Option<T> {
        Some(self.value_and_text(PhantomData).ok()?.0)
    }

    fn value_and_text<S: DeserializeSeed<'a>>(
        &mut self,
        seed: S,
    ) -> Result<(S::Value, &'a str), Error> {
        let mut deserializer = serde_json::Deserializer::from_str(self.0);
        let value = seed.deserialize(&mut deserializer)?;
        let (text, rest) = self.0.split_at(deserializer.into_iter::<IgnoredAny>().byte_offset());
        self.0 = rest;
        Ok((value, text.trim_ascii()))
    }

    fn sequence(
        &mut self,
        open: char,
        close: char,
        mut member: impl FnMut(&mut Self) -> Option<()>,
    ) -> Option<()> {
        self.skip(open)?;
        if self.peek() != Some(close) {
            member(self)?;
            while self.skip(',').is_some() {
                member(self)?;
            }
        }
        self.skip(close)
    }

    fn raw_object(&mut self) -> Option<RawObject<'a>> {
        self.peek().filter(|next| *next == '{')?;
        self.value()
    }

    fn object<T: DeserializeOwned>(&mut self) -> Option<(Parsed<T>, Content)> {
        let mut cursor = Cursor(self.0);
        cursor.skip('{')?;
        let mut fields = Fields { cursor, name: None, content: DefaultHasher::new() };
        if let Ok(Ok(object)) = catch("parsing it", || T::deserialize(&mut fields))
            && fields.cursor.skip('}').is_some()
        {
            *self = fields.cursor;
            return Some((Ok(object), Some(fields.content.finish())));
        }
        // It is parsed once more by itself, for the cause.
        self.raw_object().map(|text| (text.parse(), None))
    }
}

/// Hands serde the fields of one object, and so learns where the text of each begins and ends. A
/// second pass over the text would make a list a third slower.
struct Fields<'a> {
    cursor: Cursor<'a>,
    /// The latest, in its quotes.
    name: Option<&'a str>,
    content: DefaultHasher,
}

impl<'a> MapAccess<'a> for Fields<'a> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'a>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        if self.cursor.peek() == Some('}') {
            return Ok(None);
        }
        if self.name.is_some() {
            self.cursor.skip(',').ok_or_else(|| Error::custom("no comma"))?;
        }
        let (key, name) = self.cursor.value_and_text(seed)?;
        self.name = Some(name);
        Ok(Some(key))
    }

    fn next_value_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<S::Value, Error> {
        // The items of a list may lack the two that name their kind.
        const LEFT_OUT: [&str; 4] = ["\"apiVersion\"", "\"kind\"", "\"metadata\"", "\"status\""];
        self.cursor.skip(':').ok_or_else(|| Error::custom("no colon"))?;
        let (value, text) = self.cursor.value_and_text(seed)?;
        if let Some(name) = self.name.filter(|name| !LEFT_OUT.contains(name)) {
            (name, text).hash(&mut self.content);
        }
        Ok(value)
    }
}

impl<'a> Deserializer<'a> for &mut Fields<'a> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_map(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'a>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    forward_to_deserialize_any! {
        <V: Visitor<'a>>
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit unit_struct
        seq tuple tuple_struct map struct enum identifier ignored_any
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    type Numbers = BTreeMap<String, u8>;

    #[test]
    fn a_page_is_read_past_a_bad_object_and_no_part_of_one_passes_for_the_whole() {
        let page = r#" {"kind":"}","items":[{"a":1}, {"a":[{"b":"]"}]} ,{}],"n":1,"metadata":{"continue":"c"}}"#;
        let mut objects = Vec::new();
        let read = read_page::<Numbers>(page, |it, _| objects.push(it.is_ok()));
        assert_eq!(objects, [true, false, true]);
        assert_eq!(read.unwrap().r#continue.as_deref(), Some("c"));

        let parts = (0..page.len()).map(|end| &page[..end]);
        let malformed = ["{}{}", r#"{"items":[{},]}"#, r#"{"items":[1]}"#, r#"{"items":1}"#];
        let no_lists = ["{}", r#"{"kind":"Table","metadata":{"resourceVersion":"1"},"rows":[]}"#];
        for page in parts.chain(malformed).chain(no_lists) {
            assert!(read_page::<Numbers>(page, |_, _| {}).is_err(), "{page}");
        }
        for empty in [r#"{"items":null}"#, r#"{"items":[ ]}"#, r#"{"kind":"PodList"}"#] {
            read_page::<Numbers>(empty, |_, _| panic!("{empty} has no object")).unwrap();
        }
    }

    #[test]
    fn the_content_is_all_but_the_kind_the_metadata_and_the_status() {
        let content = |text: &str| Cursor(text).object::<serde_json::Value>().unwrap().1.unwrap();
        let listed = content(r#"{"metadata":{"a":1},"spec":{"b":"},"},"n":1}"#);
        let watched =
            r#"{ "kind":"K", "apiVersion":"v1", "spec" : {"b":"},"} , "n":1, "status":[] }"#;
        assert_eq!(listed, content(watched));
        for edited in [
            r#"{"spec":{"b":"}"},"n":1}"#,
            r#"{"spec":{"b":"},"},"n":12}"#,
            r#"{"spec":{"b":"},"},"m":1}"#,
        ] {
            assert_ne!(listed, content(edited));
        }
    }

    #[test]
    fn a_line_is_read_in_either_order_and_a_part_of_one_is_nothing() {
        for line in
            [r#"{"type":"DELETED","object":{"a":1}}"#, r#"{"object":{"a":1},"type":"DELETED"}"#]
        {
            let read = read_line::<Numbers>(line);
            assert!(matches!(read, Ok(Line::Change { object: Ok(_), is_delete: true, .. })));
            for part in (0..line.len()).map(|end| &line[..end]) {
                assert!(matches!(read_line::<Numbers>(part), Ok(Line::Nothing)), "{part}");
            }
        }
        for line in ["<html>", "{}", r#"{"type":"ADDED","object":null}"#] {
            assert!(read_line::<Numbers>(line).is_err(), "{line}");
        }
    }
}
