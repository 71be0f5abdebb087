//! What the operator serves over HTTP. None of it changes anything.

use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::get;
use keylane_kube::{Handle, Health};
use metrics_exporter_prometheus::PrometheusHandle;

/// A restart rarely mends a watch or a Lease, so it is the last resort.
const RESTART_AFTER: Duration = Duration::from_secs(600);

type Handles = State<Arc<[Handle]>>;

pub fn router(handles: Vec<Handle>, metrics: PrometheusHandle) -> Router {
    let is_live =
        |health: &Health| health.failing_requests.iter().all(|it| it.duration < RESTART_AFTER);
    Router::new()
        .route("/healthz", get(async move |handles| probe(handles, is_live)))
        .route("/readyz", get(async |handles| probe(handles, Health::is_ready)))
        .route("/metrics", get(async move || metrics.render()))
        .route("/explain", get(explain_all))
        .route("/explain/{controller}/{namespace}/{name}", get(explain))
        .with_state(handles.into())
}

fn probe(State(handles): Handles, passes: fn(&Health) -> bool) -> (StatusCode, String) {
    let (mut code, mut body) = (StatusCode::OK, String::new());
    for handle in handles.iter() {
        let health = handle.health();
        if !passes(&health) {
            code = StatusCode::SERVICE_UNAVAILABLE;
        }
        _ = writeln!(body, "{}: {health}", handle.name());
    }
    (code, body)
}

async fn explain_all(State(handles): Handles) -> String {
    handles.iter().map(|handle| format!("{}\n\n", handle.snapshot())).collect()
}

async fn explain(
    State(handles): Handles,
    Path((controller, namespace, name)): Path<(String, String, String)>,
) -> Result<String, StatusCode> {
    let handle = handles.iter().find(|it| it.name() == controller).ok_or(StatusCode::NOT_FOUND)?;
    let key = handle.find(Some(&namespace), &name).ok_or(StatusCode::NOT_FOUND)?;
    Ok(match handle.explain(&key) {
        Some(explanation) => format!("{explanation}\n"),
        None => format!("owed no run on this replica, which is {}\n", handle.health()),
    })
}
