//! Draws one request. Most are sound, and some have one mistake.

use fastrand::Rng;
use serde_json::{Value, json};

use crate::samples::Sample;
use crate::side::{Call, MERGE, Side};

const METADATA: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";
const METADATA_LIST: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";

pub struct Generator<'a> {
    pub sample: &'a Sample,
    pub side: &'a Side,
    pub rng: Rng,
}

impl Generator<'_> {
    pub fn call(mut self) -> Call {
        let name = self.side.name(self.pick(&["a", "a", "a", "b"]));
        let mut call = match self.rng.u8(..24) {
            0..4 => self.create(&name),
            4..8 => self.update(&name),
            8..11 => self.merge_patch(&name),
            11..13 => self.json_patch(&name),
            13..18 => self.apply(&name),
            18..21 => self.delete(&name),
            21 => Call::new("GET", self.path_of(&name), Value::Null),
            _ => return self.list(&name),
        };
        if self.one_in(15) && call.method != "DELETE" {
            call.accept = METADATA;
        }
        call
    }

    fn one_in(&mut self, count: u8) -> bool {
        self.rng.u8(..count) == 0
    }

    fn pick<T: Clone>(&mut self, all: &[T]) -> T {
        all[self.rng.usize(..all.len())].clone()
    }

    fn pick_json(&mut self, all: Value) -> Value {
        self.pick(all.as_array().unwrap())
    }

    fn collection(&mut self) -> String {
        if self.one_in(30) {
            self.sample.global_path()
        } else {
            self.sample.path(&self.side.namespace)
        }
    }

    fn path_of(&mut self, name: &str) -> String {
        format!("{}/{name}{}", self.collection(), if self.one_in(5) { "/status" } else { "" })
    }

    fn write_options(&mut self) -> String {
        let manager = self.pick(&["fieldManager=one", "fieldManager=two", "fieldManager=one", ""]);
        let option = match self.rng.u8(..20) {
            0 | 1 => "&dryRun=All",
            2 => "&fieldValidation=Strict",
            _ => "",
        };
        format!("?{manager}{option}")
    }

    /// Mostly the last state that the server has shown.
    fn seen(&mut self, name: &str) -> Value {
        let (is_stale, choice) = (self.one_in(6), self.rng.usize(..));
        match self.side.seen.get(name) {
            Some(states) => {
                states[if is_stale { choice % states.len() } else { states.len() - 1 }].clone()
            }
            None => self.sample.object(&self.side.namespace, name),
        }
    }

    /// A merge patch.
    fn edit(&mut self, name: &str) -> Value {
        let owner = |uid: &str, controls: bool| json!({"apiVersion": "v1", "kind": "ConfigMap", "name": uid, "uid": uid, "controller": controls});
        let seen = self.seen(name)["metadata"].take();
        let metadata = match self.rng.u8(..20) {
            0..9 => return self.pick(&self.sample.edits),
            9..17 => json!([
                {"labels": {"tier": "web"}},
                {"labels": {"tier": "db", "example.com/zone": ""}},
                {"labels": {}},
                {"labels": null},
                {"annotations": {"note": "a"}},
                {"annotations": {"note": "b", "other": ""}},
                {"finalizers": ["example.com/a"]},
                {"finalizers": ["example.com/b"]},
                {"finalizers": ["example.com/b", "example.com/a"]},
                {"finalizers": []},
                {"finalizers": null},
                {"ownerReferences": [owner("x", true)]},
                {"ownerReferences": [owner("y", false), owner("x", false)]},
                {"resourceVersion": seen["resourceVersion"]},
                {"uid": seen["uid"]},
            ]),
            _ => json!([
                {"name": self.side.name("b")},
                {"name": self.side.name("Not_Valid")},
                {"name": self.side.name("with.dot")},
                {"namespace": "default"},
                {"uid": "another"},
                {"resourceVersion": null},
                {"generation": 7},
                {"labels": {"not valid": "a"}},
                {"labels": {"tier": "not valid"}},
                {"finalizers": ["plain"]},
                {"finalizers": ["orphan"]},
                {"ownerReferences": [owner("x", true), owner("y", true)]},
                {"deletionTimestamp": "2020-01-01T00:00:00Z"},
                {"managedFields": [{}]},
                {"unknown": 1},
            ]),
        };
        json!({"metadata": self.pick_json(metadata)})
    }

    fn edited(&mut self, mut object: Value, name: &str) -> Value {
        for _ in 0..self.rng.u8(..3) {
            json_patch::merge(&mut object, &self.edit(name));
        }
        if self.one_in(40) {
            json_patch::merge(
                &mut object,
                &self.pick_json(json!([{"kind": null}, {"apiVersion": null}])),
            );
        }
        object
    }

    fn create(&mut self, name: &str) -> Call {
        let mut object = self.edited(self.sample.object(&self.side.namespace, name), name);
        let mut path = self.collection() + &self.write_options();
        if self.one_in(15) {
            json_patch::merge(
                &mut object,
                &json!({"metadata": {"name": null, "generateName": format!("{name}-")}}),
            );
            path += "&dryRun=All";
        }
        Call::new("POST", path, object)
    }

    fn update(&mut self, name: &str) -> Call {
        let object = if self.one_in(4) {
            self.sample.object(&self.side.namespace, name)
        } else {
            self.seen(name)
        };
        Call::new("PUT", self.path_of(name) + &self.write_options(), self.edited(object, name))
    }

    fn merge_patch(&mut self, name: &str) -> Call {
        let content_type =
            if self.one_in(6) { "application/strategic-merge-patch+json" } else { MERGE };
        Call::patch(content_type, self.path_of(name) + &self.write_options(), self.edit(name))
    }

    fn json_patch(&mut self, name: &str) -> Call {
        let (finalizers, seen) = ("/metadata/finalizers", self.seen(name));
        let operations = json!([
            {"op": "test", "path": finalizers, "value": null},
            {"op": "test", "path": "/metadata/finalizers/0", "value": "example.com/a"},
            {"op": "test", "path": "/metadata/uid", "value": seen["metadata"]["uid"]},
            {"op": "add", "path": finalizers, "value": ["example.com/a"]},
            {"op": "add", "path": "/metadata/finalizers/-", "value": "example.com/c"},
            {"op": "remove", "path": "/metadata/finalizers/0"},
            {"op": "remove", "path": "/metadata/labels"},
            {"op": "replace", "path": "/metadata/labels", "value": {"tier": "web"}},
            {"op": "add", "path": "/metadata/annotations/note", "value": "c"},
        ]);
        let patch = (0..self.rng.u8(1..3)).map(|_| self.pick_json(operations.clone())).collect();
        Call::patch(
            "application/json-patch+json",
            self.path_of(name) + &self.write_options(),
            patch,
        )
    }

    fn apply(&mut self, name: &str) -> Call {
        let Sample { api_version, kind, .. } = self.sample;
        let object = match self.rng.u8(..12) {
            0 => self.seen(name),
            1..5 => json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}}),
            _ => self.sample.object(&self.side.namespace, name),
        };
        let path = self.path_of(name) + &self.write_options() + self.pick(&["", "&force=true"]);
        Call::patch("application/apply-patch+yaml", path, self.edited(object, name))
    }

    fn delete(&mut self, name: &str) -> Call {
        let seen = self.seen(name)["metadata"].take();
        let options = self.pick_json(json!([
            null, {}, {},
            {"propagationPolicy": "Background"},
            {"propagationPolicy": "Foreground"},
            {"propagationPolicy": "Orphan"},
            {"gracePeriodSeconds": 0},
            {"gracePeriodSeconds": 5},
            {"dryRun": ["All"]},
            {"preconditions": {"uid": seen["uid"]}},
            {"preconditions": {"resourceVersion": seen["resourceVersion"]}},
        ]));
        // For a Namespace, the real server puts the finalizers in a random order when it adds one.
        let is_random = self.sample.kind == "Namespace" && !options["propagationPolicy"].is_null();
        let options = if is_random { Value::Null } else { options };
        let rest = match self.one_in(8) {
            true => format!("?fieldSelector=metadata.name%3D{name}"),
            false => format!("/{name}"),
        };
        Call::new("DELETE", self.collection() + &rest, options)
    }

    fn list(&mut self, name: &str) -> Call {
        let mut query = form_urlencoded::Serializer::new(String::new());
        let seen = self.seen(name)["metadata"].take();
        // The objects of other seeds would fill the pages of a kind that has no namespaces.
        match self.rng.u8(..if self.sample.namespaced { 9 } else { 6 }) {
            0 => &mut query,
            1 => query.append_pair(
                "labelSelector",
                self.pick(&["tier=web", "tier notin (db)", "!tier", "a=-"]),
            ),
            2 => query.append_pair(
                "fieldSelector",
                self.pick(&["spec.unknown=a", "metadata.namespace!=a", "a"]),
            ),
            3 | 4 if !self.sample.selectors.is_empty() => {
                query.append_pair("fieldSelector", &self.pick(&self.sample.selectors))
            }
            3 | 4 => query.append_pair("fieldSelector", &format!("metadata.name={name}")),
            5 => query
                .append_pair("resourceVersionMatch", "Exact")
                .append_pair("resourceVersion", seen["resourceVersion"].as_str().unwrap_or("0")),
            6 => query.append_pair("limit", "1"),
            _ => query.append_pair("limit", "1").append_pair("continue", &self.side.continue_token),
        };
        let path = format!("{}?{}", self.sample.path(&self.side.namespace), query.finish());
        let call = Call::new("GET", path, Value::Null);
        if self.one_in(5) { Call { accept: METADATA_LIST, ..call } } else { call }
    }
}
