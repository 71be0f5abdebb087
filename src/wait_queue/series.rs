//! What a named throttle or adaptive limit reports. Without a name, or without the feature `metrics`,
//! every series here does nothing.
//!
//! No series is labelled by a key, so their number does not grow with the keys.

#[cfg(not(feature = "metrics"))]
use self::off as backend;
#[cfg(feature = "metrics")]
use self::on as backend;
use crate::time::{Clock, Tick};

/// A name and its description.
type Series = (&'static str, &'static str);

#[cfg(feature = "metrics")]
mod on {
    pub(super) use metrics::{Counter, Gauge, Histogram};

    use super::Series;

    pub(super) fn counter(
        (series, help): Series,
        name: &str,
        result: Option<&'static str>,
    ) -> Option<Counter> {
        metrics::describe_counter!(series, help);
        let mut labels = vec![metrics::Label::new("name", name.to_owned())];
        labels.extend(result.map(|result| metrics::Label::new("result", result)));
        Some(metrics::counter!(series, labels))
    }

    pub(super) fn gauge((series, help): Series, name: &str) -> Option<Gauge> {
        metrics::describe_gauge!(series, help);
        Some(metrics::gauge!(series, "name" => name.to_owned()))
    }

    pub(super) fn histogram((series, help): Series, name: &str) -> Option<Histogram> {
        metrics::describe_histogram!(series, help);
        Some(metrics::histogram!(series, "name" => name.to_owned()))
    }
}

#[cfg(not(feature = "metrics"))]
mod off {
    pub(super) use {Never as Counter, Never as Gauge, Never as Histogram};

    use super::Series;

    pub(super) enum Never {}

    impl Never {
        pub(super) fn increment<T>(&self, _: T) {}
        pub(super) fn record(&self, _: f64) {}
    }

    pub(super) fn counter(_: Series, _: &str, _: Option<&'static str>) -> Option<Never> {
        None
    }

    pub(super) fn gauge(_: Series, _: &str) -> Option<Never> {
        None
    }

    pub(super) use gauge as histogram;
}

/// Registers series with the recorder that is installed now, under the label `name`.
#[derive(Clone, Copy)]
pub(crate) struct Reporter<'a>(pub(crate) Option<&'a str>);

impl Reporter<'_> {
    pub(crate) fn counter(self, series: Series, result: Option<&'static str>) -> Counter {
        Counter(self.0.and_then(|name| backend::counter(series, name, result)))
    }

    pub(crate) fn gauge(self, series: Series) -> Gauge {
        Gauge(self.0.and_then(|name| backend::gauge(series, name)))
    }

    pub(crate) fn waits(self, waiters: Series, seconds: Series) -> WaitSeries {
        let seconds = self.0.and_then(|name| backend::histogram(seconds, name));
        WaitSeries { waiters: self.gauge(waiters), seconds }
    }
}

pub(crate) struct Counter(Option<backend::Counter>);

impl Counter {
    #[inline]
    pub(crate) fn count(&self) {
        if let Some(counter) = &self.0 {
            counter.increment(1);
        }
    }
}

/// A sum over keys, and over namesakes. Each adds its own part, and takes it away again.
pub(crate) struct Gauge(Option<backend::Gauge>);

impl Gauge {
    #[inline]
    pub(crate) fn change(&self, from: usize, to: usize) {
        // Parts this small add up exactly in an `f64`.
        let exact = |part: usize| f64::from(u32::try_from(part).unwrap_or(u32::MAX));
        if let Some(gauge) = self.0.as_ref().filter(|_| from != to) {
            gauge.increment(exact(to) - exact(from));
        }
    }
}

pub(crate) struct WaitSeries {
    waiters: Gauge,
    seconds: Option<backend::Histogram>,
}

impl WaitSeries {
    /// Counts a waiter until the result is dropped, and then records its wait, served or not.
    pub(crate) fn begin<'a>(&'a self, clock: &'a Clock) -> Option<Waiting<'a>> {
        self.seconds.as_ref()?;
        self.waiters.change(0, 1);
        Some(Waiting { series: self, clock, since: clock.now() })
    }
}

pub(crate) struct Waiting<'a> {
    series: &'a WaitSeries,
    clock: &'a Clock,
    since: Tick,
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.series.waiters.change(1, 0);
        if let Some(seconds) = &self.series.seconds {
            seconds.record(self.clock.now().since(self.since).as_secs_f64());
        }
    }
}
