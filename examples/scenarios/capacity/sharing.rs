//! Several clients on one backend, as the replicas of a controller are. Each has a queue of its own.

use keylane::{Action, Item, WorkQueue};

use super::backend::{Backend, End, Excess, Server};
use super::load::{SECOND, TICK, advance};
use super::{Tuning, percent};
use crate::chart::{BEFORE, CURED, HALFWAY, Panel, Series};
use crate::sim::simulate;
use crate::table::Table;

/// A line of the chart has this many points, each the mean over its part of the run.
const POINTS: u64 = 60;

pub fn default_backend() -> Backend {
    Backend::steady("Serves 64 calls of 1 s, and queues", Excess::Queued, 64, 1000)
}

/// How the last quarter of a run went.
#[derive(Clone, Copy, Debug)]
struct Score {
    /// The mean time of a served call, against its time on an idle backend.
    slowdown: f64,
    /// Against a backend that is never idle.
    throughput: f64,
    /// The calls of the client that was served least, against an equal share.
    least_share: f64,
}

/// For each client, its concurrency in each second.
type Concurrencies = Vec<Vec<usize>>;

async fn run(
    backend: &Backend,
    clients: usize,
    tuning: &Tuning,
    (seconds, seed): (u64, u64),
) -> (Score, Concurrencies) {
    let build = |_| tuning.adaptive().seed(seed).build().expect("the settings are valid");
    let queues: Vec<WorkQueue<u64>> = (0..clients).map(build).collect();
    queues.iter().for_each(|queue| queue.add(0));
    let (mut server, mut now) = (Server::new(backend, seed), 0);
    let (mut newest_keys, mut served) = (vec![0; clients], vec![0_u64; clients]);
    let (mut concurrencies, mut time_in_calls) = (vec![Vec::new(); clients], 0);
    let (measured_from, until) = (seconds * SECOND * 3 / 4, seconds * SECOND);
    while now < until {
        // A client that ends a call is the first to be asked for another, and at a tick all are.
        let mut asked = Vec::new();
        while let Some(((client, item, began), end)) = server.take_ended(now) {
            if end == End::Served && now >= measured_from {
                served[client] += 1;
                time_in_calls += now - began;
            }
            Item::finish(
                item,
                if end == End::Refused { Action::overloaded() } else { Action::done() },
            );
            asked.push(client);
        }
        asked.extend((0..clients).filter(|_| now % (10 * TICK) == 0));
        for client in asked {
            while let Some(item) = queues[client].try_get() {
                if *item.key() == newest_keys[client] {
                    newest_keys[client] += 1;
                    queues[client].add(newest_keys[client]);
                }
                server.call((client, item, now), now);
            }
        }
        if now % SECOND == 0 {
            let present = queues.iter().map(|queue| queue.stats().concurrency);
            concurrencies.iter_mut().zip(present).for_each(|(log, present)| log.push(present));
        }
        let next = server.next_end().unwrap_or(u64::MAX).min((now + 1).next_multiple_of(10 * TICK));
        advance(next - now);
        now = next;
    }
    let (phase, total) = (backend.at(0), served.iter().sum::<u64>() as f64);
    let work = total * phase.call_time as f64;
    let least = served.iter().min().copied().unwrap_or(0) as f64;
    let score = Score {
        slowdown: time_in_calls as f64 / work.max(1.0),
        throughput: work / (phase.capacity as f64 * (until - measured_from) as f64),
        least_share: least * clients as f64 / total.max(1.0),
    };
    (score, concurrencies)
}

/// A row for each number of clients, and panels for the fewest and the most.
pub fn replay(
    backend: &Backend,
    clients: &[u32],
    tuning: &Tuning,
    (seconds, seed): (u64, u64),
) -> (Table, Vec<Panel>) {
    let mut table = Table::new(
        format!("capacity: adaptive clients that share a backend. {}", backend.name),
        &["Clients", "A call's time", "Throughput", "Least share"],
    );
    let mut panels = Vec::new();
    for count in clients {
        let play = |seed| simulate(run(backend, *count as usize, tuning, (seconds, seed)));
        let (first, concurrencies) = play(seed);
        let worst = tuning.seeds(seed).skip(1).map(|seed| play(seed).0).fold(first, |a, b| Score {
            slowdown: a.slowdown.max(b.slowdown),
            throughput: a.throughput.min(b.throughput),
            least_share: a.least_share.min(b.least_share),
        });
        let slowdown = format!("{:.2} times", worst.slowdown);
        table.row(&[count, &slowdown, &percent(worst.throughput), &percent(worst.least_share)]);
        if [clients.iter().min(), clients.iter().max()].contains(&Some(count)) {
            panels.push(panel(backend, &concurrencies));
        }
    }
    (table, panels)
}

fn panel(backend: &Backend, concurrencies: &Concurrencies) -> Panel {
    let seconds = concurrencies[0].len();
    let span = seconds.div_ceil(POINTS as usize);
    let means = |log: &[usize]| {
        let mean = |part: &[usize]| part.iter().sum::<usize>() as f64 / part.len() as f64;
        let minute = |point| (point * span) as f64 / 60.0;
        Vec::from_iter(
            log.chunks(span).enumerate().map(|(point, part)| (minute(point), mean(part))),
        )
    };
    let all = Vec::from_iter((0..seconds).map(|at| concurrencies.iter().map(|log| log[at]).sum()));
    let mut lines = vec![
        Series::new("capacity", HALFWAY, means(&vec![backend.at(0).capacity; seconds])),
        Series::new("all", CURED, means(&all)),
    ];
    for (client, log) in concurrencies.iter().enumerate() {
        lines.push(Series::new(if client == 0 { "each" } else { "" }, BEFORE, means(log)));
    }
    let title = format!("{} clients on one backend", concurrencies.len());
    Panel::lines(title, ["Minutes", "Concurrency"], lines)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DEFAULT_SEED;
    use crate::flags::defaults;

    #[test]
    fn clients_share_a_backend_for_two_hours_without_a_long_queue() {
        for clients in [3, 10] {
            let (backend, tuning) = (default_backend(), defaults());
            let (score, _) = simulate(run(&backend, clients, &tuning, (7200, DEFAULT_SEED)));
            let Score { slowdown, throughput, least_share } = score;
            let is_good = slowdown <= 3.0 && throughput >= 0.85 && least_share >= 1.0 / 3.0;
            assert!(is_good, "{clients} clients: {score:?}");
        }
    }
}
