//! What the OpenAPI schema of a custom kind does to its objects.

use std::collections::BTreeSet;

use k8s_openapi::jiff::Timestamp;
use regex::Regex;
use serde_json::Value;

use crate::testing::json::{entries, items, text};
use crate::testing::refusal::{Refusal, require};

/// The formats of strings that Kubernetes checks and this server does not. It ignores unknown ones.
const UNCHECKED_FORMATS: &str = "bsonobjectid byte cidr creditcard date duration email hexcolor \
    hostname isbn isbn10 isbn13 k8s-long-name k8s-short-name mac rgbcolor ssn uri uuid uuid3 uuid4 uuid5";

fn of_field<'a>(schema: &'a Value, name: &str) -> Option<&'a Value> {
    schema["properties"].get(name).or(schema.get("additionalProperties"))
}

/// Drops the fields that the schema does not name, and the nulls that it does not allow.
pub fn prune(schema: &Value, value: &mut Value, is_root: bool) {
    let keeps_unknown = schema["x-kubernetes-preserve-unknown-fields"] == true;
    let is_resource = is_root || schema["x-kubernetes-embedded-resource"] == true;
    match value {
        Value::Object(fields) => fields.retain(|name, value| match of_field(schema, name) {
            _ if is_resource && ["apiVersion", "kind", "metadata"].contains(&&**name) => true,
            Some(schema) => {
                prune(schema, value, false);
                !value.is_null() || schema["nullable"] == true
            }
            None => keeps_unknown,
        }),
        Value::Array(items) if !keeps_unknown => {
            items.iter_mut().for_each(|item| prune(&schema["items"], item, false));
        }
        _ => {}
    }
}

pub fn fill_defaults(schema: &Value, value: &mut Value) {
    match value {
        Value::Object(fields) => {
            for (name, field) in entries(&schema["properties"]) {
                if let Some(default) = field.get("default") {
                    fields.entry(name).or_insert_with(|| default.clone());
                }
            }
            for (name, value) in fields {
                of_field(schema, name).inspect(|schema| fill_defaults(schema, value));
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|it| fill_defaults(&schema["items"], it)),
        _ => {}
    }
}

pub(in crate::testing) fn has_type(schema: &Value, value: &Value) -> bool {
    let is_integer = value.as_f64().is_some_and(|number| number.fract() == 0.0);
    match text(&schema["type"]) {
        _ if schema["x-kubernetes-int-or-string"] == true => is_integer || value.is_string(),
        "object" => value.is_object(),
        "array" => value.is_array(),
        "string" => value.is_string(),
        "boolean" => value.is_boolean(),
        "number" => value.is_number(),
        "integer" => is_integer,
        _ => true,
    }
}

/// A value that an update leaves as it was passes, even if the schema has changed since.
pub fn check(
    schema: &Value,
    value: &Value,
    old: Option<&Value>,
    path: &str,
) -> Result<(), Refusal> {
    if old == Some(value) || value.is_null() && schema["nullable"] == true {
        return Ok(());
    }
    require(has_type(schema, value), path, format_args!("must be of type {}", schema["type"]))?;
    for (keyword, rule) in entries(schema) {
        let holds = follows(schema, keyword, value, path)?;
        require(holds, path, format_args!("it breaks the rule {keyword}: {rule}"))?;
    }
    for (name, field) in entries(value) {
        if let Some(schema) = of_field(schema, name) {
            check(schema, field, old.and_then(|old| old.get(name)), &format!("{path}.{name}"))?;
        }
    }
    let mut items = items(value).iter().enumerate();
    items.try_for_each(|(index, it)| check(&schema["items"], it, None, &format!("{path}[{index}]")))
}

/// A keyword that is about another type of value holds.
fn follows(schema: &Value, keyword: &str, value: &Value, path: &str) -> Result<bool, Refusal> {
    let unsupported =
        |what: &str| Refusal::unsupported(format!("{what} in the schema of {path:?}"));
    let rule = &schema[keyword];
    let passes = |schema: &Value| match check(schema, value, None, path) {
        Err(refusal) if refusal.code != 422 => Err(refusal),
        checked => Ok(usize::from(checked.is_ok())),
    };
    let passed = || items(rule).iter().map(passes).sum::<Result<usize, _>>();
    let size = match (keyword, value) {
        ("minimum" | "maximum" | "multipleOf", _) => value.as_f64(),
        ("minLength" | "maxLength", Value::String(text)) => Some(text.chars().count() as f64),
        ("minItems" | "maxItems", Value::Array(items)) => Some(items.len() as f64),
        ("minProperties" | "maxProperties", Value::Object(fields)) => Some(fields.len() as f64),
        _ => None,
    };
    if let (Some(size), Some(bound)) = (size, rule.as_f64()) {
        return Ok(match keyword {
            "multipleOf" => (size / bound).fract() == 0.0,
            "minimum" if schema["exclusiveMinimum"] == true => size > bound,
            "maximum" if schema["exclusiveMaximum"] == true => size < bound,
            _ if keyword.starts_with("min") => size >= bound,
            _ => size <= bound,
        });
    }
    Ok(match (keyword, value) {
        ("enum", _) => items(rule).contains(value),
        ("allOf", _) => passed()? == items(rule).len(),
        ("anyOf", _) => passed()? > 0,
        ("oneOf", _) => passed()? == 1,
        ("not", _) => passes(rule)? == 0,
        // The type of the object itself is kept apart from its fields.
        ("required", Value::Object(fields)) => items(rule).iter().map(text).all(|name| {
            fields.contains_key(name) || path.is_empty() && ["apiVersion", "kind"].contains(&name)
        }),
        ("pattern", Value::String(value)) => {
            Regex::new(text(rule)).map_err(|_| unsupported("this pattern"))?.is_match(value)
        }
        ("format", Value::Number(number)) if schema["type"] == "integer" => match text(rule) {
            "int32" => number.as_f64().is_some_and(|it| f64::from(it as i32) == it),
            _ => number.as_f64().is_some_and(|it| it.abs() <= i64::MAX as f64),
        },
        ("format", Value::String(value)) => match text(rule) {
            "date-time" | "datetime" => value.parse::<Timestamp>().is_ok(),
            "ipv4" => value.parse::<std::net::Ipv4Addr>().is_ok(),
            "ipv6" => value.parse::<std::net::Ipv6Addr>().is_ok(),
            format if UNCHECKED_FORMATS.split_whitespace().any(|it| it == format) => {
                return Err(unsupported(&format!("the format {format}")));
            }
            _ => true,
        },
        ("x-kubernetes-list-type", Value::Array(all)) if rule != "atomic" => {
            let key = |item: &Value| match items(&schema["x-kubernetes-list-map-keys"]) {
                [] => item.to_string(),
                keys => {
                    Value::from_iter(keys.iter().map(|key| item[text(key)].clone())).to_string()
                }
            };
            BTreeSet::from_iter(all.iter().map(key)).len() == all.len()
        }
        ("x-kubernetes-validations", _) => return Err(unsupported("CEL rules")),
        _ => true,
    })
}
