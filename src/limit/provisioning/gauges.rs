//! What a named limit reports. Without the feature `metrics` there is nothing to report with.

#[cfg(not(feature = "metrics"))]
pub(super) use self::off::Gauges;
#[cfg(feature = "metrics")]
pub(super) use self::on::Gauges;

#[cfg(feature = "metrics")]
mod on {
    use metrics::Label;

    use crate::limit::provisioning::scheduler::Scheduler;

    type Series = (&'static str, &'static str);

    const WHOLE: [Series; 3] = [
        ("keylane_limit_size", "The most operations that the limit admits at once."),
        ("keylane_limit_holders", "Slots that are held or set aside."),
        ("keylane_limit_waiters", "Keys and permits in line for a slot."),
    ];
    const FAILURES: Series =
        ("keylane_limit_failures", "Keys that have failed and are not released.");
    const BUDGET: Series =
        ("keylane_limit_failure_budget", "The failures at which the limit halts.");
    const BY_KIND: [Series; 3] = [
        ("keylane_limit_scope_in_use", "The weight held or set aside in all scopes of a kind."),
        ("keylane_limit_scope_waiters", "Waiting keys that name a scope of a kind."),
        ("keylane_limit_active_scopes", "Scopes of a kind that are in use."),
    ];

    /// Sums of values up to this are exact in an `f64`, so that taking one off leaves the others.
    const LARGEST: u64 = 1 << 48;

    /// One limit's part of a gauge. Limits of one name add up, and each takes only its own part
    /// away when it is dropped.
    struct Part {
        gauge: metrics::Gauge,
        value: u64,
    }

    impl Part {
        fn new((series, description): Series, labels: &[Label]) -> Self {
            metrics::describe_gauge!(series, description);
            Self { gauge: metrics::gauge!(series, labels.to_vec()), value: 0 }
        }

        fn set(&mut self, value: usize) {
            let value = (value as u64).min(LARGEST);
            if value != self.value {
                self.gauge.increment(value as f64 - self.value as f64);
                self.value = value;
            }
        }
    }

    impl Drop for Part {
        fn drop(&mut self) {
            self.set(0);
        }
    }

    pub(crate) struct Gauges {
        name: Label,
        whole: [Part; 3],
        /// These appear when they are first used.
        failures: Option<Part>,
        budget: Option<Part>,
        by_kind: Vec<[Part; 3]>,
    }

    impl Gauges {
        pub(crate) fn new(name: Option<&str>) -> Option<Box<Self>> {
            let name = Label::new("name", name?.to_owned());
            let whole = WHOLE.map(|series| Part::new(series, std::slice::from_ref(&name)));
            Some(Box::new(Self { name, whole, failures: None, budget: None, by_kind: Vec::new() }))
        }

        #[inline(never)]
        pub(in crate::limit::provisioning) fn publish(&mut self, scheduler: &Scheduler) {
            let Self { name, whole, failures, budget, by_kind } = self;
            let values = [scheduler.limit(), scheduler.in_use(), scheduler.waiting()];
            whole.iter_mut().zip(values).for_each(|(part, value)| part.set(value));
            let part = |series| Part::new(series, std::slice::from_ref(name));
            let (failed, allowed) = scheduler.failures();
            if budget.is_some() || allowed != usize::MAX {
                budget.get_or_insert_with(|| part(BUDGET)).set(allowed);
            }
            if budget.is_some() || failures.is_some() || failed > 0 {
                failures.get_or_insert_with(|| part(FAILURES)).set(failed);
            }
            for (index, (kind, values)) in scheduler.kinds().enumerate() {
                if index == by_kind.len() {
                    let labels = [name.clone(), Label::new("kind", kind)];
                    by_kind.push(BY_KIND.map(|series| Part::new(series, &labels)));
                }
                by_kind[index].iter_mut().zip(values).for_each(|(part, value)| part.set(value));
            }
        }
    }
}

#[cfg(not(feature = "metrics"))]
mod off {
    use crate::limit::provisioning::scheduler::Scheduler;

    pub(crate) enum Gauges {}

    impl Gauges {
        pub(crate) fn new(_name: Option<&str>) -> Option<Box<Self>> {
            None
        }

        pub(in crate::limit::provisioning) fn publish(&mut self, _scheduler: &Scheduler) {}
    }
}
