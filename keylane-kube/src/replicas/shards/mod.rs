//! Keys divided among replicas.
//!
//! One Lease holds the roster, which lists each member with its shards. The `member` task keeps our
//! entry there, as `protocol::shards` directs, and `table` tracks the fence and the claims of each
//! shard.
//!
//! # Invariants
//!
//! - The roster lists a shard for at most one member, and a shard is claimed only once the roster
//!   shows it as ours.
//! - A shard is given up in order: it is closed to new claims, its claims end, its fence ends, and
//!   only then is it left out of our entry.
//! - A silent member is evicted only after its whole lease duration, by which time its fences have
//!   ended.

mod member;
mod table;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use tokio_util::sync::{CancellationToken, DropGuard};

use self::member::Member;
use self::table::ShardTable;
use super::store::{Kind, Store};
use super::task::joined;
use super::{Error, Fence, Replica, shard_of};

/// This replica's part of a set of keys, divided among all replicas that join the same name.
///
/// A controller needs none of this, only its builder's `sharded`. Use it to divide other work.
///
/// Keys fall into 256 shards. When a replica joins or leaves, only the shards that it gains or
/// gives up move, each once its old replica has no [`Claim`] on it or has expired.
///
/// A cheap `Clone` handle. Dropping the last one leaves in the background.
///
/// ```no_run
/// # use keylane_kube::replicas::{Error, Replica, Shards};
/// # async fn inspect(rack: &str, token: u64) {}
/// # async fn example(replica: Replica, racks: Vec<String>) -> Result<(), Error> {
/// let mut shards = Shards::join(&replica, "racks").await?;
/// loop {
///     let gained = shards.gained().await;
///     for rack in racks.iter().filter(|rack| gained.contains(rack)) {
///         if let Some(claim) = shards.claim(rack) {
///             claim.fence().run(inspect(rack, claim.fence().token())).await;
///         }
///     }
/// }
/// # }
/// ```
#[derive(Clone)]
pub struct Shards {
    table: Arc<ShardTable>,
    /// The last opening that `gained` has reported on this handle.
    seen: u64,
    leave: CancellationToken,
    left: Shared<BoxFuture<'static, Result<(), Error>>>,
    _leave_on_drop: Arc<DropGuard>,
}

impl Shards {
    /// Joins the replicas that share `name`. Keys arrive as the others let go of them.
    ///
    /// # Errors
    ///
    /// If `name` is not a DNS label, a setting of `replica` is invalid, a permission is missing,
    /// the Lease is in an unknown format, or the API server fails for a whole lease duration.
    ///
    /// Later errors are logged and tried again, and no key is ours while they last.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future may leave a member behind, which expires.
    pub async fn join(replica: &Replica, name: &str) -> Result<Self, Error> {
        let store = Store::open(replica, name, Kind::Shards).await?;
        let (table, leave) = (Arc::new(ShardTable::new()), CancellationToken::new());
        let mut member = Member::new(replica.new_holder(), store, table.clone(), leave.clone());
        member.join().await?;
        let left = joined(tokio::spawn(member.run())).boxed().shared();
        let _leave_on_drop = Arc::new(leave.clone().drop_guard());
        Ok(Self { table, seen: 0, leave, left, _leave_on_drop })
    }

    /// Whether [`claim`](Self::claim) would succeed just now.
    pub fn owns(&self, key: impl AsRef<[u8]>) -> bool {
        self.open_token(shard_of(key.as_ref())).is_some()
    }

    /// Keeps `key` on this replica until the claim is dropped. `None` if the key is not ours, or is
    /// about to move.
    ///
    /// Claims do not exclude each other within a replica. If one holds up a move for a fifth of the
    /// lease duration, the keys of its shard can be claimed again until it ends. The next try to
    /// move waits twice as long.
    pub fn claim(&self, key: impl AsRef<[u8]>) -> Option<Claim> {
        self.claim_shard(shard_of(key.as_ref()))
    }

    /// The token of `shard`, if a claim on it would succeed just now.
    pub(crate) fn open_token(&self, shard: u8) -> Option<u64> {
        self.table.open_token(shard)
    }

    pub(crate) fn owns_any(&self) -> bool {
        (0..=u8::MAX).any(|shard| self.open_token(shard).is_some())
    }

    pub(crate) fn claim_shard(&self, shard: u8) -> Option<Claim> {
        let (fence, reopenings) = self.table.claim(shard)?;
        Some(Claim { table: self.table.clone(), shard, reopenings, fence })
    }

    /// Waits for keys that have become ours since this handle last asked, or since joining.
    ///
    /// A key that was refused a claim or lost one is reported again when it is back.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses nothing.
    pub async fn gained(&mut self) -> Gained {
        loop {
            let opened = self.table.opened.notified();
            let shards;
            (shards, self.seen) = self.table.opened_after(self.seen);
            if !shards.is_empty() {
                return Gained(shards);
            }
            opened.await;
        }
    }

    /// Hands every key over as its claims end, for all clones of this handle, and waits for that.
    ///
    /// # Errors
    ///
    /// If the Lease cannot be written. The others then take the keys when this replica has expired.
    ///
    /// # Cancel safety
    ///
    /// Once polled, it goes on in the background.
    pub async fn leave(&self) -> Result<(), Error> {
        self.leave.cancel();
        self.left.clone().await
    }
}

impl fmt::Debug for Shards {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Shards")
            .field("owned", &self.table.opened_after(0).0)
            .finish_non_exhaustive()
    }
}

/// Keys that have become this replica's, from [`Shards::gained`].
#[derive(Clone, Debug)]
pub struct Gained(BTreeSet<u8>);

impl Gained {
    /// Whether `key` is one of them.
    pub fn contains(&self, key: impl AsRef<[u8]>) -> bool {
        self.0.contains(&shard_of(key.as_ref()))
    }

    pub(crate) fn shards(&self) -> impl Iterator<Item = u8> {
        self.0.iter().copied()
    }
}

/// Keeps a key from moving to another replica, for as long as this replica renews its Lease.
#[must_use = "the key may move once the claim is dropped"]
pub struct Claim {
    table: Arc<ShardTable>,
    shard: u8,
    /// How often the shard had been reopened when this claim was made.
    reopenings: u64,
    fence: Fence,
}

impl Claim {
    /// This replica's period of owning the key.
    pub fn fence(&self) -> &Fence {
        &self.fence
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.table.end_claim(self.shard, self.reopenings);
    }
}

impl fmt::Debug for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Claim").field("shard", &self.shard).field("fence", &self.fence).finish()
    }
}
