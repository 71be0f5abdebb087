//! A sorted map for work that mostly touches the first entry.

use std::collections::BTreeMap;

/// Keeps its first entry out of the tree where it can. So a map of one entry allocates nothing, and a
/// first entry that gets a new key and stays first moves no other.
pub(super) struct FrontMap<K, V> {
    /// If there is one, it comes before all the rest.
    front: Option<(K, V)>,
    rest: BTreeMap<K, V>,
}

impl<K, V> Default for FrontMap<K, V> {
    fn default() -> Self {
        Self { front: None, rest: BTreeMap::new() }
    }
}

impl<K: Ord + Copy, V: Copy> FrontMap<K, V> {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.front.is_none() && self.rest.is_empty()
    }

    #[inline]
    pub(super) fn first(&self) -> Option<(K, V)> {
        self.front.or_else(|| self.rest.first_key_value().map(copied))
    }

    pub(super) fn first_from(&self, key: K) -> Option<(K, V)> {
        let front = self.front.filter(|front| front.0 >= key);
        front.or_else(|| self.rest.range(key..).next().map(copied))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (K, V)> {
        self.front.into_iter().chain(self.rest.iter().map(copied))
    }

    #[inline]
    pub(super) fn get_mut(&mut self, key: K) -> Option<&mut V> {
        match &mut self.front {
            Some((first, value)) if *first == key => Some(value),
            _ => self.rest.get_mut(&key),
        }
    }

    /// The key must not be in the map.
    #[inline]
    pub(super) fn insert(&mut self, key: K, value: V) {
        let is_first = self.first().is_none_or(|(first, _)| key < first);
        let behind = if is_first { self.front.replace((key, value)) } else { Some((key, value)) };
        if let Some((key, value)) = behind {
            self.rest.insert(key, value);
        }
    }

    #[inline]
    pub(super) fn remove(&mut self, key: K) -> Option<V> {
        let front = self.front.take_if(|front| front.0 == key);
        front.map(|(_, value)| value).or_else(|| self.rest.remove(&key))
    }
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
            let (key, other) = (rng.u8(..6), rng.u8(..6));
            assert_eq!(map.remove(key), tree.remove(&key));
            if rng.bool() {
                map.insert(key, value);
                tree.insert(key, value);
            }
            assert!(map.iter().eq(tree.iter().map(copied)));
            assert_eq!(map.is_empty(), tree.is_empty());
            assert_eq!(map.first(), tree.first_key_value().map(copied));
            assert_eq!(map.first_from(other), tree.range(other..).next().map(copied));
            assert_eq!(map.get_mut(other), tree.get_mut(&other));
        }
    }
}
