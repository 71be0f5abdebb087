//! Asks the server for events that are past.

use std::ops::ControlFlow;
use std::time::Duration;

use futures::TryStreamExt;
use kube::Resource;
use kube::api::WatchParams;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::collection::Collection;
use super::parse::{Line, Parsed};
use super::reply::{malformed, no_reply};

/// Gives `visit` each event after `revision`, and whether it is a delete, as far as the server has them.
pub async fn history<T: Resource + DeserializeOwned>(
    collection: &Collection,
    revision: u64,
    deadline: Duration,
    mut visit: impl FnMut(Parsed<T>, bool) -> ControlFlow<()>,
) -> kube::Result<()> {
    let replay = async {
        // The server sends its history at once, and does not say where that ends.
        let (params, after) = (WatchParams::default().timeout(1), revision.to_string());
        let mut lines = collection.watch::<T>(params, Some(&after), deadline).await?;
        while let Some(text) = lines.try_next().await.map_err(kube::Error::ReadEvents)? {
            let Line { r#type, object } =
                serde_json::from_str(&text).map_err(|error| malformed(&error))?;
            let is_delete = match &*r#type {
                "ADDED" | "MODIFIED" => false,
                "DELETED" => true,
                "ERROR" => return Err(kube::Error::Api(object.status(&text))),
                _ => continue,
            };
            if visit(object.parse(&text), is_delete).is_break() {
                break;
            }
        }
        Ok(())
    };
    timeout(deadline, replay).await.unwrap_or_else(|_| Err(no_reply(deadline)))
}
