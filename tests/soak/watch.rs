//! How the soak sees a broken promise, and how it misbehaves.

use std::any::Any;
use std::sync::atomic::{AtomicUsize, Ordering};

/// Ends the process, since a panic could be caught by the very code under test.
pub fn ensure(holds: bool, promise: &str) {
    if !holds {
        eprintln!("broken promise: {promise}");
        std::process::exit(1);
    }
}

/// Counts who is inside a guarded section.
#[derive(Default)]
pub struct Room(AtomicUsize);

pub struct Inside<'a>(&'a Room, usize);

impl Room {
    pub fn enter(&self, weight: usize, capacity: usize, promise: &str) -> Inside<'_> {
        ensure(self.0.fetch_add(weight, Ordering::Relaxed) + weight <= capacity, promise);
        Inside(self, weight)
    }

    /// For an occupant that outlives any guard, and has forgotten its own.
    pub fn leave(&self) {
        drop(Inside(self, 1));
    }
}

impl Drop for Inside<'_> {
    fn drop(&mut self) {
        self.0.0.fetch_sub(self.1, Ordering::Relaxed);
    }
}

struct Planned;

pub fn is_planned(panic: Box<dyn Any + Send>) -> bool {
    panic.is::<Planned>()
}

/// Stands for work: mostly nothing, often a switch to another task, and now and then a panic.
pub async fn work() {
    match fastrand::u16(..4096) {
        0 => std::panic::resume_unwind(Box::new(Planned)),
        1..1024 => tokio::task::yield_now().await,
        _ => {}
    }
}
