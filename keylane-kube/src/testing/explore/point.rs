//! Where a fault can strike, as a run without faults shows it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use crate::testing::{Request, Verb};

/// How long a watch is held back, or a process stays down.
pub const OUTAGE: Duration = Duration::from_secs(60);

/// The name of the scenario's own link.
pub const USER: &str = "the user";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum FaultKind {
    CrashBefore,
    CrashAfter,
    LoseReply,
    /// The server answers 500, and does nothing.
    Refuse,
    /// The watches of this resource show nothing for a while, and then catch up.
    HoldWatch(String),
    /// The same, but then they break, and have to list again.
    LoseEvents(String),
    /// Every process is down for a while.
    Down,
    /// At the last checkpoint, every process restarts. A list that allows it gets the state after
    /// this write.
    StaleRestart,
}

/// A fault at one occurrence of a write or of a crash point.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Point {
    pub site: Site,
    pub kind: FaultKind,
}

/// What happens, and which occurrence of it this is. Unlike a position among all writes, this
/// survives a change of their order.
pub type Site = (String, u32);

/// Counts the occurrences of each site.
#[derive(Default)]
pub struct Sites(HashMap<String, u32>);

impl Sites {
    pub fn visit(&mut self, what: String) -> Site {
        let count = self.0.entry(what.clone()).or_default();
        *count += 1;
        (what, *count)
    }

    /// A write by its object's name, and by its kind alone. `None` for a request that is no point.
    pub fn visit_write(&mut self, link: &str, request: &Request) -> Option<[Site; 2]> {
        if !request.is_write() || is_ignored(&request.resource) {
            return None;
        }
        let who = if link == USER { USER } else { "the operator" };
        let any = format!("{who}'s {}", describe(request, None));
        let named =
            request.name.as_deref().map(|it| format!("{who}'s {}", describe(request, Some(it))));
        let any = self.visit(any);
        Some([named.map_or_else(|| any.clone(), |named| self.visit(named)), any])
    }

    pub fn has(&self, (what, number): &Site) -> bool {
        self.0.get(what).is_some_and(|count| count >= number)
    }
}

/// Leases and Events record how a run went, and are no part of its result.
pub fn is_ignored(resource: &str) -> bool {
    matches!(resource, "leases" | "events")
}

/// Such as `patch of hosts/status lab/db`.
pub fn describe(request: &Request, name: Option<&str>) -> String {
    let verb = match request.verb {
        Verb::DeleteCollection => "delete".to_owned(),
        verb => format!("{verb:?}").to_lowercase(),
    };
    let subresource = request.subresource.as_ref().map(|it| format!("/{it}")).unwrap_or_default();
    let object = name.map(|name| format!(" {}", full_name(request.namespace.as_deref(), name)));
    format!("{verb} of {}{subresource}{}", request.resource, object.unwrap_or_default())
}

pub fn full_name(namespace: Option<&str>, name: &str) -> String {
    namespace
        .filter(|it| !it.is_empty())
        .map_or_else(|| name.to_owned(), |it| format!("{it}/{name}"))
}

/// What a run has done at which a fault could have struck.
#[derive(Default)]
pub struct Trace {
    pub sites: Sites,
    /// The writes that changed something, and that a running operator could have seen.
    pub writes: Vec<Change>,
    pub crash_points: Vec<Site>,
    /// The resources that the operator watches.
    pub watched: BTreeSet<String>,
    /// It has made a list that any replica of the server may answer from its cache.
    pub accepts_stale_lists: bool,
}

pub struct Change {
    pub sites: [Site; 2],
    pub is_users: bool,
    /// With those that the garbage collector has changed for it.
    pub resources: BTreeSet<String>,
}

impl Trace {
    /// Every point, in the order of its first occurrence. `other` is a second run without faults: a
    /// name that it lacks is random, and would not come again.
    pub fn points(&self, other: &Self) -> Vec<Point> {
        let mut points = Vec::new();
        for Change { sites: [named, any], is_users, resources } in &self.writes {
            let mut kinds = match is_users {
                true => vec![FaultKind::Down],
                false => {
                    vec![
                        FaultKind::CrashBefore,
                        FaultKind::CrashAfter,
                        FaultKind::LoseReply,
                        FaultKind::Refuse,
                    ]
                }
            };
            for resource in resources.intersection(&self.watched) {
                kinds.extend(
                    [FaultKind::HoldWatch, FaultKind::LoseEvents].map(|it| it(resource.clone())),
                );
            }
            kinds.extend(self.accepts_stale_lists.then_some(FaultKind::StaleRestart));
            let site = if other.sites.has(named) { named } else { any };
            points.extend(kinds.into_iter().map(|kind| Point { site: site.clone(), kind }));
        }
        let crash = |site: &Site| Point { site: site.clone(), kind: FaultKind::CrashBefore };
        points.extend(self.crash_points.iter().map(crash));
        points
    }
}

impl Point {
    /// The same in each run of the test.
    pub fn id(&self) -> String {
        let mut hasher = DefaultHasher::new();
        self.hash(&mut hasher);
        format!("{:08x}", hasher.finish() >> 32)
    }
}

impl FaultKind {
    pub fn held_resource(&self) -> Option<&str> {
        match self {
            Self::HoldWatch(resource) | Self::LoseEvents(resource) => Some(resource),
            _ => None,
        }
    }

    fn plural(&self) -> &'static str {
        match self {
            Self::CrashBefore | Self::CrashAfter => "crashes",
            Self::LoseReply => "lost replies",
            Self::Refuse => "refusals",
            Self::HoldWatch(_) => "held watches",
            Self::LoseEvents(_) => "broken watches",
            Self::Down => "downtimes",
            Self::StaleRestart => "stale restarts",
        }
    }
}

/// How many there are of each kind.
pub fn count_by_kind<'a>(points: impl Iterator<Item = &'a Point>) -> BTreeMap<&'static str, usize> {
    let mut counts = BTreeMap::new();
    points.for_each(|point| *counts.entry(point.kind.plural()).or_default() += 1);
    counts
}

impl fmt::Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let site = match &self.site {
            (what, 1) => what.clone(),
            (what, number) => format!("{what} (number {number})"),
        };
        match &self.kind {
            FaultKind::CrashBefore => write!(f, "a crash just before {site}"),
            FaultKind::CrashAfter => write!(f, "a crash just after {site}"),
            FaultKind::LoseReply => write!(f, "a lost reply to {site}, which took effect"),
            FaultKind::Refuse => write!(f, "the server answers 500 to {site}"),
            FaultKind::HoldWatch(it) => {
                write!(f, "the watch of {it} is held back for {OUTAGE:?}, from {site}")
            }
            FaultKind::LoseEvents(it) => {
                write!(
                    f,
                    "the watch of {it} loses {OUTAGE:?} of events from {site}, and lists again"
                )
            }
            FaultKind::Down => {
                write!(f, "the operator is down for {OUTAGE:?}, from just before {site}")
            }
            FaultKind::StaleRestart => {
                write!(
                    f,
                    "a restart at the last `settle`, on a stale list that shows the state after {site}"
                )
            }
        }
    }
}
