//! A budget of requests over time, and the meter that counts against it.

mod bucket;
mod budget;
mod meter;
mod window;

pub use self::budget::Rate;
pub(crate) use self::meter::Meter;
