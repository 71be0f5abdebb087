//! Hand-overs with a list of namespaces, whose watches each run at their own pace.

use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use keylane_kube::testing::ApiServer;
use keylane_kube::{Controller, Source};
use kube::client::Body;
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::LEASE;
use crate::probe::Probe;
use crate::server::linked_replica;
use crate::support::Host;

const NAMESPACES: [&str; 3] = ["east", "north", "west"];
const SECOND: Duration = Duration::from_secs(1);

struct Fleet {
    server: ApiServer,
    is_sharded: bool,
    cleaned: Arc<Mutex<Vec<usize>>>,
}

impl Fleet {
    fn new(is_sharded: bool) -> Self {
        Self { server: ApiServer::new(), is_sharded, cleaned: Arc::default() }
    }

    /// A replica whose watch of each namespace is behind by so many seconds.
    fn start(&self, name: &str, lags: [u32; 3]) -> Probe {
        let clients = lags.map(|lag| {
            let link = self.server.link(name);
            link.set_watch_lag(lag * SECOND);
            link.client()
        });
        let route = tower::service_fn(move |request: http::Request<Body>| {
            let place = NAMESPACES.iter().position(|it| request.uri().path().contains(it));
            let client = clients[place.unwrap()].clone();
            async move { client.send(request).await }
        });
        let hosts = Api::<Host>::all(Client::new(route, "default"));
        let source = Source::in_namespaces(hosts, Default::default(), NAMESPACES).unwrap();
        let cleaned = self.cleaned.clone();
        let builder = Controller::for_source(source).on_delete(move |host| {
            cleaned.lock().push(host.name_any().parse().unwrap());
            async {
                sleep(SECOND / 2).await;
                Ok::<_, Infallible>(())
            }
        });
        let (builder, replica) =
            (builder.queue(|queue| queue.concurrency(64)), linked_replica(&self.server, name).0);
        Probe::start_idle(if self.is_sharded {
            builder.sharded(&replica, "hosts")
        } else {
            builder.leader_election(&replica, "hosts")
        })
    }

    fn api(&self, host: usize) -> Api<Host> {
        Api::namespaced(self.server.client(), NAMESPACES[host % NAMESPACES.len()])
    }

    async fn create(&self, count: usize) {
        for number in 0..count {
            let host = Host::new(&number.to_string(), Default::default());
            self.api(number).create(&Default::default(), &host).await.unwrap();
        }
    }

    async fn delete(&self, hosts: Range<usize>, pause: Duration) {
        for number in hosts {
            self.api(number).delete(&number.to_string(), &Default::default()).await.unwrap();
            sleep(pause).await;
        }
    }

    async fn assert_one_last_run_each(&self, count: usize) {
        sleep(2 * LEASE).await;
        let mut cleaned = self.cleaned.lock().clone();
        cleaned.sort_unstable();
        assert_eq!(cleaned, Vec::from_iter(0..count), "sharded: {}", self.is_sharded);
    }
}

#[tokio::test(start_paused = true)]
async fn a_last_run_is_not_repeated_by_a_replica_that_has_yet_to_see_the_object_come() {
    for fleet in [false, true].map(Fleet::new) {
        let old = fleet.start("old", [0; 3]);
        sleep(LEASE).await;
        let _new = fleet.start("new", [3; 3]);
        sleep(LEASE).await;
        fleet.create(30).await;
        sleep(SECOND / 2).await;
        fleet.delete(0..30, Duration::ZERO).await;
        sleep(SECOND).await;
        old.shut_down().await;
        fleet.assert_one_last_run_each(30).await;
    }
}

#[tokio::test(start_paused = true)]
async fn none_is_lost_though_the_replicas_see_the_namespaces_in_another_order() {
    let lags = [([0, 0, 0], [0, 2, 0]), ([1, 0, 0], [0, 0, 0]), ([0, 0, 1], [1, 1, 0])];
    for (old_lags, new_lags) in lags {
        for fleet in [false, true].map(Fleet::new) {
            fleet.create(300).await;
            let old = fleet.start("old", old_lags);
            sleep(LEASE).await;
            let _new = fleet.start("new", new_lags);
            sleep(LEASE).await;
            let hand_over = async {
                sleep(2 * SECOND).await;
                old.shut_down().await;
            };
            tokio::join!(fleet.delete(0..300, SECOND / 50), hand_over);
            fleet.assert_one_last_run_each(300).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn none_is_lost_while_the_new_owner_waits_for_a_set_that_it_never_finds() {
    for fleet in [false, true].map(Fleet::new) {
        fleet.create(600).await;
        let old = fleet.start("old", [0; 3]);
        sleep(LEASE).await;
        old.shut_down().await;
        fleet.delete(100..600, Duration::ZERO).await;
        let _new = fleet.start("new", [0; 3]);
        // It takes part after a third of the lease duration, and waits for as long again.
        sleep(LEASE / 2).await;
        fleet.delete(0..100, Duration::ZERO).await;
        fleet.assert_one_last_run_each(100).await;
    }
}
