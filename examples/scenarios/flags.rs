//! Parsers for the values of flags. What they let through, every scenario can run.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use clap::Parser;

const MOST: u32 = 1_000_000;
const LONGEST: Duration = Duration::from_secs(30 * 24 * 60 * 60);

/// A scenario's flags when none is given: the numbers of the incident.
pub fn defaults<F: Parser>() -> F {
    F::parse_from(["scenarios"])
}

pub fn count(text: &str) -> Result<u32, String> {
    whole_number(text, 1..=MOST)
}

pub fn count_or_zero(text: &str) -> Result<u32, String> {
    whole_number(text, 0..=MOST)
}

fn whole_number(text: &str, range: RangeInclusive<u32>) -> Result<u32, String> {
    let number = text.parse().ok().filter(|number| range.contains(number));
    number.ok_or_else(|| format!("must be a whole number from {} to {MOST}", range.start()))
}

pub fn factor(text: &str) -> Result<f64, String> {
    let factor = text.parse().ok().filter(|factor| (0.0..=100.0).contains(factor));
    factor.ok_or_else(|| "must be a number from 0 to 100".to_owned())
}

pub fn time(text: &str) -> Result<Duration, String> {
    let time = time_or_zero(text)?;
    if time.is_zero() { Err("must be longer than zero".to_owned()) } else { Ok(time) }
}

pub fn time_or_zero(text: &str) -> Result<Duration, String> {
    let time = humantime::parse_duration(text)
        .map_err(|error| format!("must be a time such as 100ms, 30s or 2h ({error})"))?;
    if time > LONGEST {
        return Err(format!("must be at most {}", humantime::format_duration(LONGEST)));
    }
    if time.subsec_nanos() % 1_000_000 != 0 {
        return Err("must be whole milliseconds, as tokio's timers are".to_owned());
    }
    Ok(time)
}

/// How many reconciles run at once.
#[derive(Clone, Copy, PartialEq)]
pub struct Concurrency(pub usize);

impl Concurrency {
    pub const UNBOUNDED: Self = Self(usize::MAX);
}

pub fn concurrency(text: &str) -> Result<Concurrency, String> {
    if text == "unbounded" {
        return Ok(Concurrency::UNBOUNDED);
    }
    let workers = count(text).map_err(|error| format!("{error}, or `unbounded`"))?;
    Ok(Concurrency(workers as usize))
}

impl fmt::Display for Concurrency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::UNBOUNDED { f.write_str("unbounded") } else { self.0.fmt(f) }
    }
}
