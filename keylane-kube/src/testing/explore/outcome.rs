//! How one trial went, and how that differs from another.

use std::time::Duration;

use tokio::time::Instant;

use super::point::{Change, Site, Sites, Trace, USER, describe, full_name, is_ignored};
use super::report::LONGEST_LIST;
use super::snapshot::Snapshot;
use super::trial::Settings;
use crate::testing::storage::{Storage, Write};
use crate::testing::verbs::is_terminating;
use crate::testing::{Answered, ApiServer, Verb};

#[derive(Default)]
pub struct Outcome {
    /// Why it did not reach its end.
    pub error: Option<String>,
    /// The state each time that it had settled.
    pub checkpoints: Vec<Snapshot>,
    /// The longest time that the scenario went without a `settle`.
    pub longest_stretch: Duration,
    pub trace: Trace,
    pub settings: Settings,
    /// The server's revision when the fault struck, if it did.
    pub injected_at: Option<u64>,
    /// How a process ended by itself.
    pub exit: Option<String>,
    /// With the time at which it began.
    pub server: Option<(ApiServer, Instant)>,
}

/// The first moment at which a trial has gone wrong.
pub struct Difference {
    pub when: String,
    pub lines: Vec<String>,
    revision: u64,
}

impl Outcome {
    /// What is wrong with it, given a run without faults.
    pub fn difference(&self, clean: &Self) -> Option<Difference> {
        // A scenario may settle as often as it takes, and then only the ends can be paired.
        let is_paired = self.error.is_some() || self.checkpoints.len() == clean.checkpoints.len();
        let mut pairs =
            Vec::from_iter(self.checkpoints.iter().zip(&clean.checkpoints).filter(|_| is_paired));
        pairs.extend(self.checkpoints.last().zip(clean.checkpoints.last()).filter(|_| !is_paired));
        let difference = pairs.iter().enumerate().find_map(|(index, (own, expected))| {
            let lines = Some(own.differences(expected)).filter(|it| !it.is_empty())?;
            let when = match is_paired && index + 1 < clean.checkpoints.len() {
                true => format!("After `settle` number {}", index + 1),
                false => "At the end".to_owned(),
            };
            Some(Difference { when, lines, revision: own.revision })
        });
        difference.or_else(|| {
            Some(Difference {
                when: "Then".into(),
                lines: vec![self.error.clone()?],
                revision: u64::MAX,
            })
        })
    }

    /// A line for each write from the fault up to `difference`. Of many, only those to the objects
    /// that differ.
    pub fn writes_leading_to(&self, difference: &Difference) -> Vec<String> {
        let Some(((server, epoch), revision)) = self.server.as_ref().zip(self.injected_at) else {
            return Vec::new();
        };
        let writes = writes_after(&server.0.state.lock().storage, revision);
        let line = |(resource, write): &(String, Write)| {
            let verb = match write {
                Write { deleted: true, before: Some(it), .. } if is_terminating(&it.value) => {
                    "lets go of"
                }
                Write { deleted: true, .. } => "deletes",
                Write { before: Some(it), after, .. }
                    if is_terminating(&after.value) && !is_terminating(&it.value) =>
                {
                    "asks to delete"
                }
                Write { before: None, .. } => "creates",
                _ => "changes",
            };
            let who = if &*write.link == "server" { "the server" } else { &write.link };
            let object = full_name(Some(&write.key.0), &write.key.1);
            format!(
                "{:>8.3} s  {who} {verb} {resource} {object}",
                (write.at - *epoch).as_secs_f64()
            )
        };
        let writes = writes.iter().take_while(|it| it.1.after.revision <= difference.revision);
        let writes = Vec::from_iter(writes.filter(|it| !is_ignored(&it.0)));
        let differs = |(resource, write): &&(String, Write)| {
            let name =
                write.after.value["metadata"]["generateName"].as_str().unwrap_or(&write.key.1);
            let object = format!("{resource} {}", full_name(Some(&write.key.0), name));
            let mut tails = difference.lines.iter().filter_map(|it| it.strip_prefix(&object));
            tails.any(|tail| tail.starts_with([':', '*']))
        };
        let is_long = writes.len() > LONGEST_LIST && writes.iter().any(differs);
        writes.into_iter().filter(|it| !is_long || differs(it)).map(line).collect()
    }

    /// A line for each request, or for each that the server could not serve.
    pub fn requests(&self, is_wanted: impl Fn(&Answered) -> bool) -> Vec<String> {
        let Some((server, epoch)) = &self.server else { return Vec::new() };
        let line = |Answered { request, link, code, at, .. }: Answered| {
            let what = describe(&request, request.name.as_deref());
            format!("{:>8.3} s  {link}: {what}: {code}", (at - *epoch).as_secs_f64())
        };
        server.requests().into_iter().filter(is_wanted).map(line).collect()
    }
}

/// With their resources, in the order of commit.
pub fn writes_after(storage: &Storage, revision: u64) -> Vec<(String, Write)> {
    let mut writes = Vec::new();
    for (kind, collection) in &storage.collections {
        writes.extend(
            collection.writes_after(revision).iter().map(|it| (kind.plural.clone(), it.clone())),
        );
    }
    writes.sort_by_key(|(_, write)| write.after.revision);
    writes
}

/// `started_at` is the server's revision when the first process was started.
pub fn trace_of(
    server: &ApiServer,
    started_at: Option<u64>,
    sites: Sites,
    crash_points: Vec<Site>,
) -> Trace {
    let mut trace = Trace { sites, crash_points, ..Trace::default() };
    let (mut sites, writes) = (Sites::default(), writes_after(&server.0.state.lock().storage, 0));
    for Answered { request, link, revisions, .. } in server.requests() {
        let is_users = &*link == USER;
        if !is_users && !request.is_write() && !is_ignored(&request.resource) {
            let is_list = request.verb == Verb::List || request.flag("sendInitialEvents");
            trace.accepts_stale_lists |= is_list && request.param("resourceVersion") == Some("0");
            trace.watched.extend((request.verb == Verb::Watch).then(|| request.resource.clone()));
        }
        let Some(sites) = sites.visit_write(&link, &request) else { continue };
        if !revisions.is_empty() && started_at.is_some_and(|it| it <= revisions.start) {
            let position = |revision| writes.partition_point(|it| it.1.after.revision <= revision);
            let caused = &writes[position(revisions.start)..position(revisions.end)];
            let resources = caused.iter().map(|(resource, _)| resource.clone()).collect();
            trace.writes.push(Change { sites, is_users, resources });
        }
    }
    trace
}
