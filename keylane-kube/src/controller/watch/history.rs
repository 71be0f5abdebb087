//! Asks the server for events that are past.

use std::ops::ControlFlow;
use std::time::Duration;

use futures::TryStreamExt;
use kube::Resource;
use kube::api::WatchParams;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::collection::Collection;
use super::parse::Parsed;
use super::reader::{Line, read_line};
use super::reply::no_reply;

/// Gives `visit` each event after `revision`, and whether it is a delete, as far as the server has
/// them.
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
            let flow = match read_line(&text)? {
                Line::Change { object, is_delete, .. } => visit(object, is_delete),
                Line::Error(object) => return Err(kube::Error::Api(object.status())),
                Line::Bookmark(_) | Line::Nothing => continue,
            };
            if flow.is_break() {
                break;
            }
        }
        Ok(())
    };
    timeout(deadline, replay).await.unwrap_or_else(|_| Err(no_reply(deadline)))
}
