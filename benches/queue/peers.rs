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

use crate::median;
use crate::recorder::Atomics;

const KEYS: usize = 100_000;
const ROUNDS: usize = 11;
const CONCURRENCY: u16 = 8;

pub fn report() {
    let one_thread = Builder::new_current_thread().enable_time().build().unwrap();
    let threads = Builder::new_multi_thread().worker_threads(2).enable_time().build().unwrap();
    println!("\n| Keys per second | keylane | kube-runtime | Ratio |\n|---|--:|--:|--:|");

    let numbers = Vec::from_iter(0..KEYS as u64);
    let names = Vec::from_iter((0..KEYS).map(|n| format!("default/host-{n:06}")));
    compare("`u64`: add, get, finish; against `scheduler`", || {
        let ours = timed(&one_thread, queue(plain(), numbers.clone()));
        [ours, timed(&one_thread, schedule(numbers.clone()))]
    });
    for (work, builder) in [("`String`", plain as fn() -> _), ("`String`, with metrics on", named)]
    {
        compare(&format!("{work}: the same"), || {
            let ours = timed(&one_thread, queue(builder(), names.clone()));
            [ours, timed(&one_thread, schedule(names.clone()))]
        });
    }

    let (store, objects) = filled_store();
    for (threads, runtime) in [("one thread", &one_thread), ("two threads", &threads)] {
        for (form, builder, is_owned) in [
            ("`run_owned`", plain as fn() -> _, true),
            ("`run_owned` with metrics on", named, true),
            ("`run`", plain, false),
        ] {
            compare(&format!("{form}, {threads}; against `applier`"), || {
                let ours = timed(runtime, run(builder(), is_owned, objects.clone(), store.clone()));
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
            builders.map(|builder| timed(&one_thread, queue(builder, numbers.clone())))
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

fn build<K>(builder: WorkQueueBuilder<K>) -> WorkQueue<K> {
    metrics::with_local_recorder(&Atomics, || builder.build().unwrap())
}

fn medians(round: impl Fn() -> [Duration; 2]) -> [Duration; 2] {
    let (first, second) = (0..ROUNDS).map(|_| round().into()).unzip();
    [first, second].map(median)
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

async fn queue<K: Hash + Eq + Clone + Send + 'static>(builder: WorkQueueBuilder<K>, keys: Vec<K>) {
    let queue = build(builder);
    keys.into_iter().for_each(|key| queue.add(key));
    for _ in 0..KEYS {
        let item = queue.get().await.unwrap();
        black_box(item.key());
        item.finish(Action::done());
    }
    assert!(queue.is_empty());
}

/// The scheduler's best form: every request is already due, so no timer has to fire.
async fn schedule<K: Hash + Eq + Clone>(keys: Vec<K>) {
    let run_at = tokio::time::Instant::now() - Duration::from_secs(1);
    let requests = stream::iter(keys).map(|message| ScheduleRequest { message, run_at });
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
async fn run(
    builder: WorkQueueBuilder<ObjectRef<ConfigMap>>,
    is_owned: bool,
    objects: Vec<ObjectRef<ConfigMap>>,
    store: Store<ConfigMap>,
) {
    let mut queue = build(builder);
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
