//! The three locks and the map as one list of requests, in order of arrival.

use std::collections::{BTreeMap, BTreeSet};

pub struct Model {
    permits_per_key: usize,
    requests: Vec<Request>,
    /// Each caller's, in the order in which they were first set.
    labels: Vec<(usize, String)>,
    pub values: BTreeMap<u8, u8>,
}

struct Request {
    caller: usize,
    key: u8,
    permits: usize,
}

impl Model {
    pub fn new(permits_per_key: usize) -> Self {
        Self { permits_per_key, requests: Vec::new(), labels: Vec::new(), values: BTreeMap::new() }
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
        self.labels.retain(|label| label.0 != caller);
    }

    pub fn downgrade(&mut self, caller: usize) {
        self.requests.iter_mut().filter(|it| it.caller == caller).for_each(|it| it.permits = 1);
    }

    fn keys_of(&self, caller: usize) -> impl Iterator<Item = u8> {
        self.requests.iter().filter(move |it| it.caller == caller).map(|it| it.key)
    }

    pub fn value(&self, caller: usize) -> Option<u8> {
        self.values.get(&self.keys_of(caller).next()?).copied()
    }

    pub fn set(&mut self, caller: usize, value: Option<u8>) {
        let key = self.keys_of(caller).next().expect("it holds a key");
        self.values.remove(&key);
        self.values.extend(value.map(|value| (key, value)));
    }

    pub fn label(&mut self, caller: usize, text: String) {
        match self.labels.iter_mut().find(|label| label.0 == caller) {
            Some(label) => label.1 = text,
            None => self.labels.push((caller, text)),
        }
    }

    pub fn labels(&self, key: u8) -> Vec<&str> {
        let holds = |caller| self.keys_of(caller).any(|held| held == key);
        self.labels.iter().filter(|label| holds(label.0)).map(|label| &*label.1).collect()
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
