//! What a built-in kind requires of an object, and which fields it lets no update change.

use std::collections::BTreeSet;

use serde_json::Value;

use super::defaults::{containers, pod_spec_path};
use crate::testing::json::{at, entries, items, items_mut, take, text};
use crate::testing::kinds::kind::{Kind, KindId};
use crate::testing::kinds::metadata::check_labels;
use crate::testing::kinds::names;
use crate::testing::refusal::{Refusal, require};

const MAX_DATA_BYTES: usize = 1024 * 1024;

pub fn check(kind: &Kind, new: &Value, old: Option<&Value>) -> Result<(), Refusal> {
    for path in required(kind, new) {
        let is_empty = at(new, path).as_object().is_some_and(|fields| fields.is_empty());
        require(!at(new, path).is_null() && !is_empty, path, "Required value")?;
    }
    check_content(&kind.name, new)?;
    old.map_or(Ok(()), |old| check_change(kind, old, new))
}

fn required(kind: &Kind, object: &Value) -> &'static [&'static str] {
    let spec = &object["spec"];
    match &*kind.name {
        "ClusterRoleBinding" | "RoleBinding" => &["roleRef.kind", "roleRef.name"],
        "ControllerRevision" => &["data"],
        "CronJob" => &["spec.schedule"],
        "CustomResourceDefinition" => &["spec.scope", "spec.names.kind", "spec.versions"],
        "DaemonSet" | "Deployment" | "ReplicaSet" | "StatefulSet" => &["spec.selector"],
        "EndpointSlice" => &["addressType"],
        "Event" if !kind.id.group.is_empty() => {
            &["action", "eventTime", "reason", "reportingController", "reportingInstance", "type"]
        }
        "HorizontalPodAutoscaler" => &["spec.scaleTargetRef.kind", "spec.scaleTargetRef.name"],
        "Ingress" if spec["rules"].is_null() => &["spec.defaultBackend"],
        "PersistentVolume" => &["spec.accessModes", "spec.capacity.storage"],
        "PersistentVolumeClaim" => &["spec.accessModes", "spec.resources.requests.storage"],
        "Service" if spec["type"] == "ExternalName" => &["spec.externalName"],
        "Service" if spec["clusterIP"] != "None" => &["spec.ports"],
        "StorageClass" => &["provisioner"],
        _ => &[],
    }
}

fn check_content(kind: &str, object: &Value) -> Result<(), Refusal> {
    let spec = &object["spec"];
    if let Some(pod) = pod_spec_path(kind).and_then(|path| object.pointer(path)) {
        check_pod(kind, pod)?;
        check_labels(&spec["template"]["metadata"])?;
        let labels = at(spec, "template.metadata.labels");
        let selects = entries(at(spec, "selector.matchLabels")).all(|(key, it)| labels[key] == *it);
        require(selects, "spec.template.metadata.labels", "the selector does not match them")?;
    }
    for (field, least) in
        [("replicas", 0), ("leaseTransitions", 0), ("leaseDurationSeconds", 1), ("maxReplicas", 1)]
    {
        let is_enough = spec[field].as_i64().is_none_or(|number| number >= least);
        require(is_enough, format_args!("spec.{field}"), format_args!("must be at least {least}"))?;
    }
    match kind {
        "ConfigMap" | "Secret" => {
            let mut bytes = 0;
            for (field, is_encoded) in [("data", kind == "Secret"), ("binaryData", true)] {
                for (key, value) in entries(&object[field]) {
                    require(
                        names::is_data_key(key),
                        field,
                        format_args!("{key:?} is not a valid key"),
                    )?;
                    let value = text(value);
                    bytes += if is_encoded {
                        value.trim_end_matches('=').len() * 3 / 4
                    } else {
                        value.len()
                    };
                }
            }
            require(
                bytes <= MAX_DATA_BYTES,
                "data",
                format_args!("Too long: over {MAX_DATA_BYTES} bytes"),
            )
        }
        "CustomResourceDefinition" => {
            if spec["conversion"]["strategy"] != "None" {
                return Err(Refusal::unsupported("conversion webhooks"));
            }
            let (id, versions) = (KindId::defined_by(object), items(&spec["versions"]));
            require(
                id.group.contains('.'),
                "spec.group",
                "should be a domain with at least one dot",
            )?;
            require(
                object["metadata"]["name"] == id.to_string(),
                "metadata.name",
                format_args!("must be {id}"),
            )?;
            let stored = versions.iter().filter(|version| version["storage"] == true).count();
            require(stored == 1, "spec.versions", "exactly one has to be the storage version")?;
            let is_typed = |version| at(version, "schema.openAPIV3Schema").is_object();
            require(versions.iter().all(is_typed), "spec.versions", "each needs a schema")
        }
        "Event" => {
            let about = object.get("involvedObject").unwrap_or(&object["regarding"]);
            let namespace = &object["metadata"]["namespace"];
            let is_there = match &about["namespace"] {
                _ if !object["eventTime"].is_null() && !about["namespace"].is_null() => true,
                Value::Null => namespace == "default" || namespace == "kube-system",
                stated => stated == namespace,
            };
            require(is_there, "involvedObject.namespace", "does not match the Event's")
        }
        "Namespace" => {
            let is_active = object["metadata"]["deletionTimestamp"].is_null();
            let phase = if is_active { "Active" } else { "Terminating" };
            require(
                object["status"]["phase"] == phase,
                "status.phase",
                format_args!("must be {phase}"),
            )
        }
        "Service" => {
            let ports = items(&spec["ports"]);
            let is_port =
                |it: &Value| it["port"].as_u64().is_some_and(|it| (1..=65535).contains(&it));
            require(ports.iter().all(is_port), "spec.ports", "a port is from 1 to 65535")?;
            require(
                ports.len() < 2 || have_distinct_names(ports.iter()),
                "spec.ports",
                "each needs a name of its own",
            )
        }
        _ => Ok(()),
    }
}

fn have_distinct_names<'a>(mut all: impl Iterator<Item = &'a Value>) -> bool {
    let mut seen = BTreeSet::new();
    all.all(|it| names::is_dns_label(text(&it["name"])) && seen.insert(text(&it["name"])))
}

fn check_pod(kind: &str, spec: &Value) -> Result<(), Refusal> {
    require(!spec["containers"].is_null(), "spec.containers", "Required value")?;
    let volumes = items(&spec["volumes"]);
    require(
        have_distinct_names(containers(spec)),
        "spec.containers",
        "each needs a valid name of its own",
    )?;
    require(
        have_distinct_names(volumes.iter()),
        "spec.volumes",
        "each needs a valid name of its own",
    )?;
    for container in containers(spec) {
        require(!container["image"].is_null(), "spec.containers.image", "Required value")?;
        // A StatefulSet's claims are volumes too.
        let is_there = |mount: &Value| {
            kind == "StatefulSet" || volumes.iter().any(|it| it["name"] == mount["name"])
        };
        let mounts = items(&container["volumeMounts"]);
        require(mounts.iter().all(is_there), "spec.containers.volumeMounts", "no such volume")?;
    }
    let allowed: &[&str] = match kind {
        "Pod" => &["Always", "OnFailure", "Never"],
        "CronJob" | "Job" => &["OnFailure", "Never"],
        _ => &["Always"],
    };
    let fault = format_args!("must be one of {allowed:?}");
    require(allowed.contains(&text(&spec["restartPolicy"])), "spec.restartPolicy", fault)
}

fn check_change(kind: &Kind, old: &Value, new: &Value) -> Result<(), Refusal> {
    let is_sealed = old["immutable"] == true;
    let immutable: &[&str] = match &*kind.name {
        "ClusterRoleBinding" | "RoleBinding" => &["roleRef"],
        "ConfigMap" | "Secret" if is_sealed => &["immutable", "data", "binaryData", "type"],
        "ControllerRevision" => &["data"],
        "CustomResourceDefinition" => &["spec.scope", "spec.names.kind"],
        "DaemonSet" | "Deployment" | "ReplicaSet" => &["spec.selector"],
        "EndpointSlice" => &["addressType"],
        "Event" if !kind.id.group.is_empty() => &[
            "action",
            "eventTime",
            "note",
            "reason",
            "regarding",
            "related",
            "reportingController",
            "reportingInstance",
            "type",
        ],
        "Job" => &["spec.completionMode", "spec.completions", "spec.selector"],
        "PersistentVolume" => {
            &["spec.csi", "spec.hostPath", "spec.local", "spec.nfs", "spec.volumeMode"]
        }
        "Secret" => &["type"],
        "Service" => &["spec.clusterIP"],
        "StorageClass" => &["parameters", "provisioner", "reclaimPolicy", "volumeBindingMode"],
        _ => &[],
    };
    let set_once: &[&str] = match &*kind.name {
        "Node" => &["spec.podCIDR", "spec.podCIDRs", "spec.providerID"],
        "PersistentVolumeClaim" => &["spec.storageClassName", "spec.volumeName"],
        _ => &[],
    };
    for path in immutable.iter().chain(set_once.iter().filter(|path| !at(old, path).is_null())) {
        require(at(old, path) == at(new, path), path, "field is immutable")?;
    }
    if kind.is("PersistentVolumeClaim")
        && old["status"]["phase"] == "Bound"
        && old["spec"]["resources"] != new["spec"]["resources"]
    {
        return Err(Refusal::unsupported("resizing a bound PersistentVolumeClaim"));
    }
    let [before, after] = [old, new].map(|it| frozen_spec(&kind.name, old, it));
    require(before == after, "spec", "an update may not change this field")
}

/// For a kind whose spec is immutable but for some fields, the spec without those.
fn frozen_spec(kind: &str, old: &Value, object: &Value) -> Value {
    let is_waiting = old["spec"]["suspend"] == true && old["status"]["startTime"].is_null();
    let (path, mutable): (_, &[&str]) = match kind {
        "Job" if is_waiting => (
            "spec.template",
            &[
                "metadata",
                "spec.affinity",
                "spec.nodeSelector",
                "spec.schedulingGates",
                "spec.tolerations",
            ],
        ),
        "Job" => ("spec.template", &[]),
        "PersistentVolumeClaim" => {
            ("spec", &["storageClassName", "volumeAttributesClassName", "volumeName"])
        }
        "Pod" => ("spec", &["activeDeadlineSeconds", "tolerations"]),
        "StatefulSet" => (
            "spec",
            &[
                "minReadySeconds",
                "ordinals",
                "persistentVolumeClaimRetentionPolicy",
                "replicas",
                "revisionHistoryLimit",
                "template",
                "updateStrategy",
            ],
        ),
        _ => return Value::Null,
    };
    let mut frozen = at(object, path).clone();
    mutable.iter().for_each(|path| _ = take(&mut frozen, path));
    for list in ["containers", "initContainers"] {
        items_mut(&mut frozen, list).iter_mut().for_each(|it| _ = take(it, "image"));
    }
    frozen
}
