//! What becomes of JSON on its way through Kubernetes' Go types.
//!
//! Go leaves out a field that has its zero value, unless the field is a pointer. k8s-openapi's
//! types do not say which are, so the names are listed here.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::testing::json::entries;
use crate::testing::refusal::Refusal;

/// Maps whose keys are the user's.
const MAPS: &str = "annotations binaryData data labels matchLabels nodeSelector parameters \
    stringData volumeAttributes";
const QUANTITY_MAPS: &str = "allocatable capacity hard limits overhead requests used";
/// Schemas, which are kept as they are.
const OPAQUE: &str = "openAPIV3Schema managedFields";
/// Strings that stay when they are empty.
const KEPT_EMPTY: &str = "apiGroup architecture bootID containerRuntimeVersion holderIdentity \
    kernelVersion kubeProxyVersion kubeletVersion machineID operatingSystem osImage \
    storageClassName systemUUID";
/// Booleans and numbers that go when they are false or zero.
const DROPPED_ZERO: &str = "active availableReplicas count failed fullyLabeledReplicas generation \
    hostIPC hostNetwork hostPID hostPort initialDelaySeconds minReadySeconds nodePort \
    numberAvailable numberUnavailable observedGeneration paused preserveUnknownFields \
    publishNotReadyAddresses readOnly readyReplicas stdin stdinOnce succeeded tty \
    unavailableReplicas unschedulable updatedNumberScheduled updatedReplicas";
/// Fields that are there even in an object in which nothing is set.
const ALWAYS_THERE: &str = "containers daemonEndpoints deprecatedSource jobTemplate kubeletEndpoint \
    loadBalancer metadata names nodeInfo podSelector reportingComponent reportingInstance resources \
    scaleTargetRef serviceName source spec status strategy template updateStrategy";

fn is_in(list: &str, name: &str) -> bool {
    list.split_ascii_whitespace().any(|it| it == name)
}

pub fn through<K: Serialize + DeserializeOwned>(value: &Value) -> serde_json::Result<Value> {
    serde_json::to_value(K::deserialize(value)?)
}

/// Kubernetes takes a number for a quantity, and k8s-openapi does not.
pub fn quantities_as_text(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(quantities_as_text),
        Value::Object(fields) => {
            for (name, field) in fields {
                match field {
                    Value::Object(map) if is_in(QUANTITY_MAPS, name) => {
                        let numbers = map.values_mut().filter(|it| it.is_number());
                        numbers.for_each(|number| *number = number.to_string().into());
                    }
                    Value::Object(_) if is_in(MAPS, name) || is_in(OPAQUE, name) => {}
                    _ => quantities_as_text(field),
                }
            }
        }
        _ => {}
    }
}

/// Drops zero values, and writes quantities in their one form.
pub fn canonicalize(value: &mut Value) -> Result<(), Refusal> {
    let fields = match value {
        Value::Array(items) => return items.iter_mut().try_for_each(canonicalize),
        Value::Object(fields) => fields,
        _ => return Ok(()),
    };
    for (name, field) in fields.iter_mut() {
        match field {
            Value::Object(map) if is_in(QUANTITY_MAPS, name) => {
                map.values_mut().try_for_each(rewrite_quantity)?
            }
            Value::Object(_) if is_in(MAPS, name) || is_in(OPAQUE, name) => {}
            Value::String(_) if name == "sizeLimit" => rewrite_quantity(field)?,
            _ => canonicalize(field)?,
        }
    }
    fields.retain(|name, field| match field {
        Value::Null => false,
        Value::String(text) => !text.is_empty() || is_in(KEPT_EMPTY, name),
        Value::Array(items) => !items.is_empty(),
        Value::Object(map) => !map.is_empty() || !is_in(MAPS, name) && !is_in(QUANTITY_MAPS, name),
        zero if *zero == false || *zero == 0 => !is_in(DROPPED_ZERO, name),
        _ => true,
    });
    Ok(())
}

/// The parts of `object` that its Go type has from the start, and that so have no owner.
pub fn blank(object: &Value, is_in_status: bool) -> Value {
    let blank_field = |(name, field): (&String, &Value)| {
        let blank = match field {
            _ if is_in_status && (*field == 0 || *field == "") => field.clone(),
            _ if !is_in(ALWAYS_THERE, name) => return None,
            Value::Object(_) => blank(field, is_in_status || name == "status"),
            Value::String(_) => "".into(),
            _ => Value::Null,
        };
        Some((name.clone(), blank))
    };
    entries(object).filter_map(blank_field).collect()
}

fn rewrite_quantity(value: &mut Value) -> Result<(), Refusal> {
    let canonical = value.as_str().and_then(canonical_quantity);
    *value = canonical.ok_or_else(|| Refusal::unsupported(format!("the quantity {value}")))?.into();
    Ok(())
}

/// A whole number with the largest suffix that fits, such as `500m` for `0.5`. `None` for a sign,
/// an exponent, or less than a thousandth.
fn canonical_quantity(text: &str) -> Option<String> {
    const DECIMAL: [&str; 7] = ["", "k", "M", "G", "T", "P", "E"];
    const BINARY: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
    let (number, suffix) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let power =
        |suffixes: [&str; 7]| suffixes.iter().position(|it| *it == suffix).map(|it| it as u32);
    let (base, suffixes, thousandths) = match (power(DECIMAL), power(BINARY)) {
        _ if suffix == "m" => (1000, DECIMAL, 1),
        (Some(power), _) => (1000, DECIMAL, 1000 * 1000_u128.pow(power)),
        (None, power) => (1024, BINARY, 1000 * 1024_u128.pow(power?)),
    };
    let scaled = format!("{whole}{fraction}").parse::<u128>().ok()?.checked_mul(thousandths)?;
    let scale = 10_u128.checked_pow(fraction.len().try_into().ok()?)?;
    let thousandths = scaled.is_multiple_of(scale).then(|| scaled / scale)?;
    if !thousandths.is_multiple_of(1000) {
        return Some(format!("{thousandths}m"));
    }
    let (mut amount, mut power) = (thousandths / 1000, 0);
    while amount > 0 && amount.is_multiple_of(base) && power + 1 < suffixes.len() {
        (amount, power) = (amount / base, power + 1);
    }
    Some(format!("{amount}{}", suffixes[power]))
}
