//! Waiting until a claim holds its permits: on one key or several, in a task or on a thread.

use std::hash::{BuildHasher, Hash};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker, ready};
#[cfg(not(test))]
use std::thread;
use std::{mem, vec};

#[cfg(test)]
use loom::thread;

use super::claim::{Handle, LaneClaim, LaneClaims};
use super::table::{LaneTable, NoValue};
use crate::collections::addressed_map::Address;
use crate::collections::key_arg::{ByValue, KeyArg};
use crate::collections::wait_list::WaiterId;
use crate::context;
use crate::coop::Yield;
use crate::explain::blocker::Blocker;
use crate::sync::SpinWait;

/// Resolves to a claim that holds its permits.
pub(super) struct Acquire<H: Handle<V>, P, V = NoValue> {
    /// The lock, the key and the number of permits, until the first poll.
    request: Option<(H, P, usize)>,
    claim: Option<LaneClaim<H, V>>,
    /// Spent once the key is held. A task that yielded before it joined could be overtaken.
    budget: Yield,
}

// Nothing in it is ever pinned.
impl<H: Handle<V>, P, V> Unpin for Acquire<H, P, V> {}

impl<H: Handle<V>, P, V> Acquire<H, P, V> {
    #[inline(always)]
    pub(super) fn new(lock: H, key: P, permits: usize) -> Self {
        Self { request: Some((lock, key, permits)), claim: None, budget: Yield::default() }
    }
}

impl<H: Handle<V, Hasher: BuildHasher>, P: KeyArg<H::Key>, V> Future for Acquire<H, P, V> {
    type Output = LaneClaim<H, V>;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        // A claim that need not wait is never stored, which lets it stay in registers.
        if let Some((lock, key, permits)) = self.request.take() {
            let mut claim = LaneClaim::join(lock, key, permits, cx.waker());
            let is_waiting = claim.has_id();
            if !is_waiting && self.budget.spend(cx).is_ready() {
                claim.register_holder();
                return Poll::Ready(claim);
            }
            self.claim = Some(claim);
            // In a queue's run, the wait has to store the waker that `poll_wait` makes, so it is polled again.
            if !(is_waiting && context::is_set()) {
                return Poll::Pending;
            }
        }
        ready!(poll_in_task(self.claim.as_mut().expect("polled after completion"), cx));
        ready!(self.budget.spend(cx));
        Poll::Ready(self.claim.take().expect("the claim was just polled"))
    }
}

#[inline(always)]
fn poll_in_task<H: Handle<V>, V>(claim: &mut LaneClaim<H, V>, cx: &mut Context<'_>) -> Poll<()> {
    if !claim.has_id() {
        claim.register_holder();
        return Poll::Ready(());
    }
    context::poll_wait(
        cx,
        || Blocker::Primitive("a lock"),
        |cx| claim.poll_granted(cx.waker(), true),
    )
}

/// Parks the thread in place of a task. Tokio's cooperative budget does not apply to it.
#[inline(always)]
pub(super) fn acquire_blocking<H: Handle<V, Hasher: BuildHasher>, V>(
    lock: H,
    key: impl KeyArg<H::Key>,
    permits: usize,
) -> LaneClaim<H, V> {
    // Only a thread that has to park pays for a waker.
    let mut claim = LaneClaim::join(lock, key, permits, Waker::noop());
    claim.wait_with(block_until_held);
    claim
}

#[cold]
fn block_until_held<K, S, V>(table: &LaneTable<K, S, V>, lane: Address, id: WaiterId) -> Option<V> {
    // A key that is handed to a parked thread stays held until that thread wakes. If the next caller parked
    // at once, so would the one after it, in a convoy that never ends. Spinning for as long as one wake-up
    // takes breaks the convoy. On busy cores that fails, and the scheduler runs a parked thread sooner.
    let (mut spin, may_pause) = (SpinWait::default(), !SpinWait::are_cores_busy());
    while may_pause && spin.pause() {
        if let Poll::Ready(value) = table.poll_granted(lane, id, Waker::noop(), None) {
            return value;
        }
    }
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    loop {
        match table.poll_granted(lane, id, &waker, None) {
            Poll::Ready(value) => return value,
            Poll::Pending => thread::park(),
        }
    }
}

struct Unpark(thread::Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Takes some permits of each key, in ascending order. A global order prevents deadlock.
pub(super) struct AcquireSorted<H: Handle, K> {
    lock: H,
    requests: vec::IntoIter<(K, usize)>,
    /// Only the last may still be waiting.
    claims: Vec<LaneClaim<H>>,
    budget: Yield,
}

// Nothing in it is ever pinned.
impl<H: Handle, K> Unpin for AcquireSorted<H, K> {}

impl<H: Handle<Key = K, Hasher: BuildHasher> + Clone, K: Hash + Ord> AcquireSorted<H, K> {
    pub(super) fn one_of_each(lock: H, keys: impl IntoIterator<Item = K>) -> Self {
        Self::new(lock, keys.into_iter().map(|key| (key, 1)))
    }

    /// Of several requests for one key, the largest counts.
    pub(super) fn new(lock: H, requests: impl Iterator<Item = (K, usize)>) -> Self {
        let mut requests = Vec::from_iter(requests);
        requests.sort_unstable_by(|a, b| a.0.cmp(&b.0).then(b.1.cmp(&a.1)));
        requests.dedup_by(|a, b| a.0 == b.0);
        Self {
            lock,
            claims: Vec::with_capacity(requests.len()),
            requests: requests.into_iter(),
            budget: Yield::default(),
        }
    }

    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<LaneClaims<H>> {
        loop {
            if let Some(last) = self.claims.last_mut() {
                ready!(poll_in_task(last, cx));
            }
            let Some((key, permits)) = self.requests.next() else { break };
            self.claims.push(LaneClaim::join(self.lock.clone(), ByValue(key), permits, cx.waker()));
        }
        ready!(self.budget.spend(cx));
        Poll::Ready(LaneClaims(mem::take(&mut self.claims)))
    }
}
