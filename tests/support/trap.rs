//! A key whose `Hash`, `Eq`, `Clone` and `Drop` can be made to panic or to call back.

use std::cell::RefCell;
use std::hash::{Hash, Hasher};
use std::panic::{AssertUnwindSafe, catch_unwind};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Site {
    Hash,
    Eq,
    Clone,
    Drop,
}

pub const SITES: [Site; 4] = [Site::Hash, Site::Eq, Site::Clone, Site::Drop];

struct Trap {
    site: Site,
    calls_to_skip: usize,
    spring: Box<dyn FnOnce()>,
}

thread_local! {
    static TRAP: RefCell<Option<Trap>> = const { RefCell::new(None) };
}

/// Runs `spring` once, on this thread, when `site` is reached after `calls_to_skip` other times.
pub fn arm(site: Site, calls_to_skip: usize, spring: impl FnOnce() + 'static) {
    TRAP.set(Some(Trap { site, calls_to_skip, spring: Box::new(spring) }));
}

/// Takes the trap away, and says whether it had sprung.
pub fn disarm() -> bool {
    TRAP.take().is_none()
}

/// Runs `operation` with a panic waiting at `site`, and says whether it went off.
pub fn with_panic_at(site: Site, calls_to_skip: usize, operation: impl FnOnce()) -> bool {
    arm(site, calls_to_skip, || unwind());
    let outcome = catch_unwind(AssertUnwindSafe(operation));
    if let Err(panic) = outcome {
        assert!(panic.is::<Sprung>(), "the operation panicked by itself");
    }
    disarm()
}

struct Sprung;

/// Panics without the hook, whose backtraces would take most of a test's time.
pub fn unwind() -> ! {
    std::panic::resume_unwind(Box::new(Sprung))
}

fn reach(site: Site) {
    let sprung = TRAP.with_borrow_mut(|trap| {
        trap.take_if(|trap| {
            let reached = trap.site == site;
            let springs = reached && trap.calls_to_skip == 0;
            trap.calls_to_skip = trap.calls_to_skip.saturating_sub(usize::from(reached));
            springs
        })
    });
    if let Some(trap) = sprung {
        (trap.spring)();
    }
}

#[derive(Debug)]
pub struct TrapKey(pub u32);

impl Hash for TrapKey {
    fn hash<H: Hasher>(&self, state: &mut H) {
        reach(Site::Hash);
        self.0.hash(state);
    }
}

impl PartialEq for TrapKey {
    fn eq(&self, other: &Self) -> bool {
        reach(Site::Eq);
        self.0 == other.0
    }
}

impl Eq for TrapKey {}

impl PartialOrd for TrapKey {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for TrapKey {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        reach(Site::Eq);
        self.0.cmp(&other.0)
    }
}

impl Clone for TrapKey {
    fn clone(&self) -> Self {
        reach(Site::Clone);
        Self(self.0)
    }
}

impl Drop for TrapKey {
    fn drop(&mut self) {
        reach(Site::Drop);
    }
}
