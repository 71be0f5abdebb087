//! The timing tables, as Markdown.

use std::error::Error;
use std::iter::once;

use crate::rows::{self, Role, Row};
use crate::support::{Timer, print_header, print_line, time_in_turns};
use crate::{busy_core, chart, crowding, exactness};

/// The first rows of the first table go into the chart.
const CHARTED_ROWS: usize = 6;

/// The kinds of peer. Each has one column, which compares keylane with the fastest of that kind.
const KINDS: [(&str, &[Role]); 4] = [
    ("best async crate", &[Role::Published]),
    ("lockmap", &[Role::Blocking]),
    ("DashMap", &[Role::ByHand]),
    ("best hashed", &[Role::Hashed, Role::FewSlots]),
];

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

/// With a `filter`, only the parts or else the rows whose names contain it. With `every_peer`, each lock's
/// time in place of the ratios.
pub fn print(filter: Option<String>, every_peer: bool) -> Result<(), Box<dyn Error>> {
    let is_wanted = |name: &str| filter.as_ref().is_none_or(|text| name.contains(text));
    for (lock, rows) in rows::tables() {
        let rows = rows.iter().filter(|row| is_wanted(lock) || is_wanted(row.name));
        let timed = Vec::from_iter(rows.map(time_row));
        if every_peer {
            print_times(lock, &timed)
        } else {
            print_ratios(lock, &timed)
        }
        if lock == "KeyedMutex" && is_wanted(lock) {
            chart::draw(&timed[..CHARTED_ROWS])?;
        }
    }
    if is_wanted("exactness") {
        exactness::print();
    }
    if is_wanted("crowding") {
        crowding::print();
    }
    if is_wanted("busy_core") {
        busy_core::print();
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

fn print_ratios(lock: &str, rows: &[TimedRow]) {
    let has_peer = |(_, roles): &(_, &[Role])| rows.iter().any(|row| row.best(roles).is_some());
    let kinds = Vec::from_iter(KINDS.into_iter().filter(has_peer));
    if kinds.is_empty() {
        return;
    }
    println!(
        "\n`{lock}`: a lock and unlock, and keylane's speed over the fastest peer of each kind\n"
    );
    let over = kinds.iter().map(|(kind, _)| format!("over {kind}"));
    print_header("Work", once("keylane".to_owned()).chain(over));
    for row in rows {
        let own = row.cells[0].nanos;
        let speeds = kinds.iter().map(|(_, roles)| {
            row.best(roles).map_or_else(String::new, |peer| format!("{:.1}×", peer / own))
        });
        print_line(row.name, once(format!("{own:.0} ns")).chain(speeds));
    }
}

fn print_times(lock: &str, rows: &[TimedRow]) {
    let Some(fullest) = rows.iter().max_by_key(|row| row.cells.len()) else { return };
    println!("\n`{lock}`: nanoseconds for a lock and unlock\n");
    print_header("Work", fullest.cells.iter().map(|cell| cell.name.to_owned()));
    for row in rows {
        let time = |column: &TimedCell| {
            let cell = row.cells.iter().find(|cell| cell.name == column.name);
            cell.map_or_else(String::new, |cell| format!("{:.0}", cell.nanos))
        };
        print_line(row.name, fullest.cells.iter().map(time));
    }
}

impl TimedRow {
    /// The time of the fastest lock that has one of `roles`.
    fn best(&self, roles: &[Role]) -> Option<f64> {
        let peers = self.cells.iter().filter(|cell| roles.contains(&cell.role));
        peers.map(|cell| cell.nanos).reduce(f64::min)
    }
}
