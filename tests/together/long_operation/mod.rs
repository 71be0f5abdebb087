//! The guide's recipe for a long operation, word for word, on 2000 hosts for a day.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use keylane::{Action, Backoff, ConfigError, ProvisioningLimit, WorkQueue};
use tokio::time::{Instant, sleep, timeout};

use crate::support::{millis, secs};

include!("recipe.rs");

const HOSTS: u32 = 2000;
const SLOTS: usize = 50;
const CREATE: Duration = secs(300);
const DAY: Duration = secs(24 * 3600);

#[derive(Debug, Clone, Copy, PartialEq)]
enum State {
    Absent,
    Creating,
    Failed,
    Ready,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Fault {
    AlwaysFails,
    AlwaysRefused,
    LosesTheReply,
    FailsOnce,
}

/// The faulty hosts come first, and each kind of them alone could fill every slot.
fn fault_of(host: u32) -> Option<Fault> {
    let faults = [Fault::AlwaysFails, Fault::AlwaysRefused, Fault::LosesTheReply, Fault::FailsOnce];
    faults.get(host as usize / SLOTS).copied()
}

#[derive(Default)]
struct Records {
    /// When each host's operation ends, and in which state.
    operations: HashMap<u32, (Instant, State)>,
    creates: HashMap<u32, u32>,
    most_in_flight: usize,
}

#[derive(Clone, Default)]
struct Cloud(Arc<Mutex<Records>>);

impl Cloud {
    async fn state(&self, host: u32) -> io::Result<State> {
        sleep(millis(20)).await;
        Ok(match self.0.lock().unwrap().operations.get(&host) {
            None => State::Absent,
            Some(&(end, _)) if Instant::now() < end => State::Creating,
            Some(&(_, state)) => state,
        })
    }

    async fn create(&self, host: u32) -> io::Result<()> {
        let (records, now) = (&mut *self.0.lock().unwrap(), Instant::now());
        let tries = *records.creates.entry(host).and_modify(|tries| *tries += 1).or_insert(1);
        let state = match fault_of(host) {
            Some(Fault::AlwaysRefused) => return Err(io::Error::other("refused")),
            Some(Fault::AlwaysFails) => State::Failed,
            Some(Fault::FailsOnce) if tries == 1 => State::Failed,
            _ => State::Ready,
        };
        records.operations.insert(host, (now + CREATE, state));
        let in_flight = records.operations.values().filter(|&&(end, _)| now < end).count();
        records.most_in_flight = records.most_in_flight.max(in_flight);
        let is_lost = fault_of(host) == Some(Fault::LosesTheReply);
        if is_lost { Err(io::ErrorKind::TimedOut.into()) } else { Ok(()) }
    }

    async fn clean_up(&self, host: u32) -> io::Result<()> {
        self.0.lock().unwrap().operations.remove(&host);
        Ok(())
    }
}

#[test]
fn the_guide_shows_the_recipe_that_is_tested() {
    assert!(include_str!("../../../docs/guide.md").contains(include_str!("recipe.rs")));
}

#[tokio::test(start_paused = true)]
async fn creates_that_always_fail_back_off_and_hold_up_no_other_host() {
    let (mut queue, cloud) = (new_queue().unwrap(), Cloud::default());
    let (limit, start) = (ProvisioningLimit::new(SLOTS), Instant::now());
    queue.extend(0..HOSTS);
    let run = queue.run(|host| reconcile(host, cloud.clone(), limit.clone()));
    timeout(DAY, run).await.expect_err("the queue is open");

    let records = cloud.0.lock().unwrap();
    assert_eq!(records.most_in_flight, SLOTS);
    // Each slot serves one create and at most two polls in turn, and a host that failed may wait one backoff.
    let creates = HOSTS + SLOTS as u32;
    let deadline = start + (CREATE + 2 * POLL) * creates / SLOTS as u32 + secs(3600);
    for host in 0..HOSTS {
        let (tries, fault) = (records.creates[&host], fault_of(host));
        if matches!(fault, Some(Fault::AlwaysFails | Fault::AlwaysRefused)) {
            // Seven tries take the backoff from 30 s to an hour, and a day has 24 more at most.
            assert!((12..=7 + 24).contains(&tries), "{fault:?}: {tries} tries");
        } else {
            assert_eq!(tries, if fault == Some(Fault::FailsOnce) { 2 } else { 1 }, "{fault:?}");
            let (end, state) = records.operations[&host];
            assert!(state == State::Ready && end <= deadline, "{host}: {:?}", end - start);
            assert!(!limit.holds(&host) && queue.status(&host).is_none());
        }
    }
}
