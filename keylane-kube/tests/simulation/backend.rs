//! Machines outside Kubernetes. Nothing there stops a second create, and nothing collects a leak.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

#[derive(Clone, Default)]
pub struct Backend(Arc<Mutex<Vec<Machine>>>);

struct Machine {
    /// The UID of its tenant.
    tag: String,
    exists: bool,
}

impl Backend {
    /// Returns the new machine's ID.
    pub fn create(&self, tag: &str) -> String {
        let mut machines = self.0.lock();
        machines.push(Machine { tag: tag.to_owned(), exists: true });
        id(machines.len() - 1)
    }

    /// It goes by the tag, so that it also finds a machine whose ID was lost in a crash.
    pub fn destroy_all(&self, tag: &str) {
        self.0.lock().iter_mut().filter(|it| it.tag == tag).for_each(|it| it.exists = false);
    }

    /// The tag of each machine that exists, by its ID.
    pub fn existing(&self) -> BTreeMap<String, String> {
        let machines = self.0.lock();
        let existing = machines.iter().enumerate().filter(|(_, machine)| machine.exists);
        existing.map(|(number, machine)| (id(number), machine.tag.clone())).collect()
    }

    /// The IDs of all machines that there ever were, by tag and in the order of their creation.
    pub fn created(&self) -> BTreeMap<String, Vec<String>> {
        let mut created = BTreeMap::<_, Vec<_>>::new();
        for (number, machine) in self.0.lock().iter().enumerate() {
            created.entry(machine.tag.clone()).or_default().push(id(number));
        }
        created
    }
}

fn id(number: usize) -> String {
    format!("machine-{number}")
}
