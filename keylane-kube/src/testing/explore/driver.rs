//! Plays one trial, in rounds. In each, every process gets a time slice, and then the scenario with
//! the server.
//!
//! Each has a runtime with a paused clock of its own, and tokio does not tell when its next timer
//! is due. So a slice lasts 1 ms after one runtime has woken another, and grows while none does.
//! Such a wake-up ends the round, so that no clock runs past a request that another runtime has yet
//! to serve.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::outcome::{Outcome, trace_of, writes_after};
use super::point::{FaultKind, OUTAGE, Point, full_name, is_ignored};
use super::process::Process;
use super::scheduler::{RuntimeId, Scheduler};
use super::snapshot::{Snapshot, is_significant};
use super::trial::{Injected, Program, Script, Trial};
use crate::panics::message_of;

const TICK: Duration = Duration::from_millis(1);
const RESTART_AFTER_CRASH: Duration = Duration::from_secs(1);
const RESTART_AFTER_EXIT: Duration = Duration::from_secs(10);

/// More writes than this to one object between two checkpoints are taken for a loop.
const MOST_WRITES: usize = 2000;
/// How many quiet times an operator may take to settle, and a fault may delay a scenario.
const MOST_QUIET_TIMES: u32 = 200;
/// Without a fault, nothing tells a scenario that hangs from one that sleeps, so it gets this long.
const LONGEST_SCENARIO: Duration = Duration::from_secs(10 * 366 * 24 * 3600);

/// With the fault comes the outcome of a run without one. `watchdog` ends a trial that takes too
/// much real time, as when some task never waits, so that no clock moves.
pub fn play<Fut: Future<Output = ()>>(
    scenario: impl FnOnce(Trial) -> Fut,
    fault: Option<(&Point, &Outcome)>,
    watchdog: &CancellationToken,
) -> Outcome {
    let (point, clean) = fault.map(|(point, clean)| (point.clone(), clean)).unzip();
    let scheduler = Arc::<Scheduler>::default();
    let (runtime, main) = scheduler.add(None);
    let trial = runtime.block_on(async { Trial::new(point, scheduler) });
    let for_scenario = trial.clone();
    let world = Process::new(runtime, main.run(async { scenario(for_scenario).await }));
    let mut driver = Driver {
        epoch: world.now(),
        replicas: Vec::new(),
        world,
        trial,
        watchdog,
        now: Duration::ZERO,
        last_wake_up: Duration::ZERO,
        last_change: Duration::ZERO,
        last_checkpoint: (Duration::ZERO, None),
        seen_revision: 0,
        writes: HashMap::new(),
        heals_at: None,
        stale_since: None,
        stale_restart_at: clean.map(|clean| clean.checkpoints.len()),
        allowed_stretch: clean.map_or(LONGEST_SCENARIO, |clean| clean.longest_stretch),
        settling_since: Duration::ZERO,
        outcome: Outcome::default(),
    };
    driver.outcome.error = driver.play().err();
    driver.finish()
}

struct Driver<'a> {
    replicas: Vec<Replica>,
    /// The scenario and the server.
    world: Process<'a, ()>,
    trial: Trial,
    watchdog: &'a CancellationToken,
    /// Times are counted from this reading of the world's clock.
    epoch: Instant,
    now: Duration,
    last_wake_up: Duration,
    /// When the quiet time began: at the last write that counts, or the start or the end of a
    /// fault, or the start of a `settle`.
    last_change: Duration,
    /// The time of the last checkpoint, and the server's revision then unless a process has started
    /// since.
    last_checkpoint: (Duration, Option<u64>),
    seen_revision: u64,
    /// The writes to each object since the last checkpoint. Those that are not compared are counted
    /// by the minute.
    writes: HashMap<(String, Option<u64>), usize>,
    heals_at: Option<Duration>,
    /// A new process gets lists from this time, if it allows that.
    stale_since: Option<Instant>,
    /// The checkpoint for which a stale restart waits, so that the last assertions of the scenario
    /// follow it.
    stale_restart_at: Option<usize>,
    /// How long the scenario is expected to go without a `settle`, at most.
    allowed_stretch: Duration,
    settling_since: Duration,
    outcome: Outcome,
}

struct Replica {
    program: Program,
    /// With the time that its clock has reached.
    process: Option<(Process<'static, ()>, Duration)>,
    starts_at: Duration,
}

impl Driver<'_> {
    fn play(&mut self) -> Result<(), String> {
        while !self.round()? {}
        if self.last_checkpoint.1 != Some(self.trial.server().revision()) {
            self.settle()?;
        }
        Ok(())
    }

    fn settle(&mut self) -> Result<(), String> {
        let (settler, mut settled) = oneshot::channel();
        self.trial.0.script.lock().settlers.push(settler);
        (self.last_change, self.settling_since) = (self.now, self.now);
        while settled.try_recv().is_err() {
            self.round()?;
        }
        Ok(())
    }

    /// Returns whether the scenario has ended in it.
    fn round(&mut self) -> Result<bool, String> {
        self.start_processes();
        let was_settling = !self.trial.0.script.lock().settlers.is_empty();
        let mut end = self.end_of_round(was_settling);
        let mut is_active = false;
        for number in 0..self.replicas.len() {
            if let Some(at) = self.run_process(number, end)? {
                (end, is_active) = (end.min(at).max(self.now + TICK), true);
            }
        }
        // A request that is waiting must not be served before its time.
        let length = end - self.now;
        let skipped = if is_active { length - TICK } else { Duration::ZERO };
        self.world.skip(skipped);
        let (ended, has_woken) =
            run_slice(&mut self.world, None, length - skipped, &self.trial, self.watchdog, || true);
        self.now = self.world.now() - self.epoch;
        if let Some(Err(panic)) = ended {
            return Err(format!(
                "the scenario panicked: {}",
                message_of(&*panic).unwrap_or_default()
            ));
        }
        if self.watchdog.is_cancelled() {
            return Err(match self.now - self.last_checkpoint.0 {
                stretch if !was_settling && stretch > self.max_wait() => hangs(stretch),
                _ => "it never settles: some task is always busy, so the clock stands still".into(),
            });
        }
        if is_active || has_woken {
            self.last_wake_up = self.now;
        }
        self.follow_fault();
        self.record_writes()?;
        if !was_settling {
            (self.last_change, self.settling_since) = (self.now, self.now);
            let longest = &mut self.outcome.longest_stretch;
            *longest = (self.now - self.last_checkpoint.0).max(*longest);
        }
        self.checkpoint_if_quiet()?;
        Ok(ended.is_some())
    }

    /// Whoever goes first may run ahead of the others' timers by a round, so rounds are shorter if
    /// those have any.
    fn end_of_round(&self, is_settling: bool) -> Duration {
        let idle = self.now - self.last_wake_up;
        let starts = self.replicas.iter().filter(|it| it.process.is_none()).map(|it| it.starts_at);
        let quiet_at = self.last_change + self.trial.0.script.lock().settings.quiet_time;
        let deadlines = starts.chain(self.heals_at).chain(is_settling.then_some(quiet_at));
        let length = Duration::from_millis(
            idle.as_millis() as u64 / if is_settling && self.replicas.len() == 1 { 1 } else { 8 },
        );
        deadlines.fold(self.now + length, Duration::min).max(self.now + TICK)
    }

    fn start_processes(&mut self) {
        let programs = std::mem::take(&mut self.trial.0.script.lock().programs);
        let starts_at = self.start_time(Duration::ZERO);
        self.replicas.extend(programs.into_iter().map(|program| Replica {
            program,
            process: None,
            starts_at,
        }));
        for (number, replica) in self.replicas.iter_mut().enumerate() {
            if replica.process.is_some() || replica.starts_at > self.now {
                continue;
            }
            let link = self.trial.server().link(&format!("process {}", number + 1));
            self.trial.intercept(&link, Some(number));
            link.set_stale_since(self.stale_since);
            let Script { links, injected, .. } = &mut *self.trial.0.script.lock();
            let held = injected.as_ref().and_then(|it| it.kind.held_resource());
            link.hold_watches(held.filter(|_| self.heals_at.is_some()));
            links.resize(links.len().max(number + 1), None);
            links[number] = Some(link.clone());
            let (program, (runtime, main)) =
                (replica.program.clone(), self.trial.0.scheduler.add(Some(number)));
            let process =
                Process::new(runtime, main.run(async move { program(link.client()).await }));
            // In whole ticks, so that its timers fall the same way in every run.
            let behind = (self.epoch + self.now).saturating_duration_since(process.now());
            process.skip(Duration::from_millis(behind.as_millis() as u64));
            replica.process = Some((process, self.now));
            (self.last_wake_up, self.last_change, self.last_checkpoint.1) =
                (self.now, self.now, None);
        }
    }

    /// Runs it until `end`. Returns the time at which it has woken another, if it has.
    fn run_process(&mut self, number: usize, end: Duration) -> Result<Option<Duration>, String> {
        let Some((process, reached)) = &mut self.replicas[number].process else { return Ok(None) };
        let (shared, began) = (self.trial.0.clone(), process.now());
        shared.script.lock().running = Some(number);
        let is_alive = || !shared.script.lock().killed.contains(&number);
        let length = end.saturating_sub(*reached).max(TICK);
        let (ended, has_woken) =
            run_slice(process, Some(number), length, &self.trial, self.watchdog, is_alive);
        shared.script.lock().running = None;
        *reached += process.now() - began;
        let reached = *reached;
        if let Some(ended) = ended {
            let how = ended.map_or_else(
                |panic| format!("panicked: {}", message_of(&*panic).unwrap_or_default()),
                |()| "returned".to_owned(),
            );
            if shared.script.lock().injected.is_none() {
                return Err(format!("the operator {how}. It has to run until it is killed"));
            }
            self.outcome.exit.get_or_insert(format!("the operator {how}, and was restarted"));
            self.kill(number, RESTART_AFTER_EXIT);
        }
        Ok(has_woken.then_some(reached))
    }

    /// Kills a process. What it has sent still arrives, and its destructors send nothing.
    fn kill(&mut self, number: usize, downtime: Duration) {
        let link = self.trial.0.script.lock().links.get_mut(number).and_then(Option::take);
        link.iter().for_each(|link| {
            link.set_cut(true);
            link.break_watches();
        });
        self.trial.0.scheduler.remove(Some(number));
        let starts_at = self.start_time(downtime);
        let replica = &mut self.replicas[number];
        (replica.process, replica.starts_at) = (None, starts_at);
    }

    /// When a process can start that has to wait for `delay`. None starts while all are down.
    fn start_time(&self, delay: Duration) -> Duration {
        match self.trial.0.script.lock().injected {
            Some(Injected { kind: FaultKind::Down, began: Some(began), .. }) => {
                (self.now + delay).max(began + OUTAGE)
            }
            _ => self.now + delay,
        }
    }

    fn follow_fault(&mut self) {
        let killed = {
            let Script { injected, killed, .. } = &mut *self.trial.0.script.lock();
            let Some(Injected { kind, began, .. }) = injected else { return };
            if began.is_none() {
                (*began, self.last_change) = (Some(self.now), self.now);
                self.heals_at = kind.held_resource().map(|_| self.now + OUTAGE);
            }
            std::mem::take(killed)
        };
        killed.into_iter().for_each(|number| self.kill(number, RESTART_AFTER_CRASH));
        if self.heals_at.take_if(|at| *at <= self.now).is_some() {
            let Script { injected, links, .. } = &*self.trial.0.script.lock();
            for link in links.iter().flatten() {
                if let Some(Injected { kind: FaultKind::LoseEvents(resource), .. }) = injected {
                    self.trial.server().compact();
                    link.break_watches_of(resource);
                }
                link.hold_watches(None);
                link.set_stale_since(None);
            }
            (self.stale_since, self.last_change, self.last_wake_up) = (None, self.now, self.now);
        }
    }

    fn record_writes(&mut self) -> Result<(), String> {
        if self.trial.server().revision() == self.seen_revision {
            return Ok(());
        }
        let masks = &self.trial.0.script.lock().settings.masks;
        let storage = &self.trial.server().0.state.lock().storage;
        let seen = std::mem::replace(&mut self.seen_revision, storage.revision);
        for (resource, write) in
            writes_after(storage, seen).into_iter().filter(|it| !is_ignored(&it.0))
        {
            // A heartbeat may go on for ever, so only its rate is limited.
            let minute =
                (!is_significant(&resource, &write, masks)).then_some(self.now.as_secs() / 60);
            if minute.is_none() {
                self.last_change = self.now;
            }
            let prefix = write.after.value["metadata"]["generateName"]
                .as_str()
                .filter(|_| write.before.is_none());
            let name =
                prefix.map_or_else(|| write.key.1.clone(), |prefix| format!("{prefix}*****"));
            let object = format!("{resource} {}", full_name(Some(&write.key.0), &name));
            let count = self.writes.entry((object.clone(), minute)).or_default();
            *count += 1;
            if *count > MOST_WRITES {
                return Err(format!("it never settles: {object} was written {MOST_WRITES} times"));
            }
        }
        Ok(())
    }

    fn checkpoint_if_quiet(&mut self) -> Result<(), String> {
        let shared = self.trial.0.clone();
        let mut script = shared.script.lock();
        let (quiet_time, is_settling) = (script.settings.quiet_time, !script.settlers.is_empty());
        let is_faulty =
            self.heals_at.is_some() || self.replicas.iter().any(|it| it.process.is_none());
        if is_settling && !is_faulty && self.now >= self.last_change + quiet_time {
            if let Some(Injected { kind: FaultKind::StaleRestart, revision, .. }) = script.injected
                && self
                    .stale_restart_at
                    .take_if(|it| *it <= self.outcome.checkpoints.len() + 1)
                    .is_some()
            {
                drop(script);
                self.restart_stale(revision);
                return Ok(());
            }
            let storage = &self.trial.server().0.state.lock().storage;
            self.outcome.checkpoints.push(Snapshot::take(storage, &script.settings.masks));
            (self.last_checkpoint, self.last_wake_up) =
                ((self.now, Some(storage.revision)), self.now);
            self.settling_since = self.now;
            self.writes.clear();
            script.settlers.drain(..).for_each(|settler| _ = settler.send(()));
        }
        drop(script);
        let (settling_for, stretch) =
            (self.now - self.settling_since, self.now - self.last_checkpoint.0);
        if settling_for > self.max_wait() {
            return Err(format!("it never settles: it is still at work after {settling_for:.0?}"));
        }
        if !is_settling && stretch > self.allowed_stretch + self.max_wait() {
            return Err(hangs(stretch));
        }
        Ok(())
    }

    fn max_wait(&self) -> Duration {
        self.trial.0.script.lock().settings.quiet_time.max(OUTAGE) * MOST_QUIET_TIMES
    }

    /// Restarts every process, on lists that show the first write after `revision` and none later.
    fn restart_stale(&mut self, revision: u64) {
        let writes = writes_after(&self.trial.server().0.state.lock().storage, revision);
        self.stale_since = writes.first().map(|(_, write)| write.at);
        self.heals_at = Some(self.now + OUTAGE);
        (0..self.replicas.len()).for_each(|it| self.kill(it, RESTART_AFTER_CRASH));
    }

    fn finish(mut self) -> Outcome {
        (0..self.replicas.len()).for_each(|number| self.kill(number, Duration::ZERO));
        // A program may hold the trial, which would then never be freed.
        let script = std::mem::take(&mut *self.trial.0.script.lock());
        let (server, mut outcome) = (self.trial.server(), std::mem::take(&mut self.outcome));
        outcome.trace = trace_of(server, script.started_at, script.sites, script.crash_points);
        (outcome.settings, outcome.injected_at) =
            (script.settings, script.injected.map(|it| it.revision));
        outcome.server = Some((server.clone(), self.epoch));
        outcome
    }
}

fn hangs(time: Duration) -> String {
    format!("the scenario hangs: it has not settled or ended in {time:.0?}")
}

/// Runs one time slice. Returns how the program has ended, if it has, and whether the slice was cut
/// short.
fn run_slice(
    process: &mut Process<'_, ()>,
    id: RuntimeId,
    length: Duration,
    trial: &Trial,
    watchdog: &CancellationToken,
    is_alive: impl Fn() -> bool,
) -> (Option<thread::Result<()>>, bool) {
    let (began, mut interrupt) = (process.now(), pin!(trial.0.scheduler.begin(id)));
    let mut ended = process.run(length, watchdog.run_until_cancelled(&mut interrupt));
    let is_interrupted = interrupt.enable();
    // Each slice takes some time, or two runtimes that keep waking each other would stop all
    // clocks.
    if ended.is_none() && process.now() == began && is_alive() {
        ended = process.run(TICK, watchdog.cancelled());
    }
    (ended, is_interrupted)
}
