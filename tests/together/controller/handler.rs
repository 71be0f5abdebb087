//! The handler, and the three ways to have it called.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures::FutureExt;
use keylane::{Action, Item};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::books::{Pending, Resource};
use super::object::{Failure, FanOut, Need, Role, Shape, Slot, SlotWait};
use super::run::{Run, SHORT_TIMER, beside, fan_out, token};
use super::setup::{ADAPTIVE_CALLS, BUDGET, Runner, Shutdown, TICK};
use super::world::{NEVER_FREE, World};

type Outcome = Result<Action, &'static str>;

/// Serves a queue until it has shut down and its runs have ended.
pub async fn serve(world: Arc<World>, index: usize) {
    let (queue, for_handler) = (&world.queues[index], world.clone());
    let handler = move |key| {
        let run = Run::new(for_handler.clone(), key, None);
        async move { run.watch(reconcile(&run).boxed()).await }
    };
    match world.setup.queues[index].runner {
        Runner::Run => queue.run(handler).await,
        Runner::RunOwned => queue.run_owned(handler).await,
        Runner::Get => {
            let mut tasks = JoinSet::new();
            while let Some(item) = queue.get().await {
                tasks.spawn(handle_item(world.clone(), item));
                while let Some(task) = tasks.try_join_next() {
                    task.unwrap();
                }
            }
            tasks.join_all().await;
        }
    }
    world.books().queues[index].has_ended = true;
}

fn handle_item(world: Arc<World>, item: Item<usize>) -> impl Future<Output = ()> {
    let run = Run::new(world, *item.key(), Some(item));
    async move {
        let outcome = AssertUnwindSafe(run.watch(reconcile(&run).boxed())).catch_unwind().await;
        let item = run.item.lock().unwrap().take().unwrap();
        match outcome {
            Ok(Ok(action)) => item.finish(action),
            _ => drop(item),
        }
    }
}

async fn reconcile(run: &Run) -> Outcome {
    let Run { world, key, object, .. } = run;
    let (progress, mut stop) = (world.books().keys[*key], world.stop[object.queue].subscribe());
    if progress.is_done {
        return Ok(Action::done());
    }
    if let Some(ends) = progress.operation_ends {
        let left = ends.saturating_duration_since(Instant::now());
        return Ok(if left.is_zero() { world.finish(*key) } else { Action::requeue_after(left) });
    }
    match object.role {
        Role::HangsForEver => {
            run.call(stop.wait_for(|&stop| stop).map(drop)).await;
            return Ok(Action::done());
        }
        Role::PollsForEver => {
            while !*stop.borrow() {
                run.aside(sleep(TICK)).await;
                run.call(sleep(object.call * TICK)).await;
            }
            return Ok(Action::done());
        }
        _ => {}
    }

    if object.corrected_at.is_some() && !progress.is_corrected {
        world.books().keys[*key].runs_lost += 1;
        run.wait_until_superseded().await;
        return Ok(Action::done());
    }
    if let Err(action) = await_need(run).await {
        return Ok(action);
    }

    let fails_now = progress.failed == 0 || progress.times_parked > 0 || object.slot.is_none();
    if progress.failed < object.failures && fails_now {
        world.books().keys[*key].failed += 1;
        return fail(run).await;
    }
    if object.calls_first && !progress.is_in_line {
        run.call(sleep(TICK)).await;
    }
    if let Some(slot) = object.slot {
        return Ok(provision(run, slot).await);
    }
    if let Err(action) = work(run).await {
        return Ok(action);
    }
    if object.role.is_endless() {
        return Ok(Action::requeue().priority(object.priority));
    }
    world.books().keys[*key].is_done = true;
    world.done.notify(key);
    Ok(Action::done())
}

/// If the key that this one needs is not done, gives the action with which the run ends.
async fn await_need(run: &Run) -> Result<(), Action> {
    let Run { world, key, object, .. } = run;
    let is_done = |needed: usize| world.books().keys[needed].is_done;
    let Some(needed) = world.needed_by(*key).filter(|&needed| !is_done(needed)) else {
        return Ok(());
    };
    if object.need == Some(Need::InRun) {
        let wait = || world.done.wait_until(needed, move || is_done(needed));
        return wait_for_a_run(run, Resource::Dependency, wait).await;
    }
    if object.need == Some(Need::DependOnLate) {
        run.call(sleep(TICK)).await;
    }
    world.books().keys[*key].runs_lost += 1;
    run.depend_on(needed);
    Err(Action::done())
}

async fn fail(run: &Run) -> Outcome {
    run.call(sleep(TICK)).await;
    let times_out = run.world.settings_of(run.key).times_out();
    match run.object.failure {
        Failure::Hang if times_out => run.call(token()).await,
        Failure::HangBesideWait if times_out => {
            let wait = async { drop(run.aside(run.world.locks.lock(NEVER_FREE)).await) };
            tokio::join!(wait, run.call(token()));
        }
        Failure::Retry | Failure::Hang | Failure::HangBesideWait => return Ok(Action::retry()),
        Failure::Counted => return Ok(Action::requeue_after(TICK).count_failure()),
        // Unlike `panic!`, this prints nothing, and does not stop a fuzzer.
        Failure::Panic => std::panic::resume_unwind(Box::new("planned")),
        Failure::Error => {}
    }
    Err("planned")
}

async fn provision(run: &Run, slot: Slot) -> Action {
    let Run { world, key, .. } = run;
    let was_holder = world.slots.holds(key);
    if let Err(action) = ask_for_slot(run, slot.wait).await {
        return action;
    }
    {
        let mut books = world.books();
        books.keys[*key].is_in_line = false;
        let (is_halted, is_closed) = (books.broken > 0, books.is_limit_closed);
        books.ensure(was_holder || !is_halted, || format!("key {key} was admitted in a halt"));
        books
            .ensure(was_holder || !is_closed, || format!("key {key} was admitted at a limit of 0"));
    }
    if slot.starts_slowly {
        if let Err(action) = work(run).await {
            world.slots.release(key);
            return action;
        }
    }
    if !world.books().keys[*key].is_done {
        world.start_operation(*key);
    }
    Action::advance()
}

/// If the key is not admitted, gives the action with which its run ends.
async fn ask_for_slot(run: &Run, wait: SlotWait) -> Result<(), Action> {
    let Run { world, key, object, .. } = run;
    if wait == SlotWait::InRun {
        let slot = || world.slots.wait_for_slot_with(*key, object.demand());
        return wait_for_a_run(run, Resource::Slots, slot).await;
    }

    let admit = async { world.slots.admit_with(*key, object.demand()) };
    // A limit sees an item only inside its `step_aside`.
    let is_item = world.settings_of(*key).runner == Runner::Get;
    let Err(ticket) = (if is_item { run.aside(admit).await } else { admit.await }) else {
        return Ok(());
    };
    let progress = &mut world.books().keys[*key];
    (progress.times_parked, progress.is_in_line) = (progress.times_parked + 1, true);
    let (world, key) = (world.clone(), *key);
    Err(match wait {
        SlotWait::TicketInSelect => Action::wait_for(beside(ticket, token())),
        SlotWait::TicketUnderTimeout => Action::wait_for(async move {
            let turn = timeout(4 * SHORT_TIMER * TICK, ticket).await;
            world.books().keys[key].runs_lost += u32::from(turn.is_err());
            turn
        }),
        _ => Action::wait_for(ticket),
    })
}

/// No shutdown cancels an item, so its holder has to give up a wait that only another run can end.
async fn wait_for_a_run<F>(
    run: &Run,
    resource: Resource,
    wait: impl Fn() -> F + Sync,
) -> Result<F::Output, Action>
where
    F: Future<Output: Send> + Send,
{
    let is_item = run.world.settings_of(run.key).runner == Runner::Get;
    let wait_until_closed = || async {
        tokio::select! {
            biased;
            output = run.during(Pending::For(resource), wait()) => Some(output),
            () = run.world.queue_of(run.key).closed(), if is_item => None,
        }
    };
    run.wait(|| wait_until_closed().boxed()).await.ok_or(Action::retry())
}

/// The waits and the calls of a run. If that fails, gives the action with which the run ends.
async fn work(run: &Run) -> Result<(), Action> {
    let set = (run.object.fan_out == FanOut::Unordered).then(|| run.begin(Pending::Unknown));
    let is_served = fan_out(run.object.fan_out, || branch(run).boxed()).await;
    drop(set);
    if !is_served {
        let mut books = run.world.books();
        books.keys[run.key].runs_lost += 1;
        books.queues[run.object.queue].has_seen_overload = true;
        return Err(Action::overloaded());
    }
    if run.object.submits {
        let submit = || async {
            run.world.books().run(run.key).has_worked = true;
            let result = run.world.batcher.submit((), ());
            let result = run.during(Pending::For(Resource::Batch), result).await;
            run.world.books().ensure(result.is_ok(), || format!("a batch failed: {result:?}"));
        };
        run.wait_for_several(|| submit().boxed()).await;
    }
    Ok(())
}

/// Takes what the call needs, always in the same order, and says whether the backend served it.
async fn branch(run: &Run) -> bool {
    let Run { world, key, object, .. } = run;
    let mut _permit = None;
    if object.takes_permit {
        let (resource, cap) = world.permit_cap();
        let Ok(permit) = wait_for_a_run(run, resource, || world.permits.acquire()).await else {
            return false;
        };
        _permit = Some((world.enter(resource, cap), permit));
    }
    let mut _lock = None;
    if let Some(lock) = object.lock {
        let wait =
            || run.during(Pending::For(Resource::Lock(lock)), world.locks.lock(lock)).boxed();
        let guard = run.wait(wait).await;
        _lock = Some((world.enter(Resource::Lock(lock), 1), guard));
    }
    if object.shares_call {
        let call = || async {
            let _shared = world.enter(Resource::SharedCall, 1);
            // Any other future inside `step_aside` is a wait beside the call.
            let is_alone = !matches!(object.shape, Shape::TimeoutInside | Shape::SelectInside)
                && object.inner_fan_out != FanOut::Unordered;
            let _alone = is_alone.then(|| run.begin(Pending::SharedCall));
            run.call(sleep(TICK)).await;
        };
        let flight =
            || run.during(Pending::For(Resource::SharedCall), world.flights.run((), call()));
        run.wait_for_several(|| flight().boxed()).await;
    }
    if object.weight > 0 {
        run.wait_for_several(|| pass_throttle(run).boxed()).await;
    }
    let mut adaptive = None;
    if object.is_adaptive {
        let wait = || run.during(Pending::For(Resource::AdaptiveCalls), world.adaptive.acquire(()));
        let permit = run.wait(|| wait().boxed()).await;
        note_pass(run, Resource::AdaptiveCalls);
        adaptive = Some((world.enter(Resource::AdaptiveCalls, ADAPTIVE_CALLS), permit));
    }

    let is_served = !world.books().is_backend_away;
    world.books().refused_calls += u32::from(!is_served);
    if object.slot.is_none() {
        world.books().note_served(*key);
    }
    let call = run.call(sleep(object.call * TICK));
    if object.keeps_lost_wait {
        run.after_lost_select(call).await
    } else {
        call.await
    }
    match adaptive {
        Some((_, permit)) if is_served => permit.succeeded(),
        Some((_, permit)) => permit.overloaded(),
        None => {}
    }
    is_served
}

async fn pass_throttle(run: &Run) {
    let Run { world, key, object, .. } = run;
    let pass = world.throttle.acquire_many((), object.weight);
    run.during(Pending::For(Resource::Throttle), pass).await.unwrap();
    note_pass(run, Resource::Throttle);
    let mut books = world.books();
    books.run(*key).has_worked = true;
    books.throttle_passes.add(object.weight, BUDGET.1);
    let keeps_rate = books.throttle_passes.count(BUDGET.1) <= BUDGET.0;
    books.ensure(keeps_rate, || "the throttle's rate was passed".into());
    let is_paused = books.is_throttle_paused();
    books.ensure(!is_paused, || format!("key {key} passed the throttle after a 429"));
}

fn note_pass(run: &Run, budget: Resource) {
    let mut books = run.world.books();
    for (_, other) in books.runs.iter_mut().filter(|&(&key, _)| key != run.key) {
        if other.has(Pending::For(budget)) {
            other.overtaken_at.insert(budget);
        }
    }
    // A run that `close` lets finish does so in a pause too.
    let queue = &books.queues[run.object.queue];
    let is_paused = queue.is_paused && matches!(queue.shutdown, None | Some(Shutdown::Drain));
    books.ensure(!is_paused, || format!("key {} passed {budget:?} in a pause", run.key));
}
