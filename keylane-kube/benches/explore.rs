//! How many trials `explore` plays in a second, for an operator with a finalizer and one child.

#[path = "../tests/explore/tenants.rs"]
mod tenants;

use std::time::Instant;

use keylane_kube::testing::explore;

fn main() {
    println!("| Tenants | Trials | Time | Trials a second |\n|--:|--:|--:|--:|");
    for count in [1, 3, 30] {
        let start = Instant::now();
        let report = explore(|trial| async move {
            trial.start(|client| tenants::operator(client, true));
            tenants::create_and_delete(&trial, count).await;
        });
        let (trials, seconds) = (report.unwrap().trials, start.elapsed().as_secs_f64());
        println!("| {count} | {trials} | {seconds:.2} s | {:.0} |", trials as f64 / seconds);
    }
}
