//! The simulated kind, and the user who creates, edits and deletes its objects.

use fastrand::Rng;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams};
use kube::{Api, CustomResource};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::scenario::{Scenario, up_to};

pub const NAMESPACE: &str = "lab";

/// Has to run once for each version of its spec.
#[derive(CustomResource, Clone, Debug, Deserialize, Serialize)]
#[kube(group = "keylane.example", version = "v1", kind = "Job", namespaced)]
#[kube(status = "JobStatus", schema = "disabled")]
pub struct JobSpec {
    pub version: u64,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct JobStatus {
    /// It counts against the limit.
    pub running: bool,
    /// The version that last ran.
    pub done: u64,
}

impl Job {
    pub fn is_running(&self) -> bool {
        self.status.as_ref().is_some_and(|status| status.running)
    }

    pub fn is_done(&self) -> bool {
        self.status.as_ref().is_some_and(|it| !it.running && it.done == self.spec.version)
    }
}

/// Ends with an edit of every job, which only a controller that has recovered can act on.
pub async fn use_jobs(jobs: Api<Job>, scenario: Scenario, mut rng: Rng) {
    let end = Instant::now() + scenario.duration;
    let name = |number| format!("job-{number}");
    let create = async |name: &str| {
        jobs.create(&PostParams::default(), &Job::new(name, JobSpec { version: 1 })).await.unwrap();
    };
    let edit = async |name: &str, version: u64| {
        let patch = Patch::Merge(json!({"spec": {"version": version}}));
        jobs.patch(name, &PatchParams::default(), &patch).await.is_ok()
    };
    for number in 0..scenario.jobs {
        create(&name(number)).await;
    }
    for version in 2.. {
        sleep(up_to(scenario.lease / 3, &mut rng)).await;
        if Instant::now() >= end {
            break;
        }
        let (choice, edits) =
            if scenario.has_hot_jobs { (2, 0..=1) } else { (scenario.jobs, 0..=0) };
        let name = name(rng.usize(..choice));
        if edits.contains(&rng.u8(..3)) && edit(&name, version).await {
            continue;
        }
        let existed = jobs.delete(&name, &DeleteParams::default()).await.is_ok();
        if !existed || rng.u8(..4) > 0 {
            create(&name).await;
        }
    }
    for number in 0..scenario.jobs {
        edit(&name(number), u64::from(u32::MAX)).await;
    }
}
