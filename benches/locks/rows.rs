//! Which locks run which work.

use std::rc::Rc;
use std::time::Duration;

use keylane::{KeyedMutex, KeyedRwLock, KeyedSemaphore};
use tokio::sync::{Mutex, RwLock, Semaphore};

use crate::contenders::{Bare, ByHand, Hashed, HashedSaa, Key, Lock, SccBuckets};
use crate::support::{node_name, number};
use crate::work::{THREADS, Work};

/// One kind of work, and the locks that do it. Keylane comes first.
pub struct Row {
    pub name: &'static str,
    pub locks_per_round: u64,
    pub cells: Vec<Cell>,
}

pub struct Cell {
    pub name: &'static str,
    pub role: Role,
    /// Times a number of rounds.
    pub time: Box<dyn Fn(u64) -> Duration>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Keylane,
    /// An exact lock from another crate.
    Published,
    /// An exact lock from another crate, which cannot be held across an await.
    Blocking,
    /// An exact lock made of a `DashMap`.
    ByHand,
    /// A hashed lock with few slots.
    FewSlots,
    /// A lock that unrelated keys share.
    Hashed,
    /// No keyed lock at all.
    Bare,
}

/// The rows of each table. "Held" means across an await; otherwise a key is unlocked at once.
pub fn tables() -> [(&'static str, Vec<Row>); 3] {
    let zipf = || Work::tasks_on_zipf_keys(1000, 10_000, number);
    let mutex = vec![
        mutex("u64, uncontended", Work::threads(1, 1024, number)),
        mutex("String of 40 bytes, uncontended", Work::threads(1, 1024, long_name)),
        mutex("Two threads, different keys", Work::threads(THREADS, 1024, number)),
        mutex("64 tasks on one key", Work::tasks_on_one_key(64, number)),
        mutex("64 tasks on one key, held", Work::tasks_on_one_key(64, number).held()),
        mutex("1000 tasks, Zipf keys, held", zipf().held()),
        mutex(
            "1000 tasks, Zipf Strings, held",
            Work::tasks_on_zipf_keys(1000, 10_000, long_name).held(),
        ),
        mutex("1000 tasks, Zipf keys", zipf()),
        mutex("1000 tasks, a key each, held", Work::tasks_on_own_keys(1000, number).held()),
        mutex("Short String, uncontended", Work::threads(1, 1024, short_name)),
        mutex("64 tasks on one String, held", Work::tasks_on_one_key(64, node_name).held()),
        mutex("1000 tasks, a String each, held", Work::tasks_on_own_keys(1000, node_name).held()),
    ];
    let shared_work = |row: fn(&'static str, Work<u64>) -> Row| {
        vec![
            row("u64, uncontended", Work::threads(1, 1024, number)),
            row("64 tasks on one key, held", Work::tasks_on_one_key(64, number).held()),
            row("1000 tasks, Zipf keys, held", zipf().held()),
        ]
    };
    [
        ("KeyedMutex", mutex),
        ("KeyedRwLock", shared_work(rwlock)),
        ("KeyedSemaphore", shared_work(semaphore)),
    ]
}

fn long_name(index: usize) -> String {
    format!("westus/{}", node_name(index))
}

fn short_name(index: usize) -> String {
    format!("vm-{index:04}")
}

fn mutex<K: Key>(name: &'static str, work: Work<K>) -> Row {
    let mut exact = RowBuilder::new(name, work)
        .with::<KeyedMutex<K>>("keylane", Role::Keylane)
        .with::<lockable::LockPool<K>>("lockable", Role::Published)
        .with::<keyed_lock::r#async::KeyedLock<K>>("keyed-lock", Role::Published)
        .with::<key_mutex::tokio::KeyMutex<K, ()>>("key-mutex", Role::Published);
    if !exact.work.is_held() {
        exact = exact.with::<lockmap::LockMap<K, ()>>("lockmap", Role::Blocking);
    }
    exact
        .with::<ByHand<K, Mutex<()>>>("DashMap", Role::ByHand)
        .with::<Hashed<2>>("hashed 2", Role::FewSlots)
        .with::<Hashed<32>>("hashed 32", Role::FewSlots)
        .with::<Hashed<1024>>("hashed 1024", Role::Hashed)
        .with::<HashedSaa>("hashed saa", Role::Hashed)
        .with::<SccBuckets<K>>("scc", Role::Hashed)
        .with::<Bare<Mutex<()>>>("bare tokio", Role::Bare)
        .row
}

fn rwlock(name: &'static str, work: Work<u64>) -> Row {
    RowBuilder::new(name, work)
        .with::<KeyedRwLock<u64>>("keylane", Role::Keylane)
        .with::<key_mutex::tokio::KeyRwLock<u64, ()>>("key-mutex", Role::Published)
        .with::<Bare<RwLock<()>>>("bare tokio", Role::Bare)
        .row
}

fn semaphore(name: &'static str, work: Work<u64>) -> Row {
    RowBuilder::new(name, work)
        .with::<KeyedSemaphore<u64>>("keylane", Role::Keylane)
        .with::<ByHand<u64, Semaphore>>("DashMap", Role::ByHand)
        .with::<Bare<Semaphore>>("bare tokio", Role::Bare)
        .row
}

struct RowBuilder<K> {
    row: Row,
    work: Rc<Work<K>>,
}

impl<K: Key> RowBuilder<K> {
    fn new(name: &'static str, work: Work<K>) -> Self {
        let row = Row { name, locks_per_round: work.locks_per_round(), cells: Vec::new() };
        Self { row, work: Rc::new(work) }
    }

    fn with<L: Lock<K>>(mut self, name: &'static str, role: Role) -> Self {
        let work = Rc::clone(&self.work);
        let time = Box::new(move |rounds| work.time::<L>(rounds));
        self.row.cells.push(Cell { name, role, time });
        self
    }
}
