use std::collections::BTreeMap;
use std::time::Duration;

use arbitrary::Arbitrary;
use keylane::Phase::{Requested, Running, Stopping};
use keylane::{Member, Phase, Pool, PoolError, PoolListing};

use super::{Moment, Pick, Releases, Under};

type Key = Under<6>;
type Weight = Under<4>;
type Amount = Under<12>;

const PHASES: [Phase; 3] = [Requested, Running, Stopping];

#[derive(Arbitrary, Debug)]
pub enum Op {
    Request(Key, Weight),
    Adopt(Key, Weight, Under<3>),
    SetPhase(Key, Under<3>),
    Release(Key),
    SetMin(Under<5>),
    SetMax(Amount),
    SetQuota(Amount),
    SetSpare(Under<3>),
    Plan { demand: Amount },
    Overdue(Under<3>, Under<4>),
    BeginSync,
    Finish { listing: Pick, members: [Option<(Key, Weight, Under<3>)>; 3], grace: Under<3> },
    Abandon(Pick),
    Advance(Under<3>),
}

fn phase(index: Under<3>) -> Phase {
    PHASES[usize::from(index.0)]
}

#[derive(Clone, Copy)]
struct Entry {
    weight: u32,
    phase: Phase,
    since: Duration,
    reported: Moment,
}

#[derive(Default)]
struct Reference {
    now: Moment,
    min: u64,
    max: u64,
    quota: Option<u64>,
    spare: u64,
    members: BTreeMap<u8, Entry>,
    releases: Releases,
    last_finished: Moment,
}

impl Reference {
    fn weight(&self, phases: &[Phase]) -> u64 {
        let members = self.members.values().filter(|it| phases.contains(&it.phase));
        members.map(|it| u64::from(it.weight)).sum()
    }

    fn fits_max(&self, more: u64) -> bool {
        self.weight(&[Requested, Running]) + more <= self.max
    }

    fn fits_quota(&self, more: u64) -> bool {
        self.weight(&PHASES) + more <= self.quota.unwrap_or(self.max)
    }

    fn record(&mut self, key: u8, weight: u32, phase: Phase, reported: Moment) {
        let same_phase = self.members.get(&key).filter(|it| it.phase == phase);
        let since = same_phase.map_or(self.now.time, |it| it.since);
        self.members.insert(key, Entry { weight, phase, since, reported });
    }

    fn request(&mut self, key: u8, weight: u32, answer: Result<(), PoolError>) {
        match self.members.get(&key).copied() {
            Some(Entry { phase: Stopping, .. }) => {
                assert_eq!(answer, Err(PoolError::StillStopping))
            }
            None if !self.fits_max(weight.into()) => {
                assert!(matches!(answer, Err(PoolError::OverMax { .. })));
            }
            None if !self.fits_quota(weight.into()) => {
                assert!(matches!(answer, Err(PoolError::OverQuota { .. })));
            }
            known => {
                assert_eq!(answer, Ok(()));
                let (weight, phase) = known.map_or((weight, Requested), |it| (it.weight, it.phase));
                self.record(key, weight, phase, self.now);
            }
        }
    }

    /// Starts one unit at a time, for as long as another is both wanted and allowed.
    fn shortfall(&self, demand: u64) -> u64 {
        let wanted = demand.max(self.min);
        let useful = |more| self.weight(&[Requested, Running]) + more <= wanted + self.spare;
        let unserved = self.weight(&[Running]) < wanted;
        let starts =
            |&more: &u64| unserved && useful(more) && self.fits_max(more) && self.fits_quota(more);
        (1..).take_while(starts).last().unwrap_or(0)
    }

    /// Ties make more than one answer right, so this checks that none is too many or too few.
    fn check_surplus(&self, demand: u64, surplus: &[Member<u8>]) {
        let wanted = demand.max(self.min);
        if self.weight(&[Running]) < wanted {
            return assert_eq!(surplus, []);
        }
        assert!(surplus.is_sorted_by_key(|it| (it.phase, it.age)));
        assert!(surplus.iter().all(|it| it.phase != Stopping));
        let mut kept = self.members.clone();
        surplus.iter().for_each(|it| assert!(kept.remove(&it.key).is_some()));
        kept.retain(|_, it| it.phase != Stopping);
        assert!(kept.values().all(|it| it.phase == Running), "a straggler was kept");
        let serving: u64 = kept.values().map(|it| u64::from(it.weight)).sum();
        assert!(serving >= wanted, "the demand is no longer served");
        assert!(kept.values().all(|it| serving - u64::from(it.weight) < wanted), "more can go");
    }

    fn finish(&mut self, began: Moment, listed: &[(u8, u32, Phase)], grace: Duration) {
        if began.step < self.last_finished.step {
            return;
        }
        self.releases.finish(began, grace);
        self.last_finished = began;
        for &(key, weight, phase) in listed {
            if self.releases.contains(key) {
                continue;
            }
            let Some(&known) = self.members.get(&key) else {
                self.record(key, weight, phase, began);
                continue;
            };
            let is_news = known.reported.step < began.step;
            if is_news && (phase >= known.phase || known.reported.precedes(began, grace)) {
                self.record(key, weight, phase, known.reported);
            }
        }
        let is_listed = |key: u8| listed.iter().any(|line| line.0 == key);
        self.members.retain(|&key, it| is_listed(key) || !it.reported.precedes(began, grace));
    }

    fn check_members(&self, real: &[Member<u8>], wanted: impl Fn(Phase, Duration) -> bool) {
        assert!(real.iter().rev().is_sorted_by_key(|it| it.age));
        let mut real: Vec<_> =
            real.iter().map(|it| (it.key, it.weight, it.phase, it.age)).collect();
        real.sort_unstable();
        let all = self
            .members
            .iter()
            .map(|(&key, it)| (key, it.weight, it.phase, self.now.time - it.since));
        assert_eq!(real, all.filter(|&(_, _, phase, age)| wanted(phase, age)).collect::<Vec<_>>());
    }
}

struct Run {
    real: Pool<u8>,
    reference: Reference,
    listings: Vec<(PoolListing<u8>, Moment)>,
}

impl Run {
    async fn apply(&mut self, op: Op) {
        let Self { real, reference, listings } = self;
        let now = reference.now;
        match op {
            Op::Request(Under(key), Under(weight)) => {
                let before = real.stats();
                reference.request(key, weight.into(), real.request(key, weight.into()));
                let after = real.stats();
                assert!(after.total() <= after.quota.max(before.total()), "past the quota");
                assert!(after.supply() <= after.max.max(before.supply()), "past the max");
            }
            Op::Adopt(Under(key), Under(weight), to) => {
                real.adopt(key, weight.into(), phase(to));
                reference.record(key, weight.into(), phase(to), now);
            }
            Op::SetPhase(Under(key), to) => {
                let known = reference.members.get(&key).copied();
                assert_eq!(real.set_phase(&key, phase(to)), known.is_some());
                known.inspect(|it| reference.record(key, it.weight, phase(to), now));
            }
            Op::Release(Under(key)) => {
                reference.releases.note(key, now, reference.members.contains_key(&key));
                assert_eq!(real.release(&key), reference.members.remove(&key).is_some());
            }
            Op::SetMin(Under(min)) => {
                let valid = u64::from(min) <= reference.max;
                assert_eq!(real.set_min(min.into()).is_ok(), valid);
                reference.min = if valid { min.into() } else { reference.min };
            }
            Op::SetMax(Under(max)) => {
                let valid = u64::from(max) >= reference.min;
                assert_eq!(real.set_max(max.into()).is_ok(), valid);
                reference.max = if valid { max.into() } else { reference.max };
            }
            Op::SetQuota(Under(quota)) => {
                real.set_quota(quota.into());
                reference.quota = Some(quota.into());
            }
            Op::SetSpare(Under(spare)) => {
                real.set_spare(spare.into());
                reference.spare = spare.into();
            }
            Op::Plan { demand: Under(demand) } => {
                assert_eq!(real.shortfall(demand.into()), reference.shortfall(demand.into()));
                reference.check_surplus(demand.into(), &real.surplus(demand.into()));
            }
            Op::Overdue(late_in, limit) => {
                let overdue = real.overdue(phase(late_in), limit.seconds());
                reference.check_members(&overdue, |it, age| {
                    it == phase(late_in) && age >= limit.seconds()
                });
            }
            Op::BeginSync => listings.push((real.begin_sync(), now)),
            Op::Finish { listing, members, grace } => {
                let Some((listing, began)) = listing.take(listings) else { return };
                let lines = members.into_iter().flatten();
                let lines: Vec<_> = lines.map(|it| (it.0.0, it.1.0.into(), phase(it.2))).collect();
                listing.finish(lines.clone(), grace.seconds());
                reference.finish(began, &lines, grace.seconds());
            }
            Op::Abandon(listing) => drop(listing.take(listings)),
            Op::Advance(by) => {
                tokio::time::advance(by.seconds()).await;
                reference.now.time += by.seconds();
            }
        }
    }

    fn compare(&self) {
        let Self { real, reference, .. } = self;
        real.check_invariants();
        reference.check_members(&real.members(), |_, _| true);
        let stats = real.stats();
        let weights = PHASES.map(|phase| reference.weight(&[phase]));
        assert_eq!([stats.requested, stats.running, stats.stopping], weights);
    }
}

pub async fn check(ops: Vec<Op>) {
    let reference = Reference { max: 6, ..Reference::default() };
    let mut run = Run { real: Pool::new(6), reference, listings: vec![] };
    for op in ops {
        run.reference.now.step += 1;
        run.apply(op).await;
        run.compare();
    }
}
