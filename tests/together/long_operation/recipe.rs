const POLL: Duration = Duration::from_secs(10);

fn new_queue() -> Result<WorkQueue<u32>, ConfigError> {
    // The default backoff begins at 5 ms, which suits a call but not an operation of minutes.
    let backoff = Backoff::exponential(Duration::from_secs(30), Duration::from_secs(3600));
    WorkQueue::builder().backoff(backoff).build()
}

async fn reconcile(host: u32, cloud: Cloud, limit: ProvisioningLimit<u32>) -> io::Result<Action> {
    // A poll is not yet a success, so it must not reset the backoff.
    let poll = Action::requeue_after(POLL).keep_failures();

    Ok(match cloud.state(host).await? {
        // 1. Admit. A refused host waits for a slot, with no worker and no polling.
        State::Absent if !limit.holds(&host) => match limit.admit(host) {
            Err(ticket) => Action::wait_for(ticket),
            // 2. Start. A call that fails may still have taken effect, so keep the slot and look.
            Ok(()) => match cloud.create(host).await {
                Ok(()) => poll,
                Err(error) => poll.after_error(error),
            },
        },
        // 3. Poll.
        State::Creating => poll.because("still being created"),
        // 4. Fail and back off. The operation has failed or never began, so its slot is free for others.
        State::Failed | State::Absent => {
            limit.release(&host);
            cloud.clean_up(host).await?; // The host is `Absent` after this.
            Action::retry().because("the create failed")
        }
        // 5. Finish. Only this resets the backoff.
        State::Ready => {
            limit.release(&host);
            Action::done()
        }
    })
}
