//! What a release, an admission and a refusal cost together, behind few waiters and behind many.

mod load;

use std::time::{Duration, Instant};

use load::{Bottleneck, Crowd};

const TURNS: u32 = 200_000;
const ROUNDS: usize = 5;

fn main() {
    println!("| What is full | 100 waiters | 100,000 | Ratio |\n|---|--:|--:|--:|");
    for (name, bottleneck) in [
        ("The whole limit", Bottleneck::Whole),
        ("Each zone", Bottleneck::Zones),
        ("One zone at a time", Bottleneck::Turns),
    ] {
        let mut crowds = [100, 100_000].map(|waiters| Crowd::new(waiters, bottleneck));
        let mut fastest = [Duration::MAX; 2];
        for _ in 0..ROUNDS {
            for (crowd, fastest) in crowds.iter_mut().zip(&mut fastest) {
                let start = Instant::now();
                (0..TURNS).for_each(|_| crowd.turn_over());
                *fastest = (start.elapsed() / TURNS).min(*fastest);
            }
        }
        let [few, many] = fastest;
        println!("| {name} | {few:.2?} | {many:.2?} | {:.2}× |", many.div_duration_f64(few));
    }
}
