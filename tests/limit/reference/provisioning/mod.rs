mod model;
mod turns;
mod waiter;

use std::collections::{BTreeMap, BTreeSet};
use std::task::Poll;

use arbitrary::Arbitrary;
use keylane::{Demand, Listing, Permit, Priority, ProvisioningLimit, Turn};

use self::model::Model;
use self::waiter::{Needs, Place, WHOLE};
use super::{Moment, Pick, Task, Under};

const KEYS: u8 = 7;
const KINDS: [&str; 2] = ["rack", "zone"];

type Key = Under<KEYS>;
type Kind = Under<2>;
type Name = Under<3>;

#[derive(Arbitrary, Debug)]
pub struct Setup {
    /// The limit, and the cap on the active scopes of each kind, at the start.
    limit: Under<4>,
    active_scopes: [Option<Under<2>>; 2],
    is_named: bool,
}

#[derive(Arbitrary, Debug, Clone, Copy)]
pub struct Want {
    /// A name and a weight for each kind.
    scopes: [Option<(Name, Under<3>)>; 2],
    weight: Option<Under<4>>,
    priority: Under<3>,
}

#[derive(Arbitrary, Debug, Clone, Copy)]
pub enum Op {
    Admit(Key, Option<Want>),
    AdmitWith(Key, Want),
    TryAdmit(Key, Option<Want>),
    WaitForSlot(Key, Option<Want>),
    Release(Key),
    Adopt(Key, Option<Want>),
    Acquire,
    TryAcquire,
    Poll(Pick),
    Drop(Pick),
    SetLimit(Under<5>),
    BeginSync,
    Finish {
        listing: Pick,
        in_flight: [Option<(Key, Option<Want>)>; 3],
        grace: Under<3>,
    },
    Abandon(Pick),
    Advance(Under<3>),
    /// Two keys take one slot in turn, often enough for those they pass over to become overdue.
    Churn(Key, Key, Want),
    Scoped(ScopedOp),
    MoreScoped(ScopedOp),
}

#[derive(Arbitrary, Debug, Clone, Copy)]
pub enum ScopedOp {
    SetScopeLimit(Kind, Under<4>),
    SetLimitOf(Kind, Name, Option<Under<4>>),
    SetActiveScopes(Kind, Option<Under<3>>),
    SetFailureBudget(Option<Under<3>>),
    Fail(Key),
}

fn both(want: Option<Want>) -> (Demand, Needs) {
    let Some(Want { scopes, weight, priority }) = want else {
        return (Demand::new(), Needs::plain());
    };
    let priority = [Priority::Low, Priority::Normal, Priority::High][usize::from(priority.0)];
    let weight = weight.map_or(1, |weight| weight.0.into());
    let (mut demand, mut weights) = (Demand::new().weight(weight).priority(priority), vec![]);
    for (kind, scope) in KINDS.into_iter().zip(scopes) {
        let Some((Under(name), Under(weight))) = scope else { continue };
        demand = demand.scope(kind, name.to_string(), weight.into());
        weights.push(((kind, name), weight.into()));
    }
    weights.push((WHOLE, weight));
    (demand, Needs { weights, priority })
}

/// What a caller has in its hands.
#[expect(dead_code, reason = "turns and permits are held for what their drop does")]
enum Held {
    Ticket(Task<Turn<u8>>, Place),
    Turn(Turn<u8>, Place),
    WaitForSlot(Task<()>, u8, Needs, Option<Place>),
    Acquire(Task<Permit>, Option<Place>),
    Permit(Permit),
}

impl Held {
    fn place(&self) -> Option<Place> {
        match *self {
            Self::Ticket(_, place) | Self::Turn(_, place) => Some(place),
            Self::WaitForSlot(.., place) | Self::Acquire(_, place) => place,
            Self::Permit(_) => None,
        }
    }

    fn is_asleep(&self) -> bool {
        match self {
            Self::Ticket(task, _) => !task.is_woken(),
            Self::WaitForSlot(task, ..) => !task.is_woken(),
            Self::Acquire(task, _) => !task.is_woken(),
            Self::Turn(..) | Self::Permit(_) => false,
        }
    }

    /// Polls it, and returns what the caller has afterwards.
    fn poll(self, model: &mut Model) -> Option<Self> {
        let in_line = self.place().is_some_and(|place| model.is_waiting(place));
        match self {
            Self::Ticket(mut task, place) => {
                let poll = task.poll();
                assert_eq!(poll.is_pending(), in_line);
                Some(match poll {
                    Poll::Ready(turn) => Self::Turn(turn, place),
                    Poll::Pending => Self::Ticket(task, place),
                })
            }
            Self::WaitForSlot(mut task, key, needs, place) => {
                let poll = task.poll();
                let place = if in_line { place } else { model.admit(key, needs.clone()).err() };
                assert_eq!(poll.is_pending(), place.is_some());
                place.map(|_| Self::WaitForSlot(task, key, needs, place))
            }
            Self::Acquire(mut task, place) => {
                let poll = task.poll();
                let place = place.unwrap_or_else(|| model.join(None, Needs::plain()));
                model.ask_again(place, Needs::plain());
                model.hand_out();
                assert_eq!(poll.is_pending(), model.is_waiting(place));
                Some(match poll {
                    Poll::Ready(permit) => Self::Permit(permit),
                    Poll::Pending => Self::Acquire(task, Some(place)),
                })
            }
            Self::Turn(..) | Self::Permit(_) => Some(self),
        }
    }
}

struct Run {
    real: ProvisioningLimit<u8>,
    model: Model,
    held: Vec<Held>,
    listings: Vec<(Listing<u8>, Moment)>,
}

impl Run {
    async fn step(&mut self, op: Op) {
        self.model.now.step += 1;
        let caps = self.caps();
        self.apply(op).await;
        self.model.reviews_offers |= self.caps().iter().zip(caps).any(|(&new, old)| new < old);
        // A place or a permit lasts exactly as long as some caller holds it.
        let Self { model, held, .. } = self;
        model.permits = held.iter().filter(|it| matches!(it, Held::Permit(_))).count();
        model.keep_places(|place| held.iter().any(|it| it.place() == Some(place)));
        model.hand_out();
        self.compare();
    }

    fn caps(&self) -> Vec<usize> {
        let Self { model, .. } = self;
        // No demand names the fourth scope, so that has the limit of its kind.
        let scopes = KINDS.into_iter().flat_map(|kind| (0..4).map(move |name| (kind, name)));
        let active = KINDS.map(|kind| model.turns.limit(kind));
        scopes.chain([WHOLE]).map(|scope| model.limit(scope)).chain(active).collect()
    }

    async fn apply(&mut self, op: Op) {
        let Self { real, model, held, listings } = self;
        let handle = real.clone();
        match op {
            Op::Admit(Under(key), want) => {
                let (demand, needs) = both(want);
                match (real.admit_with(key, demand), model.admit(key, needs)) {
                    (Ok(()), Ok(())) => {}
                    (Err(ticket), Err(place)) => held.push(Held::Ticket(Task::new(ticket), place)),
                    (real, expected) => panic!("admit gave {real:?}, not {expected:?}"),
                }
            }
            Op::TryAdmit(Under(key), want) => {
                let (demand, needs) = both(want);
                let answer = real.try_admit_with(key, demand);
                model.learn_nesting(key, &needs);
                let is_known = model.holders.contains_key(&key) || model.place_of(key).is_some();
                let may_ask = is_known || model.lets_in(&needs);
                assert_eq!(answer, may_ask && model.admit(key, needs).is_ok());
            }
            Op::WaitForSlot(Under(key), want) => {
                let (demand, needs) = both(want);
                let task = Task::new(async move { handle.wait_for_slot_with(key, demand).await });
                held.extend(Held::WaitForSlot(task, key, needs, None).poll(model));
            }
            Op::Release(Under(key)) => assert_eq!(real.release(&key), model.release(key)),
            Op::Adopt(Under(key), want) => {
                let (demand, needs) = both(want);
                real.adopt_with(key, demand);
                model.adopt(key, want.map(|_| needs), model.now);
            }
            Op::Acquire => {
                held.extend(Held::Acquire(Task::new(real.acquire_owned()), None).poll(model));
            }
            Op::TryAcquire => {
                let permit = real.try_acquire();
                assert_eq!(permit.is_some(), model.lets_in(&Needs::plain()));
                if let Some(permit) = permit {
                    let place = model.join(None, Needs::plain());
                    model.hand_out();
                    assert!(!model.is_waiting(place), "a permit overtook a waiter");
                    held.push(Held::Permit(permit));
                }
            }
            Op::Poll(pick) => {
                let polled = pick.take(held).and_then(|it| it.poll(model));
                held.extend(polled);
            }
            Op::Drop(pick) => drop(pick.take(held)),
            Op::SetLimit(Under(limit)) => {
                real.set_limit(limit.into());
                model.limits.insert(WHOLE, limit.into());
            }
            Op::BeginSync => listings.push((real.begin_sync(), model.now)),
            Op::Finish { listing, in_flight, grace } => {
                let Some((listing, began)) = listing.take(listings) else { return };
                let listed = in_flight.iter().flatten().map(|&(Under(key), want)| {
                    let (demand, needs) = both(want);
                    ((key, demand), (key, want.map(|_| needs)))
                });
                let (demands, needs): (Vec<_>, Vec<_>) = listed.unzip();
                listing.finish_with(demands, grace.seconds());
                model.finish(began, &needs, grace.seconds());
            }
            Op::Abandon(listing) => drop(listing.take(listings)),
            Op::Advance(by) => {
                tokio::time::advance(by.seconds()).await;
                model.now.time += by.seconds();
            }
            Op::Scoped(op) | Op::MoreScoped(op) => self.apply_scoped(op),
            Op::AdmitWith(..) | Op::Churn(..) => unreachable!("it was spelled out"),
        }
    }

    fn apply_scoped(&mut self, op: ScopedOp) {
        let Self { real, model, .. } = self;
        let kind = |Under(kind): Kind| KINDS[usize::from(kind)];
        match op {
            ScopedOp::SetScopeLimit(of, Under(limit)) => {
                real.set_scope_limit(kind(of), limit.into());
                model.kind_limits.insert(kind(of), limit.into());
            }
            ScopedOp::SetLimitOf(of, Under(name), Some(Under(limit))) => {
                real.set_limit_of(kind(of), &name.to_string(), limit.into());
                model.limits.insert((kind(of), name), limit.into());
            }
            ScopedOp::SetLimitOf(of, Under(name), None) => {
                real.reset_limit_of(kind(of), &name.to_string());
                model.limits.remove(&(kind(of), name));
            }
            ScopedOp::SetActiveScopes(of, limit) => {
                let limit = limit.map(|limit| limit.0.into());
                real.set_active_scopes(kind(of), limit.unwrap_or(usize::MAX));
                model.turns.set_limit(kind(of), limit, &model.active());
            }
            ScopedOp::SetFailureBudget(budget) => {
                model.failure_budget = budget.map(|budget| budget.0.into());
                real.set_failure_budget(model.failure_budget.unwrap_or(usize::MAX));
            }
            ScopedOp::Fail(Under(key)) => {
                real.fail(key);
                model.release(key);
                model.failed.insert(key);
            }
        }
    }

    fn compare(&self) {
        let Self { real, model, held, .. } = self;
        real.check_invariants();
        assert_eq!(
            (real.limit(), real.in_use(), real.waiting(), real.is_halted()),
            (model.limit(WHOLE), model.in_use(WHOLE), model.line.len(), model.is_halted())
        );
        let ages: BTreeMap<_, _> = real.holders().into_iter().map(|it| (it.key, it.age)).collect();
        let now = model.now.time;
        assert_eq!(ages, model.holders.iter().map(|(&key, it)| (key, now - it.since)).collect());
        assert_eq!(BTreeSet::from_iter(real.failed()), model.failed);
        for key in 0..KEYS {
            assert_eq!(real.holds(&key), ages.contains_key(&key));
            let waiter = model.line.iter().find(|it| Some(it.place) == model.place_of(key));
            let expected = waiter.map(|waiter| {
                let ahead = model.line.iter().filter(|it| it.seniority() < waiter.seniority());
                (model.is_too_large(&waiter.needs), ahead.count() + 1)
            });
            assert_eq!(real.explain(&key).map(|why| (why.is_too_large(), why.number)), expected);
        }
        for scope in real.scopes() {
            let id = (scope.kind, scope.name.parse().unwrap());
            let waiters =
                model.line.iter().filter(|it| it.needs.weights.iter().any(|it| it.0 == id));
            let expected = (model.limit(id), model.in_use(id), waiters.count());
            assert_eq!((scope.limit, scope.in_use, scope.waiting), expected);
        }
        for place in held.iter().filter(|it| it.is_asleep()).filter_map(Held::place) {
            assert!(model.is_waiting(place), "{place:?} could go on and was not woken");
        }
    }
}

fn spelled_out(op: Op) -> Vec<Op> {
    match op {
        Op::AdmitWith(key, want) => vec![Op::Admit(key, Some(want))],
        Op::Churn(a, b, want) => {
            let turn = |next, last| [Op::Admit(next, Some(want)), Op::Release(last)];
            [turn(a, b), turn(b, a)].concat().repeat(5)
        }
        other => vec![other],
    }
}

pub async fn check(Setup { limit, active_scopes, is_named }: Setup, ops: Vec<Op>) {
    let real =
        if is_named { ProvisioningLimit::named("hosts", 0) } else { ProvisioningLimit::new(0) };
    let mut run = Run { real, model: Model::default(), held: vec![], listings: vec![] };
    let turns = (0..).zip(active_scopes).map(|(kind, limit)| {
        Op::Scoped(ScopedOp::SetActiveScopes(Under(kind), limit.map(|it| Under(it.0 + 1))))
    });
    let ops = [Op::SetLimit(Under(limit.0 + 1))].into_iter().chain(turns).chain(ops);
    for op in ops.flat_map(spelled_out) {
        run.step(op).await;
    }
}
