//! The same work on keylane and on kube-runtime, in alternating rounds.

use std::convert::Infallible;
use std::future::ready;
use std::hash::Hash;
use std::hint::black_box;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::ConfigMap;
use keylane::{Action, WorkQueue, WorkQueueBuilder};
use kube::api::ObjectMeta;
use kube::runtime::controller::{self, applier};
use kube::runtime::reflector::{ObjectRef, Store, store};
use kube::runtime::scheduler::{ScheduleRequest, scheduler};
use kube::runtime::watcher::Event;
use tokio::runtime::{Builder, Runtime};

use crate::events::RESYNC;
use crate::medians;
use crate::recorder::{Recording, build};

const KEYS: usize = 100_000;
const CONCURRENCY: u16 = 8;

pub fn report() {
    let one_thread = Builder::new_current_thread().enable_time().build().unwrap();
    let threads = Builder::new_multi_thread().worker_threads(2).enable_time().build().unwrap();
    println!("\n| Keys per second | keylane | kube-runtime | Ratio |\n|---|--:|--:|--:|");

    let numbers = Vec::from_iter(0..KEYS as u64);
    let names = Vec::from_iter((0..KEYS).map(|n| format!("default/host-{n:06}")));
    for (work, timer) in [("`u64`", None), ("`u64`, a timer pending", Some(u64::MAX))] {
        compare(&format!("{work}: add, get, finish"), || {
            let ours = timed(&one_thread, queue(plain().build().unwrap(), timer, numbers.clone()));
            [ours, timed(&one_thread, schedule(timer, numbers.clone()))]
        });
    }
    for (work, builder, recording, timer) in [
        ("`String`, a timer pending", plain as fn() -> _, Recording::Atomics, Some(String::new())),
        ("`String`, metrics in atomics", named, Recording::Atomics, None),
        ("`String`, Prometheus metrics", named, Recording::Prometheus, None),
    ] {
        compare(&format!("{work}: the same"), || {
            let ours = queue(build(builder(), recording), timer.clone(), names.clone());
            [timed(&one_thread, ours), timed(&one_thread, schedule(timer.clone(), names.clone()))]
        });
    }

    let (store, objects) = filled_store();
    for (threads, runtime) in [("one thread", &one_thread), ("two threads", &threads)] {
        for (form, is_owned) in [("`run_owned`", true), ("`run`", false)] {
            compare(&format!("{form}, {threads}; against `applier`"), || {
                let ours = timed(runtime, run(is_owned, objects.clone(), store.clone()));
                [ours, timed(runtime, apply(objects.clone(), store.clone()))]
            });
        }
    }

    println!("\n| Add, get, finish a `u64` key | In groups of 100 | Plain | Cost |");
    println!("|---|--:|--:|--:|");
    let layouts: [(&str, GroupOf); 2] = [
        ("A group's keys come together", |key| Some(key / 100)),
        ("The groups' keys alternate", |key| Some(key % (KEYS as u64 / 100))),
    ];
    for (layout, group_of) in layouts {
        let [grouped, plain] = medians(|| {
            let builders = [plain().group_by(group_of, 1), plain()];
            builders.map(|builder| {
                timed(&one_thread, queue(builder.build().unwrap(), None, numbers.clone()))
            })
        })
        .map(|time| time.as_nanos() as f64 / KEYS as f64);
        println!("| {layout} | {grouped:.0} ns | {plain:.0} ns | {:.1}× |", grouped / plain);
    }
}

type GroupOf = fn(&u64) -> Option<u64>;

fn plain<K>() -> WorkQueueBuilder<K> {
    WorkQueue::builder().concurrency(CONCURRENCY.into())
}

fn named<K>() -> WorkQueueBuilder<K> {
    plain().name("hosts")
}

fn compare(work: &str, round: impl Fn() -> [Duration; 2]) {
    let [ours, theirs] = medians(round).map(|time| KEYS as f64 / time.as_secs_f64() / 1e6);
    println!("| {work} | {ours:.2} M | {theirs:.2} M | {:.2}× |", ours / theirs);
}

/// In a task, as a controller would run.
fn timed(runtime: &Runtime, work: impl Future<Output = ()> + Send + 'static) -> Duration {
    let task = runtime.spawn(async {
        let start = Instant::now();
        work.await;
        start.elapsed()
    });
    runtime.block_on(task).unwrap()
}

async fn queue<K: Hash + Eq + Clone + Send + 'static>(
    queue: WorkQueue<K>,
    timer: Option<K>,
    keys: Vec<K>,
) {
    let timers = usize::from(timer.is_some());
    timer.into_iter().for_each(|key| queue.add_after(key, RESYNC));
    keys.into_iter().for_each(|key| queue.add(key));
    for _ in 0..KEYS {
        let item = queue.get().await.unwrap();
        black_box(item.key());
        item.finish(Action::done());
    }
    assert_eq!(queue.len(), timers);
}

/// The scheduler's best form: every request is already due, so no timer has to fire.
async fn schedule<K: Hash + Eq + Clone>(timer: Option<K>, keys: Vec<K>) {
    let run_at = tokio::time::Instant::now() - Duration::from_secs(1);
    let timer = timer.map(|message| ScheduleRequest { message, run_at: run_at + RESYNC });
    let requests = keys.into_iter().map(|message| ScheduleRequest { message, run_at });
    let requests = stream::iter(timer.into_iter().chain(requests));
    let mut scheduler = pin!(scheduler(requests.chain(stream::pending())));
    for _ in 0..KEYS {
        black_box(scheduler.next().await.unwrap());
    }
}

fn filled_store() -> (Store<ConfigMap>, Vec<ObjectRef<ConfigMap>>) {
    let (store, mut writer) = store();
    let objects = Vec::from_iter((0..KEYS).map(|n| ObjectRef::new(&format!("host-{n:06}"))));
    writer.apply_watcher_event(&Event::Init);
    for object in &objects {
        let metadata = ObjectMeta { name: Some(object.name.clone()), ..ObjectMeta::default() };
        writer.apply_watcher_event(&Event::InitApply(ConfigMap { metadata, ..Default::default() }));
    }
    writer.apply_watcher_event(&Event::InitDone);
    (store, objects)
}

/// With `applier`'s keys, and its look-up in the store.
async fn run(is_owned: bool, objects: Vec<ObjectRef<ConfigMap>>, store: Store<ConfigMap>) {
    let mut queue = plain().build().unwrap();
    queue.extend(objects);
    drop(queue.drain());
    let handler = move |object| {
        black_box(store.get(&object).unwrap());
        ready(Action::done())
    };
    if is_owned {
        queue.run_owned(handler).await
    } else {
        queue.run(handler).await
    }
    assert!(queue.is_empty());
}

async fn apply(objects: Vec<ObjectRef<ConfigMap>>, store: Store<ConfigMap>) {
    let reconciled = applier(
        |_, _| ready(Ok::<_, Infallible>(controller::Action::await_change())),
        |_, _, _| controller::Action::await_change(),
        Arc::new(()),
        store,
        stream::iter(objects).map(Ok::<_, Infallible>).chain(stream::pending()),
        controller::Config::default().concurrency(CONCURRENCY),
    );
    assert!(reconciled.take(KEYS).all(|result| ready(result.is_ok())).await);
}
