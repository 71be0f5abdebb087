//! Where a batch runs: on a tokio runtime, or in a loom model on threads that stand in for one.

#[cfg(not(test))]
pub(super) use tokio::runtime::Handle as Runtime;

#[cfg(test)]
pub(super) use self::model::Runtime;

#[cfg(test)]
mod model {
    use std::sync::{Arc, Mutex};

    use crate::sync::JoinHandle;

    #[derive(Clone, Default)]
    pub(in crate::batch) struct Runtime {
        pub(in crate::batch) has_shut_down: bool,
        tasks: Arc<Mutex<Vec<JoinHandle<()>>>>,
    }

    impl Runtime {
        /// A model names the runtime of each item.
        pub(in crate::batch) fn try_current() -> Result<Self, ()> {
            Err(())
        }

        /// Like tokio's, one that has shut down drops the task before it returns.
        pub(in crate::batch) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
            if !self.has_shut_down {
                let task = crate::sync::spawn(task);
                self.tasks.lock().unwrap().push(task);
            }
        }

        pub(in crate::batch) fn join_all(&self) {
            let next = || self.tasks.lock().unwrap().pop();
            std::iter::from_fn(next).for_each(|task| task.join().unwrap());
        }
    }
}
