//! The servers that `test-cluster` starts, and clients that reach those alone.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use kube::api::ListParams;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

use super::host::install;
use super::{Host, Namespace, eventually};

/// An API server that accepts `Host`s.
pub struct Cluster {
    folder: PathBuf,
    script: Option<Script>,
}

/// `test-cluster --serve`, which cleans up when its input closes, however the test ends.
struct Script {
    process: Child,
    replies: Lines<BufReader<ChildStdout>>,
}

impl Script {
    async fn reply(&mut self) -> String {
        self.replies.next_line().await.unwrap().expect("test-cluster --serve ended early")
    }
}

impl Cluster {
    /// The server that all tests of this run share.
    pub async fn shared() -> Self {
        Self { folder: shared_folder(), script: None }.with_hosts().await
    }

    /// A server for this test alone, which it may stop and start.
    pub async fn private() -> Self {
        let mut process = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/test-cluster"))
            .arg("--serve")
            .env("TMPDIR", shared_folder())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("test-cluster starts");
        let replies = BufReader::new(process.stdout.take().unwrap()).lines();
        let mut script = Script { process, replies };
        Self { folder: script.reply().await.into(), script: Some(script) }.with_hosts().await
    }

    async fn with_hosts(self) -> Self {
        // Tests race to install the definition, and the losers may see a conflict.
        let client = self.client().await;
        eventually("Host is installed", async || {
            let installed = install::<Host>(client.clone()).await;
            installed.inspect_err(|error| eprintln!("installing Host: {error}")).is_ok()
        })
        .await;
        self
    }

    /// The kubeconfig to hand to a child process, which reads it with [`config_from`].
    pub fn kubeconfig(&self) -> PathBuf {
        self.folder.join("kubeconfig")
    }

    /// The settings of a client that may do anything.
    pub async fn config(&self) -> Config {
        config_from(&self.kubeconfig()).await
    }

    /// A client that may do anything.
    pub async fn client(&self) -> Client {
        self.config().await.try_into().unwrap()
    }

    /// Creates a namespace whose name starts with `prefix`.
    pub async fn namespace(&self, prefix: &str) -> Namespace {
        Namespace::create(self.client().await, self.folder.clone(), prefix).await
    }

    /// Kills the API server of a private cluster. etcd keeps running.
    pub async fn stop_api_server(&mut self) {
        self.command("stop\n").await;
    }

    /// Starts it again on the same port, and waits until it is ready. A watch that resumes from
    /// before a later write gets 410 Gone, and has to list again.
    pub async fn start_api_server(&mut self) {
        self.command("start\n").await;
        // Custom resources may be served a moment after the server calls itself ready.
        let hosts = Api::<Host>::all(self.client().await);
        let first = ListParams::default().limit(1);
        eventually("hosts are served", async || hosts.list(&first).await.is_ok()).await;
    }

    /// Stops and starts the API server of a private cluster.
    pub async fn restart_api_server(&mut self) {
        self.stop_api_server().await;
        self.start_api_server().await;
    }

    async fn command(&mut self, line: &str) {
        let script = self.script.as_mut().expect("only Cluster::private() may be restarted");
        script.process.stdin.as_mut().unwrap().write_all(line.as_bytes()).await.unwrap();
        script.reply().await;
    }
}

/// Reads this one kubeconfig, and refuses a server that is not on loopback.
pub async fn config_from(kubeconfig: &Path) -> Config {
    let file = Kubeconfig::read_from(kubeconfig).expect("the test cluster's kubeconfig");
    let mut config =
        Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await.unwrap();
    assert_eq!(config.cluster_url.host(), Some("127.0.0.1"), "tests stay on loopback");
    config.proxy_url = None;
    config
}

fn shared_folder() -> PathBuf {
    let folder = std::env::var_os("KEYLANE_TEST_CLUSTER");
    folder.expect("this needs an API server: run it through keylane-kube/test-cluster").into()
}
