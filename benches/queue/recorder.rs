//! The recorders that a named queue reports to.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use keylane::{WorkQueue, WorkQueueBuilder};
use metrics::{
    Counter, Gauge, GaugeFn, Histogram, HistogramFn, Key, KeyName, Metadata, Recorder,
    SharedString, Unit,
};
use metrics_exporter_prometheus::PrometheusBuilder;

/// Those of controller-runtime's work queue, in seconds.
const BOUNDS: [f64; 12] = [1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0, 1000.0];

#[derive(Clone, Copy)]
pub enum Recording {
    /// The least that a queue with metrics on is deployed with.
    Atomics,
    /// Its upkeep, which sorts the samples into buckets, runs on another thread and is not timed.
    Prometheus,
}

pub fn build<K>(builder: WorkQueueBuilder<K>, recording: Recording) -> WorkQueue<K> {
    let recorder: Box<dyn Recorder> = match recording {
        Recording::Atomics => Box::new(Atomics),
        Recording::Prometheus => {
            Box::new(PrometheusBuilder::new().set_buckets(&BOUNDS).unwrap().build_recorder())
        }
    };
    metrics::with_local_recorder(&*recorder, || builder.build().unwrap())
}

struct Atomics;

#[derive(Default)]
struct Buckets {
    counts: [AtomicU64; BOUNDS.len() + 1],
    sum: AtomicU64,
}

impl HistogramFn for Buckets {
    fn record(&self, value: f64) {
        self.counts[BOUNDS.partition_point(|&bound| bound < value)].fetch_add(1, Relaxed);
        GaugeFn::increment(&self.sum, value);
    }
}

impl Recorder for Atomics {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, _: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(Arc::<AtomicU64>::default())
    }

    fn register_gauge(&self, _: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(Arc::<AtomicU64>::default())
    }

    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::from_arc(Arc::<Buckets>::default())
    }
}
