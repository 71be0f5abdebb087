//! `Adaptive` beside the algorithms of congestion-limiter and tower-resilience-adaptive, on the
//! backends of the scenarios `capacity` and `outage`. It is a simulation, and times nothing.
//!
//! ```text
//! cargo bench --features adaptive-peers --bench adaptive
//! ```

#[path = "../../examples/scenarios/capacity/backend.rs"]
mod backend;
#[path = "../../examples/scenarios/capacity/load.rs"]
#[allow(dead_code, reason = "the charts of the example read the rest")]
mod load;
mod peers;
mod trial;

use crate::backend::Backend;
use crate::load::Score;
use crate::trial::{FLOOD, Trial};

/// An algorithm's name, and a trial of each of its forms.
type Algorithm = (&'static str, Vec<Trial>);

fn main() {
    let best = trial::best_served();
    let (keylane, peers) = (Trial::of_keylane(&best), peers::all(&best));
    println!("Throughput in % / calls refused in % / calls inside, against the least needed.");
    println!("A run that \"floods\" was ended after {FLOOD} refusals.");
    print_one_form_each(&keylane, &peers);
    print_best_for_each_backend(&keylane, &peers);
}

fn print_one_form_each(keylane: &Trial, peers: &[Algorithm]) {
    let mut columns = vec![("keylane", keylane)];
    for (name, forms) in peers {
        columns.push((name, forms.iter().max_by_key(|it| it.merit()).expect("there is a form")));
    }
    let row = |label: &str, cell: &dyn Fn(&str, &Trial) -> String| {
        let cells = Vec::from_iter(columns.iter().map(|(name, trial)| cell(name, trial)));
        println!("| {label} | {} |", cells.join(" | "));
    };
    println!("\nEach algorithm in the one form that suits the most backends\n");
    row("Backend", &|name, _| name.to_owned());
    println!("|---|{}", "--:|".repeat(columns.len()));
    row("Form", &|_, trial| trial.form.clone());
    for (index, backend) in Backend::all().iter().enumerate() {
        row(&backend.name, &|_, trial| show(trial.scores[index]));
    }
    row("Backends suited", &|_, trial| trial.backends_suited().to_string());
    row("Outage: calls / seconds to a success / to 85%", &|_, trial| {
        trial.outage.map_or("floods".to_owned(), |it| {
            format!("{} / {:.1} / {:.0}", it.calls, it.first_success, it.back_to_speed)
        })
    });
}

fn print_best_for_each_backend(keylane: &Trial, peers: &[Algorithm]) {
    println!("\nFor each backend, the form with the most throughput of all that suit it\n");
    println!("| Backend | keylane | Best peer | Its form |\n|---|--:|--:|---|");
    for (index, backend) in Backend::all().iter().enumerate() {
        let forms = peers.iter().flat_map(|(name, forms)| forms.iter().map(move |it| (name, it)));
        let best = forms
            .filter_map(|(name, trial)| Some((trial.scores[index]?, name, &trial.form)))
            .filter(|(score, ..)| score.suits(backend))
            .max_by(|a, b| a.0.throughput.total_cmp(&b.0.throughput));
        let peer = best.map_or("none suits it |".to_owned(), |(score, name, form)| {
            format!("{} | {name}, {form}", show(Some(score)))
        });
        println!("| {} | {} | {peer} |", backend.name, show(keylane.scores[index]));
    }
}

fn show(score: Option<Score>) -> String {
    score.map_or("floods".to_owned(), |Score { throughput, refused, inside }| {
        format!("{:.0} / {:.1} / {inside:.1}", 100.0 * throughput, 100.0 * refused)
    })
}
