//! The run that holds what a `High` key or a quiet tenant waits for does not stand behind a resync at the throttle.

use keylane::{Action, Adaptive, AdaptiveLimit, AddOptions, Priority, ProvisioningLimit};
use keylane::{Rate, Throttle, WorkQueue, step_aside};
use tokio::time::{sleep, timeout};

use crate::slot_fleet::shared;
use crate::support::{millis, secs};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Held {
    NamedSlot,
    Permit,
    TriedPermit,
    AdaptivePermit,
}

#[tokio::test(start_paused = true)]
async fn the_holder_of_a_slot_or_a_permit_inherits() {
    const URGENT: u32 = 1000;
    let all = [Held::NamedSlot, Held::Permit, Held::TriedPermit, Held::AdaptivePermit];
    for (held, is_tenant) in all.into_iter().flat_map(|held| [(held, false), (held, true)]) {
        let queue = WorkQueue::builder();
        let queue = if is_tenant { queue.fair_by(|&key| key == URGENT) } else { queue };
        let (queue, limit) = (queue.build().unwrap(), shared(ProvisioningLimit::new(1)));
        // One turn for the holder and one for the key, each after the other tenant's.
        let (usual, urgent, turns) = match is_tenant {
            true => (Priority::Normal, Priority::Normal, 4),
            false => (Priority::Low, Priority::High, 2),
        };
        let backends = shared(AdaptiveLimit::new(Adaptive::between(1, 1)).unwrap());
        let throttle = shared(Throttle::new(Rate::bucket(1, secs(1), 1)).unwrap());
        let work = queue.run(|key: u32| async move {
            let _held: Box<dyn Send> = match held {
                _ if key != 900 && key != URGENT => Box::new(()),
                Held::NamedSlot => match limit.admit(key) {
                    Ok(()) => Box::new(()),
                    Err(ticket) => return Action::wait_for(ticket),
                },
                Held::TriedPermit if key != URGENT => Box::new(limit.try_acquire().unwrap()),
                Held::Permit | Held::TriedPermit => Box::new(step_aside(limit.acquire()).await),
                Held::AdaptivePermit => Box::new(step_aside(backends.acquire(())).await),
            };
            step_aside(throttle.acquire(())).await;
            limit.release(&key);
            Action::done()
        });
        let events = async {
            (0..URGENT).for_each(|key| queue.add_with(key, AddOptions::new().priority(usual)));
            sleep(millis(500)).await;
            queue.add_with(URGENT, AddOptions::new().priority(urgent));
            sleep(secs(turns)).await;
            assert_eq!((queue.status(&900), queue.status(&URGENT)), (None, None), "{held:?}");
            assert_eq!(queue.len() as u64, 1000 - turns);
            timeout(secs(1), queue.abort()).await.unwrap();
        };
        tokio::join!(work, events);
        limit.check_invariants();
    }
}
