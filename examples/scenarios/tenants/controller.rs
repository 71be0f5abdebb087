//! One process of the fleet manager, written as the guide says and with nothing more.

use std::sync::Arc;
use std::time::Duration;

use keylane::{Action, ProvisioningLimit, Rate, Throttle, WorkQueue, step_aside};
use tokio::time::sleep;

use super::cloud::{Busy, Cloud, Host, State};
use crate::sim::CHECKED;

pub const POLL: Duration = Duration::from_secs(30);
const SYNC_EVERY: Duration = Duration::from_secs(60);
const GRACE: Duration = Duration::from_secs(30);

#[derive(Clone)]
struct Controller {
    cloud: Arc<Cloud>,
    limit: ProvisioningLimit<Host>,
    throttle: Throttle<()>,
}

impl Controller {
    async fn reconcile(self, host: Host) -> Action {
        if !self.cloud.has_started(host) {
            if let Err(ticket) = self.limit.admit(host) {
                return Action::wait_for(ticket);
            }
        }
        step_aside(self.throttle.acquire(())).await;
        match self.cloud.provision(host).await {
            Ok(State::Ready) => {
                self.limit.release(&host);
                Action::done()
            }
            Ok(_) => Action::requeue_after(POLL),
            Err(Busy(retry_after)) => {
                self.throttle.pause((), retry_after);
                Action::overloaded_after(retry_after)
            }
        }
    }
}

/// Takes over what the last process left, and works until the queue is closed.
pub async fn run(cloud: &Arc<Cloud>, queue: &WorkQueue<Host>, slots: usize, rate: Rate) {
    let (limit, throttle) = (ProvisioningLimit::new(0), Throttle::new(rate).expect(CHECKED));
    let sync = || limit.begin_sync().finish(cloud.list(State::Provisioning), GRACE);
    sync();
    limit.set_limit(slots);
    for state in [State::Provisioning, State::Wanted] {
        cloud.list(state).into_iter().for_each(|host| queue.add(host));
    }

    let controller = Controller { cloud: cloud.clone(), limit: limit.clone(), throttle };
    let syncs = async {
        loop {
            sleep(SYNC_EVERY).await;
            sync();
        }
    };
    tokio::select! {
        biased;
        () = syncs => {}
        () = queue.run(|host| controller.clone().reconcile(host)) => {}
    }
}
