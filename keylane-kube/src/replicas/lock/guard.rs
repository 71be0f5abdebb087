//! The guard of one locked key.

use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::replicas::task::joined;
use crate::replicas::{Error, Fence};

/// Holds one key of a [`ClusterLock`](super::ClusterLock), and renews it in the background.
///
/// Dropping it unlocks in the background. Before the process exits, call [`unlock`](Self::unlock),
/// or the others have to wait for the Lease to expire.
#[derive(Debug)]
#[must_use = "the key is unlocked when the guard is dropped"]
pub struct ClusterLockGuard {
    pub(super) hold: UnlockOnDrop,
    pub(super) released: JoinHandle<Result<(), Error>>,
}

impl ClusterLockGuard {
    /// The fencing token: see [`Fence::token`].
    pub fn token(&self) -> u64 {
        self.fence().token()
    }

    /// Ends when the lock may be lost: see [`Fence::lost`].
    pub async fn lost(&self) {
        self.fence().lost().await;
    }

    /// This period of holding the lock, to clone into other tasks or to run work under.
    pub fn fence(&self) -> &Fence {
        &self.hold.fence
    }

    /// Unlocks, and waits until the API server has it so. A lock that was lost is left alone.
    ///
    /// # Errors
    ///
    /// As for [`ClusterLock::lock`](super::ClusterLock::lock). The Lease is no longer renewed, so
    /// it expires.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future unlocks in the background.
    pub async fn unlock(self) -> Result<(), Error> {
        drop(self.hold);
        joined(self.released).await
    }
}

/// Unlocks when it is dropped.
#[derive(Debug)]
pub struct UnlockOnDrop {
    pub fence: Fence,
    pub release: CancellationToken,
}

impl Drop for UnlockOnDrop {
    fn drop(&mut self) {
        self.fence.end();
        self.release.cancel();
    }
}
