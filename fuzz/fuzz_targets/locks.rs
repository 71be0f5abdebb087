//! The keyed locks and the batcher against their reference models.

#![no_main]

#[path = "../../tests/lock/reference/mod.rs"]
mod reference;

use arbitrary::Arbitrary;
use reference::{batcher, locks};

#[derive(Arbitrary, Debug)]
enum Input {
    Locks(locks::Setup, Vec<locks::Op>),
    Batcher(batcher::Setup, Vec<batcher::Op>),
}

libfuzzer_sys::fuzz_target!(|input: Input| match input {
    Input::Locks(setup, ops) => locks::check(setup, ops),
    Input::Batcher(setup, ops) => batcher::check(setup, ops),
});
