//! Which key is next. The rest of the state machine only says which keys are enqueued and dequeued.
//!
//! Keys with neither group nor tenant are in the store's plain wait queues. Any other key is in the wait queue
//! for its priority, tenant and group. A wait queue is *open* in its tenant until it comes to the front
//! while its group is full. Then it is *blocked* in that group, which opens its blocked wait queues one at
//! a time once it has room. So a group that fills or empties touches none of its other wait queues.

mod front_map;
mod group;
mod rotation;

use std::collections::{BTreeMap, BTreeSet};

use self::group::{Group, GroupQueue};
use self::rotation::{Front, Need, Rotation, TenantRank};
use super::discards::Discards;
use super::labels::{Labelled, Labels};
use crate::Priority;
use crate::pace::priority::PassedOver;
use crate::queue::store::{
    GroupId, Id, LabelIds, Location, NO_LABEL, NO_SEQ, RunId, Seq, Store, TenantId, WaitQueueId,
};
use crate::time::Tick;

/// A run's first return is owed to it, since it began before any key that is still queued. Later ones could
/// go on for ever, so after this many in a row a new key goes first.
const REPEATED_RETURNS: u8 = 9;
/// A tenant is charged for its blocked runs, which may be waiting for one of its woken ones. So that this is
/// no deadlock, one contest in this many goes to such a tenant, whatever its share.
const CONTESTS_FOR_A_RESCUE: u8 = 10;

/// The key to hand out next.
#[derive(Clone, Copy)]
pub(super) struct Choice {
    pub(super) id: Id,
    waiting: [bool; 3],
    /// The tenant that the key's group has visited for this hand-out.
    visited: Option<TenantId>,
    /// It is not the first key of the tenant at the front.
    is_out_of_turn: bool,
}

/// Who gets the next worker while runs are woken.
#[derive(Clone, Copy)]
pub(super) struct Contest {
    /// `None` if a new key does.
    pub(super) woken: Option<RunId>,
    level: Priority,
    tenant: TenantId,
    waiting: [bool; 3],
    has_new_key: bool,
    is_rescue: bool,
    /// It is for the one run above the concurrency.
    is_overflow: bool,
}

#[derive(Default)]
pub(super) struct Order {
    pub(super) groups: Labelled<Group>,
    pub(super) rotation: Rotation,
    /// For each priority, the groups that have had room since their wait queues were blocked, by the rank
    /// of their first such wait queue. That is the earliest rank that its tenant could come to have, so no wait queue
    /// is due before its entry here is.
    reopening: [BTreeSet<(TenantRank, GroupId)>; 3],
    passed_over: PassedOver,
    /// As `passed_over`, among new keys and woken runs together. The overflow run has a count of its own, since
    /// a run that only ever got that turn could find its budget taken by the blocked runs each time. The bound
    /// holds for each count by itself.
    passed_over_in_contests: [PassedOver; 2],
    /// For each priority, the repeated returns that have gone ahead of a new key since the last one.
    repeated_returns: [u8; 3],
    /// For each priority, the tenant that was rescued last, and the contests since.
    rescues: [(TenantId, u8); 3],
    group_limit: usize,
}

impl Order {
    pub(super) fn new(group_limit: usize) -> Self {
        Self { group_limit, ..Self::default() }
    }

    #[inline]
    pub(super) fn advance_to(&mut self, now: Tick) {
        self.rotation.advance_to(now);
        if self.rotation.is_aging_due() {
            for (level, has_overdue) in Priority::ALL.into_iter().zip(self.rotation.age()) {
                // The rank at which an overdue tenant's wait queue was to reopen may never come.
                while has_overdue && self.reopen_first(level) {}
            }
        }
    }

    /// Makes a key a member of its group and its tenant, and takes the names that are new.
    #[inline]
    pub(super) fn register(&mut self, labels: &mut Labels) -> LabelIds {
        let (groups, tenants) = (&mut self.groups, &mut self.rotation.tenants);
        // Both before anything changes, since comparing names is user code.
        let found = (groups.find(labels.group.as_ref()), tenants.find(labels.tenant.as_ref()));
        let group = found.0.unwrap_or_else(|| groups.create(&mut labels.group));
        let tenant = found.1.unwrap_or_else(|| tenants.create(&mut labels.tenant));
        groups.join(group);
        tenants.join(tenant).weight = labels.weight;
        LabelIds { group, tenant }
    }

    pub(super) fn is_full(&self, group: GroupId) -> bool {
        self.groups[group].running >= self.group_limit
    }

    #[inline]
    pub(super) fn has_runnable<K, R: Copy>(&mut self, keys: &Store<K, R>) -> bool {
        keys.plain_queues_in_use().contains(&true)
            || Priority::ALL.into_iter().any(|level| self.first_open(level).is_some())
    }

    #[inline]
    pub(super) fn next<K, R: Copy>(&mut self, keys: &Store<K, R>) -> Option<Choice> {
        let (mut waiting, mut fronts) = (keys.plain_queues_in_use(), [None; 3]);
        for level in Priority::ALL {
            fronts[level as usize] = self.first_open(level);
            waiting[level as usize] |= fronts[level as usize].is_some();
        }
        let level = self.passed_over.choose(waiting)?;
        let plain = keys.first_in(WaitQueueId::plain(level));
        let is_older = |front: &Front| plain.is_none_or(|id| front.oldest < keys[id].seq);
        let Some(front) = fronts[level as usize].filter(is_older) else {
            return Some(Choice { id: plain?, waiting, visited: None, is_out_of_turn: false });
        };

        // If the queue and the group each owe this hand-out to a level, the group gives way once.
        let group = &self.groups[front.group];
        let starved = group.passed_over.overdue(group.waiting()).filter(|&starved| {
            starved != level
                && (self.passed_over.overdue(waiting).is_none()
                    || group.passed_over.is_late(starved))
        });
        let visit = starved.or(group.owes_visit(level).then_some(level));
        let visit = visit.and_then(|level| group.next_to_visit(level));
        let served = visit.filter(|&(tenant, queue)| {
            starved.is_some()
                || self.rotation.is_overdue(level, tenant, Need::NewKey)
                || queue.oldest.max(queue.served_after) < self.rotation.newest_served(level, tenant)
        });
        let queue = served.map_or(front.queue, |(_, queue)| queue.queue);
        let (visited, is_out_of_turn) = (visit.map(|(tenant, _)| tenant), queue != front.queue);
        Some(Choice { id: keys.first_in(queue)?, waiting, visited, is_out_of_turn })
    }

    /// `None` unless a run is woken. Woken runs and new keys share one order, by priority and then by
    /// tenant. Within a tenant the runs come first.
    #[inline]
    pub(super) fn contest<K, R: Copy>(
        &mut self,
        keys: &Store<K, R>,
        could_start: bool,
        is_overflow: bool,
    ) -> Option<Contest> {
        if self.rotation.has_woken() {
            self.hold_contest(keys, could_start, is_overflow)
        } else {
            None
        }
    }

    fn hold_contest<K, R: Copy>(
        &mut self,
        keys: &Store<K, R>,
        could_start: bool,
        is_overflow: bool,
    ) -> Option<Contest> {
        let plain = keys.plain_queues_in_use();
        // For each level, the first new key's usage and the first woken run.
        let firsts = Priority::ALL.map(|level| {
            let open = could_start.then(|| self.first_open(level)).flatten();
            let plain = (could_start && plain[level as usize]).then_some(0);
            (open.map(|front| front.rank.usage).or(plain), self.rotation.first_woken(level))
        });
        let waiting = firsts.map(|(new, woken)| new.is_some() || woken.is_some());
        let level = self.passed_over_in_contests[usize::from(is_overflow)].choose(waiting)?;
        let (new, woken) = firsts[level as usize];
        // Other tenants' new keys reset the level's count, so a tenant's own keys need one too.
        let of_tenant = woken.map_or(0, |(_, it, _)| self.rotation.repeated_returns(level, it));
        let is_overdue = self.repeated_returns[level as usize].max(of_tenant) >= REPEATED_RETURNS;
        let woken =
            woken.filter(|(rank, ..)| new.is_none_or(|new| rank.usage <= new && !is_overdue));
        let (last, contests) = self.rescues[level as usize];
        let rescued = (contests >= CONTESTS_FOR_A_RESCUE - 1)
            .then(|| self.rotation.next_beside_blocked(level, last))
            .flatten();
        let (tenant, woken) = rescued.or(woken.map(|(_, tenant, run)| (tenant, run))).unzip();
        let (tenant, is_rescue) = (tenant.unwrap_or(NO_LABEL), rescued.is_some());
        Some(Contest {
            woken,
            level,
            tenant,
            waiting,
            has_new_key: new.is_some(),
            is_rescue,
            is_overflow,
        })
    }

    /// Counts the hand-out that a contest has decided. `is_repeat` if its run has come back before.
    pub(super) fn settle_contest(&mut self, contest: Contest, is_repeat: bool) {
        let Contest { woken, level, tenant, waiting, has_new_key, is_rescue, is_overflow } =
            contest;
        let rescue = &mut self.rescues[level as usize];
        *rescue = if is_rescue { (tenant, 0) } else { (rescue.0, rescue.1.saturating_add(1)) };
        self.passed_over_in_contests[usize::from(is_overflow)].serve(level, waiting);
        let repeats = &mut self.repeated_returns[level as usize];
        *repeats = if woken.is_some() && has_new_key {
            repeats.saturating_add(is_repeat.into())
        } else {
            0
        };
    }

    /// A woken run counts as a key with the `next_seq`: its tenant's keys in full groups are overtaken by it,
    /// or they would get no visit while it keeps coming back.
    pub(super) fn spend_turn_on_run(&mut self, contest: Contest, is_repeat: bool, next_seq: Seq) {
        let Contest { level, tenant, is_overflow, .. } = contest;
        if tenant != NO_LABEL {
            let repeats = self.rotation.repeated_returns(level, tenant);
            let repeats = repeats.saturating_add(is_repeat.into());
            self.rotation.set_repeated_returns(level, tenant, repeats);
            self.rotation.spend_turn(level, tenant, next_seq);
            self.rotation.note_served(level, tenant, Need::WokenRun, !is_overflow);
        }
    }

    /// Takes the key from `next` out of its wait queue, and counts it against its group and its tenant.
    pub(super) fn hand_out<K, R: Copy>(&mut self, keys: &mut Store<K, R>, choice: Choice) {
        let (level, LabelIds { group, tenant }) =
            (keys[choice.id].priority, keys.labels(choice.id));
        // A group that serves another level does so out of turn. If that spent the tenant's turn, its
        // keys outside the group might never get one.
        let spends_turn =
            tenant != NO_LABEL && self.passed_over.choose(choice.waiting) == Some(level);
        self.passed_over.serve_keeping_counts(level, choice.waiting);
        if tenant != NO_LABEL {
            self.rotation.set_repeated_returns(level, tenant, 0);
        }
        if spends_turn {
            self.rotation.spend_turn(level, tenant, keys[choice.id].seq);
            self.rotation.note_served(level, tenant, Need::NewKey, !choice.is_out_of_turn);
        }
        if group != NO_LABEL {
            let newest_served = self.rotation.newest_served(level, tenant);
            self.groups.join(group).start_run((level, tenant), choice.visited, newest_served);
        }
        self.rotation.tenants.join(tenant);
        self.dequeue(keys, choice.id, (level, tenant, group));
    }

    /// What `next` and `hand_out` come to for the store's uncontested key.
    #[inline(always)]
    pub(super) fn hand_out_uncontested(&mut self) {
        self.passed_over.serve_keeping_counts(Priority::Normal, [false; 3]);
    }

    /// The name of a group or a tenant that has lost its last member goes to `discards`.
    pub(super) fn end_run(&mut self, labels: LabelIds, discards: &mut Discards) {
        let LabelIds { group: id, tenant } = labels;
        if id != NO_LABEL {
            let group = &mut self.groups[id];
            group.running -= 1;
            if group.running + 1 == self.group_limit && !group.blocked.is_empty() {
                Priority::ALL.into_iter().for_each(|level| self.reopen(level, id));
            }
        }
        if let Some(name) = self.groups.leave(id) {
            discards.push(name);
        }
        if let Some(name) = self.rotation.tenants.leave(tenant) {
            discards.push(name);
        }
    }

    /// Enqueues a key. Its priority, sequence number, tenant and group must not change while it is queued.
    #[inline]
    pub(super) fn join<K, R: Copy>(&mut self, keys: &mut Store<K, R>, id: Id) {
        let (level, seq) = (keys[id].priority, keys[id].seq);
        let LabelIds { group: group_id, tenant } = keys.labels(id);
        if (group_id, tenant) == (NO_LABEL, NO_LABEL) {
            return keys.enqueue(WaitQueueId::plain(level), id);
        }
        if tenant != NO_LABEL {
            self.rotation.tenants[tenant].queued_keys += 1;
        }
        let group = &mut self.groups[group_id];
        let (queue, closed) = match group.queues.get_mut((level, tenant)) {
            Some(queue) => {
                let before = queue.oldest;
                queue.oldest = before.min(seq);
                if before < seq || queue.blocked_at.is_some() {
                    return keys.enqueue(queue.queue, id);
                }
                (queue.queue, Some(before))
            }
            None => {
                let queue = keys.add_queue();
                let new = GroupQueue { queue, oldest: seq, served_after: NO_SEQ, blocked_at: None };
                group.queues.insert((level, tenant), new);
                group.queues_by_level[level as usize] += 1;
                self.rotation.count_queue(level, tenant);
                (queue, None)
            }
        };
        keys.enqueue(queue, id);
        self.rotation.exchange(level, tenant, closed, Some((seq, (queue, group_id))));
    }

    /// Takes a key out of its wait queue, and leaves it located nowhere.
    pub(super) fn leave<K, R: Copy>(&mut self, keys: &mut Store<K, R>, id: Id) {
        let LabelIds { group, tenant } = keys.labels(id);
        self.dequeue(keys, id, (keys[id].priority, tenant, group));
    }

    #[inline]
    fn dequeue<K, R: Copy>(
        &mut self,
        keys: &mut Store<K, R>,
        id: Id,
        (level, tenant, group_id): (Priority, TenantId, GroupId),
    ) {
        keys.relocate(id, Location::Nowhere);
        if (group_id, tenant) == (NO_LABEL, NO_LABEL) {
            return;
        }
        if tenant != NO_LABEL {
            self.rotation.tenants[tenant].queued_keys -= 1;
        }
        let group = &mut self.groups[group_id];
        let queue = group.queues.get_mut((level, tenant)).expect("a queued key has a wait queue");
        let (before, oldest) = (*queue, keys.first_in(queue.queue).map(|first| keys[first].seq));
        if before.blocked_at.is_none() && oldest != Some(before.oldest) {
            let opened = oldest.map(|seq| (seq, (before.queue, group_id)));
            self.rotation.exchange(level, tenant, Some(before.oldest), opened);
        }
        if let Some(oldest) = oldest {
            queue.oldest = oldest;
            return;
        }
        group.queues.remove((level, tenant));
        group.queues_by_level[level as usize] -= 1;
        before.blocked_at.map(|rank| group.blocked.remove(&(level, rank, tenant)));
        self.rotation.uncount_queue(level, tenant);
        keys.remove_empty_queue(before.queue);
    }

    /// The first wait queue of a level, other than its plain wait queue, whose first key could run.
    #[inline]
    fn first_open(&mut self, level: Priority) -> Option<Front> {
        let is_empty = self.rotation.is_empty(level) && self.reopening[level as usize].is_empty();
        if is_empty { None } else { self.settle(level) }
    }

    fn settle(&mut self, level: Priority) -> Option<Front> {
        loop {
            let front = self.rotation.front(level);
            let is_due =
                |(rank, _): &(TenantRank, _)| front.is_none_or(|front| *rank <= front.rank);
            if self.reopening[level as usize].first().is_some_and(is_due) {
                self.reopen_first(level);
                continue;
            }
            let Front { tenant, oldest, group, .. } = front?;
            let group = &mut self.groups[group];
            if group.running < self.group_limit {
                return front;
            }
            let queue = group.queues.get_mut((level, tenant)).expect("an open wait queue exists");
            let rank = self.rotation.earliest_rank(level, tenant);
            queue.blocked_at = Some(rank);
            group.blocked.insert((level, rank, tenant));
            self.rotation.exchange(level, tenant, Some(oldest), None);
        }
    }

    /// Says whether any group was reopening.
    fn reopen_first(&mut self, level: Priority) -> bool {
        let Some((_, group)) = self.reopening[level as usize].pop_first() else { return false };
        if self.groups.contains(group) && !self.is_full(group) {
            self.reopen(level, group);
        }
        true
    }

    /// Opens the first blocked wait queue of a group that has room, and notes when the next is due.
    fn reopen(&mut self, level: Priority, id: GroupId) {
        let group = &mut self.groups[id];
        let mut blocked =
            group.blocked.range((level, TenantRank::default(), 0)..).take_while(|it| it.0 == level);
        let Some(&first @ (_, _, tenant)) = blocked.next() else { return };
        self.reopening[level as usize].extend(blocked.next().map(|&(_, rank, _)| (rank, id)));
        group.blocked.remove(&first);
        let queue = group.queues.get_mut((level, tenant)).expect("a blocked wait queue exists");
        queue.blocked_at = None;
        self.rotation.exchange(level, tenant, None, Some((queue.oldest, (queue.queue, id))));
    }

    /// `runs` are the labels that the running keys started with.
    pub(super) fn check_invariants<K, R: Copy>(&self, keys: &Store<K, R>, runs: &[LabelIds]) {
        let labels = || keys.iter().map(|(id, _)| keys.labels(id));
        let members = || labels().chain(runs.iter().copied());
        self.groups.check_members(members().map(|labels| labels.group));
        self.rotation.tenants.check_members(members().map(|labels| labels.tenant));
        let running = self.groups.iter().map(|(_, group)| group.running).sum::<usize>();
        assert_eq!(running, runs.iter().filter(|run| run.group != NO_LABEL).count());

        let mut queues = BTreeMap::from_iter(keys.check_invariants());
        let mut oldest_of = |queue, wanted| {
            let ids = queues.remove(&queue).expect("a wait queue is missing");
            let class = |id| (keys[id].priority, keys.labels(id).tenant, keys.labels(id).group);
            assert!(ids.iter().all(|&id| class(id) == wanted), "a key is in the wrong wait queue");
            ids.iter().map(|&id| keys[id].seq).min()
        };
        for level in Priority::ALL {
            oldest_of(WaitQueueId::plain(level), (level, NO_LABEL, NO_LABEL));
            let (mut open, mut count) = (BTreeMap::new(), 0);
            for (id, group) in self.groups.iter() {
                assert!(group.running <= self.group_limit, "a group runs over its limit");
                for ((_, tenant), queue) in group.queues.iter().filter(|(at, _)| at.0 == level) {
                    assert_eq!(oldest_of(queue.queue, (level, tenant, id)), Some(queue.oldest));
                    match queue.blocked_at {
                        None => _ = open.insert(queue.oldest, queue.queue),
                        Some(rank) => assert!(group.blocked.contains(&(level, rank, tenant))),
                    }
                }
                count += group.queues_by_level[level as usize] as usize;
                if let Some(&(_, rank, _)) = group.blocked.iter().find(|it| it.0 == level) {
                    let mut due = self.reopening[level as usize].range(..=(rank, id));
                    assert!(
                        self.is_full(id) || due.any(|it| it.1 == id),
                        "a wait queue is forgotten"
                    );
                }
            }
            assert_eq!(self.rotation.check_invariants(level), (open, count));
        }
        assert!(queues.is_empty(), "a wait queue belongs to nobody");
        let is_queued =
            keys.iter().filter(|(_, entry)| Location::QUEUED.contains(&entry.location()));
        let is_queued = is_queued.filter(|&(id, _)| keys.labels(id).tenant != NO_LABEL).count();
        assert_eq!(
            self.rotation.tenants.iter().map(|it| it.1.queued_keys).sum::<usize>(),
            is_queued
        );
    }
}
