//! A small operator, which gives each tenant one Secret under a finalizer.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use keylane_kube::testing::Trial;
use keylane_kube::{Action, Controller, finalizer, track_writes};
use kube::api::{DeleteParams, ListParams, Patch, PatchParams};
use kube::runtime::finalizer::{Error, Event};
use kube::{Api, Client, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, from_value, json};

pub fn api<K>(client: &Client) -> Api<K>
where
    K: kube::Resource<DynamicType = (), Scope = kube::core::NamespaceResourceScope>,
{
    Api::namespaced(client.clone(), "lab")
}

pub fn named<K: DeserializeOwned>(name: &str) -> K {
    from_value(json!({"metadata": {"name": name}})).unwrap()
}

pub async fn set_data(client: &Client, name: &str, data: Value) -> kube::Result<ConfigMap> {
    api(client).patch(name, &PatchParams::default(), &Patch::Merge(json!({"data": data}))).await
}

/// A careless one does not look for a Secret that it has made and not yet named.
pub async fn provide(tenant: &ConfigMap, client: &Client, is_careful: bool) -> kube::Result<()> {
    if tenant.data.is_some() {
        return Ok(());
    }
    let (name, secrets) = (tenant.name_any(), api::<Secret>(client));
    let own = ListParams::default().labels(&format!("tenant={name}"));
    let found = if is_careful { secrets.list(&own).await?.items.pop() } else { None };
    let new = json!({"metadata": {"generateName": format!("{name}-"), "labels": {"tenant": name}}});
    let secret = match found {
        Some(secret) => secret,
        None => secrets.create(&Default::default(), &from_value(new).unwrap()).await?,
    };
    set_data(client, &name, json!({"secret": secret.name_any()})).await.map(drop)
}

pub async fn operator(client: Client, is_careful: bool) -> Result<(), keylane_kube::Error> {
    let reconcile = move |tenant: Arc<ConfigMap>, client: Arc<Client>| async move {
        let own = ListParams::default().labels(&format!("tenant={}", tenant.name_any()));
        let result: Result<_, Error<kube::Error>> =
            finalizer(&api(&client), "example.com/tenant", tenant, async |event| {
                match event {
                    Event::Apply(tenant) => provide(&tenant, &client, is_careful).await?,
                    Event::Cleanup(_) => {
                        _ = api::<Secret>(&client)
                            .delete_collection(&DeleteParams::default(), &own)
                            .await?;
                    }
                }
                Ok(Action::done())
            })
            .await;
        result
    };
    let client = track_writes(client);
    Controller::builder(api(&client), Default::default())
        .build()?
        .run(reconcile, Arc::new(client))
        .await
}

pub async fn create_and_delete(trial: &Trial, count: usize) {
    let tenants = api::<ConfigMap>(&trial.client());
    for number in 0..count {
        tenants.create(&Default::default(), &named(&format!("shop-{number}"))).await.unwrap();
    }
    trial.settle().await;
    tenants.delete("shop-0", &DeleteParams::default()).await.unwrap();
}
