use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use loom::future::block_on;
use loom::thread;

use super::{Resource, beside, guarded, in_line};
use crate::KeyedRwLock;
use crate::sync::{bounded_model, model};

type Shared = (Arc<KeyedRwLock<u8>>, Arc<Resource>);

fn read((lock, resource): Shared) {
    let _guard = block_on(lock.read(0));
    resource.read();
}

fn write((lock, resource): Shared) {
    let _guard = block_on(lock.write(0));
    resource.write();
}

#[test]
fn a_writer_overlaps_neither_of_two_readers() {
    bounded_model(2, || {
        let shared = guarded(KeyedRwLock::new());
        let readers = [beside(&shared, read), beside(&shared, read)];
        write(shared.clone());
        for reader in readers {
            reader.join().unwrap();
        }
        assert!(shared.0.is_empty());
    });
}

#[test]
fn no_writer_gets_in_during_a_downgrade() {
    model(|| {
        let shared = guarded(KeyedRwLock::new());
        let writing = shared.0.try_write(0).unwrap();
        let has_written = Arc::new(AtomicBool::new(false));
        let writer = beside(&(shared.clone(), has_written.clone()), |(shared, has_written)| {
            let _guard = block_on(shared.0.write(0));
            shared.1.write();
            has_written.store(true, Ordering::Relaxed);
        });
        shared.1.write();
        let reading = writing.downgrade();
        shared.1.read();
        assert!(!has_written.load(Ordering::Relaxed));
        drop(reading);
        writer.join().unwrap();
    });
}

#[test]
fn a_reader_that_races_a_downgrade_gets_in_beside_it() {
    model(|| {
        let shared = guarded(KeyedRwLock::new());
        let writing = shared.0.try_write(0).unwrap();
        let reader = beside(&shared, read);
        shared.1.write();
        let _reading = writing.downgrade();
        reader.join().unwrap();
    });
}

#[test]
fn a_writer_that_gives_up_lets_in_the_reader_behind_it() {
    model(|| {
        let shared = guarded(KeyedRwLock::new());
        let _reading = shared.0.try_read(0).unwrap();
        let writer = in_line(shared.0.clone().write_owned(0));
        let cancel = thread::spawn(|| drop(writer));
        read(shared.clone());
        cancel.join().unwrap();
    });
}

#[test]
fn read_write_all_in_opposite_orders_does_not_deadlock() {
    model(|| {
        let shared = guarded(KeyedRwLock::new());
        let copy = |from, to, (lock, resource): Shared| {
            let _guard = block_on(lock.read_write_all([from], [to]));
            resource.write();
        };
        let other = beside(&shared, move |shared| copy(1, 0, shared));
        copy(0, 1, shared.clone());
        other.join().unwrap();
        assert!(shared.0.is_empty());
    });
}
