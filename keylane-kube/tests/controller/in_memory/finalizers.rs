//! A finalizer that cannot be removed, or that nothing will remove.

use keylane_kube::finalizer;

use super::*;

const FINALIZER: &str = "keylane.example/test";

fn with_finalizer(builder: ControllerBuilder<Host>, api: Api<Host>) -> Running {
    Log::default().run(builder, move |host| {
        let api = api.clone();
        async move {
            Ok(finalizer(&api, FINALIZER, host, async |_| Ok::<_, kube::Error>(Action::done()))
                .await?)
        }
    })
}

#[tokio::test(start_paused = true)]
async fn a_finalizer_that_cannot_be_removed_is_an_error_that_names_the_cause() {
    for way in ["422", "404", "all", "elsewhere"] {
        let (lab, name) = (Lab::with_hosts(0).await, format!("terminating-{way}"));
        let (link, warnings) = (lab.link("a"), Log::of_warnings(&format!("Host lab/{name}")));
        lab.create(&name).await;
        lab.patch(&name, json!({"metadata": {"finalizers": [FINALIZER]}})).await;
        lab.delete(&name).await;
        let (api, cause) = match way {
            "all" => (Api::all(link.client()), "use Api::namespaced"),
            "elsewhere" => (Api::namespaced(link.client(), "other"), "use Api::namespaced"),
            code => {
                fail_all(&link, Verb::Patch, Fault::Refuse(code.parse().unwrap()));
                (hosts(&link), "an injected fault")
            }
        };
        let running = with_finalizer(alone(&link), api);
        sleep(LEASE).await;
        assert!(warnings.entries()[0].contains(cause), "{:?}", warnings.entries());
        let key = running.handle.find(Some("lab"), &name).unwrap();
        assert!(running.handle.explain(&key).unwrap().to_string().contains(cause), "{way}");
    }
}

#[tokio::test(start_paused = true)]
async fn only_an_object_that_leaves_the_selector_with_our_finalizer_is_warned_of() {
    let (lab, warnings) = (Lab::with_hosts(0).await, Log::of_warnings("lab/selected-"));
    for name in ["selected-leaves", "selected-released", "selected-deleted"] {
        lab.create(name).await;
    }
    let link = lab.link("a");
    let builder = Controller::builder(hosts(&link), watcher::Config::default().labels("watched"));
    let running = with_finalizer(builder, hosts(&link));
    sleep(SECOND).await;
    lab.patch("selected-leaves", json!({"metadata": {"labels": null}})).await;
    let released = json!({"metadata": {"labels": null, "finalizers": ["another.example/a"]}});
    lab.patch("selected-released", released).await;
    lab.delete("selected-deleted").await;
    sleep(LEASE).await;
    assert!(running.store.is_empty());
    let warnings = warnings.take();
    assert!(
        matches!(&warnings[..], [only] if only.contains("selected-leaves") && only.contains(FINALIZER)),
        "{warnings:?}"
    );
}
