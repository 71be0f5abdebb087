//! The keyed locks, the map, the single flight and the batcher against their reference models.

#![no_main]

#[path = "../../tests/lock/reference/mod.rs"]
mod reference;

use arbitrary::Arbitrary;
use reference::{Hashing, batcher, flight, locks};

#[derive(Arbitrary, Debug)]
enum Input {
    Locks(locks::Setup, Vec<locks::Op>),
    Flight(Hashing, Vec<flight::Op>),
    Batcher(batcher::Setup, Vec<batcher::Op>),
}

libfuzzer_sys::fuzz_target!(|input: Input| match input {
    Input::Locks(setup, ops) => locks::check(setup, ops),
    Input::Flight(hashing, ops) => flight::check(hashing, ops),
    Input::Batcher(setup, ops) => batcher::check(setup, ops),
});
