//! Builds the replica against the last release, from this repository's history.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

const COMMIT: &str = "6530d523ea5d2ded289e76d4cdd26dcc74a59adb";

const MAIN: &str = r#"//! A replica for the test of upgrades.
#[path = "../../tests/support/mod.rs"]
mod support;
mod replica;
#[tokio::main]
async fn main() {
    replica::become_replica_if_spawned().await;
}
"#;

/// The path of the program.
pub static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let scratch = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let (tree, target) = (scratch.join(COMMIT), scratch.parent().unwrap());
    let example = tree.join("keylane-kube/examples/released_replica");
    fs::create_dir_all(&example).unwrap();
    unpack(&tree);
    for (name, text) in [("main.rs", MAIN), ("replica.rs", include_str!("replica.rs"))] {
        // Cargo goes by the time of the last write.
        if !fs::read_to_string(example.join(name)).is_ok_and(|old| old == text) {
            fs::write(example.join(name), text).unwrap();
        }
    }
    // With the same target folder, only the two crates themselves are compiled again.
    let mut cargo = Command::new(env!("CARGO"));
    // These describe this test's package. Build scripts watch them, and would all run again.
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    for name in names.filter(|it| it.starts_with("CARGO_PKG_") || it.starts_with("CARGO_MANIFEST_"))
    {
        cargo.env_remove(name);
    }
    cargo.args(["build", "--locked", "-p", "keylane-kube", "--example", "released_replica"]);
    let built = cargo.arg("--target-dir").arg(target).current_dir(&tree).status().unwrap();
    assert!(built.success(), "the replica does not compile against {COMMIT}");
    target.join("debug/examples/released_replica")
});

fn unpack(tree: &Path) {
    let mut git = Command::new("git");
    git.args(["archive", COMMIT]).current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    let mut git = git.stdout(Stdio::piped()).spawn().expect("git is installed");
    let archive = git.stdout.take().unwrap();
    let unpacked = Command::new("tar").arg("-x").current_dir(tree).stdin(archive).status().unwrap();
    assert!(git.wait().unwrap().success(), "this clone lacks {COMMIT}: fetch it");
    assert!(unpacked.success());
}
