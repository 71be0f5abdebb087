//! A map whose entries can be found again, and removed, without their key.
//!
//! Inserting an entry gives its [`Address`]: the key's hash and a serial number. A guard keeps that in place of a
//! copy of the key, so finding its entry again runs no user code.
//!
//! # Invariants
//!
//! - A serial number is never reused, so the address of a removed entry finds nothing.
//! - An entry is either in the inline slot or in the overflow table. It is stored under its address's hash, or
//!   under `hidden_hash` once it is hidden.
//! - Only a `String` stays behind as the spare key, and no look-up or count sees it.

use std::hint::black_box;
use std::num::NonZeroU64;

use super::hashed_map::{Entry, HashedMap, Position};
use super::key_arg::{KeyArg, is_recyclable_type};

/// Identifies one entry, and is never reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Address {
    pub(crate) hash: u64,
    /// Tells apart keys with the same hash.
    serial: NonZeroU64,
}

impl Address {
    /// Comes before every address.
    pub(crate) const MIN: Self = Self { hash: 0, serial: NonZeroU64::MIN };

    /// The hash under which the entry is stored once it is hidden. It always differs from `hash`, and it
    /// differs for each serial, so the hidden entries of one key spread over the table.
    fn hidden_hash(self) -> u64 {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        let mixed = self.serial.get().wrapping_mul(GOLDEN_RATIO);
        self.hash ^ mixed ^ (mixed >> 32)
    }
}

type Numbered<V> = (NonZeroU64, V);

pub(crate) struct AddressedMap<K, V> {
    /// A lock's shard seldom has two entries at once. One lives here, next to the shard's mutex,
    /// where it needs no allocation and no probing. With no value it is not an entry but a *spare key*,
    /// whose buffer the next key reuses.
    inline: Option<Entry<K, Option<Numbered<V>>>>,
    /// Whether the key in `inline` may become the spare key.
    is_inline_recyclable: bool,
    /// Whether `overflow` has ever had a hidden entry. Other maps skip the look-up under a second hash.
    may_have_hidden: bool,
    overflow: HashedMap<K, Numbered<V>>,
    next_serial: NonZeroU64,
}

impl<K, V> AddressedMap<K, V> {
    pub(crate) fn new() -> Self {
        Self {
            inline: None,
            is_inline_recyclable: false,
            may_have_hidden: false,
            overflow: HashedMap::default(),
            next_serial: NonZeroU64::MIN,
        }
    }

    pub(crate) fn len(&self) -> usize {
        usize::from(self.inline_entry().is_some()) + self.overflow.len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.entries().map(|(_, key, value)| (key, value))
    }

    /// A hidden entry comes with the hash that it is stored under.
    pub(crate) fn entries(&self) -> impl Iterator<Item = (Address, &K, &V)> {
        let overflow =
            self.overflow.entries().map(|Entry { hash, key, value: (serial, value) }| {
                (Address { hash: *hash, serial: *serial }, key, value)
            });
        self.inline_entry().into_iter().chain(overflow)
    }

    #[inline(always)]
    fn inline_entry(&self) -> Option<(Address, &K, &V)> {
        let Some(Entry { hash, key, value: Some((serial, value)) }) = &self.inline else {
            return None;
        };
        Some((Address { hash: *hash, serial: *serial }, key, value))
    }

    #[inline(always)]
    fn is_inline(&self, address: Address) -> bool {
        self.inline_entry().is_some_and(|(inline, ..)| inline.serial == address.serial)
    }

    /// The hash under which `overflow` has the entry, if it has it.
    #[inline(always)]
    fn stored_hash(&self, address: Address) -> u64 {
        if self.may_have_hidden && self.is_hidden(address) {
            address.hidden_hash()
        } else {
            address.hash
        }
    }

    #[cold]
    fn is_hidden(&self, address: Address) -> bool {
        let hash = address.hidden_hash();
        self.overflow.find_by_value(hash, |value| value.0 == address.serial).is_some()
    }

    /// Where in `overflow` the entry is.
    #[inline(always)]
    fn position(&self, address: Address) -> Option<Position> {
        self.overflow.find_by(self.stored_hash(address), |entry| entry.value.0 == address.serial)
    }

    /// Hides an entry from `find`, so that its key can be inserted again. Its address stays valid.
    pub(crate) fn hide(&mut self, address: Address) {
        if self.is_inline(address) {
            self.inline.iter_mut().for_each(|entry| entry.hash = address.hidden_hash());
        } else {
            let (key, value) = self.overflow.remove(self.position(address).expect(REMOVED));
            self.overflow.insert(address.hidden_hash(), key, value);
            self.may_have_hidden = true;
        }
    }

    /// The entry must not have been removed.
    pub(crate) fn entry(&self, address: Address) -> (&K, &V) {
        match self.inline_entry() {
            Some((inline, key, value)) if inline.serial == address.serial => (key, value),
            _ => {
                let entry = self.overflow.entry(self.position(address).expect(REMOVED));
                (&entry.key, &entry.value.1)
            }
        }
    }

    #[inline(always)]
    pub(crate) fn find(
        &mut self,
        hash: u64,
        is_key: impl Fn(&K) -> bool,
    ) -> Option<(Address, &mut V)> {
        let (serial, value) = match &mut self.inline {
            Some(Entry { hash: stored, key, value: Some(found) })
                if *stored == hash && is_key(key) =>
            {
                found
            }
            _ if self.overflow.len() == 0 => return None,
            _ => {
                // A look-up reads a control byte, and only then knows which entry to read. In a large
                // table both miss the cache, and reading the likely entry first lets the misses overlap.
                // It reads two fields, since an entry often spans two cache lines.
                if let Some(likely) = self.overflow.likely_entry(hash) {
                    black_box(likely.hash ^ likely.value.0.get());
                }
                self.overflow.value_by(hash, |it| it.hash == hash && is_key(&it.key))?
            }
        };
        Some((Address { hash, serial: *serial }, value))
    }

    /// `None` once the entry has been removed.
    #[inline(always)]
    pub(crate) fn get(&mut self, address: Address) -> Option<&mut V> {
        if self.is_inline(address) {
            return Some(&mut self.inline.as_mut()?.value.as_mut()?.1);
        }
        let hash = self.stored_hash(address);
        Some(&mut self.overflow.value_by(hash, |entry| entry.value.0 == address.serial)?.1)
    }

    #[inline(always)]
    fn new_address(&mut self, hash: u64) -> Address {
        let serial = self.next_serial;
        self.next_serial = serial.saturating_add(1);
        Address { hash, serial }
    }

    /// It does not look whether the key is in the map.
    #[inline(always)]
    pub(crate) fn insert(&mut self, hash: u64, key: K, value: V) -> Address {
        self.insert_owned(hash, key, false, value)
    }

    /// As `insert`, for a map whose entries leave through `recycle_if`. A key that `is_recyclable` is
    /// copied into the spare key if there is one, and so costs no allocation.
    #[inline(always)]
    pub(crate) fn insert_recycling(
        &mut self,
        hash: u64,
        key: impl KeyArg<K>,
        is_recyclable: bool,
        value: V,
    ) -> Address {
        match &mut self.inline {
            Some(Entry { hash: stored, key: spare, value: vacant @ None }) if is_recyclable => {
                key.overwrite(spare);
                let serial = self.next_serial;
                (*stored, *vacant) = (hash, Some((serial, value)));
                self.new_address(hash)
            }
            _ => self.insert_owned(hash, key.into_key(), is_recyclable, value),
        }
    }

    #[inline(always)]
    fn insert_owned(&mut self, hash: u64, key: K, is_recyclable: bool, value: V) -> Address {
        let address = self.new_address(hash);
        let value = (address.serial, value);
        match &mut self.inline {
            vacant @ None => *vacant = Some(Entry { hash, key, value: Some(value) }),
            // This drops the spare key under the caller's mutex. It is a `String`, so no user code runs.
            Some(spare @ Entry { value: None, .. }) if is_recyclable_type::<K>() => {
                *spare = Entry { hash, key, value: Some(value) };
            }
            Some(_) => {
                self.insert_overflow(hash, key, value);
                return address;
            }
        }
        if is_recyclable_type::<K>() {
            self.is_inline_recyclable = is_recyclable;
        }
        address
    }

    #[inline(never)]
    fn insert_overflow(&mut self, hash: u64, key: K, value: Numbered<V>) {
        self.overflow.insert(hash, key, value);
    }

    /// Removes the entry if its value is `unwanted`. The caller drops it, outside any mutex.
    #[inline(always)]
    pub(crate) fn remove_if(
        &mut self,
        address: Address,
        unwanted: impl FnOnce(&V) -> bool,
    ) -> Option<(K, Numbered<V>)> {
        if self.is_inline(address) {
            let entry =
                self.inline.take_if(|it| it.value.as_ref().is_some_and(|it| unwanted(&it.1)))?;
            return Some((entry.key, entry.value?));
        }
        let at = self.position(address)?;
        unwanted(&self.overflow[at].1).then(|| self.overflow.remove(at))
    }

    /// As `remove_if`, but only for an entry whose key can stay as the spare key. It leaves any other alone.
    #[inline(always)]
    pub(crate) fn recycle_if(
        &mut self,
        address: Address,
        unwanted: impl FnOnce(&V) -> bool,
    ) -> Option<V> {
        if !(is_recyclable_type::<K>() && self.is_inline_recyclable) {
            return None;
        }
        let inline = &mut self.inline.as_mut()?.value;
        Some(inline.take_if(|(serial, value)| *serial == address.serial && unwanted(value))?.1)
    }
}

const REMOVED: &str = "an address was used after its entry had been removed";

impl<K, V> std::ops::Index<Address> for AddressedMap<K, V> {
    type Output = V;

    fn index(&self, address: Address) -> &V {
        self.entry(address).1
    }
}

impl<K, V> std::ops::IndexMut<Address> for AddressedMap<K, V> {
    fn index_mut(&mut self, address: Address) -> &mut V {
        self.get(address).expect(REMOVED)
    }
}
