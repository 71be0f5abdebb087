//! All three locks as one list of requests, in order of arrival.

use std::collections::{BTreeMap, BTreeSet};

pub struct Model {
    permits_per_key: usize,
    requests: Vec<Request>,
}

struct Request {
    caller: usize,
    key: u8,
    permits: usize,
}

impl Model {
    pub fn new(permits_per_key: usize) -> Self {
        Self { permits_per_key, requests: Vec::new() }
    }

    /// A request holds its key if it fits together with every earlier request for that key.
    fn with_holding(&self) -> impl Iterator<Item = (&Request, bool)> {
        let mut asked = [0; 256];
        self.requests.iter().map(move |request| {
            let asked = &mut asked[usize::from(request.key)];
            *asked += request.permits;
            (request, *asked <= self.permits_per_key)
        })
    }

    pub fn waiters(&self) -> BTreeSet<usize> {
        self.with_holding().filter(|(_, holds)| !holds).map(|(request, _)| request.caller).collect()
    }

    pub fn waits(&self, caller: usize) -> bool {
        self.waiters().contains(&caller)
    }

    pub fn ask(&mut self, caller: usize, key: u8, permits: usize) {
        self.requests.push(Request { caller, key, permits });
    }

    pub fn leave(&mut self, caller: usize) {
        self.requests.retain(|request| request.caller != caller);
    }

    pub fn downgrade(&mut self, caller: usize) {
        self.requests.iter_mut().filter(|it| it.caller == caller).for_each(|it| it.permits = 1);
    }

    pub fn available(&self, key: u8) -> usize {
        let asked = self.requests.iter().filter(|it| it.key == key).map(|it| it.permits).sum();
        self.permits_per_key.saturating_sub(asked)
    }

    /// The holders and the waiters of each key.
    pub fn lanes(&self) -> BTreeMap<u8, (usize, usize)> {
        let mut lanes = BTreeMap::<u8, (usize, usize)>::new();
        for (request, holds) in self.with_holding() {
            let (holders, waiters) = lanes.entry(request.key).or_default();
            *if holds { holders } else { waiters } += 1;
        }
        lanes
    }
}
