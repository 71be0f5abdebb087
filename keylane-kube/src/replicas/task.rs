//! Waiting for a background task.

use super::Error;

/// The outcome of one of our tasks, none of which is ever aborted.
pub(super) async fn joined<T>(task: tokio::task::JoinHandle<Result<T, Error>>) -> Result<T, Error> {
    match task.await {
        Err(stopped) if stopped.is_panic() => std::panic::resume_unwind(stopped.into_panic()),
        outcome => outcome.unwrap_or(Err(Error::RuntimeShutDown)),
    }
}
