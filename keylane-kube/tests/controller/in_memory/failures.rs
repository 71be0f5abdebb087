//! What the log says of a failed reconcile, and a delete that comes during one.

use keylane_kube::{Manager, with_error_policy};

use super::*;

#[derive(Debug, thiserror::Error)]
#[error("cannot provision")]
struct CannotProvision(#[source] std::io::Error);

fn error() -> CannotProvision {
    CannotProvision(std::io::Error::other("the disk is full"))
}

#[tokio::test(start_paused = true)]
async fn a_warning_names_the_object_and_the_causes_of_its_error() {
    for way in ["policy", "manager", "anyhow", "boxed"] {
        let (lab, name) = (Lab::with_hosts(0).await, format!("logged-by-{way}"));
        let warnings = Log::of_warnings(&format!("Host lab/{name}"));
        lab.create(&name).await;
        let (controller, unit) = (alone(&lab.link("a")).build().unwrap(), Arc::new(()));
        let fail = async |_, _| Err(error());
        let task = match way {
            "policy" => tokio::spawn(
                controller.run(with_error_policy(fail, async |_, _, _| Action::retry()), unit),
            ),
            "manager" => tokio::spawn(Manager::new().add(controller, fail, unit).run()),
            "anyhow" => {
                tokio::spawn(controller.run(async |_, _| Err(anyhow::Error::from(error())), unit))
            }
            _ => {
                tokio::spawn(controller.run(async |_, _| Err(tower::BoxError::from(error())), unit))
            }
        };
        sleep(SECOND).await;
        task.abort();
        let line = &warnings.take()[0];
        assert!(line.contains("cannot provision: the disk is full"), "{line}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_delete_during_a_run_overrides_the_delay_that_it_returns() {
    let (lab, log) = (Lab::with_hosts(2).await, Log::default());
    lab.patch(&name(0), json!({"metadata": {"finalizers": ["keylane.example/a"]}})).await;
    let _running = log.run(alone(&lab.link("a")).on_delete(log.deletes()), async |_| {
        sleep(LEASE).await;
        Ok(Action::retry_after(HOUR))
    });
    sleep(SECOND).await;
    lab.delete(&name(0)).await;
    lab.delete(&name(1)).await;
    sleep(HOUR / 2).await;
    assert_eq!([log.count("host-000"), log.count("deleted host-001")], [2, 1]);
}
