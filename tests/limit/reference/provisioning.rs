use std::collections::BTreeMap;
use std::task::Poll;
use std::time::Duration;

use arbitrary::Arbitrary;
use keylane::{Listing, Permit, ProvisioningLimit, Turn};

use super::{Moment, Pick, Task, Under};

type Key = Under<5>;

#[derive(Arbitrary, Debug)]
pub enum Op {
    Admit(Key),
    TryAdmit(Key),
    WaitForSlot(Key),
    Release(Key),
    Adopt(Key),
    Acquire,
    TryAcquire,
    Poll(Pick),
    Drop(Pick),
    SetLimit(Under<4>),
    BeginSync,
    Finish { listing: Pick, in_flight: [Option<Key>; 3], grace: Under<3> },
    Abandon(Pick),
    Advance(Under<3>),
}

/// One stay in the line, named by the step at which it began.
#[derive(Debug, Clone, Copy, PartialEq)]
struct Place {
    step: usize,
    key: Option<u8>,
}

struct Holder {
    since: Duration,
    asked: Moment,
}

#[derive(Default)]
struct Reference {
    now: Moment,
    limit: usize,
    permits: usize,
    holders: BTreeMap<u8, Holder>,
    line: Vec<Place>,
    set_aside: Vec<Place>,
    last_asked: BTreeMap<u8, Moment>,
    last_released: BTreeMap<u8, Moment>,
    last_finished: Moment,
}

impl Reference {
    fn in_use(&self) -> usize {
        self.permits + self.holders.len() + self.set_aside.len()
    }

    fn has_room(&self) -> bool {
        self.line.is_empty() && self.in_use() < self.limit
    }

    fn hand_out(&mut self) {
        while !self.line.is_empty() && self.in_use() < self.limit {
            self.set_aside.push(self.line.remove(0));
        }
    }

    fn place_of(&self, key: u8) -> Option<Place> {
        self.line.iter().chain(&self.set_aside).copied().find(|place| place.key == Some(key))
    }

    fn keep_places(&mut self, keep: impl Fn(&Place) -> bool) {
        self.line.retain(&keep);
        self.set_aside.retain(&keep);
    }

    fn join(&mut self, key: Option<u8>) -> Place {
        let place = Place { step: self.now.step, key };
        self.line.push(place);
        place
    }

    fn hold(&mut self, key: u8, asked: Moment) {
        self.keep_places(|place| place.key != Some(key));
        self.holders.entry(key).or_insert(Holder { since: self.now.time, asked }).asked = asked;
    }

    fn try_admit(&mut self, key: u8) -> bool {
        self.last_asked.insert(key, self.now);
        let is_its_turn = self.set_aside.iter().any(|place| place.key == Some(key));
        let admitted = self.holders.contains_key(&key) || is_its_turn || self.has_room();
        if admitted {
            self.hold(key, self.now);
        }
        admitted
    }

    fn admit(&mut self, key: u8) -> Result<(), Place> {
        if self.try_admit(key) {
            return Ok(());
        }
        Err(self.place_of(key).unwrap_or_else(|| self.join(Some(key))))
    }

    fn release(&mut self, key: u8) -> bool {
        self.last_released.insert(key, self.now);
        let waited = self.place_of(key).is_some();
        self.keep_places(|place| place.key != Some(key));
        self.holders.remove(&key).is_some() || waited
    }

    fn finish(&mut self, began: Moment, in_flight: &[u8], grace: Duration) {
        if began.step < self.last_finished.step {
            return;
        }
        self.last_finished = began;
        for &key in in_flight {
            let released = self.last_released.get(&key).is_some_and(|at| at.step > began.step);
            if !released && !self.holders.contains_key(&key) {
                self.hold(key, self.place_of(key).map_or(began, |_| self.last_asked[&key]));
            }
        }
        self.holders.retain(|key, it| in_flight.contains(key) || !it.asked.precedes(began, grace));
    }
}

/// What a caller has in its hands.
#[expect(dead_code, reason = "turns and permits are held for what their drop does")]
enum Held {
    Ticket(Task<Turn<u8>>, Place),
    Turn(Turn<u8>, Place),
    WaitForSlot(Task<()>, u8, Option<Place>),
    Acquire(Task<Permit>, Option<Place>),
    Permit(Permit),
}

impl Held {
    fn place(&self) -> Option<Place> {
        match *self {
            Self::Ticket(_, place) | Self::Turn(_, place) => Some(place),
            Self::WaitForSlot(_, _, place) | Self::Acquire(_, place) => place,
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
    fn poll(self, reference: &mut Reference) -> Option<Self> {
        let in_line = self.place().is_some_and(|place| reference.line.contains(&place));
        match self {
            Self::Ticket(mut task, place) => {
                let poll = task.poll();
                assert_eq!(poll.is_pending(), in_line);
                Some(match poll {
                    Poll::Ready(turn) => Self::Turn(turn, place),
                    Poll::Pending => Self::Ticket(task, place),
                })
            }
            Self::WaitForSlot(mut task, key, place) => {
                let place = if in_line { place } else { reference.admit(key).err() };
                assert_eq!(task.poll().is_pending(), place.is_some());
                place.map(|_| Self::WaitForSlot(task, key, place))
            }
            Self::Acquire(mut task, mut place) => {
                if place.is_none() && !reference.has_room() {
                    place = Some(reference.join(None));
                }
                let poll = task.poll();
                assert_eq!(poll.is_pending(), place.is_some_and(|it| reference.line.contains(&it)));
                Some(match poll {
                    Poll::Ready(permit) => Self::Permit(permit),
                    Poll::Pending => Self::Acquire(task, place),
                })
            }
            Self::Turn(..) | Self::Permit(_) => Some(self),
        }
    }
}

struct Run {
    real: ProvisioningLimit<u8>,
    reference: Reference,
    held: Vec<Held>,
    listings: Vec<(Listing<u8>, Moment)>,
}

impl Run {
    async fn apply(&mut self, op: Op) {
        let Self { real, reference, held, listings } = self;
        let handle = real.clone();
        match op {
            Op::Admit(Under(key)) => match (real.admit(key), reference.admit(key)) {
                (Ok(()), Ok(())) => {}
                (Err(ticket), Err(place)) => held.push(Held::Ticket(Task::new(ticket), place)),
                (real, expected) => panic!("admit gave {real:?}, not {expected:?}"),
            },
            Op::TryAdmit(Under(key)) => assert_eq!(real.try_admit(key), reference.try_admit(key)),
            Op::WaitForSlot(Under(key)) => {
                let task = Task::new(async move { handle.wait_for_slot(key).await });
                held.extend(Held::WaitForSlot(task, key, None).poll(reference));
            }
            Op::Release(Under(key)) => assert_eq!(real.release(&key), reference.release(key)),
            Op::Adopt(Under(key)) => {
                real.adopt(key);
                reference.hold(key, reference.now);
            }
            Op::Acquire => {
                let task = Task::new(async move { handle.acquire().await });
                held.extend(Held::Acquire(task, None).poll(reference));
            }
            Op::TryAcquire => {
                let permit = real.try_acquire();
                assert_eq!(permit.is_some(), reference.has_room());
                held.extend(permit.map(Held::Permit));
            }
            Op::Poll(pick) => {
                let polled = pick.take(held).and_then(|it| it.poll(reference));
                held.extend(polled);
            }
            Op::Drop(pick) => drop(pick.take(held)),
            Op::SetLimit(Under(limit)) => {
                real.set_limit(limit.into());
                reference.limit = limit.into();
            }
            Op::BeginSync => listings.push((real.begin_sync(), reference.now)),
            Op::Finish { listing, in_flight, grace } => {
                let Some((listing, began)) = listing.take(listings) else { return };
                let in_flight: Vec<_> = in_flight.iter().flatten().map(|key| key.0).collect();
                listing.finish(in_flight.clone(), grace.seconds());
                reference.finish(began, &in_flight, grace.seconds());
            }
            Op::Abandon(listing) => drop(listing.take(listings)),
            Op::Advance(by) => {
                tokio::time::advance(by.seconds()).await;
                reference.now.time += by.seconds();
            }
        }
    }

    /// A place or a permit lasts exactly as long as some caller holds it.
    fn settle(&mut self) {
        let Self { reference, held, .. } = self;
        reference.permits = held.iter().filter(|it| matches!(it, Held::Permit(_))).count();
        reference.keep_places(|place| held.iter().any(|it| it.place() == Some(*place)));
        reference.hand_out();
    }

    fn compare(&self) {
        let Self { real, reference, held, .. } = self;
        real.check_invariants();
        assert_eq!(
            (real.limit(), real.in_use(), real.waiting()),
            (reference.limit, reference.in_use(), reference.line.len())
        );
        let ages: BTreeMap<_, _> = real.holders().into_iter().map(|it| (it.key, it.age)).collect();
        let now = reference.now.time;
        assert_eq!(
            ages,
            reference.holders.iter().map(|(&key, it)| (key, now - it.since)).collect()
        );
        assert!((0..5).all(|key| real.holds(&key) == ages.contains_key(&key)));
        for place in held.iter().filter(|it| it.is_asleep()).filter_map(Held::place) {
            assert!(reference.line.contains(&place), "{place:?} could go on and was not woken");
        }
    }
}

pub async fn check(ops: Vec<Op>) {
    let reference = Reference { limit: 1, ..Reference::default() };
    let mut run =
        Run { real: ProvisioningLimit::new(1), reference, held: vec![], listings: vec![] };
    for op in ops {
        run.reference.now.step += 1;
        run.apply(op).await;
        run.settle();
        run.compare();
    }
}
