//! The verdict, from every write that etcd committed and every request that the server logged.

use std::collections::{BTreeMap, HashMap, HashSet};

use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use sha2::{Digest, Sha256};

use super::state::{replica_of, roster, writer};
use crate::support::{Host, Namespace, Phase, Revision, peak_provisioning};

pub struct Records {
    hosts: Vec<Revision<Host>>,
    leases: Vec<Revision<Lease>>,
    namespace: Namespace,
}

impl Records {
    pub async fn read(namespace: &Namespace) -> Self {
        let (hosts, leases) = (namespace.history().await, namespace.history().await);
        Self { hosts, leases, namespace: namespace.clone() }
    }

    pub fn assert_peak_provisioning_is(&self, limit: usize) {
        assert_eq!(peak_provisioning(&self.hosts), limit, "the most hosts provisioning at once");
    }

    /// Each of `count` hosts went from new through provisioning to ready, and took no other step.
    pub fn assert_all_ended_ready(&self, count: usize) {
        let mut lives = HashMap::<_, Vec<_>>::new();
        for write in &self.hosts {
            lives.entry(write.object.name_any()).or_default().push(write.object.phase());
        }
        assert_eq!(lives.len(), count);
        for (host, life) in lives {
            assert_eq!(life, [Phase::New, Phase::Provisioning, Phase::Ready], "the life of {host}");
        }
    }

    /// No shard ever had two owners, and each write came from the owner of its host at the time.
    pub fn assert_only_shard_owners_wrote(&self) {
        let mut owners = BTreeMap::new();
        for write in self.leases.iter().filter(|it| it.object.name_any() == "hosts.shards") {
            let mut owner_of = HashMap::new();
            for (replica, shards) in roster(&write.object) {
                for shard in shards {
                    let rival = owner_of.insert(shard, replica.clone());
                    assert_eq!(rival, None, "{replica} also had shard {shard} at {}", write.number);
                }
            }
            owners.insert(write.number, owner_of);
        }
        self.assert_only_owners_wrote(|host, revision| {
            let shard = Sha256::digest(format!("{}/{}", self.namespace.name, host.name_any()))[0];
            owners.range(..revision).next_back()?.1.get(&shard).cloned()
        });
    }

    /// Each write came from the leader at the time.
    pub fn assert_only_leaders_wrote(&self) {
        let terms = self.leases.iter().filter(|it| it.object.name_any().starts_with("hosts.term."));
        let leader = |write: &Revision<Lease>| {
            let holder = write.object.spec.as_ref()?.holder_identity.as_deref();
            holder.filter(|_| !write.deleted).map(replica_of)
        };
        let leaders: BTreeMap<_, _> = terms.map(|write| (write.number, leader(write))).collect();
        self.assert_only_owners_wrote(|_, revision| {
            leaders.range(..revision).next_back()?.1.clone()
        });
    }

    fn assert_only_owners_wrote(&self, owner_at: impl Fn(&Host, u64) -> Option<String>) {
        let mut last_signed = HashMap::new();
        for Revision { number, object: host, .. } in &self.hosts {
            let Some(writer) = writer(host) else { continue };
            let name = host.name_any();
            let owner = owner_at(host, *number);
            assert_eq!(owner.as_deref(), Some(writer), "the owner of {name} at {number}");

            let token = host.status.as_ref().unwrap().fencing_token.unwrap();
            if let Some((last_writer, last)) = last_signed.insert(name.clone(), (writer, token)) {
                let grew = token > last || token == last && writer == last_writer;
                assert!(
                    grew,
                    "{name} had token {last} from {last_writer}, then {token} from {writer}"
                );
            }
        }
    }

    /// The server refused one write by `replica` for its token, and `host` never showed it.
    pub fn assert_fenced_off(&self, replica: &str, host: &str) {
        let user_agent = format!("replica-{replica}");
        let requests = self.namespace.requests().into_iter();
        let refused = requests.filter(|it| it.user_agent == user_agent && it.code == 422);
        assert_eq!(refused.count(), 1, "writes by {replica} that were fenced off");
        assert!(!self.writers_of(host).contains(&replica), "{replica} wrote to {host}");
    }

    pub fn writers_of(&self, host: &str) -> Vec<&str> {
        let writes = self.hosts.iter().filter(|write| write.object.name_any() == host);
        writes.filter_map(|write| writer(&write.object)).collect()
    }

    pub fn writers(&self) -> HashSet<&str> {
        self.hosts.iter().filter_map(|write| writer(&write.object)).collect()
    }
}
