//! Polls and deletes against the model server, with and without a `Throttle`.

use std::sync::Arc;
use std::time::Duration;

use keylane::{Rate, Throttle};
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::Flags;
use super::server::{Budget, TooManyRequests};
use crate::chart::{BEFORE, CURED, Panel, Series};
use crate::sim::{CHECKED, Trace, simulate};
use crate::table::{Table, seconds};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Group {
    Polls,
    Deletes,
}

/// What a client does about the budgets. In each, a refused call waits out its own `Retry-After`.
#[derive(Clone, Copy, PartialEq)]
enum Pacing {
    None,
    Throttle,
    /// A 429 also pauses the group's other calls.
    ThrottleAndPause,
}

impl Pacing {
    fn label(self) -> &'static str {
        match self {
            Self::None => "no Throttle",
            Self::Throttle => "Throttle",
            Self::ThrottleAndPause => "Throttle and pause",
        }
    }
}

/// What the server saw of our client's calls in one group.
#[derive(Clone)]
struct Log {
    accepted: Trace,
    refused: u64,
    /// Calls that came while a `Retry-After` was in force.
    early: u64,
    quiet_until: Instant,
}

/// One group of the API, as our client reaches it.
struct Endpoint {
    group: Group,
    budget: Arc<Mutex<Budget>>,
    log: Mutex<Log>,
}

impl Endpoint {
    fn new(group: Group, budget: Arc<Mutex<Budget>>) -> Arc<Self> {
        let log =
            Log { accepted: Trace::start(), refused: 0, early: 0, quiet_until: Instant::now() };
        Arc::new(Self { group, budget, log: Mutex::new(log) })
    }

    fn call(&self) -> Result<(), TooManyRequests> {
        let (mut log, now) = (self.log.lock(), Instant::now());
        log.early += u64::from(now < log.quiet_until);
        let answer = self.budget.lock().call();
        match &answer {
            Ok(()) => log.accepted.add(1),
            Err(refusal) => {
                log.refused += 1;
                log.quiet_until = log.quiet_until.max(now + refusal.retry_after);
            }
        }
        answer
    }
}

async fn call_until_accepted(endpoint: Arc<Endpoint>, throttle: Throttle<Group>, pacing: Pacing) {
    loop {
        if pacing != Pacing::None {
            throttle.acquire(endpoint.group).await;
        }
        match endpoint.call() {
            Ok(()) => return,
            Err(refusal) if pacing == Pacing::ThrottleAndPause => {
                throttle.pause(endpoint.group, refusal.retry_after);
            }
            Err(refusal) => sleep(refusal.retry_after).await,
        }
    }
}

/// Makes this many calls to each endpoint, all at once and in this order.
async fn call_all<const N: usize>(
    flags: &Flags,
    pacing: Pacing,
    work: [(Arc<Endpoint>, u32); N],
) -> [Log; N] {
    let throttle = Throttle::new(Rate::window(flags.poll_budget, flags.window)).expect(CHECKED);
    let deletes = Rate::window(flags.delete_budget, flags.window);
    throttle.set_rate(Group::Deletes, deletes).expect(CHECKED);

    let mut calls = JoinSet::new();
    for (endpoint, count) in &work {
        for _ in 0..*count {
            calls.spawn(call_until_accepted(endpoint.clone(), throttle.clone(), pacing));
        }
    }
    calls.join_all().await;
    work.map(|(endpoint, _)| endpoint.log.lock().clone())
}

fn budget(limit: u32, window: Duration) -> Arc<Mutex<Budget>> {
    Arc::new(Mutex::new(Budget::new(limit, window)))
}

/// The polls go first, so that a line which the groups shared would hold up the deletes.
async fn poll_and_delete(flags: &Flags, pacing: Pacing) -> [Log; 2] {
    let polls = Endpoint::new(Group::Polls, budget(flags.poll_budget, flags.window));
    let deletes = Endpoint::new(Group::Deletes, budget(flags.delete_budget, flags.window));
    call_all(flags, pacing, [(polls, flags.polls), (deletes, flags.deletes)]).await
}

/// The rival calls at an even pace whatever the answer, and began a window before our client.
async fn delete_beside_a_rival(flags: &Flags, pacing: Pacing) -> Log {
    let shared = budget(flags.delete_budget, flags.window);
    if let Some(gap) = (flags.window * 100).checked_div(flags.delete_budget * flags.rival_percent) {
        let shared = shared.clone();
        tokio::spawn(async move {
            loop {
                _ = shared.lock().call();
                sleep(gap.max(Duration::from_millis(1))).await;
            }
        });
    }
    sleep(flags.window).await;
    let deletes = Endpoint::new(Group::Deletes, shared);
    let [log] = call_all(flags, pacing, [(deletes, flags.deletes)]).await;
    log
}

pub fn compare_alone(flags: &Flags) -> (Table, Panel) {
    let Flags { polls, poll_budget, deletes, delete_budget, window, .. } = *flags;
    let mut table = Table::new(
        format!(
            "throttle: {polls} polls and {deletes} deletes, \
             against {poll_budget} and {delete_budget} in any {}",
            seconds(window)
        ),
        &["Calls", "Client", "429s", "Last accepted"],
    );
    let runs = [(Pacing::None, BEFORE), (Pacing::Throttle, CURED)]
        .map(|(pacing, color)| (pacing.label(), color, simulate(poll_and_delete(flags, pacing))));
    let mut bars = Vec::new();
    for group in [Group::Polls, Group::Deletes] {
        for (client, color, logs) in &runs {
            let (name, log) = (format!("{group:?}"), &logs[group as usize]);
            table.row(&[&name, client, &log.refused, &seconds(log.accepted.last_change())]);
            bars.push(Series::new(format!("{name}, {client}"), *color, log.refused as f64));
        }
    }
    (table, Panel::bars("Calls over the budget".to_owned(), "Calls refused with 429", bars))
}

pub fn compare_beside_a_rival(flags: &Flags) -> Table {
    let mut table = Table::new(
        format!(
            "throttle: the deletes, while a rival uses {}% of their budget",
            flags.rival_percent
        ),
        &["Client", "429s", "Calls during a Retry-After", "Last accepted"],
    );
    for pacing in [Pacing::Throttle, Pacing::ThrottleAndPause] {
        let log = simulate(delete_beside_a_rival(flags, pacing));
        let last = seconds(log.accepted.last_change());
        table.row(&[&pacing.label(), &log.refused, &log.early, &last]);
    }
    table
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::flags::defaults;

    #[test]
    fn without_a_throttle_every_call_over_the_budget_is_refused() {
        let [polls, deletes] = simulate(poll_and_delete(&defaults(), Pacing::None));
        assert_eq!((polls.refused, deletes.refused), (37_352 - 30_000, 5446 - 3014));
    }

    #[test]
    fn a_window_meets_no_refusal_and_polls_hold_up_no_delete() {
        let [polls, deletes] = simulate(poll_and_delete(&defaults(), Pacing::Throttle));
        assert_eq!((polls.refused, deletes.refused), (0, 0));
        assert_eq!(polls.accepted.reached(37_352), Some(Duration::from_secs(1800)));
        assert_eq!(deletes.accepted.reached(3014), Some(Duration::ZERO));
        assert_eq!(deletes.accepted.reached(5446), Some(Duration::from_secs(1800)));
    }

    #[test]
    fn beside_a_rival_only_a_pause_keeps_every_call_out_of_a_retry_after() {
        let run = |pacing| simulate(delete_beside_a_rival(&defaults(), pacing));
        assert!(run(Pacing::Throttle).early > 0);

        let paused = run(Pacing::ThrottleAndPause);
        assert!(paused.refused > 0);
        assert_eq!((paused.early, paused.accepted.latest()), (0, 5446));
    }
}
