//! Replies to lists and watches that the server in memory never gives by itself.

use futures::StreamExt;
use http::Response;
use http::header::RETRY_AFTER;
use http_body_util::{BodyExt, BodyStream, StreamBody};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::client::Body;
use kube::client::retry::RetryPolicy;
use kube::{Client, Resource};
use tower::ServiceBuilder;

use super::*;

/// A controller whose requests `answer` may answer, given their query. Like kube's usual client, its own
/// repeats a request that is throttled. The log has `list`, `page` or `watch` for each request for hosts.
fn behind(
    link: &Link,
    config: watcher::Config,
    answer: impl Fn(&str) -> Option<Response<Body>> + Clone + Send + 'static,
) -> (ControllerBuilder<Host>, Log) {
    let (client, requests) = (link.client(), Log::default());
    let log = requests.clone();
    let serve = tower::service_fn(move |request: http::Request<Body>| {
        let (client, query) = (client.clone(), request.uri().query().unwrap_or_default());
        let kind = if query.contains("continue=") { "page" } else { "list" };
        log.push(if query.contains("watch=true") { "watch" } else { kind });
        let answer = answer(query);
        async move {
            match answer {
                Some(answer) => Ok::<_, tower::BoxError>(answer),
                None => Ok(client.send(request).await?),
            }
        }
    });
    let service = ServiceBuilder::new().retry(RetryPolicy::server_retry()).service(serve);
    (Controller::builder(Api::namespaced(Client::new(service, "lab"), "lab"), config), requests)
}

fn reply(code: u16, body: &str) -> Response<Body> {
    Response::builder().status(code).body(body.as_bytes().to_vec().into()).unwrap()
}

fn status(code: u16, message: &str) -> String {
    json!({"kind": "Status", "status": "Failure", "code": code, "message": message}).to_string()
}

fn event(kind: &str, object: &str) -> String {
    format!("{{\"type\":\"{kind}\",\"object\":{object}}}\n")
}

#[tokio::test(start_paused = true)]
async fn a_version_that_cannot_be_watched_is_left_for_a_new_list() {
    let timeout = |cause| json!({"message": "Timeout", "details": {"causes": [cause]}}).to_string();
    let replies = [
        (410, status(410, "too old resource version")),
        (504, timeout(json!({"reason": "ResourceVersionTooLarge"}))),
        (504, timeout(json!({"message": "Too large resource version"}))),
        (410, "<html>gone</html>".to_owned()),
        (400, status(400, "invalid resource version")),
        (504, status(504, "Timeout: Too large resource version: 9, current: 1")),
        (500, status(500, "it cannot be decoded")),
        (200, event("ERROR", &status(500, "it cannot be decoded"))),
        (200, event("ERROR", &status(504, "Too large resource version"))),
        (200, event("ERROR", &status(429, "too many requests"))),
        (200, event("ERROR", "{}")),
        (200, event("MODIFIED", r#"{"metadata":{"name":"no-version"}}"#)),
        (200, "<html>a proxy's page</html>\n".to_owned()),
        (200, r#"{"type":"ADDED","object":{"metad"#.to_owned()),
        (200, String::new()),
    ];
    for (code, body) in replies {
        let (lab, log, what) = (Lab::with_hosts(1).await, Log::default(), format!("{code} {body}"));
        let stuck = format!("resourceVersion={}", lab.server.revision());
        let answer = move |query: &str| {
            let mut reply = reply(code, &body);
            reply.headers_mut().extend((code == 504).then(|| (RETRY_AFTER, 1.into())));
            query.ends_with(&stuck).then_some(reply)
        };
        let (builder, _) = behind(&lab.link("a"), Default::default(), answer);
        let running = log.run(builder, succeed);
        sleep(SECOND / 2).await;
        lab.create("new").await;
        within(LEASE, &what, || log.count("new") == 1).await;
        within(2 * SECOND, &what, || running.handle.health().to_string() == "synced, leading")
            .await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_watch_that_always_closes_at_once_backs_off_lists_again_and_ends_readiness() {
    let lab = Lab::with_hosts(1).await;
    let same = json!({"metadata": {"resourceVersion": lab.server.revision().to_string()}});
    for body in [String::new(), event("BOOKMARK", &same.to_string()), event("UNHEARD_OF", "{}")] {
        let answer = move |query: &str| query.contains("watch=true").then(|| reply(200, &body));
        let (builder, requests) = behind(&lab.link("a"), Default::default(), answer);
        let running = Log::default().run(builder, succeed);
        sleep(40 * SECOND).await;
        assert!(requests.len() <= 12 && requests.count("list") >= 2, "{:?}", requests.entries());
        assert!(!running.handle.health().is_ready());
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_after_is_obeyed_with_or_without_a_lease() {
    for (verb, role) in
        ["list", "watch"].into_iter().flat_map(|it| [(it, None), (it, Some(Role::Election))])
    {
        let link = Lab::with_hosts(1).await.link("a");
        let answer = move |query: &str| {
            let mut refusal = reply(429, "Too many requests, please try again later.");
            refusal.headers_mut().insert(RETRY_AFTER, 30.into());
            (query.contains("watch=true") == (verb == "watch")).then_some(refusal)
        };
        let (builder, requests) = behind(&link, Default::default(), answer);
        let builder = role.into_iter().fold(builder, |builder, role| role.on(builder, &link));
        let running = Log::default().run(builder, succeed);
        sleep(LEASE).await;
        assert!(role.is_none() || !running.handle.health().leading, "it steps down meanwhile");
        sleep(300 * SECOND - LEASE).await;
        assert!((5..=11).contains(&requests.count(verb)), "{role:?} {:?}", requests.entries());
    }
}

#[tokio::test(start_paused = true)]
async fn a_list_whose_pages_always_expire_is_made_in_one_piece() {
    let (lab, log) = (Lab::with_hosts(5).await, Log::default());
    let answer =
        |query: &str| query.contains("continue=").then(|| reply(410, &status(410, "too old")));
    let (builder, requests) =
        behind(&lab.link("a"), watcher::Config::default().page_size(2), answer);
    let _running = log.run(builder, succeed);
    sleep(LEASE).await;
    assert_eq!(
        (log.len(), requests.take()),
        (5, ["list", "page", "list", "watch"].map(String::from).into())
    );
}

#[tokio::test(start_paused = true)]
async fn a_page_that_is_throttled_is_asked_for_again_and_no_other() {
    let (lab, log) = (Lab::with_hosts(3).await, Log::default());
    let start = Instant::now();
    let answer = move |query: &str| {
        (query.contains("continue=") && start.elapsed() < SECOND / 2).then(|| reply(429, ""))
    };
    let (builder, requests) =
        behind(&lab.link("a"), watcher::Config::default().page_size(2), answer);
    let _running = log.run(builder, succeed);
    sleep(LEASE).await;
    assert_eq!(
        (log.len(), requests.take()),
        (3, ["list", "page", "page", "watch"].map(String::from).into())
    );
}

#[tokio::test(start_paused = true)]
async fn a_server_without_streaming_lists_gets_a_plain_one() {
    for (code, body) in [(422, status(422, "sendInitialEvents is forbidden")), (200, String::new())]
    {
        let (lab, log) = (Lab::with_hosts(2).await, Log::default());
        let answer =
            move |query: &str| query.contains("sendInitialEvents").then(|| reply(code, &body));
        let (builder, _) =
            behind(&lab.link("a"), watcher::Config::default().streaming_lists(), answer);
        let running = log.run(builder, succeed);
        sleep(LEASE).await;
        assert_eq!((log.len(), running.handle.health().to_string()), (2, "synced, leading".into()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_list_is_read_whatever_its_layout_and_one_that_is_malformed_is_not_quoted() {
    let host = |name, metadata| {
        format!(
            "{{\n \"metadata\" : {{\"name\": \"{name}\", \"namespace\": \"lab\", \"uid\": \"{name}\"{metadata}}},\n \
             \"spec\": {{\"node\": \"}}\", \"image\": \"\\\"{{\"}} \n}}"
        )
    };
    let items = [host("good", ""), host("bad", r#", "creationTimestamp": "never""#)].join(" ,\n");
    let whole = format!(r#"{{"items": [ {items} ], "metadata": {{"resourceVersion": "1"}}}}"#);
    let malformed = r#"{"items": [{"secret": "not-for-the-log"}, "not-for-the-log"]}"#.to_owned();
    for (body, runs) in [(whole, vec!["good"]), (malformed, vec![])] {
        let (lab, log, leaks) =
            (Lab::with_hosts(0).await, Log::default(), Log::of_warnings("not-for-the-log"));
        let answer = move |query: &str| (!query.contains("watch=true")).then(|| reply(200, &body));
        let running = log.run(behind(&lab.link("a"), Default::default(), answer).0, succeed);
        sleep(SECOND / 2).await;
        let health = running.handle.health();
        assert_eq!(log.take(), runs);
        assert_eq!(health.set_aside.contains_key("Host lab/bad"), !runs.is_empty(), "{health}");
        assert!(leaks.len() == 0 && !health.to_string().contains("not-for-the-log"));
    }
}

#[tokio::test(start_paused = true)]
async fn watches_that_began_together_do_not_reopen_together() {
    let lab = Lab::with_hosts(0).await;
    let source =
        Source::in_namespaces(hosts(&lab.link("a")), Default::default(), (0..50).map(name));
    let _running = Log::default().run(Controller::for_source(source.unwrap()), succeed);
    sleep(60 * SECOND).await;
    let watches = lab.server.requests().into_iter().filter(|it| it.request.verb == Verb::Watch);
    let times = Vec::from_iter(watches.map(|it| it.at));
    assert_eq!(times.len(), 100);
    assert!(times[99] - times[50] > 5 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn children_trigger_on_a_server_that_cannot_send_metadata_alone() {
    let (lab, log) = (Lab::with_hosts(1).await, Log::default());
    let client = lab.link("a").client();
    let serve = tower::service_fn(move |mut request: http::Request<Body>| {
        let (client, accept) = (client.clone(), request.headers_mut().remove("accept").unwrap());
        async move {
            match accept.to_str().unwrap().split(',').any(|it| it == "application/json") {
                true => client.send(request).await,
                false => Ok(reply(406, &status(406, "not acceptable"))),
            }
        }
    });
    let maps = Api::<ConfigMap>::all(Client::new(serve, "lab"));
    let _running = log.run(alone(&lab.link("a")).owns(maps, Default::default()), succeed);
    sleep(SECOND).await;
    let mut child = config_map("child");
    child.owner_references_mut().extend(lab.hosts.get(&name(0)).await.unwrap().owner_ref(&()));
    let maps = Api::namespaced(lab.server.client(), "lab");
    maps.create(&PostParams::default(), &child).await.unwrap();
    within(SECOND, "its owner runs", || log.len() == 2).await;
}

#[tokio::test(start_paused = true)]
async fn a_quiet_watch_works_behind_a_proxy_that_holds_its_headers_back() {
    let (lab, log) = (Lab::with_hosts(1).await, Log::default());
    let link = lab.link("a");
    let client = link.client();
    let serve = tower::service_fn(move |request| {
        let client = client.clone();
        async move {
            let (head, body) = client.send(request).await?.into_parts();
            let (first, rest) = BodyStream::new(body).into_future().await;
            let frames = futures::stream::iter(first).chain(rest);
            let body = StreamBody::new(frames).boxed_unsync();
            Ok::<_, kube::Error>(Response::from_parts(head, body))
        }
    });
    let hosts = Api::namespaced(Client::new(serve, "lab"), "lab");
    let builder = Role::Election.on(Controller::builder(hosts, Default::default()), &link);
    let running = log.run(builder, succeed);
    sleep(LEASE).await;
    for number in 1..4 {
        for _ in 0..100 {
            let health = running.handle.health();
            assert!(health.leading && health.failing_requests.is_empty(), "{health}");
            sleep(SECOND).await;
        }
        lab.create(&name(number)).await;
        within(SECOND, "a new host runs", || log.count(&name(number)) == 1).await;
    }
}

#[tokio::test(start_paused = true)]
async fn watches_are_long_again_soon_after_one_that_got_no_reply() {
    let lab = Lab::with_hosts(1).await;
    let link = lab.link("a");
    fail_next(&link, Verb::Watch, Fault::HangReply);
    let _running = Log::default().run(Role::Election.builder(&link), succeed);
    sleep(50 * SECOND).await;
    let requests = lab.server.requests().into_iter().map(|it| it.request);
    let watches = requests.filter(|it| it.verb == Verb::Watch && it.resource == "hosts");
    assert_eq!(watches.count(), 5, "the first, three short ones and a long one");
}
