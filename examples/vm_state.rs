//! Keeps state for each VM in a `KeyedMap`, and shares its status calls through a `SingleFlight`.
//!
//! Many requests want a few VMs running. Each VM is started once, however many ask, and all who
//! wait for it to boot share their calls to the simulated cloud.
//!
//! Run it with `cargo run --example vm_state`.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use keylane::{KeyedGuard, KeyedMap, SingleFlight};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

type Vm = &'static str;

const VMS: [Vm; 3] = ["db", "web", DELETED_VM];
const DELETED_VM: Vm = "old-ci";
const REQUESTS_FOR_EACH: usize = 50;
const CALL_TIME: Duration = Duration::from_millis(100);
const BOOT_TIME: Duration = Duration::from_millis(450);

#[derive(Debug)]
struct VmState {
    /// What the cloud returned for the start.
    operation: Operation,
    users: usize,
}

#[derive(Default)]
struct Manager {
    cloud: Cloud,
    states: KeyedMap<Vm, VmState>,
    statuses: SingleFlight<Vm, Result<Status, Arc<io::Error>>>,
}

impl Manager {
    async fn ensure_running(&self, vm: Vm, request: usize) -> Result<(), Arc<io::Error>> {
        let operation = self.start_once(vm, request).await;
        while self.statuses.run_fallible(vm, self.cloud.status(vm, operation)).await?
            != Status::Running
        {}
        Ok(())
    }

    /// The key is held across the call, so other requests for this VM wait, and then find its state.
    async fn start_once(&self, vm: Vm, request: usize) -> Operation {
        let mut state = self.states.lock(vm).await.labelled(format!("request {request}"));
        let state = match &mut *state {
            Some(known) => known,
            vacant => vacant.insert(VmState { operation: self.cloud.start().await, users: 0 }),
        };
        state.users += 1;
        state.operation
    }
}

#[tokio::main]
async fn main() {
    let manager = Arc::new(Manager::default());
    let vms = VMS.into_iter().cycle().take(VMS.len() * REQUESTS_FOR_EACH);
    let requests = JoinSet::from_iter(vms.enumerate().map(|(request, vm)| {
        let manager = manager.clone();
        async move { (vm, manager.ensure_running(vm, request).await) }
    }));

    sleep(CALL_TIME / 2).await;
    for lane in manager.states.lanes() {
        for holder in lane.labels {
            println!("{}: held by {holder}, and {} wait", lane.key, lane.waiters);
        }
    }

    let outcomes = requests.join_all().await;
    let failed =
        Vec::from_iter(outcomes.iter().filter_map(|(vm, it)| Some((vm, it.as_ref().err()?))));
    if let Some((vm, error)) = failed.first() {
        println!("{} requests failed, such as for {vm}: {error}", failed.len());
    }
    let Cloud { starts, status_calls } = &manager.cloud;
    println!(
        "{} requests made {starts:?} starts and {status_calls:?} status calls",
        outcomes.len()
    );

    manager.states.retain(|vm, _| failed.iter().all(|(gone, _)| *gone != vm)).await;
    manager.states.for_each(|vm, state| println!("{vm} runs, for {} users", state.users)).await;
}

#[derive(Default)]
struct Cloud {
    starts: AtomicUsize,
    status_calls: AtomicUsize,
}

#[derive(Debug, Clone, Copy)]
struct Operation {
    ends: Instant,
}

#[derive(Debug, Clone, PartialEq)]
enum Status {
    Booting,
    Running,
}

impl Cloud {
    async fn start(&self) -> Operation {
        self.starts.fetch_add(1, Ordering::Relaxed);
        sleep(CALL_TIME).await;
        Operation { ends: Instant::now() + BOOT_TIME }
    }

    async fn status(&self, vm: Vm, operation: Operation) -> io::Result<Status> {
        self.status_calls.fetch_add(1, Ordering::Relaxed);
        sleep(CALL_TIME).await;
        if vm == DELETED_VM {
            return Err(io::Error::new(io::ErrorKind::NotFound, "no such VM"));
        }
        Ok(if Instant::now() < operation.ends { Status::Booting } else { Status::Running })
    }
}

#[tokio::test(start_paused = true)]
async fn a_thousand_requests_start_a_vm_once_and_share_five_status_calls() {
    let manager = Manager::default();
    let requests = (0..1000).map(|request| manager.ensure_running("db", request));
    futures::future::try_join_all(requests).await.unwrap();
    let Cloud { starts, status_calls } = manager.cloud;
    assert_eq!((starts.into_inner(), status_calls.into_inner()), (1, 5));
    assert_eq!(manager.states.lock("db").await.as_ref().unwrap().users, 1000);
}
