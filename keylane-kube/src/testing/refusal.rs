//! The server's answers other than success.

use std::fmt::Display;

use serde_json::json;

#[derive(Debug)]
pub(super) struct Refusal {
    pub code: u16,
    pub reason: &'static str,
    pub message: String,
}

impl Refusal {
    pub fn new(code: u16, message: impl Display) -> Self {
        let reason = match code {
            400 => "BadRequest",
            401 => "Unauthorized",
            403 => "Forbidden",
            404 => "NotFound",
            405 => "MethodNotAllowed",
            409 => "Conflict",
            410 => "Expired",
            415 => "UnsupportedMediaType",
            422 => "Invalid",
            429 => "TooManyRequests",
            503 => "ServiceUnavailable",
            504 => "Timeout",
            _ => "InternalError",
        };
        Self { code, reason, message: message.to_string() }
    }

    /// A failure that kube-apiserver does not classify, and so reports as a 500 with no reason.
    pub fn unclassified(message: impl Display) -> Self {
        Self { reason: "", ..Self::new(500, message) }
    }

    /// For all that kube-apiserver would serve, and this server cannot imitate. It is logged too,
    /// because an operator may retry a failed request without a word.
    pub fn unsupported(what: impl Display) -> Self {
        let refusal = Self::new(400, format!("the API server in memory does not support {what}"));
        tracing::warn!(message = ?refusal.message);
        refusal
    }

    pub fn status(&self) -> String {
        let Self { code, reason, message } = self;
        let status = json!({
            "kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure",
            "code": code, "reason": reason, "message": message,
        });
        status.to_string()
    }
}

/// Refuses an object as invalid unless the rule `holds`.
pub(super) fn require(
    holds: bool,
    field: impl Display,
    fault: impl Display,
) -> Result<(), Refusal> {
    if holds { Ok(()) } else { Err(Refusal::new(422, format!("{field}: {fault}"))) }
}
