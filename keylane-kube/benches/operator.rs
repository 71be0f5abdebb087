//! The example's operator on kube-runtime's `Controller` and on ours, against a real API server.
//!
//! Run it with `keylane-kube/test-cluster --run-bench operator`. Each contender gets a process and
//! a namespace of its own. Requests and the peak in flight come from the server's records; memory
//! and CPU time come from Linux's `/proc`.

#[path = "../examples/host_operator/operator.rs"]
mod operator;
#[path = "../tests/support/mod.rs"]
mod support;

use std::collections::{HashSet, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};
use futures::StreamExt;
use futures::channel::mpsc::{self, UnboundedSender};
use keylane_kube::ProvisioningLimit;
use kube::Api;
use kube::runtime::controller::{self, Action};
use kube::runtime::reflector::{ObjectRef, Store};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::json;

use operator::{Backend, Context};
use support::{Cluster, Host, Phase, host, peak_provisioning};

const LIMIT: usize = 20;
const CONCURRENCY: u16 = 8;

static RECONCILES: AtomicU64 = AtomicU64::new(0);

#[derive(Parser)]
struct Options {
    /// How many hosts to provision.
    #[arg(long, default_value_t = 1000)]
    hosts: usize,
    /// How long provisioning takes, in milliseconds.
    #[arg(long, default_value_t = 200)]
    millis: u64,
    /// How often to run each contender. The table shows the medians.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// Run only these.
    #[arg(long, value_delimiter = ',')]
    only: Vec<Contender>,
    /// Be the process of one contender, in this namespace.
    #[arg(long, hide = true, requires_all = ["kubeconfig", "only"])]
    namespace: Option<String>,
    #[arg(long, hide = true)]
    kubeconfig: Option<PathBuf>,
    /// Cargo passes this to every benchmark.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Contender {
    /// kube-runtime, where a refused host asks again each second.
    KubePolling,
    /// kube-runtime, with a line of waiters of its own that a release wakes.
    KubeWaking,
    /// Ours, on a client from `track_writes`.
    Keylane,
    /// Ours on a plain client, so that it asks the server before each rerun.
    KeylaneUntracked,
}

impl Contender {
    fn name(self) -> String {
        self.to_possible_value().expect("no variant is skipped").get_name().to_owned()
    }
}

#[derive(Default, Deserialize, Serialize)]
struct Figures {
    seconds: f64,
    reconciles: f64,
    requests: f64,
    peak_in_flight: f64,
    cpu_seconds: f64,
    peak_rss_mib: f64,
}

#[tokio::main]
async fn main() {
    let options = Options::parse();
    match &options.namespace {
        Some(namespace) => println!("{}", json!(compete(&options, namespace).await)),
        None => compare(&options).await,
    }
}

async fn compare(options: &Options) {
    let Options { hosts, millis, rounds, only, .. } = options;
    let cluster = Cluster::shared().await;
    let contenders = if only.is_empty() { Contender::value_variants() } else { only };
    let mut results: Vec<Vec<Figures>> = contenders.iter().map(|_| Vec::new()).collect();
    for _ in 0..*rounds {
        for (contender, rounds) in contenders.iter().zip(&mut results) {
            rounds.push(measure(&cluster, options, *contender).await);
        }
    }

    let floor = hosts.div_ceil(LIMIT) as f64 * *millis as f64 / 1000.0;
    println!("{hosts} hosts, {LIMIT} at a time, {millis} ms each: at least {floor} s\n");
    println!(
        "| Controller | All ready | Against the least | Reconciles | Requests | In flight | CPU | Peak RSS |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|--:|");
    for (contender, rounds) in contenders.iter().zip(&results) {
        let sorted = |figure: fn(&Figures) -> f64| {
            let mut values: Vec<_> = rounds.iter().map(figure).collect();
            values.sort_by(f64::total_cmp);
            values
        };
        let median = |figure| sorted(figure)[rounds.len() / 2];
        println!(
            "| {} | {:.1} s | {:.2}× | {} | {} | {} | {:.2} s | {:.1} MiB |",
            contender.name(),
            median(|round| round.seconds),
            median(|round| round.seconds) / floor,
            median(|round| round.reconciles),
            median(|round| round.requests),
            sorted(|round| round.peak_in_flight)[rounds.len() - 1],
            median(|round| round.cpu_seconds),
            median(|round| round.peak_rss_mib),
        );
    }
}

async fn measure(cluster: &Cluster, options: &Options, contender: Contender) -> Figures {
    let namespace = cluster.namespace("bench").await;
    namespace.create_hosts(options.hosts, |_| "node".into()).await;
    let process = tokio::process::Command::new(std::env::current_exe().unwrap())
        .args(["--namespace", &namespace.name, "--only", &contender.name()])
        .args(["--hosts", &options.hosts.to_string(), "--millis", &options.millis.to_string()])
        .arg("--kubeconfig")
        .arg(cluster.kubeconfig())
        .output();
    let output = process.await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let requests = namespace.requests().into_iter().filter(|request| request.verb != "create");
    let figures = Figures {
        requests: requests.count() as f64,
        peak_in_flight: peak_provisioning(&namespace.history().await) as f64,
        ..serde_json::from_slice(&output.stdout).unwrap()
    };
    eprintln!("{}: {}", contender.name(), json!(figures));
    figures
}

/// Runs one controller until its store shows every host ready.
async fn compete(options: &Options, namespace: &str) -> Figures {
    let config = support::config_from(options.kubeconfig.as_ref().unwrap()).await;
    let mut client = config.try_into().unwrap();
    if options.only[0] == Contender::Keylane {
        client = keylane_kube::track_writes(client);
    }
    let hosts = Api::namespaced(client, namespace);
    let backend = Backend { hosts, provisioning_time: Duration::from_millis(options.millis) };
    let started = Instant::now();
    let store = match options.only[0] {
        Contender::Keylane | Contender::KeylaneUntracked => start_keylane(backend),
        contender => start_kube_runtime(backend, contender == Contender::KubeWaking),
    };
    while store.len() < options.hosts || store.find(|host| host.phase() != Phase::Ready).is_some() {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Figures {
        seconds: started.elapsed().as_secs_f64(),
        reconciles: RECONCILES.load(Ordering::Relaxed) as f64,
        cpu_seconds: cpu_seconds(),
        peak_rss_mib: peak_rss_mib(),
        ..Figures::default()
    }
}

fn start_keylane(backend: Backend) -> Store<Host> {
    let context = Arc::new(Context { backend, limit: ProvisioningLimit::new(LIMIT) });
    let source = keylane_kube::Source::new(context.backend.hosts.clone(), Default::default());
    let builder = operator::controller(source, &context);
    let controller = builder.queue(|queue| queue.concurrency(CONCURRENCY.into())).build().unwrap();
    let store = controller.store();
    let reconcile = |host, context| {
        RECONCILES.fetch_add(1, Ordering::Relaxed);
        operator::reconcile(host, context)
    };
    tokio::spawn(controller.run(reconcile, context));
    store
}

fn start_kube_runtime(backend: Backend, wakes: bool) -> Store<Host> {
    let (wake, woken) = mpsc::unbounded();
    let controller = controller::Controller::new(backend.hosts.clone(), Default::default())
        .with_config(controller::Config::default().concurrency(CONCURRENCY))
        .reconcile_on(woken);
    let store = controller.store();
    let slots = Mutex::new(Slots { wake: wakes.then_some(wake), ..Slots::default() });
    let retry = |_, _: &kube::Error, _| Action::requeue(Duration::from_millis(5));
    let runs = controller.run(reconcile_on_kube_runtime, retry, Arc::new((backend, slots)));
    tokio::spawn(runs.for_each(|_| std::future::ready(())));
    store
}

async fn reconcile_on_kube_runtime(
    host: Arc<Host>,
    context: Arc<(Backend, Mutex<Slots>)>,
) -> kube::Result<Action> {
    RECONCILES.fetch_add(1, Ordering::Relaxed);
    let (backend, slots) = &*context;
    Ok(match host.phase() {
        Phase::New => {
            if let Err(wait) = slots.lock().admit(ObjectRef::from_obj(&*host)) {
                return Ok(wait);
            }
            backend.start(&host).await?;
            Action::await_change()
        }
        Phase::Provisioning => {
            backend.poll(&host).await?.map_or(Action::await_change(), Action::requeue)
        }
        Phase::Ready => {
            slots.lock().release(&ObjectRef::from_obj(&*host));
            Action::await_change()
        }
    })
}

/// The least that holds the limit in this benchmark. It would survive no restart and no delete.
#[derive(Default)]
struct Slots {
    holders: HashSet<ObjectRef<Host>>,
    line: VecDeque<ObjectRef<Host>>,
    wake: Option<UnboundedSender<ObjectRef<Host>>>,
}

impl Slots {
    fn admit(&mut self, host: ObjectRef<Host>) -> Result<(), Action> {
        if self.holders.len() < LIMIT || self.holders.contains(&host) {
            self.holders.insert(host);
            Ok(())
        } else if self.wake.is_some() {
            self.line.push_back(host);
            Err(Action::await_change())
        } else {
            Err(Action::requeue(Duration::from_secs(1)))
        }
    }

    fn release(&mut self, host: &ObjectRef<Host>) {
        if self.holders.remove(host)
            && let (Some(next), Some(wake)) = (self.line.pop_front(), &self.wake)
        {
            self.holders.insert(next.clone());
            wake.unbounded_send(next).unwrap();
        }
    }
}

fn cpu_seconds() -> f64 {
    let threads = std::fs::read_dir("/proc/self/task").unwrap();
    let nanoseconds = threads.filter_map(|thread| {
        let times = std::fs::read_to_string(thread.ok()?.path().join("schedstat")).ok()?;
        times.split(' ').next()?.parse::<f64>().ok()
    });
    nanoseconds.sum::<f64>() / 1e9
}

fn peak_rss_mib() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<f64>().unwrap() / 1024.0
}
