//! Named members that can be brought in line with a listing of the backend.
//!
//! A listing is old by the time it arrives, so it must not undo what happened while it was on its
//! way. The registry records when each member last asked and which keys were released, both relative
//! to the listings that had begun by then.

use std::borrow::Borrow;
use std::collections::{BTreeMap, VecDeque};
use std::hash::{BuildHasher, Hash};
use std::time::Duration;

use crate::DefaultHashBuilder;
use crate::collections::hashed_map::{HashedMap, Position};
use crate::time::{Clock, Tick};

/// No release is remembered for longer, or a grace that means "never evict" would keep every key.
const LONGEST_MEMORY: Duration = Duration::from_secs(60 * 60);

/// How many members' releases are kept until the first listing tells the grace. It is a count and not
/// a time, because that listing may never come.
const EARLY_RELEASES: usize = 256;

/// When something happened.
#[derive(Debug, Clone, Copy)]
pub(super) struct Stamp {
    /// How many listings had begun. This gives the order, since a clock can stand still.
    epoch: u64,
    pub(super) at: Tick,
}

impl Stamp {
    /// Before any listing.
    pub(super) const START: Self = Self { epoch: 0, at: Tick::START };

    /// A later time, by which no further listing has begun.
    pub(super) fn later(self, at: Tick) -> Self {
        Self { at, ..self }
    }

    /// Whether this came before `listing` began, by at least `margin`.
    pub(super) fn precedes(self, listing: Self, margin: Duration) -> bool {
        self.epoch < listing.epoch && listing.at.since(self.at) >= margin
    }
}

pub(super) struct Record<V> {
    pub(super) value: V,
    pub(super) asked: Stamp,
    /// The epoch of the last listing that named this member.
    listed_in: u64,
}

/// One entry of a listing. The key is moved out if it joins the registry.
pub(super) struct Listed<K, T> {
    hash: u64,
    key: Option<K>,
    report: T,
}

impl<K: Hash, T> Listed<K, T> {
    pub(super) fn new(hasher: &DefaultHashBuilder, key: K, report: T) -> Self {
        Self { hash: hasher.hash_one(&key), key: Some(key), report }
    }
}

pub(super) struct Registry<K, V> {
    pub(super) members: HashedMap<K, Record<V>>,
    /// Each key's last release, for as long as a listing could still name the key by mistake.
    released: HashedMap<K, Stamp>,
    /// The members that were released last, oldest first, each with its hash and the time. `None` once
    /// a listing has finished.
    early_releases: Option<VecDeque<(u64, K, Tick)>>,
    /// The listings that may still finish, by epoch, and when each began.
    open: BTreeMap<u64, Tick>,
    epoch: u64,
    /// How long a release is remembered: the grace of the last listing that finished.
    grace: Duration,
    /// From when a release clears out those that are older than the grace.
    forget_at: Tick,
}

impl<K, V> Default for Registry<K, V> {
    fn default() -> Self {
        let (members, released, open, epoch, grace, forget_at) = Default::default();
        // At its full size, so that a release does not allocate.
        let early_releases = Some(VecDeque::with_capacity(EARLY_RELEASES));
        Self { members, released, early_releases, open, epoch, grace, forget_at }
    }
}

impl<K, V> Registry<K, V> {
    pub(super) fn insert(&mut self, hash: u64, key: K, value: V, now: Tick) {
        self.members.insert(hash, key, Record { value, asked: self.stamp(now), listed_in: 0 });
    }

    /// Notes that a member has asked again, which protects it from older listings.
    pub(super) fn touch(&mut self, member: Position, now: Tick) -> &mut V {
        self.members[member].asked = self.stamp(now);
        &mut self.members[member].value
    }

    /// Removes a member. Listings that lag will not bring the key back, even if it was no member.
    ///
    /// With the member's value it returns a key that is no longer needed, to be dropped outside the mutex.
    #[inline]
    pub(super) fn release<Q>(
        &mut self,
        hash: u64,
        key: &Q,
        clock: &Clock,
        forgotten: &mut Vec<K>,
    ) -> Option<(Option<K>, V)>
    where
        K: Borrow<Q>,
        Q: Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        let member = self.members.find(hash, key);
        if !self.open.is_empty() || !self.grace.is_zero() {
            self.remember_release(hash, key, clock.now(), forgotten);
        }
        let (key, record) = self.members.remove(member?);
        let Some(early) = &mut self.early_releases else { return Some((Some(key), record.value)) };
        let oldest = if early.len() == EARLY_RELEASES { early.pop_front() } else { None };
        early.push_back((hash, key, clock.now()));
        Some((oldest.map(|(_, key, _)| key), record.value))
    }

    #[inline(never)]
    fn remember_release<Q>(&mut self, hash: u64, key: &Q, now: Tick, forgotten: &mut Vec<K>)
    where
        K: Borrow<Q>,
        Q: Eq + ToOwned<Owned: Into<K>> + ?Sized,
    {
        // An open listing needs them all, and clears them out when it closes.
        if self.open.is_empty() && now >= self.forget_at {
            self.forget_releases(now, forgotten, self.earliest_listing(now));
        }
        match self.released.find(hash, key) {
            Some(earlier) => self.released[earlier] = self.stamp(now),
            None => _ = self.released.insert(hash, key.to_owned().into(), self.stamp(now)),
        }
    }

    pub(super) fn open_listing(&mut self, now: Tick) -> Stamp {
        self.epoch += 1;
        self.open.insert(self.epoch, now);
        self.stamp(now)
    }

    /// False once a listing that began later has finished.
    pub(super) fn is_open(&self, listing: Stamp) -> bool {
        self.open.contains_key(&listing.epoch)
    }

    /// The first half of finishing a listing. `adopt` is given what the registry knew of each listed
    /// key and what the listing says, and returns the member's new value.
    ///
    /// If a key's `Eq` panics, the keys before it stay adopted and nobody has been removed.
    pub(super) fn adopt_listed<T>(
        &mut self,
        listing: Stamp,
        grace: Duration,
        now: Tick,
        lines: &mut [Listed<K, T>],
        removed: &mut Vec<K>,
        mut adopt: impl FnMut(Option<&mut Record<V>>, &T) -> V,
    ) where
        K: Eq,
    {
        if self.early_releases.is_some() {
            self.forget_releases(now, removed, listing);
            self.recall_early_releases(removed);
            self.grace = grace.min(LONGEST_MEMORY);
        }
        let grace = grace.min(self.grace);
        for Listed { hash, key: unclaimed, report } in lines {
            let Some(key) = unclaimed else { continue };
            let released = self.released.find(*hash, key).map(|at| self.released[at]);
            if released.is_some_and(|released| !released.precedes(listing, grace)) {
                continue;
            }
            if let Some(member) = self.members.find(*hash, key) {
                let record = &mut self.members[member];
                record.value = adopt(Some(record), report);
                record.listed_in = listing.epoch;
            } else if let Some(key) = unclaimed.take() {
                // Stamped with the listing's start, so that a listing that began later can evict it.
                let (value, listed_in) = (adopt(None, report), listing.epoch);
                self.members.insert(*hash, key, Record { value, asked: listing, listed_in });
            }
        }
    }

    /// Treats the releases from before the first listing like any others.
    fn recall_early_releases(&mut self, removed: &mut Vec<K>)
    where
        K: Eq,
    {
        let Some(early) = &mut self.early_releases else { return };
        // The newest first, since only a key's last release counts. `Eq` may panic, and so comes
        // before the key is moved.
        while let Some((hash, key, _)) = early.back() {
            let is_known = self.released.find(*hash, key).is_some();
            let (hash, key, at) = early.pop_back().expect("it has a last one");
            if is_known {
                removed.push(key);
            } else {
                self.released.insert(hash, key, Stamp::START.later(at));
            }
        }
        self.early_releases = None;
    }

    /// The second half. It offers `evict` each member that the listing should have named and did
    /// not, and closes this listing and all older ones.
    pub(super) fn evict_unlisted(
        &mut self,
        listing: Stamp,
        grace: Duration,
        now: Tick,
        removed: &mut Vec<K>,
        mut evict: impl FnMut(&V) -> bool,
    ) {
        self.members.remove_if(removed, |record| {
            record.listed_in != listing.epoch
                && record.asked.precedes(listing, grace)
                && evict(&record.value)
        });
        // A longer grace must not depend on which releases happen to be left of the shorter one.
        self.forget_releases(now, removed, listing);
        self.open = self.open.split_off(&(listing.epoch + 1));
        self.grace = grace.min(LONGEST_MEMORY);
        self.forget_releases(now, removed, self.earliest_listing(now));
    }

    /// Closes a listing that will not finish.
    pub(super) fn abandon(&mut self, listing: Stamp, now: Tick, removed: &mut Vec<K>) {
        let was_oldest = self.open.keys().next() == Some(&listing.epoch);
        self.open.remove(&listing.epoch);
        if was_oldest {
            self.forget_releases(now, removed, self.earliest_listing(now));
        }
    }

    /// Forgets the releases that came at least the grace before `listing`.
    fn forget_releases(&mut self, now: Tick, removed: &mut Vec<K>, listing: Stamp) {
        self.released.remove_if(removed, |released| released.precedes(listing, self.grace));
        self.forget_at = now.after(self.grace);
    }

    /// The oldest listing that may still finish, or else one that would begin now.
    fn earliest_listing(&self, now: Tick) -> Stamp {
        let (&epoch, &at) = self.open.first_key_value().unwrap_or((&u64::MAX, &now));
        Stamp { epoch, at }
    }

    fn stamp(&self, at: Tick) -> Stamp {
        Stamp { epoch: self.epoch, at }
    }

    pub(super) fn check_invariants(&self) {
        let oldest = self.earliest_listing(Tick::START);
        for (_, released) in self.released.iter() {
            let is_needed = !self.grace.is_zero() || released.epoch >= oldest.epoch;
            assert!(is_needed, "a release is kept that no listing needs");
        }
    }
}
