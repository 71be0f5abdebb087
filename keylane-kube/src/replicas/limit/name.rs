//! The names under which slots are stored.

use crate::replicas::Error;

/// What can hold a slot of a [`ClusterLimit`](super::ClusterLimit): a string, or an object's key.
pub trait SlotName {
    /// The name that is stored, of at most 1024 bytes. Every replica has to make the same one.
    fn slot_name(&self) -> String;
}

impl SlotName for str {
    fn slot_name(&self) -> String {
        self.to_owned()
    }
}

impl SlotName for String {
    fn slot_name(&self) -> String {
        self.clone()
    }
}

pub fn checked(name: &(impl SlotName + ?Sized)) -> Result<String, Error> {
    let name = name.slot_name();
    if name.len() > 1024 {
        let size = format_args!("of {} bytes", name.len());
        return Err(Error::invalid("slot name", size, "have at most 1024 bytes"));
    }
    Ok(name)
}
