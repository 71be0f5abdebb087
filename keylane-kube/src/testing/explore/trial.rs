//! One run as its scenario sees it, and the moment at which its fault strikes.

use std::fmt;
use std::future::pending;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use kube::Client;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::point::{FaultKind, Point, Site, Sites, USER};
use super::scheduler::Scheduler;
use super::snapshot::{FIRST_REVISION, Mask};
use crate::testing::{ApiServer, Fault, Link, Request};

/// One run of a scenario, with at most one fault. Clones are handles to the same run.
///
/// See [`explore`](super::explore()).
#[derive(Clone)]
pub struct Trial(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub server: ApiServer,
    user: Link,
    pub script: Mutex<Script>,
    pub scheduler: Arc<Scheduler>,
}

/// Starts one process of an operator.
pub(super) type Program = Arc<dyn Fn(Client) -> LocalBoxFuture<'static, ()> + Send + Sync>;

#[derive(Clone)]
pub(super) struct Settings {
    pub quiet_time: Duration,
    pub masks: Vec<Mask>,
    pub budget: usize,
    pub seed: u64,
}

impl Default for Settings {
    fn default() -> Self {
        Self { quiet_time: Duration::from_secs(660), masks: Vec::new(), budget: 1000, seed: 0 }
    }
}

/// What the scenario and the operator have asked for, until the driver acts on it.
#[derive(Default)]
pub(super) struct Script {
    pub settings: Settings,
    pub programs: Vec<Program>,
    /// The server's revision when the first was started.
    pub started_at: Option<u64>,
    pub settlers: Vec<oneshot::Sender<()>>,
    /// The process that is running.
    pub running: Option<usize>,
    pub sites: Sites,
    pub crash_points: Vec<Site>,
    /// `None` once it has struck.
    pub point: Option<Point>,
    pub injected: Option<Injected>,
    /// The link of each process that is up.
    pub links: Vec<Option<Link>>,
    /// These are to be dropped, and reach the server no more.
    pub killed: Vec<usize>,
}

pub(super) struct Injected {
    pub kind: FaultKind,
    /// The server's, just before.
    pub revision: u64,
    /// The driver's time at the end of the round in which it struck. `None` until then.
    pub began: Option<Duration>,
}

impl Trial {
    /// On the runtime that the server and the scenario share.
    pub(super) fn new(point: Option<Point>, scheduler: Arc<Scheduler>) -> Self {
        let server = ApiServer::new();
        server.0.state.lock().storage.revision = FIRST_REVISION;
        server.set_garbage_collection(true);
        let (user, script) = (server.link(USER), Mutex::new(Script { point, ..Script::default() }));
        let trial = Self(Arc::new(Shared { server, user, script, scheduler }));
        trial.intercept(&trial.0.user, None);
        trial
    }

    /// Starts a process that runs `operator`, and starts it anew after each crash. Call it again
    /// for a second replica, or for another operator.
    ///
    /// Make all that a crash should lose inside `operator`, and all that it should not, such as a
    /// mock backend, outside. The process ends when the future does. After a fault it is then
    /// restarted, as a Pod is, and without one that is a failure.
    pub fn start<Fut: Future + 'static>(
        &self,
        operator: impl Fn(Client) -> Fut + Send + Sync + 'static,
    ) {
        let (revision, mut script) = (self.0.server.revision(), self.0.script.lock());
        script.started_at.get_or_insert(revision);
        script.programs.push(Arc::new(move |client| operator(client).map(drop).boxed_local()));
    }

    /// A client for the scenario itself. It meets no faults.
    pub fn client(&self) -> Client {
        self.0.user.client()
    }

    /// The server, such as for its history. Its garbage collection is on.
    pub fn server(&self) -> &ApiServer {
        &self.0.server
    }

    /// Waits until the fault is over and nothing has changed for the [quiet
    /// time](Self::set_quiet_time). The state is then compared with that of the run without faults.
    ///
    /// An operator that goes on to requeue, to read, or to write what does not count has settled.
    pub async fn settle(&self) {
        let (settler, settled) = oneshot::channel();
        self.0.script.lock().settlers.push(settler);
        _ = settled.await;
    }

    /// Marks a point at which the calling process can crash. Put it in a mock backend, before and
    /// after each effect. Outside a process it does nothing.
    #[track_caller]
    pub fn crash_point(&self) -> impl Future<Output = ()> + Send + use<> {
        let (trial, at) = (self.clone(), Location::caller());
        async move {
            if trial.visit_crash_point(at) {
                pending().await
            }
        }
    }

    /// Leaves a field of `resource` out of the comparison, such as
    /// `mask("secrets", "/data/password")`. In the JSON `pointer`, `*` stands for any key or index.
    /// An empty one leaves out the whole resource.
    ///
    /// # Panics
    ///
    /// If `pointer` is not empty and does not begin with a slash.
    #[track_caller]
    pub fn mask(&self, resource: &str, pointer: &str) {
        assert!(
            pointer.is_empty() || pointer.starts_with('/'),
            "{pointer:?} must begin with a slash"
        );
        self.0.script.lock().settings.masks.push((resource.into(), pointer.into()));
    }

    /// How long nothing has to change for the operator to have settled: 11 minutes unless set. It
    /// has to be longer than any step or retry of the operator.
    ///
    /// # Panics
    ///
    /// If `time` is zero, or over a year.
    #[track_caller]
    pub fn set_quiet_time(&self, time: Duration) {
        let is_valid = !time.is_zero() && time <= Duration::from_secs(366 * 24 * 3600);
        assert!(is_valid, "invalid quiet time {time:?}: it must be over zero, and at most a year");
        self.0.script.lock().settings.quiet_time = time;
    }

    /// If there are more points than `trials`, that many are drawn from `seed`: 1000 and 0 unless
    /// set.
    ///
    /// # Panics
    ///
    /// If `trials` is zero.
    #[track_caller]
    pub fn set_budget(&self, trials: usize, seed: u64) {
        assert!(trials > 0, "invalid budget 0: it must be at least 1");
        let settings = &mut self.0.script.lock().settings;
        (settings.budget, settings.seed) = (trials, seed);
    }

    /// Lets the fault strike at the requests of `link`, which is that of a process or else the
    /// user's.
    pub(super) fn intercept(&self, link: &Link, process: Option<usize>) {
        let shared = Arc::downgrade(&self.0);
        link.intercept(move |request| Self(shared.upgrade()?).on_request(process, request));
    }

    fn on_request(&self, process: Option<usize>, request: &Request) -> Option<Fault> {
        let script = &mut *self.0.script.lock();
        if process.is_some_and(|process| script.killed.contains(&process)) {
            return Some(Fault::Hang);
        }
        let sites = script.sites.visit_write(process.map_or(USER, |_| ""), request)?;
        let point = script.point.take_if(|point| sites.contains(&point.site))?;
        self.inject(script, point.kind, process)
    }

    /// Returns whether the calling process is dead.
    fn visit_crash_point(&self, at: &Location<'_>) -> bool {
        let script = &mut *self.0.script.lock();
        let Some(process) = script.running else { return false };
        let site = script.sites.visit(format!("the crash point at {}:{}", at.file(), at.line()));
        if let Some(point) = script.point.take_if(|point| point.site == site) {
            self.inject(script, point.kind, Some(process));
        }
        script.crash_points.push(site);
        script.killed.contains(&process)
    }

    fn inject(
        &self,
        script: &mut Script,
        kind: FaultKind,
        process: Option<usize>,
    ) -> Option<Fault> {
        script.injected =
            Some(Injected { kind: kind.clone(), revision: self.0.server.revision(), began: None });
        match kind {
            FaultKind::CrashBefore | FaultKind::CrashAfter => {
                script.killed.extend(process);
                self.0.scheduler.interrupt();
                return Some(if kind == FaultKind::CrashAfter {
                    Fault::HangReply
                } else {
                    Fault::Hang
                });
            }
            FaultKind::LoseReply => return Some(Fault::LoseReply),
            FaultKind::Refuse => return Some(Fault::Refuse(500)),
            FaultKind::HoldWatch(resource) | FaultKind::LoseEvents(resource) => {
                script.links.iter().flatten().for_each(|it| it.hold_watches(Some(&resource)));
            }
            FaultKind::Down => script.killed.extend(0..script.links.len()),
            FaultKind::StaleRestart => {}
        }
        None
    }
}

impl fmt::Debug for Trial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trial").field("server", &self.0.server).finish_non_exhaustive()
    }
}
