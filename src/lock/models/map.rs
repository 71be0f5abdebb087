use std::sync::Arc;

use loom::future::block_on;
use loom::thread;

use super::{beside, in_line};
use crate::sync::{bounded_model, model};
use crate::{KeyedGuard, KeyedMap};

type Map = Arc<KeyedMap<u8, u32>>;

fn holding(value: u32) -> Map {
    let map = Map::default();
    *map.try_lock(0).unwrap() = Some(value);
    map
}

fn add_one(map: Map) {
    *block_on(map.lock(0)).get_or_insert(0) += 1;
}

fn value(map: &Map) -> Option<u32> {
    *map.try_lock(0).expect("nobody holds it")
}

#[test]
fn no_change_of_a_value_is_lost_among_two_tasks_and_a_thread() {
    bounded_model(2, || {
        let map = Map::default();
        let others = [beside(&map, add_one), beside(&map, add_one)];
        *map.blocking_lock(0).get_or_insert(0) += 1;
        for other in others {
            other.join().unwrap();
        }
        assert_eq!(value(&map), Some(3));
    });
}

#[test]
fn a_removal_that_races_a_change_has_one_of_the_two_orders() {
    model(|| {
        let map = holding(5);
        let other = beside(&map, add_one);
        let removed = block_on(map.lock(0)).take();
        other.join().unwrap();
        let outcome = (removed, map.len(), value(&map));
        assert!(matches!(outcome, (Some(5), 1, Some(1)) | (Some(6), 0, None)), "{outcome:?}");
    });
}

#[test]
fn a_cancel_that_races_the_hand_off_leaves_the_value_in_the_map() {
    model(|| {
        let map = holding(5);
        let guard = map.try_lock(0).unwrap();
        let waiter = in_line(map.clone().lock_owned(0));
        let cancel = thread::spawn(|| drop(waiter));
        drop(guard);
        cancel.join().unwrap();
        assert_eq!(value(&map), Some(5));
    });
}

#[test]
fn a_cancel_that_races_the_hand_off_passes_the_value_on() {
    model(|| {
        let map = holding(5);
        let guard = map.clone().try_lock_owned(0).unwrap();
        let (first, second) = (in_line(map.clone().lock_owned(0)), in_line(map.lock(0)));
        let others = [thread::spawn(|| drop(guard)), thread::spawn(|| drop(first))];
        assert_eq!(*block_on(second), Some(5));
        for other in others {
            other.join().unwrap();
        }
    });
}

#[test]
fn a_retain_that_races_a_change_removes_only_what_it_saw() {
    model(|| {
        let map = holding(5);
        let other = beside(&map, add_one);
        block_on(map.retain(|_, value| *value != 5));
        other.join().unwrap();
        assert!(matches!(value(&map), Some(1 | 6)));
    });
}

#[test]
fn a_label_is_seen_only_while_its_holder_has_the_key() {
    model(|| {
        let map = holding(5);
        let other = beside(&map, |map| drop(block_on(map.lock(0)).labelled("other")));
        let guard = block_on(map.lock(0)).labelled("own");
        assert!(map.labels(&0).iter().map(|label| &label.text).eq(["own"]));
        drop(guard);
        other.join().unwrap();
        assert_eq!((map.labels(&0), value(&map)), (vec![], Some(5)));
    });
}
