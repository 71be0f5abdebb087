//! Lists a collection and then watches it, whatever the server replies.
//!
//! It gives the events of kube's `watcher`, which cannot be used here: that parses a page whole,
//! lists again only after one kind of error, and reopens a watch that closes at once without a
//! pause.
//!
//! | Reply | What follows, after a backoff and any `Retry-After` |
//! |---|---|
//! | A page fails | The same page after a 429, and otherwise a new list: in one piece if its token expired |
//! | A streaming list fails | A plain list |
//! | A watch finds no server, or gets a 429 | The same watch |
//! | A watch gets no reply | The same watch, with a timeout that is shorter than our deadline |
//! | A watch's version is too old, too new or invalid, or its kind is gone | A new list |
//! | An error event, or a line that makes no sense | A new list |
//! | A watch is refused otherwise, or closes at once | The same watch, and a new list after three in a row |
//!
//! A watch that ends after it has worked is reopened at once.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use kube::Resource;
use kube::api::WatchParams;
use kube::core::Status;
use kube::runtime::watcher::{self, Config, Error, Event, InitialListStrategy};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout};

use super::collection::Collection;
use super::parse::Parsed;
use super::reader::{Content, Line, read_line, read_page};
use super::reply::{Lines, no_reply};
use super::retry::{OUT_OF_REACH_AFTER, Retry, found_no_server, status_of};
use super::state::{Success, WatchState};
use crate::moment::Moment;

/// A watch that ends sooner, with no news, has not worked.
const OPEN_LONG_ENOUGH: Duration = Duration::from_secs(1);

/// After so many failures in a row at one version, that version may be the cause.
const MOST_TRIES: u32 = 3;

/// The `timeoutSeconds` of a watch. A connection that is dead but open looks like a quiet cluster
/// until the watch should have ended, so this bounds how long the store can be stale unnoticed. It
/// is drawn anew for each watch, so that those of many namespaces do not keep reopening together.
const WATCH_SECONDS: RangeInclusive<u32> = 45..=55;

/// How many watches are short after one got no reply. Some proxies hold the headers back until
/// there is an event, and then only the end of a quiet watch shows that it works.
const SHORT_WATCHES: u32 = 3;

/// How long after its timeout a silent watch counts as dead.
const SILENCE_MARGIN: Duration = Duration::from_secs(5);

enum Phase {
    BeforeList,
    Page {
        token: Option<String>,
    },
    /// `None` until it is open.
    StreamingList(Option<Lines>),
    BeforeWatch,
    Watch {
        lines: Lines,
        has_worked: bool,
    },
}

pub struct Reflector<T> {
    collection: Collection,
    state: Arc<WatchState>,
    config: Config,
    /// Whether each event is in the store before the next is asked for.
    feeds_store: bool,
    retry: Retry,
    phase: Phase,
    ready: VecDeque<watcher::Result<Event<T>>>,
    /// Where the next watch resumes.
    version: String,
    /// When the latest list or watch was asked for.
    began: (Moment, Instant),
    /// Counts down with each watch, which is short while it stays above zero.
    short_watches: u32,
    /// This and the next two are reset whenever a watch works.
    failed_watches: u32,
    avoids_streaming: bool,
    avoids_pages: bool,
}

impl<T: Resource + DeserializeOwned> Reflector<T> {
    pub fn new(
        collection: Collection,
        state: Arc<WatchState>,
        config: Config,
        feeds_store: bool,
    ) -> Self {
        Self {
            collection: collection.sending_once(),
            retry: Retry::new(state.clone()),
            state,
            config,
            feeds_store,
            phase: Phase::BeforeList,
            ready: VecDeque::new(),
            version: String::new(),
            began: (Moment::now(), Instant::now()),
            short_watches: 0,
            failed_watches: 0,
            avoids_streaming: false,
            avoids_pages: false,
        }
    }

    pub async fn next(&mut self) -> watcher::Result<Event<T>> {
        loop {
            if let Some(event) = self.ready.pop_front() {
                return event;
            }
            self.retry.wait().await;
            self.phase = match std::mem::replace(&mut self.phase, Phase::BeforeList) {
                Phase::BeforeList => self.begin_list(),
                Phase::Page { token } => self.read_page(token).await,
                Phase::StreamingList(lines) => self.read_streaming_list(lines).await,
                Phase::BeforeWatch => self.open_watch().await,
                Phase::Watch { lines, has_worked } => self.read_watch(lines, has_worked).await,
            };
        }
    }

    fn begin_list(&mut self) -> Phase {
        self.state.fingerprints.forget_unstored();
        self.ready.push_back(Ok(Event::Init));
        self.began = (Moment::now(), Instant::now());
        // A streaming list does not show its revision, which a hand-over needs.
        let streams = self.config.initial_list_strategy == InitialListStrategy::StreamingList
            && self.state.lease().is_none()
            && !self.avoids_streaming;
        if streams { Phase::StreamingList(None) } else { Phase::Page { token: None } }
    }

    async fn read_page(&mut self, token: Option<String>) -> Phase {
        let (asked, deadline) = (Instant::now(), self.state.list_deadline());
        let limit = self.config.page_size.filter(|_| !self.avoids_pages);
        let reply = self.collection.page::<T>(limit, token.clone(), deadline);
        let reply = reporting_delay(&self.state, reply).await;
        let error = match reply.and_then(|text| self.take_page(&text)) {
            Ok(next) => return next,
            Err(error) => Error::InitialListFailed(error),
        };
        let was_silent = asked.elapsed() >= deadline;
        if was_silent {
            self.state.allow_lists_twice(deadline);
        }
        let code = status_of(&error).map(|status| status.code);
        // A list that is slower than the compactions would never end.
        self.avoids_pages |= code == Some(410);
        let next = match code {
            Some(429) if token.is_some() => Phase::Page { token },
            _ => Phase::BeforeList,
        };
        self.fail_since(if was_silent { asked } else { Instant::now() }, error, next)
    }

    fn take_page(&mut self, text: &str) -> kube::Result<Phase> {
        let metadata = read_page(text, |parsed, content| {
            self.record_read(&parsed, content);
            self.ready.push_back(parsed.map(Event::InitApply).map_err(|it| it.into_error(false)));
        })?;
        let token = metadata.r#continue.filter(|token| !token.is_empty());
        self.version = metadata.resource_version.unwrap_or_default();
        if token.is_none() && self.version.is_empty() {
            return Err(kube::Error::Service(Error::NoResourceVersion.into()));
        }
        self.state.succeed(Success::Page);
        if token.is_some() {
            return Ok(Phase::Page { token });
        }
        self.end_list(Success::List);
        Ok(Phase::BeforeWatch)
    }

    fn end_list(&mut self, success: Success) {
        self.state.allow_lists_twice(self.began.1.elapsed());
        self.state.succeed(success);
        self.ready.push_back(Ok(Event::InitDone));
    }

    async fn read_streaming_list(&mut self, lines: Option<Lines>) -> Phase {
        let error = match self.try_streaming_list(lines).await {
            Ok(next) => return next,
            Err(error) => error,
        };
        // The server may not know streaming lists.
        self.avoids_streaming = !is_transient(&error);
        self.fail(error, Phase::BeforeList)
    }

    async fn try_streaming_list(&mut self, lines: Option<Lines>) -> watcher::Result<Phase> {
        let Some(mut lines) = lines else {
            let open = self.collection.watch::<T>(self.params(), None, self.state.open_deadline());
            let lines = reporting_delay(&self.state, open).await;
            return Ok(Phase::StreamingList(Some(lines.map_err(Error::WatchStartFailed)?)));
        };
        let deadline = self.state.list_deadline();
        let line = match reporting_delay(&self.state, timeout(deadline, lines.next())).await {
            Ok(Some(Ok(line))) => line,
            Ok(_) => return Err(broken("the streaming list ended early")),
            Err(_) => return Err(Error::WatchFailed(no_reply(deadline))),
        };
        if !self.take_line(&line, true)? {
            return Ok(Phase::StreamingList(Some(lines)));
        }
        self.end_list(Success::Watch);
        Ok(Phase::Watch { lines, has_worked: false })
    }

    fn params(&self) -> WatchParams {
        let Config { timeout, bookmarks, .. } = self.config;
        let timeout = timeout.or_else(|| Some(fastrand::u32(WATCH_SECONDS)));
        WatchParams { timeout, bookmarks, ..WatchParams::default() }
    }

    async fn open_watch(&mut self) -> Phase {
        if let Ok(revision) = self.version.parse() {
            self.state.watched_from.lock().get_or_insert((revision, revision)).1 = revision;
            self.state.requested.notify_one();
            // No event tells the revision of a list or a bookmark.
            if self.feeds_store {
                self.state.progress.reach(revision);
            }
        }
        let (began, deadline) = (Moment::now(), self.state.open_deadline());
        let mut params = self.params();
        self.short_watches = self.short_watches.saturating_sub(1);
        if self.short_watches > 0 {
            params.timeout = Some((deadline.as_secs() / 2).clamp(1, 30) as u32);
        }
        self.began = (began, Instant::now());
        let error = match self.collection.watch::<T>(params, Some(&self.version), deadline).await {
            Ok(lines) => {
                // Its headers were held back until an event, a bookmark or its end.
                if self.short_watches > 0 && self.began.1.elapsed() >= OPEN_LONG_ENOUGH {
                    self.short_watches = SHORT_WATCHES + 1;
                }
                return Phase::Watch { lines, has_worked: false };
            }
            Err(error) => Error::WatchStartFailed(error),
        };
        if self.began.1.elapsed() >= deadline {
            self.short_watches = SHORT_WATCHES + 1;
        }
        match status_of(&error) {
            Some(status) if rules_out_version(status) => self.fail(error, Phase::BeforeList),
            _ if is_transient(&error) => self.fail(error, Phase::BeforeWatch),
            _ => self.fail_at_version(error),
        }
    }

    async fn read_watch(&mut self, mut lines: Lines, has_worked: bool) -> Phase {
        let max_wait = match self.config.timeout.unwrap_or(*WATCH_SECONDS.end()) {
            _ if !has_worked => OPEN_LONG_ENOUGH,
            0 => Duration::MAX,
            seconds => Duration::from_secs(seconds.into()) + SILENCE_MARGIN,
        };
        let line = match timeout(max_wait, lines.next()).await {
            Ok(Some(Ok(line))) => line,
            Err(_) if !has_worked => {
                self.record_working();
                return Phase::Watch { lines, has_worked: true };
            }
            _ if has_worked => return Phase::BeforeWatch,
            // Its headers came only with its end.
            Ok(None) if self.short_watches > 0 && self.began.1.elapsed() >= OPEN_LONG_ENOUGH => {
                self.record_working();
                return Phase::BeforeWatch;
            }
            // One such end is routine, as when a server shuts down.
            _ if self.failed_watches == 0 => {
                self.failed_watches = 1;
                return Phase::BeforeWatch;
            }
            _ => return self.fail_at_version(broken("the watch closes at once")),
        };
        let before = (!has_worked).then(|| self.version.clone());
        match self.take_line(&line, false) {
            Ok(_) if before.is_some_and(|before| before != self.version) => {
                self.record_working();
                Phase::Watch { lines, has_worked: true }
            }
            Ok(_) => Phase::Watch { lines, has_worked },
            Err(error) if status_of(&error).is_some_and(|status| status.code == 429) => {
                self.fail_at_version(error)
            }
            Err(error) => self.fail(error, Phase::BeforeList),
        }
    }

    fn record_working(&mut self) {
        (self.failed_watches, self.avoids_streaming, self.avoids_pages) = (0, false, false);
        self.retry.recover();
    }

    /// Returns whether the line ends a streaming list.
    fn take_line(&mut self, text: &str, is_listing: bool) -> watcher::Result<bool> {
        let (parsed, content, is_delete) = match read_line(text).map_err(Error::WatchFailed)? {
            Line::Change { object, content, is_delete } => (object, content, is_delete),
            Line::Bookmark(object) => {
                let meta = object.meta();
                self.resume_after(meta.resource_version)?;
                let annotations = meta.annotations.unwrap_or_default();
                return Ok(annotations
                    .get("k8s.io/initial-events-end")
                    .is_some_and(|it| it == "true"));
            }
            Line::Error(object) => return Err(Error::WatchError(object.status())),
            // The next watch brings the whole of a line that was cut off.
            Line::Nothing => return Ok(false),
        };
        let event = match (is_listing, is_delete) {
            (true, true) => return Err(broken("a streaming list has a delete in it")),
            (true, false) => Event::InitApply,
            (false, true) => Event::Delete,
            (false, false) => Event::Apply,
        };
        self.record_read(&parsed, content);
        let meta = parsed.as_ref().map_or_else(|unreadable| &unreadable.meta, T::meta);
        self.resume_after(meta.resource_version.clone())?;
        self.ready.push_back(parsed.map(event).map_err(|it| it.into_error(is_delete)));
        Ok(false)
    }

    fn resume_after(&mut self, version: Option<String>) -> watcher::Result<()> {
        self.version = version.filter(|it| !it.is_empty()).ok_or(Error::NoResourceVersion)?;
        Ok(())
    }

    fn record_read(&self, parsed: &Parsed<T>, content: Content) {
        if let Ok(object) = parsed {
            let content = content.filter(|_| !T::metadata_api());
            self.state.fingerprints.record_read(object.meta(), content);
        }
    }

    fn fail_at_version(&mut self, error: Error) -> Phase {
        self.failed_watches += 1;
        let is_last = self.failed_watches.is_multiple_of(MOST_TRIES);
        self.fail(error, if is_last { Phase::BeforeList } else { Phase::BeforeWatch })
    }

    fn fail(&mut self, error: Error, next: Phase) -> Phase {
        self.fail_since(Instant::now(), error, next)
    }

    fn fail_since(&mut self, time: Instant, error: Error, next: Phase) -> Phase {
        self.retry.fail(&error, (self.began.0, time), matches!(next, Phase::BeforeList));
        self.ready.push_back(Err(error));
        next
    }
}

/// Awaits a part of a list, and tells those who wait for that list if it takes long.
async fn reporting_delay<F: Future>(state: &WatchState, reply: F) -> F::Output {
    let mut reply = pin!(reply);
    if let Ok(output) = timeout(OUT_OF_REACH_AFTER, &mut reply).await {
        return output;
    }
    state.set_out_of_reach(true);
    reply.await
}

/// Whether the error is about the server's state, so that a list would only add to its load.
fn is_transient(error: &Error) -> bool {
    found_no_server(error) || status_of(error).is_some_and(|status| status.code == 429)
}

/// A version that is too new, as after etcd was restored, is refused with a timeout.
fn rules_out_version(status: &Status) -> bool {
    const TOO_LARGE: &str = "Too large resource version";
    let mut causes = status.details.iter().flat_map(|details| &details.causes);
    matches!(status.code, 400 | 404 | 410 | 422)
        || status.message.contains(TOO_LARGE)
        || causes.any(|it| it.reason == "ResourceVersionTooLarge" || it.message == TOO_LARGE)
}

fn broken(how: &'static str) -> Error {
    Error::WatchFailed(kube::Error::Service(how.into()))
}
