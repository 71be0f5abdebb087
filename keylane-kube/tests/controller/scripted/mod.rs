//! With no server: watch events played by hand, on a paused clock.

mod deletes;
mod events;
mod lifecycle;
mod limit;
mod rules;
mod waiting;

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use futures::channel::mpsc::{self, UnboundedSender};
use keylane::{Backoff, Jitter};
use keylane_kube::{Action, Controller, ControllerBuilder, Source};
use kube::client::Body;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client};

use crate::log::Outcome;
use crate::support::{Host, HostSpec, HostStatus, Phase};

const MINUTE: Duration = Duration::from_secs(60);

/// The sending end of a controller's watch.
struct Script(UnboundedSender<watcher::Result<Event<Host>>>);

impl Script {
    async fn play(&self, events: impl IntoIterator<Item = Event<Host>>) {
        for event in events {
            self.0.unbounded_send(Ok(event)).unwrap();
        }
        settle().await;
    }

    async fn list(&self, hosts: impl IntoIterator<Item = Host>) {
        let listed = hosts.into_iter().map(Event::InitApply);
        self.play([Event::Init].into_iter().chain(listed).chain([Event::InitDone])).await;
    }

    async fn apply(&self, host: Host) {
        self.play([Event::Apply(host)]).await;
    }

    async fn delete(&self, host: Host) {
        self.play([Event::Delete(host)]).await;
    }
}

/// A controller with one worker and a backoff of a minute, whose client never answers.
fn controller() -> (Script, ControllerBuilder<Host>) {
    let silence = tower::service_fn(|_| pending::<Result<http::Response<Body>, kube::Error>>());
    let (sender, events) = mpsc::unbounded();
    let mut events = Some(events);
    let source = Source::new(Api::all(Client::new(silence, "lab")), Default::default())
        .wrap(move |_| events.take().expect("one watch"));
    let builder = Controller::for_source(source).queue(|queue| {
        queue.concurrency(1).jitter(Jitter::none()).backoff(Backoff::exponential(MINUTE, MINUTE))
    });
    (Script(sender), builder)
}

/// The paused clock moves only once every task has done all that it can.
async fn settle() {
    pass(Duration::from_millis(10)).await;
}

async fn pass(time: Duration) {
    tokio::time::sleep(time).await;
}

fn host(name: &str) -> Host {
    let mut host = Host::new(name, HostSpec::default());
    host.metadata.namespace = Some("lab".into());
    host.metadata.uid = Some(format!("{name}-1"));
    host.metadata.generation = Some(1);
    host
}

fn recreated(name: &str, incarnation: u32) -> Host {
    let mut host = host(name);
    host.metadata.uid = Some(format!("{name}-{incarnation}"));
    host
}

fn edited(name: &str) -> Host {
    let mut host = host(name);
    host.metadata.generation = Some(2);
    host
}

fn in_phase(name: &str, phase: Phase) -> Host {
    Host { status: Some(HostStatus { phase, ..Default::default() }), ..host(name) }
}

async fn fail(_: Arc<Host>) -> Outcome {
    anyhow::bail!("the backend is down")
}

async fn take_a_minute(_: Arc<Host>) -> Outcome {
    pass(MINUTE).await;
    Ok(Action::done())
}
