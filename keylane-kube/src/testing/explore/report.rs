//! What an exploration tells its user.

use std::collections::BTreeMap;
use std::fmt;

/// The most lines of one list in a story.
pub const LONGEST_LIST: usize = 8;

/// What [`explore`](super::explore()) has covered, without finding a fault. It prints as one line.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// At how many points a fault could strike.
    pub points: usize,
    /// How many of those were tried. That is all, unless there are more than the
    /// [budget](super::Trial::set_budget).
    pub trials: usize,
    /// In how many trials the operator took another course, and never came to the point.
    pub not_reached: usize,
    pub(super) by_kind: BTreeMap<&'static str, usize>,
    pub(super) seed: u64,
    /// The first request of the run without faults that the server took for bad, or does not
    /// imitate.
    pub(super) refused: Option<String>,
    /// How a process ended by itself in some trial.
    pub(super) exit: Option<String>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { points, trials, not_reached, by_kind, seed, refused, exit } = self;
        let kinds = Vec::from_iter(by_kind.iter().map(|(kind, count)| format!("{kind} {count}")));
        write!(f, "{trials} of {points} trials passed ({})", kinds.join(", "))?;
        if trials < points {
            write!(f, ", drawn from seed {seed}")?;
        }
        if *not_reached > 0 {
            write!(f, "; in {not_reached} the fault's point did not come")?;
        }
        refused
            .iter()
            .try_for_each(|it| write!(f, "; refused even without faults: {}", it.trim()))?;
        exit.iter().try_for_each(|it| write!(f, "; after a fault {it}"))
    }
}

/// What [`explore`](super::explore()) has found. It prints as a story of a few lines, also with
/// `Debug`, so that `unwrap` shows it.
#[derive(Clone)]
pub struct Failure {
    story: String,
    trial: Option<String>,
}

impl Failure {
    pub(super) fn new(heading: impl fmt::Display) -> Self {
        Self { story: heading.to_string(), trial: None }
    }

    pub(super) fn with_list(mut self, heading: &str, lines: &[String]) -> Self {
        if !lines.is_empty() {
            self.story += &format!("\n{heading}:");
        }
        lines.iter().take(LONGEST_LIST).for_each(|line| self.story += &format!("\n  {line}"));
        if lines.len() > LONGEST_LIST {
            self.story += &format!("\n  and {} more", lines.len() - LONGEST_LIST);
        }
        self
    }

    pub(super) fn with_line(mut self, line: impl fmt::Display) -> Self {
        self.story += &format!("\n{line}");
        self
    }

    pub(super) fn of_trial(self, trial: String) -> Self {
        Self { trial: Some(trial), ..self }
    }

    /// The value of `KEYLANE_TRIAL` that replays the fault. `None` if no fault is to blame, because
    /// the scenario fails or varies without one.
    pub fn trial(&self) -> Option<&str> {
        self.trial.as_deref()
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.story)
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\n{self}")
    }
}

impl std::error::Error for Failure {}
