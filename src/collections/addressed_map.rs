//! A map whose entries can be found again, and removed, without their key.

use std::hint::black_box;
use std::num::NonZeroU64;

use super::hashed_map::{Entry, HashedMap};

/// Identifies one entry, and is never reused. A guard keeps this in place of a copy of its key.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Address {
    pub(crate) hash: u64,
    /// Tells apart keys with the same hash.
    serial: NonZeroU64,
}

impl Address {
    /// Comes before every address.
    pub(crate) const MIN: Self = Self { hash: 0, serial: NonZeroU64::MIN };
}

type Numbered<V> = (NonZeroU64, V);

pub(crate) struct AddressedMap<K, V> {
    /// A lock's shard seldom has two entries at once. One lives here, next to the shard's mutex,
    /// where it needs no allocation and no probing.
    inline: Option<Entry<K, Numbered<V>>>,
    overflow: HashedMap<K, Numbered<V>>,
    next_serial: NonZeroU64,
}

impl<K, V> AddressedMap<K, V> {
    pub(crate) fn new() -> Self {
        Self { inline: None, overflow: HashedMap::default(), next_serial: NonZeroU64::MIN }
    }

    pub(crate) fn len(&self) -> usize {
        usize::from(self.inline.is_some()) + self.overflow.len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.entries().map(|(_, key, value)| (key, value))
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = (Address, &K, &V)> {
        self.inline.iter().chain(self.overflow.entries()).map(|entry| {
            (Address { hash: entry.hash, serial: entry.value.0 }, &entry.key, &entry.value.1)
        })
    }

    /// The entry must not have been removed.
    pub(crate) fn entry(&self, address: Address) -> (&K, &V) {
        let wanted = |entry: &Entry<K, Numbered<V>>| entry.value.0 == address.serial;
        let entry = self.inline.as_ref().filter(|entry| wanted(entry)).unwrap_or_else(|| {
            self.overflow.entry(self.overflow.find_by(address.hash, wanted).expect(REMOVED))
        });
        (&entry.key, &entry.value.1)
    }

    #[inline(always)]
    pub(crate) fn find(
        &mut self,
        hash: u64,
        is_key: impl Fn(&K) -> bool,
    ) -> Option<(Address, &mut V)> {
        self.find_entry(hash, |key, _| is_key(key))
    }

    /// For a map that can have a key more than once.
    #[inline(always)]
    pub(crate) fn find_entry(
        &mut self,
        hash: u64,
        is_wanted: impl Fn(&K, &V) -> bool,
    ) -> Option<(Address, &mut V)> {
        let wanted =
            |it: &Entry<K, Numbered<V>>| it.hash == hash && is_wanted(&it.key, &it.value.1);
        let (serial, value) = self.find_by::<true>(hash, wanted)?;
        Some((Address { hash, serial: *serial }, value))
    }

    /// `None` once the entry has been removed.
    #[inline(always)]
    pub(crate) fn get(&mut self, address: Address) -> Option<&mut V> {
        Some(&mut self.find_by::<false>(address.hash, |entry| entry.value.0 == address.serial)?.1)
    }

    /// A look-up reads a control byte, and only then knows which entry to read. If both may be
    /// `UNCACHED`, reading the likely entry first lets the two misses overlap. It reads two fields,
    /// since an entry often spans two cache lines.
    #[inline(always)]
    fn find_by<const UNCACHED: bool>(
        &mut self,
        hash: u64,
        wanted: impl Fn(&Entry<K, Numbered<V>>) -> bool,
    ) -> Option<&mut Numbered<V>> {
        match &mut self.inline {
            Some(entry) if wanted(entry) => Some(&mut entry.value),
            _ if self.overflow.len() == 0 => None,
            _ => {
                if let Some(likely) = self.overflow.likely_entry(hash).filter(|_| UNCACHED) {
                    black_box(likely.hash ^ likely.value.0.get());
                }
                self.overflow.value_by(hash, wanted)
            }
        }
    }

    /// It does not look whether the key is in the map.
    #[inline(always)]
    pub(crate) fn insert(&mut self, hash: u64, key: K, value: V) -> Address {
        let serial = self.next_serial;
        self.next_serial = serial.saturating_add(1);
        match &mut self.inline {
            vacant @ None => *vacant = Some(Entry { hash, key, value: (serial, value) }),
            Some(_) => self.insert_overflow(hash, key, (serial, value)),
        }
        Address { hash, serial }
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
        if self.inline.as_ref().is_some_and(|entry| entry.value.0 == address.serial) {
            let entry = self.inline.take_if(|entry| unwanted(&entry.value.1))?;
            return Some((entry.key, entry.value));
        }
        let at = self.overflow.find_by(address.hash, |entry| entry.value.0 == address.serial)?;
        unwanted(&self.overflow[at].1).then(|| self.overflow.remove(at))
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
