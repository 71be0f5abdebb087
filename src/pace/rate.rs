//! A budget of requests over time.

/// A budget of requests over time.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rate;
