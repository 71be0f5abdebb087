//! What the handles of a lock share with the tasks that take and renew its keys.

use std::sync::Arc;

use keylane::KeyedMutex;
use parking_lot::Mutex;

use super::turns::Turns;
use crate::replicas::metrics::Counter;
use crate::replicas::store::Store;
use crate::replicas::{Fence, Replica};

pub(super) struct Shared {
    pub replica: Replica,
    pub store: Arc<Store>,
    /// An election posts and reads none: it does not matter who leads.
    pub turns: Turns,
    /// By Lease name. Only the caller that holds a key here sends requests for its Lease.
    pub local_locks: Arc<KeyedMutex<String>>,
    pub losses: Counter,
    /// Only for an election, which has one key.
    pub last_term: Option<LastTerm>,
}

/// A candidate's latest term.
///
/// A term that is lost leaves its Lease as it is. So an attempt that finds one of these holders
/// there knows that no other replica has led since, and need not wait for the Lease to expire.
#[derive(Clone)]
pub struct Term {
    pub fence: Fence,
    /// Another leader may have deleted the Lease, and an attempt of ours created it again.
    pub lease_uid: String,
    /// The term's own, or those of later attempts that may have succeeded it without hearing so.
    pub holders: Vec<String>,
}

pub type LastTerm = Arc<Mutex<Option<Term>>>;
