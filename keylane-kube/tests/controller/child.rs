//! Runs a part of a test in a process of its own, which can be killed or signalled.

use std::process::Stdio;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::process::{Child, Command};

const ORDERS: &str = "KEYLANE_TEST_CHILD";

/// Starts the calling test again in a new process, where [`orders`] returns what is given here.
pub fn spawn(orders: &impl Serialize) -> Child {
    let thread = std::thread::current();
    let test = thread.name().expect("the harness names each thread after its test");
    Command::new(std::env::current_exe().unwrap())
        .args([test, "--exact", "--include-ignored", "--nocapture"])
        .env(ORDERS, serde_json::to_string(orders).unwrap())
        .stdout(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .unwrap()
}

pub fn orders<T: DeserializeOwned>() -> Option<T> {
    std::env::var(ORDERS).ok().map(|json| serde_json::from_str(&json).unwrap())
}
