//! The same hosts under a limit: one that reads a count and polls, and one that reserves a slot.

use std::fmt;
use std::time::Duration;

use fastrand::Rng;
use keylane::{Action, Jitter, ProvisioningLimit};
use tokio::time::Instant;

use super::{Flags, queue_of_hosts};
use crate::chart::{BEFORE, CURED, Chart, Panel, Series};
use crate::flags::Concurrency;
use crate::sim::{Trace, between, reconcile_all, simulate};
use crate::table::{Table, seconds, seconds_or_never};

#[derive(Clone, Copy)]
enum Gate {
    /// Steps with `requeue`, starts a host if the count was under the limit `lag` ago, and
    /// otherwise polls.
    ReadCount { lag: Duration },
    /// Steps with `advance`, takes a slot of a `ProvisioningLimit`, and otherwise waits for one.
    Reserve,
}

impl fmt::Display for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ReadCount { lag: Duration::ZERO } => f.write_str("Exact count"),
            Self::ReadCount { lag } => write!(f, "Count {} old", seconds(*lag)),
            Self::Reserve => f.write_str("ProvisioningLimit"),
        }
    }
}

#[derive(Clone, Copy)]
enum Host {
    New { steps_left: u32 },
    Provisioning { since: Instant },
}

struct Operator<'a> {
    flags: &'a Flags,
    gate: Gate,
    slots: ProvisioningLimit<usize>,
    rng: Rng,
    hosts: Vec<Host>,
    /// Counted apart from `slots`, so that it would show a limit that leaks.
    provisioning: Trace,
    refusals: u64,
}

impl Operator<'_> {
    fn reconcile(&mut self, host: usize) -> Action {
        match self.hosts[host] {
            Host::New { steps_left: 0 } => match self.ask_for_slot(host) {
                Ok(()) => {
                    self.hosts[host] = Host::Provisioning { since: Instant::now() };
                    self.provisioning.add(1);
                    Action::requeue_after(self.flags.check_every)
                }
                Err(wait) => {
                    self.refusals += 1;
                    wait
                }
            },
            Host::New { steps_left } => {
                self.hosts[host] = Host::New { steps_left: steps_left - 1 };
                match self.gate {
                    Gate::ReadCount { .. } => Action::requeue(),
                    Gate::Reserve => Action::advance(),
                }
            }
            Host::Provisioning { since } if since.elapsed() < self.flags.provision_time => {
                Action::requeue_after(self.flags.check_every)
            }
            Host::Provisioning { .. } => {
                self.provisioning.add(-1);
                self.slots.release(&host);
                Action::done()
            }
        }
    }

    /// A refusal says how the host waits.
    fn ask_for_slot(&mut self, host: usize) -> Result<(), Action> {
        let Flags { limit, ask_again, .. } = *self.flags;
        match self.gate {
            Gate::ReadCount { lag } if self.provisioning.ago(lag) < limit as usize => Ok(()),
            Gate::ReadCount { .. } => {
                Err(Action::requeue_after(between(&mut self.rng, ask_again, 2 * ask_again)))
            }
            Gate::Reserve => self.slots.admit(host).map_err(Action::wait_for),
        }
    }
}

fn provision_all(flags: &Flags, concurrency: Concurrency, gate: Gate, seed: u64) -> Operator<'_> {
    simulate(async {
        let queue = queue_of_hosts(flags, concurrency, Jitter::none(), seed);
        let mut operator = Operator {
            flags,
            gate,
            slots: ProvisioningLimit::new(flags.limit as usize),
            rng: Rng::with_seed(seed),
            hosts: vec![Host::New { steps_left: flags.steps }; flags.hosts as usize],
            provisioning: Trace::start(),
            refusals: 0,
        };
        reconcile_all(&queue, flags.step_time, |host| operator.reconcile(host)).await;
        operator
    })
}

pub fn compare(flags: &Flags, seed: u64) -> (Table, Chart) {
    let Flags { limit, provision_time, lag, .. } = *flags;
    let mut table = Table::new(
        format!("lockstep: then {} of provisioning, {limit} at a time", seconds(provision_time)),
        &["Concurrency", "Limit", "All slots busy", "Peak", "Refused reconciles", "Last host done"],
    );
    let gates = [
        (Gate::ReadCount { lag: Duration::ZERO }, BEFORE),
        (Gate::ReadCount { lag }, BEFORE),
        (Gate::Reserve, CURED),
    ];
    let mut panels = Vec::new();
    for &concurrency in &flags.provision_concurrency {
        let (mut peaks, mut refused) = (Vec::new(), Vec::new());
        for (gate, color) in gates {
            let Operator { provisioning, refusals, .. } =
                provision_all(flags, concurrency, gate, seed);
            let full = seconds_or_never(provisioning.reached(limit as usize));
            let (peak, done) = (provisioning.peak(), seconds(provisioning.last_change()));
            table.row(&[&concurrency, &gate, &full, &peak, &refusals, &done]);
            peaks.push(Series::new(gate, color, peak as f64));
            refused.push(Series::new(gate, color, refusals as f64));
        }
        if panels.is_empty() {
            let title = |what| format!("{what}, limit {limit}, concurrency {concurrency}");
            panels.push(Panel::bars(title("Overshoot"), "Most hosts provisioning at once", peaks));
            panels.push(Panel::bars(title("Polling"), "Refused reconciles", refused));
        }
    }
    (table, Chart { name: "lockstep-limit", panels })
}

#[cfg(test)]
mod tests {
    use std::sync::LazyLock;

    use super::*;
    use crate::DEFAULT_SEED;
    use crate::flags::defaults;
    use crate::sim::assert_within;

    static INCIDENT: LazyLock<Flags> = LazyLock::new(defaults);

    fn provision(concurrency: Concurrency, gate: Gate) -> Operator<'static> {
        provision_all(&INCIDENT, concurrency, gate, DEFAULT_SEED)
    }

    /// Checks less often than the incident did, which spares most of the reconciles.
    fn peak(concurrency: Concurrency, gate: Gate) -> usize {
        let flags = Flags { check_every: Duration::from_secs(300), ..defaults() };
        provision_all(&flags, concurrency, gate, DEFAULT_SEED).provisioning.peak()
    }

    #[test]
    fn polling_fills_the_slots_late_and_is_refused_all_day() {
        let run = provision(Concurrency(8), Gate::ReadCount { lag: Duration::ZERO });
        assert_within(1.0, run.provisioning.reached(20).unwrap(), 250.0);
        assert!((162_000..168_000).contains(&run.refusals), "{} refusals", run.refusals);
        assert_within(1.0, run.provisioning.last_change(), 30_700.0);
    }

    #[test]
    fn a_count_that_lags_lets_in_five_seconds_of_reconciles() {
        let peak = peak(Concurrency(8), Gate::ReadCount { lag: Duration::from_secs(5) });
        assert!((400..=420).contains(&peak), "a peak of {peak}");
    }

    #[test]
    fn tickets_fill_the_slots_at_once_and_refuse_each_waiter_once() {
        let run = provision(Concurrency(8), Gate::Reserve);
        assert!(run.provisioning.reached(20).unwrap() < Duration::from_secs(7));
        assert_eq!(run.refusals, 980);
        assert_eq!((run.provisioning.peak(), run.provisioning.latest()), (20, 0));
        let done = run.provisioning.last_change();
        assert!((30_000..30_400).contains(&done.as_secs()), "done at {done:?}");
    }

    #[test]
    fn the_limit_is_exact_at_any_concurrency() {
        for concurrency in [Concurrency(64), Concurrency::UNBOUNDED] {
            assert_eq!(peak(concurrency, Gate::Reserve), 20);
        }
    }
}
