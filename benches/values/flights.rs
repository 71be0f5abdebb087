//! `SingleFlight` and its peers, behind one interface.

use std::convert::Infallible;

use keylane::DefaultHashBuilder;

use crate::maps::Key;

pub trait Call: Future<Output = u64> + Send {}

impl<F: Future<Output = u64> + Send> Call for F {}

pub trait Flight<K>: Send + Sync + 'static {
    fn share(&self, key: &K, call: impl Call) -> impl Call;
}

impl<K: Key> Flight<K> for keylane::SingleFlight<K, u64> {
    fn share(&self, key: &K, call: impl Call) -> impl Call {
        self.run_ref(key, call)
    }
}

impl<K: Key> Flight<K> for singleflight_async::SingleFlight<K, u64> {
    fn share(&self, key: &K, call: impl Call) -> impl Call {
        self.work(key.clone(), || call)
    }
}

/// It alone takes a hasher, so it gets keylane's.
pub type AsyncSingleflight<K> = async_singleflight::UnaryGroup<K, u64, DefaultHashBuilder>;

impl<K: Key> Flight<K> for AsyncSingleflight<K> {
    fn share(&self, key: &K, call: impl Call) -> impl Call {
        self.work(key, call)
    }
}

pub type RsSingleflight<K> = rs_singleflight::Group<K, u64, Infallible>;

impl<K: Key> Flight<K> for RsSingleflight<K> {
    async fn share(&self, key: &K, call: impl Call) -> u64 {
        *self.do_call_shared(key.clone(), || async { Ok(call.await) }).await.expect("no error")
    }
}

impl<K: Key> Flight<K> for turboflight::SingleFlight<K, u64> {
    fn share(&self, key: &K, call: impl Call) -> impl Call {
        self.work(key.clone(), call)
    }
}
