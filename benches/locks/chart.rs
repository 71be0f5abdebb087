//! The chart: a panel of bars for each kind of work.

use std::error::Error;

use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::report::TimedRow;
use crate::rows::Role;

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/charts/locks.svg");

// There is no background, so each colour has to stand out on both a light and a dark page.
const INK: RGBColor = RGBColor(0x76, 0x7e, 0x88);
const KEYLANE: RGBColor = RGBColor(0x2b, 0x7d, 0xe9);
const INEXACT: RGBColor = RGBColor(0xc9, 0x82, 0x1f);

const COLUMNS: usize = 3;
const HEADING_HEIGHT: u32 = 56;
const PANEL_SIZE: (u32, u32) = (300, 246);
const BAR_START: i32 = 96;
const LONGEST_BAR: f64 = 156.0;
const BAR_PITCH: i32 = 20;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

pub fn draw(rows: &[TimedRow]) -> Result<(), Box<dyn Error>> {
    let lines = rows.len().div_ceil(COLUMNS);
    let size = (PANEL_SIZE.0 * COLUMNS as u32, HEADING_HEIGHT + PANEL_SIZE.1 * lines as u32);
    let page = SVGBackend::new(PATH, size).into_drawing_area();
    let (heading, panels) = page.split_vertically(HEADING_HEIGHT);

    let title = "Nanoseconds for a lock and unlock (shorter is faster)";
    heading.draw_text(title, &text(20, FontStyle::Bold, HPos::Left), (8, 16))?;
    let note = "Each panel has its own scale. The orange locks make unrelated keys wait.";
    heading.draw_text(note, &text(16, FontStyle::Normal, HPos::Left), (8, 38))?;
    for (panel, row) in panels.split_evenly((lines, COLUMNS)).iter().zip(rows) {
        draw_panel(panel, row)?;
    }
    Ok(page.present()?)
}

fn draw_panel(panel: &Area<'_>, row: &TimedRow) -> Result<(), Box<dyn Error>> {
    panel.draw_text(row.name, &text(17, FontStyle::Bold, HPos::Left), (8, 18))?;
    let cells = row.cells.iter().filter(|cell| cell.role != Role::FewSlots);
    let slowest = cells.clone().map(|cell| cell.nanos).fold(0.0, f64::max);
    for (line, cell) in (2..).zip(cells) {
        let (fill, weight) = match cell.role {
            Role::Keylane => (KEYLANE.filled(), FontStyle::Bold),
            Role::Hashed | Role::FewSlots => (INEXACT.filled(), FontStyle::Normal),
            Role::Published | Role::Blocking | Role::ByHand => (INK.filled(), FontStyle::Normal),
            Role::Bare => (INK.stroke_width(1), FontStyle::Normal),
        };
        let (y, end) =
            (line * BAR_PITCH + 2, BAR_START + (LONGEST_BAR * cell.nanos / slowest) as i32);
        panel.draw_text(cell.name, &text(15, weight, HPos::Right), (BAR_START - 6, y))?;
        panel.draw(&Rectangle::new([(BAR_START, y - 7), (end, y + 7)], fill))?;
        panel.draw_text(
            &format!("{:.0}", cell.nanos),
            &text(15, weight, HPos::Left),
            (end + 6, y),
        )?;
    }
    Ok(())
}

fn text(size: u32, weight: FontStyle, side: HPos) -> TextStyle<'static> {
    ("sans-serif", size, weight).into_font().color(&INK).pos(Pos::new(side, VPos::Center))
}
