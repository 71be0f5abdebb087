//! Whole controllers: two queues, locks, a throttle and limits together.

#![no_main]

#[path = "../../tests/together/controller/mod.rs"]
mod controller;

use controller::{Crowd, Seed, Setup};

#[derive(Debug, arbitrary::Arbitrary)]
enum Input {
    Any(Setup, Vec<Seed>),
    Crowd(Crowd),
}

libfuzzer_sys::fuzz_target!(|input: Input| match input {
    Input::Any(setup, seeds) => controller::check(setup, &seeds[..seeds.len().min(16)], 1),
    Input::Crowd(crowd) => controller::check_order(crowd),
});
