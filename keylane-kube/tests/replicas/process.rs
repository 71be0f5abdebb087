//! A replica in a process of its own, which is this program run again.

use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use super::operator::{Order, REPORT, Settings, operate};
use crate::support::PATIENCE;

const ROLE: &str = "KEYLANE_TEST_REPLICA";

/// In a replica's process, runs the replica and exits. Elsewhere it does nothing.
pub async fn become_replica_if_spawned() {
    if let Ok(role) = std::env::var(ROLE) {
        let (name, settings) = serde_json::from_str(&role).unwrap();
        operate(name, settings).await;
        std::process::exit(0);
    }
}

pub struct Process {
    pub name: String,
    child: Child,
    orders: ChildStdin,
    output: Lines<BufReader<ChildStdout>>,
    unread: Vec<String>,
}

impl Process {
    pub fn spawn(name: &str, settings: &Settings) -> Self {
        // The test harness names each thread after its test. A benchmark ignores the arguments.
        let test = std::thread::current().name().unwrap().to_owned();
        let mut child = Command::new(std::env::current_exe().unwrap())
            .args([&test, "--exact", "--include-ignored", "--nocapture"])
            .env(ROLE, serde_json::to_string(&(name, settings)).unwrap())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let orders = child.stdin.take().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap()).lines();
        Self { name: name.to_owned(), child, orders, output, unread: Vec::new() }
    }

    /// Returns once the replica has taken the order in.
    pub async fn order(&mut self, order: Order) {
        let line = serde_json::to_string(&order).unwrap() + "\n";
        self.orders.write_all(line.as_bytes()).await.unwrap();
        if let Order::ShutDown = order {
            let exit = tokio::time::timeout(PATIENCE, self.child.wait()).await;
            assert!(exit.expect("the replica exits").unwrap().success());
        } else {
            self.report("done").await;
        }
    }

    /// Waits for the report that starts with `word`, and returns the rest of it.
    pub async fn report(&mut self, word: &str) -> String {
        loop {
            if let Some(at) = self.unread.iter().position(|report| report.starts_with(word)) {
                return self.unread.remove(at)[word.len()..].trim().to_owned();
            }
            let line = tokio::time::timeout(PATIENCE, self.output.next_line()).await;
            let line = line.expect("the replica reports").unwrap().expect("the replica lives");
            self.unread.extend(line.split_once(REPORT).map(|(_, report)| report.to_owned()));
        }
    }

    pub async fn signal(&self, signal: &str) {
        let pid = self.child.id().expect("the replica lives").to_string();
        let sent = Command::new("kill").args(["-s", signal, &pid]).status().await;
        assert!(sent.unwrap().success());
    }
}

/// Takes the replica called `name` out of `fleet`.
pub fn take(fleet: &mut Vec<Process>, name: &str) -> Process {
    fleet.remove(fleet.iter().position(|process| process.name == name).unwrap())
}

pub async fn order_all(fleet: &mut [Process], order: Order) {
    for process in fleet {
        process.order(order).await;
    }
}
