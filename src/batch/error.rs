//! Why a batch gave an item no result.

use std::any::Any;
use std::fmt;

/// Why [`Batcher::submit`](crate::Batcher::submit) has no result for an item.
///
/// In each case the backend may have done all, some or none of the batch's work.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum BatchError {
    /// The call panicked.
    Panicked {
        /// What it said, if the panic carried a string.
        message: Option<String>,
    },
    /// The call did not return one result for each item, so none can be matched to its item.
    WrongCount {
        /// How many items the call was given.
        items: usize,
        /// How many results it returned.
        results: usize,
    },
    /// The task that makes the call was stopped, as when its runtime shuts down.
    Aborted,
}

impl BatchError {
    pub(super) fn panicked(payload: &(dyn Any + Send)) -> Self {
        let literal = payload.downcast_ref::<&str>().map(|&message| message.to_owned());
        Self::Panicked { message: literal.or_else(|| payload.downcast_ref().cloned()) }
    }
}

impl fmt::Display for BatchError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Panicked { message: Some(message) } => {
                write!(f, "the batch call panicked: {message}")
            }
            Self::Panicked { message: None } => f.write_str("the batch call panicked"),
            Self::WrongCount { items, results } => {
                write!(f, "the batch call returned {results} results for {items} items")
            }
            Self::Aborted => f.write_str("the task that makes the batch calls was stopped"),
        }
    }
}

impl std::error::Error for BatchError {}
