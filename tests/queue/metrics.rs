//! The series of a named queue, read from a real Prometheus recorder.

use std::future::pending;
use std::panic::{AssertUnwindSafe, catch_unwind};

use keylane::{Action, AddOptions, WorkQueue, WorkQueueBuilder};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::time::{advance, sleep};

use crate::harness::*;
use crate::support::trap::{self, Site, TrapKey, unwind};

struct Scrape(PrometheusHandle);

impl Scrape {
    #[track_caller]
    fn labelled(&self, series: &str, more_labels: &str) -> f64 {
        let prefix = format!(r#"{series}{{name="hosts",controller="hosts"{more_labels}}} "#);
        let text = self.0.render();
        let value = text.lines().find_map(|line| line.strip_prefix(&prefix));
        value.unwrap_or_else(|| panic!("no {prefix} in {text}")).parse().unwrap()
    }

    #[track_caller]
    fn get<const N: usize>(&self, series: [&str; N]) -> [f64; N] {
        series.map(|series| self.labelled(&format!("workqueue_{series}"), ""))
    }
}

fn recorded<K>(builder: WorkQueueBuilder<K>) -> (WorkQueue<K>, Scrape) {
    let recorder = PrometheusBuilder::new().build_recorder();
    let queue = metrics::with_local_recorder(&recorder, || builder.build().unwrap());
    (queue, Scrape(recorder.handle()))
}

fn hosts<K>() -> (WorkQueue<K>, Scrape) {
    recorded(builder().concurrency(2).timeout(secs(60)).name("hosts"))
}

const COUNTS: [&str; 3] = ["depth", "adds_total", "retries_total"];

#[tokio::test(start_paused = true)]
async fn a_timer_is_no_depth_and_merged_adds_count_once() {
    let (queue, scrape) = hosts();
    queue.add_after("k", secs(3600));
    assert_eq!(scrape.get(COUNTS), [0.0, 0.0, 1.0]);
    queue.add("k");
    queue.add("k");
    assert_eq!(scrape.get(COUNTS), [1.0, 1.0, 1.0]);
    take(&queue, "k").finish(Action::done());
    assert_eq!(scrape.get(COUNTS), [0.0, 1.0, 1.0]);
}

#[tokio::test(start_paused = true)]
async fn a_key_added_during_its_run_is_depth_until_a_backoff_takes_it() {
    let (queue, scrape) = hosts();
    queue.add("k");
    let item = take(&queue, "k");
    queue.add_with("k", AddOptions::new().respect_backoff());
    assert_eq!(scrape.get(COUNTS), [1.0, 2.0, 0.0]);
    item.finish(Action::retry());
    assert_eq!(scrape.get(COUNTS), [0.0, 2.0, 1.0]);
}

#[tokio::test(start_paused = true)]
async fn only_requeues_with_a_delay_are_retries() {
    let (queue, scrape) = hosts();
    queue.add("k");
    take(&queue, "k").finish(Action::requeue());
    take(&queue, "k").finish(Action::advance());
    queue.reschedule("k", secs(0));
    assert_eq!(scrape.get(COUNTS), [1.0, 3.0, 0.0]);
    take(&queue, "k").finish(Action::requeue_after(secs(1)));
    queue.reschedule("k", secs(2));
    assert_eq!(scrape.get(COUNTS), [0.0, 3.0, 2.0]);
}

#[tokio::test(start_paused = true)]
async fn durations_run_from_due_to_hand_out_and_from_there_to_finish() {
    let (queue, scrape) = hosts();
    queue.add("gone");
    queue.add_after("k", secs(10));
    advance(secs(13)).await;
    queue.remove("gone");
    let item = take(&queue, "k");
    advance(secs(4)).await;
    item.finish(Action::done());
    assert_eq!(
        scrape.get(["queue_duration_seconds_sum", "queue_duration_seconds_count"]),
        [3.0, 1.0]
    );
    assert_eq!(
        scrape.get(["work_duration_seconds_sum", "work_duration_seconds_count"]),
        [4.0, 1.0]
    );
}

#[tokio::test(start_paused = true)]
async fn stuck_handlers_show_without_any_call_also_after_a_close() {
    const AGES: [&str; 2] = ["unfinished_work_seconds", "longest_running_processor_seconds"];
    let (queue, scrape) = hosts();
    serve(&queue, |_, _| pending::<Action>());
    queue.add("a");
    queue.add_after("b", secs(4));
    queue.add_after("c", secs(6));
    sleep(millis(10_100)).await;
    assert_eq!((scrape.get(AGES), scrape.get(["depth"])), ([16.0, 10.0], [1.0]));
    queue.close();
    sleep(secs(10)).await;
    assert_eq!(scrape.get(AGES), [36.0, 20.0]);
    queue.abort().await;
    assert_eq!(scrape.get(AGES), [0.0, 0.0]);
}

#[tokio::test(start_paused = true)]
async fn time_aside_is_no_work() {
    let (queue, scrape) = hosts();
    serve(&queue, |_, _| async {
        sleep(secs(2)).await;
        keylane::step_aside(sleep(secs(100))).await;
        work(secs(3), Action::done()).await
    });
    queue.add("k");
    sleep(secs(50)).await;
    assert_eq!(scrape.get(["longest_running_processor_seconds"]), [0.0]);
    sleep(millis(53_100)).await;
    assert_eq!(scrape.get(["longest_running_processor_seconds"]), [3.0]);
    queue.idle().await;
    assert_eq!(scrape.get(["work_duration_seconds_sum"]), [5.0]);
}

#[tokio::test(start_paused = true)]
async fn a_plain_add_is_due_from_its_call() {
    let (queue, scrape) = hosts();
    advance(secs(100)).await;
    queue.add("k");
    advance(secs(2)).await;
    drop(take(&queue, "k"));
    assert_eq!(scrape.get(["queue_duration_seconds_sum"]), [2.0]);
}

#[tokio::test(start_paused = true)]
async fn runs_are_counted_by_outcome() {
    let outcomes =
        ["done", "give_up", "requeue", "advance", "wait", "retry", "error", "panic", "timeout"];
    let (queue, scrape) = hosts();
    queue.add(("cancelled", 0));
    drop(queue.try_get());
    queue.remove(&("cancelled", 0));
    for (position, outcome) in outcomes.into_iter().enumerate() {
        (0..position + 2).for_each(|n| queue.add((outcome, n)));
    }
    drop(queue.drain());
    let handler = |(outcome, _)| async move {
        Ok(match outcome {
            "done" => Action::done(),
            "give_up" => Action::give_up(),
            "requeue" => Action::requeue(),
            "advance" => Action::advance(),
            "wait" => Action::wait_for(async {}),
            "retry" => Action::retry(),
            "error" => return Err("failed"),
            "panic" => unwind(),
            _ => pending().await,
        })
    };
    queue.run(handler).await;
    for (outcome, runs) in ["cancelled"].into_iter().chain(outcomes).zip(1..) {
        let label = format!(r#",outcome="{outcome}""#);
        assert_eq!(scrape.labelled("keylane_runs_total", &label), f64::from(runs), "{outcome}");
    }
}

#[test]
fn the_concurrency_shows_from_the_start_and_follows_changes() {
    let (queue, scrape) = hosts::<u32>();
    assert_eq!(scrape.labelled("keylane_concurrency", ""), 2.0);
    queue.set_concurrency(5).unwrap();
    queue.add(1);
    take(&queue, 1).finish(Action::overloaded());
    assert_eq!(scrape.labelled("keylane_concurrency", ""), 5.0);
    assert_eq!(scrape.labelled("keylane_runs_total", r#",outcome="overloaded""#), 1.0);
}

#[test]
fn a_dropped_queue_takes_its_depth_with_it() {
    let (queue, scrape) = hosts();
    queue.add("running");
    let item = take(&queue, "running");
    queue.add("running");
    queue.add("ready");
    queue.add_after("delayed", secs(1000));
    assert_eq!(scrape.get(["depth"]), [2.0]);
    drop((queue, item));
    assert_eq!(scrape.get(["depth"]), [0.0]);
}

#[tokio::test(start_paused = true)]
async fn a_queue_that_is_dropped_after_a_panic_leaves_no_depth_below_zero() {
    let (queue, scrape) = hosts();
    queue.add_after(TrapKey(1), secs(1));
    advance(secs(1)).await;
    trap::arm(Site::Clone, 0, || unwind());
    assert!(catch_unwind(AssertUnwindSafe(|| queue.try_get())).is_err());
    drop(queue);
    assert_eq!(scrape.get(["depth"]), [0.0]);
}

#[tokio::test(start_paused = true)]
async fn a_run_is_counted_though_taking_the_next_key_panics() {
    let (mut queue, scrape) = recorded(builder().name("hosts"));
    queue.extend([1, 2].map(TrapKey));
    drop(queue.drain());
    trap::arm(Site::Clone, 1, || unwind());
    let run = tokio::spawn(queue.run_owned(|_| std::future::ready(Action::done())));
    assert!(run.await.unwrap_err().is_panic());
    // Another task may have taken the second key meanwhile.
    let [depth, runs] = scrape.get(["depth", "work_duration_seconds_count"]);
    assert_eq!(depth + runs, 2.0);
}

#[test]
fn a_queue_without_a_name_reports_nothing() {
    let (queue, scrape) = recorded(builder());
    queue.add("k");
    assert_eq!(scrape.0.render(), "");
}
