//! The controller. Copy this file, and put your own backend behind it.

use std::sync::Arc;
use std::time::Duration;

use keylane::{
    Action, Adaptive, ConfigError, Jitter, KeyedMutex, ProvisioningLimit, WorkQueue, step_aside,
};

use crate::backend::{Backend, BackendError, Chassis, Host, State};

const POLL_PERIOD: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, Copy)]
pub struct Settings {
    pub concurrency: usize,
    /// Lets the concurrency find itself within these bounds.
    pub adaptive: Option<Adaptive>,
    pub limit: usize,
    pub jitter: f64,
}

#[derive(Clone)]
pub struct Controller {
    pub queue: WorkQueue<Host>,
    pub slots: ProvisioningLimit<Host>,
    chassis: Arc<KeyedMutex<Chassis>>,
    backend: Arc<Backend>,
}

impl Controller {
    /// Starts with no memory of an earlier controller, and learns from the backend what it left.
    pub async fn start(backend: Arc<Backend>, settings: Settings) -> Result<Self, ConfigError> {
        let queue = WorkQueue::builder()
            .concurrency(settings.concurrency)
            .jitter(Jitter::fraction(settings.jitter))
            .span(|host| tracing::info_span!("reconcile", ?host));
        let queue = match settings.adaptive {
            Some(bounds) => queue.adaptive(bounds).build()?,
            None => queue.build()?,
        };

        // Nobody is admitted until the hosts that are already provisioning have their slots back.
        let slots = ProvisioningLimit::new(0);
        let listing = slots.begin_sync();
        listing.finish(backend.list_provisioning().await, Duration::ZERO);
        slots.set_limit(settings.limit);

        // A real controller also adds a host on every event about it, deletes too.
        backend.hosts().for_each(|host| queue.add(host));
        Ok(Self { queue, slots, chassis: Arc::default(), backend })
    }

    /// Reconciles hosts until the queue is shut down, or this future is dropped.
    pub async fn run(&self) {
        self.queue.run(|host| self.clone().reconcile(host)).await;
    }

    async fn reconcile(self, host: Host) -> Action {
        let _audit = self.backend.audit_reconcile(host);
        self.step(host).await.unwrap_or_else(|error| {
            tracing::warn!(%error, "the step failed");
            if let BackendError::TooManyCalls = error {
                Action::overloaded()
            } else {
                Action::retry()
            }
        })
    }

    async fn step(&self, host: Host) -> Result<Action, BackendError> {
        // A chassis answers one call at a time. While this host waits for it, its worker serves others.
        let _chassis = step_aside(self.chassis.lock(host.chassis())).await;

        // A poll is not yet a success, so it must not reset the backoff.
        let poll = Action::requeue_after(POLL_PERIOD).keep_failures();

        Ok(match self.backend.state(host).await? {
            State::New => {
                self.backend.register(host).await?;
                // Keeps the host's place, so that it does not wait for every other to register.
                Action::advance()
            }
            State::Registered if !self.slots.holds(&host) => match self.slots.admit(host) {
                // The host holds no worker and does not poll: its turn wakes it.
                Err(ticket) => Action::wait_for(ticket),
                Ok(()) => match self.backend.start_provisioning(host).await {
                    Ok(()) => poll,
                    Err(refusal @ BackendError::TooManyCalls) => {
                        self.slots.release(&host);
                        return Err(refusal);
                    }
                    // Any other call that fails may still have taken effect, so keep the slot and look.
                    Err(error) => poll.after_error(error),
                },
            },
            State::Provisioning => poll,
            // The start had no effect. Others can use the slot while this host backs off.
            State::Registered => {
                self.slots.release(&host);
                Action::retry().because("the start failed")
            }
            State::Ready => {
                self.slots.release(&host);
                Action::done()
            }
        })
    }
}
