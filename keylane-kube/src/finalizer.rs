//! Cleanup that must happen before an object goes.

use std::fmt::Debug;
use std::sync::Arc;

use keylane::{Action, Outcome};
use kube::api::{Patch, PatchParams};
use kube::runtime::finalizer::{Error, Event};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::path::ResourcePath;
use crate::writes;

const REQUEUED: &str = "the cleanup returned a requeue, so the finalizer stays: \
                        return Action::done() if it has finished, or advance_after to poll";

/// Reconciles `object` under the finalizer `name`, so that it is not deleted until its cleanup is done.
///
/// This is [kube's helper](kube::runtime::finalizer()) on this crate's [`Action`], with the same
/// arguments, [`Event`] and [`Error`]. `api` has to be for the object's namespace, and needs the verb
/// `patch`.
///
/// | The object | `reconcile` gets | The finalizer |
/// |---|---|---|
/// | is live | `Event::Apply` | is added first, if it is missing |
/// | is being deleted, and has the finalizer | `Event::Cleanup` | is removed if that returns [`Action::done`] |
/// | is being deleted, and lacks it | no call | |
///
/// It differs from kube's in two ways:
///
/// - **Any other action keeps the finalizer.** So a cleanup can take many runs, poll, or wait for a
///   slot. Poll with `advance_after`. A `requeue_after` means "finished" to kube's helper and "not yet"
///   everywhere else, and a finalizer that goes too soon cannot be put back. So it keeps the finalizer
///   and its delay, and is an error in the log, [`explain`](crate::Handle::explain) and the metrics.
/// - `Apply` follows in the run that adds the finalizer, so no predicate has to let that write through.
///
/// No `Apply` follows a `Cleanup`, on any replica. A cleanup may still be called again after it has
/// succeeded, as after a crash, or without an `Apply` before it.
///
/// ```no_run
/// use std::sync::Arc;
/// use k8s_openapi::api::core::v1::Node;
/// use keylane_kube::{Action, finalizer};
/// use kube::{Api, runtime::finalizer::{Error, Event}};
/// # async fn register(_: &Node) -> kube::Result<()> { Ok(()) }
/// # async fn deregister(_: &Node) -> kube::Result<()> { Ok(()) }
///
/// async fn reconcile(node: Arc<Node>, nodes: Arc<Api<Node>>) -> Result<Action, Error<kube::Error>> {
///     finalizer(&nodes, "example.com/inventory", node, async |event| {
///         match event {
///             Event::Apply(node) => register(&node).await?,
///             Event::Cleanup(node) => deregister(&node).await?,
///         }
///         Ok(Action::done())
///     })
///     .await
/// }
/// ```
///
/// kube's [`Error`] holds only a `std::error::Error`, which an `anyhow::Error` is not. Wrap one in
/// `io::Error::other`, which keeps its text and its causes:
///
/// ```no_run
/// # use std::sync::Arc;
/// # use k8s_openapi::api::core::v1::Node;
/// # use keylane_kube::{Action, finalizer};
/// # use kube::{Api, runtime::finalizer::Event};
/// # async fn handle(_: Event<Node>) -> anyhow::Result<Action> { Ok(Action::done()) }
/// async fn reconcile(node: Arc<Node>, nodes: Arc<Api<Node>>) -> anyhow::Result<Action> {
///     let handle = async |event| handle(event).await.map_err(std::io::Error::other);
///     Ok(finalizer(&nodes, "example.com/inventory", node, handle).await?)
/// }
/// ```
///
/// # Errors
///
/// If `reconcile` fails, or the server refuses to add or remove the finalizer. An object that has
/// changed since it was cached is no error: it gets [`Action::retry`].
pub async fn finalizer<K, Fut, E>(
    api: &Api<K>,
    name: &str,
    mut object: Arc<K>,
    reconcile: impl FnOnce(Event<K>) -> Fut,
) -> Result<Action, Error<E>>
where
    K: Resource + Clone + DeserializeOwned + Debug,
    Fut: Future<Output = Result<Action, E>>,
    E: std::error::Error + 'static,
{
    let object_name = object.meta().name.clone().ok_or(Error::UnnamedObject)?;
    let position = object.finalizers().iter().position(|it| it == name);
    if object.meta().deletion_timestamp.is_none() {
        if position.is_none() {
            // With the version, `Apply` gets the cached state and not one that a limit has yet to see.
            let finalizers = [object.finalizers(), &[name.to_owned()]].concat();
            let metadata =
                json!({"resourceVersion": object.resource_version(), "finalizers": finalizers});
            object =
                match write(api, &object_name, Patch::Merge(json!({"metadata": metadata}))).await {
                    Ok(written) => Arc::new(written),
                    Err(kube::Error::Api(status)) if status.code == 409 => {
                        return Ok(Action::retry()
                            .because("the object changed before its finalizer was added"));
                    }
                    Err(error) => return Err(Error::AddFinalizer(error)),
                };
        }
        return reconcile(Event::Apply(object)).await.map_err(Error::ApplyFailed);
    }

    let (Some(position), uid) = (position, object.uid()) else { return Ok(Action::done()) };
    let action = reconcile(Event::Cleanup(object)).await.map_err(Error::CleanupFailed)?;
    if action.outcome() == Outcome::Requeue {
        return Ok(action.after_error(REQUEUED));
    }
    if action.outcome() != Outcome::Done {
        return Ok(action);
    }
    // No version here, because the cleanup may have written the object. The tests keep us from
    // removing another's finalizer, or that of a successor.
    let path = format!("/metadata/finalizers/{position}");
    let operations = json!([
        {"op": "test", "path": "/metadata/uid", "value": uid},
        {"op": "test", "path": path, "value": name},
        {"op": "remove", "path": path},
    ]);
    let patch = Patch::Json(serde_json::from_value(operations).expect("a valid JSON patch"));
    match write(api, &object_name, patch).await {
        Ok(_) => Ok(action),
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(action),
        // That is how a failed test is answered, as when another finalizer has gone meanwhile.
        Err(kube::Error::Api(status)) if status.code == 422 => {
            Ok(Action::retry()
                .because(format!("cannot remove the finalizer yet: {}", status.message)))
        }
        Err(error) => Err(Error::RemoveFinalizer(error)),
    }
}

async fn write<K>(api: &Api<K>, name: &str, patch: Patch<serde_json::Value>) -> kube::Result<K>
where
    K: Resource + Clone + DeserializeOwned + Debug,
{
    let written = api.patch(name, &PatchParams::default(), &patch).await?;
    if let Some(path) = ResourcePath::parse(api.resource_url()) {
        writes::report(path.group, path.plural, written.meta());
    }
    Ok(written)
}
