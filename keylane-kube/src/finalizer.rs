//! Cleanup that must happen before an object goes.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::sync::Arc;

use futures::FutureExt;
use keylane::{Action, Outcome, superseded};
use kube::api::{ListParams, Patch, PatchParams};
use kube::runtime::finalizer::{Error, Event};
use kube::{Api, Resource, ResourceExt};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::ObjectKey;
use crate::path::ResourcePath;
use crate::selector::name_selector;
use crate::writes;

const REQUEUED: &str = "the cleanup returned a requeue, so the finalizer stays: \
                        return Action::done() if it has finished, or advance_after to poll";

/// The finalizers that one controller's reconciles have used.
pub(crate) type Finalizers = Arc<Mutex<BTreeSet<String>>>;

tokio::task_local! {
    pub(crate) static USED: Finalizers;
}

/// Reconciles `object` under the finalizer `name`, so that it is not deleted until its cleanup is
/// done.
///
/// This is [kube's helper](kube::runtime::finalizer()) on this crate's [`Action`], with the same
/// arguments, [`Event`] and [`Error`]. `api` has to be for the object's namespace, and needs the
/// verb `patch`.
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
///   slot. Poll with `advance_after`. A `requeue_after` means "finished" to kube's helper and "not
///   yet" everywhere else, and a finalizer that goes too soon cannot be put back. So it keeps the
///   finalizer and its delay, and is an error in the log, [`explain`](crate::Handle::explain) and
///   the metrics.
/// - `Apply` follows in the run that adds the finalizer, so no predicate has to let that write
///   through.
///
/// An object that leaves the watch's selectors keeps the finalizer, and nothing will remove it. The
/// controller logs a warning that names it.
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
/// If `reconcile` fails, the server refuses to add or remove the finalizer, or `api` is not for the
/// object's namespace. An object that has changed since it was cached is no error: it gets
/// [`Action::retry`].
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
    object.meta().name.as_ref().ok_or(Error::UnnamedObject)?;
    let key = ObjectKey::of(&*object);
    _ = USED.try_with(|used| _ = used.lock().insert(name.to_owned()));
    let position = object.finalizers().iter().position(|it| it == name);
    if object.meta().deletion_timestamp.is_none() {
        if position.is_none() {
            // With the version, `Apply` gets the cached state and not one that a limit has yet to
            // see.
            let finalizers = [object.finalizers(), &[name.to_owned()]].concat();
            let metadata =
                json!({"resourceVersion": object.resource_version(), "finalizers": finalizers});
            object = match write(api, &key, Patch::Merge(json!({"metadata": metadata}))).await {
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
    // It may have stopped early for that reason. The add that has superseded it brings the next
    // run.
    if superseded().now_or_never().is_some() {
        return Ok(action.because("the cleanup was superseded, and is repeated"));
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
    let error = match write(api, &key, patch).await {
        Ok(_) => return Ok(action),
        Err(error) => error,
    };
    // A test that fails gets a 422, and an object that is gone a 404. But so do an object that a
    // webhook or its schema refuses, and a path that the server does not know.
    if let kube::Error::Api(status) = &error
        && matches!(status.code, 404 | 422)
    {
        match position_on_server(api, &key, name).await {
            Ok(None) if status.code == 404 => return Ok(action),
            Ok(now) if now != Some(position) => {
                return Ok(
                    Action::retry().because("the object changed before its finalizer was removed")
                );
            }
            // With no answer, only the name in a 404 tells that it is the object that was not
            // found.
            Err(_) if is_not_found(&error, &key) => return Ok(action),
            _ => {}
        }
    }
    Err(Error::RemoveFinalizer(error))
}

fn is_not_found(error: &kube::Error, key: &ObjectKey) -> bool {
    let kube::Error::Api(status) = error else { return false };
    status.code == 404 && status.details.as_ref().is_some_and(|it| it.name == key.name())
}

/// Lists instead of getting, which a controller is sure to be allowed.
async fn position_on_server<K>(
    api: &Api<K>,
    key: &ObjectKey,
    name: &str,
) -> kube::Result<Option<usize>>
where
    K: Resource + Clone + DeserializeOwned + Debug,
{
    let found =
        api.list_metadata(&ListParams::default().fields(&name_selector(key.name()))).await?;
    let object = found.items.iter().find(|object| key.has_uid_of(*object));
    Ok(object.and_then(|object| object.finalizers().iter().position(|it| it == name)))
}

async fn write<K>(api: &Api<K>, key: &ObjectKey, patch: Patch<serde_json::Value>) -> kube::Result<K>
where
    K: Resource + Clone + DeserializeOwned + Debug,
{
    // The server would answer with a 404, as if the object were gone.
    if key.namespace().is_some() && api.namespace() != key.namespace() {
        let path = api.resource_url();
        let message = format!(
            "{key} cannot be written through {path}: use Api::namespaced, with its namespace"
        );
        return Err(kube::Error::Service(message.into()));
    }
    let written = api.patch(key.name(), &PatchParams::default(), &patch).await?;
    if let Some(path) = ResourcePath::parse(api.resource_url()) {
        writes::report(path.group, path.plural, written.meta());
    }
    Ok(written)
}
