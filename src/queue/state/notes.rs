//! What is kept about a key's last run, who awaits its next, whether it holds a slot, and
//! what it depends on.

use std::num::NonZeroU32;
use std::sync::Weak;
use std::time::Duration;

use super::State;
use super::departed::is_alive;
use super::messages::{Arrival, Phase, Timing};
use super::now::Now;
use super::records::Note;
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
        let answer = self.edit_note(id, |note| note.reply.get_or_insert_default().answer());
        self.review_reply(id);
        answer
    }
}

impl<K> State<K> {
    /// For a key that stays in the queue.
    #[inline(always)]
    pub(super) fn note_last_run(&mut self, id: Id, outcome: Outcome, reason: Option<String>) {
        self.keys[id].set_last_outcome(Some(outcome));
        if reason.is_some() || self.has_note(id) {
            self.edit_note(id, |note| note.reason = reason);
        }
    }

    pub(super) fn last_run(&self, id: Id, now: Tick) -> Option<LastRun> {
        let outcome = self.keys[id].last_outcome()?;
        let reason = self.keys.extra(id).note.and_then(|it| self.notes[it.get()].reason.clone());
        let ago = self.keys.stamps_of(id).map(|stamps| now.since(stamps.last_run_ended));
        Some(LastRun { outcome, reason, ago })
    }

    #[inline]
    fn note_of(&self, id: Id) -> Option<&Note> {
        let note = (!self.notes.is_empty()).then(|| self.keys.extra(id).note)??;
        Some(&self.notes[note.get()])
    }

    pub(super) fn is_awaited(&self, id: Id) -> bool {
        self.note_of(id).is_some_and(|note| note.reply.is_some())
    }

    /// `Some` while the key holds a slot of a limit.
    #[inline]
    pub(super) fn hold_of(&self, id: Id) -> Option<Weak<()>> {
        self.note_of(id)?.hold.clone().filter(is_alive)
    }

    pub(super) fn set_hold(&mut self, id: Id, hold: Option<Weak<()>>) {
        if hold.is_some() || self.note_of(id).is_some_and(|note| note.hold.is_some()) {
            self.edit_note(id, |note| note.hold = hold);
        }
    }

    #[inline]
    pub(super) fn dependent_of(&self, id: Id) -> Option<DependentId> {
        self.note_of(id)?.dependent
    }

    /// Returns the one that it had.
    pub(super) fn set_dependent(
        &mut self,
        id: Id,
        new: Option<DependentId>,
    ) -> Option<DependentId> {
        let old = self.dependent_of(id);
        if old != new {
            self.edit_note(id, |note| note.dependent = new);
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
        let awaited = self.notes.iter().filter(|(_, note)| note.reply.is_some());
        for key in Vec::from_iter(awaited.map(|(_, note)| note.key)) {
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
                None => !Location::IN_LINE.contains(&self.keys[id].location()),
            },
            Phase::Closed => true,
        }
    }

    /// For a key that is being forgotten. If that one is still awaited, it was removed.
    pub(super) fn discard_note(&mut self, note: NonZeroU32) {
        let Some(Note { reply, dependent, .. }) = self.notes.remove(note.get()) else { return };
        dependent.into_iter().for_each(|dependent| self.discard_dependent(dependent));
        self.discards.extend(reply.map(|reply| reply.send(Err(NotRun::Removed))));
    }

    #[inline]
    fn take_reply(&mut self, id: Id) -> Option<Reply> {
        if self.has_note(id) { self.edit_note(id, |note| note.reply.take()) } else { None }
    }

    #[inline]
    fn has_note(&self, id: Id) -> bool {
        self.note_of(id).is_some()
    }

    #[inline(never)]
    fn edit_note<T>(&mut self, id: Id, edit: impl FnOnce(&mut Note) -> T) -> T {
        let before = self.keys.extra(id).note;
        let note_id = before.map(NonZeroU32::get).unwrap_or_else(|| {
            let key = self.keys.handle(id);
            self.notes.add(1, Note { key, reason: None, reply: None, hold: None, dependent: None })
        });
        let note = &mut self.notes[note_id];
        let result = edit(note);
        let is_kept = !note.is_empty();
        if !is_kept {
            self.notes.remove(note_id);
        }
        if before.is_none() || !is_kept {
            let note = NonZeroU32::new(note_id).filter(|_| is_kept);
            self.keys.edit_extra(id, |extra| extra.note = note);
        }
        result
    }

    pub(super) fn check_notes(&self) {
        for (note_id, note) in self.notes.iter() {
            let id = self.keys.resolve(note.key);
            assert_eq!(self.keys.extra(id).note, NonZeroU32::new(note_id), "a note lost its key");
            assert!(!note.is_empty(), "an empty note is kept");
            let will_run =
                self.keys[id].location() != Location::Nowhere && !self.is_left_behind(id);
            assert!(note.reply.is_none() || will_run, "a run is awaited that will not come");
        }
        let noted = self.keys.iter().filter(|&(id, _)| self.keys.extra(id).note.is_some());
        assert_eq!(noted.count(), self.notes.len());
        let awaited = self.keys.runs().filter(|run| run.is_awaited);
        assert_eq!(awaited.count(), self.replies_of_runs.len());
    }
}
