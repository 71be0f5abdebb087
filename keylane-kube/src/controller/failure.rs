//! What becomes of a reconciler's error.

use std::borrow::Cow;
use std::convert::Infallible;
use std::error::Error;
use std::fmt::Write;
use std::iter::successors;
use std::ops::DerefMut;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use keylane::{Action, Outcome};

/// Makes one reconciler of `reconcile` and a `policy` that says what follows each of its errors.
/// Give it to [`Controller::run`](crate::Controller::run) or [`Manager::add`](crate::Manager::add).
///
/// The policy gets the object, the error and the context. It is async, so it can record an Event.
/// It runs within the reconcile, under the same timeout, and does not hear of a panic or a timeout.
///
/// Whatever it returns, the error is logged with its causes, counts as a failure, and shows in
/// [`explain`](crate::Handle::explain) and the metrics.
///
/// | The policy returns | The next try comes | [News](crate::triggers) |
/// |---|---|---|
/// | [`Action::retry`] | after the object's backoff | cuts that short |
/// | [`Action::requeue_after`] | after that delay, plus jitter | cuts that short |
/// | [`Action::retry_after`] | no sooner than that delay, as for a `Retry-After` | waits too |
/// | [`Action::give_up`], [`Action::done`] | at the next trigger | runs it at once |
///
/// A reconciler that writes a new status as it fails is its own next trigger. So while the policy
/// gives up on an object again and again, its runs are spaced by the queue's backoff, up to 10 s.
/// For no second run at all, leave such writes out with a [`predicate`](crate::Source::predicate).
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
/// The error may be any that [`Controller::run`](crate::Controller::run) takes.
pub fn with_error_policy<K, Ctx, E, Form, Fut, PolicyFut>(
    reconcile: impl Fn(Arc<K>, Arc<Ctx>) -> Fut + Send + Sync + 'static,
    policy: impl Fn(Arc<K>, E, Arc<Ctx>) -> PolicyFut + Send + Sync + 'static,
) -> impl Fn(Arc<K>, Arc<Ctx>) -> BoxFuture<'static, Result<Action, Infallible>> + Send + Sync + 'static
where
    K: Send + Sync + 'static,
    Ctx: Send + Sync + ?Sized + 'static,
    E: AnyError<Form> + 'static,
    Fut: Future<Output = Result<Action, E>> + Send + 'static,
    PolicyFut: Future<Output = Action> + Send + 'static,
{
    let policy = Arc::new(policy);
    move |object, context| {
        let (run, policy) = (reconcile(object.clone(), context.clone()), policy.clone());
        async move {
            let (text, decision) = match run.await {
                Ok(action) => return Ok(action),
                Err(error) => (error.with_causes(), policy(object, error, context)),
            };
            let mut action = decision.await;
            // The queue would take a `done` for a success, and not space the runs that follow it.
            if action.outcome() == Outcome::Done {
                let reason = action.reason().map(str::to_owned);
                action = reason.into_iter().fold(Action::give_up(), Action::because);
            }
            Ok(action.after_error(text))
        }
        .boxed()
    }
}

/// An error whose causes can be read: the one bound on whatever a user's function fails with.
///
/// No standard bound will do. `Display` does not lead to the causes, `Error` leaves out `anyhow`,
/// and `Into<Box<dyn Error>>` consumes the error that a policy is still to get. `Form` only keeps
/// the implementations from overlapping. Nothing exports this, so it can accept more types later.
#[diagnostic::on_unimplemented(
    message = "a controller cannot take `{Self}` as an error",
    note = "implement `std::error::Error` for it"
)]
pub trait AnyError<Form> {
    fn with_causes(&self) -> String;
}

pub enum Standard {}
pub enum Boxed {}
pub enum BoxedSend {}
pub enum BoxedLocal {}
pub enum Text {}

impl<E: Error + 'static> AnyError<Standard> for E {
    fn with_causes(&self) -> String {
        with_causes(self)
    }
}

/// With `Deref` alone, an `Arc<dyn Error>` would have two forms.
macro_rules! boxed {
    ($($form:ty: $target:ty),*) => {$(
        impl<E: DerefMut<Target = $target>> AnyError<$form> for E {
            fn with_causes(&self) -> String {
                with_causes(&**self)
            }
        }
    )*};
}

boxed!(Boxed: dyn Error + Send + Sync, BoxedSend: dyn Error + Send, BoxedLocal: dyn Error);

macro_rules! text {
    ($($text:ty),*) => {$(
        impl AnyError<Text> for $text {
            fn with_causes(&self) -> String {
                self.to_string()
            }
        }
    )*};
}

text!(String, &str, Cow<'_, str>);

fn with_causes(error: &(dyn Error + 'static)) -> String {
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
