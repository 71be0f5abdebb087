use std::task::Poll;
use std::time::Duration;

use arbitrary::Arbitrary;
use keylane::{Overweight, Throttle, ThrottleError};

use super::meter::{Meter, RateSpec};
use super::{Pick, Task, Under};

const KEYS: u8 = 3;

type Key = Under<KEYS>;
type Weight = Under<4>;

#[derive(Arbitrary, Debug)]
pub enum Op {
    Try(Key),
    TryMany(Key, Weight),
    TryAll([Option<(Key, Under<3>)>; 3]),
    AcquireMany(Key, Weight),
    AcquireAll([Option<(Key, Under<3>)>; 3]),
    Poll(Pick),
    PollWoken,
    Cancel(Pick),
    Pause(Key, Under<3>),
    PauseWithoutBurst(Key, Under<3>),
    SetRemaining(Key, Under<6>),
    Resume(Key),
    SetRate(Key, Option<RateSpec>),
    SetDefaultRate(RateSpec),
    Len,
    Advance { millis: u8 },
    AdvanceSeconds(Under<3>),
}

/// A key and a weight.
type Charge = (u8, u32);

fn charges(list: [Option<(Key, Under<3>)>; 3]) -> Vec<Charge> {
    list.into_iter().flatten().map(|(key, weight)| (key.0, weight.0.into())).collect()
}

fn merged(charges: &[Charge]) -> Vec<Charge> {
    let mut merged: Vec<Charge> = Vec::new();
    for &(key, weight) in charges {
        match merged.iter_mut().find(|earlier| earlier.0 == key) {
            Some(earlier) => earlier.1 += weight,
            None => merged.push((key, weight)),
        }
    }
    merged
}

#[derive(Clone)]
struct Budget {
    meter: Meter,
    has_own_rate: bool,
    paused_for: Duration,
    /// How long a burst that has been lowered would still take to refill.
    lowered_for: Duration,
    /// What spaces the requests after a pause, and how long until it starts to fill.
    recovery: Option<(Meter, Duration)>,
}

impl Budget {
    fn advance(&mut self, by: Duration) {
        self.meter.advance(by);
        self.paused_for = self.paused_for.saturating_sub(by);
        self.lowered_for = self.lowered_for.saturating_sub(by);
        if let Some((meter, starts_in)) = &mut self.recovery {
            meter.advance(by.saturating_sub(*starts_in));
            *starts_in = starts_in.saturating_sub(by);
        }
        self.recovery.take_if(|(meter, starts_in)| starts_in.is_zero() && meter.is_full());
    }

    fn charge(&mut self, weight: u32) {
        self.meter.charge(weight);
        self.recovery.iter_mut().for_each(|(meter, _)| meter.charge(weight));
    }

    fn start_recovery(&mut self) {
        let mut meter = Meter::full(self.meter.spec.as_bucket());
        meter.set_left(1);
        self.recovery = Some((meter, self.paused_for));
        self.advance(Duration::ZERO);
    }

    fn change_to(&mut self, spec: RateSpec) {
        let keeps_left = !self.lowered_for.is_zero();
        if spec.burst() < self.meter.spec.burst() {
            self.lowered_for = self.lowered_for.max(self.meter.full_in());
        }
        self.meter.change_to(spec, keeps_left);
        self.recovery.iter_mut().for_each(|(meter, _)| meter.change_to(spec.as_bucket(), true));
        self.advance(Duration::ZERO);
    }

    fn admits_after(&self, delay: Duration, weight: u32) -> bool {
        let mut later = self.clone();
        later.advance(delay);
        let is_spaced = later.recovery.is_none_or(|(meter, _)| meter.has_room(weight));
        later.paused_for.is_zero() && later.meter.has_room(weight) && is_spaced
    }
}

struct Waiter {
    task: Task<Result<(), Overweight>>,
    charges: Vec<Charge>,
    /// It stands in the lines of this many of its keys, the last of which held it up.
    lines: usize,
}

struct Run {
    real: Throttle<u8>,
    default: RateSpec,
    /// No key ever leaves.
    budgets: Vec<Budget>,
    /// In the order of arrival.
    waiters: Vec<Waiter>,
}

impl Run {
    fn budget(&mut self, key: u8) -> &mut Budget {
        &mut self.budgets[usize::from(key)]
    }

    fn is_too_heavy(&self, &(key, weight): &Charge) -> bool {
        weight > self.budgets[usize::from(key)].meter.spec.burst()
    }

    fn admits_after(&self, delay: Duration, &(key, weight): &Charge) -> bool {
        self.budgets[usize::from(key)].admits_after(delay, weight)
    }

    /// Whether one of the first `ahead` waiters stands in the key's line.
    fn has_line(&self, key: u8, ahead: usize) -> bool {
        let mut lines = self.waiters[..ahead].iter().flat_map(|it| &it.charges[..it.lines]);
        lines.any(|charge| charge.0 == key)
    }

    fn holds_up(&self, charge: &Charge, ahead: usize) -> bool {
        self.has_line(charge.0, ahead) || !self.admits_after(Duration::ZERO, charge)
    }

    fn charge(&mut self, charges: &[Charge]) {
        charges.iter().for_each(|&(key, weight)| self.budget(key).charge(weight));
    }

    fn check_try(&mut self, charges: &[Charge], answer: Result<(), ThrottleError>) {
        let (charges, ahead) = (merged(charges), self.waiters.len());
        if charges.iter().any(|charge| self.is_too_heavy(charge)) {
            return assert!(matches!(answer, Err(ThrottleError::Overweight(_))));
        }
        if !charges.iter().any(|charge| self.holds_up(charge, ahead)) {
            assert_eq!(answer, Ok(()));
            return self.charge(&charges);
        }
        let Err(ThrottleError::Throttled(refusal)) = answer else { panic!("got {answer:?}") };
        let passes_after = |delay| charges.iter().all(|charge| self.admits_after(delay, charge));
        let sooner = refusal.wait().checked_sub(Duration::from_nanos(1)).expect("a wait of zero");
        assert!(passes_after(refusal.wait()), "{refusal} is too soon");
        let is_exact = !charges.iter().any(|charge| self.has_line(charge.0, ahead));
        assert!(!(is_exact && passes_after(sooner)), "{refusal} is too late");
    }

    fn start(&mut self, charges: &[Charge], task: Task<Result<(), Overweight>>) {
        self.waiters.push(Waiter { task, charges: merged(charges), lines: 0 });
        self.poll(self.waiters.len() - 1);
    }

    fn poll(&mut self, index: usize) {
        let answer = self.waiters[index].task.poll();
        let charges = self.waiters[index].charges.clone();
        if charges.iter().any(|charge| self.is_too_heavy(charge)) {
            assert!(matches!(answer, Poll::Ready(Err(_))));
        } else if let Some(holdup) = charges.iter().position(|it| self.holds_up(it, index)) {
            assert_eq!(answer, Poll::Pending);
            return self.waiters[index].lines = holdup + 1;
        } else {
            assert_eq!(answer, Poll::Ready(Ok(())));
            self.charge(&charges);
        }
        self.waiters.remove(index);
    }

    /// Youngest first, which is the order least likely to hide an overtaking.
    fn poll_woken(&mut self) {
        while let Some(index) = self.waiters.iter().rposition(|waiter| waiter.task.is_woken()) {
            self.poll(index);
        }
    }

    async fn advance(&mut self, by: Duration) {
        tokio::time::advance(by).await;
        self.budgets.iter_mut().for_each(|budget| budget.advance(by));
    }

    async fn apply(&mut self, op: Op) {
        let real = self.real.clone();
        match op {
            Op::Try(Under(key)) => {
                self.check_try(&[(key, 1)], real.try_acquire(key).map_err(Into::into))
            }
            Op::TryMany(Under(key), Under(weight)) => {
                self.check_try(&[(key, weight.into())], real.try_acquire_many(key, weight.into()));
            }
            Op::TryAll(list) => self.check_try(&charges(list), real.try_acquire_all(charges(list))),
            Op::AcquireMany(Under(key), Under(weight)) => {
                let task = Task::new(async move { real.acquire_many(key, weight.into()).await });
                self.start(&[(key, weight.into())], task);
            }
            Op::AcquireAll(list) => {
                let task = Task::new(async move { real.acquire_all(charges(list)).await });
                self.start(&charges(list), task);
            }
            Op::Poll(pick) => pick.index(&self.waiters).into_iter().for_each(|it| self.poll(it)),
            Op::PollWoken => self.poll_woken(),
            Op::Cancel(pick) => drop(pick.take(&mut self.waiters)),
            Op::Pause(Under(key), time) => {
                real.pause(key, time.seconds());
                self.budget(key).paused_for = self.budget(key).paused_for.max(time.seconds());
            }
            Op::Resume(Under(key)) => {
                real.resume(key);
                let budget = self.budget(key);
                budget.paused_for = Duration::ZERO;
                if budget.recovery.as_ref().is_some_and(|(_, starts_in)| !starts_in.is_zero()) {
                    budget.start_recovery();
                }
            }
            Op::PauseWithoutBurst(Under(key), time) => {
                real.pause_without_burst(key, time.seconds());
                self.budget(key).paused_for = self.budget(key).paused_for.max(time.seconds());
                self.budget(key).start_recovery();
            }
            Op::SetRemaining(Under(key), Under(left)) => {
                real.set_remaining(key, left.into());
                self.budget(key).meter.set_left(left.into());
            }
            Op::SetRate(Under(key), own) => {
                match own {
                    Some(own) => real.set_rate(key, own.rate()).unwrap(),
                    None => real.reset_rate(key),
                }
                let spec = own.unwrap_or(self.default);
                self.budget(key).has_own_rate = own.is_some();
                self.budget(key).change_to(spec);
            }
            Op::SetDefaultRate(spec) => {
                real.set_default_rate(spec.rate()).unwrap();
                self.default = spec;
                let followers = self.budgets.iter_mut().filter(|budget| !budget.has_own_rate);
                followers.for_each(|budget| budget.change_to(spec));
            }
            Op::Len => {
                let in_use = (0..).zip(&self.budgets).filter(|&(key, budget)| {
                    let everything = (key, budget.meter.spec.burst());
                    budget.has_own_rate
                        || !budget.lowered_for.is_zero()
                        || self.holds_up(&everything, self.waiters.len())
                });
                assert_eq!(real.len(), in_use.count());
            }
            Op::Advance { millis } => self.advance(Duration::from_millis(millis.into())).await,
            Op::AdvanceSeconds(by) => self.advance(by.seconds()).await,
        }
    }

    fn compare(&self) {
        self.real.check_invariants();
        for (key, budget) in (0..).zip(&self.budgets) {
            assert_eq!(self.real.rate(&key), budget.meter.spec.rate());
            let status = self.real.explain(&key);
            let lines = self.waiters.iter().flat_map(|it| &it.charges[..it.lines]);
            assert_eq!(status.waiting, lines.filter(|charge| charge.0 == key).count());
            assert_eq!(status.paused_for.unwrap_or_default(), budget.paused_for);
            assert_eq!(
                status.remaining as usize,
                (1..).take_while(|&n| budget.meter.has_room(n)).count()
            );
            assert_eq!(status.wait.is_zero(), !self.holds_up(&(key, 1), self.waiters.len()));
        }
        for (index, waiter) in self.waiters.iter().enumerate().filter(|it| !it.1.task.is_woken()) {
            let lines = &waiter.charges[..waiter.lines];
            let has_to_wait = self.holds_up(&lines[lines.len() - 1], index)
                && !lines.iter().any(|charge| self.is_too_heavy(charge));
            assert!(has_to_wait, "waiter {index} could go on and was not woken");
        }
    }
}

pub async fn check(default: RateSpec, ops: Vec<Op>) {
    let (has_own_rate, paused_for, lowered_for, recovery) = Default::default();
    let budget =
        Budget { meter: Meter::full(default), has_own_rate, paused_for, lowered_for, recovery };
    let real = Throttle::new(default.rate()).unwrap();
    let mut run = Run { real, default, budgets: vec![budget; KEYS.into()], waiters: vec![] };
    for op in ops {
        run.apply(op).await;
        run.compare();
    }
    // With every budget full, nothing but a deadlock could keep all the waiters waiting.
    while let waiting @ 1.. = run.waiters.len() {
        run.advance(Duration::from_secs(60)).await;
        run.poll_woken();
        assert!(run.waiters.len() < waiting, "the waiters are stuck");
    }
}
