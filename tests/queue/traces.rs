//! What `tracing` shows of a run.

use std::io::Write;
use std::sync::{Arc, Mutex};

use keylane::{Action, WorkQueueBuilder};
use tracing::Level;

use crate::harness::*;

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// The log of one run each of the keys that err, panic, hang and give up.
async fn log_of(builder: WorkQueueBuilder<&'static str>) -> Vec<String> {
    log_at(Level::INFO, builder).await
}

async fn log_at(level: Level, builder: WorkQueueBuilder<&'static str>) -> Vec<String> {
    let log = Log::default();
    let writer = log.clone();
    let format = tracing_subscriber::fmt()
        .with_ansi(false)
        .without_time()
        .with_target(false)
        .with_max_level(level);
    // With a single subscriber, tracing caches for each call site what the first thread to reach
    // it wanted, and the threads of other tests want nothing.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    let _default =
        tracing::subscriber::set_default(format.with_writer(move || writer.clone()).finish());

    let queue = builder.timeout(secs(5)).name("hosts").build().unwrap();
    ["errs", "panics", "hangs", "gives up"].into_iter().for_each(|key| queue.add(key));
    drop(queue.drain());
    let handler = |key| async move {
        match key {
            "errs" => Err("no route"),
            "panics" => std::panic::resume_unwind(Box::new("out of range")),
            "hangs" => std::future::pending().await,
            _ => Ok(Action::give_up()),
        }
    };
    queue.run(handler).await;
    let bytes = log.0.lock().unwrap();
    String::from_utf8_lossy(&bytes).lines().map(|line| line.trim().to_owned()).collect()
}

#[tokio::test(start_paused = true)]
async fn each_kind_of_failure_is_logged_in_the_users_span() {
    let log = log_of(builder().span(|key| tracing::info_span!("host", key))).await;
    assert_eq!(
        log,
        [
            r#"WARN host{key="errs"}: the handler failed queue="hosts" error=no route"#,
            r#"ERROR host{key="panics"}: the handler panicked queue="hosts" panic="out of range""#,
            r#"WARN host{key="hangs"}: the handler timed out queue="hosts" timeout=5s"#,
            r#"ERROR host{key="gives up"}: the handler gave up on its key queue="hosts""#,
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn the_default_span_names_the_queue() {
    let log = log_of(builder()).await;
    assert!(log[0].starts_with(r#"WARN run{queue="hosts" failures=0}"#), "{log:?}");
}

#[tokio::test(start_paused = true)]
async fn a_log_at_level_warn_names_the_key_of_each_failure() {
    let log = log_at(Level::WARN, builder().show_key(|key| format!("<{key}>"))).await;
    assert_eq!(
        log,
        [
            r#"WARN the handler failed queue="hosts" key="<errs>" error=no route"#,
            r#"ERROR the handler panicked queue="hosts" key="<panics>" panic="out of range""#,
            r#"WARN the handler timed out queue="hosts" key="<hangs>" timeout=5s"#,
            r#"ERROR the handler gave up on its key queue="hosts" key="<gives up>""#,
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn a_failure_is_logged_even_if_its_key_cannot_be_shown() {
    let log = log_at(Level::WARN, builder().show_key(|_| crate::support::trap::unwind())).await;
    assert_eq!(log[0], r#"ERROR `show_key` panicked at the end of a run queue="hosts""#);
    assert_eq!(log[1], r#"WARN the handler failed queue="hosts" error=no route"#);
}
