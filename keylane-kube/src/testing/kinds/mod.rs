//! The kinds that the server knows, and all that differs from one to the next.
//!
//! A kind is built in, installed by a CustomResourceDefinition, or assumed. An assumed kind is one
//! that a request names without a definition. It takes any fields and has a status subresource, and
//! its scope and its name are learnt from the first requests that show them.

mod built_in;
mod kind;
mod metadata;
pub(super) mod names;
mod registry;
mod rules;
mod schema;

pub(super) use self::built_in::is_built_in_group;
pub(super) use self::kind::{CLEANUP_FINALIZER, Kind, KindId, Trait};
pub(super) use self::registry::Kinds;
pub(super) use self::schema::has_type;
