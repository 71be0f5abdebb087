//! What it costs to follow a dependency, against the scan of a store that kube-runtime's mappers make.
//!
//! The first two tables are timed on one thread, with events from memory. The third runs on the API
//! server in memory and a paused clock, where a write takes one round trip to come back as an event.

use std::convert::Infallible;
use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures::channel::mpsc::{UnboundedSender, unbounded};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use keylane::{step_aside, superseded};
use keylane_kube::testing::ApiServer;
use keylane_kube::{Action, Controller, Source, track_writes};
use kube::api::{ObjectMeta, Patch, PatchParams};
use kube::runtime::reflector::ObjectRef;
use kube::runtime::watcher::{self, Event};
use kube::{Api, ResourceExt};
use tokio::sync::watch;
use tokio::task::yield_now;
use tokio::time::sleep;

const READERS: usize = 10;
const ROUNDS: usize = 201;
const ROUND_TRIP: Duration = Duration::from_millis(100);

fn metadata(name: String, version: usize) -> ObjectMeta {
    let (namespace, resource_version) = (Some("shop".into()), Some(version.to_string()));
    let (uid, name) = (Some(name.clone()), Some(name));
    ObjectMeta { namespace, name, uid, resource_version, ..ObjectMeta::default() }
}

/// It reads the object that it names.
fn reader(name: String, reads: String) -> ConfigMap {
    let data = Some([("reads".into(), reads)].into());
    ConfigMap { metadata: metadata(name, 1), data, ..ConfigMap::default() }
}

fn read_by(map: &ConfigMap) -> &String {
    &map.data.as_ref().unwrap()["reads"]
}

fn listed<K: keylane_kube::Object<DynamicType = ()>>(
    objects: impl Iterator<Item = K>,
) -> (Source<K>, UnboundedSender<watcher::Result<Event<K>>>) {
    let (sender, events) = unbounded();
    let list = [Event::Init].into_iter().chain(objects.map(Event::InitApply));
    list.chain([Event::InitDone]).for_each(|event| sender.unbounded_send(Ok(event)).unwrap());
    (Source::from_stream(events), sender)
}

async fn median(mut work: impl AsyncFnMut(usize)) -> Duration {
    let mut times = Vec::new();
    for round in 0..ROUNDS {
        let start = Instant::now();
        work(round).await;
        times.push(start.elapsed());
    }
    times.sort();
    times[ROUNDS / 2]
}

struct Timed {
    change: Duration,
    runs: f64,
    look_up: Duration,
    scan: Duration,
}

/// Every `READERS` objects read one Secret.
#[tokio::main(flavor = "current_thread")]
async fn time(objects: usize) -> Timed {
    let map = |it| reader(format!("map-{it}"), format!("secret-{}", it / READERS));
    let ((maps, _open), (secrets, events)) =
        (listed((0..objects).map(map)), listed([].into_iter()));
    let (index, store) = (maps.index(|map| [read_by(map).clone()]), maps.store());
    let builder = Controller::for_source(maps).reads(secrets.clone());
    let controller = builder.trigger_limit(1, Duration::ZERO).build().unwrap();
    let (handle, runs) = (controller.handle(), Arc::new(AtomicUsize::new(0)));
    let reconcile = move |map: Arc<ConfigMap>, runs: Arc<AtomicUsize>| {
        black_box(secrets.get(&ObjectRef::new(read_by(&map)).within("shop")));
        runs.fetch_add(1, Relaxed);
        async { Ok::<_, Infallible>(Action::done()) }
    };
    tokio::spawn(controller.run(reconcile, runs.clone()));
    let settle = async |least: usize| {
        while runs.load(Relaxed) < least || handle.stats().ready + handle.stats().running > 0 {
            yield_now().await;
        }
    };
    settle(objects).await;
    runs.store(0, Relaxed);

    let secret = |round: usize| format!("secret-{}", round * 7919 % (objects / READERS));
    let change = median(async |round| {
        let changed = Secret { metadata: metadata(secret(round), round + 2), ..Secret::default() };
        events.unbounded_send(Ok(Event::Apply(changed))).unwrap();
        settle((round + 1) * READERS).await;
    })
    .await;
    let look_up = median(async |round| assert_eq!(index.get(&secret(round)).len(), READERS)).await;
    let scan = median(async |round| {
        let secret = secret(round);
        assert_eq!(store.state_filter(|map| *read_by(map) == secret).len(), READERS);
    })
    .await;
    Timed { change, runs: runs.load(Relaxed) as f64 / ROUNDS as f64, look_up, scan }
}

async fn apply(maps: &Api<ConfigMap>, name: usize, reads: &str) {
    let mut map = reader(name.to_string(), reads.into());
    map.metadata = ObjectMeta { name: map.metadata.name, ..ObjectMeta::default() };
    let params = PatchParams::apply("bench").force();
    maps.patch(&name.to_string(), &params, &Patch::Apply(map)).await.unwrap();
}

/// Sets up `objects` in a chain, and changes the last. Returns the round trips and the runs from then until
/// the first sees that it is ready. An object is ready once the one that it reads is, and one that reads
/// nothing waits for ten minutes.
#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn round_trips(objects: usize) -> (f64, usize) {
    const READY: &str = "ready";
    let server = ApiServer::new();
    let (user, link) = (Api::namespaced(server.client(), "shop"), server.link("operator"));
    for object in 0..objects {
        apply(&user, object, &(object + 1).to_string()).await;
    }
    link.set_round_trip(ROUND_TRIP);
    let api = Api::<ConfigMap>::namespaced(track_writes(link.client()), "shop");
    let maps = Source::new(api.clone(), watcher::Config::default());
    let controller = Controller::for_source(maps.clone()).build().unwrap();
    let (runs, (is_done, mut done)) = (Arc::new(AtomicUsize::new(0)), watch::channel(false));
    let reconcile = move |map: Arc<ConfigMap>, runs: Arc<AtomicUsize>| {
        let (api, maps, is_done) = (api.clone(), maps.clone(), is_done.clone());
        async move {
            runs.fetch_add(1, Relaxed);
            let name = map.name_any().parse().unwrap();
            if read_by(&map) == READY {
                is_done.send_modify(|is_done| *is_done |= name == 0);
                return Ok::<_, Infallible>(Action::done());
            }
            match maps.get(&ObjectRef::new(read_by(&map)).within("shop")) {
                Some(other) if read_by(&other) == READY => apply(&api, name, READY).await,
                Some(_) => {}
                None => tokio::select! {
                    () = superseded() => {}
                    () = step_aside(sleep(Duration::from_secs(600))) => {}
                },
            }
            Ok(Action::done())
        }
    };
    tokio::spawn(controller.run(reconcile, runs.clone()));
    sleep(Duration::from_secs(60)).await;
    runs.store(0, Relaxed);
    let start = tokio::time::Instant::now();
    apply(&user, objects - 1, READY).await;
    done.wait_for(|is_done| *is_done).await.unwrap();
    (start.elapsed().div_duration_f64(ROUND_TRIP), runs.load(Relaxed))
}

fn main() {
    let timed = [1000, 10_000, 100_000].map(|objects| (objects, time(objects)));
    let micros = |time: Duration| time.as_secs_f64() * 1e6;
    println!(
        "| Objects | Runs for a Secret's change | Time for all of them | Against 1000 objects |"
    );
    println!("|--:|--:|--:|--:|");
    for (objects, Timed { change, runs, .. }) in &timed {
        let growth = change.div_duration_f64(timed[0].1.change);
        println!("| {objects} | {runs:.1} | {:.0} µs | {growth:.2}× |", micros(*change));
    }
    println!(
        "\n| Objects | An index look-up | A scan of kube's `Store` | Ratio |\n|--:|--:|--:|--:|"
    );
    for (objects, Timed { look_up, scan, .. }) in &timed {
        let (ratio, look_up, scan) =
            (scan.div_duration_f64(*look_up), micros(*look_up), micros(*scan));
        println!("| {objects} | {look_up:.2} µs | {scan:.0} µs | {ratio:.0}× |");
    }
    println!("\n| Work | Round trips | Runs |\n|---|--:|--:|");
    for (work, objects) in
        [("A new spec during a wait of 10 minutes", 1), ("A chain of 10 objects", 10)]
    {
        let (round_trips, runs) = round_trips(objects);
        println!("| {work} | {round_trips:.1} | {runs} |");
    }
}
