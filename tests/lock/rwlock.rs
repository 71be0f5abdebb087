use std::sync::Arc;

use keylane::KeyedRwLock;

use crate::{assert_still_waits, at_once, sorted, waiting, woken};

#[test]
fn readers_share_a_key_and_a_writer_has_it_alone() {
    let lock = KeyedRwLock::new();
    let _readers = [at_once(lock.read("read")), lock.try_read("read").unwrap()];
    let _writer = at_once(lock.write("written"));

    assert!(lock.try_write("read").is_none());
    assert!(lock.try_read("written").is_none() && lock.try_write("written").is_none());
    assert_eq!(sorted(lock.lanes()), [("read", 2, 0), ("written", 1, 0)]);
    assert!(lock.is_locked(&"read") && lock.is_locked(&"written") && !lock.is_locked(&"free"));
    assert_eq!((lock.len(), lock.is_empty()), (2, false));
}

#[test]
fn a_waiting_writer_is_not_starved_by_new_readers() {
    let lock = KeyedRwLock::new();
    let [first, second] = [at_once(lock.read("k")), at_once(lock.read("k"))];
    let mut writer = waiting(lock.write("k"));
    let mut late_reader = waiting(lock.read("k"));
    assert!(lock.try_read("k").is_none());

    drop(first);
    assert_still_waits(&mut writer);
    drop(second);
    let writer = woken(writer);
    assert_still_waits(&mut late_reader);
    drop(writer);
    drop(woken(late_reader));
    assert!(lock.is_empty());
}

#[test]
fn readers_next_to_each_other_in_line_go_in_together() {
    let lock = KeyedRwLock::new();
    let writer = at_once(lock.write("k"));
    let readers = [(); 3].map(|()| waiting(lock.read("k")));
    let (_next_writer, _last_reader) = (waiting(lock.write("k")), waiting(lock.read("k")));

    drop(writer);
    let _readers = readers.map(woken);
    assert_eq!(sorted(lock.lanes()), [("k", 3, 2)]);
}

#[test]
fn a_writer_that_gives_up_lets_in_the_readers_behind_it() {
    let lock = KeyedRwLock::new();
    let _reader = at_once(lock.read("k"));
    let (writer, behind) = (waiting(lock.write("k")), waiting(lock.read("k")));
    drop(writer);
    drop(woken(behind));
}

#[test]
fn a_downgrade_lets_in_the_readers_ahead_of_the_first_writer_only() {
    let lock = KeyedRwLock::new();
    let writing = at_once(lock.write("k"));
    let (ahead, mut writer) = (waiting(lock.read("k")), waiting(lock.write("k")));
    let mut behind = waiting(lock.read("k"));

    let reading = writing.downgrade();
    drop(woken(ahead));
    assert_still_waits(&mut writer);
    drop(reading);
    let _writer = woken(writer);
    assert_still_waits(&mut behind);
}

#[test]
fn every_form_of_locking_meets_in_one_lane() {
    let lock = Arc::new(KeyedRwLock::<String>::new());
    let writing = lock.clone().try_write_owned("k".into()).unwrap();
    assert!(lock.clone().try_read_owned("k".into()).is_none());

    let readers = (
        writing.downgrade(),
        at_once(lock.read_ref("k")),
        at_once(lock.clone().read_owned("k".into())),
        lock.clone().try_read_owned("k".into()).unwrap(),
        lock.blocking_read("k".into()),
    );
    let by_ref = waiting(lock.write_ref("k"));
    let mut owned = waiting(lock.clone().write_owned("k".into()));
    assert_eq!(sorted(lock.lanes()), [("k".to_owned(), 5, 2)]);

    drop(readers);
    assert_still_waits(&mut owned);
    drop(woken(by_ref));
    drop(woken(owned));
    let _writing = lock.blocking_write("k".into());
    assert!(lock.try_read("k".into()).is_none());
}
