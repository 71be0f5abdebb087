//! A controller whose reconciles the test plays by hand.

use std::convert::Infallible;
use std::sync::Arc;

use keylane_kube::replicas::Fence;
use keylane_kube::{Action, Controller, ControllerBuilder, Error, Handle, Source};
use kube::api::{Patch, PatchParams};
use kube::runtime::reflector::Store;
use kube::runtime::watcher;
use serde_json::json;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;

use crate::in_time;
use crate::server::Namespace;
use crate::support::{Host, Phase, eventually};

/// A reconcile under way. It ends when this is dropped.
pub struct Run {
    pub host: Arc<Host>,
    pub fence: Option<Fence>,
    end: oneshot::Sender<Infallible>,
}

impl Run {
    pub fn token(&self) -> u64 {
        self.fence.as_ref().expect("the reconcile has a fence").token()
    }

    pub fn was_cancelled(&self) -> bool {
        self.end.is_closed()
    }
}

pub struct Probe {
    pub handle: Handle,
    pub store: Store<Host>,
    pub runs: mpsc::UnboundedReceiver<Run>,
    pub stopped: JoinHandle<Result<(), Error>>,
}

pub fn builder(namespace: &Namespace) -> ControllerBuilder<Host> {
    builder_for(source(namespace))
}

pub fn source(namespace: &Namespace) -> Source<Host> {
    Source::new(namespace.hosts(), watcher::Config::default())
}

pub fn builder_for(source: Source<Host>) -> ControllerBuilder<Host> {
    Controller::for_source(source).queue(|queue| queue.concurrency(usize::MAX))
}

impl Probe {
    pub fn start(builder: ControllerBuilder<Host>) -> Self {
        let controller = builder.build().unwrap();
        let (started, runs) = mpsc::unbounded_channel();
        let reconcile = async |host, started: Arc<mpsc::UnboundedSender<Run>>| {
            let (end, ended) = oneshot::channel();
            _ = started.send(Run { host, fence: Fence::current(), end });
            _ = ended.await;
            Ok::<_, Infallible>(Action::done())
        };
        let (handle, store) = (controller.handle(), controller.store());
        let stopped = tokio::spawn(controller.run(reconcile, Arc::new(started)));
        Self { handle, store, runs, stopped }
    }

    /// Every reconcile ends at once.
    pub fn start_idle(builder: ControllerBuilder<Host>) -> Self {
        let mut probe = Self::start(builder);
        probe.runs.close();
        probe
    }

    pub async fn next_run(&mut self) -> Run {
        in_time(self.runs.recv()).await.expect("the controller runs")
    }

    pub async fn until_store_has(&self, count: usize, phase: Phase) {
        let matching = || self.store.state_filter(|host| host.phase() == phase).len();
        eventually("the store has caught up", async || matching() == count).await;
    }

    pub async fn shut_down(self) {
        self.handle.shutdown();
        drop(self.runs);
        in_time(self.stopped).await.unwrap().unwrap();
    }
}

pub async fn set_phase(namespace: &Namespace, host: &str, phase: Phase) {
    let status = Patch::Merge(json!({"status": {"phase": phase}}));
    namespace.hosts().patch_status(host, &PatchParams::default(), &status).await.unwrap();
}
