//! Wakers for tests that poll by hand.

use std::sync::Arc;
use std::task::{Wake, Waker};

struct Callbacks<W: Fn(), D: FnMut()> {
    on_wake: W,
    on_drop: D,
}

impl<W: Fn(), D: FnMut()> Wake for Callbacks<W, D> {
    fn wake(self: Arc<Self>) {
        (self.on_wake)();
    }
}

impl<W: Fn(), D: FnMut()> Drop for Callbacks<W, D> {
    fn drop(&mut self) {
        (self.on_drop)();
    }
}

pub fn on_wake(on_wake: impl Fn() + Send + Sync + 'static) -> Waker {
    Arc::new(Callbacks { on_wake, on_drop: || {} }).into()
}

/// A waker that runs `on_drop` when its last clone goes.
pub fn on_drop(on_drop: impl FnMut() + Send + Sync + 'static) -> Waker {
    Arc::new(Callbacks { on_wake: || {}, on_drop }).into()
}
