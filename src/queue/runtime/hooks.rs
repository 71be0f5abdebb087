//! The user's closures, which run outside the queue's mutex.

use tracing::Span;

use crate::queue::run_end::RunEnd;
use crate::queue::state::Label;

pub(crate) type GroupFn<K> = Box<dyn Fn(&K) -> Option<Label> + Send + Sync>;
/// Gives a tenant and its weight.
pub(crate) type TenantFn<K> = Box<dyn Fn(&K) -> (Label, u32) + Send + Sync>;
pub(crate) type SpanFn<K> = Box<dyn Fn(&K) -> Span + Send + Sync>;
pub(crate) type ShowFn<K> = Box<dyn Fn(&K) -> String + Send + Sync>;
pub(crate) type RunEndFn<K> = Box<dyn Fn(&RunEnd<'_, K>) + Send + Sync>;

pub(crate) struct Hooks<K> {
    pub(crate) name: Option<String>,
    pub(crate) group_of: Option<GroupFn<K>>,
    pub(crate) tenant_of: Option<TenantFn<K>>,
    pub(crate) span_of: Option<SpanFn<K>>,
    pub(crate) show_key: Option<ShowFn<K>>,
    pub(crate) on_run_end: Vec<RunEndFn<K>>,
    /// `K::clone`, for those two. It is stored because finishing a run has no `Clone` bound.
    pub(crate) clone_key: Option<fn(&K) -> K>,
}
