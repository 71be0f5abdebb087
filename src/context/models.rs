//! Loom models of a run's link. The queue is a stand-in that does nothing but take wake-ups.

use std::num::NonZeroU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::task::Wake;

use loom::sync::atomic::AtomicBool;

use super::relay::{Relay, Role};
use super::{Cohort, Dependent, Origin, Queue, RunLink, WorkerState};
use crate::collections::wait_list::Wakeups;
use crate::sync::signal::Listener;
use crate::sync::{beside, bounded_model};
use crate::{Action, KeyedMutex, WorkQueue};

/// Its one run is dormant until a wait has ended.
#[derive(Default)]
struct OfDormantRun {
    is_roused: AtomicBool,
}

impl Queue for OfDormantRun {
    fn wake(&self, link: &RunLink) {
        self.is_roused.fetch_or(!link.doze(0), SeqCst);
    }

    fn link(self: Arc<Self>, _: NonZeroU32) -> RunLink {
        unreachable!("no run is polled")
    }

    fn dependent(self: Arc<Self>, _: &RunLink) -> Option<Arc<Dependent>> {
        None
    }

    fn holds_calls_back(&self) -> bool {
        false
    }

    fn allow_call(&self, _: &RunLink) -> Result<(), Listener> {
        Ok(())
    }
}

#[test]
fn a_heartbeat_does_not_hide_the_end_of_a_dormant_runs_wait() {
    bounded_model(4, || {
        let queue = Arc::new(OfDormantRun::default());
        let origin = Origin {
            is_retry: false,
            queue: Some(Arc::<OfDormantRun>::downgrade(&queue)),
            run: NonZeroU32::MIN,
            began: Default::default(),
            cohort: Cohort { queue: 0, group: 0 },
            standing: Default::default(),
            usage: None,
            is_woken_by_wait: false,
        };
        let link = RunLink::new(origin, Weak::new());
        link.set_worker(WorkerState::Suspended, &mut Wakeups::default());
        let wait =
            Relay::new(link.clone(), None, Role::Wait { is_aside: true, is_for_slot: false });
        wait.set_pending(true);

        let heartbeat = beside(&Relay::new(link, None, Role::Work), |relay| relay.wake_by_ref());
        wait.wake_by_ref();
        heartbeat.join().unwrap();
        assert!(queue.is_roused.load(SeqCst));
    });
}

/// The parked future may take the lock before the run, after it, or without having been noted yet.
#[test]
fn a_run_never_waits_for_ever_behind_the_future_that_its_key_was_parked_on() {
    bounded_model(2, || {
        let (queue, lock) = (WorkQueue::new(), Arc::new(KeyedMutex::new()));
        queue.add(1);
        queue.try_get().unwrap().finish(Action::wait_for(lock.clone().lock_owned(())));
        queue.add(1);
        let mut item = queue.try_get().unwrap();
        drop(loom::future::block_on(item.step_aside(lock.lock(()))));
        item.finish(Action::done());
        queue.check_invariants();
    });
}
