//! Runs a generated controller on the paused clock, and watches it between ticks.
//!
//! | File | Job |
//! |---|---|
//! | `setup`, `object`, `crowd` | What is generated |
//! | `world` | The queues and the primitives |
//! | `handler`, `run` | What a handler does, and the ways to write it. They check the caps as they go |
//! | `events` | What happens from outside |
//! | `books` | The backend's own count |
//! | `at_rest` | The checks for what idles |
//! | `found` | Rare cases that longer searches have found |

mod at_rest;
mod books;
mod crowd;
mod events;
#[cfg(test)]
mod found;
mod handler;
mod object;
mod run;
mod setup;
mod world;

use std::sync::Arc;
use std::time::Duration;

use keylane::Priority;
use tokio::time::{Instant, sleep, sleep_until, timeout};

pub use self::crowd::Crowd;
use self::object::Object;
pub use self::object::Seed;
pub use self::setup::Setup;
use self::setup::{LONGEST_BACKOFF, PATIENCE, Shutdown, TICK, TIMEOUT};
use self::world::{NEVER_FREE, World};

/// The longest that a run can keep others waiting.
const LONGEST_STEP: u32 = 1 + TIMEOUT + LONGEST_BACKOFF + PATIENCE;
/// Each key has to be done after this many steps for each key that there is, times its tenant's wait.
const STEPS_FOR_EACH_KEY: u32 = 20;
/// Beside a key's failures: asking, being admitted, polling and landing, and the turns that it loses to its
/// group, a halt, and each of two disturbances.
const RUNS_FOR_EACH_KEY: u32 = 10;
/// For a run's start, and each thing that it awaits.
const POLLS_FOR_EACH_AWAIT: u32 = 8;
/// The first at the throttle is woken to set its alarm, and again by that, each time that a key overtakes it.
const POLLS_FOR_BEING_OVERTAKEN: u32 = 4;

/// Each object that ends is there `copies` times.
pub fn check(setup: Setup, seeds: &[Seed], copies: usize) {
    let objects = seeds.iter().flat_map(|seed| {
        let object = seed.object(&setup);
        vec![object; if object.role.is_endless() { 1 } else { seed.twins() }]
    });
    let (mut all, finite): (Vec<_>, Vec<_>) = objects.partition(|it| it.role.is_endless());
    all.extend(finite.repeat(copies));
    play(setup, all, copies as u32, |_, _| true);
}

/// The favoured key's wait must not depend on the size of the crowd.
pub fn check_order(crowd: Crowd) {
    let (objects, mut served_before) = (crowd.objects(), 0);
    let (favoured, arrival) = (objects.len() - 1, objects[objects.len() - 1].arrival);
    let world = play(crowd.setup(), objects, 4, |world, tick| {
        if tick == arrival {
            served_before = world.books().keys_served;
        }
        world.books().keys[favoured].served_as.is_none()
    });
    let ahead = world.books().keys[favoured].served_as.unwrap() - served_before;
    let allowed = crowd.most_ahead();
    assert!(ahead <= allowed, "{ahead} keys went ahead of the favoured one, and {allowed} may");
}

/// Plays until every key that can finish has. It asks `goes_on` at the start of each tick.
fn play(
    setup: Setup,
    objects: Vec<Object>,
    stride: u32,
    goes_on: impl FnMut(&World, u32) -> bool,
) -> Arc<World> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    let world = runtime.unwrap().block_on(async {
        let world = Arc::new(World::new(setup, objects));
        let held = world.locks.lock(NEVER_FREE).await;
        let servers = [0, 1].map(|queue| tokio::spawn(handler::serve(world.clone(), queue)));
        watch(&world, stride, goes_on).await;

        (0..2).for_each(|queue| events::shut_down(&world, queue, Shutdown::Abort));
        for (server, queue) in servers.into_iter().zip(&world.queues) {
            let ended = timeout(longest_turn(&world) * TICK, server).await;
            ended.unwrap_or_else(|_| panic!("the abort hangs: {}", describe(&world))).unwrap();
            queue.check_invariants();
        }
        sleep(TICK).await;
        world.slots.check_invariants();
        world.throttle.check_invariants();
        assert_eq!(world.slots.waiting(), 0, "a place in line outlived its queue");
        assert_eq!(world.books().violations, [""; 0]);
        drop(held);
        world
    });
    assert_work_is_linear(&world);
    world
}

/// In this many ticks some key that can finish has to get further.
fn longest_turn(world: &World) -> u32 {
    let round = world.setup.queues.iter().map(|it| it.turns_in_a_round()).max().unwrap();
    LONGEST_STEP * STEPS_FOR_EACH_KEY * round
}

/// Acts on each tick, and looks half a tick later, when everything has come to rest. It looks at
/// every key only once in `stride` ticks.
async fn watch(world: &Arc<World>, stride: u32, mut goes_on: impl FnMut(&World, u32) -> bool) {
    let (keys, start) = (0..world.objects.len(), Instant::now());
    let is_owed = |&key: &usize| !world.objects[key].role.is_endless() && !world.may_be_stuck(key);
    let mut owed = Vec::from_iter(keys.clone().filter(is_owed));
    let mut is_shutdown_owed = world.setup.shutdown.is_some();
    let (mut steps, mut last_step) = (0, 0);
    for tick in 0..longest_turn(world) * (keys.len() as u32 + 1) {
        sleep_until(start + tick * TICK).await;
        if !goes_on(world, tick) {
            return;
        }
        events::act(world, tick);
        sleep(TICK / 2).await;
        let violations = world.books().violations.clone();
        assert!(violations.is_empty(), "at tick {tick}: {violations:?}\n{}", describe(world));
        if is_shutdown_owed && world.books().queues[0].has_ended && tick > events::LAST_TICK {
            // The next process would see to these.
            let left = keys.clone().filter(|&key| world.objects[key].queue == 0);
            left.for_each(|key| drop(world.finish(key)));
            is_shutdown_owed = false;
        } else if tick % stride == 0 {
            assert_nothing_idles(world, tick).await;
            let books = world.books();
            owed.retain(|&key| !books.keys[key].is_done);
        }
        if owed.is_empty() && !is_shutdown_owed && tick > events::LAST_TICK {
            return;
        }
        let books = world.books();
        let steps_now = books.steps + books.keys_served as u64;
        drop(books);
        if std::mem::replace(&mut steps, steps_now) != steps_now {
            last_step = tick;
        }
        if tick > last_step + longest_turn(world) {
            break;
        }
    }
    assert!(!is_shutdown_owed, "the shutdown hangs\n{}", describe(world));
    panic!("keys {owed:?} starve\n{}", describe(world));
}

/// A probe or a spaced retry may be due at this very moment, so only what lasts is a fault.
async fn assert_nothing_idles(world: &World, tick: u32) {
    if at_rest::check(world).is_err() {
        sleep(Duration::from_millis(1)).await;
        if let Err(fault) = at_rest::check(world) {
            panic!("at tick {tick}: {fault}\n{}", describe(world));
        }
    }
}

fn assert_work_is_linear(world: &World) {
    let books = world.books();
    let finite = books.keys.iter().zip(&world.objects).filter(|(_, it)| !it.role.is_endless());
    let sum = |of: fn(&books::Progress) -> u32| finite.clone().map(|(it, _)| of(it)).sum::<u32>();
    let (runs, polls, awaits) = (sum(|it| it.runs), sum(|it| it.polls), sum(|it| it.awaits));
    let allowed = sum(|it| it.failed + it.runs_lost + RUNS_FOR_EACH_KEY);
    assert!(runs <= allowed, "{runs} runs for {} keys", finite.clone().count());
    // The other keys' awaits are in the sum, and pay for what they cause.
    // A key overtakes those of a lower priority, and at `High` also those that have inherited that.
    let lowest = finite.clone().map(|(_, it)| it.priority).min().unwrap_or(Priority::High);
    let overtakes = |it: &Object| {
        it.role.is_endless()
            && it.weight > 0
            && (it.priority > lowest || it.priority == Priority::High)
    };
    let overtakers = books.keys.iter().zip(&world.objects).filter(|(_, it)| overtakes(it));
    let overtaken = overtakers.map(|(it, _)| it.runs).sum::<u32>();
    assert!(
        polls <= POLLS_FOR_EACH_AWAIT * (runs + awaits) + POLLS_FOR_BEING_OVERTAKEN * overtaken,
        "{polls} polls for {runs} runs that awaited {awaits} things"
    );
}

/// The first keys that are still in a queue, for the message of a failure.
fn describe(world: &World) -> String {
    let lines = world.objects.iter().enumerate().filter_map(|(key, object)| {
        Some(format!("key {key} is {}\n    {object:?}\n", world.queue_of(key).explain(&key)?))
    });
    lines.take(16).chain([format!("{:?}", world.setup)]).collect()
}
