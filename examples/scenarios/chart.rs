//! SVG charts with no background, in mid-tones that read on a light page and on a dark one.

use std::error::Error;

use plotters::coord::Shift;
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

pub const BEFORE: RGBColor = RGBColor(0xd9, 0x5f, 0x02);
pub const HALFWAY: RGBColor = RGBColor(0x85, 0x7d, 0xd0);
pub const CURED: RGBColor = RGBColor(0x1b, 0x9e, 0x77);
const INK: RGBColor = RGBColor(0x75, 0x7b, 0x84);

const WIDTH: u32 = 900;
const PANEL_HEIGHT: u32 = 320;
const MOST_COLUMNS: usize = 2;
const FONT_SIZE: u32 = 17;
/// No font is at hand to measure, so this is a generous guess at the width of a letter.
const LETTER_WIDTH: i32 = 8;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Axes<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf64, RangedCoordf64>>;
type Drawn<T = ()> = Result<T, Box<dyn Error>>;

pub struct Chart {
    /// The name of its file, without the extension.
    pub name: &'static str,
    pub panels: Vec<Panel>,
}

pub struct Panel {
    pub title: String,
    pub x_label: String,
    plot: Plot,
}

enum Plot {
    Lines { y_label: &'static str, lines: Vec<Series<Vec<(f64, f64)>>> },
    Bars(Vec<Series<f64>>),
}

/// A line or a bar.
pub struct Series<T> {
    label: String,
    color: RGBColor,
    data: T,
}

impl<T> Series<T> {
    pub fn new(label: impl ToString, color: RGBColor, data: T) -> Self {
        Self { label: label.to_string(), color, data }
    }
}

impl Panel {
    pub fn lines(
        title: String,
        [x_label, y_label]: [&'static str; 2],
        lines: Vec<Series<Vec<(f64, f64)>>>,
    ) -> Self {
        Self { title, x_label: x_label.to_owned(), plot: Plot::Lines { y_label, lines } }
    }

    pub fn bars(title: String, x_label: &str, bars: Vec<Series<f64>>) -> Self {
        Self { title, x_label: x_label.to_owned(), plot: Plot::Bars(bars) }
    }
}

impl Chart {
    pub fn to_svg(&self) -> Drawn<String> {
        let columns = self.panels.len().min(MOST_COLUMNS);
        let rows = self.panels.len().div_ceil(columns);
        let mut svg = String::new();
        let root = SVGBackend::with_string(&mut svg, (WIDTH, PANEL_HEIGHT * rows as u32))
            .into_drawing_area();
        for (panel, area) in self.panels.iter().zip(root.split_evenly((rows, columns))) {
            let middle = area.dim_in_pixel().0 as i32 / 2;
            let bold = ("sans-serif", FONT_SIZE + 1, FontStyle::Bold).into_font().color(&INK);
            area.draw_text(&panel.title, &bold.pos(anchor(HPos::Center)), (middle, 16))?;
            match &panel.plot {
                Plot::Lines { y_label, lines } => {
                    draw_lines(&area, &panel.x_label, y_label, lines)?;
                }
                Plot::Bars(bars) => draw_bars(&area, &panel.x_label, bars)?,
            }
        }
        root.present()?;
        drop(root);
        Ok(svg)
    }
}

fn draw_lines(
    area: &Area<'_>,
    x_label: &str,
    y_label: &str,
    lines: &[Series<Vec<(f64, f64)>>],
) -> Drawn {
    let points = || lines.iter().flat_map(|line| &line.data);
    let right = axis_end(points().map(|point| point.0), 1.02);
    let top = axis_end(points().map(|point| point.1), 1.05);
    let mut axes = frame(area, 60, 64, (right, top))?;
    draw_grid(&mut axes, x_label, Some(y_label))?;

    let entry_width =
        |line: &Series<_>| if line.label.is_empty() { 0 } else { 36 + text_width(&line.label) };
    let mut x =
        (area.dim_in_pixel().0 as i32 - lines.iter().map(entry_width).sum::<i32>()) / 2 + 10;
    for line in lines {
        let stroke = line.color.stroke_width(2);
        let mut visible = line.data.clone();
        visible.dedup_by_key(|point| axes.backend_coord(point));
        axes.draw_series(LineSeries::new(visible, stroke))?;
        // Lines of one kind share the first one's entry.
        if line.label.is_empty() {
            continue;
        }

        area.draw(&PathElement::new([(x, 42), (x + 20, 42)], line.color.stroke_width(3)))?;
        area.draw_text(&line.label, &text().pos(anchor(HPos::Left)), (x + 26, 42))?;
        x += entry_width(line);
    }
    Ok(())
}

fn draw_bars(area: &Area<'_>, x_label: &str, bars: &[Series<f64>]) -> Drawn {
    let label_width = bars.iter().map(|bar| text_width(&bar.label)).max().unwrap_or(0);
    let right = axis_end(bars.iter().map(|bar| bar.data), 1.3);
    let mut axes = frame(area, 36, label_width + 8, (right, bars.len() as f64))?;
    draw_grid(&mut axes, x_label, None)?;

    let (left, top) = area.get_base_pixel();
    for (row, bar) in bars.iter().rev().enumerate() {
        let y = row as f64 + 0.5;
        let corners = [(0.0, y - 0.3), (bar.data, y + 0.3)];
        axes.draw_series([Rectangle::new(corners, bar.color.filled())])?;

        let beside = |x: f64, gap: i32| {
            let pixel = axes.backend_coord(&(x, y));
            (pixel.0 - left + gap, pixel.1 - top)
        };
        area.draw_text(&bar.label, &text().pos(anchor(HPos::Right)), beside(0.0, -8))?;
        area.draw_text(&number(&bar.data), &text().pos(anchor(HPos::Left)), beside(bar.data, 6))?;
    }
    Ok(())
}

fn frame<'a, 'b>(
    area: &'a Area<'b>,
    top_margin: i32,
    left_margin: i32,
    (right, top): (f64, f64),
) -> Drawn<Axes<'a, 'b>> {
    Ok(ChartBuilder::on(area)
        .margin_top(top_margin)
        .margin_left(6)
        .margin_right(22)
        .margin_bottom(6)
        .x_label_area_size(44)
        .y_label_area_size(left_margin)
        .build_cartesian_2d(0.0..right, 0.0..top)?)
}

fn draw_grid(axes: &mut Axes<'_, '_>, x_label: &str, y_label: Option<&str>) -> Drawn {
    Ok(axes
        .configure_mesh()
        .x_desc(x_label)
        .y_desc(y_label.unwrap_or_default())
        .x_labels(5)
        .y_labels(if y_label.is_some() { 6 } else { 0 })
        .x_label_formatter(&number)
        .y_label_formatter(&number)
        .max_light_lines(0)
        .bold_line_style(INK.mix(0.2))
        .axis_style(INK)
        .label_style(text())
        .draw()?)
}

/// Somewhat past the largest value, and never zero.
fn axis_end(values: impl Iterator<Item = f64>, headroom: f64) -> f64 {
    let largest = values.fold(0.0, f64::max);
    if largest > 0.0 { largest * headroom } else { 1.0 }
}

fn number(value: &f64) -> String {
    ((value * 1000.0).round() / 1000.0).to_string()
}

fn text() -> TextStyle<'static> {
    ("sans-serif", FONT_SIZE).into_font().color(&INK)
}

fn text_width(text: &str) -> i32 {
    text.len() as i32 * LETTER_WIDTH
}

fn anchor(horizontal: HPos) -> Pos {
    Pos::new(horizontal, VPos::Center)
}
