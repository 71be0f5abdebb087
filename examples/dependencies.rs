//! Builds networks, then their VMs, then those VMs' disks, and tears them down in reverse.
//!
//! Every key is added at once, and nothing polls: a key that has to wait depends on the one in its way.
//! One VM gets a new size while it boots, which supersedes that run.
//!
//! Run it with `cargo run --example dependencies`.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use keylane::{Action, AddOptions, KeyedNotify, WorkQueue, step_aside, superseded};
use tokio::time::{Instant, sleep};

const CALL_TIME: Duration = Duration::from_millis(10);
const BUILD_TIME: Duration = Duration::from_millis(400);
const DESTROY_TIME: Duration = Duration::from_millis(100);
const VMS_IN_A_NETWORK: u32 = 2;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Resource {
    Network(u32),
    Vm(u32),
    Disk(u32),
}

impl Resource {
    fn parent(self) -> Option<Self> {
        match self {
            Self::Network(_) => None,
            Self::Vm(vm) => Some(Self::Network(vm / VMS_IN_A_NETWORK)),
            Self::Disk(vm) => Some(Self::Vm(vm)),
        }
    }

    fn children(self) -> Vec<Self> {
        match self {
            Self::Network(network) => {
                (0..VMS_IN_A_NETWORK).map(|it| Self::Vm(network * VMS_IN_A_NETWORK + it)).collect()
            }
            Self::Vm(vm) => vec![Self::Disk(vm)],
            Self::Disk(_) => Vec::new(),
        }
    }
}

type Size = u32;

struct Manager {
    queue: WorkQueue<Resource>,
    changes: KeyedNotify<Resource>,
    wanted: Mutex<HashMap<Resource, Size>>,
    cloud: Cloud,
}

impl Manager {
    fn set(&self, resource: Resource, size: Option<Size>) {
        match size {
            Some(size) => self.wanted.lock().unwrap().insert(resource, size),
            None => self.wanted.lock().unwrap().remove(&resource),
        };
        self.queue.add_with(resource, AddOptions::new().supersede());
    }

    async fn reconcile(self: Arc<Self>, resource: Resource) -> Action {
        let wanted = self.wanted.lock().unwrap().get(&resource).copied();
        if wanted == self.cloud.size_of(resource) {
            return Action::done();
        }
        let in_the_way = match wanted {
            Some(_) => resource.parent().filter(|it| self.cloud.size_of(*it).is_none()),
            None => resource.children().into_iter().find(|it| self.cloud.size_of(*it).is_some()),
        };
        if let Some(other) = in_the_way {
            self.changes.depend_on(other);
            return Action::done();
        }
        // The call counts against the concurrency, and the wait for its operation does not.
        let operation = self.cloud.start(resource, wanted).await;
        tokio::select! {
            () = step_aside(self.cloud.finish(operation)) => self.changes.notify(&resource),
            () = superseded() => self.cloud.log(format!("{resource:?} is abandoned for a new spec")),
        }
        Action::done()
    }
}

async fn build_and_tear_down(networks: u32) -> Arc<Manager> {
    let (queue, changes, wanted) = (WorkQueue::new(), KeyedNotify::new(), Mutex::default());
    let cloud = Cloud { start: Instant::now(), sizes: Mutex::default(), events: Mutex::default() };
    let manager = Arc::new(Manager { queue, changes, wanted, cloud });
    let (queue, reconciler) = (&manager.queue, manager.clone());
    let serving = tokio::spawn(queue.run_owned(move |it| reconciler.clone().reconcile(it)));

    let vms =
        (0..networks * VMS_IN_A_NETWORK).flat_map(|it| [Resource::Disk(it), Resource::Vm(it)]);
    let all = Vec::from_iter(vms.chain((0..networks).map(Resource::Network)));
    all.iter().for_each(|resource| manager.set(*resource, Some(1)));

    sleep(BUILD_TIME * 3 / 2).await;
    if let Some(explanation) = queue.explain(&Resource::Disk(0)) {
        manager.cloud.log(format!("Disk(0) is {explanation}"));
    }
    manager.set(Resource::Vm(0), Some(8));
    queue.idle().await;

    all.iter().rev().for_each(|resource| manager.set(*resource, None));
    queue.idle().await;
    queue.close();
    serving.await.expect("the queue does not panic");
    manager
}

#[tokio::main]
async fn main() {
    for (time, event) in &*build_and_tear_down(1).await.cloud.events.lock().unwrap() {
        println!("{:>4.1} s  {event}", time.as_secs_f64());
    }
}

/// Stands in for a backend whose operations can be abandoned.
struct Cloud {
    start: Instant,
    sizes: Mutex<HashMap<Resource, Size>>,
    events: Mutex<Vec<(Duration, String)>>,
}

struct Operation {
    resource: Resource,
    size: Option<Size>,
}

impl Cloud {
    fn size_of(&self, resource: Resource) -> Option<Size> {
        self.sizes.lock().unwrap().get(&resource).copied()
    }

    async fn start(&self, resource: Resource, size: Option<Size>) -> Operation {
        sleep(CALL_TIME).await;
        Operation { resource, size }
    }

    async fn finish(&self, Operation { resource, size }: Operation) {
        if let Some(size) = size {
            sleep(BUILD_TIME).await;
            self.sizes.lock().unwrap().insert(resource, size);
            self.log(format!("{resource:?} is ready, at size {size}"));
        } else {
            sleep(DESTROY_TIME).await;
            self.sizes.lock().unwrap().remove(&resource);
            self.log(format!("{resource:?} is gone"));
        }
    }

    fn log(&self, event: String) {
        self.events.lock().unwrap().push((self.start.elapsed(), event));
    }
}

#[tokio::test(start_paused = true)]
async fn each_step_begins_as_the_one_before_it_ends() {
    let manager = build_and_tear_down(4).await;
    let events = manager.cloud.events.lock().unwrap();
    let times = |kind: &str, what: &str| {
        let matching = events.iter().filter(|(_, it)| it.starts_with(kind) && it.contains(what));
        let mut times = Vec::from_iter(matching.map(|(time, _)| time.as_millis()));
        times.dedup();
        times
    };
    assert_eq!(times("Network", "ready"), [410]);
    assert_eq!(times("Vm", "size 1"), [820]);
    assert_eq!((times("Vm(0)", "abandoned"), times("Vm(0)", "ready")), (vec![600], vec![1010]));
    assert_eq!(times("Disk", "ready"), [1230, 1420]);
    assert_eq!(["Disk", "Vm", "Network"].map(|it| times(it, "gone")), [[1530], [1640], [1750]]);
    assert!(manager.cloud.sizes.lock().unwrap().is_empty() && manager.changes.is_empty());
}
