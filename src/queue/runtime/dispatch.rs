//! Running a handler for each item, in a task of its own.

use std::collections::VecDeque;
use std::sync::Arc;

use tracing::Instrument;

use super::driver::Driver;
use super::get::Get;
use super::item::Item;
use super::runner::{RunScope, Runner};
use super::shared::Shared;
use super::task::{Task, call_in_span, deadline};
use crate::queue::action::IntoAction;
use crate::sync::{self, JoinHandle};

/// How many handles `run` keeps of the tasks that it spawned last. A short task is then freed by
/// `run`, which allocated it, so the workers do not contend with `run` for the allocator's lock.
const RECENT_TASKS: usize = 32;

pub(crate) async fn run<K, Fut>(shared: &Arc<Shared<K>>, mut handler: impl FnMut(K) -> Fut)
where
    K: Clone + Send + 'static,
    Fut: Future<Output: IntoAction> + Send + 'static,
{
    let (runner, scope) = Runner::new(shared);
    let mut recent_tasks = VecDeque::with_capacity(RECENT_TASKS);
    while let Some(item) = Get::new(shared).await {
        recent_tasks.truncate(RECENT_TASKS - 1);
        if let Some(task) = dispatch(item, &mut handler, &scope) {
            recent_tasks.push_front(task);
        }
    }
    drop(scope);
    runner.until_tasks_end().await;
}

fn dispatch<K, Fut>(
    item: Item<K>,
    handler: &mut impl FnMut(K) -> Fut,
    scope: &Arc<RunScope>,
) -> Option<JoinHandle<()>>
where
    K: Send + 'static,
    Fut: Future<Output: IntoAction> + Send + 'static,
{
    let Item { mut guard, key } = item;
    let deadline = deadline(&guard.shared, || guard.shared.clock.now());
    let mut driver = Driver::new(&guard.shared, guard.run());
    let (span, called) = call_in_span(&guard, &mut driver, handler, key);
    match called {
        Ok(future) => {
            let task = Task::new(Some((future, deadline)), guard, driver, scope);
            Some(sync::spawn(task.instrument(span)))
        }
        Err(action) => {
            span.in_scope(|| guard.finish(action));
            None
        }
    }
}
