//! Learns from the demands which kinds of scope lie within which.
//!
//! A waiter holds up later ones at each scope that it has passed, so it has to meet its zone before
//! its region. The caps do not tell which is which, since they may be in different units. But one
//! region is named together with several zones, and no zone with several regions. The kind "region"
//! then *spans* the kind "zone", and a kind that spans fewer others is met first.
//!
//! Nothing is ever unlearned. So the order changes only a few times, and cannot keep taking from a
//! waiter the room that is kept for it.

use super::caps::{Caps, Needs};

impl Caps {
    /// Says whether the demand has shown that a kind spans one more.
    pub(super) fn learn_nesting(&mut self, needs: &Needs) -> bool {
        let mut has_learned = false;
        for outer in needs.charges.iter() {
            // A move from one zone to another does not tell which of them lies in which region.
            if needs.charges.iter().filter(|it| it.kind == outer.kind).count() > 1 {
                continue;
            }
            let spans = &mut self.kinds[outer.kind].spans;
            for inner in needs.charges.iter().filter(|inner| inner.kind != outer.kind) {
                if spans.contains(&inner.kind) {
                    continue;
                }
                let hash = self.scopes[inner.scope].hash;
                let partners = &mut self.scopes[outer.scope].partners;
                match partners.iter().find(|&&(kind, _)| kind == inner.kind) {
                    None => partners.push((inner.kind, hash)),
                    Some(&(_, first)) if first == hash => {}
                    Some(_) => {
                        spans.push(inner.kind);
                        has_learned = true;
                    }
                }
            }
        }
        has_learned
    }
}
