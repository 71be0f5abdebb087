//! The runs that a controller made, in order.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::io;
use std::sync::{Arc, Once};

use keylane_kube::{Action, ControllerBuilder, Error, Handle};
use kube::ResourceExt;
use kube::runtime::reflector::Store;
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use crate::support::Host;

#[derive(Clone, Default)]
pub struct Log(Arc<Mutex<Vec<String>>>);

impl Log {
    /// The lines with `text` that any test of this process logs from now on, as with `RUST_LOG=warn`.
    pub fn of_warnings(text: &str) -> Self {
        static INSTALLED: Once = Once::new();
        INSTALLED.call_once(|| {
            let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN);
            subscriber.with_ansi(false).with_writer(|| Warnings).init();
        });
        let log = Self::default();
        WANTED_WARNINGS.lock().push((text.into(), log.clone()));
        log
    }

    pub fn push(&self, entry: impl Into<String>) {
        self.0.lock().push(entry.into());
    }

    pub fn entries(&self) -> Vec<String> {
        self.0.lock().clone()
    }

    pub fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock())
    }

    pub fn len(&self) -> usize {
        self.0.lock().len()
    }

    pub fn count(&self, entry: &str) -> usize {
        self.0.lock().iter().filter(|logged| *logged == entry).count()
    }

    /// A hook for `on_delete` that logs `deleted <name>`.
    pub fn deletes(&self) -> impl Fn(Arc<Host>) -> Ready<Result<(), Infallible>> + use<> {
        let log = self.clone();
        move |host| {
            log.push(format!("deleted {}", host.name_any()));
            ready(Ok(()))
        }
    }

    /// Starts a controller, and logs each of its reconciles by the host's name.
    pub fn run<Fut>(
        &self,
        builder: ControllerBuilder<Host>,
        reconcile: impl Fn(Arc<Host>) -> Fut + Send + Sync + 'static,
    ) -> Running
    where
        Fut: Future<Output = Outcome> + Send + 'static,
    {
        let controller = builder.build().unwrap();
        let (handle, store) = (controller.handle(), controller.store());
        let logged = move |host: Arc<Host>, log: Arc<Log>| {
            log.push(host.name_any());
            reconcile(host)
        };
        let task = tokio::spawn(controller.run(logged, Arc::new(self.clone())));
        Running { handle, store, task }
    }
}

static WANTED_WARNINGS: Mutex<Vec<(String, Log)>> = Mutex::new(Vec::new());

struct Warnings;

impl io::Write for Warnings {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(line);
        for (_, log) in WANTED_WARNINGS.lock().iter().filter(|(wanted, _)| text.contains(wanted)) {
            log.push(&*text);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// What the reconcilers of these tests return.
pub type Outcome = anyhow::Result<Action>;

/// A reconciler with nothing to do.
pub async fn succeed(_: Arc<Host>) -> Outcome {
    Ok(Action::done())
}

/// A controller on a task of its own. Dropping this stops it.
pub struct Running {
    pub handle: Handle,
    pub store: Store<Host>,
    pub task: JoinHandle<Result<(), Error>>,
}

impl Running {
    /// Whether no run is under way or due. Timers and tickets may remain.
    pub fn is_quiet(&self) -> bool {
        let stats = self.handle.stats();
        stats.ready + stats.running == 0
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.task.abort();
    }
}
