//! Dense storage under serial ids.

use std::iter::repeat_with;
use std::ops::{Index, IndexMut};

use crate::collections::shrink::smaller_capacity;

/// Names a value until the next one is removed. Only the store may keep one for longer.
pub(crate) type Id = u32;

/// Ids count round within `ID_MASK`, which leaves their top bit free for the wait queues.
#[cfg(not(test))]
const ID_MASK: Id = Id::MAX >> 1;
#[cfg(not(test))]
const PAGE: usize = 128;
// Unit tests hold few keys, and should still turn pages and take the ids round.
#[cfg(test)]
const ID_MASK: Id = 511;
#[cfg(test)]
const PAGE: usize = 2;

/// The first and the last page can each be nearly empty, and must not share their ids.
const MAX_LEN: usize = ID_MASK as usize + 1 - 2 * PAGE;

const STORED: &str = "an id is held only while its value is stored";

type Page<T> = Box<[Option<T>; PAGE]>;

/// The oldest value fills the gap that another leaves. So memory follows the live values without a
/// pass to compact it, and values that leave in the order in which they came never move.
///
/// A `VecDeque` would copy its values to grow or shrink, and hold room for more. Pages come and go
/// one at a time.
pub(super) struct Ring<T> {
    /// The pages from that of the oldest id to that of the next, by page number modulo a power of
    /// two.
    pages: Box<[Option<Page<T>>]>,
    /// The page that emptied last, so that a ring of a steady length does not allocate.
    spare: Option<Page<T>>,
    oldest: Id,
    len: usize,
}

/// The ids that a ring had when a scan began, oldest first, less those that it has passed.
///
/// A value moves only to a newer id. So a scan may meet it twice, and misses it only if it moves past
/// the scan's end.
pub(crate) struct Scan {
    next: Id,
    left: usize,
}

impl Scan {
    pub(crate) fn is_finished(&self) -> bool {
        self.left == 0
    }
}

impl Iterator for Scan {
    type Item = Id;

    fn next(&mut self) -> Option<Id> {
        self.left = self.left.checked_sub(1)?;
        let next = advance(self.next, 1);
        Some(std::mem::replace(&mut self.next, next))
    }
}

#[inline(always)]
fn advance(id: Id, by: usize) -> Id {
    id.wrapping_add(by as Id) & ID_MASK
}

#[inline(always)]
fn page_position(id: Id, pages: usize) -> usize {
    (id as usize / PAGE) & (pages - 1)
}

fn vacancies<T>(count: usize) -> Box<[Option<T>]> {
    repeat_with(|| None).take(count).collect()
}

fn new_page<T>() -> Page<T> {
    // `Box::new` would build a page of large keys on the stack.
    vacancies(PAGE).try_into().unwrap_or_else(|_| unreachable!("the length is that of a page"))
}

impl<T> Ring<T> {
    pub(super) fn new() -> Self {
        // Starting at the end takes the ids round in every test, not first after days of work.
        Self { pages: Box::new([Some(new_page())]), spare: None, oldest: ID_MASK - 1, len: 0 }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Id, &T)> {
        (0..self.len).map(|age| advance(self.oldest, age)).map(|id| (id, &self[id]))
    }

    pub(super) fn begin_scan(&self) -> Scan {
        Scan { next: self.oldest, left: self.len }
    }

    #[inline(always)]
    pub(super) fn contains(&self, id: Id) -> bool {
        ((id.wrapping_sub(self.oldest) & ID_MASK) as usize) < self.len
    }

    #[inline(always)]
    pub(super) fn push(&mut self, value: T) -> Id {
        let id = advance(self.oldest, self.len);
        if id as usize % PAGE == PAGE - 1 {
            self.add_page(advance(id, 1));
        }
        *self.slot(id) = Some(value);
        self.len += 1;
        id
    }

    /// If that moved another value to `id`, also returns the id which that value had.
    #[inline(always)]
    pub(super) fn remove(&mut self, id: Id) -> (T, Option<Id>) {
        let oldest = self.oldest;
        let mut value = self.slot(oldest).take().expect(STORED);
        if id != oldest {
            value = std::mem::replace(&mut self[id], value);
        }
        self.oldest = advance(oldest, 1);
        self.len -= 1;
        if self.oldest as usize % PAGE == 0 {
            self.drop_page(oldest);
        }
        (value, (id != oldest).then_some(oldest))
    }

    #[inline(always)]
    fn slot(&mut self, id: Id) -> &mut Option<T> {
        let page = self.pages[page_position(id, self.pages.len())].as_mut();
        &mut page.expect(STORED)[id as usize % PAGE]
    }

    fn pages_in_use(&self) -> usize {
        (self.oldest as usize % PAGE + self.len) / PAGE + 1
    }

    #[cold]
    fn add_page(&mut self, id: Id) {
        assert!(self.len < MAX_LEN, "a work queue holds fewer than 2^31 keys");
        if self.pages_in_use() == self.pages.len() {
            self.resize(2 * self.pages.len());
        }
        let page = self.spare.take().unwrap_or_else(new_page);
        self.pages[page_position(id, self.pages.len())] = Some(page);
    }

    #[cold]
    fn drop_page(&mut self, id: Id) {
        self.spare = self.pages[page_position(id, self.pages.len())].take();
        if let Some(capacity) = smaller_capacity(self.pages_in_use(), self.pages.len()) {
            self.resize(capacity.next_power_of_two());
        }
    }

    fn resize(&mut self, capacity: usize) {
        let mut old = std::mem::replace(&mut self.pages, vacancies(capacity));
        for id in (0..self.pages_in_use()).map(|page| advance(self.oldest, page * PAGE)) {
            self.pages[page_position(id, capacity)] = old[page_position(id, old.len())].take();
        }
    }
}

impl<T> Index<Id> for Ring<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, id: Id) -> &T {
        let page = self.pages[page_position(id, self.pages.len())].as_ref();
        let value = page.and_then(|page| page[id as usize % PAGE].as_ref());
        value.expect(STORED)
    }
}

impl<T> IndexMut<Id> for Ring<T> {
    #[inline(always)]
    fn index_mut(&mut self, id: Id) -> &mut T {
        self.slot(id).as_mut().expect(STORED)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_that_leave_in_order_never_move() {
        let mut ring = Ring::new();
        let ids = Vec::from_iter((0..MAX_LEN).map(|value| ring.push(value)));
        for (value, id) in ids.into_iter().enumerate() {
            assert!(ring.contains(id));
            assert_eq!(ring.remove(id), (value, None));
            assert!(!ring.contains(id));
        }
        assert_eq!(ring.pages.iter().flatten().count(), 1);
        assert!(ring.pages.len() <= 8);
    }

    #[test]
    fn the_oldest_value_fills_a_gap() {
        let mut ring = Ring::new();
        let [a, b, c] = ['a', 'b', 'c'].map(|value| ring.push(value));
        assert_eq!(ring.remove(c), ('c', Some(a)));
        assert_eq!(Vec::from_iter(ring.iter()), [(b, &'b'), (c, &'a')]);
    }

    #[test]
    #[should_panic = "a work queue holds fewer than"]
    fn no_id_is_given_out_twice() {
        let mut ring = Ring::new();
        (0..ID_MASK).for_each(|value| _ = ring.push(value));
    }
}
