//! All that the links of one server share, and the way of a request through it.
//!
//! A request passes down these layers, and none imports one above it:
//!
//! | Layer | Job |
//! |---|---|
//! | `definitions`, `garbage` | The server's own controllers, which act on each write |
//! | `verbs`, `discovery` | What a request means, for any kind |
//! | `storage`, `fields` | The revisions, and who owns which field |
//! | `kinds` | All that differs from one kind to the next |

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::time::Instant;

use super::garbage::Collector;
use super::kinds::Kinds;
use super::refusal::Refusal;
use super::request::Request;
use super::storage::Storage;
use super::{definitions, discovery, verbs};

pub(super) struct Server {
    /// Requests run here, so that they take effect even if their client gives up or dies.
    pub runtime: Handle,
    pub state: Mutex<State>,
    pub answered: Mutex<Vec<Answered>>,
}

/// One request that the server answered. A watch counts once, when it starts.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Answered {
    /// What was asked.
    pub request: Arc<Request>,
    /// The name of the link that it came over.
    pub link: Arc<str>,
    /// The HTTP status code.
    pub code: u16,
    /// When it took effect.
    pub at: Instant,
    /// The server's revision before it and after it.
    pub(super) revisions: Range<u64>,
}

pub(super) struct State {
    pub storage: Storage,
    pub kinds: Kinds,
    collector: Option<Collector>,
    /// What the history shows in place of a link for the writes of the server's own controllers.
    own_name: Arc<str>,
}

impl State {
    pub fn new() -> Self {
        Self {
            storage: Storage::new(),
            kinds: Kinds::new(),
            collector: None,
            own_name: "server".into(),
        }
    }

    /// The status code and the body, for any request but a watch. `lag` is how far the server's
    /// cache is behind.
    pub fn answer(
        &mut self,
        link: &Arc<str>,
        request: &Request,
        body: &[u8],
        lag: Duration,
    ) -> Result<(u16, String), Refusal> {
        if request.resource.is_empty() {
            return Ok((200, discovery::answer(&self.kinds, request)?.to_string()));
        }
        self.storage.writer = link.clone();
        let answer = verbs::answer(&mut self.storage, &mut self.kinds, request, body, lag);
        self.storage.writer = self.own_name.clone();
        self.run_controllers();
        answer
    }

    pub fn set_garbage_collection(&mut self, is_on: bool) {
        self.storage.writer = self.own_name.clone();
        self.collector = is_on.then(|| Collector::start(&mut self.storage, &self.kinds));
        self.run_controllers();
    }

    /// Shows them every write, their own too, until they have nothing left to do.
    fn run_controllers(&mut self) {
        while let Some((kind, write)) = self.storage.unseen.pop_front() {
            definitions::observe(&mut self.storage, &mut self.kinds, &kind, &write);
            if let Some(collector) = &mut self.collector {
                collector.observe(&kind, &write);
                // It decides only once it has seen every write, so that it knows every dependent.
                if self.storage.unseen.is_empty() {
                    collector.collect(&mut self.storage, &self.kinds);
                }
            }
        }
    }
}
