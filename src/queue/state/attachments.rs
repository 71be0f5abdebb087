//! What is kept about a key's last run, who awaits its next, whether it holds a slot, and
//! what it depends on.

use std::num::NonZeroU32;
use std::sync::Weak;
use std::time::Duration;

use super::State;
use super::messages::{Arrival, Phase, Timing};
use super::now::Now;
use super::records::Attachments;
use super::tombstones::is_alive;
use crate::context::RunLink;
use crate::queue::explanation::LastRun;
use crate::queue::options::AddOptions;
use crate::queue::outcome::Outcome;
use crate::queue::reply::{Answer, NotRun, Reply};
use crate::queue::store::{DependentId, Id, Location, RunId};
use crate::time::Tick;

impl<K: Eq> State<K> {
    pub(crate) fn request_reply(
        &mut self,
        arrival: &mut Arrival<'_, K>,
        options: AddOptions,
        now: &mut Now<'_>,
    ) -> Answer {
        let known = self.find_arrival(arrival);
        let id = self.merge(known, arrival, Timing::Awaited(options), now);
        let answer = self
            .edit_attachments(id, |attachments| attachments.reply.get_or_insert_default().answer());
        self.review_reply(id);
        answer
    }
}

impl<K> State<K> {
    /// For a key that stays in the queue.
    #[inline(always)]
    pub(super) fn record_last_run(&mut self, id: Id, outcome: Outcome, reason: Option<String>) {
        self.keys[id].set_last_outcome(Some(outcome));
        if reason.is_some() || self.attachments_of(id).is_some_and(|it| it.reason.is_some()) {
            self.edit_attachments(id, |attachments| attachments.reason = reason);
        }
    }

    pub(super) fn last_run(&self, id: Id, now: Tick) -> Option<LastRun> {
        let outcome = self.keys[id].last_outcome()?;
        let reason = self
            .keys
            .extra(id)
            .attachments
            .and_then(|it| self.attachments[it.get()].reason.clone());
        let ago = self.keys.stamps_of(id).map(|stamps| now.since(stamps.last_run_ended));
        Some(LastRun { outcome, reason, ago })
    }

    #[inline]
    fn attachments_of(&self, id: Id) -> Option<&Attachments> {
        let attachments =
            (!self.attachments.is_empty()).then(|| self.keys.extra(id).attachments)??;
        Some(&self.attachments[attachments.get()])
    }

    pub(super) fn is_awaited(&self, id: Id) -> bool {
        self.attachments_of(id).is_some_and(|attachments| attachments.reply.is_some())
    }

    /// `Some` while the key holds a slot of a limit.
    #[inline]
    pub(super) fn hold_of(&self, id: Id) -> Option<Weak<()>> {
        self.attachments_of(id)?.hold.clone().filter(is_alive)
    }

    pub(super) fn set_hold(&mut self, id: Id, hold: Option<Weak<()>>) {
        let before = self.attachments_of(id).and_then(|attachments| attachments.hold.as_ref());
        if hold.as_ref().map(Weak::as_ptr) != before.map(Weak::as_ptr) {
            self.edit_attachments(id, |attachments| attachments.hold = hold);
        }
    }

    #[inline]
    pub(super) fn dependent_of(&self, id: Id) -> Option<DependentId> {
        self.attachments_of(id)?.dependent
    }

    /// Returns the one that it had.
    pub(super) fn set_dependent(
        &mut self,
        id: Id,
        new: Option<DependentId>,
    ) -> Option<DependentId> {
        let old = self.dependent_of(id);
        if old != new {
            self.edit_attachments(id, |attachments| attachments.dependent = new);
        }
        old
    }

    /// For the end of a run, which may have taken or released a slot. Says whether the key holds one.
    pub(super) fn update_hold(&mut self, id: Id, link: Option<&RunLink>) -> bool {
        let hold = link.map(RunLink::held).filter(is_alive).or_else(|| self.hold_of(id));
        let is_holder = hold.is_some();
        self.set_hold(id, hold);
        is_holder
    }

    /// Those who await the key's next run now await this one.
    #[inline]
    pub(super) fn pass_reply_to(&mut self, run: RunId, id: Id) {
        if let Some(reply) = self.take_reply(id) {
            self.keys.run_mut(run).is_awaited = true;
            self.replies_of_runs.get_or_insert(run.get(), || reply);
        }
    }

    pub(crate) fn holds_up_reply(&self, run: RunId, reply: usize) -> bool {
        let next = self.attachments_of(self.keys.run(run).0).and_then(|it| it.reply.as_ref());
        next.into_iter().chain(self.replies_of_runs.get(run.get())).any(|it| it.address() == reply)
    }

    pub(super) fn reply_for(&mut self, run: RunId, outcome: Outcome, reason: Option<String>) {
        let last_run = LastRun { outcome, reason, ago: Some(Duration::ZERO) };
        self.discards
            .extend(self.replies_of_runs.remove(run.get()).map(|it| it.send(Ok(last_run))));
    }

    /// Answers those who await a key that a shutdown has left behind. To be called whenever a key's
    /// request may have changed.
    #[inline(always)]
    pub(super) fn review_reply(&mut self, id: Id) {
        if !self.is_open() {
            self.refuse_if_left_behind(id);
        }
    }

    #[cold]
    fn refuse_if_left_behind(&mut self, id: Id) {
        if self.is_left_behind(id) {
            let reply = self.take_reply(id);
            self.discards.extend(reply.map(|reply| reply.send(Err(NotRun::ShutDown))));
        }
    }

    pub(super) fn review_all_replies(&mut self) {
        let awaited =
            self.attachments.iter().filter(|(_, attachments)| attachments.reply.is_some());
        for key in Vec::from_iter(awaited.map(|(_, attachments)| attachments.key)) {
            self.review_reply(self.keys.resolve(key));
        }
    }

    /// Whether the key will not be handed out again. Once true, it stays true.
    #[inline]
    pub(super) fn is_left_behind(&self, id: Id) -> bool {
        match self.phase {
            Phase::Open => false,
            Phase::Draining => match self.keys[id].run() {
                Some(run) => !self.keys.run(run).1.owed_to_drain,
                None => !Location::QUEUED.contains(&self.keys[id].location()),
            },
            Phase::Closed => true,
        }
    }

    /// For a key that is being forgotten. If that one is still awaited, it was removed.
    pub(super) fn discard_attachments(&mut self, attachments: NonZeroU32) {
        let Some(Attachments { reply, dependent, .. }) = self.attachments.remove(attachments.get())
        else {
            return;
        };
        dependent.into_iter().for_each(|dependent| self.discard_dependent(dependent));
        self.discards.extend(reply.map(|reply| reply.send(Err(NotRun::Removed))));
    }

    #[inline]
    fn take_reply(&mut self, id: Id) -> Option<Reply> {
        if self.is_awaited(id) {
            self.edit_attachments(id, |attachments| attachments.reply.take())
        } else {
            None
        }
    }

    #[inline(never)]
    fn edit_attachments<T>(&mut self, id: Id, edit: impl FnOnce(&mut Attachments) -> T) -> T {
        let before = self.keys.extra(id).attachments;
        let attachments_id = before.map(NonZeroU32::get).unwrap_or_else(|| {
            let key = self.keys.handle(id);
            self.attachments
                .add(1, Attachments { key, reason: None, reply: None, hold: None, dependent: None })
        });
        let attachments = &mut self.attachments[attachments_id];
        let result = edit(attachments);
        let is_kept = !attachments.is_empty();
        if !is_kept {
            self.attachments.remove(attachments_id);
        }
        if before.is_none() || !is_kept {
            let attachments = NonZeroU32::new(attachments_id).filter(|_| is_kept);
            self.keys.edit_extra(id, |extra| extra.attachments = attachments);
        }
        result
    }

    pub(super) fn check_attachments(&self) {
        for (attachments_id, attachments) in self.attachments.iter() {
            let id = self.keys.resolve(attachments.key);
            assert_eq!(
                self.keys.extra(id).attachments,
                NonZeroU32::new(attachments_id),
                "attachments lost their key"
            );
            assert!(!attachments.is_empty(), "empty attachments are kept");
            let will_run =
                self.keys[id].location() != Location::Nowhere && !self.is_left_behind(id);
            assert!(attachments.reply.is_none() || will_run, "a run is awaited that will not come");
        }
        let noted = self.keys.iter().filter(|&(id, _)| self.keys.extra(id).attachments.is_some());
        assert_eq!(noted.count(), self.attachments.len());
        let awaited = self.keys.runs().filter(|run| run.is_awaited);
        assert_eq!(awaited.count(), self.replies_of_runs.len());
    }
}
