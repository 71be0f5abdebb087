//! A whole queue at once.

use keylane::{Action, Cause, ExplainedKey, WorkQueue, step_aside};
use tokio::time::sleep;

use crate::harness::*;

fn keys<K: Copy>(rows: &[ExplainedKey<K>]) -> Vec<K> {
    rows.iter().map(|row| row.key).collect()
}

#[tokio::test(start_paused = true)]
async fn the_table_has_the_counts_and_the_keys_that_stand_out() {
    let queue = builder().name("hosts").keep_times().show_key(|key| format!("host-{key}"));
    let mut queue = queue.build().unwrap();
    queue.extend([1, 2, 3, 10]);
    take(&queue, 1).finish(Action::give_up().because("no such image"));
    take(&queue, 2).finish(Action::retry_after(secs(600)).because("quota exceeded"));
    let _running = take(&queue, 3);
    sleep(secs(90)).await;
    assert_eq!(
        queue.snapshot().to_string(),
        r#"queue "hosts": 1 ready, 1 delayed, 0 waiting, 1 running (0 aside), concurrency 1

by cause
  running    1
  no_worker  1
  backoff    1

longest running
  host-3  running for 1m 30s

longest waiting
  host-10  ready for 1m 30s: every worker is busy, at a concurrency of 1

most failed
  host-2  delayed for 1m 30s, due in 8m 30s: failed once, with "quota exceeded"

given up, 1 in all
  host-1  given up 1m 30s ago: its last run said "no such image""#
    );
}

#[tokio::test(start_paused = true)]
async fn among_many_keys_each_list_has_the_ten_that_stand_out() {
    for builder in [builder(), builder().keep_times()] {
        let mut queue = builder.concurrency(20).build().unwrap();
        queue.extend(0..5000);
        queue.add_after(-1, secs(9000));
        (0..300).for_each(|_| queue.try_get().unwrap().finish(Action::give_up()));
        (300..5000).for_each(|_| queue.try_get().unwrap().finish(Action::retry()));
        for key in (4980..5000).flat_map(|key| std::iter::repeat_n(key, 5000 - key as usize)) {
            drop(queue.add_and_wait(key));
            queue.try_get().unwrap().finish(Action::retry());
        }
        // Backwards, so that the oldest are the last that a scan meets.
        queue.extend((300..4000).rev());
        let _running = Vec::from_iter(std::iter::from_fn(|| queue.try_get()));

        let snapshot = queue.snapshot();
        let causes = [
            (Cause::Running, 20),
            (Cause::NoWorker, 3680),
            (Cause::Backoff, 1000),
            (Cause::Timer, 1),
        ];
        assert_eq!((snapshot.causes, snapshot.give_ups), (causes.into(), 300));
        assert_eq!(keys(&snapshot.longest_running), Vec::from_iter((3990..4000).rev()));
        assert_eq!(keys(&snapshot.longest_waiting), Vec::from_iter((3970..3980).rev()));
        assert_eq!(keys(&snapshot.most_failed), Vec::from_iter(4980..4990));
        assert_eq!(keys(&snapshot.given_up), Vec::from_iter((290..300).rev()));
    }
}

#[tokio::test(start_paused = true)]
async fn runs_that_hang_are_listed_apart_from_older_ones_that_stand_aside() {
    let mut queue = builder().concurrency(2).keep_times().build().unwrap();
    queue.extend(0..102);
    serve(&queue, |key, _| async move {
        match key {
            0 => step_aside(sleep(secs(30))).await,
            101 => {}
            _ => step_aside(sleep(secs(9000))).await,
        }
        work(secs(9000), Action::done()).await
    });
    sleep(secs(60)).await;
    let snapshot = queue.snapshot();
    assert_eq!(keys(&snapshot.longest_running), [101, 0]);
    assert_eq!(keys(&snapshot.longest_aside), Vec::from_iter(1..=10));
}

#[test]
fn no_text_of_a_user_can_forge_a_row() {
    const FORGERY: &str = "x\n\ngiven up\r\n  root\u{1b}[2J\u{9b}1A\u{2028}\u{202e}";
    #[derive(Clone, PartialEq, Eq, Hash)]
    struct Raw;
    impl std::fmt::Debug for Raw {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str(&FORGERY.repeat(1000))
        }
    }

    for builder in [builder(), builder().show_key(|_| FORGERY.to_owned())] {
        let queue = builder.name(FORGERY).build().unwrap();
        queue.add(Raw);
        queue.try_get().unwrap().finish(Action::retry_after(secs(60)).after_error(FORGERY));
        let table = queue.snapshot().to_string();
        assert_eq!(table.lines().count(), 7, "{table}");
        assert!(table.chars().all(|it| it == '\n' || (' '..='~').contains(&it) || it == '…'));
        assert!(table.len() < 2000);
    }
}

#[test]
fn a_queue_that_is_in_use_lists_no_key_twice() {
    let mut queue = WorkQueue::new();
    queue.extend(0..20_000);
    std::thread::scope(|threads| {
        // Each removal moves the oldest key into the gap, ahead of a scan.
        let remover = threads.spawn(|| (5000..20_000).for_each(|key| _ = queue.remove(&key)));
        loop {
            let listed = keys(&queue.snapshot().longest_waiting);
            assert!(listed.len() == 10 && listed.is_sorted_by(|a, b| a < b), "{listed:?}");
            if remover.is_finished() {
                break;
            }
        }
    });
}

#[cfg(feature = "serde")]
#[tokio::test(start_paused = true)]
async fn a_snapshot_serializes() {
    let queue = queue();
    queue.add("host-1");
    take(&queue, "host-1").finish(Action::retry().because("quota\nexceeded"));
    let json = serde_json::to_value(queue.snapshot()).unwrap();
    assert_eq!(json["causes"], serde_json::json!({ "backoff": 1 }));
    assert_eq!(
        json["most_failed"],
        serde_json::json!([{
            "key": "host-1",
            "shown": null,
            "explanation": {
                "state": "delayed",
                "cause": "backoff",
                "elapsed": null,
                "due_in": 1.0,
                "priority": "normal",
                "failures": 1,
                "holdup": null,
        "depends_on": [],
                "last_run": { "outcome": "retry", "reason": "quota\nexceeded", "ago": null },
                "detail": r#"failed once, with "quota\nexceeded""#,
            },
        }])
    );
}
