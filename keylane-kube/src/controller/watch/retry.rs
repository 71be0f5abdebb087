//! Spaces the tries of a watch that fails, and judges how long others should wait for it.
//!
//! kube's `default_backoff` is reset by the `Init` before each list, so it would never slow a list
//! that keeps failing.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use kube::core::Status;
use kube::runtime::utils::Backoff;
use kube::runtime::watcher::{DefaultBackoff, Error};
use tokio::time::{Instant, sleep, sleep_until};

use super::reply::wait_asked_by;
use super::state::{Refusal, Success, WatchState};
use crate::moment::Moment;

/// How long a watch may fail, or a list be silent, before the work that does not need it goes on.
pub const OUT_OF_REACH_AFTER: Duration = Duration::from_secs(10);

/// The least time between two tries for a kind that is not installed, when somebody waits for one.
const SHORTEST_PAUSE: Duration = Duration::from_millis(200);

pub struct Retry {
    state: Arc<WatchState>,
    backoff: DefaultBackoff,
    /// There has been a 410 since a watch last worked.
    was_gone: bool,
    /// The next watch that works does not reset the backoff.
    keeps_backoff: bool,
    /// When the series of errors began, and when to try again.
    pause: Option<(Instant, Instant)>,
}

impl Retry {
    pub fn new(state: Arc<WatchState>) -> Self {
        let backoff = DefaultBackoff::default();
        Self { state, backoff, was_gone: false, keeps_backoff: false, pause: None }
    }

    /// Records that a watch works.
    pub fn recover(&mut self) {
        self.was_gone = false;
        if !std::mem::take(&mut self.keeps_backoff) {
            self.backoff.reset();
        }
        self.state.succeed(Success::Watch);
    }

    /// Records the error of a try that began at `began`, and has been failing since `time`.
    pub fn fail(&mut self, error: &Error, (began, time): (Moment, Instant), lists_again: bool) {
        let (state, now, status) = (&self.state, Instant::now(), status_of(error));
        let code = status.map(|status| status.code);
        // No replica works until its watch is back, and such a try costs the server next to
        // nothing.
        let pause = if state.lease().is_some() && found_no_server(error) {
            Duration::from_millis(fastrand::u64(1000..2000))
        } else {
            self.backoff.next().unwrap_or_default()
        };
        let ends_with = match error {
            Error::InitialListFailed(_) => Success::List,
            // Routine for a watch that has worked: its revision was compacted, so it lists again.
            _ if code == Some(410) && !self.was_gone => {
                self.was_gone = true;
                // The server has taken a watch request, so an earlier failure to open one lacks
                // only data.
                if !state.is_stalled() {
                    state.let_failure_end_with(Success::Page);
                }
                Success::Page
            }
            _ => {
                // Or a watch that always fails after a moment's work would list without end. The
                // backoff still starts afresh after two quiet minutes.
                self.keeps_backoff |= lists_again && !matches!(error, Error::WatchStartFailed(_));
                Success::Watch
            }
        };
        let refusal = match code {
            Some(403) => Some(Refusal::Forbidden),
            Some(404) => Some(Refusal::NotInstalled(began)),
            _ => None,
        };
        let since = state.fail(time, describe(error), refusal, ends_with);
        if refusal.is_some() {
            state.set_out_of_reach(true);
        }
        let mut resume_at = now + pause;
        match state.max_wait().map(|max_wait| since + max_wait) {
            Some(verdict) if verdict <= now => state.set_stalled(true),
            // Try once more in time, so that the verdict is neither late nor on old evidence.
            Some(verdict) => resume_at = resume_at.min(verdict),
            None => {}
        }
        self.pause =
            Some((since, resume_at.max(now + status.map_or(Duration::ZERO, wait_asked_by))));
    }

    /// Waits out the pause after an error, if there was one.
    pub async fn wait(&mut self) {
        let (Some((since, resume_at)), state) = (self.pause.take(), &self.state) else { return };
        let judge = async |after: Option<Duration>, verdict: fn(&WatchState, bool)| {
            if let Some(time) = after.map(|after| since + after).filter(|time| *time < resume_at) {
                sleep_until(time).await;
                verdict(state, true);
            }
        };
        let pause = async {
            tokio::join!(
                judge(Some(OUT_OF_REACH_AFTER), WatchState::set_out_of_reach),
                judge(state.max_wait(), WatchState::set_stalled),
                sleep_until(resume_at),
            )
        };
        // Only another try can tell a run that the kind is still not there, or that it has come.
        let is_asked_for = async {
            let Some(Refusal::NotInstalled(began)) = state.refusal() else {
                return pending().await;
            };
            sleep(SHORTEST_PAUSE).await;
            state.progress.until_relist_wanted_after(began).await;
        };
        tokio::select! {
            biased;
            _ = pause => {}
            () = is_asked_for => {}
        }
    }
}

pub fn status_of(error: &Error) -> Option<&Status> {
    match error {
        Error::InitialListFailed(kube::Error::Api(status))
        | Error::WatchStartFailed(kube::Error::Api(status))
        | Error::WatchError(status) => Some(status),
        _ => None,
    }
}

/// kube would print a refusal twice, once with every field.
pub fn describe(error: &Error) -> String {
    let Some(Status { code, message, .. }) = status_of(error) else { return error.to_string() };
    let what = if matches!(error, Error::InitialListFailed(_)) { "list" } else { "watch" };
    let hint = if *code == 404 { " (is the kind installed?)" } else { "" };
    match StatusCode::from_u16(*code) {
        Ok(code) => format!("the {what} got {code}{hint}: {message}"),
        Err(_) => format!("the {what} got an error: {message}"),
    }
}

/// Whether a watch request got no answer, or a proxy's.
pub fn found_no_server(error: &Error) -> bool {
    matches!(error, Error::WatchStartFailed(_))
        && status_of(error).is_none_or(|status| matches!(status.code, 502..=504))
}
