//! What happens to a controller from outside: events, syncs, disturbances and a shutdown.

use std::sync::Arc;
use std::time::Duration;

use keylane::AddOptions;
use tokio::time::{Instant, sleep};

use super::object::Role;
use super::setup::{Disturbance, LAST_EVENT, Runner, Shutdown, Syncs, TICK};
use super::world::World;

const DISTURBED_TICKS: u32 = 5;
/// No later tick has an event, a disturbance or the start of a shutdown.
pub const LAST_TICK: u32 = LAST_EVENT + DISTURBED_TICKS;

/// Does what is due at the start of a tick.
pub fn act(world: &Arc<World>, tick: u32) {
    sync(world);
    if tick > LAST_TICK {
        return;
    }
    (0..world.objects.len()).for_each(|key| send_event(world, key, tick));
    for (start, disturbance) in world.setup.disturbances.into_iter().flatten() {
        if let Some(since @ (0 | DISTURBED_TICKS)) = tick.checked_sub(u32::from(start) % LAST_EVENT)
        {
            disturb(world, disturbance, since == 0);
        }
    }
    let is_due = |&(start, _): &(u8, _)| u32::from(start) % LAST_EVENT == tick;
    if let Some((_, shutdown)) = world.setup.shutdown.filter(is_due) {
        shut_down(world, 0, shutdown);
    }
}

fn send_event(world: &Arc<World>, key: usize, tick: u32) {
    let object = world.objects[key];
    if object.arrival == tick {
        world.queue_of(key).add_with(key, AddOptions::new().priority(object.priority));
    }
    if object.corrected_at == Some(tick) {
        world.books().keys[key].is_corrected = true;
        world.queue_of(key).add_with(key, AddOptions::new().priority(object.priority).supersede());
    }
    if object.role == Role::RemovedAt(tick) {
        world.queue_of(key).remove(&key);
        drop(world.finish(key));
    }
}

fn sync(world: &Arc<World>) {
    if world.setup.syncs == Syncs::Never {
        return;
    }
    let (listing, books) = (world.slots.begin_sync(), world.books());
    let in_flight = (0..books.keys.len()).filter(|&key| books.keys[key].operation_ends.is_some());
    let in_flight = Vec::from_iter(in_flight.map(|key| (key, world.objects[key].demand())));
    drop(books);
    // An operation shows at once, so any grace above zero is enough.
    let finish = move || listing.finish_with(in_flight, TICK);
    match world.setup.syncs {
        Syncs::EachTickLate => drop(tokio::spawn(async {
            sleep(TICK).await;
            finish();
        })),
        _ => finish(),
    }
}

fn disturb(world: &World, disturbance: Disturbance, begins: bool) {
    match disturbance {
        Disturbance::Pause => {
            let shutdown = world.books().queues[0].shutdown;
            // Only a drain may wait for the pause to end.
            if begins || matches!(shutdown, None | Some(Shutdown::Drain)) {
                world.books().queues[0].is_paused = begins;
                if begins { world.queues[0].pause() } else { world.queues[0].resume() }
            }
        }
        Disturbance::CloseLimit => {
            world.books().is_limit_closed = begins;
            world.slots.set_limit(if begins { 0 } else { world.setup.slots() });
        }
        Disturbance::Resync if begins => {
            for queue in &world.queues {
                let known = (0..world.objects.len()).filter(|key| queue.status(key).is_some());
                queue.add_spread(known, Duration::ZERO);
            }
        }
        Disturbance::TooManyRequests if begins => {
            world.books().throttle_opens = Some(Instant::now() + DISTURBED_TICKS * TICK);
            world.throttle.pause((), DISTURBED_TICKS * TICK);
        }
        Disturbance::Outage => world.books().is_backend_away = begins,
        Disturbance::Resync | Disturbance::TooManyRequests => {}
    }
}

/// Returns at once. Until the shutdown has ended, no slot of the queue is freed except by its runs.
pub fn shut_down(world: &World, index: usize, shutdown: Shutdown) {
    let queue = &world.queues[index];
    world.books().queues[index].shutdown = Some(shutdown);
    match shutdown {
        Shutdown::Close => queue.close(),
        Shutdown::Drain => drop(queue.drain()),
        Shutdown::Abort => drop(queue.abort()),
    }
    if shutdown != Shutdown::Abort || world.setup.queues[index].runner == Runner::Get {
        world.stop[index].send_replace(true);
    }
}
