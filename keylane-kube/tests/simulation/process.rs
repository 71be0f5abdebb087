//! One run of a replica's program. It has a runtime of its own, so it has its own clock, and a kill
//! or a pause stops all of its tasks.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use keylane_kube::Health;
use keylane_kube::testing::{ApiServer, Link};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinHandle;

use crate::backend::Backend;
use crate::faults;
use crate::operator::{self, Controls};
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
    main: JoinHandle<anyhow::Result<()>>,
    runtime: Runtime,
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
        let process = Self {
            number,
            link,
            controls,
            paused_until: Duration::ZERO,
            heals_at: None,
            steady_lag: up_to(scenario.steady_lag, rng),
            tick: scenario.tick() * 9 / 10 + up_to(scenario.tick() / 5, rng),
            missed_ticks: 0,
            main: runtime.spawn(main),
            runtime,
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
        let missed = self.tick * std::mem::take(&mut self.missed_ticks);
        self.runtime.block_on(async {
            if !missed.is_zero() {
                tokio::time::advance(missed).await;
            }
            tokio::time::sleep(self.tick).await;
            match self.main.is_finished() {
                true => Some((&mut self.main).await.unwrap_or_else(|panic| Err(panic.into()))),
                false => None,
            }
        })
    }

    /// That of each of its controllers, by its own clock.
    pub fn health(&self) -> Vec<Health> {
        let _clock = self.runtime.enter();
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
