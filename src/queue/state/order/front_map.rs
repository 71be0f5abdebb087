//! A sorted map for work that mostly takes the first entry, and adds a last one.

use std::collections::{BTreeMap, VecDeque};
use std::mem::take;

/// Up to so many entries after the first are kept in an array.
const FEW: usize = 32;

/// Keeps its first entry apart. So a map of one entry allocates nothing, and a first entry that gets a new key
/// and stays first moves no other.
pub(super) struct FrontMap<K, V> {
    /// If there is one, it comes before all the rest.
    front: Option<(K, V)>,
    rest: Rest<K, V>,
}

enum Rest<K, V> {
    Few(VecDeque<(K, V)>),
    /// Never empty.
    Many(BTreeMap<K, V>),
}

impl<K, V> Default for FrontMap<K, V> {
    fn default() -> Self {
        Self { front: None, rest: Rest::Few(VecDeque::new()) }
    }
}

impl<K: Ord + Copy, V: Copy> FrontMap<K, V> {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        let rest = match &self.rest {
            Rest::Few(few) => few.len(),
            Rest::Many(many) => many.len(),
        };
        usize::from(self.front.is_some()) + rest
    }

    #[inline]
    pub(super) fn first(&self) -> Option<(K, V)> {
        self.front.or_else(|| match &self.rest {
            Rest::Few(few) => few.front().copied(),
            Rest::Many(many) => many.first_key_value().map(copied),
        })
    }

    pub(super) fn first_from(&self, key: K) -> Option<(K, V)> {
        self.front.filter(|front| front.0 >= key).or_else(|| match &self.rest {
            Rest::Few(few) => few.get(position(few, key)).copied(),
            Rest::Many(many) => many.range(key..).next().map(copied),
        })
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (K, V)> {
        let (few, many) = match &self.rest {
            Rest::Few(few) => (Some(few), None),
            Rest::Many(many) => (None, Some(many)),
        };
        let rest = few.into_iter().flatten().copied().chain(many.into_iter().flatten().map(copied));
        self.front.into_iter().chain(rest)
    }

    #[inline]
    pub(super) fn get_mut(&mut self, key: K) -> Option<&mut V> {
        match (&mut self.front, &mut self.rest) {
            (Some((first, value)), _) if *first == key => Some(value),
            (_, Rest::Few(few)) => {
                few.get_mut(position(few, key)).filter(|it| it.0 == key).map(|it| &mut it.1)
            }
            (_, Rest::Many(many)) => many.get_mut(&key),
        }
    }

    /// The key must not be in the map.
    #[inline]
    pub(super) fn insert(&mut self, key: K, value: V) {
        let is_first = self.first().is_none_or(|(first, _)| key < first);
        let behind = if is_first { self.front.replace((key, value)) } else { Some((key, value)) };
        let Some((key, value)) = behind else { return };
        match &mut self.rest {
            Rest::Few(few) if few.len() == FEW => {
                self.rest = Rest::Many(take(few).into_iter().chain([(key, value)]).collect());
            }
            Rest::Few(few) if few.back().is_none_or(|last| last.0 < key) => {
                few.push_back((key, value))
            }
            Rest::Few(few) => few.insert(position(few, key), (key, value)),
            Rest::Many(many) => _ = many.insert(key, value),
        }
    }

    #[inline]
    pub(super) fn remove(&mut self, key: K) {
        if self.front.take_if(|front| front.0 == key).is_some() {
            return;
        }
        match &mut self.rest {
            Rest::Few(few) if few.front().is_some_and(|first| first.0 == key) => {
                _ = few.pop_front()
            }
            Rest::Few(few) => few.retain(|entry| entry.0 != key),
            Rest::Many(many) => {
                many.remove(&key);
                if many.is_empty() {
                    self.rest = Rest::Few(VecDeque::new());
                }
            }
        }
    }
}

/// That of the first entry from `key` on.
fn position<K: Ord, V>(few: &VecDeque<(K, V)>, key: K) -> usize {
    few.partition_point(|entry| entry.0 < key)
}

fn copied<K: Copy, V: Copy>((&key, &value): (&K, &V)) -> (K, V) {
    (key, value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_a_tree() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut map, mut tree) = (FrontMap::default(), BTreeMap::new());
        for value in 0..10_000 {
            // It fills beyond the array, and empties again.
            let (key, other, fills) = (rng.u8(..50), rng.u8(..50), value / 500 % 2 == 0);
            map.remove(key);
            tree.remove(&key);
            if fills && rng.u8(..5) > 0 {
                map.insert(key, value);
                tree.insert(key, value);
            }
            assert!(map.iter().eq(tree.iter().map(copied)));
            assert_eq!(map.len(), tree.len());
            assert_eq!(map.first(), tree.first_key_value().map(copied));
            assert_eq!(map.first_from(other), tree.range(other..).next().map(copied));
            assert_eq!(map.get_mut(other), tree.get_mut(&other));
        }
    }
}
