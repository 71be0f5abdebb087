//! What becomes of a reconciler's error.

use std::any::Any;
use std::convert::Infallible;
use std::error::Error;
use std::fmt::{Display, Write};
use std::iter::successors;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use keylane::Action;
use tower::BoxError;

/// Makes one reconciler of `reconcile` and a `policy` that says what follows each of its errors. Give
/// it to [`Controller::run`](crate::Controller::run) or [`Manager::add`](crate::Manager::add).
///
/// The policy gets the object, the error and the context. It is async, so it can record an Event. It
/// runs within the reconcile, under the same timeout, and does not hear of a panic or a timeout.
///
/// Whatever it returns, the error is logged with its causes, counts as a failure, and shows in
/// [`explain`](crate::Handle::explain) and the metrics.
///
/// | The policy returns | The next try comes | A new spec |
/// |---|---|---|
/// | [`Action::retry`] | after the object's backoff | cuts that short |
/// | [`Action::requeue_after`] | after that delay, plus jitter | cuts that short |
/// | [`Action::retry_after`] | no sooner than that delay, as for a `Retry-After` | waits too |
/// | [`Action::give_up`] | at the next trigger | |
///
/// ```no_run
/// use std::{sync::Arc, time::Duration};
/// use k8s_openapi::api::core::v1::Pod;
/// use keylane_kube::{Action, Controller, with_error_policy};
/// use kube::Resource;
/// use kube::runtime::events::{Event, EventType, Recorder};
/// # async fn reconcile(_: Arc<Pod>, _: Arc<Recorder>) -> kube::Result<Action> { Ok(Action::done()) }
///
/// async fn error_policy(pod: Arc<Pod>, error: kube::Error, events: Arc<Recorder>) -> Action {
///     let event = Event {
///         type_: EventType::Warning,
///         reason: "Failed".into(),
///         note: Some(error.to_string()),
///         action: "Reconcile".into(),
///         secondary: None,
///     };
///     _ = events.publish(&event, &pod.object_ref(&())).await;
///     match error {
///         kube::Error::Api(status) if status.code == 403 => Action::requeue_after(Duration::from_secs(300)),
///         _ => Action::retry(),
///     }
/// }
///
/// # async fn operate(controller: Controller<Pod>, events: Arc<Recorder>) -> Result<(), keylane_kube::Error> {
/// controller.run(with_error_policy(reconcile, error_policy), events).await
/// # }
/// ```
///
/// As in kube-runtime, the error has to be a `std::error::Error`. With `anyhow`, match on it in the
/// reconciler, and return an action with [`after_error`](Action::after_error).
pub fn with_error_policy<K, Ctx, E, Fut, PolicyFut>(
    reconcile: impl Fn(Arc<K>, Arc<Ctx>) -> Fut + Send + Sync + 'static,
    policy: impl Fn(Arc<K>, E, Arc<Ctx>) -> PolicyFut + Send + Sync + 'static,
) -> impl Fn(Arc<K>, Arc<Ctx>) -> BoxFuture<'static, Result<Action, Infallible>> + Send + Sync + 'static
where
    K: Send + Sync + 'static,
    Ctx: Send + Sync + ?Sized + 'static,
    E: Error + 'static,
    Fut: Future<Output = Result<Action, E>> + Send + 'static,
    PolicyFut: Future<Output = Action> + Send + 'static,
{
    let policy = Arc::new(policy);
    move |object, context| {
        let (run, policy) = (reconcile(object.clone(), context.clone()), policy.clone());
        async move {
            let (text, decision) = match run.await {
                Ok(action) => return Ok(action),
                Err(error) => (with_causes(&error), policy(object, error, context)),
            };
            Ok(decision.await.after_error(text))
        }
        .boxed()
    }
}

/// The alternate form makes `anyhow` and `eyre` print the causes too.
pub(super) fn describe(error: impl Display) -> String {
    format!("{error:#}")
}

/// `Display` does not tell whether a type has causes, so this knows them for the common ones.
pub(super) fn describe_any<E: Display + 'static>(error: E) -> String {
    let any: &dyn Any = &error;
    match (any.downcast_ref::<kube::Error>(), any.downcast_ref::<BoxError>()) {
        (Some(error), _) => with_causes(error),
        (_, Some(error)) => with_causes(&**error),
        _ => describe(error),
    }
}

pub(super) fn with_causes(error: &(dyn Error + 'static)) -> String {
    let mut text = error.to_string();
    for cause in successors(error.source(), |&cause| cause.source()) {
        // Many errors, kube's among them, already print their source.
        let cause = cause.to_string();
        if !text.contains(&cause) {
            _ = write!(text, ": {cause}");
        }
    }
    text
}
