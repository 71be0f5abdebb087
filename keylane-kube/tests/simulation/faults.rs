//! What can go wrong between a replica and the server.

use std::time::Duration;

use fastrand::Rng;
use keylane_kube::testing::{Fault, Link, Request, Verb};

use crate::referee::Referee;
use crate::scenario::{Scenario, up_to};

/// The longest that a reconciler's write is late: the 5 s that the docs allow, less the round trip and
/// what a fast clock takes off.
pub const LATE_COMMIT: Duration = Duration::from_secs(4);

pub const LATE_WRITES: &str = "late writes";

/// What the default seeds have to cover.
pub const NAMES: [&str; 20] = [
    "kill",
    "pause",
    "rolling restart",
    "outage",
    "compaction",
    "partition",
    "lagging watches",
    LATE_WRITES,
    "no lists",
    "no watches",
    "no Leases",
    "403",
    "429",
    "5xx",
    "reset",
    "hung request",
    "lost reply",
    "hung reply",
    "delay",
    "repeat",
];

/// Starts one kind of trouble on a link, until [`heal`].
pub fn trouble(link: &Link, scenario: Scenario, referee: &Referee, rng: &mut Rng) -> &'static str {
    let lease = scenario.lease;
    let watched = if scenario.has_tenants {
        ["jobs", "configmaps", "secrets"][rng.usize(..3)]
    } else {
        "jobs"
    };
    let refusal = [Fault::Refuse(403), Fault::Refuse(429), Fault::Hang][rng.usize(..3)];
    let deny = |verb: Option<Verb>, resource: &'static str| {
        link.intercept(move |request| {
            let is_denied =
                request.resource == resource && verb.is_none_or(|it| it == request.verb);
            is_denied.then_some(refusal).or(stale(request, lease))
        });
    };
    match rng.u8(..11) {
        0 | 1 => {
            link.set_cut(true);
            "partition"
        }
        2 => {
            link.set_watch_lag(up_to(2 * lease, rng));
            "lagging watches"
        }
        3 => {
            deny(Some(Verb::List), watched);
            "no lists"
        }
        4 => {
            deny(Some(Verb::Watch), watched);
            link.break_watches();
            "no watches"
        }
        5 => {
            deny(None, "leases");
            "no Leases"
        }
        6 | 7 => {
            let mut rng = rng.fork();
            link.intercept(move |request| {
                let longest = match &*request.resource {
                    "leases" => return None,
                    _ if !request.is_write() => return stale(request, lease),
                    // An untracked client cannot know that a job's reconcile has given up by itself.
                    "jobs" => LATE_COMMIT.min(lease / 4),
                    _ => LATE_COMMIT,
                };
                Some(Fault::Delay(up_to(longest, &mut rng)))
            });
            LATE_WRITES
        }
        _ => {
            let (mut rng, referee) = (rng.fork(), referee.clone());
            let percent = rng.u8(10..60);
            link.intercept(move |request| {
                if rng.u8(..100) >= percent {
                    return stale(request, lease);
                }
                let (name, fault) = request_fault(request, lease, &mut rng);
                referee.record(
                    name,
                    format_args!("{fault:?} {:?} {}", request.verb, request.resource),
                );
                Some(fault)
            });
            "flaky link"
        }
    }
}

/// `lag` is that of its watches at their best.
pub fn heal(link: &Link, lease: Duration, lag: Duration) {
    link.set_cut(false);
    link.set_watch_lag(lag);
    link.intercept(move |request| stale(request, lease));
}

/// The server's cache always lags, for whoever accepts that.
fn stale(request: &Request, lease: Duration) -> Option<Fault> {
    (request.param("resourceVersion") == Some("0")).then_some(Fault::Stale(2 * lease))
}

fn request_fault(request: &Request, lease: Duration, rng: &mut Rng) -> (&'static str, Fault) {
    let delay = up_to(2 * lease, rng) / rng.u32(1..10);
    // This link may cost its replica the Lease. A write then has a third of a lease duration to commit,
    // of which the difference between two clocks can take half.
    let is_reconcilers = request.is_write() && request.resource != "leases";
    let lateness = if is_reconcilers { delay.min(LATE_COMMIT).min(lease / 7) } else { delay };
    match rng.u8(..10) {
        0 => ("403", Fault::Refuse(403)),
        1 => ("429", Fault::Refuse(429)),
        2 => ("5xx", Fault::Refuse([500, 503, 504][rng.usize(..3)])),
        3 => ("reset", Fault::Reset),
        4 => ("hung request", Fault::Hang),
        5 => ("lost reply", Fault::LoseReply),
        6 => ("hung reply", Fault::HangReply),
        7 => ("repeat", Fault::Repeat),
        8 => ("delay", Fault::Delay(lateness)),
        _ => ("delay", Fault::DelayReply(delay)),
    }
}
