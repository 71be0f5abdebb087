//! What the operator serves over HTTP. None of it changes anything.

use std::fmt::Write;
use std::sync::Arc;

use axum::Router;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::get;
use keylane_kube::{Handle, Health};
use metrics_exporter_prometheus::PrometheusHandle;

type Handles = State<Arc<[Handle]>>;

pub fn router(handles: Vec<Handle>, metrics: PrometheusHandle) -> Router {
    Router::new()
        .route("/healthz", get(async |handles| probe(handles, Health::is_live)))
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
