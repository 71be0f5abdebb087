//! Tables, printed as Markdown with aligned columns.

use std::fmt;
use std::time::Duration;

pub struct Table {
    title: String,
    /// The first is the header.
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new(title: String, header: &[&str]) -> Self {
        Self { title, rows: vec![header.iter().map(|&cell| cell.to_owned()).collect()] }
    }

    pub fn row(&mut self, cells: &[&dyn fmt::Display]) {
        assert_eq!(cells.len(), self.rows[0].len(), "a row has one cell for each column");
        self.rows.push(cells.iter().map(ToString::to_string).collect());
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width_of = |column: usize| self.rows.iter().map(|row| row[column].len()).max();
        let widths: Vec<_> = (0..self.rows[0].len()).filter_map(width_of).collect();
        let rule: Vec<_> = widths.iter().map(|&width| "-".repeat(width)).collect();

        writeln!(f, "{}\n", self.title)?;
        for row in [&self.rows[0], &rule].into_iter().chain(&self.rows[1..]) {
            for (cell, width) in row.iter().zip(&widths) {
                write!(f, "| {cell:width$} ")?;
            }
            writeln!(f, "|")?;
        }
        Ok(())
    }
}

/// In seconds, to a tenth, or to the millisecond below one second.
pub fn rounded(time: Duration) -> f64 {
    let per_second = if time.as_secs() == 0 { 1000.0 } else { 10.0 };
    (time.as_secs_f64() * per_second).round() / per_second
}

pub fn seconds(time: Duration) -> String {
    format!("{} s", rounded(time))
}

/// As [`seconds`], for something that may not have happened.
pub fn seconds_or_never(time: Option<Duration>) -> String {
    time.map_or_else(|| "never".to_owned(), seconds)
}
