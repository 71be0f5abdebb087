//! The timing tables, as Markdown.

use std::error::Error;
use std::time::Duration;

use crate::rows::{self, Cell, Role, Row};
use crate::{chart, exactness};

const SAMPLES: usize = 21;
const SAMPLE_TIME: Duration = Duration::from_millis(25);
/// The first rows of the first table go into the chart.
const CHARTED_ROWS: usize = 6;

/// Who keylane is compared with: the fastest lock in each role.
const RIVALS: [(Role, &str); 3] =
    [(Role::Published, "best crate"), (Role::ByHand, "DashMap"), (Role::Hashed, "hashed 1024")];

pub struct TimedRow {
    pub name: &'static str,
    pub cells: Vec<TimedCell>,
}

pub struct TimedCell {
    pub name: &'static str,
    pub role: Role,
    /// For one lock and unlock.
    pub nanos: f64,
}

pub fn print(filter: Option<String>) -> Result<(), Box<dyn Error>> {
    let is_wanted = |row: &&Row| filter.as_ref().is_none_or(|text| row.name.contains(text));
    let tables = rows::tables().map(|(lock, rows)| {
        let timed = Vec::from_iter(rows.iter().filter(is_wanted).map(time_row));
        print_table(lock, &timed);
        timed
    });
    if filter.is_none() {
        exactness::print();
        chart::draw(&tables[0][..CHARTED_ROWS])?;
    }
    Ok(())
}

/// The locks take turns, so that a noisy spell hits them all and leaves the ratios standing.
fn time_row(row: &Row) -> TimedRow {
    let mut samples = Vec::from_iter(row.cells.iter().map(|cell| (cell, rounds(cell), Vec::new())));
    for _ in 0..SAMPLES {
        for (cell, rounds, times) in &mut samples {
            times.push((cell.time)(*rounds));
        }
    }
    let cells = samples.into_iter().map(|(cell, rounds, mut times)| {
        times.sort();
        let nanos = times[SAMPLES / 2].as_secs_f64() * 1e9 / (rounds * row.locks_per_round) as f64;
        TimedCell { name: cell.name, role: cell.role, nanos }
    });
    TimedRow { name: row.name, cells: cells.collect() }
}

/// How many rounds fill a sample.
fn rounds(cell: &Cell) -> u64 {
    let mut rounds = 64;
    loop {
        let time = (cell.time)(rounds).min((cell.time)(rounds));
        if time >= SAMPLE_TIME / 4 {
            return (rounds as f64 * SAMPLE_TIME.div_duration_f64(time)).max(64.0) as u64;
        }
        rounds *= 4;
    }
}

fn print_table(lock: &str, rows: &[TimedRow]) {
    let Some(first) = rows.first() else { return };
    let rivals = Vec::from_iter(RIVALS.iter().filter(|(role, _)| first.best(*role).is_some()));

    println!("\n`{lock}`: nanoseconds for a lock and unlock, and keylane's speed over others\n");
    let locks = first.cells.iter().map(|cell| cell.name.to_owned());
    print_header("Work", locks.chain(rivals.iter().map(|(_, name)| format!("over {name}"))));
    for row in rows {
        let times = row.cells.iter().map(|cell| format!("{:.0}", cell.nanos));
        let speeds =
            rivals.iter().filter_map(|(role, _)| Some(row.best(*role)? / row.cells[0].nanos));
        print_line(row.name, times.chain(speeds.map(|speed| format!("{speed:.2}×"))));
    }
}

impl TimedRow {
    fn best(&self, role: Role) -> Option<f64> {
        self.cells.iter().filter(|cell| cell.role == role).map(|cell| cell.nanos).reduce(f64::min)
    }
}

pub fn print_header(first: &str, others: impl IntoIterator<Item = String>) {
    let others = Vec::from_iter(others);
    let rule = format!("|---|{}", "--:|".repeat(others.len()));
    print_line(first, others);
    println!("{rule}");
}

pub fn print_line(first: &str, others: impl IntoIterator<Item = String>) {
    println!("| {first} | {} |", Vec::from_iter(others).join(" | "));
}
