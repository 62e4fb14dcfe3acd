//! The results as an SVG: messages relayed per second of CPU time, in bars that start from zero.

use std::path::Path;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::results::{CPU_NS, Event, PEERS, Results, Row, Side, rounded};

const WIDTH: u32 = 820;
const LABEL_WIDTH: u32 = 350;
const BAR_PITCH: u32 = 28;
const TITLE_HEIGHT: u32 = 56;
const OURS: RGBColor = RGBColor(0x1f, 0x6f, 0xd0);
const THEIRS: RGBColor = RGBColor(0xa4, 0xac, 0xb5);

pub fn draw(results: &Results, path: &Path) -> Result<()> {
    let rows: Vec<_> = results
        .rows
        .iter()
        .filter(|row| row.side == Side::Bruit || PEERS.contains(&row.side))
        .collect();
    let panels = [(Event::Small, "64 B"), (Event::Large, "1 KiB")];
    let height = (TITLE_HEIGHT + BAR_PITCH * rows.len() as u32) * panels.len() as u32;
    let canvas = SVGBackend::new(path, (WIDTH, height)).into_drawing_area();
    canvas.fill(&WHITE)?;
    for (area, (event, size)) in canvas.split_evenly((panels.len(), 1)).iter().zip(panels) {
        let title = format!(
            "{size}: million messages per second of relay CPU, each sent on to three subscribers"
        );
        area.draw_text(&title, &("sans-serif", 19, FontStyle::Bold).into(), (16, 16))?;
        draw_bars(&area.margin(TITLE_HEIGHT - 10, 10, LABEL_WIDTH, 70), &rows, event)?;
    }
    Ok(canvas.present()?)
}

fn draw_bars(area: &DrawingArea<SVGBackend, Shift>, rows: &[&Row], event: Event) -> Result<()> {
    let mut bars: Vec<_> =
        rows.iter().filter_map(|row| Some((row, 1e3 / row.median(event, CPU_NS)?))).collect();
    bars.sort_by(|a, b| b.1.total_cmp(&a.1));
    let anchored = |side| TextStyle::from(("sans-serif", 17)).pos(Pos::new(side, VPos::Center));
    for (index, &(row, millions)) in bars.iter().enumerate() {
        let middle = (index as u32 * BAR_PITCH + BAR_PITCH / 2) as i32;
        let length = (millions / bars[0].1 * f64::from(area.dim_in_pixel().0)).ceil() as i32;
        let colour = if row.side == Side::Bruit { OURS } else { THEIRS };
        area.draw(&Rectangle::new([(0, middle - 10), (length, middle + 10)], colour.filled()))?;
        area.draw_text(&row.label(), &anchored(HPos::Right), (-10, middle))?;
        area.draw_text(&rounded(millions), &anchored(HPos::Left), (length + 8, middle))?;
    }
    Ok(())
}
