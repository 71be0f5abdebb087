//! The shards: how one member gets its entry into the roster, and keeps it there.
//!
//! The roster takes one write per round trip, which is too few for the heartbeats of many members.
//! So a member of a large roster, or one that keeps losing races, posts its entry in its side
//! Lease, and every write to the roster carries all the posts. One member, the relay, writes for
//! the rest.
//!
//! It does not matter to safety who wrote an entry. A member holds its shards once it sees one of
//! its beats in the roster, counting from when it sent that beat: nobody can have seen it earlier.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use tokio::time::Instant;

use super::Post;
use super::roster::{Applied, Entry, Proposal, Roster, Watermarks};
use crate::replicas::timing::Timing;

/// Up to this many members write the roster themselves.
const SMALL_ROSTER: usize = 4;

/// The races in a row that a member of a small roster loses before it posts.
const LOSSES_BEFORE_POSTING: u32 = 2;

pub enum Step {
    Post(Proposal),
    Write(Roster),
    /// Until then, or until the roster changes. The relay also waits for posts.
    Wait {
        until: Instant,
        is_relay: bool,
    },
}

/// A proposal that has not been seen in the roster yet. Until it has, only its beat changes, so it
/// means the same whichever of its beats is applied.
struct Pending {
    proposal: Proposal,
    /// Each beat that it went out with, and when.
    sent: VecDeque<(u64, Instant)>,
    /// When it was first posted.
    posted: Option<Instant>,
    /// When to post it, or post it again.
    post_at: Instant,
    losses: u32,
}

pub struct MemberState {
    id: String,
    timing: Timing,
    beat: u64,
    pending: Option<Pending>,
    /// When the last beat that we have seen in the roster was sent.
    renewed: Option<Instant>,
    /// Our side Lease may still ask to join, which would bring us back after we have left.
    join_is_posted: bool,
    /// Each other member's beat, and when it expires if that stays the same.
    silences: BTreeMap<String, (u64, Instant)>,
}

impl MemberState {
    pub fn new(id: String, timing: Timing) -> Self {
        let (beat, pending, renewed, join_is_posted, silences) = Default::default();
        Self { id, timing, beat, pending, renewed, join_is_posted, silences }
    }

    /// Records the roster. If it shows our pending proposal, returns how long our shards are held.
    pub fn observe(&mut self, roster: &Roster, now: Instant) -> Option<Instant> {
        // If we could not renew either, the API server was probably away. Start the others' time
        // afresh, or the first member to get through would take everything.
        if self.has_lapsed(now) {
            self.silences.clear();
        }
        self.silences
            .retain(|id, (beat, _)| roster.members.get(id).is_some_and(|it| it.beat == *beat));
        for (id, entry) in &roster.members {
            if *id != self.id && !self.silences.contains_key(id) {
                let expiry = now + Duration::from_secs(entry.lease_duration_seconds.into());
                self.silences.insert(id.clone(), (entry.beat, expiry));
            }
        }

        let stored = roster.members.get(&self.id)?;
        let &(_, sent) =
            self.pending.as_ref()?.sent.iter().find(|(beat, _)| *beat == stored.beat)?;
        (self.pending, self.renewed) = (None, Some(sent));
        Some(self.timing.held_until(sent))
    }

    /// Whether we have held shards, and could not renew them in time.
    pub fn has_lapsed(&self, now: Instant) -> bool {
        self.renewed.is_some_and(|sent| self.timing.held_until(sent) <= now)
    }

    /// Whether the last proposal is in the roster, so that another can be made.
    pub fn is_settled(&self) -> bool {
        self.pending.is_none()
    }

    pub fn is_join_posted(&self) -> bool {
        self.join_is_posted
    }

    pub fn is_renewal_due(&self, now: Instant) -> bool {
        self.renewed.is_none_or(|sent| sent + self.timing.renew_every() <= now)
    }

    /// Asks for `shards`, and gives up all others, whose fences have ended.
    pub fn propose(
        &mut self,
        shards: BTreeSet<u8>,
        leaving: bool,
        watermarks: Watermarks,
        now: Instant,
    ) {
        let lease_duration_seconds = self.timing.lease_seconds();
        let entry = Entry { beat: self.beat, lease_duration_seconds, leaving, shards };
        let proposal = Proposal { entry, joins: false, watermarks };
        self.pending = Some(Pending {
            proposal,
            sent: VecDeque::new(),
            posted: None,
            post_at: now,
            losses: 0,
        });
    }

    pub fn next(
        &mut self,
        roster: &Roster,
        posts: &[&Post<Proposal>],
        can_post: bool,
        now: Instant,
    ) -> Step {
        let wants_to_post = |pending: &&Pending| {
            let is_needed = roster.members.len() > SMALL_ROSTER || self.join_is_posted;
            can_post && (is_needed || pending.losses >= LOSSES_BEFORE_POSTING)
        };
        let post_at = self.pending.as_ref().filter(wants_to_post).map(|pending| pending.post_at);
        if post_at.is_some_and(|at| at <= now)
            && let Some(proposal) = self.send(roster, now)
        {
            self.join_is_posted |= proposal.joins;
            return Step::Post(proposal);
        }

        // The first of the members that post, if there are enough of those to need one.
        let stays = |id: &&str| roster.members.get(*id).is_some_and(|entry| !entry.leaving);
        let relay = posts.iter().map(|post| &*post.by).filter(stays).min();
        let relay = relay.filter(|_| roster.members.len() > SMALL_ROSTER);
        let is_relay = relay == Some(&self.id);
        let write_at = self.write_at(roster, posts, relay, now);
        if write_at.is_some_and(|at| at <= now) {
            return Step::Write(self.compose(roster, posts, now));
        }
        let renew_at = self.renewed.filter(|_| self.is_settled());
        let renew_at = renew_at.map(|sent| sent + self.timing.renew_every());
        let until = [post_at, write_at, renew_at].into_iter().flatten().min();
        Step::Wait { until: until.unwrap_or(now + self.timing.renew_every()), is_relay }
    }

    /// When this member has to write the roster: for itself, for the others, or to evict one.
    fn write_at(
        &self,
        roster: &Roster,
        posts: &[&Post<Proposal>],
        relay: Option<&str>,
        now: Instant,
    ) -> Option<Instant> {
        let gather = self.timing.lease / 15;
        let for_itself = self.pending.as_ref().map(|pending| match (pending.posted, relay) {
            // By then the relay has failed.
            (Some(posted), Some(_)) => posted + self.timing.renew_every(),
            _ => now,
        });
        let for_others = (relay == Some(&self.id)).then(|| {
            let mut next = roster.clone();
            let due = posts.iter().filter_map(|post| match next.apply(&post.by, &post.body) {
                Applied::Nothing => None,
                Applied::Heartbeat => Some(post.seen + gather),
                Applied::Move => Some(now),
            });
            due.min()
        });
        let relay_head_start =
            if relay.is_some_and(|it| it != self.id) { gather } else { Duration::ZERO };
        let to_evict = self.silences.values().map(|(_, expiry)| *expiry + relay_head_start).min();
        [for_itself, for_others.flatten(), to_evict].into_iter().flatten().min()
    }

    /// The roster with every post in it, our own proposal too, and without the silent members.
    fn compose(&mut self, roster: &Roster, posts: &[&Post<Proposal>], now: Instant) -> Roster {
        let mut next = roster.clone();
        for post in posts.iter().filter(|post| post.by != self.id || self.is_settled()) {
            next.apply(&post.by, &post.body);
        }
        for (id, (beat, expiry)) in &self.silences {
            if *expiry <= now && next.members.get(id).is_some_and(|entry| entry.beat == *beat) {
                next.evict(id);
            }
        }
        if let Some(proposal) = self.send(roster, now) {
            next.apply(&self.id, &proposal);
        }
        next
    }

    /// The pending proposal under a new beat, which counts as sent now.
    fn send(&mut self, roster: &Roster, now: Instant) -> Option<Proposal> {
        let Pending { proposal, sent, .. } = self.pending.as_mut()?;
        self.beat += 1;
        sent.retain(|(_, at)| now < self.timing.held_until(*at));
        sent.push_back((self.beat, now));
        (proposal.entry.beat, proposal.joins) = (self.beat, !roster.members.contains_key(&self.id));
        Some(proposal.clone())
    }

    /// The outcome of a [`Step::Post`] that began at `sent`.
    pub fn posted(&mut self, succeeded: bool, sent: Instant, now: Instant) {
        let Some(pending) = &mut self.pending else { return };
        if succeeded {
            self.join_is_posted = pending.proposal.joins;
            pending.posted.get_or_insert(sent);
            pending.post_at = sent + self.timing.renew_every();
        } else {
            // A write of our own comes in between.
            (pending.posted, pending.post_at) = (None, now + self.timing.lease / 30);
        }
    }

    /// A [`Step::Write`] met a newer roster.
    pub fn lost_race(&mut self) {
        if let Some(pending) = &mut self.pending {
            pending.losses = pending.losses.saturating_add(1);
        }
    }
}
