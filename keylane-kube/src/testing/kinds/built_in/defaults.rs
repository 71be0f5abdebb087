//! The values that Kubernetes fills in on every write of a built-in kind.
//!
//! They are written as JSON in the shape of the object. A name that ends in `?` stands for a field
//! that gets its defaults only if it is there, and these go to each item if it is a list.

use k8s_openapi::ByteString;
use serde_json::{Value, json};

use crate::testing::json::{at, entries, items, items_mut, set, take, text};

pub const TEMPLATE_GENERATION: &str = "deprecated.daemonset.template.generation";
const RBAC: &str = "rbac.authorization.k8s.io";

pub fn fill(kind: &str, object: &mut Value) {
    fill_in(object, &fixed(kind));
    fill_dependent(kind, object);
    fill_conditions(kind, object);
    if let Some(spec) = pod_spec_path(kind).and_then(|path| object.pointer_mut(path)) {
        fill_pod_spec(spec, kind == "Pod");
    }
}

/// As a JSON pointer.
pub fn pod_spec_path(kind: &str) -> Option<&'static str> {
    match kind {
        "Pod" => Some("/spec"),
        "DaemonSet" | "Deployment" | "Job" | "ReplicaSet" | "StatefulSet" => {
            Some("/spec/template/spec")
        }
        "CronJob" => Some("/spec/jobTemplate/spec/template/spec"),
        _ => None,
    }
}

pub fn fill_in(value: &mut Value, defaults: &Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| fill_in(item, defaults)),
        Value::Object(fields) => {
            for (name, default) in entries(defaults) {
                let field = match name.strip_suffix('?') {
                    Some(name) => fields.get_mut(name),
                    None if default.is_object() => Some(fields.entry(name).or_insert(json!({}))),
                    None => Some(fields.entry(name).or_insert_with(|| default.clone())),
                };
                field.into_iter().for_each(|field| fill_in(field, default));
            }
        }
        _ => {}
    }
}

fn fixed(kind: &str) -> Value {
    let template = || json!({"metadata": {}, "spec": {}});
    let claim = || json!({"spec": {"volumeMode": "Filesystem", "resources": {}}, "status": {"phase": "Pending"}});
    let ports = || json!({"ports?": {"protocol": "TCP"}});
    match kind {
        "CronJob" => json!({"status": {}, "spec": {
            "concurrencyPolicy": "Allow", "suspend": false,
            "successfulJobsHistoryLimit": 3, "failedJobsHistoryLimit": 1,
            "jobTemplate": {"metadata": {}, "spec": {"template": template()}},
        }}),
        "CustomResourceDefinition" => json!({
            "spec": {"conversion": {"strategy": "None"}, "names": {}},
            "status": {"acceptedNames": {"kind": "", "plural": ""}},
        }),
        "DaemonSet" => json!({
            "metadata": {"annotations": {TEMPLATE_GENERATION: "0"}},
            "spec": {
                "revisionHistoryLimit": 10, "template": template(),
                "updateStrategy": {"type": "RollingUpdate"},
            },
            "status": {
                "currentNumberScheduled": 0, "desiredNumberScheduled": 0,
                "numberMisscheduled": 0, "numberReady": 0,
            },
        }),
        "Deployment" => json!({"status": {}, "spec": {
            "replicas": 1, "revisionHistoryLimit": 10, "progressDeadlineSeconds": 600,
            "strategy": {"type": "RollingUpdate"}, "template": template(),
        }}),
        "EndpointSlice" => {
            json!({"endpoints?": {"conditions": {}}, "ports?": {"name": "", "protocol": "TCP"}})
        }
        "Endpoints" => json!({"subsets?": ports()}),
        "HorizontalPodAutoscaler" => json!({"status": {"desiredReplicas": 0}, "spec": {
            "minReplicas": 1,
            "metrics": [{"type": "Resource", "resource": {
                "name": "cpu", "target": {"type": "Utilization", "averageUtilization": 80},
            }}],
        }}),
        "Ingress" | "Service" => json!({"spec": {}, "status": {"loadBalancer": {}}}),
        "Job" => json!({"status": {}, "spec": {
            "backoffLimit": 6, "completionMode": "NonIndexed", "manualSelector": false,
            "suspend": false, "template": template(),
        }}),
        "Lease" => json!({"spec": {}}),
        "Namespace" => json!({"spec": {}, "status": {"phase": "Active"}}),
        "NetworkPolicy" => {
            json!({"spec": {"podSelector": {}, "ingress?": ports(), "egress?": ports()}})
        }
        "Node" => json!({"spec": {}, "status": {
            "daemonEndpoints": {"kubeletEndpoint": {"Port": 0}},
            "nodeInfo": {
                "architecture": "", "bootID": "", "containerRuntimeVersion": "",
                "kernelVersion": "", "kubeProxyVersion": "", "kubeletVersion": "",
                "machineID": "", "operatingSystem": "", "osImage": "", "systemUUID": "",
            },
        }}),
        "PersistentVolume" => json!({"status": {"phase": "Pending"}, "spec": {
            "persistentVolumeReclaimPolicy": "Retain", "volumeMode": "Filesystem",
            "hostPath?": {"type": ""},
        }}),
        "PersistentVolumeClaim" => claim(),
        "Pod" => json!({"spec": {"enableServiceLinks": true}, "status": {}}),
        "PodDisruptionBudget" => json!({"spec": {}, "status": {
            "currentHealthy": 0, "desiredHealthy": 0, "disruptionsAllowed": 0, "expectedPods": 0,
        }}),
        "ReplicaSet" => {
            json!({"spec": {"replicas": 1, "template": template()}, "status": {"replicas": 0}})
        }
        "ResourceQuota" => json!({"spec": {}, "status": {}}),
        "Secret" => json!({"type": "Opaque"}),
        "StatefulSet" => json!({"status": {"replicas": 0, "availableReplicas": 0}, "spec": {
            "replicas": 1, "revisionHistoryLimit": 10, "podManagementPolicy": "OrderedReady",
            "serviceName": "", "template": template(), "updateStrategy": {},
            "persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Retain", "whenScaled": "Retain"},
            "volumeClaimTemplates?": claim(),
        }}),
        "StorageClass" => json!({"reclaimPolicy": "Delete", "volumeBindingMode": "Immediate"}),
        _ => Value::Null,
    }
}

/// The defaults that depend on another field.
fn fill_dependent(kind: &str, object: &mut Value) {
    let spec = &object["spec"];
    let defaults = match kind {
        "ClusterRoleBinding" | "RoleBinding" => {
            if text(at(object, "roleRef.apiGroup")).is_empty() {
                set(object, "roleRef.apiGroup", RBAC.into());
            }
            let people = items_mut(object, "subjects").iter_mut();
            for subject in people.filter(|it| it["kind"] != "ServiceAccount") {
                fill_in(subject, &json!({"apiGroup": RBAC}));
            }
            return;
        }
        "CustomResourceDefinition" => {
            let kind = text(&spec["names"]["kind"]);
            json!({"spec": {"names": {"singular": kind.to_lowercase(), "listKind": format!("{kind}List")}}})
        }
        "DaemonSet" if spec["updateStrategy"]["type"] == "RollingUpdate" => {
            json!({"spec": {"updateStrategy": {"rollingUpdate": {"maxUnavailable": 1, "maxSurge": 0}}}})
        }
        "Deployment" if spec["strategy"]["type"] == "RollingUpdate" => {
            json!({"spec": {"strategy": {"rollingUpdate": {"maxUnavailable": "25%", "maxSurge": "25%"}}}})
        }
        "Event" if object.get("involvedObject").is_some() => {
            json!({"source": {}, "reportingComponent": "", "reportingInstance": ""})
        }
        "Event" => json!({"deprecatedSource": {}, "regarding": {}}),
        "Job" => {
            let replaces =
                if spec["podFailurePolicy"].is_null() { "TerminatingOrFailed" } else { "Failed" };
            let mut defaults =
                json!({"spec": {"parallelism": 1, "podReplacementPolicy": replaces}});
            set(
                &mut defaults,
                "spec.completions",
                json!(spec["parallelism"].is_null().then_some(1)),
            );
            if object["metadata"]["labels"].is_null() {
                set(&mut defaults, "metadata.labels", at(spec, "template.metadata.labels").clone());
            }
            defaults
        }
        "Namespace" if !object["metadata"]["name"].is_null() => {
            let metadata = &mut object["metadata"];
            metadata["labels"]["kubernetes.io/metadata.name"] = metadata["name"].clone();
            return;
        }
        "NetworkPolicy" if spec["egress"].is_null() => {
            json!({"spec": {"policyTypes": ["Ingress"]}})
        }
        "NetworkPolicy" => json!({"spec": {"policyTypes": ["Ingress", "Egress"]}}),
        "Node" if object["status"]["allocatable"].is_null() => {
            let capacity = object["status"]["capacity"].clone();
            return set(object, "status.allocatable", capacity);
        }
        "Secret" => {
            for (key, value) in entries(&take(object, "stringData")) {
                object["data"][key] = json!(ByteString(text(value).into()));
            }
            return;
        }
        "Service" => return fill_service(&mut object["spec"]),
        "StatefulSet" if spec["updateStrategy"]["type"].is_null() => {
            json!({"spec": {"updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"partition": 0}}}})
        }
        "StatefulSet" => json!({"spec": {"updateStrategy": {"rollingUpdate?": {"partition": 0}}}}),
        _ => return,
    };
    fill_in(object, &defaults);
}

/// Their times are null, and not absent, until they are set.
fn fill_conditions(kind: &str, object: &mut Value) {
    let second_time = match kind {
        "Deployment" => Some("lastUpdateTime"),
        "Job" | "PersistentVolumeClaim" | "Pod" => Some("lastProbeTime"),
        "Node" => Some("lastHeartbeatTime"),
        _ => None,
    };
    let Some(conditions) = object.pointer_mut("/status/conditions") else { return };
    let times = second_time.into_iter().chain(["lastTransitionTime"]);
    fill_in(conditions, &times.map(|name| (name, Value::Null)).collect());
}

fn fill_service(spec: &mut Value) {
    fill_in(spec, &json!({"type": "ClusterIP", "sessionAffinity": "None"}));
    for port in items_mut(spec, "ports") {
        fill_in(port, &json!({"protocol": "TCP", "targetPort": port["port"]}));
    }
    let is = |kinds: &[&str]| kinds.contains(&text(&spec["type"]));
    let mut defaults = json!({});
    for (path, value, applies) in [
        ("internalTrafficPolicy", json!("Cluster"), !is(&["ExternalName"])),
        ("externalTrafficPolicy", json!("Cluster"), is(&["NodePort", "LoadBalancer"])),
        ("allocateLoadBalancerNodePorts", json!(true), is(&["LoadBalancer"])),
        (
            "sessionAffinityConfig.clientIP.timeoutSeconds",
            json!(10800),
            spec["sessionAffinity"] == "ClientIP",
        ),
    ] {
        set(&mut defaults, path, if applies { value } else { Value::Null });
    }
    fill_in(spec, &defaults);
}

fn fill_pod_spec(spec: &mut Value, is_pod: bool) {
    let field = json!({"fieldRef?": {"apiVersion": "v1"}, "resourceFieldRef?": {"divisor": "0"}});
    let http = json!({"path": "/", "scheme": "HTTP"});
    let probe = json!({
        "timeoutSeconds": 1, "periodSeconds": 10, "successThreshold": 1, "failureThreshold": 3,
        "httpGet?": http, "grpc?": {"service": ""},
    });
    let container = json!({
        "terminationMessagePath": "/dev/termination-log", "terminationMessagePolicy": "File",
        "resources": {}, "ports?": {"protocol": "TCP"}, "env?": {"valueFrom?": field},
        "livenessProbe?": probe, "readinessProbe?": probe, "startupProbe?": probe,
        "lifecycle?": {"postStart?": {"httpGet?": http}, "preStop?": {"httpGet?": http}},
    });
    let defaults = json!({
        "restartPolicy": "Always", "terminationGracePeriodSeconds": 30, "dnsPolicy": "ClusterFirst",
        "securityContext": {}, "schedulerName": "default-scheduler",
        "containers?": container, "initContainers?": container,
        "volumes?": {
            "configMap?": {"defaultMode": 420}, "secret?": {"defaultMode": 420},
            "downwardAPI?": {"defaultMode": 420, "items?": field}, "hostPath?": {"type": ""},
            "projected?": {"defaultMode": 420, "sources?": {
                "downwardAPI?": {"items?": field},
                "serviceAccountToken?": {"expirationSeconds": 3600},
            }},
        },
    });
    fill_in(spec, &defaults);
    let account = spec.get("serviceAccountName").or(spec.get("serviceAccount")).cloned();
    for name in ["serviceAccountName", "serviceAccount"] {
        set(spec, name, account.clone().unwrap_or_default());
    }
    for volume in items_mut(spec, "volumes").iter_mut().filter(|it| entries(it).count() == 1) {
        volume["emptyDir"] = json!({});
    }
    for list in ["containers", "initContainers"] {
        items_mut(spec, list).iter_mut().for_each(|it| fill_container(it, is_pod));
    }
}

fn fill_container(container: &mut Value, is_in_pod: bool) {
    let image = text(&container["image"]).rsplit('/').next().unwrap_or_default();
    let is_latest = !image.is_empty() && !image.contains(':') || image.ends_with(":latest");
    let mut defaults =
        json!({"imagePullPolicy": if is_latest { "Always" } else { "IfNotPresent" }});
    if is_in_pod {
        set(&mut defaults, "resources.requests", at(container, "resources.limits").clone());
    }
    fill_in(container, &defaults);
}

/// Those of a Pod's spec, init containers included.
pub fn containers(spec: &Value) -> impl Iterator<Item = &Value> + Clone {
    items(&spec["containers"]).iter().chain(items(&spec["initContainers"]))
}
