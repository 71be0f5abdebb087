//! An API server that refuses requests, behind a client that repeats them as kube's default one does.

use http::{Request, Response};
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use keylane::Adaptive;
use keylane_kube::track_writes;
use kube::Client;
use kube::client::Body;
use kube::client::retry::RetryPolicy;
use parking_lot::Mutex;
use tower::retry::Retry;
use tower::{BoxError, service_fn};

use super::*;

const CALL: Duration = Duration::from_millis(500);
const REFUSAL: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug)]
enum Bound {
    /// So many requests at once.
    Capacity(usize),
    /// So many a second, with a burst of as many.
    Quota(f64),
}

/// Answers the requests for core kinds. Those for hosts go to the server in memory.
struct Throttler {
    bound: Bound,
    in_flight: usize,
    tokens: f64,
    refilled: Instant,
    served: usize,
    refused: Vec<Instant>,
}

impl Throttler {
    fn new(bound: Bound) -> Arc<Mutex<Self>> {
        let (refilled, refused) = (Instant::now(), Vec::new());
        Arc::new(Mutex::new(Self {
            bound,
            in_flight: 0,
            tokens: 0.0,
            refilled,
            served: 0,
            refused,
        }))
    }

    fn admit(&mut self) -> bool {
        let is_admitted = match self.bound {
            Bound::Capacity(most) => self.in_flight < most,
            Bound::Quota(rate) => {
                let since = std::mem::replace(&mut self.refilled, Instant::now()).elapsed();
                self.tokens = rate.min(self.tokens + rate * since.as_secs_f64());
                self.tokens >= 1.0
            }
        };
        if is_admitted {
            (self.in_flight, self.tokens) = (self.in_flight + 1, self.tokens - 1.0);
        } else {
            self.refused.push(Instant::now());
        }
        is_admitted
    }
}

fn throttled_client(lab: &Lab, throttler: &Arc<Mutex<Throttler>>) -> Client {
    let (server, throttler) = (lab.server.client(), throttler.clone());
    let answer = move |request: Request<Body>| {
        let (server, throttler) = (server.clone(), throttler.clone());
        async move {
            if !request.uri().path().starts_with("/api/") {
                return Ok::<_, BoxError>(server.send(request).await?);
            }
            if !throttler.lock().admit() {
                sleep(REFUSAL).await;
                let status = json!({"status": "Failure", "reason": "TooManyRequests", "code": 429});
                let refusal = Response::builder().status(429).header("Retry-After", "1");
                return Ok(refusal.body(status.to_string().into_bytes().into())?);
            }
            sleep(CALL).await;
            let mut throttler = throttler.lock();
            (throttler.in_flight, throttler.served) =
                (throttler.in_flight - 1, throttler.served + 1);
            // The reply is the request, which shows that a repeat has its body.
            Ok(Response::new(request.into_body()))
        }
    };
    track_writes(Client::new(Retry::new(RetryPolicy::server_retry(), service_fn(answer)), "lab"))
}

fn builder(client: &Client) -> ControllerBuilder<Host> {
    Controller::builder(Api::default_namespaced(client.clone()), watcher::Config::default())
}

fn adaptive(client: &Client) -> ControllerBuilder<Host> {
    builder(client).queue(|queue| queue.adaptive(Adaptive::between(1, 256)))
}

async fn write(client: Client, times: usize, then: Action) -> crate::log::Outcome {
    for _ in 0..times {
        let maps = Api::<ConfigMap>::default_namespaced(client.clone());
        let written = maps.replace("map", &PostParams::default(), &config_map("map")).await?;
        assert_eq!(written.name_any(), "map");
    }
    Ok(then)
}

/// 300 hosts that always have work, under an adaptive concurrency.
async fn busy_operator<Fut>(
    bound: Bound,
    reconcile: fn(Client) -> Fut,
) -> (Running, Arc<Mutex<Throttler>>)
where
    Fut: Future<Output = crate::log::Outcome> + Send + 'static,
{
    let (lab, throttler) = (Lab::with_hosts(300).await, Throttler::new(bound));
    let client = throttled_client(&lab, &throttler);
    (Log::default().run(adaptive(&client), move |_| reconcile(client.clone())), throttler)
}

/// Holds the operator to the bounds of the adaptive rule, once it has had time to settle.
async fn assert_settles(throttler: &Mutex<Throttler>) {
    const SPAN: Duration = Duration::from_secs(300);
    sleep(SPAN).await;
    let (served, refused) = {
        let throttler = throttler.lock();
        (throttler.served, throttler.refused.len())
    };
    sleep(SPAN).await;
    let now = throttler.lock();
    let (served, refused) = ((now.served - served) as f64, (now.refused.len() - refused) as f64);
    let possible = match now.bound {
        Bound::Capacity(most) => most as f64 / CALL.as_secs_f64(),
        Bound::Quota(rate) => rate,
    };
    let (used, refused) = (served / SPAN.as_secs_f64() / possible, refused / (served + refused));
    assert!(used >= 0.7 && refused <= 0.05, "{:?}: {used} used, {refused} refused", now.bound);
}

const BOUNDS: [Bound; 2] = [Bound::Capacity(4), Bound::Quota(5.0)];

#[tokio::test(start_paused = true)]
async fn an_adaptive_concurrency_backs_off_from_a_server_that_throttles() {
    for bound in BOUNDS {
        let (_running, throttler) =
            busy_operator(bound, |it| write(it, 1, Action::requeue())).await;
        assert_settles(&throttler).await;
    }
}

#[tokio::test(start_paused = true)]
async fn it_backs_off_if_a_reconcile_makes_several_requests() {
    for bound in [Bound::Capacity(20), Bound::Quota(20.0)] {
        let (_running, throttler) =
            busy_operator(bound, |it| write(it, 3, Action::requeue())).await;
        assert_settles(&throttler).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_that_refuses_everything_gets_only_probes_until_it_is_back() {
    let (_running, throttler) =
        busy_operator(Bound::Capacity(0), |it| write(it, 1, Action::requeue())).await;
    sleep(600 * SECOND).await;
    let refused = throttler.lock().refused.len();
    assert!(refused <= 300, "{refused} requests in the outage");
    throttler.lock().bound = Bound::Capacity(4);
    assert_settles(&throttler).await;
}

/// The times of the requests of one reconcile, which are all refused, and whether it stood aside.
async fn tries<Fut>(
    builder: fn(&Client) -> ControllerBuilder<Host>,
    reconcile: fn(Client) -> Fut,
) -> (Vec<Instant>, bool)
where
    Fut: Future<Output = crate::log::Outcome> + Send + 'static,
{
    let (lab, throttler) = (Lab::with_hosts(1).await, Throttler::new(Bound::Capacity(0)));
    let (client, errors) = (throttled_client(&lab, &throttler), Log::default());
    let log = errors.clone();
    let running = Log::default().run(builder(&client), move |_| {
        let (reconcile, log) = (reconcile(client.clone()), log.clone());
        async move {
            log.push(reconcile.await.unwrap_err().to_string());
            Ok(Action::done())
        }
    });
    sleep(SECOND / 2).await;
    let is_aside = running.handle.stats().aside == 1;
    sleep(HOUR).await;
    assert!(matches!(&errors.entries()[..], [error] if error.contains("TooManyRequests")));
    (throttler.lock().refused.clone(), is_aside)
}

#[tokio::test(start_paused = true)]
async fn a_refused_request_is_repeated_as_by_kube_and_its_run_keeps_its_worker() {
    for builder in [builder as fn(&Client) -> _, adaptive] {
        let (tries, is_aside) = tries(builder, |client| write(client, 1, Action::done())).await;
        assert_eq!((tries.len(), is_aside), (16, false));
        assert!(tries.windows(2).all(|pair| pair[1] - pair[0] >= SECOND));
    }
}

#[tokio::test(start_paused = true)]
async fn an_eviction_that_a_disruption_budget_refuses_is_no_overload() {
    let evict = |client| async {
        Api::<Pod>::default_namespaced(client).evict("web", &Default::default()).await?;
        Ok(Action::done())
    };
    let (tries, is_aside) = tries(adaptive, evict).await;
    assert_eq!((tries.len(), is_aside), (16, false));
}

#[tokio::test(start_paused = true)]
async fn a_write_that_may_have_taken_effect_is_repeated_only_if_that_is_harmless() {
    let (json, merge) = ("application/json-patch+json", "application/merge-patch+json");
    for (method, content_type, code, expected) in [
        ("POST", "application/json", 504, 1),
        ("POST", "application/json", 503, 1),
        ("POST", "application/json", 429, 16),
        ("PATCH", json, 504, 1),
        ("PATCH", merge, 504, 16),
    ] {
        let (lab, tries) = (Lab::with_hosts(1).await, Arc::new(Mutex::new(0)));
        let count = tries.clone();
        let refuse = service_fn(move |_: Request<Body>| {
            *count.lock() += 1;
            std::future::ready(Response::builder().status(code).body(Body::empty()))
        });
        let client = track_writes(Client::new(refuse, "lab"));
        let _running = Log::default().run(
            adaptive(&throttled_client(&lab, &Throttler::new(Bound::Capacity(0)))),
            move |_| {
                let client = client.clone();
                async move {
                    let request =
                        Request::builder().method(method).header("Content-Type", content_type);
                    let request =
                        request.uri("/api/v1/namespaces/lab/configmaps").body(Body::empty());
                    client.send(request.unwrap()).await?;
                    Ok(Action::done())
                }
            },
        );
        sleep(HOUR).await;
        assert_eq!(*tries.lock(), expected, "{method} of {content_type} after a {code}");
    }
}

#[tokio::test(start_paused = true)]
async fn creates_that_are_not_repeated_only_probe_an_outage_too() {
    let (lab, tries) = (Lab::with_hosts(300).await, Arc::new(Mutex::new(0)));
    let count = tries.clone();
    let refuse = service_fn(move |_: Request<Body>| {
        *count.lock() += 1;
        std::future::ready(Response::builder().status(503).body(Body::empty()))
    });
    let maps = Api::<ConfigMap>::default_namespaced(track_writes(Client::new(refuse, "lab")));
    let builder = adaptive(&throttled_client(&lab, &Throttler::new(Bound::Capacity(0))));
    let _running = Log::default().run(builder, move |_| {
        let maps = maps.clone();
        async move {
            maps.create(&PostParams::default(), &config_map("map")).await?;
            Ok(Action::done())
        }
    });
    sleep(600 * SECOND).await;
    let tries = *tries.lock();
    assert!((100..=300).contains(&tries), "{tries} requests in the outage");
}
