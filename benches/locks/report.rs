//! The timing tables, as Markdown.

use std::error::Error;

use crate::rows::{self, Role, Row};
use crate::support::{Timer, print_header, print_line, time_in_turns};
use crate::{chart, exactness};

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

fn time_row(row: &Row) -> TimedRow {
    let rounds = time_in_turns(row.cells.iter().map(|cell| &*cell.time as &Timer<'_>));
    let cells = row.cells.iter().zip(rounds).map(|(cell, round)| TimedCell {
        name: cell.name,
        role: cell.role,
        nanos: round / row.locks_per_round as f64,
    });
    TimedRow { name: row.name, cells: cells.collect() }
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
