//! Sends the same generated requests to kube-apiserver and to the server in memory, and compares the
//! replies. The one in memory may refuse a request by name, and may not answer it differently.
//!
//! `KEYLANE_SEEDS=0..1000` picks the seeds, and `KEYLANE_SEEDS=17` just one.

mod garbage;
mod generate;
mod samples;
#[path = "../support/seeds.rs"]
mod seeds;
mod side;
#[path = "../support/mod.rs"]
mod support;

use std::collections::BTreeMap;

use fastrand::Rng;
use futures::{StreamExt, stream};
use keylane_kube::testing::ApiServer;
use kube::Client;
use serde_json::{Value, json};

use self::generate::Generator;
use self::samples::Sample;
use self::side::{Call, Side, first_difference};
use self::support::Cluster;

const REQUESTS_PER_SEED: usize = 50;

async fn real_server() -> Client {
    let mut config = Cluster::shared().await.config().await;
    config.default_retry = false;
    let client = Client::try_from(config).unwrap();
    samples::install(&client, &["Typed", "Plain", "Global", "Assumed"]).await;
    client
}

async fn server_in_memory() -> Client {
    let client = ApiServer::new().client();
    samples::install(&client, &["Typed", "Plain", "Global"]).await;
    client
}

/// `None` if the servers have parted only because their clocks tick at different moments.
type Difference = Option<String>;

/// One seed's requests, which are all about one kind.
struct Trial<'a> {
    sample: &'a Sample,
    in_memory: Side,
    real: Side,
    transcript: Vec<String>,
    /// By method and status code.
    counts: BTreeMap<String, usize>,
}

impl Trial<'_> {
    /// Each side makes the request from the UIDs and versions that it has been shown itself.
    async fn both(&mut self, make: impl Fn(&Side) -> Call) -> Result<(), Difference> {
        let call = make(&self.in_memory);
        let ours = self.in_memory.send(&call).await;
        if ours.is_refusal_by_name {
            *self.counts.entry("refused by name".into()).or_default() += 1;
            return Ok(());
        }
        let theirs = self.real.send(&make(&self.real)).await;
        *self.counts.entry(format!("{} {}", call.method, theirs.code)).or_default() += 1;
        self.transcript.push(format!("{call} => {}", theirs.code));
        let Some(difference) = first_difference(&ours.comparable, &theirs.comparable) else {
            return Ok(());
        };
        if difference.contains("resourceVersion")
            && ours.has_only_new_times != theirs.has_only_new_times
        {
            *self.counts.entry("ended by the clock".into()).or_default() += 1;
            return Err(None);
        }
        Err(Some(format!("{difference}\n  in memory: {}\n  real: {}", ours.text, theirs.text)))
    }

    async fn run(&mut self, mut rng: Rng) -> Result<(), Difference> {
        let sample = self.sample;
        let namespace = |side: &Side| json!({"metadata": {"name": side.namespace}});
        self.both(|side| Call::new("POST", "/api/v1/namespaces", namespace(side))).await?;
        self.both(|side| side.marker(sample, "first")).await?;
        for _ in 0..REQUESTS_PER_SEED {
            let rng = rng.fork();
            self.both(|side| Generator { sample, side, rng: rng.clone() }.call()).await?;
        }
        self.both(|side| side.marker(sample, "last")).await?;
        for selector in ["", "&labelSelector=tier%3Dweb"] {
            let ours = self.in_memory.events(sample, selector).await;
            let theirs = self.real.events(sample, selector).await;
            if let Some(difference) = first_difference(&ours, &theirs) {
                return Err(Some(format!("in the events of a watch{selector}, {difference}")));
            }
        }
        Ok(())
    }
}

#[tokio::test]
#[ignore = "needs test-cluster"]
async fn generated_requests_get_the_same_replies() {
    let (real, samples, run) = (real_server().await, samples::all(), fastrand::u32(..));
    for sample in &samples {
        sample.wait_for_watch_cache(&real).await;
    }
    let trial = async |seed: u64| {
        let (sample, namespace) =
            (&samples[seed as usize % samples.len()], format!("d{run:x}-{seed}"));
        let mut trial = Trial {
            sample,
            in_memory: Side::new(server_in_memory().await, &namespace),
            real: Side::new(real.clone(), &namespace),
            transcript: Vec::new(),
            counts: BTreeMap::new(),
        };
        let outcome = trial.run(Rng::with_seed(seed)).await;
        trial.real.clean_up(sample).await;
        let failure = outcome.err().flatten().map(|difference| {
            format!("{}\nseed {seed}, {}: {difference}", trial.transcript.join("\n"), sample.kind)
        });
        (trial.counts, failure)
    };
    let seeds = seeds::chosen().unwrap_or(0..4 * samples.len() as u64);
    let outcomes: Vec<_> = stream::iter(seeds).map(trial).buffered(4).collect().await;
    let (mut counts, mut failures) = (BTreeMap::<String, usize>::new(), Vec::new());
    for (own, failure) in outcomes {
        own.into_iter().for_each(|(what, count)| *counts.entry(what).or_default() += count);
        failures.extend(failure);
    }
    println!("{} requests: {counts:#?}", counts.values().sum::<usize>());
    assert!(failures.is_empty(), "{} seeds differ:\n{}", failures.len(), failures.join("\n\n"));

    if seeds::chosen().is_none() {
        let expected = "POST 201,POST 400,POST 405,POST 409,POST 422,POST 500,PUT 200,PUT 201,\
            PUT 400,PUT 404,PUT 409,PUT 422,PATCH 200,PATCH 201,PATCH 400,PATCH 409,PATCH 422,\
            DELETE 200,DELETE 404,DELETE 409,GET 200,GET 400,GET 404";
        expected.split(',').for_each(|it| assert!(counts.contains_key(it), "no seed had a {it}"));
        let refused = counts.get("refused by name").copied().unwrap_or(0);
        assert!(refused * 20 < counts.values().sum(), "it refuses over a twentieth by name");
    }
}

#[tokio::test]
#[ignore = "needs test-cluster"]
async fn discovery_says_of_each_kind_what_the_real_one_does() {
    let (real, in_memory) = (real_server().await, server_in_memory().await);
    let get = async |client: &Client, path: &str| {
        client.request::<Value>(http::Request::get(path).body(vec![]).unwrap()).await.unwrap()
    };
    let mut paths = vec!["/api/v1".to_owned()];
    for group in in_memory.list_api_groups().await.unwrap().groups {
        paths.extend(group.versions.iter().map(|it| format!("/apis/{}", it.group_version)));
    }
    let samples = samples::all();
    for path in paths {
        let (ours, theirs) = (get(&in_memory, &path).await, get(&real, &path).await);
        for ours in ours["resources"].as_array().unwrap() {
            let mut theirs = theirs["resources"].as_array().unwrap().iter();
            let theirs = theirs.find(|it| it["name"] == ours["name"]).expect("the real one has it");
            for field in ["kind", "singularName", "namespaced", "shortNames"] {
                assert_eq!(ours[field], theirs[field], "{field} of {ours}");
            }
            let [our_verbs, their_verbs] = [ours, theirs].map(|it| {
                let mut verbs = it["verbs"].as_array().unwrap().clone();
                verbs.sort_by_key(Value::to_string);
                verbs
            });
            assert_eq!(our_verbs, their_verbs, "{ours}");
            let is_sampled = samples.iter().any(|it| ours["kind"] == it.kind);
            assert!(
                is_sampled || ours["kind"] == "CustomResourceDefinition",
                "no sample of {ours}"
            );
        }
    }
}
