//! The keys that come due later, earliest first.

use super::entry::{Entries, Id, Location};
use crate::collections::shrink::smaller_capacity;
use crate::time::Tick;

/// Four children fill a cache line, and halve the depth of a binary heap.
const ARITY: usize = 4;

/// From here on the heap grows by a quarter, since doubling could leave half of it unused.
const LARGE: usize = 1 << 17;

#[derive(Clone, Copy)]
struct Timer {
    due: Tick,
    /// Orders timers that are due in the same nanosecond, as they are on a paused clock.
    serial: u32,
    id: Id,
}

impl Timer {
    /// One number, which is compared without a branch.
    #[inline]
    fn order(&self) -> u128 {
        u128::from(self.due.0) << 64 | u128::from(self.serial)
    }
}

/// A heap whose entries know their positions, so that a timer is moved or cancelled in place and
/// leaves nothing stale behind. The standard library's heap cannot do that.
#[derive(Default)]
pub(super) struct Timers {
    heap: Vec<Timer>,
    last_serial: u32,
}

impl Timers {
    #[inline]
    pub(super) fn first(&self) -> Option<(Tick, Id)> {
        self.heap.first().map(|timer| (timer.due, timer.id))
    }

    pub(super) fn due<K>(&self, entries: &Entries<K>, id: Id) -> Tick {
        self.heap[entries[id].first_link as usize].due
    }

    pub(super) fn insert<K>(&mut self, entries: &mut Entries<K>, id: Id, due: Tick) {
        self.last_serial = self.last_serial.wrapping_add(1);
        let timer = Timer { due, serial: self.last_serial, id };
        if self.heap.len() == self.heap.capacity() && self.heap.len() >= LARGE {
            self.heap.reserve_exact(self.heap.len() / 4);
        }
        self.heap.push(timer);
        self.sift_up(entries, self.heap.len() - 1, timer);
    }

    pub(super) fn remove<K>(&mut self, entries: &mut Entries<K>, id: Id) {
        let position = entries[id].first_link as usize;
        let removed = self.heap.swap_remove(position);
        match self.heap.get(position) {
            Some(&last) if last.order() < removed.order() => self.sift_up(entries, position, last),
            Some(&last) => self.sift_down(entries, position, last),
            None => {}
        }
        if let Some(capacity) = smaller_capacity(self.heap.len(), self.heap.capacity()) {
            self.heap.shrink_to(capacity);
        }
    }

    /// Points the timer of an entry that has moved at its new `id`.
    pub(super) fn renumber<K>(&mut self, entries: &Entries<K>, id: Id) {
        self.heap[entries[id].first_link as usize].id = id;
    }

    fn sift_up<K>(&mut self, entries: &mut Entries<K>, mut position: usize, timer: Timer) {
        while position > 0 {
            let parent = (position - 1) / ARITY;
            if self.heap[parent].order() <= timer.order() {
                break;
            }
            self.put(entries, position, self.heap[parent]);
            position = parent;
        }
        self.put(entries, position, timer);
    }

    /// The timer comes from the bottom of the heap, and most likely belongs there. So the gap goes all the way
    /// down first, which saves a comparison at each level.
    fn sift_down<K>(&mut self, entries: &mut Entries<K>, mut position: usize, timer: Timer) {
        loop {
            let first_child = position * ARITY + 1;
            let Some(children) = self.heap.get(first_child..).filter(|it| !it.is_empty()) else {
                break;
            };
            let at = earliest_of(children);
            self.put(entries, position, children[at]);
            position = first_child + at;
        }
        self.sift_up(entries, position, timer);
    }

    #[inline]
    fn put<K>(&mut self, entries: &mut Entries<K>, position: usize, timer: Timer) {
        self.heap[position] = timer;
        // There are no more timers than keys, and those are counted by an `Id`.
        entries[timer.id].first_link = position as u32;
    }

    pub(super) fn check_invariants<K>(&self, entries: &Entries<K>) {
        for (position, timer) in self.heap.iter().enumerate() {
            let entry = &entries[timer.id];
            assert_eq!((entry.location, entry.first_link as usize), (Location::Timer, position));
            let parent = &self.heap[position.saturating_sub(1) / ARITY];
            assert!(parent.order() <= timer.order(), "the timers are out of order");
        }
        let on_timers = entries.iter().filter(|(_, entry)| entry.location == Location::Timer);
        assert_eq!(on_timers.count(), self.heap.len());
    }
}

/// The position of the earliest among the first `ARITY`.
#[inline(always)]
fn earliest_of(timers: &[Timer]) -> usize {
    let Some(four) = timers.first_chunk::<ARITY>() else {
        return (0..timers.len()).min_by_key(|&at| timers[at].order()).unwrap_or(0);
    };
    let earlier = |a: usize, b: usize| if four[b].order() < four[a].order() { b } else { a };
    earlier(earlier(0, 1), earlier(2, 3))
}
