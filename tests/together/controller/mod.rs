//! Runs a generated controller on the paused clock, and watches it between ticks.

mod plan;
mod world;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use keylane::{AddOptions, KeyState, WorkQueue};
use tokio::time::sleep;

use self::plan::{Disturbance, LONGEST_BACKOFF, RATE, Role, TICK, TIMEOUT};
pub use self::plan::{Object, Setup};
use self::world::{Resource, World, count_in_window};

/// The longest that a run can keep others waiting.
const LONGEST_STEP: u32 = 1 + TIMEOUT + LONGEST_BACKOFF;
/// Each key has to be done after this many steps for each key that there is, times its tenant's wait.
const STEPS_FOR_EACH_KEY: u32 = 20;
/// Beside a key's failures: asking, being admitted, polling and landing, one resync, and the turns
/// that it loses to its group, a pause or a lower limit.
const RUNS_FOR_EACH_KEY: u32 = 9;
const POLLS_FOR_EACH_RUN: u32 = 8;
const DISTURBED_TICKS: u32 = 5;

/// Each object that ends is there `copies` times.
pub fn check(setup: Setup, objects: &[Object], copies: usize) {
    let (mut all, finite): (Vec<_>, Vec<_>) = objects.iter().copied().partition(Object::is_endless);
    all.extend(finite.repeat(copies));
    let world = Arc::new(World::new(setup, all));
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.unwrap().block_on(async {
        let queue = setup.queue(world.objects.clone(), world.concurrency);
        let for_handler = world.clone();
        let handler = move |key| for_handler.clone().reconcile(key);
        let run = async {
            if setup.keeps_tasks {
                queue.run_owned(handler).await
            } else {
                queue.run(handler).await
            }
        };
        tokio::select! {
            biased;
            () = watch(&world, &queue, copies as u32) => {}
            () = run => unreachable!("the queue is open"),
        }
        queue.abort().await;
        queue.check_invariants();
        world.slots.check_invariants();
        assert_eq!(world.slots.waiting(), 0, "a place in line outlived its queue");
    });

    let books = world.books();
    let finite =
        || books.keys.iter().zip(&world.objects).filter(|(_, object)| !object.is_endless());
    let allowed = finite().map(|(key, _)| key.failed + RUNS_FOR_EACH_KEY).sum::<u32>();
    let (runs, polls) =
        finite().fold((0, 0), |sum, (key, _)| (sum.0 + key.runs, sum.1 + key.polls));
    assert!(runs <= allowed, "{runs} runs for {} keys", finite().count());
    assert!(polls <= POLLS_FOR_EACH_RUN * runs, "{polls} polls for {runs} runs");
}

/// Acts on each tick, and looks half a tick later, when everything has come to rest. It looks at
/// every key only once in `stride` ticks.
async fn watch(world: &Arc<World>, queue: &WorkQueue<usize>, stride: u32) {
    let keys = 0..world.objects.len();
    let is_owed = |&key: &usize| !world.objects[key].is_endless() && !world.may_be_stuck(key);
    let mut owed = Vec::from_iter(keys.clone().filter(is_owed));
    let steps = STEPS_FOR_EACH_KEY * (keys.len() as u32 + 1) * world.setup.hand_outs_in_a_round();
    for tick in 0..LONGEST_STEP * steps {
        if tick < 32 {
            keys.clone().for_each(|key| send_event(world, queue, key, tick));
            disturb(world, queue, tick);
        }
        sleep(TICK / 2).await;
        assert_eq!(world.books().violations, [""; 0]);
        if tick % stride == 0 {
            assert_nothing_idles(world, queue);
            let books = world.books();
            owed.retain(|&key| !books.keys[key].is_done);
        }
        if owed.is_empty() && tick >= 32 {
            return;
        }
        sleep(TICK / 2).await;
    }
    panic!(
        "these keys starve: {:?}",
        Vec::from_iter(owed.iter().map(|key| (key, queue.status(key))))
    );
}

fn send_event(world: &Arc<World>, queue: &WorkQueue<usize>, key: usize, tick: u32) {
    let object = world.objects[key];
    if object.arrival() == tick {
        queue.add_with(key, AddOptions::new().priority(object.priority()));
    }
    if object.role() == Role::RemovedAt(tick) {
        queue.remove(&key);
        drop(world.land(key));
    }
}

fn disturb(world: &World, queue: &WorkQueue<usize>, tick: u32) {
    let Some((start, disturbance)) = world.setup.disturbance else { return };
    let Some(since @ (0 | DISTURBED_TICKS)) = tick.checked_sub(u32::from(start % 24)) else {
        return;
    };
    let keys = 0..world.objects.len();
    match (disturbance, since == 0) {
        (Disturbance::Pause, true) => queue.pause(),
        (Disturbance::Pause, false) => queue.resume(),
        (Disturbance::LowerLimit, begins) => {
            // A slot that is already set aside is still given.
            world.slots.set_limit(if begins { 0 } else { world.setup.slots() });
        }
        (Disturbance::Resync, true) => {
            queue.add_spread(keys.filter(|key| queue.status(key).is_some()), Duration::ZERO)
        }
        (Disturbance::Resync, false) => {}
        (Disturbance::Listing, _) => {
            let listing = world.slots.begin_sync();
            let flying =
                Vec::from_iter(keys.filter(|&key| world.books().keys[key].flight_ends.is_some()));
            let demands =
                flying.into_iter().map(|key| (key, world.objects[key].demand(&world.setup)));
            listing.finish_with(demands, TICK);
        }
    }
}

fn assert_nothing_idles(world: &World, queue: &WorkQueue<usize>) {
    let (stats, setup, mut books) = (queue.stats(), &world.setup, world.books());
    let working = books.in_use(Resource::Workers);
    assert_eq!(stats.running - stats.aside, working, "a run holds a worker while it waits");
    let is_paced = setup.paced && count_in_window(&mut books.hand_outs, 0, RATE.1) >= RATE.0;
    if working == world.concurrency || is_paced || stats.paused {
        return;
    }

    // Slots that may be set aside: for a run that has yet to ask, or for a key that lost one to its full group.
    let (mut set_aside, mut reprieved, mut parked) = (0, BTreeSet::new(), Vec::new());
    for (key, progress) in books.keys.iter().enumerate() {
        let full_group = world.group_of(key).filter(|&(group, limit)| books.in_use(group) >= limit);
        let is_in_line = progress.times_parked > 0 && progress.flight_ends.is_none();
        match (queue.status(&key).map(|status| status.state), full_group) {
            (Some(KeyState::Ready), None) => panic!("a worker idles while key {key} is ready"),
            (Some(KeyState::Ready), Some((group, _)))
                if is_in_line && progress.times_parked > 1 =>
            {
                _ = reprieved.insert(group)
            }
            (Some(KeyState::Running), _) if is_in_line => set_aside += 1,
            (Some(KeyState::Waiting), None) => parked.push(key),
            _ => {}
        }
    }
    // A heavy waiter is right to keep lighter ones from slots, and so is a waiter for a permit.
    if setup.heavy_demands || setup.shares_limit() || books.broken > 0 {
        return;
    }
    let has_room = |resource, cap| books.in_use(resource) + set_aside + reprieved.len() < cap;
    for key in parked {
        let could_use = has_room(Resource::Slots, world.slots.limit())
            && has_room(Resource::Zone(world.objects[key].zone()), setup.zone_limit());
        assert!(!could_use, "a slot idles while key {key} could use it");
    }
}
