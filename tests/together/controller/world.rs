//! The queues, the primitives that they share, and the operations at the backend.

use std::sync::{Arc, Mutex, MutexGuard};

use keylane::{
    Action, Adaptive, AdaptiveLimit, Batcher, KeyedMutex, KeyedNotify, ProvisioningLimit, Rate,
    SingleFlight, Throttle, WorkQueue,
};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::books::{Books, Progress, Resource};
use super::object::{Object, Role};
use super::setup::{ADAPTIVE_CALLS, BUDGET, QueueSetup, Setup, TICK};

/// The lock that is held from start to end.
pub const NEVER_FREE: u8 = u8::MAX;

pub struct World {
    pub setup: Setup,
    /// The endless ones come first.
    pub objects: Vec<Object>,
    pub queues: [WorkQueue<usize>; 2],
    pub concurrency: [usize; 2],
    pub slots: ProvisioningLimit<usize>,
    pub permits: ProvisioningLimit<usize>,
    pub locks: KeyedMutex<u8>,
    pub throttle: Throttle<()>,
    pub adaptive: AdaptiveLimit<()>,
    pub flights: SingleFlight<(), ()>,
    pub batcher: Batcher<(), (), ()>,
    /// Is told of each key that is done.
    pub done: KeyedNotify<usize>,
    /// For each queue, whether its runs that would never end have been told to.
    pub stop: [watch::Sender<bool>; 2],
    books: Arc<Mutex<Books>>,
}

#[must_use]
pub struct InUse<'a>(&'a Mutex<Books>, Resource);

impl<'a> InUse<'a> {
    fn new(books: &'a Mutex<Books>, resource: Resource, cap: usize) -> Self {
        books.lock().unwrap().take(resource, 1, cap);
        Self(books, resource)
    }
}

impl Drop for InUse<'_> {
    fn drop(&mut self) {
        self.0.lock().unwrap().give_back(self.1, 1);
    }
}

impl World {
    pub fn new(setup: Setup, objects: Vec<Object>) -> Self {
        let concurrency = [0, 1].map(|queue| {
            let hangs = |it: &&Object| it.role == Role::HangsForEver && it.queue == queue;
            setup.queues[queue].workers() + objects.iter().filter(hangs).count()
        });
        let queues = [0, 1].map(|queue| {
            let (groups, tenants) = objects.iter().map(|it| (it.group, it.tenant)).unzip();
            setup.queues[queue].build(groups, tenants, concurrency[queue])
        });
        let slots = ProvisioningLimit::new(setup.slots());
        slots.set_scope_limit("zone", setup.zone_limit());
        slots.set_failure_budget(1);

        let books = Arc::new(Mutex::new(Books::default()));
        books.lock().unwrap().keys = vec![Progress::default(); objects.len()];
        let for_batches = books.clone();
        let batcher = Batcher::new(4, move |(), items: Vec<()>| {
            let books = for_batches.clone();
            async move {
                let _batch = InUse::new(&books, Resource::Batch, 1);
                sleep(TICK).await;
                items
            }
        });
        Self {
            permits: if setup.shares_limit { slots.clone() } else { ProvisioningLimit::new(1) },
            slots,
            locks: KeyedMutex::new(),
            throttle: Throttle::new(Rate::window(BUDGET.0, BUDGET.1 * TICK)).unwrap(),
            adaptive: AdaptiveLimit::new(Adaptive::between(1, ADAPTIVE_CALLS)).unwrap(),
            flights: SingleFlight::new(),
            batcher: batcher.unwrap(),
            done: KeyedNotify::new(),
            stop: [(); 2].map(|()| watch::Sender::new(false)),
            books,
            queues,
            concurrency,
            setup,
            objects,
        }
    }

    pub fn books(&self) -> MutexGuard<'_, Books> {
        self.books.lock().unwrap()
    }

    pub fn enter(&self, resource: Resource, cap: usize) -> InUse<'_> {
        InUse::new(&self.books, resource, cap)
    }

    pub fn queue_of(&self, key: usize) -> &WorkQueue<usize> {
        &self.queues[self.objects[key].queue]
    }

    pub fn settings_of(&self, key: usize) -> &QueueSetup {
        &self.setup.queues[self.objects[key].queue]
    }

    pub fn group_of(&self, key: usize) -> Option<(Resource, usize)> {
        let group = self.objects[key].group.map(|it| Resource::Group(self.objects[key].queue, it));
        group.zip(self.settings_of(key).group_limit())
    }

    /// What a permit counts against, and its cap.
    pub fn permit_cap(&self) -> (Resource, usize) {
        match self.setup.shares_limit {
            true => (Resource::Slots, self.setup.slots()),
            false => (Resource::Permits, 1),
        }
    }

    /// From here on a listing shows the key.
    pub fn start_operation(self: &Arc<Self>, key: usize) {
        let (slot, mut books) = (self.objects[key].slot.unwrap(), self.books());
        books.take(Resource::Slots, slot.weight, self.setup.slots());
        books.take(Resource::Zone(slot.zone), slot.weight, self.setup.zone_limit());
        books.note_served(key);
        books.keys[key].operation_ends = Some(Instant::now() + slot.ticks * TICK);
        if self.may_be_stuck(key) {
            // It may never run again. In a real controller, a listing would free its slot.
            let world = self.clone();
            tokio::spawn(async move {
                sleep(slot.ticks * TICK).await;
                drop(world.finish(key));
            });
        }
    }

    /// Ends a key's operation, if it has one, and takes it out of the limit's line.
    pub fn finish(self: &Arc<Self>, key: usize) -> Action {
        let (object, mut books) = (self.objects[key], self.books());
        books.keys[key].is_done = true;
        books.keys[key].is_in_line = false;
        let operation = books.keys[key].operation_ends.take().and(object.slot);
        if let Some(slot) = operation {
            books.give_back(Resource::Slots, slot.weight);
            books.give_back(Resource::Zone(slot.zone), slot.weight);
        }
        let breaks = object.role == Role::Breaks;
        books.broken += usize::from(breaks && operation.is_some());
        drop(books);
        self.done.notify(&key);

        if breaks && operation.is_some() {
            self.slots.fail(key);
            let world = self.clone();
            tokio::spawn(async move {
                sleep(2 * TICK).await;
                world.books().broken -= 1;
                world.slots.release(&key);
            });
        } else if !breaks || self.slots.holds(&key) {
            self.slots.release(&key);
        }
        Action::done()
    }

    /// The key that this one has to wait for, which is one that can finish.
    pub fn needed_by(&self, key: usize) -> Option<usize> {
        let earlier = self.objects[key].need.and(key.checked_sub(1));
        earlier.filter(|&it| !self.objects[it].role.is_endless() && !self.may_be_stuck(it))
    }

    /// Whether handlers that hang for good can fill the key's group, or starve a key that it may wait for.
    pub fn may_be_stuck(&self, key: usize) -> bool {
        let hung_in = |queue: usize| {
            let endless = self.objects.iter().take_while(|other| other.role.is_endless());
            let is_for_good = !self.setup.queues[queue].times_out();
            endless
                .filter(move |it| is_for_good && it.role == Role::HangsForEver && it.queue == queue)
        };
        let object = self.objects[key];
        let fills_group = self.group_of(key).is_some_and(|(_, limit)| {
            hung_in(object.queue).filter(|other| other.group == object.group).count() >= limit
        });
        // A tenant whose hung run uses up its share gets one worker more. If that hangs too, none gets another.
        let is_out_of_workers = |it: &Object| {
            self.setup.queues[it.queue].is_fair()
                && hung_in(it.queue).count() > 1
                && hung_in(it.queue).any(|hung| hung.tenant == it.tenant)
        };
        let can_be_held_up = |it: &Object| {
            it.lock.is_some()
                || it.slot.is_some()
                || it.group.is_some()
                || it.takes_permit
                || it.shares_call
        };
        let is_in_the_way = |it: &Object| {
            it.role != Role::HangsForEver && is_out_of_workers(it) && can_be_held_up(it)
        };
        fills_group
            || is_out_of_workers(&object)
            || (can_be_held_up(&object) && self.objects.iter().any(is_in_the_way))
    }
}
