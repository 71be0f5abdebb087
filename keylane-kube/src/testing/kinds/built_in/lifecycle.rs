//! What Kubernetes adds to a new object of a built-in kind, and keeps through its updates. That
//! includes the work of the admission plugins that are on by default, but for `ServiceAccount`.

use serde_json::{Value, json};

use super::defaults::{TEMPLATE_GENERATION, containers, fill_in};
use crate::testing::json::{at, copy, items, items_mut, push, set, text};
use crate::testing::refusal::Refusal;

const NOT_READY: &str = "node.kubernetes.io/not-ready";

/// `serial` is a number that no other object has.
pub fn on_create(kind: &str, object: &mut Value, serial: u64) -> Result<(), Refusal> {
    match kind {
        "CustomResourceDefinition" => record_stored_version(object),
        "DaemonSet" if object["metadata"]["annotations"][TEMPLATE_GENERATION] == "0" => {
            object["metadata"]["annotations"][TEMPLATE_GENERATION] = "1".into();
        }
        "Job" if object["spec"]["manualSelector"] != true => {
            let (name, uid) = (at(object, "metadata.name"), at(object, "metadata.uid"));
            let labels = json!({
                "job-name": name, "batch.kubernetes.io/job-name": name,
                "controller-uid": uid, "batch.kubernetes.io/controller-uid": uid,
            });
            let selector = json!({"matchLabels": {"batch.kubernetes.io/controller-uid": uid}});
            let spec = json!({"selector": selector, "template": {"metadata": {"labels": labels}}});
            fill_in(&mut object["spec"], &spec);
        }
        "Namespace" => add_once(object, "spec.finalizers", "kubernetes".into()),
        "Node" => {
            add_once(object, "spec.taints", json!({"key": NOT_READY, "effect": "NoSchedule"}))
        }
        "PersistentVolume" => {
            add_once(object, "metadata.finalizers", "kubernetes.io/pv-protection".into());
            object["status"]["lastPhaseTransitionTime"] =
                object["metadata"]["creationTimestamp"].clone();
        }
        "PersistentVolumeClaim" => {
            add_once(object, "metadata.finalizers", "kubernetes.io/pvc-protection".into())
        }
        "Pod" => {
            for field in ["priorityClassName", "runtimeClassName", "schedulingGates"] {
                if !object["spec"][field].is_null() {
                    return Err(Refusal::unsupported(format!("a Pod with {field}")));
                }
            }
            admit_pod(&mut object["spec"]);
            object["status"] = json!({"phase": "Pending", "qosClass": qos_class(&object["spec"])});
        }
        "Service" => allocate(&mut object["spec"], serial),
        _ => {}
    }
    Ok(())
}

pub fn on_update(kind: &str, old: &Value, new: &mut Value, is_status: bool) -> Result<(), Refusal> {
    let differs = |new: &Value, path| at(old, path) != at(new, path);
    let inherit = |new: &mut Value, paths: &[&str]| {
        for path in paths {
            if at(new, path).is_null() {
                copy(old, new, &[path]);
            }
        }
    };
    match kind {
        "CustomResourceDefinition" if !is_status => record_stored_version(new),
        "DaemonSet" => {
            let before =
                text(&old["metadata"]["annotations"][TEMPLATE_GENERATION]).parse().unwrap_or(0_u32);
            let generation = u64::from(before) + u64::from(differs(new, "spec.template"));
            new["metadata"]["annotations"][TEMPLATE_GENERATION] = generation.to_string().into();
        }
        "Namespace" => copy(old, new, &["spec.finalizers"]),
        "PersistentVolume" => inherit(new, &["status.lastPhaseTransitionTime"]),
        "Pod" => {
            inherit(new, &["spec.priority", "spec.preemptionPolicy", "status.qosClass"]);
            admit_pod(&mut new["spec"]);
        }
        "Service" if differs(new, "spec.type") => {
            return Err(Refusal::unsupported("a change of a Service's type"));
        }
        "Service" => {
            inherit(
                new,
                &["spec.clusterIP", "spec.clusterIPs", "spec.ipFamilies", "spec.ipFamilyPolicy"],
            );
            for port in items_mut(&mut new["spec"], "ports")
                .iter_mut()
                .filter(|it| it["nodePort"].is_null())
            {
                let before =
                    items(&old["spec"]["ports"]).iter().find(|it| it["name"] == port["name"]);
                set(port, "nodePort", before.map_or(Value::Null, |it| it["nodePort"].clone()));
            }
            allocate(
                &mut new["spec"],
                text(&old["metadata"]["resourceVersion"]).parse().unwrap_or(0),
            );
        }
        _ => {}
    }
    Ok(())
}

fn record_stored_version(definition: &mut Value) {
    let stored = items(at(definition, "spec.versions")).iter().find(|it| it["storage"] == true);
    let name = stored.map(|version| version["name"].clone()).unwrap_or_default();
    add_once(definition, "status.storedVersions", name);
}

fn add_once(object: &mut Value, path: &str, item: Value) {
    if !items(at(object, path)).contains(&item) {
        push(object, path, item);
    }
}

fn admit_pod(spec: &mut Value) {
    fill_in(spec, &json!({"priority": 0, "preemptionPolicy": "PreemptLowerPriority"}));
    for key in [NOT_READY, "node.kubernetes.io/unreachable"] {
        let covers = |it: &Value| {
            [key, ""].contains(&text(&it["key"]))
                && ["NoExecute", ""].contains(&text(&it["effect"]))
        };
        if !items(&spec["tolerations"]).iter().any(covers) {
            let toleration = json!({
                "key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300,
            });
            push(spec, "tolerations", toleration);
        }
    }
}

fn qos_class(spec: &Value) -> &'static str {
    let mut amounts = containers(spec).flat_map(|container| {
        let resources = &container["resources"];
        ["cpu", "memory"].map(|name| (&resources["requests"][name], &resources["limits"][name]))
    });
    if amounts.clone().all(|(request, limit)| request.is_null() && limit.is_null()) {
        "BestEffort"
    } else if amounts.all(|(request, limit)| !limit.is_null() && request == limit) {
        "Guaranteed"
    } else {
        "Burstable"
    }
}

/// Gives a Service the address and the node ports that it lacks, in a cluster with IPv4 alone.
fn allocate(spec: &mut Value, serial: u64) {
    if spec["type"] == "ExternalName" {
        return;
    }
    let address = format!("10.{}.{}.{}", 96 + (serial >> 16) % 16, serial >> 8 & 255, serial & 255);
    fill_in(spec, &json!({"clusterIP": address}));
    if spec["clusterIP"] == "None" && spec["selector"].is_null() {
        fill_in(
            spec,
            &json!({"ipFamilies": ["IPv4", "IPv6"], "ipFamilyPolicy": "RequireDualStack"}),
        );
    }
    let addresses = json!([spec["clusterIP"]]);
    fill_in(
        spec,
        &json!({"clusterIPs": addresses, "ipFamilies": ["IPv4"], "ipFamilyPolicy": "SingleStack"}),
    );
    if spec["type"] == "NodePort" || spec["allocateLoadBalancerNodePorts"] == true {
        for (port, index) in items_mut(spec, "ports").iter_mut().zip(0..) {
            fill_in(port, &json!({"nodePort": 30000 + (8 * serial + index) % 2768}));
        }
    }
}
