//! What a member logs when its shards run out. No other test of this binary may set a subscriber.

use std::io::{self, Write};

use keylane_kube::replicas::Shards;
use keylane_kube::testing::ApiServer;
use parking_lot::Mutex;
use tokio::time::{advance, sleep};

use crate::LEASE;
use crate::server::linked_replica;

static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());

struct Logged;

impl Write for Logged {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        LOG.lock().write(line)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[tokio::test(start_paused = true)]
async fn a_member_that_was_frozen_warns_once_though_no_request_has_failed() {
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN);
    subscriber.with_writer(|| Logged).init();
    let warnings = || String::from_utf8_lossy(&LOG.lock()).matches("\"frozen\"").count();
    let _shards =
        Shards::join(&linked_replica(&ApiServer::new(), "pod").0, "frozen").await.unwrap();
    sleep(LEASE).await;
    assert_eq!(warnings(), 0);
    advance(LEASE).await;
    sleep(LEASE).await;
    assert_eq!(warnings(), 1);
}
