use keylane::{HolderLabel, KeyedGuard, KeyedMap, KeyedMutex, KeyedRwLock, KeyedSemaphore};
use tokio::time::advance;

use crate::support::secs;
use crate::{at_once, waiting, woken};

fn shown(labels: Vec<HolderLabel>) -> Vec<String> {
    labels.iter().map(HolderLabel::to_string).collect()
}

#[tokio::test(start_paused = true)]
async fn a_lock_says_who_holds_a_key_and_since_when() {
    let lock = KeyedRwLock::new();
    let first = lock.read("image").await.labelled("boot host-1");
    advance(secs(7000)).await;
    let _unlabelled = lock.read("image").await;
    let _second = lock.read("image").await.labelled(String::from("boot host-2"));
    advance(secs(80)).await;

    let lane = lock.lanes().remove(0);
    assert_eq!((lane.holders, lane.labels[0].held_for), (3, secs(7080)));
    assert_eq!(shown(lane.labels), [r#""boot host-1" for 1h 58m"#, r#""boot host-2" for 1m 20s"#]);
    drop(first);
    assert_eq!(shown(lock.labels(&"image")), [r#""boot host-2" for 1m 20s"#]);
    assert_eq!(lock.labels(&"another"), []);
}

#[tokio::test(start_paused = true)]
async fn a_new_text_and_a_downgrade_keep_the_time() {
    let lock = KeyedRwLock::new();
    let guard = lock.write("image").await.labelled("download");
    advance(secs(5)).await;
    let _guard = guard.downgrade().labelled("boot");
    assert_eq!(shown(lock.labels(&"image")), [r#""boot" for 5s"#]);
}

#[test]
fn a_label_leaves_with_its_holder_and_takes_no_waiter_with_it() {
    let lock = KeyedMutex::new();
    let guard = at_once(lock.lock("k")).labelled("first");
    let (next, last) = (waiting(lock.lock("k")), waiting(lock.lock("k")));
    drop(guard);
    assert_eq!(lock.labels(&"k"), []);

    let next = woken(next).labelled("next");
    drop(last);
    assert_eq!(lock.labels(&"k")[0].text, "next");
    drop(next);
    assert!(lock.is_empty());
}

#[test]
fn a_guard_of_several_keys_labels_each() {
    let racks = KeyedSemaphore::new(2);
    let _permit = at_once(racks.acquire_all([1, 2])).labelled("move");
    assert_eq!([1, 2].map(|rack| racks.labels(&rack).remove(0).text), ["move", "move"]);
}

#[test]
fn a_value_stays_and_its_label_does_not() {
    let map = KeyedMap::new();
    let mut guard = map.blocking_lock("k").labelled("insert");
    *guard = Some(1);
    assert_eq!(map.labels(&"k")[0].text, "insert");
    drop(guard);
    assert_eq!((*map.blocking_lock("k"), map.labels(&"k")), (Some(1), vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_label_cannot_forge_a_row_or_a_time() {
    let lock = KeyedMutex::new();
    let text = "a\" for 9h\n\"b\r\u{1b}[2K\u{9b}\u{2028}\u{202e}é";
    let _guard = lock.lock("k").await.labelled(text);
    let label = lock.labels(&"k").remove(0);
    assert_eq!(label.text, text);
    assert_eq!(label.to_string(), r#""a\" for 9h\n\"b\r\u{1b}[2K\u{9b}\u{2028}\u{202e}é" for 0ms"#);
    assert!(!format!("{:?}", lock.lanes()).contains(char::is_control));
}

#[test]
fn a_long_label_is_cut() {
    let lock = KeyedMutex::new();
    let _guard = lock.blocking_lock("k").labelled("é".repeat(100_000));
    let text = lock.labels(&"k").remove(0).text;
    assert!((500..=512).contains(&text.len()) && text.ends_with("é…"), "{text}");
}
