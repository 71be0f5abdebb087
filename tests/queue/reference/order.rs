//! Which key is next, by searching every key that is in line.

use std::collections::BTreeMap;

use super::ops::Key;

/// A key that is in line.
#[derive(Clone, Copy)]
pub struct Candidate {
    pub key: Key,
    pub level: usize,
    pub place: u64,
    pub group: Option<u8>,
    pub tenant: Option<u8>,
    pub has_room: bool,
}

type Line = (usize, Option<u8>, Option<u8>);

impl Candidate {
    fn line(&self) -> Line {
        (self.level, self.tenant, self.group)
    }
}

#[derive(Clone, Copy, Default)]
struct PassedOver([u32; 3]);

impl PassedOver {
    /// The highest level whose turn still lets the lower two be served in time, if that is not `High`.
    fn overdue(self, waiting: [bool; 3]) -> Option<usize> {
        let leaves_time = |served: usize| {
            let others = (0..2).filter(|&level| level != served && waiting[level]);
            let mut waits = Vec::from_iter(others.map(|level| self.0[level] + 1));
            waits.sort_by(|a, b| b.cmp(a));
            waits.iter().zip(0..).all(|(wait, ahead)| wait + ahead <= 9)
        };
        (!leaves_time(2)).then(|| usize::from(waiting[1] && leaves_time(1)))
    }

    fn serve(&mut self, served: usize, waiting: [bool; 3]) {
        self.0 = [0, 1, 2].map(|at| if at != served && waiting[at] { self.0[at] + 1 } else { 0 });
    }
}

fn levels(line: &[Candidate], wanted: impl Fn(&Candidate) -> bool) -> [bool; 3] {
    [0, 1, 2].map(|level| line.iter().any(|it| it.level == level && wanted(it)))
}

/// Who gets a worker while runs are woken. Each array says which levels have a new key, or a woken run.
#[derive(Default)]
pub struct Contests {
    passed_over: PassedOver,
    repeats: [u32; 3],
}

impl Contests {
    /// The level to serve, and whether with a woken run.
    pub fn next(&self, new: [bool; 3], woken: [bool; 3]) -> (usize, bool) {
        let waiting = [0, 1, 2].map(|level| new[level] || woken[level]);
        let level = self.passed_over.overdue(waiting).or((0..3).rfind(|&it| waiting[it])).unwrap();
        (level, woken[level] && !(new[level] && self.repeats[level] == 9))
    }

    pub fn hand_out(&mut self, new: [bool; 3], woken: [bool; 3], is_repeat: bool) {
        let (level, is_woken) = self.next(new, woken);
        self.passed_over.serve(level, [0, 1, 2].map(|level| new[level] || woken[level]));
        let repeats = self.repeats[level] + u32::from(is_repeat);
        self.repeats[level] = if is_woken && new[level] { repeats } else { 0 };
    }
}

#[derive(Clone, Copy, Default)]
struct Group {
    passed_over: PassedOver,
    /// By level: the age of the tenant that it visited last, and the hand-outs since.
    visits: [(u64, u32); 3],
}

#[derive(Default)]
pub struct Order {
    passed_over: PassedOver,
    groups: BTreeMap<u8, Group>,
    tenant_ages: BTreeMap<u8, u64>,
    /// By level and tenant: its turn, the hand-outs that it has had in it, and its newest place served.
    turns: BTreeMap<(usize, Option<u8>), (u64, u32, u64)>,
    /// The newest place that its tenant had been served when each line last was.
    served_after: BTreeMap<Line, u64>,
    serial: u64,
}

impl Order {
    /// Forgets the groups and tenants that are not in use, and gives newcomers the last turn.
    pub fn refresh(
        &mut self,
        line: &[Candidate],
        groups: &[u8],
        tenants: &[u8],
        woken: &[(usize, Option<u8>)],
    ) {
        self.serial += 1;
        self.groups.retain(|group, _| groups.contains(group));
        self.served_after.retain(|&served, _| line.iter().any(|it| it.line() == served));
        self.tenant_ages.retain(|tenant, _| tenants.contains(tenant));
        tenants.iter().for_each(|&it| _ = self.tenant_ages.entry(it).or_insert(self.serial));
        let shares =
            Vec::from_iter(line.iter().map(|it| (it.level, it.tenant)).chain(woken.to_vec()));
        self.turns.retain(|share, _| shares.contains(share));
        for share in shares {
            self.turns.entry(share).or_insert((self.serial, 0, 0));
        }
    }

    fn age(&self, candidate: &Candidate) -> u64 {
        candidate.tenant.map_or(0, |tenant| self.tenant_ages[&tenant])
    }

    /// The level whose turn it is.
    fn level(&self, line: &[Candidate]) -> Option<usize> {
        let waiting = levels(line, |it| it.has_room);
        self.passed_over.overdue(waiting).or((0..3).rfind(|&level| waiting[level]))
    }

    /// The next key, and the age of the tenant that its group visits, if any. `front` is a tenant that goes
    /// ahead of the turns.
    fn next(&self, line: &[Candidate], front: Option<u8>) -> Option<(Candidate, Option<u64>)> {
        let overdue = self.passed_over.overdue(levels(line, |it| it.has_room));
        let level = self.level(line)?;
        let could_run = line.iter().filter(|it| it.level == level && it.has_room);
        let first = *could_run
            .min_by_key(|it| (it.tenant != front, self.turns[&(level, it.tenant)].0, it.place))?;

        let group = first.group.and_then(|it| self.groups.get(&it)).copied().unwrap_or_default();
        let starved = group.passed_over.overdue(levels(line, |it| it.group == first.group));
        let starved = starved
            .filter(|&low| low != level && (overdue.is_none() || group.passed_over.0[low] > 9));
        let visited = starved.or((group.visits[level].1 == 1).then_some(level));
        let visited = line.iter().filter(|it| it.group == first.group && Some(it.level) == visited);
        let visited = visited
            .min_by_key(|it| (self.age(it) <= group.visits[it.level].0, self.age(it), it.place));
        let is_overtaken = |it: &Candidate| {
            let served_after = self.served_after.get(&it.line()).copied().unwrap_or(0);
            it.place.max(served_after) < self.turns[&(it.level, it.tenant)].2
        };
        let rescued =
            visited.filter(|it| starved.is_some() || (it.tenant.is_some() && is_overtaken(it)));
        Some((*rescued.unwrap_or(&first), visited.map(|it| self.age(it))))
    }

    pub fn hand_out(
        &mut self,
        line: &[Candidate],
        choice: Option<Key>,
        weight: impl Fn(u8) -> u32,
    ) -> Option<Key> {
        let mut possible =
            self.tenant_ages.keys().filter_map(|&front| self.next(line, Some(front)));
        let chosen = possible.find(|(next, _)| Some(next.key) == choice);
        let (next, visited) = chosen.or_else(|| self.next(line, None))?;
        let spends_turn = self.level(line) == Some(next.level);
        // Only its turn clears the queue's count of a level.
        let waiting = levels(line, |it| it.has_room);
        for (times, is_waiting) in self.passed_over.0.iter_mut().zip(waiting) {
            *times = if is_waiting { *times + 1 } else { 8.min(*times) };
        }
        self.passed_over.0[next.level] = 0;
        if let Some(group) = next.group {
            let Group { passed_over, visits } = self.groups.entry(group).or_default();
            passed_over.serve(next.level, levels(line, |it| it.group == next.group));
            let visit = &mut visits[next.level];
            *visit = visited.map_or((visit.0, visit.1 + 1), |age| (age, 0));
        }
        let share = (next.level, next.tenant);
        if spends_turn {
            self.spend_turn(share, next.place, next.tenant.map_or(u32::MAX, weight));
        }
        self.served_after.insert(next.line(), self.turns[&share].2);
        Some(next.key)
    }

    pub fn spend_turn(&mut self, share: (usize, Option<u8>), place: u64, weight: u32) {
        let turn = self.turns.get_mut(&share).unwrap();
        (turn.1, turn.2) = (turn.1 + 1, turn.2.max(place));
        if turn.1 >= weight {
            self.serial += 1;
            (turn.0, turn.1) = (self.serial, 0);
        }
    }
}
