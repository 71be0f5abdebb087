//! Reads a page of a list, or a line of a watch, in one pass, whichever of its objects do not parse.
//!
//! serde cannot go on after an error, and to split a reply into raw objects first makes a list a third
//! slower. So this steps from value to value, and has serde read each from where it begins.

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::parse::{Metadata, Parsed, RawObject};
use crate::panics::catch;

/// Gives `visit` each object of `page` and its text, and returns the metadata of the list.
pub fn read_page<T: DeserializeOwned>(
    page: &str,
    mut visit: impl FnMut(Parsed<T>, RawObject<'_>),
) -> kube::Result<Metadata> {
    let (mut metadata, mut is_list) = (Metadata::default(), false);
    read_fields(page, |name, reader| {
        is_list |= name == "items";
        match name {
            "kind" => reader.value().map(|kind: String| is_list |= kind.ends_with("List")),
            "metadata" => reader.value().map(|value| metadata = value),
            "items" if reader.peek() == Some('[') => reader.sequence('[', ']', |reader| {
                reader.object().map(|(parsed, text)| visit(parsed, text))
            }),
            "items" => reader.value::<()>(),
            _ => reader.value::<IgnoredAny>().map(drop),
        }
    })?;
    // To take a `Table` or a `Status` for an empty list would make every object look deleted.
    is_list.then_some(metadata).ok_or_else(|| kube::Error::Service("the reply is no list".into()))
}

/// One line of a watch.
pub enum Line<'a, T> {
    Change {
        object: Parsed<T>,
        text: RawObject<'a>,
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
    let read = read_fields(line, |name, reader| match name {
        "type" => reader.value().map(|value| r#type = value),
        // The type comes first, unless a proxy has sorted the fields.
        "object" if r#type.as_deref().is_some_and(is_change) => {
            reader.object().map(|object| (parsed, text) = (Some(object.0), Some(object.1)))
        }
        "object" => reader.raw_object().map(|object| text = Some(object)),
        _ => reader.value::<IgnoredAny>().map(drop),
    });
    if read.is_err() && serde_json::from_str::<IgnoredAny>(line).is_err_and(|it| it.is_eof()) {
        return Ok(Line::Nothing);
    }
    read?;
    let (r#type, text) = r#type.zip(text).ok_or_else(|| malformed_at(line.len()))?;
    Ok(match &*r#type {
        "BOOKMARK" => Line::Bookmark(text),
        "ERROR" => Line::Error(text),
        other if is_change(other) => {
            let object = parsed.unwrap_or_else(|| text.parse());
            Line::Change { object, text, is_delete: other == "DELETED" }
        }
        _ => Line::Nothing,
    })
}

/// Has `read_value` read the value of each field of `text`, which is one JSON object.
fn read_fields<'a>(
    text: &'a str,
    mut read_value: impl FnMut(&str, &mut Reader<'a>) -> Option<()>,
) -> kube::Result<()> {
    let mut reader = Reader(text);
    let read = reader.sequence('{', '}', |reader| {
        let name: String = reader.value()?;
        reader.skip(':')?;
        read_value(&name, reader)
    });
    let read = read.filter(|()| reader.peek().is_none());
    read.ok_or_else(|| malformed_at(text.len() - reader.0.len()))
}

/// serde's message may quote the reply, so this gives only the place.
fn malformed_at(position: usize) -> kube::Error {
    kube::Error::Service(format!("the reply is malformed at byte {position}").into())
}

/// The text that is left. A value that cannot be read is not taken off it.
struct Reader<'a>(&'a str);

impl<'a> Reader<'a> {
    fn peek(&mut self) -> Option<char> {
        self.0 = self.0.trim_ascii_start();
        self.0.chars().next()
    }

    fn skip(&mut self, sign: char) -> Option<()> {
        self.0 = self.0.trim_ascii_start().strip_prefix(sign)?;
        Some(())
    }

    fn value<T: Deserialize<'a>>(&mut self) -> Option<T> {
        let mut values = serde_json::Deserializer::from_str(self.0).into_iter();
        let value = values.next()?.ok()?;
        self.0 = &self.0[values.byte_offset()..];
        Some(value)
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

    fn object<T: DeserializeOwned>(&mut self) -> Option<(Parsed<T>, RawObject<'a>)> {
        self.peek().filter(|next| *next == '{')?;
        let start = self.0;
        if let Ok(Some(object)) = catch("parsing it", || self.value()) {
            return Some((Ok(object), RawObject(&start[..start.len() - self.0.len()])));
        }
        // It is parsed once more by itself, for the cause.
        self.raw_object().map(|text| (text.parse(), text))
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
        let read = read_page::<Numbers>(page, |it, text| objects.push((it.is_ok(), text.0.len())));
        assert_eq!(objects, [(true, 7), (false, 17), (true, 2)]);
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
