//! One run of a replica's program, with its link and a clock that drifts.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use keylane_kube::Health;
use keylane_kube::testing::{ApiServer, Link};
use tokio::runtime::{Builder, Runtime};

use crate::backend::Backend;
use crate::faults;
use crate::operator::{self, Controls};
use crate::program;
use crate::referee::Referee;
use crate::scenario::{Scenario, up_to};

pub fn paused_runtime() -> Runtime {
    Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
}

pub struct Process {
    pub number: usize,
    pub link: Link,
    pub controls: Arc<Controls>,
    /// It does not run before this time. Its clock goes on.
    pub paused_until: Duration,
    /// When the trouble with its link ends.
    pub heals_at: Option<Duration>,
    steady_lag: Duration,
    /// What its clock counts for one tick: up to a tenth more or less.
    tick: Duration,
    missed_ticks: u32,
    program: program::Process<'static, anyhow::Result<()>>,
}

impl Process {
    pub fn start(
        number: usize,
        scenario: Scenario,
        server: &ApiServer,
        backend: Backend,
        referee: Referee,
        rng: &mut Rng,
    ) -> Self {
        let (runtime, link) = (paused_runtime(), server.link(&format!("p{number}")));
        link.set_round_trip(up_to(scenario.lease / 40, rng));
        let controls = Arc::<Controls>::default();
        let client = runtime.block_on(async { link.client() });
        let main = operator::main(scenario, client, backend, referee, controls.clone(), rng.fork());
        // As a task, so that it is polled only when it is woken.
        let main = runtime.spawn(main);
        let process = Self {
            number,
            link,
            controls,
            paused_until: Duration::ZERO,
            heals_at: None,
            steady_lag: up_to(scenario.steady_lag, rng),
            tick: scenario.tick() * 9 / 10 + up_to(scenario.tick() / 5, rng),
            missed_ticks: 0,
            program: program::Process::new(runtime, async { main.await? }),
        };
        process.heal(scenario.lease);
        process
    }

    pub fn heal(&self, lease: Duration) {
        faults::heal(&self.link, lease, self.steady_lag);
    }

    /// Runs for one tick. Returns how the program ended, if it has.
    pub fn step(&mut self, now: Duration) -> Option<anyhow::Result<()>> {
        if now < self.paused_until {
            self.missed_ticks += 1;
            return None;
        }
        self.program.skip(self.tick * std::mem::take(&mut self.missed_ticks));
        Some(self.program.run(self.tick, pending::<()>())?.expect("only its task can panic"))
    }

    /// That of each of its controllers, by its own clock.
    pub fn health(&self) -> Vec<Health> {
        let _clock = self.program.runtime.enter();
        self.controls.operator.get().iter().flat_map(|operator| operator.health()).collect()
    }

    pub fn is_stopping(&self) -> bool {
        self.controls.shutdown.is_cancelled()
    }
}

impl Drop for Process {
    /// What it has already sent still arrives.
    fn drop(&mut self) {
        self.link.set_cut(true);
        self.link.break_watches();
    }
}
