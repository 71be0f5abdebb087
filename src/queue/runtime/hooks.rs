//! The user's closures, which run outside the queue's mutex.

use std::sync::OnceLock;

use tracing::Span;

use crate::queue::options::AddOptions;
use crate::queue::run_end::RunEnd;
use crate::queue::state::{Label, Labels};

pub(crate) type GroupFn<K> = Box<dyn Fn(&K) -> Option<Label> + Send + Sync>;
/// Gives a tenant and its weight.
pub(crate) type TenantFn<K> = Box<dyn Fn(&K) -> (Label, u32) + Send + Sync>;
pub(crate) type SpanFn<K> = Box<dyn Fn(&K) -> Span + Send + Sync>;
pub(crate) type ShowFn<K> = Box<dyn Fn(&K) -> String + Send + Sync>;
pub(crate) type RunEndFn<K> = Box<dyn Fn(&RunEnd<'_, K>) + Send + Sync>;
pub(crate) type NotifyFn<K> = Box<dyn Fn(&K) -> Option<AddOptions> + Send + Sync>;

pub(crate) struct Hooks<K> {
    pub(crate) name: Option<String>,
    pub(crate) group_of: Option<GroupFn<K>>,
    pub(crate) tenant_of: Option<TenantFn<K>>,
    pub(crate) span_of: Option<SpanFn<K>>,
    pub(crate) show_key: Option<ShowFn<K>>,
    pub(crate) on_run_end: Vec<RunEndFn<K>>,
    pub(crate) on_notify: Option<NotifyFn<K>>,
    /// `K::clone`, to call these with. It is stored because neither the end of a run nor a notification has
    /// a `Clone` bound. Nor has `group_by`, so for labels it is stored by the first add.
    pub(crate) clone_key: OnceLock<fn(&K) -> K>,
}

impl<K> Hooks<K> {
    #[inline(always)]
    pub(crate) fn has_labels(&self) -> bool {
        self.group_of.is_some() | self.tenant_of.is_some()
    }

    #[inline(always)]
    pub(crate) fn labels_of(&self, key: &K) -> Labels {
        let group = self.group_of.as_ref().and_then(|group_of| group_of(key));
        let (tenant, weight) = self.tenant_of.as_ref().map(|tenant_of| tenant_of(key)).unzip();
        Labels { group, tenant, weight: weight.unwrap_or(1) }
    }
}
