//! What can be done to a queue, over few enough keys and times that they keep colliding.

use std::time::Duration;

use arbitrary::Arbitrary;
use keylane::Priority;

use super::model::{NEVER, PRIORITIES, Time};

pub const KEYS: u8 = 7;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub u8);

impl Arbitrary<'_> for Key {
    fn arbitrary(bytes: &mut arbitrary::Unstructured<'_>) -> arbitrary::Result<Self> {
        bytes.int_in_range(0..=KEYS - 1).map(Self)
    }
}

/// What a key can depend on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Arbitrary)]
pub enum Subject {
    Network,
    Image,
}

#[derive(Debug, Clone, Copy, Default, Arbitrary)]
pub struct Setup {
    concurrency: u8,
    group_limit: u8,
    pub fair: bool,
    weighted: bool,
    pub debounced: bool,
    pub paced: bool,
    pub bounded: bool,
    pub named: bool,
}

impl Setup {
    pub fn concurrency(&self) -> usize {
        usize::from(self.concurrency % 4 + 1)
    }

    /// Zero stands for no groups.
    pub fn group_limit(&self) -> usize {
        usize::from(self.group_limit % 3)
    }

    pub fn group(&self, choice: u8) -> Option<u8> {
        Some(choice % 3).filter(|&group| group != 0 && self.group_limit() != 0)
    }

    pub fn tenant(&self, key: Key) -> Option<u8> {
        self.fair.then_some(key.0 % 3)
    }

    pub fn weight(&self, tenant: u8) -> u32 {
        if self.weighted { [0, 2, 3][usize::from(tenant)] } else { 1 }
    }
}

#[derive(Debug, Clone, Copy, Arbitrary)]
pub struct Delay(pub u8);

impl Delay {
    /// Zero more than half of the time, and now and then too long ever to end.
    pub fn get(self) -> Time {
        match self.0 {
            ..150 => 0,
            253.. => NEVER,
            other => Time::from(other % 12 + 1),
        }
    }
}

pub fn duration(time: Time) -> Duration {
    if time == NEVER { Duration::MAX } else { Duration::from_millis(time) }
}

#[derive(Debug, Clone, Copy, Arbitrary)]
pub struct Level(pub u8);

impl Level {
    pub fn get(self) -> Priority {
        PRIORITIES[usize::from(self.0 % 3)]
    }
}

#[derive(Debug, Clone, Copy, Arbitrary)]
pub struct Add {
    pub delay: Delay,
    pub priority: Level,
    pub respects_backoff: bool,
    /// Then the priority is `Low`.
    pub is_resync: bool,
    pub group: u8,
    intent: u8,
}

impl Add {
    pub fn plain(group: u8) -> Self {
        Self {
            delay: Delay(0),
            priority: Level(1),
            respects_backoff: false,
            is_resync: false,
            group,
            intent: 0,
        }
    }

    pub fn supersedes(&self) -> bool {
        self.intent >= 224
    }
}

#[derive(Debug, Clone, Copy, Arbitrary)]
pub enum End {
    Done,
    GiveUp,
    Requeue(Delay, Failures),
    Advance(Delay, Failures),
    Retry(Delay),
    Wait(Failures),
}

#[derive(Debug, Clone, Copy, PartialEq, Arbitrary)]
pub enum Failures {
    AsUsual,
    Keep,
    Count,
}

/// A `u8` picks one of the items or getters that there are.
#[derive(Debug, Clone, Copy, Arbitrary)]
pub enum Op {
    Add(Key, Add),
    AddTwo([(Key, Add); 2]),
    TryAdd(Key, u8),
    AddAndWait(Key, u8),
    Reschedule(Key, Delay, u8),
    Remove(Key),
    TryGet,
    NewGetter,
    PollGetter(u8),
    DropGetter(u8),
    /// Polls woken getters until none is, and then checks that none could go on.
    Settle,
    Finish(u8, End, Option<Level>),
    /// Takes and finishes keys many times over, which is what starves a level.
    Churn(End, Option<Level>),
    DropItem(u8),
    StepAside(u8),
    /// Ends the future that an item stands aside for.
    EndAside(u8),
    /// The same, but nobody polls the item yet.
    WakeAside(u8),
    DropAside(u8),
    /// Mostly resumes.
    Pause(u8),
    EndFuture(Key),
    PassTime(u8),
    SetConcurrency(u8),
    AwaitIdle,
    DependOn(u8, Subject),
    Notify(Subject),
    AskIfSuperseded(u8),
    /// Mostly does nothing, or few sequences would get far.
    ShutDown(u8),
}
