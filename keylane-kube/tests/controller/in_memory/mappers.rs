//! What a plain `watches` keeps in place of the objects, and that it triggers as a cache would.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::runtime::reflector::ObjectRef;

use super::*;

async fn set_map(lab: &Lab, name: &str, app: &str, node: &str) {
    let mut map = config_map(name);
    map.labels_mut().insert("app".into(), app.into());
    map.data = Some([("node".into(), node.into())].into());
    let maps = Api::<ConfigMap>::namespaced(lab.server.client(), "lab");
    maps.patch(name, &PatchParams::apply("user"), &Patch::Apply(map)).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_mapper_that_scans_the_store_reaches_those_whom_the_old_state_would_name() {
    for is_short_form in [false, true] {
        let (lab, log) = (Lab::with_hosts(3).await, Log::default());
        lab.patch(&name(0), json!({"spec": {"node": "left"}})).await;
        set_map(&lab, "settings", "blue", "left").await;
        let link = lab.link("a");
        fail_next(&link, Verb::List, Fault::DelayReply(2 * SECOND));
        let (builder, maps) = (alone(&link), Api::<ConfigMap>::all(link.client()));
        let store = builder.store();
        let selecting = move |map: &ConfigMap| {
            let selects = |host: &&Arc<Host>| {
                host.spec.image == map.labels()["app"]
                    || host.spec.node == map.data.as_ref().unwrap()["node"]
            };
            Vec::from_iter(
                store.state().iter().filter(selects).map(|it| ObjectRef::from_obj(&**it)),
            )
        };
        let builder = match is_short_form {
            true => builder.watches(maps, Default::default(), move |map| selecting(&map)),
            false => builder.watches_source(Source::new(maps, Default::default()), selecting),
        };
        let _running = log.run(builder, succeed);
        sleep(LEASE).await;
        // These selectors are newer than the state that they match.
        lab.patch(&name(1), json!({"spec": {"image": "blue"}})).await;
        lab.patch(&name(2), json!({"spec": {"image": "green"}})).await;
        sleep(SECOND).await;
        log.take();
        // Host 2 was not there to be named when the map last came.
        lab.patch(&name(2), json!({"spec": {"node": "left"}})).await;
        sleep(SECOND).await;
        log.take();
        set_map(&lab, "settings", "blue", "middle").await;
        sleep(SECOND).await;
        assert_eq!(log.take().len(), 3, "{is_short_form}");
        for (app, triggered) in [("green", vec![1, 2]), ("red", vec![2]), ("grey", vec![])] {
            set_map(&lab, "settings", app, "right").await;
            sleep(SECOND).await;
            let mut runs = log.take();
            runs.sort();
            assert_eq!(runs, Vec::from_iter(triggered.into_iter().map(name)), "{is_short_form}");
        }
    }
}

#[test]
fn a_plain_watches_keeps_neither_the_objects_nor_an_answer_for_each() {
    const MAPS: usize = 200;
    let runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = { runtime }.enable_time().start_paused(true).build().unwrap();
    let lab = runtime.block_on(async {
        let lab = Lab::with_hosts(0).await;
        for number in 0..MAPS {
            set_map(&lab, &name(number), "blue", &"x".repeat(20_000)).await;
        }
        lab
    });
    let (mapped, mut running) = (Log::default(), None);
    let calls = mapped.clone();
    let everybody = move |_| {
        calls.push("");
        (0..500).map(|number| ObjectRef::new(&name(number)).within("lab"))
    };
    let allocated = allocation_counter::measure(|| {
        runtime.block_on(async {
            let link = lab.link("a");
            let maps = Api::<ConfigMap>::all(link.client());
            let builder = alone(&link).watches(maps, Default::default(), everybody);
            let controller = builder.build().unwrap();
            running = Some(controller.handle());
            tokio::spawn(controller.run(|host, _| succeed(host), Arc::new(())));
            sleep(LEASE).await;
        });
    });
    assert!(running.unwrap().health().synced && mapped.len() == MAPS);
    let each = allocated.bytes_current as usize / MAPS;
    assert!(each < 3000, "{each} bytes for each object");
}
