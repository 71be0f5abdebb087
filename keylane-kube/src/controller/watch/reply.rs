//! Sends a list or a watch, and hands over its reply as text.
//!
//! kube's own methods would parse it whole, log it whole if that fails, and hide a `Retry-After`.

use std::io;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{AsyncBufReadExt, StreamExt, TryStreamExt};
use http::header::{ACCEPT_ENCODING, HeaderValue};
use http::{Request, Response};
use http_body_util::BodyExt;
use kube::Client;
use kube::client::Body;
use kube::core::Status;

use crate::panics::one_line;
use crate::retry_after::{LONGEST_WAIT, retry_after};

pub type Lines = BoxStream<'static, io::Result<String>>;

/// The text of a whole reply.
pub async fn text(client: &Client, request: Request<Vec<u8>>) -> kube::Result<String> {
    text_of(send(client, request).await?).await
}

/// The lines of a reply, as they come.
pub async fn lines(client: &Client, mut request: Request<Vec<u8>>) -> kube::Result<Lines> {
    // kube's client cannot decompress a stream that is compressed event by event.
    request.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    let chunks = send(client, request).await?.into_body().into_data_stream();
    Ok(chunks.map_err(io::Error::other).into_async_read().lines().boxed())
}

/// A refusal becomes a `Status` with the code and the `Retry-After` of the reply, whatever its
/// body.
async fn send(client: &Client, request: Request<Vec<u8>>) -> kube::Result<Response<Body>> {
    let response = client.send(request.map(Body::from)).await?;
    let (code, wait) = (response.status(), retry_after(response.headers()));
    if code.is_success() {
        return Ok(response);
    }
    let text = text_of(response).await.unwrap_or_default();
    let status = serde_json::from_str(&text).ok().filter(|it: &Status| !it.message.is_empty());
    let mut status = status.unwrap_or_else(|| Status::failure(&one_line(&text), code.as_str()));
    status.code = code.as_u16();
    if let Some(wait) = wait {
        // `StatusDetails` has no constructor.
        let causes = status.details.map(|details| details.causes).unwrap_or_default();
        let details = serde_json::json!({"retryAfterSeconds": wait.as_secs(), "causes": causes});
        status.details = serde_json::from_value(details).ok();
    }
    Err(kube::Error::Api(status.boxed()))
}

async fn text_of(response: Response<Body>) -> kube::Result<String> {
    let bytes = response.into_body().collect_bytes().await?;
    let mend = |error: std::string::FromUtf8Error| String::from_utf8_lossy(error.as_bytes()).into();
    Ok(String::from_utf8(bytes.into()).unwrap_or_else(mend))
}

/// How long `status` asks its client to wait.
pub fn wait_asked_by(status: &Status) -> Duration {
    let seconds = status.details.as_ref().map_or(0, |details| details.retry_after_seconds);
    Duration::from_secs(seconds.into()).min(LONGEST_WAIT)
}

pub fn no_reply(waited: Duration) -> kube::Error {
    kube::Error::Service(format!("no reply in {waited:?}").into())
}
