//! Runs a scenario once for each fault that can strike it, and compares each run with one that had
//! none.
//!
//! Each `settle`, and the end of the scenario, is a *checkpoint* at which the objects are compared.
//!
//! | Module | Job |
//! |---|---|
//! | `workers`, `report` | Spread the trials over the cores, and report the result |
//! | `driver`, `scheduler`, `process` | Play one trial |
//! | `outcome` | How it went |
//! | `trial` | What the scenario sees of it, and the injection of the fault |
//! | `snapshot`, `point` | What is compared, and where a fault can strike |

mod driver;
mod outcome;
mod point;
mod process;
mod report;
mod scheduler;
mod snapshot;
mod trial;
mod workers;

use std::{env, thread};

use tokio_util::sync::CancellationToken;
use tracing::subscriber::{NoSubscriber, with_default};

use self::driver::play;
use self::outcome::{Difference, Outcome};
use self::point::{Point, count_by_kind};
pub use self::report::{Failure, Report};
pub use self::trial::Trial;
use self::workers::play_all;

const REPLAY: &str = "KEYLANE_TRIAL";
/// Its value for the run without faults.
const CLEAN: &str = "clean";

/// Before a fault is blamed, this many more runs without one have to agree with the first.
const CONFIRMATIONS: usize = 8;

/// Runs `scenario` without faults, and then once for each point at which one can strike: a crash, a
/// lost reply, a refusal, a watch that is held back or loses events, downtime, or a stale list.
///
/// It needs no runtime, and uses every core. The [module's page](super) has an example, the faults,
/// and what is compared.
///
/// # Errors
///
/// At the first trial in which the scenario panics, the operator never settles, or the objects
/// differ from those of the run without faults. Also if runs without faults fail, differ, or have
/// no point for one.
pub fn explore<Fut>(scenario: impl Fn(Trial) -> Fut + Sync) -> Result<Report, Failure>
where
    Fut: Future<Output = ()>,
{
    // The logs of hundreds of trials would bury the story.
    let quietly = |point: Option<(&Point, &Outcome)>, watchdog: &CancellationToken| {
        with_default(NoSubscriber::new(), || play(&scenario, point, watchdog))
    };
    let test = thread::current().name().filter(|it| *it != "main").unwrap_or_default().to_owned();
    let hint = |trial: &str| format!("To replay it with logs: {REPLAY}={trial} cargo test {test}");
    let without_faults = |outcome: Outcome| match &outcome.error {
        None => Ok(outcome),
        Some(error) => Err(Failure::new(format!("Without any fault, {error}."))
            .with_list("The server has refused", &outcome.requests(|it| it.code >= 400))
            .with_line(hint(CLEAN))),
    };
    let wanted = env::var(REPLAY).ok().filter(|it| !it.is_empty());
    if wanted.as_deref() == Some(CLEAN) {
        play_all(1, |_, watchdog| without_faults(replay(&scenario, None, watchdog)))?;
    }
    let runs = play_all(2, |_, watchdog| without_faults(quietly(None, watchdog)))?;
    let clean = &runs[0];
    agrees(&runs[1], clean)?;

    let all = clean.trace.points(&runs[1].trace);
    let refused = clean.requests(|it| matches!(it.code, 400 | 403 | 415 | 422));
    if clean.trace.writes.iter().all(|it| it.is_users) && clean.trace.crash_points.is_empty() {
        let failure =
            Failure::new("The operator has changed nothing, so there is nothing to explore.");
        let errors = clean.requests(|it| it.code >= 400);
        return Err(failure.with_list("The server has refused", &errors).with_line(hint(CLEAN)));
    }
    let chosen = choose(&all, clean, wanted.as_deref().filter(|it| *it != CLEAN))?;
    let tried = play_all(chosen.len(), |number, watchdog| {
        let point = chosen[number];
        let outcome = match wanted {
            Some(_) if chosen.len() == 1 => replay(&scenario, Some((point, clean)), watchdog),
            _ => quietly(Some((point, clean)), watchdog),
        };
        match outcome.difference(clean) {
            None => Ok((outcome.injected_at.is_some(), outcome.exit)),
            Some(difference) => Err((point, Box::new(outcome), difference)),
        }
    });
    let passed = match tried {
        Ok(passed) => passed,
        Err((point, outcome, difference)) => {
            if outcome.injected_at.is_none() {
                return Err(varies(&difference));
            }
            play_all(CONFIRMATIONS, |_, watchdog| {
                agrees(&without_faults(quietly(None, watchdog))?, clean)
            })?;
            return Err(Failure::new(format!("The fault: {point}."))
                .with_list("The writes from then on", &outcome.writes_leading_to(&difference))
                .with_list("On the way", &Vec::from_iter(outcome.exit.clone()))
                .with_list(&difference.when, &difference.lines)
                .with_line(hint(&point.id()))
                .of_trial(point.id()));
        }
    };
    Ok(Report {
        points: all.len(),
        trials: chosen.len(),
        not_reached: passed.iter().filter(|(was_injected, _)| !was_injected).count(),
        exit: passed.into_iter().find_map(|(_, exit)| exit),
        by_kind: count_by_kind(chosen.into_iter()),
        seed: clean.settings.seed,
        refused: refused.into_iter().next(),
    })
}

fn agrees(other: &Outcome, clean: &Outcome) -> Result<(), Failure> {
    other.difference(clean).map_or(Ok(()), |difference| Err(varies(&difference)))
}

fn varies(Difference { when, lines, .. }: &Difference) -> Failure {
    Failure::new("Two runs without faults differ, so no fault is to blame.")
        .with_list(when, lines)
        .with_line("If that is meant to vary, leave it out with `trial.mask`.")
}

/// In their own order, so that the first failure is the earliest.
fn choose<'a>(
    all: &'a [Point],
    clean: &Outcome,
    wanted: Option<&str>,
) -> Result<Vec<&'a Point>, Failure> {
    if let Some(wanted) = wanted {
        let point = all.iter().find(|point| point.id() == wanted);
        let unknown = || {
            Failure::new(format!("This scenario has no trial {wanted:?}, which {REPLAY} names."))
        };
        return point.map(|point| vec![point]).ok_or_else(unknown);
    }
    // Drawn from a sorted list, since the order of the points may differ from run to run.
    let mut indices = Vec::from_iter(0..all.len());
    indices.sort_by_key(|index| &all[*index]);
    fastrand::Rng::with_seed(clean.settings.seed).shuffle(&mut indices);
    indices.truncate(clean.settings.budget);
    indices.sort_unstable();
    Ok(indices.into_iter().map(|index| &all[index]).collect())
}

/// Plays one trial with the operator's log, and prints each request.
fn replay<Fut: Future<Output = ()>>(
    scenario: impl FnOnce(Trial) -> Fut,
    point: Option<(&Point, &Outcome)>,
    watchdog: &CancellationToken,
) -> Outcome {
    let log = tracing_subscriber::fmt().without_time().with_test_writer().finish();
    let outcome = with_default(log, || play(scenario, point, watchdog));
    outcome.requests(|_| true).iter().for_each(|line| println!("{line}"));
    outcome
}
