//! Durations serialize as a number of seconds, which any reader of JSON can hold and compare.

use std::time::Duration;

use serde::{Serialize, Serializer};

pub(crate) fn serialize<D, S>(duration: &D, serializer: S) -> Result<S::Ok, S::Error>
where
    D: Copy + Into<Option<Duration>>,
    S: Serializer,
{
    (*duration).into().as_ref().map(Duration::as_secs_f64).serialize(serializer)
}
