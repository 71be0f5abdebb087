//! The timing tables, as Markdown.

use std::error::Error;

use crate::rows::{self, Role, Row};
use crate::support::{Timer, print_header, print_line, time_in_turns};
use crate::{busy_core, chart, crowding, exactness};

/// The first rows of the first table go into the chart.
const CHARTED_ROWS: usize = 6;

/// The fastest exact and async one.
const BEST_CRATE: &str = "best crate";
/// Who else keylane is compared with.
const RIVALS: [&str; 5] = ["lockable", "lockmap", "DashMap", "hashed 1024", "scc"];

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

/// With a `filter`, only the parts or else the rows whose names contain it.
pub fn print(filter: Option<String>) -> Result<(), Box<dyn Error>> {
    let is_wanted = |name: &str| filter.as_ref().is_none_or(|text| name.contains(text));
    for (lock, rows) in rows::tables() {
        let rows = rows.iter().filter(|row| is_wanted(lock) || is_wanted(row.name));
        let timed = Vec::from_iter(rows.map(time_row));
        print_table(lock, &timed);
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

fn print_table(lock: &str, rows: &[TimedRow]) {
    let Some(fullest) = rows.iter().max_by_key(|row| row.cells.len()) else { return };
    let locks = Vec::from_iter(fullest.cells.iter().map(|cell| cell.name));
    let is_there = |name: &&str| fullest.nanos(name).is_some();
    let rivals = Vec::from_iter([BEST_CRATE].into_iter().chain(RIVALS).filter(is_there));

    println!("\n`{lock}`: nanoseconds for a lock and unlock, and keylane's speed over others\n");
    let over = rivals.iter().map(|name| format!("over {name}"));
    print_header("Work", locks.iter().map(|&name| name.to_owned()).chain(over));
    for row in rows {
        let times = locks.iter().map(|name| Some(format!("{:.0}", row.nanos(name)?)));
        let speed = |name: &&str| Some(format!("{:.2}×", row.nanos(name)? / row.cells[0].nanos));
        print_line(row.name, times.chain(rivals.iter().map(speed)).map(Option::unwrap_or_default));
    }
}

impl TimedRow {
    fn nanos(&self, name: &str) -> Option<f64> {
        let is_meant = |cell: &&TimedCell| {
            cell.name == name || (name == BEST_CRATE && cell.role == Role::Published)
        };
        self.cells.iter().filter(is_meant).map(|cell| cell.nanos).reduce(f64::min)
    }
}
