//! The work queue against its reference model.

#![no_main]

#[path = "../../tests/queue/reference/mod.rs"]
mod reference;

libfuzzer_sys::fuzz_target!(|input: (reference::Setup, Vec<reference::Op>)| {
    reference::check(input.0, input.1);
});
